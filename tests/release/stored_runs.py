"""The programs whose files each release stores. Stored pickles name this module's classes: add, but never change.

Results hold on any CPU: the arithmetic is in float64, far finer than the comparison, and the only random numbers are
`torch.rand` and `torch.randperm`, which unlike `nn.Dropout` and `torch.randn` are the same everywhere. Callbacks and
loggers write to `memory://`, since a local folder would be stored with its absolute path.
"""

import csv
import os
from unittest import mock

import fsspec
import torch
import torchmetrics
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, Dataset

import fulmen as L
from fulmen.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from fulmen.loggers import CSVLogger
from fulmen.strategies import FSDPStrategy

EPOCHS, BATCHES, ROOT = 3, 6, "memory://stored_run"
# All are in the second epoch, where windows hold 2 batches and validation follows the third and the sixth.
# Each has the number of batches that are trained by then.
MOMENTS = {"in-epoch": 8, "in-validation": 9, "in-window": 11, "epoch-end": 12}


class Noisy(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index / self.length + torch.rand(2).double()


class Base(L.LightningModule):
    def __init__(self, rate=0.05, workers=0, teacher=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.first, self.second = nn.Linear(2, 3, bias=False), nn.Linear(3, 1, bias=False)
        for layer in (self.first, self.second):
            layer.weight = nn.Parameter(torch.rand(layer.weight.shape).double())
        self.mean = torchmetrics.MeanMetric()
        self.batches_trained = 0

    def forward(self, batch):
        hidden = self.first(batch).tanh()
        if self.training:
            hidden = hidden * (torch.rand(hidden.shape) > 0.25)
        return (self.second(hidden) - batch.sum(1, keepdim=True)).square().mean()

    def logged_loss(self, batch):
        loss = self(batch)
        self.mean.update(loss.detach())
        self.log("train", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_start(self, batch, batch_idx):
        self.batches_trained += 1

    def validation_step(self, batch, batch_idx):
        self.log("val", self(batch), sync_dist=True)

    def train_dataloader(self):
        return DataLoader(Noisy(2 * BATCHES * self.trainer.world_size), 2, True, num_workers=self.hparams.workers)

    def val_dataloader(self):
        return DataLoader(Noisy(6 * self.trainer.world_size), 2)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Automatic(Base):
    def training_step(self, batch, batch_idx):
        return self.logged_loss(batch)


class Manual(Base):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.logged_loss(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()


class TwoOptimizers(Base):
    """For Lightning 1.9."""

    def training_step(self, batch, batch_idx, optimizer_idx):
        return self(batch) if optimizer_idx else self.logged_loss(batch)

    def validation_step(self, batch, batch_idx):
        return self(batch)

    def validation_epoch_end(self, outputs):
        self.log("val", torch.stack(outputs).mean())

    def configure_optimizers(self):
        first = torch.optim.Adam(self.first.parameters(), 0.05)
        second = torch.optim.SGD(self.second.parameters(), 0.05, momentum=0.5)
        return [first, second], [torch.optim.lr_scheduler.StepLR(second, 1, 0.5)]


class Saver(L.Callback):
    """Saves `MOMENT.ckpt` in the working folder at each of these moments."""

    def __init__(self, moments):
        self.moments = moments

    def save(self, trainer, module, *moments):
        for moment in moments:
            if moment in self.moments and module.batches_trained == MOMENTS[moment]:
                trainer.save_checkpoint(f"{moment}.ckpt")

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.save(trainer, module, "in-epoch", "in-window")

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
        if batch_idx == 1:
            self.save(trainer, module, "in-validation")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, module, "epoch-end")


class Run:
    def __init__(self, module=Automatic, moments=tuple(MOMENTS), dialect="2", ranks=1, sharded=False):
        self.module, self.moments, self.dialect, self.ranks, self.sharded = module, moments, dialect, ranks, sharded


RUNS = {
    "automatic": Run(),
    "manual": Run(Manual, ["in-window", "epoch-end"]),
    "1.9": Run(TwoOptimizers, dialect="1.9"),
    "workers": Run(lambda: Automatic(workers=2), ["in-window"]),
    "ddp": Run(ranks=2),
    "ddp-1.9": Run(Automatic, ["in-window"], dialect="1.9", ranks=2),
    "sharded": Run(Automatic, ["in-window", "epoch-end"], ranks=2, sharded=True),
}


def start_afresh():
    memory = fsspec.filesystem("memory")
    if memory.exists(ROOT):
        memory.rm(ROOT, recursive=True)
    L.seed_everything(1)


def make_trainer(*callbacks, top_k=True, **flags):
    callbacks = [*callbacks, EarlyStopping("val", min_delta=0.2, patience=99)]
    if top_k:  # The worst are kept, so that the early ones stay, which only the checkpoint knows of.
        callbacks.append(ModelCheckpoint(f"{ROOT}/top", monitor="val", mode="max", save_top_k=2))
    defaults = {"max_epochs": EPOCHS, "accumulate_grad_batches": 2, "val_check_interval": 3, "log_every_n_steps": 1}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    defaults |= {"enable_checkpointing": top_k, "default_root_dir": ROOT}
    return L.Trainer(callbacks=callbacks, **defaults | quiet | flags)


def weights(module):
    whole = [it.full_tensor() if isinstance(it, DTensor) else it for it in module.parameters()]
    return torch.cat([it.flatten() for it in whole]).tolist()


def outcome(trainer):
    """Where a run has got to, as a flat dictionary of numbers."""
    stopper, saver = trainer.early_stopping_callback, trainer.checkpoint_callback
    found = {"epoch": trainer.current_epoch, "step": trainer.global_step}
    found |= {"batches trained": trainer.lightning_module.batches_trained}
    found |= {"early stopping's best": stopper.best_score, "early stopping's wait": stopper.wait_count}
    found |= {f"weight {index}": it for index, it in enumerate(weights(trainer.lightning_module))}
    found |= {f"rate {index}": it.param_groups[0]["lr"] for index, it in enumerate(trainer.optimizers)}
    found |= {f"top {os.path.basename(path)}": it for path, it in (saver.best_k_models if saver else {}).items()}
    return {name: float(it) for name, it in (found | dict(trainer.callback_metrics)).items()}


class History(L.Callback):
    """Notes the logged values after each epoch but the first, which every stored checkpoint has behind it."""

    def __init__(self):
        self.values = {}

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch > 1:
            self.values |= {f"{name} before the last epoch": float(it) for name, it in trainer.callback_metrics.items()}


def fit(name, ckpt_path=None):
    """Train one of `RUNS` to its end: from a checkpoint, or from the start while saving its moments."""
    run = RUNS[name]
    os.environ["FULMEN_DIALECT"] = run.dialect

    def on_each_rank(fabric=None):
        start_afresh()
        module, history = run.module(), History()
        flags = {"accumulate_grad_batches": 2 if module.automatic_optimization else 1}
        if run.ranks > 1:
            strategy = FSDPStrategy(state_dict_type="sharded") if run.sharded else "ddp"
            flags |= {"devices": run.ranks, "strategy": strategy}
        trainer = make_trainer(Saver([] if ckpt_path else run.moments), history, top_k=not run.sharded, **flags)
        trainer.fit(module, ckpt_path=ckpt_path)
        return outcome(trainer) | history.values

    if run.ranks == 1:
        return on_each_rank()
    return L.Fabric(accelerator="cpu", devices=run.ranks, strategy="ddp_fork").launch(on_each_rank)


def fit_with_fabric(ckpt_path=None):
    start_afresh()
    fabric, module = L.Fabric(accelerator="cpu"), Automatic()
    module, optimizer = fabric.setup(module, torch.optim.Adam(module.parameters(), 0.05))
    loader = fabric.setup_dataloaders(DataLoader(Noisy(2 * BATCHES), 2, shuffle=True))
    state = {"module": module, "optimizer": optimizer, "loader": loader, "step": 0}
    if ckpt_path:
        fabric.load(ckpt_path, state)
    for batch in loader:
        optimizer.zero_grad()
        fabric.backward(module(batch))
        optimizer.step()
        state["step"] += 1
        if state["step"] == 2:
            fabric.save("fabric.ckpt", state)
    return {"step": state["step"]} | {f"weight {index}": it for index, it in enumerate(weights(module))}


def fit_with_log(epochs, ckpt_path=None):
    """Train with a CSV log in `log/` of the working folder, and return the log's cells."""
    start_afresh()
    trainer = make_trainer(logger=CSVLogger(".", name="", version="log"), max_epochs=epochs)
    trainer.fit(Automatic(), ckpt_path=ckpt_path)
    trainer.save_checkpoint("logged.ckpt")
    with open("log/metrics.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    return {f"row {index} {name}": float(it) for index, row in enumerate(rows) for name, it in row.items() if it}


class Crash(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 2:
            raise ConnectionError("the node is gone")


def fit_from_last(*callbacks, files=None):
    """Train as `train.py --fold 1` with `ckpt_path="last"`, in a root folder that holds a copy of `files`."""
    start_afresh()
    for file in (it for it in files.rglob("*") if it.is_file()) if files else ():
        fsspec.filesystem("memory").pipe(f"{ROOT}/{file.relative_to(files).as_posix()}", file.read_bytes())
    trainer = make_trainer(*callbacks, top_k=False, enable_checkpointing=True, logger=CSVLogger(ROOT))
    with mock.patch("sys.argv", ["train.py", "--fold", "1"]), mock.patch("socket.gethostname", lambda: "node"):
        trainer.fit(Automatic(), ckpt_path="last")
    return trainer


def to_pickle(kind):
    """A module or a Trainer, new or after one epoch."""
    start_afresh()
    module_class = TwoOptimizers if os.environ.get("FULMEN_DIALECT") == "1.9" else Automatic
    module = Manual() if "manual" in kind else module_class()
    flags = {"accumulate_grad_batches": 1} if "manual" in kind else {"gradient_clip_val": 0.5}
    if "guarded" in kind:
        flags |= {"on_nonfinite": "skip", "micro_batch_size": 1}
    shown = {"enable_progress_bar": True, "enable_model_summary": True, "logger": CSVLogger(ROOT, version=0)}
    trainer = make_trainer(LearningRateMonitor(), max_epochs=1, **flags, **shown)
    if "fitted" in kind:
        trainer.fit(module)
    if "hyperparameters" in kind:
        trainer = make_trainer(max_epochs=1)
        trainer.fit(module_class(teacher=module))
        return trainer
    return trainer if "trainer" in kind else module


def train_on(loaded):
    """Train a module with a new Trainer, or let a Trainer go on."""
    start_afresh()
    if isinstance(loaded, L.LightningModule):
        trainer, module = make_trainer(), loaded
    else:
        trainer, module = loaded, loaded.lightning_module or Automatic()
        trainer.fit_loop.max_epochs = EPOCHS
    trainer.fit(module)
    return outcome(trainer)
