"""Finding the file that a `ckpt_path` means, and so the run that a fit continues."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fulmen.runtime.environments import SLURMEnvironment
from fulmen.storage import files, stamps
from fulmen.storage.interpolations import ResolverWarning
from fulmen.storage.run_records import whole_path
from fulmen.storage.serialization import DamagedCheckpointError
from fulmen.trainer.runs import markers
from fulmen.trainer.runs.current_run import CurrentRun
from fulmen.trainer.runs.identity import Identity, savers_of
from fulmen.trainer.runs.search import Choice, Search, is_alive, records_near
from fulmen.utilities.exceptions import did_you_mean
from fulmen.utilities.overrides import accepted
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def best_path(trainer: Trainer) -> str:
    callback = trainer.checkpoint_callback
    if path := getattr(callback, "best_model_path", ""):
        return path
    why = (
        "checkpointing is off"
        if callback is None
        else "fast_dev_run saves none"
        if trainer.fast_dev_run
        else "none was saved"
    )
    raise ValueError(f"There is no best checkpoint: {why}. Pass the model, or the path of a checkpoint.")


def may_resume(ckpt_path: Any) -> bool:
    """Whether a fit looks for a checkpoint. A requeued SLURM job does so unasked."""
    return ckpt_path is not None or SLURMEnvironment.detect()


def _on_rank_zero(trainer: Trainer, function: Callable[[], Any]) -> Any:
    """Give every rank the function's result, or its error."""
    outcome: Any = None
    try:
        outcome = function() if trainer.is_global_zero else None
    except RuntimeError as error:
        outcome = error
    if isinstance(outcome := trainer.strategy.broadcast(outcome), RuntimeError):
        raise outcome
    return outcome


def _requeued(trainer: Trainer, identity: Identity) -> list[str]:
    """Several runs may have been requeued from one root folder."""
    paths = []
    for path in markers.requeue_checkpoints(trainer.default_root_dir).values():
        stamp = stamps.read_stamp(path)
        other = identity if stamp is None else Identity.from_stored(stamp["identity"])
        is_other_job = other.command != identity.command and (
            identity.has_other_data(other) or identity.has_other_seed(other)
        )
        is_other_fit = trainer.state.fn == "fit" and (other.fit != identity.fit or is_other_job)
        paths += [] if is_other_fit or identity.difference(other) else [path]
    return paths


def _last(trainer: Trainer, identity: Identity) -> Choice:
    savers, own = savers_of(trainer), trainer.run_id if trainer.state.fn != "fit" else None

    def look() -> tuple[Choice, list[str]]:
        search = Search(trainer, identity)
        if own and trainer.global_step and not search.lasts:
            return Choice([]), []  # no checkpoint is as far as the module itself
        choice = search.choose(own)
        if choice.run is not None:
            record = None if choice.run.is_here or trainer.state.fn != "fit" else choice.run.record
            return choice, record.folders if record else []
        if choice.paths or (marker := markers.first_release_marker(trainer)) is None:
            return choice, []
        before = [saver.dirpath for saver in savers]
        _use_folders(trainer, marker[1]["folders"])
        choice = Search(trainer, identity).choose()
        _use_folders(trainer, before)
        return choice, marker[1]["folders"] if choice.paths else []

    choice, folders = _on_rank_zero(trainer, look)
    _use_folders(trainer, folders)
    if choice.paths:
        return choice
    if trainer.state.fn == "fit":
        rank_zero_info(
            f"Starting afresh: {choice.why_none if trainer.checkpoint_callbacks else 'checkpointing is off'}."
        )
    elif trainer.global_step:
        rank_zero_warn("There is no last checkpoint, so the module's present weights are used.")
    else:
        raise FileNotFoundError(
            f"ckpt_path='last' found no checkpoint to {trainer.state.fn.value}: {choice.why_none}. Pass a file's path."  # type: ignore[union-attr]
        )
    return choice


def _use_folders(trainer: Trainer, folders: list[str]) -> None:
    """A resumed run saves where it did before, though its logger has picked a new version."""
    for saver, folder in zip(savers_of(trainer), folders, strict=False):
        if saver._folder_is_derived:
            saver.dirpath = folder


def _choose(trainer: Trainer, ckpt_path: Any, identity: Identity) -> Choice:
    if ckpt_path is None and not (trainer.state.fn == "fit" and may_resume(None)):
        return Choice([])
    if ckpt_path in (None, "hpc"):
        if (paths := _on_rank_zero(trainer, lambda: _requeued(trainer, identity))) or ckpt_path is None:
            return Choice(paths)
        raise ValueError(f"ckpt_path='hpc', but {trainer.default_root_dir} has no requeued checkpoint of this run.")
    if ckpt_path == "last":
        return _last(trainer, identity)
    return Choice([best_path(trainer) if ckpt_path == "best" else ckpt_path])


