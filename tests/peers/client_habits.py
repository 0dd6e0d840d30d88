"""What packages built on Lightning do beyond its documented API. Prints what each habit lets them observe.

Run under `python` and under `fulmen run`, the two outputs must be equal.
"""

import importlib
import inspect
import json
import logging
import os
import tempfile
import traceback
import warnings

import lightning as L
import torch
from lightning.pytorch import callbacks, loggers, plugins, strategies
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.core.mixins import HyperparametersMixin
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.utilities.parsing import get_init_args
from torch.utils.data import DataLoader

IMPORTS = {
    "pytorch.callbacks.early_stopping": "EarlyStopping EarlyStoppingReason",
    "pytorch.callbacks.gradient_accumulation_scheduler": "GradientAccumulationScheduler",
    "pytorch.callbacks.progress.tqdm_progress": "Tqdm",
    "pytorch.callbacks.progress.rich_progress": "RichProgressBar RichProgressBarTheme",
    "pytorch.cli": "ArgsType LRSchedulerTypeTuple SaveConfigCallback instantiate_class",
    "pytorch.core.optimizer": "LightningOptimizer",
    "pytorch.core.saving": "get_filesystem _MAP_LOCATION_TYPE",
    "pytorch.loggers": "CometLogger LitLogger MLFlowLogger WandbLogger",
    "pytorch.loggers.logger": "rank_zero_experiment",
    "pytorch.plugins.environments": "LightningEnvironment SLURMEnvironment",
    "pytorch.strategies": "DeepSpeedStrategy FSDPStrategy StrategyRegistry",
    "pytorch.trainer.states": "RunningStage TrainerFn",
    "pytorch.utilities.memory": "is_oom_error",
    "pytorch.utilities.model_summary": "ModelSummary summarize",
    "pytorch.utilities.rank_zero": "rank_prefixed_message rank_zero_info",
    "pytorch.utilities.types": "_EVALUATE_OUTPUT _PREDICT_OUTPUT STEP_OUTPUT",
    "pytorch.utilities.warnings": "PossibleUserWarning",
    "fabric.accelerators": "CUDAAccelerator",
    "fabric.plugins": "BitsandbytesPrecision",
    "fabric.plugins.io.checkpoint_io": "CheckpointIO",
    "fabric.plugins.io.torch_io": "TorchCheckpointIO",
    "fabric.strategies": "FSDPStrategy ModelParallelStrategy XLAStrategy",
    "fabric.utilities": "ThroughputMonitor measure_flops",
    "fabric.utilities.cloud_io": "_load",
    "fabric.utilities.init": "_materialize_meta_tensors",
    "fabric.utilities.load": "_lazy_load _NotYetLoadedTensor",
    "fabric.utilities.testing": "_runif_reasons",
    "fabric.utilities.types": "_DEVICE _MAP_LOCATION_TYPE _PATH",
}


class Model(L.LightningModule):
    def __init__(self, lr=0.1, secret="x"):
        super().__init__()
        self.save_hyperparameters()
        L.seed_everything(1)
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, batch):
        return self.layer(batch)

    def training_step(self, batch, batch_idx):
        return self(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(batch).square().mean(), prog_bar=True)

    def train_dataloader(self):
        return DataLoader(torch.arange(12.0).reshape(6, 2).cos(), batch_size=2)

    val_dataloader = predict_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def fit(*given, model=None, ckpt_path=None, **flags):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = L.Trainer(callbacks=list(given), **{**quiet, "accelerator": "cpu", "max_epochs": 3, **flags})
    trainer.fit(model or Model(), ckpt_path=ckpt_path)
    return trainer


def weights(trainer):
    return trainer.lightning_module.layer.weight.tolist()


def deep_imports():
    roots = {"pytorch": "pytorch_lightning", "fabric": "lightning_fabric"}
    found = []
    for path, names in IMPORTS.items():
        side, _, rest = path.partition(".")
        for module in (f"lightning.{path}", f"{roots[side]}.{rest}"):
            found += [name for name in names.split() if hasattr(importlib.import_module(module), name)]
    return found


