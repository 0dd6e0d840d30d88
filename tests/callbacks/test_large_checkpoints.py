"""Checkpoints without the frozen base, the end of a fit, and averaging and saving in the background under FSDP."""

import os
import warnings

import pytest
import torch
from tokens import Block, Words, assert_equal, batches_of, by_hand, train, trained, whole
from torch.testing import assert_close

import fulmen as L
from fulmen.callbacks import EMAWeightAveraging, ModelCheckpoint
from fulmen.plugins import AsyncCheckpointIO
from fulmen.storage import shards
from fulmen.strategies import FSDPStrategy

BATCHES = batches_of(*[2] * 8, uneven=False)


class Validated(Words):
    def __init__(self, batches=BATCHES, scores=None, **kwargs):
        super().__init__(batches, **kwargs)
        self.embed.requires_grad_(False)
        self.scores, self.validated = scores, []

    def val_dataloader(self):
        return torch.utils.data.DataLoader(BATCHES[:1], batch_size=None)

    def validation_step(self, batch, batch_idx):
        self.validated.append(self.global_step)
        self.log("score", self.scores[self.global_step] if self.scores else self.training_step(batch, 0)["loss"])


def every_step(**options):
    return ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1, **options)


def test_only_weights_that_are_still_the_bases_are_left_out():
    class Changes(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            module.head.requires_grad_(batch_idx < 1)
            module.blocks[0].linear.weight.data *= 0.9  # as the teacher of a self-distillation is updated

    def build():
        model = Validated()
        model.blocks[0].requires_grad_(False)
        return model

    unbroken = trained(build(), callbacks=[Changes(), every_step(save_trainable_only=True)])
    kept = set(torch.load("saved/step=3.ckpt")["state_dict"])
    assert set(unbroken) - kept == {"embed.weight", "blocks.0.linear.bias"}
    saver = ModelCheckpoint("saved", "again", every_n_train_steps=1, save_trainable_only=True)
    assert_equal(trained(build(), "saved/step=3.ckpt", callbacks=[Changes(), saver]), unbroken)
    assert set(torch.load("saved/again.ckpt")["state_dict"]) == kept


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_another_base_is_named_and_the_same_one_in_another_precision_is_not(precision):
    train(Validated(), callbacks=[every_step(save_trainable_only=True, save_weights_only=True)], precision=precision)
    Validated.load_from_checkpoint("saved/step=1.ckpt")
    with pytest.raises(RuntimeError, match=r"another base.*embed\.weight"):
        Validated.load_from_checkpoint("saved/step=1.ckpt", width=4)


def test_the_fit_ends_on_its_best_weights_also_when_it_is_started_again():
    def fit():
        best = ModelCheckpoint("best", monitor="score", restore_best=True, save_last=True)
        model = Validated(scores={3: 5.0, 6: 1.0, 8: 2.0})
        return trained(model, "last", callbacks=[best], val_check_interval=3, validate_at_end=True)

    assert_equal(fit(), by_hand(BATCHES[:6], model=Validated()))
    assert_equal(fit(), by_hand(BATCHES[:6], model=Validated()))


class StopsAtEpochEnd(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = True


@pytest.mark.parametrize(
    ("flags", "validated"),
    [
        ({"val_check_interval": 3}, [3, 6, 8]),
        ({"max_steps": 5}, [5]),
        ({"max_epochs": 3, "check_val_every_n_epoch": 2}, [16, 24]),
        ({"max_epochs": 9, "check_val_every_n_epoch": 2, "callbacks": [StopsAtEpochEnd()]}, [8]),
        ({"max_epochs": 2}, [8, 16]),
    ],
)
def test_the_last_step_is_validated_once_and_saved(flags, validated):
    best = ModelCheckpoint("best", "{epoch}-{step}", monitor="score", mode="max", every_n_epochs=2)
    model, last = Validated(scores={step: float(step) for step in range(99)}), validated[-1]
    train(model, **flags | {"callbacks": [*flags.get("callbacks", ()), best]}, validate_at_end=True)
    assert (model.validated, best.best_model_score) == (validated, last)
    assert os.listdir("best") == [f"epoch={(last - 1) // 8}-step={last}.ckpt"]


def test_a_longer_run_goes_on_as_if_the_last_validation_had_not_been():
    flags = {"val_check_interval": 3, "validate_at_end": True, "max_epochs": 2}
    train(Validated(dropout=0.3), callbacks=[ModelCheckpoint("saved", "end")], max_steps=5, **flags)
    assert_equal(trained(Validated(dropout=0.3), "saved/end.ckpt", **flags), trained(Validated(dropout=0.3), **flags))


@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_averaging_background_saves_and_a_frozen_base_together_under_fsdp(on_ranks, kind):
    def fit(strategy, ckpt_path=None, folder="saved"):
        saver = ModelCheckpoint(folder, "{step}", "score", save_top_k=-1, save_trainable_only=True, restore_best=True)
        flags = {"callbacks": [EMAWeightAveraging(decay=0.5), saver], "plugins": [AsyncCheckpointIO()]}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*not bit for bit")
            train(model := Validated(), ckpt_path, devices=2, strategy=strategy, val_check_interval=2, **flags)
        return whole(model)

    def run(fabric):
        sharded = [FSDPStrategy(auto_wrap_policy={Block}, state_dict_type=kind) for _ in range(2)]
        return fit("ddp", folder="plain"), fit(sharded[0]), fit(sharded[1], "saved/step=2.ckpt")

    for plain, unbroken, resumed in on_ranks(run):
        assert_close(unbroken, plain)
        assert_equal(resumed, unbroken)


def test_a_background_save_that_fails_on_one_rank_fails_on_all_and_leaves_no_folder(on_ranks):
    def run(fabric):
        if fabric.global_rank == 1:
            shards._checksum = lambda path: open("/dev/full", "wb", buffering=0).write(b"x")  # noqa: SIM115
        saving = L.Fabric("cpu", "fsdp", 2, plugins=AsyncCheckpointIO())
        saving.launch()
        saving.save("saved/folder", {"model": saving.setup(Words())})
        with pytest.raises((OSError, RuntimeError), match="No space left"):
            saving.strategy.checkpoint_io.wait()

    on_ranks(run)
    assert os.listdir("saved") == []