def load(trainer: Trainer, ckpt_path: Any, weights_only: bool | None, identity: Identity) -> tuple[Any, Any, Choice]:
    """The path and the contents of the checkpoint that is meant, or None for both, and how it was chosen."""
    choice = _choose(trainer, ckpt_path, identity)
    damage: list[DamagedCheckpointError] = []
    for path in choice.paths:
        if files.is_local(path) and not stamps.is_there(path):
            if trainer.node_rank > 0 and path != ckpt_path:  # rank 0 has found it, on another machine
                raise FileNotFoundError(
                    f"Rank 0 resumes from {path}, which node {trainer.node_rank} cannot see. Keep checkpoints on "
                    "shared storage, or copy the file to that path on every node."
                )
            folder, name = os.path.split(str(path))
            nearest = did_you_mean(name, [*files.listdir(folder or "."), "best", "last"])
            raise FileNotFoundError(f"ckpt_path={str(path)!r} does not exist.{nearest}")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ResolverWarning)  # the module keeps its own hyperparameters
                options = accepted(trainer.strategy.load_checkpoint, weights_only=weights_only)
                checkpoint = trainer.strategy.load_checkpoint(path, **options)
        except DamagedCheckpointError as error:
            damage.append(error)
            continue
        stamp = stamps.stamp_in(checkpoint)
        if choice.run is not None and stamp is not None and stamp["id"] != choice.run.id:
            continue  # the record's file is gone, and another run has used its name
        if damage:
            rank_zero_warn(f"{' '.join(map(str, damage))} The newest intact one, {path}, is used instead.")
        if choice.run is not None and trainer.state.fn == "fit":
            rank_zero_info(f"Resuming run {choice.run.id} at step {checkpoint.get('global_step')} from {path}")
        else:
            rank_zero_info(f"Restoring {path}")
        return path, checkpoint, choice
    if damage:
        raise damage[0]
    return None, None, Choice([])


def run_to_fit(trainer: Trainer, identity: Identity, checkpoint: dict[str, Any] | None, choice: Choice) -> CurrentRun:
    """The checkpoint's run if this fit goes on with it in its own folder, or else a new one."""
    stamp = stamps.stamp_in(checkpoint)

    def decide() -> CurrentRun:
        run = CurrentRun.new(trainer, identity, parent=stamp["id"] if stamp else "")
        folders = [whole_path(saver.dirpath) for saver in savers_of(trainer) if saver.dirpath]
        if choice.run is not None:
            run_id, record = choice.run.id, choice.run.record
            attempt = max(it["order"][0] for it in choice.run.checkpoints.values())
        elif stamp is not None and not identity.difference(Identity.from_stored(stamp["identity"])):
            run_id, attempt = stamp["id"], stamp["order"][0]
            records = (it for it in records_near(trainer) if it.id == run_id)
            record = next((it for it in records if not set(it.folders).isdisjoint(folders)), None)
            is_here = record is not None or whole_path(trainer.ckpt_path).startswith(tuple(it + "/" for it in folders))
            if not is_here or is_alive(record):
                return run
        else:
            marker = markers.first_release_marker(trainer) if checkpoint is not None else None
            if marker is not None and marker[1]["only_for_resuming"] == trainer.ckpt_path:
                run.record.spare = whole_path(trainer.ckpt_path)
            return run
        if record is None or not record.written_at:  # none is kept with these files
            record, run.record.id, run.record.parent = run.record, run_id, ""
        return CurrentRun(identity, record, attempt)

    return _on_rank_zero(trainer, decide)


def follow_move(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Rewrite the paths in a checkpoint of this run, if its folder has been moved or copied since."""
    stamp, states = stamps.stamp_in(checkpoint), checkpoint.get("callbacks") or {}
    for saver in savers_of(trainer) if stamp is not None and stamp["id"] == trainer.run_id else ():
        old = (states.get(saver.state_key) or {}).get("dirpath")
        if old and saver.dirpath and old != saver.dirpath:
            for table in (states, checkpoint["fulmen"].get("callbacks", {})):
                if saver.state_key in table:
                    table[saver.state_key] = _moved(table[saver.state_key], str(old), saver.dirpath)


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    if isinstance(value, str) and value.startswith(os.path.join(old, "")):
        return os.path.join(new, value.removeprefix(os.path.join(old, "")))
    return new if isinstance(value, str) and value == old else value


def clear_after_finished_run(trainer: Trainer, run: CurrentRun) -> None:
    """Leave the files that an uninterrupted run would have: none that only served to resume."""
    savers, spare = savers_of(trainer), run.record.spare
    if not (savers and trainer.is_global_zero):
        return
    if spare and files.exists(spare) and any(it.best_model_path and files.exists(it.best_model_path) for it in savers):
        if (stamps.read_stamp(spare) or {"id": run.record.id})["id"] == run.record.id:
            trainer.strategy.remove_checkpoint(spare)
        run.record.spare = ""
    marker = markers.first_release_marker(trainer)
    if marker is not None and marker[1]["folders"] == [saver.dirpath for saver in savers]:
        files.remove(marker[0])
