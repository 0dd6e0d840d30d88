"""The strategy that hands a module and its optimizer to DeepSpeed's engine."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fulmen._torch.private import tensor_tables
from fulmen.runtime.accelerators import Accelerator
from fulmen.runtime.deepspeed import config as configs
from fulmen.runtime.deepspeed import files as engine_files
from fulmen.runtime.deepspeed import window
from fulmen.runtime.deepspeed.precision import DeepSpeedPrecision
from fulmen.runtime.environments import ClusterEnvironment
from fulmen.runtime.precision import DTYPES, DoublePrecision, HalfPrecision, MixedPrecision, Precision
from fulmen.runtime.state import plain_state_dict
from fulmen.runtime.strategies.parallel import DEFAULT_TIMEOUT, ProcessGroupStrategy
from fulmen.storage import files, shards
from fulmen.storage.checkpoint_io import TorchCheckpointIO
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.imports import is_installed, require
from fulmen.utilities.rank_zero import rank_zero_warn
from fulmen.utilities.types import PathLike

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_CLIPPING_BY_HAND = ("clipping by hand", "Set Trainer(gradient_clip_val=...), or 'gradient_clipping' in the config")
_IN_ENGINE = "deepspeed_tag"  # stands in a checkpoint for a state that is in the engine's files


def _leave_gradients(set_to_none: bool = True) -> None:
    """An optimizer's `zero_grad` under ZeRO, whose step clears the gradients and goes on using their memory."""


