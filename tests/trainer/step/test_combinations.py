"""The features for large models, combined at random: the update is right, and a resume and an export are exact."""

import os
import random
import warnings

import pytest
import torch
from safetensors.torch import load_file
from tokens import Block, Words, assert_equal, batches_of, by_hand, train, whole
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

from fulmen.callbacks import EMAWeightAveraging, ModelCheckpoint
from fulmen.command import export
from fulmen.plugins import AsyncCheckpointIO
from fulmen.strategies import FSDPStrategy

SEEDS = int(os.environ.get("COMBINATION_SEEDS", 4))
BATCHES = batches_of(5, 3, 4, 1, 2, 5, 4, 4, 3, 1, 2, 3)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(BATCHES)


class Tuned(Words):
    def __init__(self, plan):
        super().__init__(BATCHES, dropout=plan["dropout"])
        self.plan = plan
        self.embed.requires_grad_(not plan["frozen"])

    def training_step(self, batch, batch_idx):
        if self.plan["micro"] == "auto" and len(batch[0]) > 3 and self._trainer and self.global_rank == 0:
            raise torch.OutOfMemoryError("out of memory")
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("score", -float(self.global_step))

    def train_dataloader(self):
        return DataLoader(Stream(), batch_size=None) if self.plan["stream"] else super().train_dataloader()

    def val_dataloader(self):
        return DataLoader(BATCHES[:2], batch_size=None)


def draw(seed, strategy):
    pick = random.Random(f"{seed} {strategy}").choice
    switches = ("recompute", "frozen", "stream", "average", "background", "restore_best", "validate_at_end")
    return {name: pick([False, True]) for name in switches} | {
        "micro": pick([None, 2] + ["auto"] * ("fsdp" not in strategy)),
        "accumulate": pick([1, 2, 4]),
        "clip": pick([None, 0.3]),
        "dropout": pick([0.0, 0.0, 0.2]),
        "precision": pick(["32-true", "32-true", "bf16-mixed"]),
        "on_nonfinite": pick(["warn", "skip", "stop"]),
    }


def fit(plan, strategy, devices, folder, ckpt_path=None):
    saving = {"save_trainable_only": plan["frozen"], "save_top_k": -1}
    callbacks = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, **saving),
        ModelCheckpoint(f"{folder}/best", monitor="score", restore_best=plan["restore_best"]),
    ]
    if "fsdp" in strategy:
        strategy = FSDPStrategy(auto_wrap_policy={Block}, state_dict_type=strategy.removeprefix("fsdp "))
    trainer = train(
        model := Tuned(plan),
        ckpt_path,
        strategy=strategy,
        devices=devices,
        callbacks=callbacks + [EMAWeightAveraging(decay=0.5)] * plan["average"],
        plugins=[AsyncCheckpointIO()] * plan["background"],
        weighted_loss=True,
        micro_batch_size=plan["micro"],
        activation_checkpointing={Block} if plan["recompute"] else None,
        shard_iterables=plan["stream"],
        accumulate_grad_batches=plan["accumulate"],
        gradient_clip_val=plan["clip"],
        **{name: plan[name] for name in ("precision", "on_nonfinite", "validate_at_end")},
    )
    return whole(model), trainer


def check(seed, strategy, devices):
    warnings.simplefilter("ignore")
    print(plan := draw(seed, strategy))
    weights, trainer = fit(plan, strategy, devices, f"unbroken{seed}")
    if not plan["dropout"] and not plan["average"] and plan["precision"] == "32-true":
        assert_close(weights, by_hand(BATCHES, devices * plan["accumulate"], plan["clip"], Tuned(plan)))
    assert_equal(fit(plan, strategy, devices, f"resumed{seed}", f"unbroken{seed}/step=1.ckpt")[0], weights)
    if trainer.is_global_zero:
        assert export.main([trainer.checkpoint_callbacks[1].best_model_path, f"{seed}.safetensors"]) == 0
        assert_equal(load_file(f"{seed}.safetensors"), weights)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_on_one_device(seed):
    check(seed, "auto", 1)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp full", "fsdp sharded"])
def test_on_two_ranks(on_ranks, strategy):
    on_ranks(lambda _: [check(seed, strategy, 2) for seed in range(SEEDS)])
