"""A Trainer pickles as its arguments and its state. Its inner parts are built anew, so they may change freely.

This also carries it to spawned processes. Loops keep their class and their plain attributes, as programs subclass them.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from fulmen.dialect import DIALECTS
from fulmen.trainer import old_pickles
from fulmen.trainer.context import Options, RunContext, context_of
from fulmen.trainer.loops.base import Loop
from fulmen.trainer.loops.epoch import TrainingEpochLoop
from fulmen.trainer.loops.evaluation import EvaluationLoop, InferenceLoop, serve
from fulmen.trainer.loops.fit import FitLoop
from fulmen.trainer.loops.prediction import PredictionLoop
from fulmen.trainer.progress import Progress, Tallies
from fulmen.trainer.states import TrainerFn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_STOCK_LOOPS = (FitLoop, TrainingEpochLoop, EvaluationLoop, PredictionLoop)


def _inference_loops(trainer: Trainer) -> dict[TrainerFn, InferenceLoop]:
    return {
        TrainerFn.FITTING: trainer.fit_loop.epoch_loop.val_loop,
        TrainerFn.VALIDATING: trainer.validate_loop,
        TrainerFn.TESTING: trainer.test_loop,
        TrainerFn.PREDICTING: trainer.predict_loop,
    }


def state_of(trainer: Trainer) -> dict[str, Any]:
    context, loop = trainer._context, trainer.fit_loop
    step = loop.epoch_loop.train_step
    return {
        "format": old_pickles.FORMAT,
        "attributes": {name: value for name, value in vars(trainer).items() if name != "_context"},
        "options": dict(vars(context.options)),
        "dialect": context.dialect.name,
        "dialect_changes": dict(vars(context.dialect).items() - vars(DIALECTS[context.dialect.name]).items()),
        "strategy": context.strategy,
        "module": context.hooks.module,
        "datamodule": context.hooks.datamodule,
        "progress": dataclasses.asdict(context.progress),
        "tallies": dataclasses.asdict(context.tallies),
        "reports": context.reports.by_reader(),
        "context": {name: getattr(context, name) for name in ("ckpt_path", "micro_batch_size", "notices", "run")},
        "sources": {fn.value: it._data_source.instance for fn, it in _inference_loops(trainer).items()},
        "batches": {fn.value: dataclasses.asdict(it.progress) for fn, it in _inference_loops(trainer).items()},
        "train_source": loop.data.source.instance,
        "data": {name: getattr(loop.data, name) for name in ("combined", "length", "full_length")},
        "frequencies": step.frequencies,
    }


def restore(trainer: Trainer, pickled: dict[str, Any]) -> None:
    state = old_pickles.upgraded(pickled)
    vars(trainer).update(state["attributes"])
    context = context_of(trainer)
    vars(context).clear()
    RunContext.__init__(context, trainer, state["strategy"], Options(**state["options"]))
    vars(context).update(state["context"])
    context.dialect = dataclasses.replace(DIALECTS[state["dialect"]], **state["dialect_changes"])
    context.progress, context.tallies = Progress(**state["progress"]), Tallies(**state["tallies"])
    context.reports.replace_values(state["reports"])
    context.hooks.module, context.hooks.datamodule = state["module"], state["datamodule"]
    context.strategy._hooks = None if state["module"] is None else context.hooks

    loop = trainer.fit_loop
    for each in (loop, loop.epoch_loop, *_inference_loops(trainer).values()):
        _renew(each)
    loop.attach(trainer)
    vars(loop.data).update(state["data"])
    loop.data.source.instance, loop.epoch_loop.train_step.frequencies = state["train_source"], state["frequencies"]
    for fn, inference in _inference_loops(trainer).items():
        if isinstance(inference, EvaluationLoop):
            inference.fn = TrainerFn.VALIDATING  # as its new data source is named, which `serve` then puts right
        serve(inference, trainer, fn)
        inference._data_source.instance = state["sources"][fn.value]
        inference._progress = Progress(**state["batches"][fn.value])


def _renew(loop: Loop) -> None:
    """Give a loop the parts that a pickle leaves out, without running a subclass's constructor again."""
    kept = Loop.__getstate__(loop)
    vars(loop).clear()
    next(kind for kind in _STOCK_LOOPS if isinstance(loop, kind)).__init__(loop)  # type: ignore[arg-type]
    vars(loop).update(kept)
