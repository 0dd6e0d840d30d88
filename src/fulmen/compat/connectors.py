"""Private parts of Lightning's Trainer that other packages use, as thin views of ours. They hold no state of a run."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from fulmen.metrics.store import Entry
from fulmen.runtime.resolve import resolve
from fulmen.runtime.strategies.base import Strategy
from fulmen.runtime.strategies.parallel import ParallelStrategy
from fulmen.trainer import defaults, run
from fulmen.trainer.borrowed import CONNECTORS
from fulmen.trainer.checkpoints import restoring, saving
from fulmen.trainer.context import RunContext
from fulmen.trainer.loops.base import view_of
from fulmen.utilities.overrides import accepted

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def _context(trainer: Trainer) -> RunContext:
    return trainer.fit_loop.context


class _View:
    """Packages may call its methods. The Trainer does not, so a run refuses a subclass that overrides one."""

    is_never_called = True


class _AcceleratorConnector(_View):
    """What Trainer flags resolve to. Packages build one to learn which device "auto" means."""

    def __init__(self, devices: Any = "auto", num_nodes: int = 1, accelerator: Any = "auto", **flags: Any) -> None:
        devices, accelerator = "auto" if devices is None else devices, accelerator or "auto"
        self.describe(resolve(accelerator=accelerator, devices=devices, num_nodes=num_nodes, **flags))
        if not isinstance(accelerator, str):
            self._accelerator_flag = accelerator
        wanted = self.accelerator.auto_device_count() if devices == "auto" else devices
        self._devices_flag = self.accelerator.parse_devices(wanted)

    def describe(self, strategy: Strategy) -> _AcceleratorConnector:
        self.accelerator: Any = strategy.accelerator
        self.strategy = self._strategy_flag = strategy
        self.is_distributed = isinstance(strategy, ParallelStrategy)
        self.precision_plugin, self.checkpoint_io = strategy.precision_plugin, strategy.checkpoint_io
        self.cluster_environment = strategy.cluster_environment
        self._parallel_devices, self._num_nodes_flag = strategy.parallel_devices, strategy.num_nodes
        self._precision_flag = strategy.precision_plugin.precision
        self._accelerator_flag = strategy.root_device.type.replace("xla", "tpu")
        return self


class CheckpointConnector(_View):
    """Saves and restores in parts, for MLflow's autolog, finetuning-scheduler and NeMo."""

    def __init__(self, trainer: Trainer, resume_from_checkpoint: Any = None) -> None:
        self.trainer = trainer
        self._loaded_checkpoint: dict[str, Any] = {}

    @property
    def _ckpt_path(self) -> Any:
        return self.trainer.ckpt_path

    def dump_checkpoint(self, weights_only: bool | None = False) -> dict[str, Any]:
        """A checkpoint's contents, with no word to other ranks. It resumes as one from Lightning does."""
        return saving.dump(self.trainer, bool(weights_only))

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        load = self.trainer.strategy.load_checkpoint
        self._loaded_checkpoint = (
            load(checkpoint_path, **accepted(load, weights_only=weights_only)) if checkpoint_path else {}
        )

    def resume_end(self) -> None:
        self._loaded_checkpoint = {}

    def _restore(self, *parts: str) -> None:
        if self._loaded_checkpoint:
            restoring.restore_modules(self.trainer, self._loaded_checkpoint, frozenset(parts))

    def _restore_training(self, *parts: str) -> None:
        if self._loaded_checkpoint:
            restoring.restore_training(self.trainer, self._loaded_checkpoint, frozenset(parts))

    def restore_model(self) -> None:
        self._restore("weights")

    def restore_datamodule(self) -> None:
        self._restore("data")

    def restore_callbacks(self) -> None:
        self._restore("callbacks")

    def restore_optimizers(self) -> None:
        self._restore_training("optimizers")

    def restore_lr_schedulers(self) -> None:
        self._restore_training("schedulers")

    def restore_optimizers_and_schedulers(self) -> None:
        self._restore_training("optimizers", "schedulers")

    def restore_precision_plugin_state(self) -> None:
        precision = self.trainer.precision_plugin
        if type(precision).__qualname__ in self._loaded_checkpoint:
            precision.load_state_dict(self._loaded_checkpoint[type(precision).__qualname__])

    def restore_loops(self) -> None:
        self._restore_training("progress")

    def restore_training_state(self) -> None:
        self._restore_training("progress", *(("optimizers", "schedulers") if self.trainer.state.fn == "fit" else ()))

    def restore(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        self.resume_start(checkpoint_path, weights_only)
        self._restore("weights", "data", "callbacks")
        self.restore_training_state()
        self.resume_end()


class LoggerConnector(_View):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def configure_logger(self, logger: Any) -> None:
        self.trainer.loggers = defaults.make_loggers(logger, self.trainer.default_root_dir, False)

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        _context(self.trainer).write_row(metrics, step)

    @property
    def should_update_logs(self) -> bool:
        every, step = self.trainer.log_every_n_steps, self.trainer.progress.logger_step
        return bool(every) and ((step + 1) % every == 0 or self.trainer.should_stop)

    callback_metrics, logged_metrics = view_of("trainer.callback_metrics"), view_of("trainer.logged_metrics")
    progress_bar_metrics = view_of("trainer.progress_bar_metrics")
    _callback_metrics, _logged_metrics, _progress_bar_metrics = callback_metrics, logged_metrics, progress_bar_metrics

    @property
    def metrics(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "callback": trainer.callback_metrics,
            "log": trainer.logged_metrics,
            "pbar": trainer.progress_bar_metrics,
        }


class CallbackConnector:
    """A Trainer subclass that swaps in one of its own gets its default callbacks through it."""

    _reorder_callbacks = staticmethod(defaults.ordered)

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_trainer_init(
        self,
        callbacks: object,
        enable_checkpointing: bool,
        enable_progress_bar: bool,
        default_root_dir: str | None,
        enable_model_summary: bool,
        max_time: object = None,
    ) -> None:
        self.trainer._default_root_dir = default_root_dir or self.trainer._default_root_dir
        self.trainer.callbacks = defaults.checked_callbacks(callbacks)
        self._configure_checkpoint_callbacks(enable_checkpointing)
        self._configure_timer_callback(max_time)
        self._configure_progress_bar(enable_progress_bar)
        self._configure_model_summary_callback(enable_model_summary)
        self.trainer.callbacks = self._reorder_callbacks(self.trainer.callbacks + defaults.external_callbacks())

    def _configure_checkpoint_callbacks(self, enable_checkpointing: bool) -> None:
        defaults.add_checkpointing(self.trainer.callbacks, enable_checkpointing)

    def _configure_timer_callback(self, max_time: object = None) -> None:
        defaults.add_timer(self.trainer.callbacks, max_time)

    def _configure_progress_bar(self, enable_progress_bar: bool = True) -> None:
        defaults.add_progress_bar(self.trainer.callbacks, enable_progress_bar)

    def _configure_model_summary_callback(self, enable_model_summary: bool) -> None:
        defaults.add_summary(self.trainer.callbacks, enable_model_summary)


class DataConnector(_View):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def prepare_data(self) -> None:
        run.prepare_data(self.trainer, _context(self.trainer), wait=False)

    def attach_data(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        test_dataloaders: Any = None,
        predict_dataloaders: Any = None,
        datamodule: Any = None,
    ) -> None:
        """Connect a module and its data without running anything, as for `estimated_stepping_batches`."""
        trainer = model.trainer = self.trainer
        _context(trainer).connect(model)
        if datamodule is not None:
            trainer.datamodule, datamodule.trainer = datamodule, trainer
        loops: Any = (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop)
        given = (train_dataloaders, val_dataloaders, val_dataloaders, test_dataloaders, predict_dataloaders)
        for loop, loaders in zip((*loops, trainer.test_loop, trainer.predict_loop), given, strict=True):
            loop._combined_loader = None
            loop._data_source.attach(loaders, model, datamodule)


class ResultMetric:
    """How one name is being logged."""

    def __init__(self, entry: Entry) -> None:
        sync = SimpleNamespace(should=entry.options.sync_dist)
        self.meta = SimpleNamespace(name=entry.name, fx=entry.hook, sync=sync, **entry.options._asdict())
        self.is_tensor = entry.metric is None


def private_member(trainer: Trainer, name: str) -> Any:
    """The value of `trainer.<name>`."""
    if name == "_results":
        store = _context(trainer).reports.store
        logged = list(map(ResultMetric, store.entries.values())) if store else []
        return store and SimpleNamespace(result_metrics=logged, DATALOADER_SUFFIX="/dataloader_idx_{}")
    if name == "_accelerator_connector":
        return object.__new__(_AcceleratorConnector).describe(trainer.strategy)
    if name == "_checkpoint_connector":  # it holds a checkpoint from one call to the next
        return vars(trainer).setdefault(name, CheckpointConnector(trainer))
    kinds = {"_logger_connector": LoggerConnector, "_callback_connector": CallbackConnector}
    return kinds.get(name, DataConnector)(trainer)


def hand_out_connectors(trainer: Trainer, flags: dict[str, Any]) -> None:
    """While a subclass is built that may swap them: assign the connectors, and let its own add the callbacks."""
    for name in CONNECTORS:
        setattr(trainer, name, private_member(trainer, name))
    names = ("callbacks", "enable_checkpointing", "enable_progress_bar", "default_root_dir", "enable_model_summary")
    settings = flags | {"default_root_dir": trainer._default_root_dir}
    trainer._callback_connector.on_trainer_init(*(settings[name] for name in names), flags["max_time"])


# Lightning's `trainer.call`


def call_module_hook(trainer: Trainer, hook_name: str, *args: Any, pl_module: Any = None, **kwargs: Any) -> Any:
    owner = trainer.lightning_module if pl_module is None else pl_module
    return _context(trainer).hooks.on(owner, hook_name, *args, **kwargs)


def call_datamodule_hook(trainer: Trainer, hook_name: str, *args: Any, **kwargs: Any) -> Any:
    return _context(trainer).hooks.on(trainer.datamodule, hook_name, *args, **kwargs)


def call_strategy_hook(trainer: Trainer, hook_name: str, *args: Any, **kwargs: Any) -> Any:
    return _context(trainer).hooks.on(trainer.strategy, hook_name, *args, **kwargs)


def call_callback_hooks(
    trainer: Trainer, hook_name: str, *args: Any, monitoring_callbacks: bool | None = None, **kwargs: Any
) -> None:
    """With `monitoring_callbacks`, only checkpointing and early stopping if it is True, and only the rest if False."""
    monitors = [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]
    for callback in trainer.callbacks:
        if monitoring_callbacks in (None, any(callback is it for it in monitors)):
            _context(trainer).hooks.on(callback, hook_name, trainer, trainer.lightning_module, *args, **kwargs)
