"""Lightning programs that use the built-in callbacks and the Tuner. Prints what each one lets a user observe.

Run under `python` and under `fulmen run`, the two outputs must be equal. Arguments select programs by prefix.
"""

import hashlib
import json
import logging
import os
import sys
import tempfile
import traceback
import warnings

import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks
from pytorch_lightning.tuner.tuning import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

OLD = pl.__version__.startswith("1.")


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else hashlib.sha1(value.detach().numpy().tobytes()).hexdigest()[:6]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items() if key != "fulmen"}
    return [plain(item) for item in value] if isinstance(value, (list, tuple)) else value


def digest(state):
    return hashlib.sha1(json.dumps(plain(dict(state)), sort_keys=True).encode()).hexdigest()[:8]


class Rows(pl.loggers.Logger):
    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append([step, plain(dict(metrics))])


class Model(pl.LightningModule):
    def __init__(self, norm=True, schedule="epoch", groups=False, shuffle=True, fits=10**6, samples=24):
        super().__init__()
        pl.seed_everything(3)
        self.backbone = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6) if norm else nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(6, 1)
        self.data = TensorDataset(torch.randn(samples, 4), torch.randn(samples, 1))
        self.schedule, self.groups, self.shuffle, self.fits = schedule, groups, shuffle, fits
        self.lr, self.batch_size, self.seen = 0.05, 6, []

    def loss(self, batch):
        if self.batch_size > self.fits:
            raise RuntimeError("CUDA out of memory.")
        return nn.functional.mse_loss(self.head(self.backbone(batch[0])), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.seen.append(self.loss(batch).item())

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch[0].sum()

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=self.batch_size, shuffle=self.shuffle)

    def val_dataloader(self):
        return DataLoader(self.data, batch_size=24)

    def on_train_epoch_end(self):
        self.seen.append([group["lr"] for group in self.trainer.optimizers[0].param_groups])

    def configure_optimizers(self):
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if self.groups:
            parameters = [{"params": parameters[:2], "name": "first"}, {"params": parameters[2:], "lr": 0.01}]
        optimizer = torch.optim.SGD(parameters, lr=self.lr, momentum=0.9)
        if not self.schedule:
            return optimizer
        decay = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return [optimizer], [{"scheduler": decay, "interval": self.schedule}]


def uncounted():
    """Without batch norm's count of batches, a whole number that Lightning averages and we do not."""
    model = Model()
    model.backbone[1].num_batches_tracked = None
    return model


def trainer_with(*given, **flags):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    settings = {**quiet, "accelerator": "cpu", "max_epochs": 5, "log_every_n_steps": 3, **flags}
    return pl.Trainer(callbacks=list(given), logger=Rows(), **settings)


def outcome(trainer, model):
    position = [trainer.current_epoch, trainer.global_step, trainer.max_epochs, trainer.accumulate_grad_batches]
    return {"weights": digest(model.state_dict()), "position": position, "seen": model.seen, "log": trainer.logger.rows}


def fit(callback, *more, model=None, **flags):
    model, trainer = model or Model(), trainer_with(callback, *more, **flags)
    trainer.fit(model)
    trainer.save_checkpoint("end.ckpt")
    saved = torch.load("end.ckpt", weights_only=False)
    extra = {
        key: digest(saved[key]) for key in ("state_dict", "current_model_state", "averaging_state") if key in saved
    }
    state = {"state": plain(callback.state_dict()), "saved": extra, "keys": list(model.state_dict())}
    return {**outcome(trainer, model), **state, "metrics": plain(dict(trainer.callback_metrics))}


def monitored(model, **options):
    monitor = callbacks.LearningRateMonitor(**options)
    return {**fit(monitor, model=model, max_epochs=2), "lrs": monitor.lrs}


