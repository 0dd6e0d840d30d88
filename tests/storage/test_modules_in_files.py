"""Hyperparameters, building a module from a checkpoint, and TorchScript."""

import argparse
import dataclasses
import pathlib

import pytest
import torch

import fulmen as L
from fulmen.demos import BoringDataModule, BoringModel


class Model(BoringModel):
    def __init__(self, width=1, folder=None, **extra):
        super().__init__()
        self.save_hyperparameters()
        self.head = torch.nn.Linear(2, width)


class Data(BoringDataModule):
    def __init__(self, batch_size=1):
        super().__init__()
        self.save_hyperparameters()

    def state_dict(self):
        return {"passes": 7}

    def load_state_dict(self, state_dict):
        self.passes = state_dict["passes"]


def saved(model, datamodule=None):
    trainer = L.Trainer(max_steps=1, barebones=True, limit_val_batches=0)
    trainer.fit(model, datamodule=datamodule)
    trainer.save_checkpoint("a.ckpt")
    return "a.ckpt"


def test_a_module_and_its_data_come_back_with_their_arguments():
    model = Model(3, pathlib.Path("data/train"), note="x")
    path = saved(model, Data(4))
    loaded, data = Model.load_from_checkpoint(path), Data.load_from_checkpoint(path)
    assert loaded.hparams == {"width": 3, "folder": pathlib.Path("data/train"), "note": "x"}
    assert torch.equal(loaded.head.weight, model.head.weight)
    assert (data.hparams.batch_size, data.passes) == (4, 7)
    assert Model.load_from_checkpoint(path, note="y").hparams.note == "y"
    with pytest.raises(TypeError, match="Call it on the class"):
        model.load_from_checkpoint(path)


@pytest.mark.parametrize(("name", "text"), [("h.yaml", "width: 3\nrate: 1e-3\n"), ("h.csv", "k,v\nwidth,3\nrate,1e-3")])
def test_a_file_of_hyperparameters_replaces_the_saved_ones(name, text):
    pathlib.Path(name).write_text(text)
    loaded = Model.load_from_checkpoint(saved(Model(3, note="x")), hparams_file=name)
    assert loaded.hparams == {"width": 3, "folder": None, "rate": 0.001}


def test_a_missing_file_of_hyperparameters_is_an_error():
    with pytest.raises(FileNotFoundError, match=r"typo\.yaml"):
        Model.load_from_checkpoint(saved(Model()), hparams_file="typo.yaml")


def test_other_keys_are_an_error_unless_not_strict():
    path = saved(BoringModel())
    with pytest.raises(RuntimeError, match=r"head\.weight"):
        Model.load_from_checkpoint(path)
    with pytest.warns(UserWarning, match=r"no weights for.*head\.weight"):
        Model.load_from_checkpoint(path, strict=False)


def test_a_module_built_inside_another_records_only_its_own_arguments():
    class Outer(L.LightningModule):
        def __init__(self, width=64, depth=2):
            super().__init__()
            self.inner = Model(width=16)
            self.save_hyperparameters(ignore="depth")

    outer = Outer()
    assert (outer.hparams, outer.inner.hparams) == ({"width": 64}, {"width": 16, "folder": None})


class FromNamespace(BoringModel):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters(settings)


@dataclasses.dataclass(eq=False)
class FromFields(BoringModel):
    width: int = 1

    def __post_init__(self):
        super().__init__()
        self.save_hyperparameters()


@pytest.mark.parametrize("make", [lambda: FromNamespace(argparse.Namespace(width=5)), lambda: FromFields(5)])
def test_namespaces_and_dataclasses(make):
    model = make()
    assert type(model).load_from_checkpoint(saved(model)).hparams == {"width": 5}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("method", ["script", "trace"])
def test_torchscript(method):
    model, inputs = Model(), torch.randn(3, 32)
    model.example_input_array = inputs
    saved(model)
    model.to_torchscript("model.pt", method)
    assert torch.equal(torch.jit.load("model.pt")(inputs), model(inputs))
    assert model.training
