"""A run that is stopped anywhere and resumed ends exactly as one that was not."""

import csv
import os
import random
import shutil
import signal
import warnings

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import fulmen as L
from fulmen.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from fulmen.data import CombinedLoader
from fulmen.loggers import CSVLogger
from fulmen.utilities.exceptions import SIGTERMException

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Points(Dataset):
    """Augmented from all three global generators."""

    def __init__(self, count):
        self.x, self.loads = torch.randn(count, 2, 3, generator=torch.Generator().manual_seed(count)), 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.loads += 1
        return index, self.x[index] + 0.1 * (torch.randn(()) + np.random.rand() + random.random())


class Stream(IterableDataset):
    def __init__(self, count):
        self.points = Points(count)

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        order = (
            list(range(len(self.points)))[worker.id :: worker.num_workers] if worker else list(range(len(self.points)))
        )
        random.shuffle(order)
        return (self.points[index] for index in order)


class Tape:
    """A loader that keeps its own position."""

    def __init__(self):
        self.position, self.points = 0, Points(7)

    def __len__(self):
        return 7

    def __iter__(self):
        while self.position < 7:
            self.position += 1
            yield torch.tensor([self.position]), self.points[self.position - 1][1][None]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def torchdata_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Points(26), 4, shuffle=True)


LOADERS = {
    "shuffled": lambda: DataLoader(Points(26), 4, shuffle=True),
    "tensors": lambda: DataLoader(TensorDataset(torch.arange(26), Points(26).x), 4, shuffle=True),
    "generator": lambda: DataLoader(Points(24), 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "stream": lambda: DataLoader(Stream(26), 4),
    "tape": Tape,
    "torchdata": torchdata_loader,
    "cycle": lambda: {"a": DataLoader(Points(26), 4, shuffle=True), "b": DataLoader(Points(9), 4, shuffle=True)},
    "mixed": lambda: CombinedLoader({"a": DataLoader(Stream(26), 4), "b": Tape()}, "min_size"),
    "workers": lambda: DataLoader(Points(26), 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Points(26), 4, shuffle=True, num_workers=2, persistent_workers=True),
    "stream_workers": lambda: DataLoader(Stream(26), 4, num_workers=2, persistent_workers=True),
}
FORKING = ("workers", "persistent", "stream_workers")


class Model(L.LightningModule):
    def __init__(self, data="shuffled", scheduler=None, manual=False):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(3, 6), nn.Dropout(0.3), nn.Linear(6, 1))
        self.register_buffer("average", torch.zeros(()))
        self.train_mean, self.val_mean = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()
        self.automatic_optimization = not manual
        self.seen = []

    def loss(self, batch):
        return sum(map(self.loss, batch.values())) if isinstance(batch, dict) else self.net(batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        self.seen += (batch["a"] if isinstance(batch, dict) else batch)[0].tolist()
        loss = self.loss(batch)
        self.train_mean(loss)
        self.log("loss", loss, on_epoch=True, batch_size=batch_idx + 1)
        self.log("metric", self.train_mean, on_step=False, on_epoch=True)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):  # runs after any checkpoint of this batch is saved
        ids = (batch["a"] if isinstance(batch, dict) else batch)[0]
        self.average.lerp_(outputs["loss"] + ids.sum() + torch.rand(()), 0.1)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].bias.requires_grad = False

    def validation_step(self, batch, batch_idx):
        self.val_mean(self.loss(batch))
        self.log("val", self.val_mean)

    def train_dataloader(self):
        return LOADERS[self.hparams.data]()

    def val_dataloader(self):
        workers = {"num_workers": 1, "persistent_workers": True} if self.hparams.data == "persistent" else {}
        return DataLoader(Points(8), 4, **workers)

    def configure_optimizers(self):
        optimizer, kind = torch.optim.Adam(self.parameters(), 0.05), self.hparams.scheduler
        if kind == "plateau":
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "loss_epoch"}}
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": kind}} if kind else optimizer


class Killed(Exception):
    pass


class Interrupt(L.Callback):
    """Strikes at the n-th hook call that it sees."""

    def __init__(self, calls, how):
        self.calls, self.how = calls, how

    def tick(self, *args):
        self.calls -= 1
        if self.calls == 0:
            if self.how == "kill":
                raise Killed
            os.kill(os.getpid(), signal.SIGTERM)

    on_train_batch_start = on_train_batch_end = on_validation_batch_end = tick
    on_validation_end = on_train_epoch_start = on_train_epoch_end = tick