def lr_find(model=None, flags=None, **options):
    model, trainer = model or Model(), trainer_with(**{"max_epochs": 6, **(flags or {})})
    finder = Tuner(trainer).lr_find(model, **{"num_training": 20, "min_lr": 1e-4, "update_attr": True, **options})
    found = {"results": finder.results, "suggestion": finder.suggestion(), "lr": model.lr, "files": os.listdir()}
    found["after"] = json.loads(json.dumps(outcome(trainer, model)))
    trainer.fit(model)
    return {**found, **outcome(trainer, model)}


def scale(model, **options):
    trainer = trainer_with(max_epochs=1)
    size = Tuner(trainer).scale_batch_size(model, **options)
    restored = digest(model.state_dict())
    trainer.fit(model)
    return {"size": size, "attribute": model.batch_size, "restored": restored, "steps": trainer.global_step}


def write_predictions():
    calls = []

    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, pl_module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
            calls.append([prediction, batch_indices, batch_idx, dataloader_idx])

        def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
            calls.append([predictions, batch_indices])

    model = Model(samples=5)
    for loaders in (DataLoader(model.data, batch_size=3), [DataLoader(model.data, batch_size=4)] * 2):
        trainer_with(Writer("batch_and_epoch")).predict(model, loaders, return_predictions=False)
    return plain(calls)


def spikes():
    found = []
    for options in (
        {},
        {"atol": 1.0},
        {"atol": 7.0},
        {"atol": 2.0, "rtol": None},
        {"mode": "max"},
        {"warmup": 6},
        {"window": 2, "rtol": 0.5},
        {"finite_only": False},
    ):
        for losses in (
            [2, 1, 1, 1, 3.5, 4.5, 9, 50],
            [1, 9, -9, -30, 1, 1, 1, 1],
            [1, 1, float("nan"), 1, 1, 50, 1, 1],
        ):
            model = Model(samples=48)
            model.training_step = lambda batch, batch_idx, m=model, v=losses: m.loss(batch) * 0 + v[batch_idx]
            detector = callbacks.SpikeDetection(**options)
            try:
                trainer_with(detector, max_epochs=1).fit(model)
                found.append(None)
            except RuntimeError as error:
                with open("skip_batches.json") as file:
                    found.append([type(error).__name__, json.load(file)])
    state = detector.state_dict()
    return {"found": found, "state": plain({**state, "bad_batches_path": os.path.basename(state["bad_batches_path"])})}


def throughput():
    from lightning_fabric.utilities.throughput import Throughput

    found = []
    for world_size in (1, 2):
        meter = Throughput(available_flops=100, world_size=world_size, window_size=3, separator="|")
        for i in (1, 2, 4, 7):
            meter.update(time=i * i / 2, batches=i, samples=3 * i, lengths=12 * i, flops=10 * i)
            found.append(meter.compute())
    model = Model()
    model.flops_per_batch = 10
    monitor = callbacks.ThroughputMonitor(lambda batch: len(batch[0]), lambda batch: batch[0].numel(), window_size=2)
    trainer = trainer_with(monitor, max_epochs=2, log_every_n_steps=2)
    model.val_dataloader = model.train_dataloader
    trainer.fit(model)
    timed = ("time", "per_sec")
    return [found, [[at, {k: k.endswith(timed) or v for k, v in row.items()}] for at, row in trainer.logger.rows]]


def device_stats():
    trainer = trainer_with(callbacks.DeviceStatsMonitor(), max_epochs=2)
    model = Model()
    model.val_dataloader = model.train_dataloader
    trainer.fit(model)
    return [[step, sorted(row)] for step, row in trainer.logger.rows]


def once(epoch):
    """On a CPU, only Lightning's first rewind takes effect."""
    return epoch == 1