class DeepSpeedStrategy(ProcessGroupStrategy):
    """ZeRO `stage` 1 shards optimizer state over the ranks, 2 also gradients, and 3 also parameters.

    `config` is DeepSpeed's own configuration, as a dict or a JSON file, and takes the place of the arguments that
    would go into one. A checkpoint is a folder; `convert_zero_checkpoint_to_fp32_state_dict` makes one file of it.
    """

    strategy_name = "deepspeed"
    DEEPSPEED_ENV_VAR = "PL_DEEPSPEED_CONFIG_PATH"
    is_sharded = communicates_in_forward = holds_gradients = restore_checkpoint_after_setup = True
    allows_inference_mode = False

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        zero_optimization: bool = True,
        stage: int = 2,
        remote_device: str | None = None,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        offload_params_device: str = "cpu",
        nvme_path: str = "/local_nvme",
        params_buffer_count: int = 5,
        params_buffer_size: int = 100_000_000,
        max_in_cpu: int = 1_000_000_000,
        offload_optimizer_device: str = "cpu",
        optimizer_buffer_count: int = 4,
        block_size: int = 1048576,
        queue_depth: int = 8,
        single_submit: bool = False,
        overlap_events: bool = True,
        thread_count: int = 1,
        pin_memory: bool = False,
        sub_group_size: int = 1_000_000_000_000,
        contiguous_gradients: bool = True,
        overlap_comm: bool = True,
        allgather_partitions: bool = True,
        reduce_scatter: bool = True,
        allgather_bucket_size: int = 200_000_000,
        reduce_bucket_size: int = 200_000_000,
        zero_allow_untested_optimizer: bool = True,
        logging_batch_size_per_gpu: str | int | None = "auto",
        config: PathLike | dict[str, Any] | None = None,
        logging_level: int = logging.WARNING,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        loss_scale: float = 0,
        initial_scale_power: int = 16,
        loss_scale_window: int = 1000,
        hysteresis: int = 2,
        min_loss_scale: int = 1,
        partition_activations: bool = False,
        cpu_checkpointing: bool = False,
        contiguous_memory_optimization: bool = False,
        synchronize_checkpoint_boundary: bool = False,
        load_full_weights: bool = False,
        precision_plugin: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        exclude_frozen_parameters: bool = False,
        precision: Precision | None = None,
    ) -> None:
        given = dict(locals())
        if not is_installed("deepspeed"):  # it is imported later, once it can be told which device to use
            require("deepspeed", extra="deepspeed")
        super().__init__(accelerator, parallel_devices, cluster_environment, None, precision_plugin, precision)
        config = config or os.environ.get(self.DEEPSPEED_ENV_VAR)
        self.config = configs.read_config(config) if config else configs.config_from_arguments(given)
        self.remote_device, self.load_full_weights = remote_device, load_full_weights
        self.exclude_frozen_parameters, self.logging_level = exclude_frozen_parameters, logging_level
        self._loss_scaling, self._batch_size = configs.loss_scaling(given), logging_batch_size_per_gpu
        self._process_group_backend, self._timeout = process_group_backend, timeout
        self._engines: list[Any] = []  # the Trainer has one; Fabric one for each module that it has set up
        self._to_save: list[Any] = []
        self._source: tuple[PathLike, bool | None] = ("", None)  # the latest checkpoint read, and `weights_only`

    @property
    def zero_stage_3(self) -> bool:
        """Whether parameters are sharded."""
        return self.config.get("zero_optimization", {}).get("stage") == 3

    @property
    def deepspeed_engine(self) -> Any:
        """The latest engine."""
        return self._engines[-1] if self._engines else None

    # Setting up

    def _configure_launcher(self) -> None:
        plugin, configured = self.precision_plugin, configs.configured_precision(self.config)
        if type(plugin) in (Precision, MixedPrecision, HalfPrecision, DoublePrecision):
            name = configured if configured and plugin.precision == "32-true" else plugin.precision
            self.precision_plugin = DeepSpeedPrecision(name)
            self.precision_plugin.for_fabric = plugin.for_fabric
        elif not isinstance(plugin, DeepSpeedPrecision):
            self._refuse(type(plugin).__name__, "Use the `precision` flag, or strategy='ddp'")
        if configured and DTYPES[configured] is not DTYPES[self.precision_plugin.precision]:
            self._refuse(f"precision={plugin.precision!r} and a config for {configured}", "Set only one of the two")
        if type(self.checkpoint_io) is not TorchCheckpointIO:
            self._refuse(type(self.checkpoint_io).__name__, "The engine writes its own files, so leave the plugin out")
        super()._configure_launcher()

    def _refuse(self, what: str, fix: str) -> NoReturn:
        raise MisconfigurationException(f"DeepSpeedStrategy does not work with {what}. {fix}.")

    def setup_distributed(self) -> None:
        super().setup_distributed()
        os.environ.setdefault("DS_ACCELERATOR", self.root_device.type)
        ranks = {"RANK": self.global_rank, "LOCAL_RANK": self.local_rank, "WORLD_SIZE": self.world_size}
        os.environ.update({name: str(value) for name, value in ranks.items()})
        deepspeed = require("deepspeed", extra="deepspeed")
        deepspeed.utils.logger.setLevel(self.logging_level)
        deepspeed.init_distributed(self._process_group_backend, auto_mpi_discovery=False, verbose=False)

    def _full_config(self, **changes: Any) -> dict[str, Any]:
        precision = self.precision_plugin.precision
        return configs.completed(self.config | changes, precision, self._loss_scaling, self._batch_size)

    def model_sharded_context(self) -> AbstractContextManager:
        """Under stage 3, each layer is sharded as soon as it is built."""
        options = {"enabled": self.zero_stage_3, "remote_device": self.remote_device}
        return require("deepspeed").zero.Init(config_dict_or_path=self._full_config(), **options)

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with self.model_sharded_context() if self.zero_stage_3 else super().module_init_context(empty_init):
            yield

    def tensor_init_context(self, empty_init: bool | None = None) -> AbstractContextManager:  # type: ignore[override]
        return (
            self.precision_plugin.tensor_init_context()
            if self.zero_stage_3
            else super().tensor_init_context(empty_init)
        )

    def module_to_device(self, module: Module) -> None:
        if not self.zero_stage_3:  # the whole module may not fit there
            super().module_to_device(module)

    def _new_engine(self, module: Module, optimizer: Any, scheduler: Any, config: dict[str, Any]) -> Any:
        deepspeed = require("deepspeed")
        trained = [it for it in module.parameters() if it.requires_grad] if "optimizer" in config else None
        options = {"optimizer": optimizer, "lr_scheduler": scheduler, "model_parameters": trained}
        # The engine would take its GPU from LOCAL_RANK, which is another one under `devices=[2, 3]`.
        place = SimpleNamespace(device_rank=self.root_device.index) if self.root_device.type == "cuda" else None
        engine = deepspeed.initialize(place, model=module, config=config, dist_init_required=False, **options)[0]
        if any(config.get("activation_checkpointing", {}).values()):
            deepspeed.checkpointing.configure(None, deepspeed_config=config)
        if engine.basic_optimizer is not None and engine.zero_optimization():
            engine.basic_optimizer.zero_grad = _leave_gradients
        self._engines.append(engine)
        self.precision_plugin.engine = engine  # type: ignore[attr-defined]
        return engine

    def setup(self, trainer: "Trainer") -> None:
        module, fitting = self.lightning_module, trainer.state.fn == "fit"
        self.accelerator.setup(trainer)
        if self._engines and not fitting and self.deepspeed_engine.module is module:
            self.model = self.deepspeed_engine
            return
        while self._engines:
            self._engines.pop().destroy()
        self.precision_plugin.convert_module(self._layer_sync.apply(module) if self._layer_sync else module)
        self.model_to_device()
        if fitting:
            self._set_up_training(trainer)
        else:  # without an optimizer, only parameters can be sharded
            config = self._full_config(**({} if self.zero_stage_3 else {"zero_optimization": {"stage": 0}}))
            config = {key: value for key, value in config.items() if key not in ("optimizer", "scheduler")}
            self.model = self._new_engine(module, None, None, config)

    def _set_up_training(self, trainer: Any) -> None:
        clipping = {} if trainer.gradient_clip_val is None else {"gradient_clipping": float(trainer.gradient_clip_val)}
        if self.config.get("gradient_accumulation_steps", 1) != 1:
            self._refuse("'gradient_accumulation_steps' in its config", "Use Trainer(accumulate_grad_batches=...)")
        if clipping and trainer.gradient_clip_algorithm == "value":
            self._refuse("gradient_clip_algorithm='value'", "Clip by norm")
        if any(getattr(it, "save_trainable_only", False) for it in trainer.checkpoint_callbacks):
            self._refuse("save_trainable_only=True", "Pass exclude_frozen_parameters=True to the strategy")
        if "optimizer" in self.config:
            rank_zero_warn("The DeepSpeed config names an optimizer, so `configure_optimizers` is not called.")
            self.optimizers, self.lr_scheduler_configs = [], []
        else:
            self.setup_optimizers(trainer)
        if "scheduler" in self.config and self.lr_scheduler_configs:
            self._refuse("a scheduler both in its config and from `configure_optimizers`", "Keep one of the two")
        config = self._full_config(**clipping)
        self.model = self._new_engine(self.lightning_module, self._only(self.optimizers), None, config)
        self.optimizers = [self.model.basic_optimizer]

    def _only(self, optimizers: list[Any]) -> Any:
        if len(optimizers) > 1:
            self._refuse(f"{len(optimizers)} optimizers for one module", "Use one, with several parameter groups")
        return next(iter(optimizers), None)

    def setup_module(self, module: Module) -> Module:
        return self._new_engine(module, None, None, self._full_config())

    def setup_module_and_optimizers(
        self, module: Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[Module, list[Optimizer], Any]:
        """The engine steps a scheduler that is given here."""
        engine = self._new_engine(module, self._only(optimizers), scheduler, self._full_config())
        return engine, optimizers, scheduler

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._refuse("`setup_optimizers`", "Call `fabric.setup(module, optimizer)`")

    # Steps

    def _engine_of(self, part: Any) -> Any:
        return next((it for it in self._engines if part is it.module or part is it.basic_optimizer), None)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, model: Module | None = None, **kwargs: Any
    ) -> Any:
        loss = None if closure is None else closure()
        self._engine_of(optimizer).step(**kwargs)
        return loss

    def backward_without_loss(self) -> None:
        raise RuntimeError("DeepSpeed needs a loss from every `training_step`. Return one that is multiplied by zero.")

    def clip_gradients(self, optimizer: Optimizer, clip_val: float, algorithm: str = "norm") -> None:
        """The engine clips in its step, by the value that it was built with."""
        if algorithm != "norm" or clip_val != self.deepspeed_engine.gradient_clipping():
            self._refuse(*_CLIPPING_BY_HAND)

    def clip_gradients_value(self, module: Module, optimizer: Optimizer, clip_val: float) -> NoReturn:
        self._refuse(*_CLIPPING_BY_HAND)

    def clip_gradients_norm(
        self,
        module: Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> NoReturn:
        self._refuse(*_CLIPPING_BY_HAND)

    # State

    def held_gradients(self) -> dict[str, Tensor] | None:
        return window.gradients_in(self.deepspeed_engine) if window.is_known(self.deepspeed_engine) else None

    def load_held_gradients(self, gradients: dict[str, Tensor]) -> None:
        window.put_back(self.deepspeed_engine, gradients)

    def _state_of(self, obj: Any) -> Any:
        if (engine := self._engine_of(obj)) is None:
            return super()._state_of(obj)
        self._to_save += [] if engine in self._to_save else [engine]
        return {_IN_ENGINE: self._tag(self._to_save.index(engine))}

    @staticmethod
    def _tag(index: int) -> str:
        return f"{engine_files.TAG}_{index}" if index else engine_files.TAG

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._state_of(self.lightning_module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._state_of(optimizer)

    def save_checkpoint(
        self,
        checkpoint: dict[str, Any] | None = None,
        filepath: str | Path | None = None,
        storage_options: Any = None,
        filter: Any = None,
        *,
        path: Any = None,
        state: Any = None,
    ) -> None:
        if filter:
            self._refuse("a `filter`", "To leave frozen weights out, pass exclude_frozen_parameters=True")
        super().save_checkpoint(checkpoint, filepath, storage_options, path=path, state=state)

    def _write(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any) -> None:
        engines, self._to_save = self._to_save, []
        if storage_options is not None or not files.is_local(path):
            self._refuse(f"saving to {path} with storage_options={storage_options!r}", "Give a local path alone")
        if any(engine.basic_optimizer is None for engine in engines):
            self._refuse("saving a module that was set up without an optimizer", "Save in or after training")
        write = functools.partial(self._write_engines, engines)
        shards.save(checkpoint, path, self.global_rank, self.exchange, write)

    def _write_engines(self, engines: list[Any], tensors: dict[str, Any], folder: str) -> None:
        shards.write_by_collectives(tensors, folder)
        for index, engine in enumerate(engines):
            options = {"save_latest": index == 0, "exclude_frozen_parameters": self.exclude_frozen_parameters}
            engine.save_checkpoint(files.local_path(folder), self._tag(index), **options)

    def _read(self, path: PathLike, weights_only: bool | None) -> dict[str, Any]:
        self._source = (path := shards.find_folder(path) or path, weights_only)
        if not engine_files.is_engines_folder(path):
            return super()._read(path, weights_only)
        in_engine = {_IN_ENGINE: os.path.basename(engine_files.ds_checkpoint_dir(path))}
        rest = engine_files.read_rest(path, weights_only)
        is_lightnings = not shards.find_folder(path) and not self.precision_plugin.for_fabric
        return rest | {"state_dict": in_engine, "optimizer_states": [in_engine]} if is_lightnings else rest

    def _restore(self, obj: Any, saved: Any, strict: bool) -> None:
        engine, (path, weights_only) = self._engine_of(obj), self._source
        if not isinstance(saved, Mapping) or _IN_ENGINE not in saved:
            super()._restore(obj, saved, strict)
        elif engine is None or engine.basic_optimizer is None:
            weights = engine_files.whole_weights(path, weights_only, saved[_IN_ENGINE])
            self.load_module_state_dict(obj, weights, strict and not self.exclude_frozen_parameters)
        else:
            engine_files.use_our_files(engine, weights_only)
            whole = obj is not engine.module
            options = {"load_optimizer_states": whole, "load_lr_scheduler_states": whole}
            is_strict = strict and not self.exclude_frozen_parameters
            engine.load_checkpoint(str(path), saved[_IN_ENGINE], load_module_strict=is_strict, **options)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._restore(self.lightning_module, checkpoint["state_dict"], strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._restore(self.optimizers[0], checkpoint["optimizer_states"][0], strict=False)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        if not self.load_full_weights:
            self._refuse("optimizer state from another strategy", "Pass restore=['weights'] or load_full_weights=True")

    def load_module_state_dict(self, module: Module, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load whole weights. Under stage 3, one layer at a time is gathered, filled and sharded again."""
        if not self.zero_stage_3:
            result = super().load_module_state_dict(module, state_dict, strict)
        else:
            names, result = plain_state_dict(module).keys(), None
            if strict and (differing := sorted(names ^ state_dict.keys())):
                raise RuntimeError(f"The checkpoint and {type(module).__name__} differ in the weights {differing}.")
            for prefix, part in module.named_modules():
                parameters, buffers = tensor_tables(part)
                with require("deepspeed").zero.GatheredParameters(list(part.parameters(False)), modifier_rank=0):
                    for name, tensor in (*parameters.items(), *buffers.items()):
                        if tensor is not None and (key := f"{prefix}.{name}".lstrip(".")) in state_dict:
                            tensor.data.copy_(state_dict[key])
        getattr(getattr(self._engine_of(module), "optimizer", None), "refresh_fp32_params", lambda: None)()
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engines": [], "_model": self._lightning_module}