def train(folder, model, flags, savers, extra=(), ckpt_path="last", model_class=Model, **more):
    L.seed_everything(5, workers=True, verbose=False)
    module = model_class(**model)
    callbacks = [ModelCheckpoint(f"{folder}/saved", **settings) for settings in savers]
    if flags.get("min_epochs"):
        callbacks.append(EarlyStopping("val", min_delta=10, patience=1, strict=False))
    logger = CSVLogger(folder, name="", version="log")
    trainer = L.Trainer(callbacks=[*extra, *callbacks], logger=logger, default_root_dir=folder, **QUIET, **flags)
    trainer.fit(module, ckpt_path=ckpt_path, **more)
    return trainer, module


def outcome(folder, trainer, module):
    with open(f"{folder}/log/metrics.csv") as file:
        rows = [{key: value for key, value in row.items() if value} for row in csv.DictReader(file)]
    return {
        "weights": {name: tensor.tolist() for name, tensor in module.state_dict().items()},
        "rates": [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups],
        "position": (trainer.current_epoch, trainer.global_step),
        "files": sorted(os.listdir(f"{folder}/saved")),
        "rows": {tuple(sorted(row.items())) for row in rows},  # work that a kill undid is logged twice
    }


def draw(seed):
    pick = random.Random(seed).choice
    cheap = [name for name in LOADERS if name not in ("workers", "persistent", "stream_workers")]
    model = {"data": pick(cheap * 3 + list(LOADERS)), "scheduler": pick([None, "step", "epoch", "plateau"])}
    model["manual"] = pick([False, False, False, True]) and model["scheduler"] is None
    flags = {
        **pick([{"max_epochs": 3}, {"max_steps": 9}, {"max_epochs": 4, "min_epochs": 2}]),
        **pick(
            [
                {},
                {"val_check_interval": 3},
                {"check_val_every_n_epoch": 2},
                {"val_check_interval": 4, "check_val_every_n_epoch": None},
            ]
        ),
        **pick([{}, {}, {"limit_train_batches": 5}, {"reload_dataloaders_every_n_epochs": 2}]),
        **({} if model["manual"] else pick([{}, {"accumulate_grad_batches": 2}, {"accumulate_grad_batches": 3}])),
        "num_sanity_val_steps": pick([0, 1]),
        "log_every_n_steps": pick([1, 2]),
    }
    savers = pick(
        [
            [{"save_last": True}],
            [{"save_last": True, "every_n_train_steps": 2}],
            [
                {"save_last": True, "monitor": "loss", "save_top_k": 2, "save_on_train_epoch_end": False},
                {"filename": "b{step}"},
            ],
            [
                {"save_last": True, "every_n_train_steps": 1},
                {"every_n_train_steps": 3, "save_top_k": -1, "filename": "b{step}"},
            ],
        ]
    )
    stops = [(pick(range(1, 30)), pick(["kill", "sigterm"])) for _ in range(pick([1, 1, 3]))]
    return model, flags, savers, stops


def interrupted(folder, model, flags, savers, stops, **more):
    for calls, how in stops:
        try:
            return train(folder, model, flags, savers, [Interrupt(calls, how)], **more)
        except (Killed, SIGTERMException):
            pass
    return train(folder, model, flags, savers, **more)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:This run resumes")
@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("RESUME_SEEDS", 60))), 78, 106, 182, 310}))
def test_random_settings_stopped_at_random_points(seed):
    model, flags, savers, stops = draw(seed)
    expected = outcome("whole", *train("whole", model, flags, savers))
    assert outcome("parts", *interrupted("parts", model, flags, savers, stops)) == expected


@pytest.mark.filterwarnings("error:This run resumes")
@pytest.mark.parametrize("data", [pytest.param(it, marks=pytest.mark.slow) if it in FORKING else it for it in LOADERS])
def test_every_checkpoint_of_a_run_leads_to_its_end(data):
    model, flags = {"data": data, "scheduler": "plateau"}, {"max_epochs": 3, "accumulate_grad_batches": 2}
    savers = [{"every_n_train_steps": 5, "save_top_k": -1}, {"filename": "end{epoch}", "save_top_k": -1}]
    expected = outcome("whole", *train("whole", model, flags, savers))
    assert len(expected["files"]) >= 4
    for name in expected["files"]:
        trainer, module = train(name, model, flags, [], ckpt_path=f"whole/saved/{name}")
        assert {key: it.tolist() for key, it in module.state_dict().items()} == expected["weights"], name
        assert [trainer.optimizers[0].param_groups[0]["lr"]] == expected["rates"], name