def checkpointing_through_private_methods():
    class Saver(callbacks.ModelCheckpoint):
        def _update_best_and_save(self, current, trainer, monitor_candidates):
            calls.append(["update", round(current.item(), 5), sorted(monitor_candidates)])
            super()._update_best_and_save(current, trainer, monitor_candidates)

        def _save_checkpoint(self, trainer, filepath):
            calls.append(["save", os.path.basename(filepath)])
            super()._save_checkpoint(trainer, filepath)

        def _remove_checkpoint(self, trainer, filepath):
            calls.append(["remove", os.path.basename(filepath)])
            super()._remove_checkpoint(trainer, filepath)

        def on_train_batch_end(self, trainer, *args):
            facts = self._should_skip_saving_checkpoint(trainer), self._should_save_on_train_epoch_end(trainer)
            calls.append([*facts, self._last_global_step_saved, sorted(self._monitor_candidates(trainer))])

    calls = []
    fit(Saver(monitor="val_loss"))
    return calls


def checkpointing_that_is_skipped_or_moved():
    class Saver(callbacks.ModelCheckpoint):
        def _should_skip_saving_checkpoint(self, trainer):
            return trainer.current_epoch == 1 or super()._should_skip_saving_checkpoint(trainer)

        def _should_save_on_train_epoch_end(self, trainer):
            return False

        def _monitor_candidates(self, trainer):
            return {**super()._monitor_candidates(trainer), "extra": torch.tensor(7.0)}

    fit(Saver("moved", "{epoch}-{extra}", save_top_k=-1))
    return sorted(os.listdir("moved"))


def stopping_criteria():
    class Loud(callbacks.EarlyStopping):
        def _evaluate_stopping_criteria(self, current):
            stop, _ = super()._evaluate_stopping_criteria(current)
            seen.append([bool(stop), self.wait_count])
            return len(seen) == 2, "enough"

    seen = []
    return seen, fit(Loud("val_loss"), max_epochs=9).current_epoch


def bars():
    class Rich(callbacks.RichProgressBar):
        def _get_train_description(self, current_epoch):
            seen.append(current_epoch)
            return "round"

    class Bar(callbacks.TQDMProgressBar):
        def init_sanity_tqdm(self):
            seen.append("sanity")
            return super().init_sanity_tqdm()

        def init_train_tqdm(self):
            seen.append("train")
            bar = super().init_train_tqdm()
            bar.disable = True
            return bar

        def init_validation_tqdm(self):
            seen.append("validation")
            return callbacks.progress.tqdm_progress.Tqdm(disable=True)

    seen = []
    for bar in (Rich(), Bar()):
        fit(bar, enable_progress_bar=True)
    return list(dict.fromkeys(seen))


