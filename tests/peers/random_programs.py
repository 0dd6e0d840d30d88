"""Draws Lightning programs from seeds, runs them, and prints all that a user could observe of each.

    python random_programs.py DIALECT FIRST_SEED END_SEED FOLDER

The same file runs on Lightning and, through `fulmen run`, on fulmen. If FOLDER holds a checkpoint from an earlier call,
some programs resume from it; otherwise they leave one there.
"""

import dataclasses
import hashlib
import json
import logging
import os
import pathlib
import random
import shutil
import sys
import warnings

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

DIALECT = sys.argv[1]
OLD = DIALECT == "1.9"
if OLD:
    from pytorch_lightning.trainer.supporters import CombinedLoader
else:
    from pytorch_lightning.utilities import CombinedLoader

SHARED_HOOKS = [name for name in dir(pl.Callback) if name.startswith("on_") and name != "on_exception"]


def draw(seed):
    pick = random.Random(seed).choice
    plan = {
        "style": pick(["auto"] * 4 + ["manual", "iterator"] + ["two", "turns", "tbptt"] * OLD),
        "data": pick(["tensors", "noisy", "stream", "dict", "cycle", "shortest", "generator", "own"] * 2 + ["workers"]),
        "val": pick([None, "one", "one", "two", "stream"]),
        "datamodule": pick([False, True]),
        "scheduler": pick([None, "step", "epoch", "plateau", "step_plateau", "every_other"]),
        "metric": pick([False, True]),
        "event": pick([None, None, None, "none", "minus_one", "should_stop"]),
        "saver": pick(
            [
                {},
                {"save_last": True},
                {"monitor": "m", "save_top_k": 2, "mode": "max", "filename": "{epoch}-{m:.2f}"},
                {"every_n_train_steps": 3, "save_last": True},
                {"every_n_epochs": 2, "save_top_k": -1},
                {"every_n_train_steps": 2, "monitor": "m"},
                {"save_on_train_epoch_end": False, "save_last": True},
            ]
        ),
        "early_stop": pick([False, False, True]),
        "then": pick([None, "fit_again", "test_best", "resume", "resume"]),
    }
    sized = plan["data"] != "stream"
    flags = {
        **pick(
            [{"max_epochs": 3}, {"max_steps": 8}, {"max_epochs": 3, "min_steps": 9}, {"max_epochs": 3, "max_steps": 11}]
        ),
        **pick(
            [
                {},
                {},
                {"val_check_interval": 2},
                {"val_check_interval": 0.5 if sized else 3},
                {"check_val_every_n_epoch": 2},
                {"val_check_interval": 4, "check_val_every_n_epoch": None},
            ]
        ),
        **pick(
            [
                {},
                {},
                {},
                {"limit_train_batches": 0.8 if sized else 4},
                {"limit_val_batches": 2},
                {"limit_val_batches": 0},
                {"overfit_batches": 3},
                {"fast_dev_run": 2},
            ]
        ),
        **pick([{}, {}, {"reload_dataloaders_every_n_epochs": 2}]),
        **pick([{}, {}, {}, {"precision": 64}, {"precision": "bf16" if OLD else "bf16-true"}]),
        **pick([{}, {"inference_mode": False}, {"deterministic": "warn"}]),
        "num_sanity_val_steps": pick([0, 1, -1]),
        "log_every_n_steps": pick([1, 2]),
    }
    if plan["style"] == "iterator":
        plan.update(data=pick(["tensors", "noisy"]), event=None)
        flags.pop("precision", None)
    if plan["style"] == "tbptt":
        plan["data"] = pick(["tensors", "noisy", "stream"])
    if plan["style"] not in ("manual", "iterator"):
        accumulate = [{}, {"accumulate_grad_batches": 2}] + [{"accumulate_grad_batches": {0: 1, 1: 3}}] * OLD
        flags |= pick(accumulate) | pick([{}, {"gradient_clip_val": 0.2}] + [{"track_grad_norm": 2}] * OLD)
    # What follows are the cases that docs/differences.md lists, where Lightning's result is not copied.
    if OLD and plan["data"] in ("cycle", "shortest"):
        flags.pop("overfit_batches", None)
    if plan["style"] == "two":
        flags.pop("track_grad_norm", None)
    if OLD and plan["scheduler"] == "step_plateau" and ("val_check_interval" in flags or not plan["val"]):
        plan["scheduler"] = "plateau"
    if plan["val"] and "val_check_interval" in flags and {"every_n_train_steps", "monitor"} <= set(plan["saver"]):
        plan.update(saver={"every_n_train_steps": 2}, then=None)
    within_epoch = "max_steps" in flags or "val_check_interval" in flags or not ends_epochs(plan["saver"], flags)
    stream_end = plan["data"] == "stream" and "every_n_train_steps" in plan["saver"]
    if plan["then"] == "resume" and (plan["event"] == "minus_one" or stream_end or (OLD and within_epoch)):
        plan["then"] = None
    return plan, flags


