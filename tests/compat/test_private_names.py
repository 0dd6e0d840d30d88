"""What packages take from Lightning's insides: names that import, overrides that are called, and those refused."""

import ast
import importlib
import inspect
import pathlib
import subprocess
import sys
import types
import typing

import pytest
import torch
from fulmen.pytorch.loops import _EvaluationLoop, _FitLoop, _TrainingEpochLoop
from small import Small, fitted, loader, module, quiet

import fulmen as L
from fulmen import callbacks
from fulmen.compat import connectors
from fulmen.names import members, paths, stand_ins
from fulmen.trainer.states import RunningStage, TrainerFn

CORE = ("trainer", "core", "callbacks", "strategies", "plugins", "profilers", "fabric")


def theirs(path):
    place, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"fulmen.{place}"), name)


def validating(**methods):
    return module(validation_step=lambda self, batch, batch_idx: self.log("score", self.loss(batch)), **methods)


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["1.9", "2.0", "2"])
def test_every_name_of_every_module_imports(dialect):
    code = f"""
import importlib, sys, fulmen
fulmen.alias({dialect!r})
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
assert "fulmen.names.stand_ins" not in sys.modules
from fulmen.names import inventory, paths
assert not inventory._table.cache_info().currsize
release, count = inventory.current_release(), 0
for place in inventory.places():
    for entry in inventory.entries(place):
        if entry.span.covers(release):
            getattr(importlib.import_module(paths.module_name(place, "pytorch_lightning")), entry.name)
            count += 1
assert count > 4000
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_aliases_constants_flags_enums_and_exceptions_work():
    assert L.plugins.Precision in typing.get_args(theirs("pytorch.plugins._PLUGIN_INPUT"))
    assert theirs("pytorch.core.saving.CHECKPOINT_PAST_HPARAMS_KEYS") == ("hparams", "module_arguments")
    assert theirs("pytorch.loops.fit_loop.RestartStage") is not theirs("pytorch.loops.evaluation_loop.RestartStage")
    assert theirs("pytorch.core.saving.pl_load") is theirs("fabric.utilities.cloud_io._load")
    assert theirs("pytorch.core.module.Tensor") is torch.Tensor
    assert theirs("fabric.utilities.imports._TORCH_EQUAL_2_0") is False
    assert theirs("fabric.utilities.imports._PYTHON_GREATER_EQUAL_3_10_0") is True
    assert theirs("fabric.strategies.deepspeed._DEEPSPEED_AVAILABLE") is (
        importlib.util.find_spec("deepspeed") is not None
    )


def test_any_other_name_is_an_annotation_a_base_or_a_decorator_and_raises_when_used():
    fetcher = theirs("pytorch.loops.fetchers._DataFetcher")
    assert fetcher is theirs("pytorch.loops.fit_loop._DataFetcher") and stand_ins.refuses(fetcher)

    @theirs("pytorch.loops.utilities._reset_progress")
    def annotated(one: fetcher | None, other: fetcher[int]): ...

    class Mine(fetcher): ...

    assert not isinstance(1, fetcher)
    for use in (fetcher, Mine, annotated, lambda: "min_size" in theirs("pytorch.loops.fit_loop._SUPPORTED_MODES")):
        with pytest.raises(NotImplementedError, match=r"`_\w+` is a part of Lightning that fulmen lacks"):
            use()


def test_a_subclass_of_an_interface_can_be_built():
    class Mine(theirs("fabric.strategies.strategy._Sharded")): ...

    assert Mine()


def test_a_name_of_the_other_major_version_names_its_dialect():
    with pytest.raises(AttributeError, match=r"--dialect 1\.9"):
        theirs("pytorch.trainer.supporters.CombinedLoaderIterator")


def overriding(base, name, *args):
    return type("Mine", (base,), {name: lambda *_: None})(*args)


def with_connector(trainer):
    trainer._checkpoint_connector = overriding(connectors.CheckpointConnector, "dump_checkpoint", trainer)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("_log_info", lambda it: it.callbacks.append(overriding(callbacks.EarlyStopping, "_log_info", "loss"))),
        ("_evaluation_step", lambda it: setattr(it, "test_loop", overriding(_EvaluationLoop, "_evaluation_step"))),
        ("on_run_end", lambda it: setattr(it, "validate_loop", overriding(_EvaluationLoop, "on_run_end"))),
        ("update_lr_schedulers", lambda it: setattr(it.fit_loop.epoch_loop, "update_lr_schedulers", lambda *_: None)),
        ("_run", lambda it: setattr(it, "__class__", type("Mine", (L.Trainer,), {"_run": lambda *_: None}))),
        ("dump_checkpoint", with_connector),
    ],
)
def test_an_override_that_would_be_ignored_is_refused(name, change):
    change(trainer := quiet())
    with pytest.raises(NotImplementedError, match=rf"\.{name}` overrides .* never calls.* Use "):
        trainer.fit(Small(), loader())
    assert trainer.global_step == 0


def test_fabric_refuses_one_too():
    with pytest.raises(NotImplementedError, match="_wrap_and_launch"):
        overriding(L.Fabric, "_wrap_and_launch")


def test_helpers_with_other_names_and_mixins_behind_our_class_pass():
    behind = type("Behind", (), {"_log_info": lambda *_: None})
    stopper = type("Mine", (callbacks.EarlyStopping, behind), {"_shared": lambda *_: None})("score")
    assert fitted(validating(_run=lambda self: None), loader(), loader(), callbacks=[stopper]).global_step == 10


def test_each_of_lightnings_private_methods_that_we_have_is_called_or_lent():
    """Or else an override of it would be ignored in silence."""
    source = pathlib.Path(L.__file__).parent
    trees = [ast.parse(path.read_text()) for path in source.rglob("*.py")]
    used = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    rows = {row for rows in paths.table().values() for row in rows.values() if row.home.startswith(CORE)}
    classes = {it for row in rows if inspect.isclass(it := row.load()) and members.is_ours(it)}
    names = {
        (it, name) for it in classes for of in members.counterparts(it) for name in members.of_lightning(of, "methods")
    }
    assert len(names) > 200
    assert {name for cls, name in names if members.is_called(cls, name)} - used <= {
        "_skip_backward",
        "_generate_next_value_",
    }


def test_loops_take_their_trainer_first_and_are_asked_whether_to_validate():
    class Late(_TrainingEpochLoop):
        def _should_check_val_fx(self, data_fetcher):
            return self.trainer.current_epoch == 1 and super()._should_check_val_fx(data_fetcher)

    trainer, epochs = quiet(), []
    trainer.fit_loop = _FitLoop(trainer, min_epochs=0, max_epochs=3)
    trainer.fit_loop.epoch_loop = Late(trainer, None, 12)
    trainer.fit(validating(on_validation_start=lambda self: epochs.append(self.current_epoch)), loader(), loader())
    assert (epochs, trainer.global_step) == ([1], 12)


def test_a_loop_that_is_assigned_gets_the_trainer():
    trainer = quiet()
    trainer.fit_loop.epoch_loop = _TrainingEpochLoop(max_steps=3)
    trainer.fit(Small(), loader())
    assert trainer.global_step == 3


def test_a_loop_prints_its_results_from_tensors():
    shown, trainer = [], quiet()
    own = type(
        "Own", (_EvaluationLoop,), {"_print_results": staticmethod(lambda results, stage: shown.extend(results))}
    )
    trainer.validate_loop = own(trainer, TrainerFn.VALIDATING, RunningStage.VALIDATING)
    (result,) = trainer.validate(validating(), loader())
    assert shown[0]["score"].item() == result["score"] and trainer.validate_loop.inference_mode


def test_a_trainer_wraps_its_stage_and_swaps_its_callback_connector():
    class Adding(connectors.CallbackConnector):
        def _configure_progress_bar(self, enable_progress_bar):
            self.trainer.callbacks.append(callbacks.Timer())

    class Own(L.Trainer):
        _callback_connector = property(lambda self: self.own, lambda self, it: setattr(self, "own", Adding(it.trainer)))

        def _run_stage(self):
            self.steps = [self.global_step, super()._run_stage(), self.global_step]

    trainer = Own(accelerator="cpu", max_steps=2, logger=False, enable_model_summary=False, default_root_dir="root")
    trainer.fit(Small(), loader())
    assert [type(it) for it in trainer.callbacks] == [callbacks.Timer, callbacks.ModelCheckpoint]
    assert trainer.steps == [0, None, 2] and trainer._accelerator_connector._parallel_devices == [torch.device("cpu")]
    saver = trainer.checkpoint_callback
    assert saver._fs.exists(saver.best_model_path) and "root" in saver.best_model_path


def test_a_rich_bar_finds_its_tasks_by_position_and_gets_every_batch():
    class Bar(callbacks.RichProgressBar):
        def _update(self, progress_bar_id, current, visible=True):
            seen.append((self.progress.tasks[progress_bar_id].description, current))

    seen = []
    fitted(validating(), loader(4), loader(2), callbacks=[Bar()], enable_progress_bar=True)
    assert seen == [it for n in (0, 1) for it in [(f"Epoch {n}/1", 1), (f"Epoch {n}/1", 2), ("Validation", 1)]]


def test_a_trainer_that_overrides_saving_with_lightnings_signature_still_leaves_frozen_weights_out():
    class Own(L.Trainer):
        def save_checkpoint(self, filepath, weights_only=False, storage_options=None):
            super().save_checkpoint(filepath, weights_only, storage_options)

    model, saver = Small(), callbacks.ModelCheckpoint("saved", save_trainable_only=True)
    model.net[0].requires_grad_(False)
    Own(max_epochs=1, logger=False, callbacks=[saver], enable_progress_bar=False).fit(model, loader())
    assert sorted(torch.load(saver.best_model_path)["state_dict"]) == ["net.2.bias", "net.2.weight"]
    hints = inspect.get_annotations(L.Trainer.save_checkpoint, eval_str=True)
    assert (hints["filepath"], hints["weights_only"]) == (str | pathlib.Path, bool)


def test_small_helpers():
    fitted(model := Small()).save_checkpoint("model.ckpt")
    loaded = theirs("pytorch.core.saving._load_from_checkpoint")(Small, "model.ckpt", None, None, True)
    assert torch.equal(loaded.net[0].weight, model.net[0].weight)
    (optimizer,), schedulers = theirs("pytorch.core.optimizer._init_optimizers_and_lr_schedulers")(model)
    assert isinstance(optimizer, torch.optim.SGD) and schedulers == []
    parse = theirs("fabric.utilities.device_parser._normalize_parse_gpu_string_input")
    assert [parse(it) for it in ("-1", "2", "0, 2,", 3)] == [-1, 2, [0, 2], 3]
    is_shuffled = theirs("pytorch.utilities.data._is_dataloader_shuffled")
    assert is_shuffled(loader(shuffle=True)) and not is_shuffled(loader())


def test_a_subclass_takes_its_defaults_from_variables(monkeypatch):
    class Own(L.Trainer):
        @theirs("pytorch.utilities.argparse._defaults_from_env_vars")
        def __init__(self, folds: int = 1, **flags):
            super().__init__(**flags)
            self.folds = folds

    monkeypatch.setenv("PL_OWN_FOLDS", "3")
    assert (Own().folds, Own(2).folds, Own(folds=4).folds) == (3, 2, 4)


@pytest.mark.parametrize("argument", ["model", "callbacks", "datamodule", "strategy"])
def test_an_object_of_the_real_lightning_gets_the_alias_explained(argument, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning", types.ModuleType("lightning"))
    real = type("Mine", (type("Base", (), {"__module__": "lightning.pytorch.core"}),), {})()
    with pytest.raises(TypeError, match=rf"`{argument}` got a Mine .* real `lightning`.*`fulmen run`"):
        if argument in ("callbacks", "strategy"):
            L.Trainer(**{argument: real})
        quiet().fit(*([real] if argument == "model" else [Small(), real]))


def test_a_mixin_behind_the_trainer_or_a_plugin_is_built():
    tagged = type("Tagged", (), {"__init__": lambda self: setattr(self, "tags", [])})
    bases = (L.Trainer, L.plugins.AsyncCheckpointIO, L.plugins.LightningEnvironment, L.plugins.SLURMEnvironment)
    assert [type("Mine", (base, tagged), {})().tags for base in bases] == [[]] * 4


def test_an_old_data_module_keeps_its_state_and_an_old_logger_is_refused(monkeypatch):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = 7

        def on_load_checkpoint(self, checkpoint):
            self.mine = checkpoint["mine"]

    importlib.import_module("fulmen.legacy.flags")  # which reads the dialect once
    monkeypatch.setenv("FULMEN_DIALECT", "1.7")
    fitted(Small(), Data()).save_checkpoint("model.ckpt")
    quiet(max_epochs=3).fit(Small(), data := Data(), ckpt_path="model.ckpt")
    assert data.mine == 7
    with pytest.raises(RuntimeError, match="agg_and_log_metrics"):
        fitted(Small(), logger=overriding(L.loggers.CSVLogger, "agg_and_log_metrics", "logs"))


@pytest.mark.parametrize("step", [2, 3])
def test_a_data_module_that_has_moved_on_to_the_next_epoch_is_not_asked_for_the_last(step):
    """As in cellarium-ml, whose data set refuses an epoch that its step count has passed."""

    class Rows(torch.utils.data.IterableDataset):
        epoch = done = 0

        def __len__(self):
            return 3

        def __iter__(self):
            assert self.done < 3 * (self.epoch + 1)
            yield from list(loader(6 + self.epoch))[max(self.done - 3 * self.epoch, 0) : 3]

    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.rows = Rows()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(self.rows, None)

        def state_dict(self):
            return {"done": self.trainer.global_step}

        def load_state_dict(self, state_dict):
            self.rows.done = state_dict["done"]

    def weights(ckpt_path=None):
        model = module(on_train_epoch_start=lambda self: setattr(data.rows, "epoch", self.current_epoch))
        saver = callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
        quiet(callbacks=[saver]).fit(model, data := Data(), ckpt_path=ckpt_path)
        return [it.tolist() for it in model.parameters()]

    assert weights() == weights(f"saved/step={step}.ckpt")


def test_a_random_example_is_drawn_as_often_as_by_lightning():
    """mlcolvar's modules draw one at each read, and the batches that follow depend on that. Lightning reads thrice."""
    reads = []
    example = property(lambda self: reads.append(1) or torch.ones(1, 3))
    fitted(module(example_input_array=example), enable_model_summary=True)
    assert len(reads) == 3