@pytest.mark.parametrize("stop", ["max_steps", "should_stop"])
@pytest.mark.parametrize("saved", ["by the callback", "after fit"])
def test_a_run_cut_short_can_be_lengthened(stop, saved):
    class Stop(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = stop == "should_stop" and trainer.global_step == 10

    _, whole = train("whole", {}, {"max_epochs": 3}, [{}])
    trainer, first = train("cut", {}, {"max_epochs": 3, "max_steps": 10 if stop == "max_steps" else -1}, [{}], [Stop()])
    trainer.save_checkpoint("after.ckpt")
    path = "after.ckpt" if saved == "after fit" else trainer.checkpoint_callback.best_model_path
    _, second = train("rest", {}, {"max_epochs": 3}, [{}], ckpt_path=path)
    assert first.seen + second.seen == whole.seen
    torch.testing.assert_close(second.state_dict(), whole.state_dict(), rtol=0, atol=0)


class Two(Model):
    def training_step(self, batch, batch_idx, optimizer_idx):
        return self.loss(batch) * (optimizer_idx + 1)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.average.lerp_(outputs[1]["loss"], 0.1)

    def training_epoch_end(self, outputs):
        self.log("total", sum(pair[0]["loss"] for pair in outputs))

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[index].parameters(), 0.05) for index in (0, 2)]


