"""Nothing private is written unasked, and the hyperparameters that we write build the module again."""

import dataclasses
import enum
import os
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from small import Small, fitted, loader, module

from fulmen.callbacks import ModelCheckpoint
from fulmen.loggers import CSVLogger
from fulmen.storage.hparams_files import load_hparams_from_yaml

TOKEN = "hf_" + "madeup" * 6


class Configured(Small):
    def __init__(self, settings=None, threshold=0.5):
        super().__init__()
        self.save_hyperparameters()


class WithConfig(Small):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)


def train(model):
    trainer = fitted(model, logger=CSVLogger("logs"), callbacks=[ModelCheckpoint("saved")])
    return trainer.checkpoint_callback.best_model_path, os.path.join(trainer.log_dir, "hparams.yaml")


def holders(text):
    return [it.name for it in Path().rglob("*") if it.is_file() and text.encode() in it.read_bytes()]


def test_a_token_is_in_no_file_and_a_named_secret_is_in_no_log():
    path, _ = train(Configured({"login": TOKEN, "api_key": "made-up-key", "pad_token": "<pad>"}))
    assert (holders(TOKEN), holders("made-up-key")) == ([], [os.path.basename(path)])
    with pytest.warns(UserWarning, match="'login'"):
        loaded = Configured.load_from_checkpoint(path)
    assert loaded.hparams.settings == {"login": None, "api_key": "made-up-key", "pad_token": "<pad>"}


@pytest.mark.parametrize("kind", [Configured, WithConfig])
def test_no_resolver_is_called_for_a_log_or_a_checkpoint(kind):
    os.environ["PRIVATE"] = "made-up-value"
    whole = {"hub": TOKEN, "width": 3, "model": {"a": "${oc.env:PRIVATE}", "b": "${.a}/x", "c": "${width}"}}
    path, written = train(kind(OmegaConf.create(whole).model))
    logged = load_hparams_from_yaml(written, use_omegaconf=False)
    assert logged.get("settings", logged) == {"a": "${oc.env:PRIVATE}", "b": "${.a}/x", "c": 3}
    with pytest.warns(UserWarning):
        loaded = kind.load_from_checkpoint(path, weights_only=False)
    assert loaded.hparams.get("settings", loaded.hparams).b == "made-up-value/x"
    train(loaded)
    assert holders("made-up-value") == holders(TOKEN) == []


def test_a_file_that_is_not_trusted_cannot_read_the_environment():
    os.environ["PRIVATE"] = "made-up-value"
    path, _ = train(WithConfig(OmegaConf.create({"note": "${oc.env:PRIVATE}"})))
    with pytest.warns(UserWarning, match="weights_only=False"):
        assert WithConfig.load_from_checkpoint(path).hparams.note == "${oc.env:PRIVATE}"


def test_a_scheduled_checkpoint_holds_none_of_the_steps_outputs():
    model = module(
        training_step=lambda self, batch, _: {"loss": self.loss(batch), "rows": torch.tensor(list(b"private")).byte()},
        on_train_batch_end=lambda self, outputs, *_: outputs["rows"],
    )
    fitted(model, loader(), callbacks=[ModelCheckpoint("saved", every_n_train_steps=2, save_top_k=-1)])
    assert len(os.listdir("saved")) == 5 and holders("private") == []


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Size:
    width: int


def test_our_own_hparams_file_builds_the_same_module_and_can_be_edited():
    settings = {
        "colours": [Colour.RED],
        "size": Size(3),
        "dtype": torch.half,
        "api_key": "abc",
        "shape": torch.Size([2]),
    }
    path, written = train(Configured(settings, torch.tensor([0.25, 0.75])))
    assert load_hparams_from_yaml(written)["settings"]["size"] == {"width": 3}
    Path(written).write_text(Path(written).read_text().replace("0.75", "0.5"))
    loaded = Configured.load_from_checkpoint(path, hparams_file=written, weights_only=False)
    assert (loaded.hparams.settings, loaded.hparams.threshold.tolist()) == (settings, [0.25, 0.5])


def test_what_a_constructor_does_to_its_arguments_is_not_done_twice():
    class Changing(Small):
        def __init__(self, options, sizes, seen):
            super().__init__()
            self.save_hyperparameters()
            sizes.insert(0, 3)
            self.built = options.pop("temperature", 1.0), list(sizes)

        def on_train_start(self):
            self.hparams.seen.append("cat")

    loaded = Changing.load_from_checkpoint(train(Changing({"temperature": 0.1}, [8], []))[0])
    assert (loaded.built, loaded.hparams.seen) == ((0.1, [3, 8]), ["cat"])


def test_a_misspelt_override_is_refused_but_a_scripts_other_options_are_not():
    path, _ = train(Configured())
    with pytest.raises(TypeError, match="Did you mean 'threshold'"):
        Configured.load_from_checkpoint(path, treshold=0.9)
    with pytest.warns(UserWarning, match="num_workers"):
        assert Configured.load_from_checkpoint(path, threshold=0.9, num_workers=4).hparams.threshold == 0.9
