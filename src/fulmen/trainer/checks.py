"""What can be seen to be wrong with a module before anything runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fulmen.core.module import LightningModule
from fulmen.names.members import refuse_ignored_overrides
from fulmen.utilities.exceptions import MisconfigurationException, did_you_mean
from fulmen.utilities.overrides import accepts, is_overridden, parameters_of, positional_names
from fulmen.utilities.rank_zero import rank_zero_warn
from fulmen.utilities.warnings import PossibleUserWarning

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

FLAGS_OF_19 = """amp_backend amp_level auto_lr_find auto_scale_batch_size auto_select_gpus gpus ipus move_metrics_to_cpu
multiple_trainloader_mode num_processes replace_sampler_ddp resume_from_checkpoint tpu_cores
track_grad_norm""".split()  # noqa: SIM905
_HOOKS_OF_19 = [f"{stage}_{end}" for stage in ("training", "validation", "test") for end in ("step_end", "epoch_end")]
_REMOVED_HOOKS = [f"on_{it}_{point}" for it in ("epoch", "batch", "pretrain_routine") for point in ("start", "end")]
_PARAMETERS_OF_19 = {"optimizer_idx", "opt_idx", "hiddens", "on_tpu", "using_lbfgs"}
# Hooks that 1.9 called with more arguments, and the most that a 2.x version can require.
ARGUMENTS_IN_2 = {
    "training_step": 2,
    "optimizer_step": 4,
    "optimizer_zero_grad": 3,
    "backward": 1,
    "lr_scheduler_step": 2,
    "configure_gradient_clipping": 3,
    "on_before_optimizer_step": 1,
    "on_predict_epoch_end": 0,
}
BATCH_HOOK_ARGUMENTS = {
    f"on_{stage}_batch_{point}": count
    for stage in ("train", "validation", "test", "predict")
    for point, count in (("start", 2), ("end", 3))
}


def _require(module: Any, hook: str, method: str) -> None:
    if not is_overridden(hook, module):
        own = [name for name in dir(type(module)) if not hasattr(LightningModule, name)]
        nearest = did_you_mean(hook, own).replace("Did you mean", "Is it misspelt as")
        raise MisconfigurationException(
            f"`trainer.{method}` needs {type(module).__name__} to define `{hook}`.{nearest}"
        )


def _warn_of_removed_hooks(trainer: Trainer) -> None:
    """A 1.x dialect calls these. In 2.x code, such a name may be a helper's, so it only gets a warning."""
    for owner in (trainer.lightning_module, *trainer.callbacks):
        for name in _REMOVED_HOOKS:
            hook = getattr(type(owner), name, None)
            if callable(hook) and len(positional_names(hook)) == (1 if owner is trainer.lightning_module else 3):
                rank_zero_warn(
                    f"Lightning 2 never calls `{type(owner).__name__}.{name}`. To have it called, start the program"
                    " with `fulmen run --dialect 1.7` or lower."
                )


def _parts(trainer: Trainer) -> list[object]:
    """Everything that a program may have subclassed."""
    strategy, epoch_loop = trainer.strategy, trainer.fit_loop.epoch_loop
    fit_loops = (trainer.fit_loop, epoch_loop, epoch_loop.val_loop)
    loops = (*fit_loops, trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
    connectors = [it for name, it in vars(trainer).items() if "_connector" in name]
    plugins = (strategy.accelerator, strategy.precision_plugin, strategy.checkpoint_io, strategy.cluster_environment)
    owners = (trainer, trainer.lightning_module, trainer.datamodule, *trainer.callbacks, *trainer.loggers)
    return [*owners, *loops, *connectors, strategy, *plugins, trainer.profiler]


def check_module(trainer: Trainer, method: str) -> None:
    module = trainer.lightning_module
    refuse_ignored_overrides(_parts(trainer))
    if not trainer.dialect.old_hooks:
        _warn_of_removed_hooks(trainer)
    if is_overridden("configure_model", module) and is_overridden("configure_sharded_model", module):
        raise RuntimeError("`configure_sharded_model` is the older name of `configure_model`. Define only the latter.")
    if method == "predict":
        if module.predict_step is None or not (
            is_overridden("predict_step", module) or is_overridden("forward", module)
        ):
            raise MisconfigurationException("`trainer.predict` needs the module to define `predict_step` or `forward`.")
    elif method != "fit":
        _require(module, "validation_step" if method == "validate" else "test_step", method)
    else:
        _require(module, "training_step", method)
        _require(module, "configure_optimizers", method)
        _check_training(trainer, module)


def _check_training(trainer: Trainer, module: LightningModule) -> None:
    if not module.automatic_optimization:
        if trainer.gradient_clip_val:
            raise MisconfigurationException(
                "gradient_clip_val has no effect in manual optimization. Call `self.clip_gradients` in the step."
            )
        if trainer.accumulate_grad_batches != 1:
            raise MisconfigurationException(
                "accumulate_grad_batches has no effect in manual optimization. Step the optimizer every few batches."
            )
    has_data = trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()
    if has_data != is_overridden("validation_step", module) and trainer.limit_val_batches:
        missing = "no `validation_step`" if has_data else "a `validation_step` but no validation data"
        rank_zero_warn(f"Validation is skipped: there is {missing}.", category=PossibleUserWarning)


def has_signature_of_19(name: str, hook: Any, leading: int) -> bool:
    """Whether a hook, after its `leading` arguments, wants one that only 1.9 passes."""
    required = sum(it.default is it.empty and it.kind < it.VAR_POSITIONAL for it in parameters_of(hook))
    most = ARGUMENTS_IN_2[name] if name in ARGUMENTS_IN_2 else BATCH_HOOK_ARGUMENTS[name]
    return required > leading + most or not _PARAMETERS_OF_19.isdisjoint(positional_names(hook))


def signs_of_19(trainer: Trainer) -> list[str]:
    """The hooks of the module and the callbacks that only Lightning 1.9 would call as they are written."""
    module = trainer.lightning_module
    found = [name for name in _HOOKS_OF_19 if is_overridden(name, module)]
    if not trainer.dialect.old_hooks:  # in 2.x code, such a name may be a helper's
        found = [name for name in found if accepts(getattr(module, name), 1)]
    truncates = module.truncated_bptt_steps and (trainer.dialect.old_hooks or accepts(module.training_step, 3))
    found += ["truncated_bptt_steps"] if truncates else []
    for owner in (module, *trainer.callbacks):
        for name in (*ARGUMENTS_IN_2, *BATCH_HOOK_ARGUMENTS):
            if (owner is module or name.startswith("on_")) and is_overridden(name, owner):
                found += [name] * has_signature_of_19(name, getattr(owner, name), 0 if owner is module else 2)
    return found