def trainer_internals():
    class Writer(callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
            seen.append(batch_indices)

    seen, trainer = [], fit(profiler="simple")
    trainer.callbacks.append(Writer("epoch"))
    trainer.predict(trainer.lightning_module)
    trainer._model, trainer.logdir, trainer.should_stop = "anything", "anywhere", True
    return [
        trainer._accelerator_connector.is_distributed,
        trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined(),
        trainer.lightning_module._trainer is trainer,
        [str(trainer.strategy.root_device), trainer.strategy.broadcast(1), trainer.barebones, trainer.num_devices],
        "predict_step" in trainer.profiler.summary(),
        seen,
    ]


def asking_what_auto_means():
    connectors = [_AcceleratorConnector(accelerator=it, devices=n) for it, n in (("cpu", "auto"), ("cpu", 2))]
    return [[it._accelerator_flag, it._devices_flag] for it in connectors]


def replacing_how_checkpoints_load():
    class Unsafe(plugins.TorchCheckpointIO):
        def load_checkpoint(self, path, map_location=None, **kwargs):
            seen.append("plugin")
            return torch.load(path, weights_only=False)

    def load(path, *args, **kwargs):
        seen.append("strategy")
        return torch.load(path, weights_only=False)

    seen, path = [], fit().checkpoint_callback.best_model_path
    resumed = fit(plugins=[Unsafe()], ckpt_path=path, max_epochs=4)
    resumed.strategy.load_checkpoint, path = load, resumed.checkpoint_callback.best_model_path
    return seen, weights(resumed), resumed.validate(Model(), ckpt_path=path, verbose=False)


def registering_hardware():
    class Toy(CPUAccelerator):
        @staticmethod
        def name():
            return "toy"

    class OnToy(strategies.SingleDeviceStrategy):
        strategy_name = "toy_single"

        def __init__(self, device="cpu", accelerator=None, checkpoint_io=None, precision_plugin=None):
            super().__init__(
                accelerator=accelerator, device=device, checkpoint_io=checkpoint_io, precision_plugin=precision_plugin
            )

    AcceleratorRegistry.register("toy", Toy, description="A toy")
    strategies.StrategyRegistry.register("toy_single", OnToy, description="One toy")
    trainer = fit(accelerator="toy", strategy="toy_single")
    return type(trainer.accelerator).__name__, type(trainer.strategy).__name__, weights(trainer)


def hyperparameters_by_hand():
    class Base(L.LightningModule):
        def __init__(self, depth=1):
            super().__init__()
            frame = inspect.currentframe()
            found = get_init_args(frame)
            self.save_hyperparameters({name: it for name, it in found.items() if name not in self.hparams})

    class Child(Base):
        def __init__(self, width=2, **kwargs):
            self.save_hyperparameters()
            super().__init__(**kwargs)

    class Plain(torch.nn.Module, HyperparametersMixin):
        def __init__(self, size=3, skipped=4):
            super().__init__()
            self.save_hyperparameters(ignore="skipped")

    model = Model()
    del model._hparams["secret"], model._hparams_initial["secret"]
    saved = torch.load(fit(model=model).checkpoint_callback.best_model_path)
    return dict(Child(depth=5).hparams), dict(Plain().hparams), saved["hyper_parameters"], saved["hparams_name"]


def names_that_collide():
    class Colliding(Model):
        example_input_array = property(lambda self: torch.ones(1, 2))

        @property
        def current_epoch(self):
            return self.trainer.current_epoch + 10

        def on_epoch_end(self, outputs):
            raise AssertionError("This is the package's own method, not a hook.")

        def on_train_epoch_end(self):
            seen.append(self.current_epoch)

    seen, model = [], Colliding()
    model.val_dataloader = None
    model.validation_step = None
    return seen, weights(fit(model=model, enable_model_summary=True))


def subclassing_the_trainer_and_a_logger():
    class Logger(loggers.TensorBoardLogger):
        def log_metrics(self, metrics, step=None):
            seen.append([step, sorted(metrics)])
            super().log_metrics(metrics, step)

        def finalize(self, status):
            seen.append(status)
            super().finalize(status)

    class Trainer(L.Trainer):
        def __init__(self, extra, **flags):
            super().__init__(accelerator="cpu", enable_progress_bar=False, **flags)
            self.extra = extra

    seen = []
    Trainer(1, max_epochs=1, logger=Logger("events")).fit(Model())
    return seen


def the_trainers_signature():
    names = set(inspect.signature(L.Trainer.__init__).parameters)
    kinds = {it.kind.name for it in inspect.signature(L.Trainer.__init__).parameters.values()}
    return sorted(names & {"gpus", "auto_select_gpus", "track_grad_norm", "auto_lr_find", "devices"}), sorted(kinds)


def fabric_internals():
    fabric = L.Fabric(accelerator="cpu", precision="bf16-true")
    converted = fabric._precision.convert_module(torch.nn.Linear(1, 1))
    return str(converted.weight.dtype), fabric.strategy.precision.precision, fabric.accelerator.auto_device_count()


HABITS = [
    deep_imports,
    checkpointing_through_private_methods,
    checkpointing_that_is_skipped_or_moved,
    stopping_criteria,
    bars,
    trainer_internals,
    asking_what_auto_means,
    replacing_how_checkpoints_load,
    registering_hardware,
    hyperparameters_by_hand,
    names_that_collide,
    subclassing_the_trainer_and_a_logger,
    the_trainers_signature,
    fabric_internals,
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    results = {}
    for habit in HABITS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            try:
                results[habit.__name__] = habit()
            except Exception:
                results[habit.__name__] = {"error": traceback.format_exc()}
    print("\n" + json.dumps(results))
