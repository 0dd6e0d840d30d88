"""A `validate`, `test` or `predict` that a hook starts in the middle of the same Trainer's fit."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from fulmen.trainer.checks import check_module
from fulmen.trainer.loops.evaluation import InferenceLoop
from fulmen.trainer.states import RunningStage, TrainerFn
from fulmen.utilities.seed import isolate_rng


def run_within_fit(
    loop: InferenceLoop, fn: TrainerFn, model: Any, loaders: Any, datamodule: Any, ckpt_path: Any
) -> Any:
    """Run one loop on the module as it is, and leave the fit as it was. Nothing is set up or torn down but the data."""
    trainer, context = loop.trainer, loop.context
    hooks, module = context.hooks, trainer.lightning_module
    if trainer.state.fn is not TrainerFn.FITTING or ckpt_path is not None or model is not module:
        raise RuntimeError(
            f"During its fit, a Trainer can `{fn.value}` only the module that it is fitting, with the present weights,"
            " and one call at a time. Pass that module and no `ckpt_path`, or use another Trainer."
        )
    check_module(trainer, fn.value)
    with ExitStack() as undo:
        undo.enter_context(isolate_rng())
        undo.enter_context(hooks.interlude())
        borrowed: list[Any] = [(trainer.state, "fn"), (trainer.state, "stage"), (context.reports, "store")]
        borrowed += [(loop, "inference_mode"), *((submodule, "training") for submodule in module.modules())]
        for owner, name in borrowed:
            undo.callback(setattr, owner, name, getattr(owner, name))
        undo.callback(loop.teardown)
        context.reports.publish()
        context.log_to(None)
        trainer.state.fn, trainer.state.stage = fn, RunningStage(fn.value)
        hooks.datamodule = datamodule
        loop.inference_mode = False  # a tensor that the module keeps from here must stay fit for training
        loop._combined_loader = None
        loop._data_source.attach(loaders, module, datamodule)
        if datamodule is not None:
            datamodule.trainer = trainer
            hooks.on(datamodule, "setup", stage=fn)
        return loop.run()  # type: ignore[attr-defined]
