"""Entering the results of `Trainer.test` and `validate` under the run whose weights they are of."""

from __future__ import annotations

import contextlib
import os
import time
from typing import TYPE_CHECKING, Any

from fulmen.core.weights_origin import WeightsOrigin
from fulmen.storage import files, run_notes, run_records
from fulmen.trainer.runs.current_run import log_folder, scores_in
from fulmen.trainer.runs.identity import savers_of
from fulmen.trainer.runs.search import records_near

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def origin_after_fit(trainer: Trainer) -> WeightsOrigin | None:
    run, step = trainer._context.run, trainer.global_step
    if run is None or not run.record.attempts:
        return None
    for saver in savers_of(trainer):
        if saver.restore_best and saver.best_model_path:
            best = run_records.whole_path(saver.best_model_path)
            step = next((it["step"] for it in run.record.checkpoints if it["path"] == best), step)
    return WeightsOrigin(run.record.id, step, run.record.home)


def note_evaluation(trainer: Trainer, origin: WeightsOrigin, results: list[dict[str, Any]]) -> None:
    """A run that cannot be found or written to, such as another user's, is left alone."""
    if not trainer.is_global_zero or trainer.fast_dev_run:
        return
    scores = scores_in({name: value for result in results for name, value in result.items()})
    with contextlib.suppress(OSError, ValueError):
        if scores and files.is_local(origin.folder) and (home := _home_of(trainer, origin)) is not None:
            logs = log_folder(trainer)
            logs = os.path.relpath(logs, home) if logs and files.is_local(logs) else ""
            stage = "test" if trainer.state.fn == "test" else "validate"
            evaluation = run_notes.Evaluation(stage, time.time(), origin.step, scores, logs)
            run_notes.write_evaluation(home, origin.run_id, evaluation)


def _home_of(trainer: Trainer, origin: WeightsOrigin) -> str | None:
    folder = run_records.whole_path(origin.folder)
    while not os.path.exists(run_records.RunRecord(origin.run_id, folder).path):
        if folder == (folder := os.path.dirname(folder)):
            near = records_near(trainer) if files.is_local(trainer.default_root_dir) else []
            return next((it.home for it in near if it.id == origin.run_id and files.is_local(it.home)), None)
    return folder