def ends_epochs(saver, flags):
    return (
        not {"every_n_train_steps", "save_on_train_epoch_end"} & set(saver) and "check_val_every_n_epoch" not in flags
    )


def points(count):
    source = torch.Generator().manual_seed(count)
    return TensorDataset(torch.randn(count, 4, 3, generator=source), torch.randn(count, 4, 1, generator=source))


class Noisy(Dataset):
    def __init__(self, count):
        self.points = points(count)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        x, y = self.points[index]
        return x + 0.1 * torch.randn(()) + 0.1 * random.random() + 0.1 * np.random.rand(), y


class Stream(IterableDataset):
    def __init__(self, count):
        self.points = Noisy(count)

    def __iter__(self):
        return (self.points[index] for index in range(len(self.points)))


class Own:
    """A loader that shuffles as soon as it is asked for an iterator."""

    def __len__(self):
        return 6

    def __iter__(self):
        return iter([points(24)[rows] for rows in torch.randperm(24).split(4)])


def train_data(kind):
    long, short = DataLoader(Noisy(22), 4, shuffle=True), DataLoader(points(9), 4, shuffle=True)
    if kind in ("cycle", "shortest"):
        return CombinedLoader([long, short], "max_size_cycle" if kind == "cycle" else "min_size")
    return {
        "tensors": DataLoader(points(22), 4, shuffle=True),
        "generator": DataLoader(points(20), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
        "noisy": long,
        "own": Own(),
        "workers": DataLoader(Noisy(22), 4, shuffle=True, num_workers=2, persistent_workers=True),
        "stream": DataLoader(Stream(22), 4),
        "dict": {"long": long, "short": short},
    }[kind]


def val_data(kind):
    one = DataLoader(Stream(10) if kind == "stream" else points(10), 4)
    return [one, DataLoader(Noisy(7), 4)] if kind == "two" else one


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in sorted(value.items())}
    return [shape(item) for item in value] if isinstance(value, (list, tuple)) else type(value).__name__


def numbers(metrics):
    return {key: numbers(value) if isinstance(value, dict) else float(value) for key, value in metrics.items()}


@dataclasses.dataclass
class Trace:
    hooks: list = dataclasses.field(default_factory=list)
    rows: list = dataclasses.field(default_factory=list)
    saves: list = dataclasses.field(default_factory=list)