SWA, Backbone, Pruning = callbacks.StochasticWeightAveraging, callbacks.BackboneFinetuning, callbacks.ModelPruning
PROGRAMS = {
    "monitor_epoch": lambda: monitored(Model()),
    "monitor_groups": lambda: monitored(Model(schedule="step", groups=True), log_momentum=True),
    "monitor_unscheduled": lambda: monitored(Model(schedule=None)),
    "monitor_each_step": lambda: monitored(Model(), logging_interval="step"),
    "accumulation": lambda: fit(callbacks.GradientAccumulationScheduler({1: 3, 3: 2})),
    "swa_norm": lambda: fit(SWA(0.02, 2, annealing_epochs=2)),
    "swa_plain": lambda: fit(SWA(0.02, 0.5, 3, "linear"), model=Model(norm=False, schedule=None)),
    "swa_groups": lambda: fit(
        SWA([0.02, 0.03], 1), model=Model(schedule="step", groups=True), accumulate_grad_batches=2
    ),
    "backbone": lambda: fit(Backbone(1), callbacks.LearningRateMonitor(), max_epochs=7),
    "backbone_options": lambda: fit(Backbone(2, lambda epoch: epoch, 0.3, None, False, 5.0, False)),
    "backbone_initial": lambda: fit(Backbone(0, backbone_initial_lr=0.004), model=Model(schedule=None)),
    "prune_global": lambda: fit(
        Pruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=once), max_epochs=3
    ),
    "prune_local": lambda: fit(
        Pruning("random_unstructured", (), ["weight"], False, lambda epoch: epoch / 9, True, False, once)
    ),
    "prune_rows": lambda: fit(
        Pruning("ln_structured", (), ["weight"], False, 0.2, pruning_dim=1, pruning_norm=2, resample_parameters=True),
        model=Model(norm=False),
    ),
    "prune_late": lambda: fit(
        Pruning("l1_unstructured", use_lottery_ticket_hypothesis=once, prune_on_train_epoch_end=False),
        max_epochs=3,
    ),
    "writer": write_predictions,
    "device_stats": device_stats,
    "lr_find": lr_find,
    "lr_find_linear": lambda: lr_find(Model(schedule=None), mode="linear", max_lr=0.2, early_stop_threshold=None),
    "lr_find_diverging": lambda: lr_find(max_lr=100, num_training=30),
    "lr_find_accumulating": lambda: lr_find(Model(), {"accumulate_grad_batches": 2}, update_attr=False),
    "lr_find_callback": lambda: fit(callbacks.LearningRateFinder(1e-4, num_training_steps=15, update_attr=True)),
    "scale_power": lambda: scale(Model(fits=20, samples=96)),
    "scale_binary": lambda: scale(Model(fits=45, samples=200, norm=False), mode="binsearch", steps_per_trial=1),
    "scale_all_data": lambda: scale(Model(), steps_per_trial=2),
    "scale_all_data_binary": lambda: scale(Model(norm=False), mode="binsearch", steps_per_trial=1),
    "scale_few_trials": lambda: scale(Model(samples=96), max_trials=3, steps_per_trial=1),
    "scale_few_trials_binary": lambda: scale(Model(samples=96, norm=False), mode="binsearch", max_trials=3),
    "scale_down": lambda: scale(Model(fits=5, samples=96), init_val=16, steps_per_trial=1),
}
if not OLD:
    EMA = callbacks.EMAWeightAveraging
    PROGRAMS |= {
        "average": lambda: fit(callbacks.WeightAveraging(use_buffers=False), accumulate_grad_batches=2, max_epochs=3),
        "ema": lambda: fit(EMA(decay=0.9), model=uncounted(), max_epochs=3),
        "ema_steps": lambda: fit(
            EMA(decay=0.5, update_every_n_steps=3, update_starting_at_step=2), model=uncounted(), max_epochs=3
        ),
        "ema_epochs": lambda: fit(EMA(decay=0.5, update_starting_at_epoch=1), model=uncounted(), max_epochs=3),
        "spikes": spikes,
        "throughput": throughput,
        "scale_capped_binary": lambda: scale(Model(samples=96), mode="binsearch", max_val=50, steps_per_trial=1),
    }

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    results = {}
    for name, program in PROGRAMS.items():
        if name.startswith(tuple(sys.argv[1:]) or ""):
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                try:
                    results[name] = program()
                except Exception as error:
                    traceback.print_exc()
                    results[name] = {"error": f"{type(error).__name__}: {error}"}
                os.chdir("/")
    print("\n" + json.dumps(results))
