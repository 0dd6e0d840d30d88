"""Weighted losses, micro-batches and recomputed activations give the update of one plain, big batch."""

import warnings

import pytest
import small
import torch
import torchmetrics
from small import Rows
from tokens import IGNORED, Block, SaveAfter, Words, assert_equal, batches_of, by_hand, train, trained
from torch import nn
from torch.testing import assert_close

from fulmen.plugins import MixedPrecision
from fulmen.strategies import DDPStrategy, FSDPStrategy
from fulmen.utilities.exceptions import MisconfigurationException

BATCHES = batches_of(5, 3, 4, 1, 2, 5, 4, 4, 3, 1)
EVERYTHING = {"weighted_loss": True, "accumulate_grad_batches": 2, "activation_checkpointing": {Block}}


class Cramped(Words):
    """From batch `full_from` on, the backward pass over more than two rows runs out of memory half-way."""

    def __init__(self, *args, full_from=1, on_rank=0, **kwargs):
        super().__init__(*args, **kwargs)
        self.full_from, self.on_rank = full_from, on_rank

    def training_step(self, batch, batch_idx):
        def allocate(gradient):
            if len(batch[0]) > 2 and batch_idx >= self.full_from and self.global_rank == self.on_rank:
                raise torch.OutOfMemoryError("no room")

        def watch(layer, inputs, output):
            output.register_hook(allocate)

        with self.embed.register_forward_hook(watch):
            return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("size", [None, 1, 2, "auto"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_each_update_is_that_of_the_whole_window(accumulate, size):
    model = (Cramped if size == "auto" else Words)(BATCHES)
    flags = {"accumulate_grad_batches": accumulate, "micro_batch_size": size, "gradient_clip_val": 0.3}
    assert_close(trained(model, weighted_loss=True, **flags), by_hand(BATCHES, accumulate, clip=0.3))
    assert model.trainer.micro_batch_size == (2 if size == "auto" else size)


def test_without_weights_the_parts_count_by_their_rows():
    batches = batches_of(5, 4, uneven=False)
    assert_close(trained(Words(batches), micro_batch_size=3), by_hand(batches))


def test_loss_scaling_skips_no_step_for_counts_in_the_millions():
    class Millions(Words):
        def training_step(self, batch, batch_idx):
            outputs = super().training_step(batch, batch_idx)
            return outputs | {"loss_weight": outputs["loss_weight"].item() * 10**6}

    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    weights = trained(Millions(BATCHES), plugins=[plugin], weighted_loss=True, accumulate_grad_batches=2)
    assert plugin.scaler.get_scale() == 256
    assert_close(weights, by_hand(BATCHES, 2), atol=5e-3, rtol=0)


def test_a_batch_with_no_tokens_or_no_loss_counts_for_nothing():
    class Skipping(Words):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 0 else super().training_step(batch, batch_idx)

    empty = (BATCHES[0][0], torch.full_like(BATCHES[0][1], IGNORED))
    model = Skipping([BATCHES[0], empty, *BATCHES[1:3]])
    assert_close(trained(model, weighted_loss=True, accumulate_grad_batches=4), by_hand(BATCHES[1:3], 2))


class Observed(Cramped):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, dropout=0.3, **kwargs)
        self.norm, self.count, self.ends = nn.BatchNorm1d(1), torchmetrics.SumMetric(), []

    def training_step(self, batch, batch_idx):
        self.norm(batch[0].float().reshape(-1, 1))
        self.count(len(batch[0]))
        self.log("word", batch[0].float().mean(), on_epoch=True)
        self.log("rows", float(len(batch[0])), reduce_fx="sum")
        self.log("count", self.count, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx) | {"words": batch[0], "names": ["row"] * len(batch[0])}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.ends.append(torch.equal(outputs["words"], batch[0]) and len(outputs["names"]) == len(batch[0]))


def test_hooks_and_logs_see_whole_batches():
    logs = []
    for size in (None, 2):
        train(model := Observed(BATCHES, full_from=99), micro_batch_size=size, logger=Rows(), log_every_n_steps=1)
        assert model.ends == [True] * len(BATCHES)
        logs.append(model.trainer.logger.rows)
    assert logs[1] == [(step, pytest.approx(row)) for step, row in logs[0]]


def test_a_failed_attempt_leaves_no_trace():
    batches, runs = batches_of(2, 4, 4, 3), []
    for size in ("auto", 2):
        weights = trained(model := Observed(batches), micro_batch_size=size, accumulate_grad_batches=2, logger=Rows())
        runs.append((weights, model.trainer.logger.rows))
    assert_equal(runs[0][0], runs[1][0])
    assert runs[0][1] == runs[1][1]


def test_a_run_resumes_in_the_middle_of_a_window_with_the_size_that_it_found():
    flags = {"micro_batch_size": "auto", **EVERYTHING}
    unbroken = trained(Cramped(BATCHES, dropout=0.3), callbacks=[SaveAfter(2)], **flags)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not bit for bit")
        assert_equal(trained(Words(BATCHES, dropout=0.3), "saved.ckpt", **flags), unbroken)
    with pytest.warns(UserWarning, match="micro_batch_size was 2, and is 3"):
        train(Words(BATCHES), "saved.ckpt", **flags | {"micro_batch_size": 3})


@pytest.mark.parametrize(("strategy", "size"), [("ddp", 2), ("ddp", "auto"), ("fsdp", 2)])
def test_ranks_with_different_numbers_of_parts(on_ranks, strategy, size):
    def run(fabric):
        def fit(ckpt_path=None, **flags):
            chosen = FSDPStrategy(auto_wrap_policy={Block}) if strategy == "fsdp" else strategy
            model = Cramped(BATCHES, on_rank=1) if size == "auto" else Words(BATCHES)
            flags |= {"devices": 2, "strategy": chosen, "micro_batch_size": size, "gradient_clip_val": 0.3}
            return trained(model, ckpt_path, **EVERYTHING, **flags)

        return fit(callbacks=[SaveAfter(2)]), fit("saved.ckpt")

    for unbroken, resumed in on_ranks(run):
        assert_close(unbroken, by_hand(BATCHES, 4, clip=0.3))
        assert_equal(resumed, unbroken)


def test_a_module_splits_an_unusual_batch_itself():
    class WithTable(Words):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [*batch, torch.eye(7)]

    with pytest.raises(MisconfigurationException, match=r"\[5, 7\] rows.*split_batch"):
        train(WithTable(BATCHES), micro_batch_size=2)
    model = WithTable(BATCHES)
    model.split_batch = lambda batch, size: list(zip(batch[0].split(size), batch[1].split(size), strict=True))
    assert_close(trained(model, micro_batch_size=2, weighted_loss=True), by_hand(BATCHES))


def test_recomputing_changes_neither_dropout_nor_batch_norm_and_leaves_the_module_as_it_was():
    def build():
        model = Words(BATCHES, dropout=0.3)
        model.blocks[0].drop = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.3))
        return model

    model, calls = build(), []
    model.blocks[0].linear.register_forward_hook(lambda *_: calls.append(None))
    assert_equal(trained(model, activation_checkpointing=Block), trained(build()))
    assert len(calls) == 2 * len(BATCHES) and "forward" not in vars(model.blocks[0])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"micro_batch_size": 0}, "micro_batch_size=0 must be"),
        ({"micro_batch_size": "auto", "strategy": "fsdp"}, "'auto' does not work with FSDPStrategy"),
        ({"micro_batch_size": "auto", "strategy": DDPStrategy(ddp_comm_hook=print)}, "ddp_comm_hook"),
        ({"activation_checkpointing": {"Block"}}, "set of module classes"),
        ({"activation_checkpointing": {nn.Conv2d}}, "picks no part of Words.*Block"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(flags, words):
    model = Words(BATCHES)
    model.training_step = lambda *_: pytest.fail("a step ran")
    with pytest.raises(MisconfigurationException, match=words):
        train(model, **flags)


def test_manual_optimization_and_a_missing_weight_are_named():
    model = Words(BATCHES)
    model.training_step = lambda batch, batch_idx: model(batch[0]).sum()
    with pytest.raises(MisconfigurationException, match="'loss_weight' was None"):
        train(model, weighted_loss=True)
    model.automatic_optimization = False
    with pytest.raises(MisconfigurationException, match="weighted_loss=True does not work with manual optimization"):
        train(model, weighted_loss=True)


@pytest.mark.parametrize("message", ["CUBLAS_STATUS_ALLOC_FAILED", "Unable to find a valid cuDNN algorithm to run"])
def test_running_out_of_memory_inside_a_gpu_library_splits_the_batch(message):
    def training_step(self, batch, batch_idx):
        if len(batch[0]) > 2:
            raise RuntimeError(message)
        return self.loss(batch)

    trainer = small.fitted(small.module(training_step=training_step), small.loader(8, 8), micro_batch_size="auto")
    assert trainer.micro_batch_size == 2
