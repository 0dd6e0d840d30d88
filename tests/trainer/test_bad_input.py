"""Errors come early, with Lightning's type, and name the argument, the value and the fix."""

import pytest
import torch
from small import Small, fitted, loader, module, quiet

import fulmen as L
from fulmen.callbacks import EarlyStopping, ModelCheckpoint
from fulmen.utilities.exceptions import MisconfigurationException as Misconfigured


@pytest.mark.parametrize(
    ("flags", "error", "message"),
    [
        ({"max_epoch": 3}, TypeError, "'max_epoch'.*'max_epochs'"),
        ({"max_epochs": -2}, Misconfigured, "max_epochs=-2.*-1 for no limit"),
        ({"limit_val_batches": 1.5}, Misconfigured, "limit_val_batches=1.5"),
        ({"val_check_interval": "5m"}, Misconfigured, "DD:HH:MM:SS"),
        ({"gradient_clip_val": "1"}, TypeError, "gradient_clip_val='1'"),
        ({"gradient_clip_algorithm": "nrom"}, Misconfigured, "'nrom'.*'norm'"),
        ({"precision": "16-mixd"}, ValueError, "'16-mixd'.*'16-mixed'"),
        ({"barebones": True, "logger": True}, ValueError, "barebones.*logger=True"),
        ({"callbacks": [EarlyStopping]}, TypeError, r"EarlyStopping\(\)"),
        ({"callbacks": [ModelCheckpoint()], "enable_checkpointing": False}, Misconfigured, "contradicts"),
    ],
)
def test_flags(flags, error, message):
    with pytest.raises(error, match=message):
        L.Trainer(**flags)


def logs(*args, **kwargs):
    return {"training_step": lambda self, *_: self.log(*args, **kwargs)}


@pytest.mark.parametrize(
    ("methods", "error", "message"),
    [
        ({"training_step": None, "training_stepp": Small.training_step}, Misconfigured, "'training_stepp'"),
        ({"training_step": lambda *_: {"los": 1}}, Misconfigured, r"\['los'\].*'loss'"),
        ({"configure_optimizers": lambda self: "adam"}, Misconfigured, "returned 'adam'"),
        ({"optimizer_step": lambda *_: None}, Misconfigured, "closure was never called"),
        (logs("vector", torch.ones(2)), ValueError, r"'vector'.*\(2,\).*mean"),
        (logs("x", 1.0, reduce_fx="maen"), Misconfigured, "'maen'.*'mean'"),
        ({"on_train_end": lambda self: self.log("x", 1.0)}, Misconfigured, "on_train_end"),
    ],
)
def test_modules(methods, error, message):
    with pytest.raises(error, match=message):
        fitted(module(**methods))


@pytest.mark.parametrize(("kind", "error"), [(EarlyStopping, RuntimeError), (ModelCheckpoint, Misconfigured)])
def test_a_monitor_that_is_never_logged(kind, error):
    model = module(validation_step=lambda self, *_: self.log("val_loss", 1.0))
    with pytest.raises(error, match=r"val_los'.*'val_loss'"):
        fitted(model, loader(), loader(), callbacks=[kind(monitor="val_los")])


def test_a_missing_checkpoint():
    fitted(Small()).save_checkpoint("model.ckpt")
    with pytest.raises(FileNotFoundError, match=r"modle\.ckpt.*'model\.ckpt'"):
        quiet().fit(Small(), loader(), ckpt_path="modle.ckpt")


def test_a_class_or_a_number_where_an_instance_or_data_belongs():
    with pytest.raises(TypeError, match="the class Small"):
        quiet().fit(Small, loader())
    with pytest.raises(TypeError, match="train data is 5"):
        quiet().fit(Small(), 5)
