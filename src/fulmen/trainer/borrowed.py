"""The Trainer's members that exist only for compatibility. Each imports its code when it is first used."""

from inspect import Parameter
from typing import Any

from fulmen.dialect import current_dialect
from fulmen.names.members import Lent

CONNECTORS = tuple(f"_{it}_connector" for it in ("accelerator", "callback", "checkpoint", "data", "logger"))
_SWAPPING = ("__setattr__", *CONNECTORS)


class _Of19:
    """A member that `fulmen.legacy` provides, and that imports it only when it is used."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: Any = None) -> Any:
        if trainer is None and self.name not in ("default_attributes", "match_env_arguments"):
            return self
        from fulmen.legacy.members import member

        return member(trainer, owner or type(trainer), self.name)


class Members19:
    """The Trainer's members that only Lightning 1.9 has."""

    tuner, tuning, auto_lr_find, auto_scale_batch_size = (_Of19() for _ in range(4))
    reset_train_dataloader, reset_val_dataloader, reset_test_dataloader = (_Of19() for _ in range(3))
    reset_predict_dataloader, default_attributes, match_env_arguments = (_Of19() for _ in range(3))
    track_grad_norm, move_metrics_to_cpu, resume_from_checkpoint, amp_backend = (_Of19() for _ in range(4))
    optimizer_frequencies, data_parallel, prediction_writer_callbacks = (_Of19() for _ in range(3))
    accumulation_scheduler = _Of19()

    def tune(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        scale_batch_size_kwargs: dict[str, Any] | None = None,
        lr_find_kwargs: dict[str, Any] | None = None,
        method: str = "fit",
    ) -> dict[str, Any]:
        """Run the searches that `auto_scale_batch_size` and `auto_lr_find` ask for, and set what they find."""
        from fulmen.legacy.members import tune

        data = (model, train_dataloaders, val_dataloaders, dataloaders, datamodule, method)
        return tune(self, data, scale_batch_size_kwargs, lr_find_kwargs)


class _Older(_Of19):
    def __get__(self, trainer: Any, owner: Any = None) -> Any:
        if trainer is not None and not trainer.dialect.old_hooks:
            raise AttributeError(f"Lightning 2 has no `trainer.{self.name}`. Try `fulmen run --dialect 1.4`.")
        return super().__get__(trainer, owner)


class OlderMembers:
    """The Trainer's members that Lightning removed between 1.0 and 1.8."""

    root_gpu, gpus, num_gpus, on_gpu, on_tpu, num_processes, data_parallel_device_ids = (_Older() for _ in range(7))
    training_type_plugin, use_ddp, use_dp, use_amp, lr_schedulers, get_model = (_Older() for _ in range(6))
    running_sanity_check, progress_bar_dict, batch_idx, total_batch_idx = (_Older() for _ in range(4))
    weights_save_path, terminate_on_nan, slurm_job_id = (_Older() for _ in range(3))

    @classmethod
    def _removed_parameters(cls) -> list[Parameter]:
        from fulmen.legacy.flags import OLDER

        return OLDER if current_dialect().name == "1.9" else []


class _Private(_Of19):
    def __get__(self, trainer: Any, owner: Any = None) -> Any:
        if trainer is None:
            return self
        from fulmen.compat.connectors import private_member

        return private_member(trainer, self.name)


class PrivateMembers:
    """Private parts of Lightning's Trainer that other packages use."""

    _accelerator_connector, _callback_connector, _checkpoint_connector = (_Private() for _ in range(3))
    _data_connector, _logger_connector, _results = (_Private() for _ in range(3))
    _evaluation_loop, _teardown = Lent(), Lent()


def may_swap_connectors(cls: type) -> bool:
    """Whether a subclass of the Trainer watches for the assignment of a connector."""
    return any(name in vars(base) for base in cls.__mro__[:-1] if base is not PrivateMembers for name in _SWAPPING)
