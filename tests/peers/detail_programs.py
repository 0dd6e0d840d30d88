"""Details of the interface that programs depend on. Prints each program's result, or the type of its exception.

`@program("2")` and `@program("1.9")` run on that version only. Names given as arguments choose some of the programs.
"""

import argparse
import contextlib
import copy
import dataclasses
import functools
import inspect
import io
import json
import logging
import os
import re
import sys
import tempfile
import traceback
import warnings
from importlib import import_module
from unittest import mock

import lightning_fabric as lf
import pytorch_lightning as pl
import torch
from edge_programs import OLD, Base, data, model, trainer
from pytorch_lightning import callbacks, loggers, strategies
from pytorch_lightning.demos.boring_classes import BoringDataModule, BoringModel
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

PROGRAMS = {}
CombinedLoader = import_module(
    f"pytorch_lightning.{'trainer.supporters' if OLD else 'utilities.combined_loader'}"
).CombinedLoader


def program(version=None):
    def add(function):
        if version in (None, "1.9" if OLD else "2"):
            PROGRAMS[function.__name__] = function

    return add


def attempt(function, *args, **kwargs):
    """The result, or the names of the error's types."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return {"raises": [kind.__name__ for kind in type(error).__mro__], "text": traceback.format_exc()[-600:]}


def refusal(function, *args, **kwargs):
    result = attempt(function, *args, **kwargs)
    return result if isinstance(result, dict) and "raises" in result else "accepted"


def fit(module=None, train=None, val=None, **flags):
    runner = trainer(**{"enable_checkpointing": False, **flags})
    runner.fit(module or Base(), data() if train is None else train, data() if val is None else val)
    return runner


def warned(function, word):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return sum(word in str(it.message) for it in caught)


def tuner(runner):
    return runner.tuner if OLD else pl.tuner.Tuner(runner)


def with_schedule(self):
    optimizer = torch.optim.SGD(self.parameters(), 0.1)
    return [optimizer], [StepLR(optimizer, 1), {"scheduler": StepLR(optimizer, 1), "interval": "step"}]


class Sized(Base):
    batch_size, lr = 2, 0.1

    def train_dataloader(self):
        return DataLoader(torch.ones(32, 2), self.batch_size)

    val_dataloader = train_dataloader


# Training


@program("2")
def a_loader_resumes_from_its_own_state():
    class Counting:
        index = 0

        def __len__(self):
            return 6

        def __iter__(self):
            for self.index in range(self.index, 6):  # noqa: B020
                yield torch.full((1, 2), float(self.index))

        def state_dict(self):
            return {"index": self.index}

        def load_state_dict(self, state):
            self.index = state["index"] + 1

    seen = []
    for wrap in (lambda it: it, lambda it: CombinedLoader([it])):
        module = model(training_step=lambda self, batch, _: seen.append(int(batch[0].flatten()[0])))
        fit(module, wrap(Counting()), max_steps=2, limit_val_batches=0).save_checkpoint("saved.ckpt")
        trainer(max_steps=4, enable_checkpointing=False).fit(module, wrap(Counting()), ckpt_path="saved.ckpt")
    return seen


@program()
def samplers_are_told_each_epoch_once():
    told = []

    class Order(SequentialSampler):
        def set_epoch(self, epoch):
            told.append(["sampler", epoch])

    class Batches(BatchSampler):
        def set_epoch(self, epoch):
            told.extend([["batches", epoch]] * OLD)

    def loader():
        return DataLoader(torch.ones(4, 2), batch_sampler=Batches(Order(range(4)), 2, False))

    fit(None, loader(), loader())
    return [it for it in told if it[0] == "batches" or not OLD]


@program("1.9")
def a_step_that_reads_ahead_runs_for_every_batch():
    def training_step(self, dataloader_iter):
        self.ahead = self.ahead if hasattr(self, "ahead") else next(dataloader_iter)
        batch, self.ahead = self.ahead, next(dataloader_iter, None)
        self.notes.append(batch is not None)
        return self(batch).sum()

    def stopping_step(self, dataloader_iter):
        if self.global_step == 2:
            raise StopIteration
        return self(next(dataloader_iter)).sum()

    reader = fit(model(training_step=training_step), max_epochs=1)
    return reader.lightning_module.notes, fit(model(training_step=stopping_step), max_epochs=1).global_step


@program()
def a_stop_requested_before_the_fit():
    steps = []
    for flags in ({}, {"min_epochs": 1}, {"min_steps": 2}):
        runner = trainer(enable_checkpointing=False, **flags)
        runner.should_stop = True
        runner.fit(Base(), data())
        steps.append(runner.global_step)
    return steps


@program()
def a_callback_logs():
    logging_callback = type("Logs", (pl.Callback,), {"on_train_epoch_end": lambda self, *_: self.log_dict({"a": 2.0})})
    return float(fit(callbacks=[logging_callback()]).callback_metrics["a"])


@program("2")
def truncation_by_hand():
    return fit(model(truncated_bptt_steps=5)).global_step


@program("1.9")
def loader_hooks_that_give_nothing():
    runner = trainer()
    runner.fit(model(val_dataloader=lambda self: None), data())
    return runner.global_step, refusal(trainer().validate, model(val_dataloader=None))


@program()
def an_optimizer_that_is_wrapped_already():
    wrap = pl.core.optimizer.LightningOptimizer
    return fit(model(configure_optimizers=lambda self: wrap(Base.configure_optimizers(self)))).global_step


@program()
def the_loader_after_a_search_for_the_batch_size():
    runner = trainer()
    size = tuner(runner).scale_batch_size(Sized(), max_trials=2)
    loader = runner.train_dataloader.loaders if OLD else runner.train_dataloader
    return size, loader.batch_size, tuner(trainer()).scale_batch_size(Sized(), max_trials=0, init_val=4)


@program()
def a_range_test_downwards():
    return tuner(trainer()).lr_find(Sized(), min_lr=0.1, max_lr=0.01, num_training=5).results["lr"]


@program("2")
def a_strategy_is_given_weights_only():
    class Own(strategies.SingleDeviceStrategy):
        def load_checkpoint(self, checkpoint_path, weights_only):
            return super().load_checkpoint(checkpoint_path, weights_only)

    fit().save_checkpoint("saved.ckpt")
    return trainer(strategy=Own()).validate(Base(), data(), ckpt_path="saved.ckpt", verbose=False)


@program("1.9")
def short_precision_names():
    return [trainer(precision=it).precision_plugin.precision in (it, str(it)) for it in ("bf16", 32, 64)]


# Loop state


def loop_states(**flags):
    class Watch(pl.Callback):
        def on_train_epoch_end(self, runner, module):
            states.append(copy.deepcopy(runner.fit_loop.state_dict()))

    states, module = [], model(configure_optimizers=with_schedule, validation_step=lambda *_, **__: None)
    runner = fit(module, data(10), [data(), data(4)], callbacks=[Watch()], **flags)
    runner.save_checkpoint("saved.ckpt")
    saved = torch.load("saved.ckpt", weights_only=False)["loops"]
    return states, saved, runner.fit_loop.state_dict() == saved["fit_loop"]


@program()
def loop_state():
    return loop_states(), loop_states(accumulate_grad_batches=2, val_check_interval=2)


@program("2")
def loop_state_after_an_error():
    def validation_step(self, batch, batch_idx):
        if self.current_epoch == 1 and batch_idx == 1:
            raise ArithmeticError

    def training_step(self, batch, batch_idx):
        if self.current_epoch == 1 and batch_idx == 3:
            raise ArithmeticError
        return self(batch).sum()

    states = []
    for index, step in enumerate((validation_step, training_step)):
        module = model(configure_optimizers=with_schedule, **{step.__name__: step})
        flags = {"callbacks": [callbacks.OnExceptionCheckpoint(".", str(index))], "accumulate_grad_batches": 2}
        with contextlib.suppress(ArithmeticError):
            fit(module, data(10), enable_checkpointing=True, **flags)
        states.append(torch.load(f"{index}.ckpt", weights_only=False)["loops"]["fit_loop"])
    return states


@program("2")
def loop_state_after_a_resume():
    def run(folder, **options):
        saver = callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2)
        module = model(configure_optimizers=with_schedule)
        trainer(callbacks=[saver], val_check_interval=3, max_epochs=3).fit(module, data(12), data(), **options)
        return torch.load(f"{folder}/step=10.ckpt", weights_only=False)["loops"]

    return run("unbroken"), run("resumed", ckpt_path="unbroken/step=4.ckpt")


@program()
def loading_loop_state():
    saver, found = callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=1), []
    runner = fit(None, data(8), callbacks=[saver], enable_checkpointing=True, max_epochs=1)
    for step in (2, 4):
        loop = runner.fit_loop
        loop.load_state_dict(torch.load(f"step={step}.ckpt", weights_only=False)["loops"]["fit_loop"])
        epoch_loop = loop.epoch_loop
        inner = epoch_loop.batch_loop.optimizer_loop if OLD else epoch_loop.automatic_optimization
        found.append([it.restarting for it in (loop, epoch_loop, inner)] + [runner.global_step])
        for part in (loop, epoch_loop):
            part.reset()
        views = (epoch_loop.batch_progress, loop.epoch_progress)
        found.append([epoch_loop.batch_progress.current.state_dict()] if OLD else [it.state_dict() for it in views])
    return found


@program("1.9")
def the_batch_loop():
    runner, bare = trainer(max_epochs=-1, max_steps=12), pl.loops.FitLoop()
    progress = runner.fit_loop.epoch_loop.batch_loop.optimizer_loop.optim_progress
    progress.optimizer.step.total.completed = 10
    bare.trainer = trainer()
    found = [runner.global_step, progress.optimizer_position, bare.state_dict()]
    state = bare.state_dict()
    state["epoch_loop.batch_progress"]["total"] = dict.fromkeys(("ready", "started", "processed", "completed"), 3)
    bare.load_state_dict(state)

    def training_step(self, batch, batch_idx, hiddens):
        self.notes.append(self.trainer.fit_loop.epoch_loop.batch_loop.done)
        return {"loss": self(batch[0]).sum(), "hiddens": None}

    module = model(training_step=training_step, truncated_bptt_steps=2)
    fit(module, DataLoader([[torch.ones(6, 2)]]), max_epochs=1)
    return found, bare.state_dict() == state, module.notes


@program("1.9")
def a_loop_of_ones_own():
    from pytorch_lightning.trainer import progress

    @dataclasses.dataclass
    class Count(progress.BaseProgress):
        turns: int = 0

    class Twice(pl.loops.Loop):
        def __init__(self, child=None):
            super().__init__()
            self.count, self.child, self.calls = Count(), child, []

        done = property(lambda self: self.count.turns >= 2)

        def reset(self):
            self.calls.append(["reset", self.restarting])

        def advance(self, *args):
            self.count.turns += 1
            self.calls.append(["advance", *args])

        def on_run_end(self):
            return self.calls

        def on_save_checkpoint(self):
            return {"calls": len(self.calls)}

    parent = Twice(Twice())
    found = [refusal(getattr, parent, "trainer"), list(parent.run(7)), parent.state_dict()]
    twin = Twice(Twice())
    twin.load_state_dict(parent.state_dict())
    runner = trainer()
    runner.validate_loop = twin
    found += [twin.count.turns, twin.child.restarting, twin.child.trainer is runner]
    counts = progress.Progress.from_defaults(progress.ProcessedTracker, ready=2, completed=1)
    counts.increment_ready()
    counts.increment_processed()
    counts.reset_on_restart()
    optimizer = progress.OptimizerProgress()
    optimizer.zero_grad.increment_started()
    optimizer.reset_on_run()
    return found, counts.state_dict(), optimizer.state_dict(), refusal(optimizer.step.increment_started)


@program("1.9")
def a_fit_loop_around_the_fit_loop():
    class Folds(pl.loops.Loop):
        def connect(self, fit_loop):
            self.fit_loop, self.fold = fit_loop, 0

        done = property(lambda self: self.fold == 2)

        def reset(self):
            pass

        def advance(self):
            self.trainer.reset_train_dataloader()
            self.fit_loop.run()
            self.fold += 1
            self.fit_loop.epoch_progress.current.processed = self.fit_loop.epoch_progress.current.completed = 0

        def __getattr__(self, name):
            if name == "fit_loop":
                raise AttributeError(name)
            return getattr(self.fit_loop, name)

    runner, folds = trainer(enable_checkpointing=False), Folds()
    folds.connect(runner.fit_loop)
    runner.fit_loop = folds
    runner.fit(Base(), data(), data())
    return runner.global_step


@program("1.9")
def replacing_loops():
    class Own(pl.loops.TrainingEpochLoop):
        pass

    class Other(pl.loops.TrainingEpochLoop):
        def __init__(self, colour):
            super().__init__()

    class Batches(pl.loops.TrainingBatchLoop):
        pass

    class Validation(pl.loops.EvaluationLoop):
        pass

    runner = trainer(min_steps=2, max_steps=5, enable_checkpointing=False)
    before = runner.fit_loop.epoch_loop
    runner.fit_loop.replace(epoch_loop=Own)
    loop = runner.fit_loop.epoch_loop
    found = [loop.min_steps, loop.max_steps, loop.val_loop is before.val_loop, loop.batch_loop is before.batch_loop]
    loop.replace(batch_loop=Batches(), val_loop=Validation)
    runner.fit(Base(), data(), data())
    kinds = [type(it).__name__ for it in (loop.batch_loop, loop.val_loop)]
    return found, kinds, runner.global_step, refusal(runner.fit_loop.replace, epoch_loop=Other)


# The Trainer, data and hooks


@program("1.9")
def settings_before_a_fit():
    def schedulers(runner):
        return [it.scheduling[0] for it in runner.callbacks if isinstance(it, callbacks.GradientAccumulationScheduler)]

    with mock.patch.dict(os.environ, PL_TRAINER_LOGGER="True"):
        by_position = pl.Trainer(False).logger
    scheduled, schedule = trainer(accumulate_grad_batches={0: 3, 1: 2}), callbacks.GradientAccumulationScheduler({0: 2})
    return (
        [pl.Trainer().max_epochs, pl.Trainer(max_steps=3).max_epochs, by_position],
        [schedulers(trainer(accumulate_grad_batches=2)), schedulers(scheduled), scheduled.accumulate_grad_batches],
        [type(it).__name__ for it in pl.Trainer(max_time="00:00:00:10").callbacks],
        refusal(trainer, accumulate_grad_batches=2, callbacks=[schedule]),
    )


@program("1.9")
def data_is_loaded_through_the_trainer():
    calls = []

    class Own(pl.Trainer):
        def reset_train_dataloader(self, model=None):
            calls.append(["train", model is not None])
            super().reset_train_dataloader(model)

        def reset_val_dataloader(self, model=None):
            calls.append("val")
            super().reset_val_dataloader(model)

        def reset_test_dataloader(self, model=None):
            calls.append("test")
            super().reset_test_dataloader(model)

    runner = Own(False, False, max_epochs=2, reload_dataloaders_every_n_epochs=1, enable_progress_bar=False)
    runner.fit(Base(), data(), data())
    runner.test(Base(), data(), verbose=False)
    runner.train_dataloader = None
    return calls, runner.train_dataloader


@program("2")
def batch_hooks_around_a_step_that_fetches():
    def step(self, dataloader_iter):
        next(dataloader_iter)

    def start(self, batch, batch_idx, dataloader_idx=0):
        self.notes.append([batch is None, batch_idx, dataloader_idx])

    def end(self, outputs, *args):
        start(self, *args)

    members = {f"{stage}_step": step for stage in ("training", "validation", "predict")}
    for stage in ("train", "validation", "predict"):
        members |= {f"on_{stage}_batch_start": start, f"on_{stage}_batch_end": end}
    module = model(**members)
    fit(module, data(), [data(4), data(4)], max_epochs=1, num_sanity_val_steps=0).predict(module, [data(4), data(4)])
    return module.notes


@program("2")
def lengths_of_combined_loaders():
    found, module = [], model(validation_step=lambda *_, **__: None, test_step=lambda *_, **__: None)
    for mode in ("min_size", "max_size", "max_size_cycle", "sequential"):
        runner = fit(module, None, CombinedLoader([data(), data(4)], mode), num_sanity_val_steps=0)
        found.append([runner.num_val_batches, runner.num_sanity_val_batches])
        runner.test(module, CombinedLoader([data(), data(4)], mode), verbose=False)
        found.append(runner.num_test_batches)
    runner = trainer()
    found.append(refusal(runner.fit, Base(), CombinedLoader([data(), data(4)], "sequential")))
    return found, runner.num_training_batches


@program("2")
def predictions_stay_on_the_loop():
    runner = trainer()
    return len(runner.predict(Base(), data())), len(runner.predict_loop.predictions)


@program()
def one_rank_of_ddp():
    module = model(validation_step=lambda self, *_: self.notes.append([self.training, self.trainer.model.training]))
    fit(module, data(2), data(2), strategy="ddp", devices=1)
    torch.distributed.destroy_process_group()
    return module.notes


@program()
def an_error_in_a_forked_rank():
    seen = []
    listener = callbacks.LambdaCallback(on_exception=lambda *_: seen.append(True))
    module = model(on_train_start=lambda self: 1 / 0)
    return refusal(fit, module, strategy="ddp_fork", devices=1, callbacks=[listener]) != "accepted", seen


@program("1.9")
def ddp_set_up_by_hand():
    found = []
    for fn in ("fit", "validate"):
        runner, module = trainer(strategy="ddp", devices=1), Base()
        runner.state.fn, module.trainer = pl.trainer.states.TrainerFn(fn), runner
        runner.strategy.connect(module)
        runner.strategy.setup_environment()
        runner.strategy.setup(runner)
        found.append(isinstance(runner.model, torch.nn.parallel.DistributedDataParallel))
    torch.distributed.destroy_process_group()
    return found


@program("1.9")
def small_helpers_of_1_9():
    class Documented(pl.LightningDataModule):
        """Data.

        Args:
            size: How many
                there are.
        """

        def __init__(self, size: int = 3):
            super().__init__()

    module = Base()
    module(torch.full((1, 2), 1 / 3)).sum().backward()
    parser = Documented.add_argparse_args(argparse.ArgumentParser())
    with mock.patch.object(Documented, "parse_argparser", return_value=argparse.Namespace()) as parse:
        Documented.from_argparse_args(parser)
    overrides = import_module("pytorch_lightning.overrides.data_parallel")
    supporters = pl.trainer.supporters
    window = supporters.TensorRunningAccum(window_length=2)
    for value in (1.0, 2.0, 4.0):
        window.append(torch.tensor(value))
    indices = import_module("pytorch_lightning.overrides.distributed").IndexBatchSamplerWrapper
    wrapped = indices(BatchSampler(range(3), 2, False))
    return (
        pl.utilities.grad_norm(module, 2),
        ["How many there are." in parser.format_help(), parse.call_count],
        [overrides.python_scalar_to_tensor(2.0).tolist(), overrides.unsqueeze_scalar_tensor(torch.tensor(1)).tolist()],
        [float(it()) for it in (window.last, window.mean, window.min, window.max)],
        [list(wrapped), wrapped.seen_batch_indices, wrapped.batch_size],
        list(supporters.CycleIterator([1, 2], 5)),
        [len(supporters.CombinedDataset([range(2), {"a": range(5)}], mode)) for mode in ("min_size", "max_size_cycle")],
    )


@program("1.9")
def a_data_fetcher():
    found = []
    for ahead in (0, 1, 2):
        fetcher = import_module("pytorch_lightning.utilities.fetching").DataFetcher(prefetch_batches=ahead)
        fetcher.setup(DataLoader(range(3)))
        found.append([[int(batch), fetcher.fetched, fetcher.done] for batch in fetcher])
    return found


@program()
def closures():
    optimization = import_module("pytorch_lightning.loops.optimization")
    automatic = import_module(f"{optimization.__name__}.{'optimizer_loop' if OLD else 'automatic'}")
    manual = import_module(f"{optimization.__name__}.{'manual_loop' if OLD else 'manual'}")
    loss, calls = torch.tensor(4.0, requires_grad=True), []
    result = automatic.ClosureResult.from_training_step_output({"loss": loss, "more": 1}, 2)
    closure = automatic.Closure(lambda: result, lambda it: calls.append("backward"), lambda: calls.append("zero"))
    return (
        [float(closure()), calls, float(closure.consume_result().asdict()["loss"]), sorted(result.asdict())],
        [result.loss.requires_grad, list(manual.ManualResult.from_training_step_output(loss).asdict())],
        refusal(automatic.ClosureResult.from_training_step_output, {"more": 1}),
    )


@program()
def mixins_are_constructed():
    class Mixin:
        def __init__(self):
            self.reached = True

    needs = {"EarlyStopping": ["a"], "ModelCheckpoint": [], "GradientAccumulationScheduler": [{0: 1}], "Timer": []}
    made = [type("Both", (getattr(callbacks, name), Mixin), {})(*args) for name, args in needs.items()]
    return [hasattr(it, "reached") for it in (*made, type("Both", (loggers.CSVLogger, Mixin), {})("."))]


@program()
def migrating_a_checkpoint():
    migrate = import_module("pytorch_lightning.utilities.migration").migrate_checkpoint
    key = "ModelCheckpoint{'mode': 'min', 'save_on_train_epoch_end': True}"
    saved = {"epoch": 1, "global_step": 7, "pytorch-lightning_version": "1.5.10", "callbacks": {key: {}}}
    migrated, steps = migrate(saved)
    return migrated, list(steps)


# Fabric, strategies and plugins


@program()
def fabric_loaders():
    lf.Fabric.seed_everything(3)
    start = lf.Fabric(accelerator="cpu", devices=1).setup_dataloaders(data()).worker_init_fn
    found = [isinstance(start, functools.partial) and start.func.__name__]
    for name in ("ddp", "ddp_spawn", "ddp_fork") if OLD else ():
        loader = lf.Fabric(accelerator="cpu", devices=2, strategy=name).setup_dataloaders(data(8))
        found.append([len(loader), getattr(loader.sampler, "rank", None)])
    return found


@program("2")
def fabric_checkpoints():
    fabric, layer = lf.Fabric(accelerator="cpu", devices=1), torch.nn.Linear(1, 1)
    fabric.save("saved.pt", {"layer": layer, "step": 1}, filter={"layer": lambda *_: False})
    found = [list(torch.load("saved.pt"))]
    with mock.patch.object(fabric.strategy, "load_checkpoint", return_value={}) as load:
        fabric.load("saved.pt")
        fabric.load_raw("saved.pt", layer)
    return found, [[len(call.args), sorted(call.kwargs)] for call in load.call_args_list]


@program("2")
def a_mixed_plugin_called_directly():
    weight = torch.ones(1, requires_grad=True)
    plugin = lf.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))
    plugin.backward(weight.sum(), None)
    module = model(backward=lambda self, loss: self.notes.append("backward"))
    pl.plugins.Precision().backward(weight.sum(), module, None)
    return weight.grad.item(), module.notes


@program("2")
def fsdp_settings():
    strategy = strategies.FSDPStrategy(cpu_offload=True, sharding_strategy="no_shard")
    config = pl.utilities.types.LRSchedulerConfig
    configs = fit(model(configure_optimizers=with_schedule)).lr_scheduler_configs
    return repr(strategy.cpu_offload), repr(strategy.sharding_strategy), configs[0] == config(configs[0].scheduler)


@program("1.9")
def fsdp_offload_of_1_9():
    return [repr(strategies.DDPFullyShardedNativeStrategy(cpu_offload=it).cpu_offload) for it in (True, False, None)]


@program()
def cuda_devices_on_a_tpu():
    def build(runner, package):
        strategy = package.strategies.DDPStrategy(parallel_devices=[torch.device("cuda", 0)])
        return refusal(runner, accelerator="tpu", strategy=strategy)

    return build(pl.Trainer, pl), build(lf.Fabric, lf)


@program()
def environments():
    kinds = lf.plugins.environments
    found = [os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK")]
    with mock.patch.dict(os.environ, WORLD_SIZE="2"):
        kinds.LightningEnvironment().teardown()
        found.append("WORLD_SIZE" in os.environ)
    for kind in (kinds.SLURMEnvironment, kinds.TorchElasticEnvironment, kinds.KubeflowEnvironment):
        found += [refusal(kind().world_size), refusal(kind().global_rank)]
    found += [refusal(getattr, kinds.KubeflowEnvironment(), name) for name in ("main_address", "main_port")]
    pod = {"KUBERNETES_PORT": "1", "MASTER_ADDR": "here", "MASTER_PORT": "2", "WORLD_SIZE": "2", "RANK": "1"}
    with mock.patch.dict(os.environ, pod):
        found.append(attempt(kinds.KubeflowEnvironment.detect) if OLD else None)
    with open("hosts", "w") as file:
        file.write("launch\nfirst\n")
    with mock.patch.dict(os.environ, LSB_DJOB_RANKFILE="hosts"), mock.patch("socket.gethostname", lambda: "first"):
        return found, refusal(kinds.LSFEnvironment)


@program()
def fabric_refusals():
    fabric, cuda = lf.Fabric(accelerator="cpu", devices=1), torch.device("cuda")
    module = fabric.setup(BoringModel())
    scaler = torch.amp.GradScaler("cpu")
    names = lf.accelerators.ACCELERATOR_REGISTRY.available_accelerators()
    return (
        refusal(lf.accelerators.CPUAccelerator().setup_device, cuda),
        refusal(lf.plugins.MixedPrecision, "bf16" if OLD else "bf16-mixed", "cpu", scaler),
        [refusal(module.log, "a", [1, 2]), refusal(module.log_dict, {"a": {"b": 1}})],
        [type(names).__name__, {"cpu", "cuda", "mps", "tpu"} <= set(names)],
    )


@program("2")
def fabric_refusals_of_2():
    os.mkdir("empty")
    layer, found = torch.nn.Linear(1, 1), []
    for strategy in (lf.strategies.FSDPStrategy(), lf.strategies.ModelParallelStrategy(lambda module, mesh: module)):
        strategy.broadcast = lambda it, *_, **__: it
        for state in (None, layer, torch.optim.SGD(layer.parameters(), 0.1)):
            found.append(refusal(strategy.load_checkpoint, "empty", state))
    return found, refusal(lf.plugins.FSDPPrecision, "bf16-mixed", torch.amp.GradScaler("cpu"))


# Loggers, bars, callbacks and the command line


@program()
def file_loggers():
    logger = loggers.CSVLogger(".", flush_logs_every_n_steps=3)
    found = []
    with mock.patch.object(logger, "save") as save:
        for step in range(3):
            logger.log_metrics({"a": 1.0}, step)
            found.append([len(logger.experiment.metrics), save.call_count])
    loggers.CSVLogger("quiet").save()
    made = OLD and [name for _, _, names in os.walk("quiet") for name in names]
    board = lf.loggers.TensorBoardLogger("root", name="name")
    return found, bool(made), board.root_dir, board.log_dir


@program()
def progress_bars():
    class Counted(callbacks.TQDMProgressBar):
        made = 0

        def init_train_tqdm(self):
            self.made += 1
            return super().init_train_tqdm()

    silent, leaving = Counted(refresh_rate=0), Counted() if OLD else Counted(leave=True)
    for bar in (silent, leaving):
        fit(callbacks=[bar], enable_progress_bar=True)
    with mock.patch.dict(os.environ, TQDM_MINITERS="5", COLAB_GPU="1"):
        rates = [Counted().refresh_rate, Counted(refresh_rate=9).refresh_rate]
    training = silent.main_progress_bar if OLD else silent.train_progress_bar
    return training.total, silent.val_progress_bar.total, leaving.made, rates


@program()
def profiled_data():
    class Data(BoringDataModule):
        def prepare_data(self):
            pass

    profiler = pl.profilers.SimpleProfiler()
    trainer(profiler=profiler, max_epochs=1, limit_train_batches=1, limit_val_batches=1).fit(BoringModel(), Data())
    wanted = [name for name in profiler.recorded_durations if re.search("_next|Data.(prepare_data|state_dict)", name)]
    header = next(line for line in profiler.summary().splitlines() if "Action" in line)
    return sorted(name for name in wanted if "None" not in name), [cell.strip() for cell in header.split("|")]


@program("2")
def callback_details():
    pruned = Base()
    pruned.other = torch.nn.Identity()
    pruned.other.weight = torch.ones(1)
    picked = callbacks.ModelPruning.sanitize_parameters_to_prune(pruned, parameter_names=["weight"])
    monitor = callbacks.ThroughputMonitor(lambda batch: 2)
    linking = attempt(callbacks.ModelCheckpoint, "memory://folder", save_last="link")
    sampler = type("Odd", (SequentialSampler,), {"set_epoch": 3})(range(4))
    lf.utilities.distributed.DistributedSamplerWrapper(sampler, num_replicas=2, rank=0).set_epoch(1)
    loaders = {"train_dataloader": lambda self: [data(), data(4)], "val_dataloader": lambda self: data()}
    datamodule = type("Data", (pl.LightningDataModule,), loaders)()
    return (
        [len(picked), warned(lambda: fit(callbacks=[monitor], logger=loggers.CSVLogger(".")), "flops_per_batch")],
        [isinstance(linking, dict), refusal(fit, callbacks=[linking], enable_checkpointing=True), str(datamodule)],
    )


@program()
def unknown_sizes():
    summaries, found = import_module("pytorch_lightning.utilities.model_summary.model_summary"), []
    for example in ([], torch.tensor(0.0), torch.ones(1, 2)):
        module = model(forward=lambda self, *args, **kwargs: self.net(*args, **kwargs))
        module.net = type("Layer", (torch.nn.Module,), {"forward": lambda self, *args, **kwargs: None})()
        module.example_input_array = example
        found.append(summaries.summarize(module).in_sizes)
    return summaries.UNKNOWN_SIZE, found


def command_line(*arguments, **options):
    with mock.patch("sys.argv", ["any.py", *arguments]):
        return import_module("pytorch_lightning.cli").LightningCLI(BoringModel, seed_everything_default=1, **options)


@program()
def classes_on_the_command_line():
    def callback_names(cli):
        return sorted(type(it).__name__ for it in cli.trainer.callbacks)

    ran = command_line("fit", "--trainer.fast_dev_run=1", "--trainer.enable_progress_bar=false")
    given = command_line(
        "--trainer.callbacks=DeviceStatsMonitor", "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=x", run=False
    )
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        command_line("fit", "--print_config")
    return (
        [ran.trainer.global_step, given.trainer.logger.save_dir, printed.getvalue().splitlines()[0]],
        "DeviceStatsMonitor" in callback_names(given),
        OLD and command_line("tune").subcommand,
    )


@program()
def options_of_a_default_strategy():
    from jsonargparse import lazy_instance

    defaults = {"strategy": lazy_instance(strategies.DDPStrategy, process_group_backend="nccl")}
    cli = command_line("--trainer.strategy.process_group_backend=gloo", trainer_defaults=defaults, run=False)
    return isinstance(cli.trainer.strategy, strategies.DDPStrategy), cli.trainer.strategy.process_group_backend


@program("2")
def signatures_hold_real_types():
    from jsonargparse import ArgumentParser

    parser = ArgumentParser()
    parser.add_argument("--last", type=inspect.signature(callbacks.ModelCheckpoint).parameters["save_last"].annotation)
    parser.add_argument("--mesh", type=inspect.signature(strategies.FSDPStrategy).parameters["device_mesh"].annotation)
    lasts = [parser.parse_args([f"--last={word}"]).last for word in ("yes", "false", "link")]
    return lasts, type(parser.parse_args(["--mesh=[2,1]"]).mesh).__name__


# Errors


@program("1.9")
def errors_of_1_9():
    def two(self):
        return [torch.optim.SGD([it], 0.1) for it in self.parameters()]

    def misnumbered(self):
        optimizer = Base.configure_optimizers(self)
        return [optimizer], [{"scheduler": StepLR(optimizer, 1), "opt_idx": 1}]

    class Noted(BoringDataModule):
        def __init__(self, size):
            super().__init__()
            self.save_hyperparameters()

    class Clashing(BoringModel):
        def __init__(self, size):
            super().__init__()
            self.save_hyperparameters()

    several = model(configure_optimizers=two, training_step=lambda self, batch, batch_idx, optimizer_idx: None)
    fetching = model(training_step=lambda self, dataloader_iter: None, truncated_bptt_steps=2)
    return (
        refusal(trainer(logger=loggers.CSVLogger(".")).fit, Clashing(1), Noted(2)),
        refusal(fit, model(configure_optimizers=misnumbered)),
        refusal(trainer().tuner.lr_find, several, data()),
        refusal(trainer(callbacks=[callbacks.LearningRateFinder()], auto_lr_find=True).tune, Sized()),
        refusal(CombinedLoader, [data()], "other"),
        refusal(trainer(auto_lr_find=True).tune, Base(), data()),
        refusal(fit, fetching),
        refusal(fit, model(configure_optimizers=two)),
    )


@program("2")
def hooks_that_do_not_fit_the_loaders():
    def ignoring(self, batch, batch_idx, dataloader_idx=0):
        pass

    starts = (
        lambda self, batch, batch_idx: None,
        lambda self, batch, batch_idx, **kwargs: None,
        lambda self, *args: None,
    )
    return [
        refusal(
            trainer().validate, model(validation_step=ignoring, on_validation_batch_start=it), loaders, verbose=False
        )
        for it in starts
        for loaders in ([data()], [data(), data()])
    ]


@program("1.9")
def strategy_and_precision_that_take_the_optimizers_index():
    calls = []

    class Plugin(pl.plugins.PrecisionPlugin):
        def backward(self, tensor, model, optimizer, optimizer_idx, *args, **kwargs):
            calls.append(["precision.backward", optimizer is None, optimizer_idx, kwargs])
            super().backward(tensor, model, optimizer, optimizer_idx, *args, **kwargs)

        def optimizer_step(self, optimizer, model, optimizer_idx, closure, **kwargs):
            calls.append(["precision.step", optimizer_idx])
            return super().optimizer_step(optimizer, model, optimizer_idx, closure, **kwargs)

    class Mine(strategies.SingleDeviceStrategy):
        def backward(self, closure_loss, optimizer, optimizer_idx, *args, **kwargs):
            calls.append(["strategy.backward", optimizer is None, optimizer_idx])
            return super().backward(closure_loss, optimizer, optimizer_idx, *args, **kwargs)

        def optimizer_step(self, optimizer, opt_idx, closure, model=None, **kwargs):
            calls.append(["strategy.step", opt_idx])
            return super().optimizer_step(optimizer, opt_idx, closure, model, **kwargs)

    class Two(BoringModel):
        training_epoch_end = None

        def training_step(self, batch, batch_idx, optimizer_idx):
            return self(batch).square().mean()

        def configure_optimizers(self):
            return [torch.optim.SGD([it], 0.1) for it in self.parameters()]

    class Manual(Two):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self(batch).square().mean(), retain_graph=True)
            self.optimizers()[1].step()

    for module in (Two(), Manual()):
        runner = trainer(strategy=Mine(), plugins=Plugin(), max_steps=2, limit_val_batches=0)
        runner.fit(module)
        calls.append([type(runner.strategy) is Mine, [it.sum().item() for it in module.parameters()]])
    return calls


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = {}
    for name in sys.argv[1:] or PROGRAMS:
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
            os.chdir(folder)
            torch.manual_seed(0)
            results[name] = attempt(PROGRAMS[name]) if name in PROGRAMS else None
    print(f"\n{json.dumps(results, default=repr)}")