class Truncated(Model):
    truncated_bptt_steps = 1

    def tbptt_split_batch(self, batch, split_size):
        return [(batch[0], part) for part in batch[1].split(split_size, dim=1)]

    def training_step(self, batch, batch_idx, hiddens):
        loss = self.loss(batch) * (1 if hiddens is None else hiddens)
        self.log("loss", loss, on_epoch=True)
        return {"loss": loss, "hiddens": loss.sigmoid()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.average.lerp_(outputs[1]["loss"], 0.1)


@pytest.mark.parametrize("model_class", [Two, Truncated])
@pytest.mark.parametrize("calls", [7, 19, 26])
def test_lightning_19_programs(monkeypatch, model_class, calls):
    monkeypatch.setenv("FULMEN_DIALECT", "1.9")
    settings = {}, {"max_epochs": 3, "accumulate_grad_batches": 2}, [{"save_last": True, "every_n_train_steps": 2}]
    expected = outcome("whole", *train("whole", *settings, model_class=model_class))
    stops = [(calls, "kill"), (calls, "sigterm")]
    assert outcome("parts", *interrupted("parts", *settings, stops, model_class=model_class)) == expected


@pytest.mark.slow
def test_persistent_workers_that_outlive_a_reload():
    class Once(Model):
        def train_dataloader(self):
            return self.__dict__.setdefault("loader", super().train_dataloader())

    flags = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0}
    settings = {"data": "persistent"}, flags, [{"save_last": True, "every_n_train_steps": 1}]
    expected = outcome("whole", *train("whole", *settings, model_class=Once))
    assert outcome("parts", *interrupted("parts", *settings, [(22, "kill")], model_class=Once)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("calls", [19, 22, 37, 41])
def test_persistent_validation_workers_go_on_with_their_random_numbers(calls):
    settings = {"data": "persistent"}, {"max_epochs": 3}, [{"save_last": True}]
    expected = outcome("whole", *train("whole", *settings))
    assert outcome("parts", *interrupted("parts", *settings, [(calls, "sigterm")])) == expected


def test_consumed_batches_are_skipped_without_loading_them():
    class Plain(Model):
        on_train_batch_end = L.LightningModule.on_train_batch_end

    train("run", {}, {"max_epochs": 1}, [{"every_n_train_steps": 4, "save_top_k": -1}], model_class=Plain)
    trainer, _ = train("rest", {}, {"max_epochs": 1}, [], ckpt_path="run/saved/epoch=0-step=4.ckpt", model_class=Plain)
    assert trainer.train_dataloader.dataset.loads == 26 - 16


def test_replay_can_be_turned_off_and_says_so():
    train("run", {"data": "stream"}, {"max_epochs": 1}, [{"every_n_train_steps": 4, "save_top_k": -1}])
    with pytest.warns(UserWarning, match="not bit for bit: replay is off") as caught:
        flags = {"max_epochs": 1, "replay_data": False}
        train("rest", {"data": "stream"}, flags, [], ckpt_path="run/saved/epoch=0-step=4.ckpt")
    assert sum("bit for bit" in str(warning.message) for warning in caught) == 1


def test_a_stream_that_does_not_repeat_itself_is_reported(monkeypatch):
    class Unseeded(IterableDataset):
        def __iter__(self):
            return ((random.SystemRandom().getrandbits(60), torch.ones(3)) for _ in range(24))

    monkeypatch.setitem(LOADERS, "unseeded", lambda: DataLoader(Unseeded(), 4))
    train("run", {"data": "unseeded"}, {"max_epochs": 1}, [{"every_n_train_steps": 4, "save_top_k": -1}])
    with pytest.warns(UserWarning, match="gave other data than before"):
        train("rest", {"data": "unseeded"}, {"max_epochs": 1}, [], ckpt_path="run/saved/epoch=0-step=4.ckpt")


@pytest.mark.parametrize(("calls", "exact"), [(4, False), (5, True), (16, True)])
def test_a_checkpoint_saved_on_an_exception_loses_no_sample(calls, exact):
    _, whole = train("whole", {}, {"max_epochs": 2, "num_sanity_val_steps": 0}, [{}])
    extra = [Interrupt(calls, "kill"), OnExceptionCheckpoint("failed")]
    with pytest.raises(Killed):
        train("run", {}, {"max_epochs": 2, "num_sanity_val_steps": 0}, [], extra)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, rest = train("run", {}, {"max_epochs": 2}, [], [OnExceptionCheckpoint("failed")])
    assert any("middle of a training step" in str(warning.message) for warning in caught) != exact
    assert rest.seen[:-26] == whole.seen[-len(rest.seen) : -26]
    if exact:
        torch.testing.assert_close(rest.net.state_dict(), whole.net.state_dict(), rtol=0, atol=0)


def test_restoring_weights_and_counters_with_a_fresh_optimizer():
    _, first = train("run", {}, {"max_epochs": 1}, [{}])

    class Look(L.Callback):
        def on_train_start(self, trainer, module):
            self.found = trainer.global_step, len(trainer.optimizers[0].state), module.net[0].weight.tolist()

    path, look = "run/saved/epoch=0-step=7.ckpt", Look()
    train("rest", {}, {"max_epochs": 2}, [], [look], ckpt_path=path, restore=["weights", "progress"])
    assert look.found == (7, 0, first.net[0].weight.tolist())
    train("rest", {}, {"max_epochs": 2}, [], [look], ckpt_path=path, restore=["weights"])
    assert look.found == (0, 0, first.net[0].weight.tolist())
    with pytest.raises(ValueError, match="Did you mean 'optimizers'"):
        train("rest", {}, {"max_epochs": 2}, [], ckpt_path=path, restore=["optimizer"])


def test_the_same_command_continues_a_preempted_run_with_all_defaults():
    def command(*callbacks):
        L.seed_everything(5)
        module = Model()
        L.Trainer(max_epochs=2, callbacks=list(callbacks), **QUIET).fit(module, ckpt_path="last")
        return module

    whole = command()
    shutil.rmtree("lightning_logs")
    with pytest.raises(SystemExit) as exit:
        command(Interrupt(8, "sigterm"))
    assert exit.value.code == 143
    rest = command()
    assert 0 < len(rest.seen) < len(whole.seen)
    torch.testing.assert_close(rest.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert os.listdir("lightning_logs/version_0/checkpoints") == ["epoch=1-step=14.ckpt"]
    assert os.listdir() == ["lightning_logs"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_damaged_last_checkpoint_gives_way_to_the_newest_intact_one():
    settings = {}, {"max_epochs": 2}, [{"save_last": True, "every_n_train_steps": 3, "save_top_k": -1}]
    _, whole = train("whole", *settings)
    with pytest.raises(Killed):
        train("run", *settings, [Interrupt(17, "kill")])
    for name in ("last", "epoch=0-step=6"):
        os.truncate(f"run/saved/{name}.ckpt", 1000)
    with pytest.warns(UserWarning, match=r"last\.ckpt.* is damaged.*step=3\.ckpt, is used"):
        _, rest = train("run", *settings)
    torch.testing.assert_close(rest.state_dict(), whole.state_dict(), rtol=0, atol=0)