def make_model(plan, trace):
    style = plan["style"]

    class Model(pl.LightningModule):
        def __init__(self, width=5):
            super().__init__()
            self.save_hyperparameters()
            self.body, self.head = nn.Sequential(nn.Linear(3, width), nn.Dropout(0.2)), nn.Linear(width, 1)
            self.train_mean, self.val_mean = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()
            self.automatic_optimization = style not in ("manual", "iterator")
            if style == "tbptt":
                self.truncated_bptt_steps = 2

        def log(self, *args, **kwargs):
            if style == "iterator" and not kwargs.get("batch_size"):
                kwargs["batch_size"] = 4
            super().log(*args, **kwargs)

        def loss(self, batch):
            if isinstance(batch, dict) or isinstance(batch[0], (list, tuple)):
                return sum(map(self.loss, batch.values() if isinstance(batch, dict) else batch))
            return (self.head(self.body(batch[0])) - batch[1]).square().mean()

        def logged_loss(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("loss", loss, on_epoch=True, prog_bar=True, batch_size=3 + batch_idx)
            self.log_dict({"low": loss, "at": float(batch_idx)}, on_step=False, on_epoch=True, reduce_fx="min")
            self.log("hidden", loss, logger=False)
            if batch_idx == 1:
                self.log("rare", loss, reduce_fx="sum", on_epoch=True)
            if plan["metric"]:
                self.train_mean(loss.detach().float())
                self.log("metric", self.train_mean, on_step=True, on_epoch=True)
            if plan["val"] is None:
                self.log("m", loss, on_step=False, on_epoch=True, batch_size=1)
            if plan["event"] == "should_stop" and self.global_step >= 7:
                self.trainer.should_stop = True
            return None if plan["event"] == "none" and batch_idx == 2 else loss

        def update(self, loss):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            if loss is not None:
                self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()

        def auto(self, batch, batch_idx):
            loss = self.logged_loss(batch, batch_idx)
            return {"loss": loss, "extra": 1} if loss is not None and batch_idx % 2 else loss

        def manual(self, batch, batch_idx):
            self.update(loss := self.logged_loss(batch, batch_idx))
            return loss

        def iterator(self, dataloader_iter):
            item = next(dataloader_iter)
            self.update(self.logged_loss(item if OLD else item[0], 0))

        def two(self, batch, batch_idx, optimizer_idx):
            loss = self.logged_loss(batch, batch_idx)
            return None if optimizer_idx and batch_idx == 3 else loss

        def tbptt(self, batch, batch_idx, hiddens):
            loss = self.loss(batch) * (1 if hiddens is None else hiddens)
            self.log("m" if plan["val"] is None else "loss_epoch", loss, on_step=False, on_epoch=True)
            return {"loss": loss, "hiddens": loss.sigmoid()}

        def iterator_19(self, dataloader_iter, batch_idx):
            return Model.iterator(self, dataloader_iter)

        training_step = locals()[{"turns": "two", "iterator": "iterator_19" if OLD else "iterator"}.get(style, style)]

        def evaluate(self, batch, batch_idx, dataloader_idx=0):
            loss = self.loss(batch)
            trace.hooks.append(f"grad={torch.is_grad_enabled()} inference={torch.is_inference_mode_enabled()}")
            self.log("val", loss, on_step=True, on_epoch=True)
            if dataloader_idx == 0:
                self.log("m", -loss, add_dataloader_idx=False)
            if plan["metric"] and dataloader_idx == 0:  # Lightning would mix the loaders' batches
                self.val_mean(loss.float())
                self.log("val_metric", self.val_mean)
            return None if batch_idx == 1 else loss

        test_step = evaluate
        if plan["val"]:
            validation_step = evaluate

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return self.loss(batch)

        def configure_optimizers(self):
            parts = [self.body, self.head] if style in ("two", "turns") else [self]
            configs = [{"optimizer": torch.optim.Adam(part.parameters(), 0.03)} for part in parts]
            for index, config in enumerate(configs):
                config.update({"frequency": index + 1} if style == "turns" else {})
                kind, optimizer = plan["scheduler"], config["optimizer"]
                if kind and "plateau" in kind:
                    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3)
                    interval = "step" if kind == "step_plateau" else "epoch"
                    config["lr_scheduler"] = {
                        "scheduler": plateau,
                        "monitor": "m",
                        "strict": False,
                        "interval": interval,
                    }
                elif kind:
                    decay = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
                    when = {"interval": "epoch", "frequency": 2} if kind == "every_other" else {"interval": kind}
                    config["lr_scheduler"] = {"scheduler": decay, **when}
            return configs

    def hook(name):
        def record(self, *args, **kwargs):
            trainer = self.trainer
            facts = [name, self.current_epoch, self.global_step, self.training, len(args) + len(kwargs)]
            if name.endswith("batch_end"):
                facts += [shape(args[0]), args[2], trainer.is_last_batch if "train" in name and not OLD else None]
            if name.endswith(("_end", "epoch_start")) and not trainer.sanity_checking:
                facts += [numbers(trainer.callback_metrics), numbers(trainer.progress_bar_metrics)]
            if name == "on_train_epoch_end":
                facts += [
                    trainer.num_training_batches,
                    trainer.num_val_batches,
                    OLD or trainer.estimated_stepping_batches,
                ]
                self.log("at_end", 2.0)
            (trace.saves if name == "on_save_checkpoint" else trace.hooks).append(facts)
            return -1 if name == "on_train_batch_start" and plan["event"] == "minus_one" and args[1] == 3 else None

        return record

    for name in SHARED_HOOKS:
        if hasattr(Model, name):
            setattr(Model, name, hook(name))
    for stage in ("training", "validation", "test") if OLD else ():
        setattr(Model, f"{stage}_epoch_end", lambda self, outputs: trace.hooks.append(shape(outputs)))
        setattr(Model, f"{stage}_step_end", lambda self, output: trace.hooks.append(shape(output)))
    return Model()


def make_data(plan, trace):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            trace.hooks.append("train_dataloader")
            return train_data(plan["data"])

        def on_after_batch_transfer(self, batch, dataloader_idx):
            trace.hooks.append(f"transferred {dataloader_idx}")
            return batch

        if plan["val"]:

            def val_dataloader(self):
                trace.hooks.append("val_dataloader")
                return val_data(plan["val"])

    if plan["datamodule"]:
        return {"datamodule": Data()}
    return {"train_dataloaders": train_data(plan["data"]), "val_dataloaders": plan["val"] and val_data(plan["val"])}


