"""The alias changes the whole process, so each test here turns it on in a fork."""

import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import io
import logging
import multiprocessing
import os
import pickle
import pickletools
import sys
import traceback
import typing
import zipfile

import pytest
import torch

import fulmen
from fulmen.demos import BoringModel
from fulmen.names import paths

pytestmark = pytest.mark.slow

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "max_steps": 2}


def aliased(test):
    @functools.wraps(test)
    def in_a_fork(**arguments):
        def run():
            try:
                fulmen.alias(arguments.get("dialect", "2"))
                test(**arguments)
                sender.send(None)
            except BaseException:
                sender.send(traceback.format_exc())

        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        sender.close()
        failure = receiver.recv()
        child.join()
        assert failure is None, failure

    return in_a_fork


def modules_named_in(data):
    return {argument.split()[0] for opcode, argument, _ in pickletools.genops(data) if opcode.name == "GLOBAL"}


@pytest.mark.parametrize("dialect", ["2", "1.9"])
@aliased
def test_every_path_in_the_table_is_one_object_under_all_roots_and_pickles(dialect):
    for place, rows in paths.table().items():
        standalone = place.replace("pytorch", "pytorch_lightning", 1) if place[:1] == "p" else f"lightning_{place}"
        modules = [importlib.import_module(name) for name in (f"lightning.{place}".strip("."), standalone.strip("_"))]
        for name, row in rows.items():
            value = row.load()
            assert all(getattr(module, name) is value for module in modules), row
            if inspect.isclass(value) and row.home[:6] != "compat":
                assert pickle.loads(pickle.dumps(value)) is value, row


@pytest.mark.parametrize(("dialect", "version"), [("2", "2.6.6"), ("1.9", "1.9.5")])
@aliased
def test_every_root_tells_lightnings_version(dialect, version):
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        assert importlib.import_module(name).__version__ == version
        assert importlib.metadata.version(name.partition(".")[0]) == version


@aliased
def test_submodules_are_attributes_and_star_imports_work():
    import pytorch_lightning as pl

    assert "pytorch_lightning.utilities.rank_zero" in sys.modules
    assert pl.callbacks.model_checkpoint.ModelCheckpoint is fulmen.callbacks.ModelCheckpoint
    assert pl.core.saving.get_filesystem is pl.utilities.cloud_io.get_filesystem
    assert pl.callbacks.early_stopping.Callback is pl.Callback
    names, already_imported = {}, set(sys.modules)
    for module in ("", ".callbacks", ".loggers", ".strategies", ".plugins", ".utilities", ".utilities.types"):
        exec(f"from pytorch_lightning{module} import *", names)
    assert {"Trainer", "RichProgressBar", "CSVLogger", "DDPStrategy", "SLURMEnvironment", "STEP_OUTPUT"} <= set(names)
    assert not any(name.startswith("fulmen.legacy") for name in set(sys.modules) - already_imported)


@aliased
def test_the_modules_travel_by_cloudpickle_as_ray_needs():
    import cloudpickle
    import lightning.pytorch as pl

    assert pickle.loads(cloudpickle.dumps(lambda: pl.Trainer))() is fulmen.Trainer


@aliased
def test_programs_may_patch_the_modules():
    import pytorch_lightning as pl

    sys.modules["pytorch_lightning.utilities.distributed"] = pl.utilities.rank_zero
    from pytorch_lightning.utilities.distributed import rank_zero_only

    assert rank_zero_only is fulmen.utilities.rank_zero_only


@aliased
def test_what_is_lacking_says_so():
    import lightning.pytorch.callbacks

    with pytest.raises(ImportError, match=r"fulmen.*does not provide `lightning\.app`"):
        import lightning.app
    with pytest.raises(ImportError, match=r"does not provide.*Did you mean 'EarlyStopping'"):
        from lightning.pytorch.callbacks import EarlyStop  # noqa: F401
    assert importlib.util.find_spec("lightning.app") is None
    assert not hasattr(lightning.pytorch, "TrainResult")
    assert getattr(importlib.util.find_spec("lightning_utilities"), "origin", None) != "fulmen"


@pytest.mark.parametrize("root", ["lightning.pytorch", "pytorch_lightning"])
@aliased
def test_classes_pickle_under_the_root_in_use_and_keep_their_source(root):
    pl = importlib.import_module(root)
    callback = pl.callbacks.EarlyStopping("loss")
    assert modules_named_in(pickle.dumps(callback, 2)) >= {f"{root}.callbacks.early_stopping"}
    assert not any(name.startswith("fulmen") for name in modules_named_in(pickle.dumps(callback, 2)))
    assert inspect.getsource(pl.Trainer).startswith("class Trainer")
    assert "scheduler" in typing.get_type_hints(pl.utilities.types.LRSchedulerConfig)


@aliased
def test_a_trained_trainer_pickles_and_its_checkpoint_names_nothing_of_ours():
    import lightning.pytorch as pl

    model = BoringModel()
    model.hparams.nested = pl.utilities.AttributeDict(stage=pl.trainer.states.RunningStage.TRAINING)
    trainer = pl.Trainer(callbacks=[pl.callbacks.EarlyStopping("x", strict=False), pl.callbacks.Timer()], **QUIET)
    trainer.fit(model)
    assert pickle.loads(pickle.dumps(trainer)).global_step == 2
    trainer.save_checkpoint("a.ckpt")
    with zipfile.ZipFile("a.ckpt") as archive:
        assert not any(name.startswith("fulmen") for name in modules_named_in(archive.read("archive/data.pkl")))
    assert torch.load("a.ckpt", weights_only=False)["hyper_parameters"]["nested"].stage == "train"


@pytest.mark.parametrize("name", ["lightning", "lightning.pytorch", "pytorch_lightning"])
@aliased
def test_lightnings_loggers_control_our_output(name):
    import lightning.pytorch as pl

    logging.root.handlers.clear()
    logging.getLogger(name).addHandler(logging.StreamHandler(heard := io.StringIO()))
    pl.seed_everything(7)
    logging.getLogger(name).setLevel(logging.ERROR)
    pl.seed_everything(8)
    assert ("7" in heard.getvalue(), "8" in heard.getvalue()) == (True, False)


def test_lightnings_layout_is_under_our_own_name_too():
    from fulmen.fabric.strategies.ddp import DDPStrategy
    from fulmen.pytorch.callbacks.early_stopping import EarlyStopping

    assert EarlyStopping is fulmen.pytorch.callbacks.EarlyStopping is fulmen.callbacks.EarlyStopping
    assert fulmen.utilities.CombinedLoader is fulmen.data.CombinedLoader
    assert fulmen.utilities.measure_flops is fulmen.fabric.utilities.measure_flops
    assert fulmen.pytorch.Trainer is fulmen.Trainer
    assert DDPStrategy is fulmen.fabric.strategies.DDPStrategy is fulmen.strategies.DDPStrategy
    assert fulmen.fabric.Fabric is fulmen.Fabric
    assert EarlyStopping.__module__.startswith("fulmen")
    assert "FULMEN_DIALECT" not in os.environ


def test_a_bad_dialect_is_refused_before_anything_changes():
    before = list(sys.path)
    with pytest.raises(ValueError, match="'3' is not a dialect"):
        fulmen.alias("3")
    assert sys.path == before
