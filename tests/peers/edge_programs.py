"""Programs at the edges of the Trainer's behaviour. Prints each one's result, or the type of its exception."""

import json
import logging
import os
import pickle
import tempfile
import warnings

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, Timer
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, IterableDataset

OLD = pl.__version__.startswith("1.")


class Base(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.notes = torch.nn.Linear(2, 1), []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return self(batch).sum()

    def validation_step(self, batch, batch_idx):
        self.log("val", -float(self.global_step))

    def test_step(self, batch, batch_idx):
        self.log("test", batch.sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(6, 2))


def data(count=6):
    return DataLoader(torch.ones(count, 2), 2)


def model(**members):
    return type("Custom", (Base,), members)()


def trainer(**flags):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu", "logger": False}
    return pl.Trainer(**{**quiet, "max_epochs": 2, **flags})


def fit(module=None, train=None, val=None, **flags):
    module, runner = module or Base(), trainer(**flags)
    runner.fit(module, data() if train is None else train, data() if val is None else val)
    return outcome(runner)


def outcome(runner):
    files = sorted(name for folder, _, names in os.walk(".") if ".fulmen" not in folder for name in names)
    metrics = {name: round(float(value), 4) for name, value in runner.callback_metrics.items()}
    module = runner.lightning_module
    return [runner.current_epoch, runner.global_step, metrics, files, module.notes, module.net.weight.tolist()]


def step_that(action):
    def training_step(self, batch, batch_idx):
        action(self)
        return self(batch).sum()

    return model(training_step=training_step)


def noting(hook, read, **members):
    return model(**{hook: lambda self, *_, **__: self.notes.append(read(self.trainer))}, **members)


def optimizers(make):
    return model(configure_optimizers=lambda self: make(Base.configure_optimizers(self)))


def manual(action):
    return model(training_step=lambda self, batch, _: action(self, self(batch).sum()), automatic_optimization=False)


def facts(runner):
    names = """current_epoch global_step is_global_zero world_size num_devices device_ids num_nodes max_epochs
    min_epochs max_steps min_steps precision num_training_batches num_val_batches num_sanity_val_batches
    num_test_batches num_predict_batches training validating sanity_checking testing predicting evaluating interrupted
    should_stop ckpt_path accumulate_grad_batches val_check_interval limit_val_batches
    fast_dev_run scaler"""
    state = [getattr(it, "value", it) for it in (runner.state.fn, runner.state.stage, runner.state.status)]
    found = {name: repr(getattr(runner, name)) for name in names.split()} | {"state": state}
    return found | {"enable_validation": runner.state.fn != "fit" or runner.enable_validation}


def in_turn(*calls):
    runner, module = trainer(), Base()
    return [[call(runner, module), facts(runner) | {"ckpt_path": bool(runner.ckpt_path)}] for call in calls]


def resumed(first, second, module=Base):
    trainer(callbacks=[saver := ModelCheckpoint("saved")], **first).fit(Base(), data())
    runner = trainer(**second)
    runner.fit(module(), data(), ckpt_path=saver.best_model_path)
    return outcome(runner)


def profiled_actions():
    do_fit(runner := trainer(profiler="simple"), Base())
    wanted = ("run_training_", "_next", "save_checkpoint", "training_step")
    counts = {name: len(times) for name, times in runner.profiler.recorded_durations.items()}
    return OLD or {name: count for name, count in counts.items() if any(part in name for part in wanted)}


def cut_short(how, sized):
    def on_train_batch_start(self, batch, batch_idx):
        self.log("flat", 1.0)
        self.trainer.should_stop = how == "should_stop"
        return -1 if how == "-1" and batch_idx else None

    def configure_optimizers(self):
        optimizer = Base.configure_optimizers(self)
        return [optimizer], [StepLR(optimizer, 1), {"scheduler": ReduceLROnPlateau(optimizer), "monitor": "flat"}]

    runner = trainer(max_steps=2 if how == "max_steps" else -1)
    module = model(on_train_batch_start=on_train_batch_start, configure_optimizers=configure_optimizers)
    runner.fit(module, data() if sized else DataLoader(Stream(), 2))
    return [config.scheduler.last_epoch for config in runner.lr_scheduler_configs]


def do_fit(runner, module):
    runner.fit(module, data(), data())


FLAGS = [
    *({name: -2} for name in ("max_epochs", "max_steps", "limit_train_batches", "fast_dev_run", "overfit_batches")),
    *({name: 0} for name in ("max_epochs", "max_steps", "limit_train_batches", "limit_val_batches", "devices")),
    *({name: "wrong"} for name in ("accelerator", "strategy", "precision", "profiler", "gradient_clip_algorithm")),
    *({"val_check_interval": value} for value in (0.1, 1, 1.5, 2.0, 7)),
    *({"limit_train_batches": value} for value in (0.1, 1, 1.0, 2.0, 100)),
    {"gradient_clip_val": "1"},
    {"gradient_clip_val": 0},
    {"check_val_every_n_epoch": 1.5},
    {"check_val_every_n_epoch": None, "val_check_interval": 0.5},
    {"check_val_every_n_epoch": None, "val_check_interval": 1},
    {"reload_dataloaders_every_n_epochs": -1},
    {"max_epochs": -1, "max_steps": 4},
    {"max_epochs": None, "max_steps": 4, "min_epochs": 3},
    {"max_epochs": 1, "min_epochs": 3},
    {"max_time": "00:00:00:00"},
    {"overfit_batches": 0.7},
    {"fast_dev_run": True},
    {"accumulate_grad_batches": 5},
    {"detect_anomaly": True},
    {"max_epoch": 1},
]
SAVERS = [
    {"save_top_k": 0},
    {"save_top_k": 0, "save_last": True},
    {"save_top_k": 2},
    {"save_top_k": -2},
    {"mode": "least"},
    {"monitor": "missing"},
    {"every_n_epochs": 0, "save_last": True},
    {"every_n_epochs": 1, "every_n_train_steps": 1},
    {"monitor": "step", "mode": "max", "save_top_k": 2, "every_n_train_steps": 1},
    {"monitor": "epoch", "mode": "max", "filename": "{epoch:03d}_{val:.1f}_{missing}"},
    {"filename": "sub/{step}", "auto_insert_metric_name": False},
    {"filename": "same", "save_top_k": -1},
    {"filename": "same", "monitor": "val", "save_top_k": 2, "save_weights_only": True},
]
STOPPERS = [
    {"monitor": "val", "mode": "max", "patience": 0},
    {"monitor": "val", "mode": "max", "patience": 1, "check_on_train_epoch_end": True},
    {"monitor": "val", "stopping_threshold": -1},
    {"monitor": "missing"},
    {"monitor": "missing", "strict": False},
    {"monitor": "val", "mode": "most"},
]
LOGS = [
    (torch.ones(2), {}),
    (torch.ones(1, 1), {}),
    ("text", {}),
    (None, {}),
    ([1.0], {}),
    (True, {"on_epoch": True}),
    (torch.tensor(3), {"on_epoch": True, "reduce_fx": "sum"}),
    (1.0, {"on_step": False, "on_epoch": False}),
    (1.0, {"reduce_fx": "median"}),
    (1.0, {"sync_dist": True, "rank_zero_only": True}),
]
HOOKS = """setup on_fit_start on_train_start on_train_epoch_start on_validation_start on_validation_epoch_end
on_validation_end on_before_backward on_train_epoch_end on_train_end on_fit_end teardown""".split()  # noqa: SIM905

PROGRAMS = {
    # First, since a failed request for data leaves Lightning unable to predict.
    "all four in turn": lambda: in_turn(
        do_fit,
        lambda runner, _: runner.validate(dataloaders=data(), verbose=False),
        lambda runner, module: runner.test(module, data(4), verbose=False),
        lambda runner, module: len(runner.predict(module, data(2))),
        do_fit,
    ),
    **{f"flags {it}": lambda it=it: fit(**it) for it in FLAGS},
    **{f"saver {it}": lambda it=it: fit(callbacks=[ModelCheckpoint(**it)]) for it in SAVERS},
    **{f"stopper {it}": lambda it=it: fit(callbacks=[EarlyStopping(**it)], max_epochs=4) for it in STOPPERS},
    **{f"log {it}": lambda it=it: fit(step_that(lambda self: self.log("x", it[0], **it[1]))) for it in LOGS},
    **{f"log in {it}": lambda it=it: fit(model(**{it: lambda self, *_, **__: self.log("x", 1.0)})) for it in HOOKS},
    **{f"facts in {it}": lambda it=it: fit(noting(it, facts), max_epochs=1) for it in HOOKS},
    **{
        f"cut short by {how}, sized={sized}": lambda how=how, sized=sized: cut_short(how, sized)
        for how in ("-1", "max_steps", "should_stop")
        for sized in (True, False)
    },
    "no training_step": lambda: fit(model(training_step=pl.LightningModule.training_step)),
    "no optimizer": lambda: fit(optimizers(lambda it: None)),
    "text as optimizer": lambda: fit(optimizers(lambda it: "sgd")),
    "two optimizers": lambda: fit(optimizers(lambda it: [it, it])),
    "plateau, no monitor": lambda: fit(optimizers(lambda it: ([it], [ReduceLROnPlateau(it)]))),
    "plateau, bad monitor": lambda: fit(
        optimizers(lambda it: {"optimizer": it, "lr_scheduler": ReduceLROnPlateau(it), "monitor": "missing"})
    ),
    "bad interval": lambda: fit(optimizers(lambda it: ([it], [{"scheduler": StepLR(it, 1), "interval": "batch"}]))),
    "no scheduler key": lambda: fit(optimizers(lambda it: ([it], [{"interval": "step"}]))),
    "step returns text": lambda: fit(model(training_step=lambda *_: "loss")),
    "step returns no loss": lambda: fit(model(training_step=lambda *_: {"value": 1})),
    "manual, never steps": lambda: fit(manual(lambda self, loss: self.manual_backward(loss))),
    "manual, raw optimizer": lambda: fit(
        manual(lambda self, loss: (loss.backward(), self.optimizers(False).step())[0])
    ),
    "manual, clipping flag": lambda: fit(manual(lambda *_: None), gradient_clip_val=1.0),
    "manual, accumulation flag": lambda: fit(manual(lambda *_: None), accumulate_grad_batches=2),
    "manual_backward when automatic": lambda: fit(step_that(lambda self: self.manual_backward(torch.ones(())))),
    "log twice, differently": lambda: fit(step_that(lambda self: [self.log("x", 1.0, prog_bar=it) for it in (1, 0)])),
    "empty training data": lambda: fit(train=data(0)),
    "empty validation data": lambda: fit(val=data(0)),
    "stream with a share": lambda: fit(train=DataLoader(Stream(), 2), limit_train_batches=0.5),
    "stream with an interval": lambda: fit(train=DataLoader(Stream(), 2), val_check_interval=0.5),
    "several loaders, no index": lambda: fit(val=[data(), data()]),
    "one loader in a list": lambda: fit(val=[data()]),
    "estimated steps": lambda: fit(
        noting("on_fit_start", lambda it: it.estimated_stepping_batches), accumulate_grad_batches=2
    ),
    "rate monitor, no logger": lambda: fit(callbacks=[LearningRateMonitor()]),
    "timer by epoch": lambda: fit(callbacks=[Timer("00:00:00:00", "epoch")]),
    "two equal savers": lambda: fit(callbacks=[ModelCheckpoint(), ModelCheckpoint()]),
    "saver, yet off": lambda: fit(callbacks=[ModelCheckpoint()], enable_checkpointing=False),
    "module's callbacks": lambda: fit(model(configure_callbacks=lambda _: ModelCheckpoint(filename="own"))),
    "no module": lambda: trainer().fit(torch.nn.Linear(2, 1), data()),
    "no data": lambda: trainer().fit(Base()),
    "no test data": lambda: trainer().test(Base()),
    "test before fit": lambda: trainer().test(dataloaders=data()),
    "best before fit": lambda: trainer().test(Base(), data(), ckpt_path="best"),
    "missing file": lambda: trainer().fit(Base(), data(), ckpt_path="missing.ckpt"),
    "load a missing file": lambda: Base.load_from_checkpoint("missing.ckpt"),
    "save before fit": lambda: trainer().save_checkpoint("model.ckpt"),
    "trainer of a lone module": lambda: Base().trainer,
    "pickled": lambda: in_turn(do_fit, lambda runner, _: facts(pickle.loads(pickle.dumps(runner)))),
    "resume a finished run": lambda: resumed({}, {}),
    "resume past the limit": lambda: resumed({"max_epochs": 3}, {"max_epochs": 1}),
    "min_steps alone": lambda: fit(step_that(lambda self: setattr(self.trainer, "should_stop", True)), min_steps=1),
    "profiled": profiled_actions,
    "resume another module": lambda: resumed({}, {}, lambda: model(__init__=two_layers)),
}


def two_layers(self):
    Base.__init__(self)
    self.more = torch.nn.Linear(1, 1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = {}
    for name, program in PROGRAMS.items():
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            torch.manual_seed(0)
            try:
                results[name] = program()
            except Exception as error:
                results[name] = {"raises": [kind.__name__ for kind in type(error).__mro__], "text": str(error)}
    print(json.dumps(results))