def loop_record(trainer, plan, flags):
    """`fit_loop.state_dict()`, where every batch is an ordinary one. docs/differences.md has what is left out."""
    if plan["style"] not in ("auto", "manual") or plan["event"] or (OLD and "accumulate_grad_batches" in flags):
        return None
    record = trainer.fit_loop.state_dict()
    for entry in record.values() if OLD else ():
        entry.pop("is_last_batch", None)
    return record


def run(seed, folder, kept):
    plan, flags = draw(seed)
    trace = Trace()

    class Rows(pl.loggers.Logger):
        name, version = "rows", 0

        def log_hyperparams(self, params):
            trace.rows.append(dict(params))

        def log_metrics(self, metrics, step=None):
            trace.rows.append({"@": step, **numbers(metrics)})

    class Logging(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            self.log("from_callback", float(trainer.global_step))

    def make_trainer(**more):
        callbacks = [pl.callbacks.ModelCheckpoint(folder, **plan["saver"]), *[Logging()] * (seed % 3 == 0)]
        callbacks += [pl.callbacks.EarlyStopping("m", 0.3, patience=1, mode="max", strict=False)] * plan["early_stop"]
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        return pl.Trainer(logger=Rows(), callbacks=callbacks, default_root_dir=folder, **quiet, **flags | more)

    def summary(trainer, model):
        weights = b"".join(tensor.float().numpy().tobytes() for tensor in model.state_dict().values())
        return {
            "position": [trainer.current_epoch, trainer.global_step, trainer.should_stop],
            "lr": [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers],
            "logged": numbers(trainer.logged_metrics),
            "files": sorted(os.listdir(folder)),
            "loops": loop_record(trainer, plan, flags),
            "callbacks": [type(it).__name__ for it in trainer.callbacks],
            "batches": [trainer.num_training_batches, trainer.num_val_batches],
            "weights": hashlib.sha256(weights).hexdigest()[:16],
        }

    pl.seed_everything(seed, workers=True)
    model, trainer = make_model(plan, trace), make_trainer()
    trainer.fit(model, **make_data(plan, trace))
    result = {"fit": summary(trainer, model)}
    if best := trainer.checkpoint_callback.best_model_path:
        result["fit"]["keys"] = sorted(set(torch.load(best, weights_only=False)) - {"fulmen"})
    if not os.path.exists(kept):  # the first call's best, or an empty file if it had none
        pathlib.Path(kept).write_bytes(pathlib.Path(best).read_bytes() if best else b"")
    best = kept if os.path.getsize(kept) else None
    longer = {"max_epochs": 5} if "max_epochs" in flags else {"max_steps": 14}
    if plan["then"] == "fit_again" and not trainer.should_stop:
        trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = 5, 20
        trainer.fit(model, **make_data(plan, trace))
        result["again"] = summary(trainer, model)
    elif plan["then"] == "test_best" and best:
        fresh = make_trainer()
        result["best"] = fresh.test(model, val_data("one"), ckpt_path=best, verbose=False), fresh.global_step
    elif plan["then"] == "resume" and best:
        for name in os.listdir(folder):
            os.remove(os.path.join(folder, name))
        # Lightning repeats or skips an epoch's hooks as it resumes, so from here on only the outcome is compared.
        before, model, trainer = dataclasses.asdict(trace), make_model(plan, trace), make_trainer(**longer)
        if flags.get("precision") == 64:
            model.double()  # or Lightning would load the weights through float32
        trainer.fit(model, **make_data(plan, trace), ckpt_path=kept)
        return before | result | {"resumed": [summary(trainer, model)[key] for key in ("weights", "lr")]}
    result["test"] = trainer.test(model, val_data("two"), verbose=False)
    result["predict"] = [[float(it) for it in part] for part in trainer.predict(model, val_data("two"))]
    return dataclasses.asdict(trace) | result


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        folder = os.path.join(os.path.realpath(sys.argv[4]), "run")  # the same on both, as checkpoints name it
        os.mkdir(folder)
        try:
            trace = run(seed, folder, os.path.join(sys.argv[4], f"{seed}.ckpt"))
        except Exception as error:
            trace = {"error": type(error).__name__, "text": str(error)[:200]}
        shutil.rmtree(folder)
        torch.use_deterministic_algorithms(False)
        print(json.dumps({"seed": seed, "program": repr(draw(seed)), "trace": trace}))
