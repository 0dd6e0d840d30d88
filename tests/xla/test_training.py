"""Training on XLA devices gives plain PyTorch's numbers, and hands everything back."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader
from torch_xla.core.xla_model import wait_device_ops
from torch_xla.distributed.spmd import XLAShardedTensor
from xla_programs import (
    CLIP,
    Tied,
    TiedWithAdam,
    assert_same_weights,
    dataset,
    hardware,
    loader,
    plain_pytorch,
    quiet_trainer,
    shared_out,
)

import fulmen
from fulmen.callbacks import ModelCheckpoint
from fulmen.plugins import AsyncCheckpointIO, XLACheckpointIO

SET_UPS = [(name, "2") for name in ("single", "2 threads", "2 processes", "spmd", "sharded")] + [
    (name, "1.9") for name in ("single", "4 threads")
]


class InOrder(Tied):
    workers = 0

    def train_dataloader(self):
        return shared_out(self.trainer.world_size, self.global_rank, num_workers=self.workers)

    def val_dataloader(self):
        return loader(self.trainer.world_size)


@pytest.mark.parametrize(("set_up", "dialect"), SET_UPS)
def test_the_trainer_matches_plain_pytorch(set_up, dialect):
    expected, model = plain_pytorch(), InOrder()
    trainer = fulmen.Trainer(**hardware(set_up)[0], max_epochs=2, gradient_clip_val=CLIP, log_every_n_steps=2)
    trainer.fit(model)

    assert_same_weights(model, expected)
    assert model.head.weight is model.embed.weight and model.device.type == "cpu"
    assert trainer.global_step == 8
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(expected.loss(dataset()[:]).item(), abs=1e-5)
    assert_same_weights(Tied.load_from_checkpoint(trainer.checkpoint_callback.best_model_path), expected)


@pytest.mark.parametrize(("set_up", "dialect"), SET_UPS)
def test_fabric_matches_plain_pytorch(set_up, dialect):
    def train(fabric):
        model = Tied()
        (optimizer,), (config,) = model.configure_optimizers()
        model, optimizer = fabric.setup(model, optimizer)
        assert model.head.weight is model.embed.weight and model.head.weight.is_xla
        batches = fabric.setup_dataloaders(loader(fabric.world_size))
        for _ in range(2):
            for index, (tokens, targets) in enumerate(batches):
                with fabric.no_backward_sync(model, enabled=index % 2 == 0):
                    fabric.backward(torch.nn.functional.cross_entropy(model(tokens), targets) / 2)
                if index % 2:
                    fabric.clip_gradients(model, optimizer, max_norm=CLIP, error_if_nonfinite=False)
                    optimizer.step()
                    optimizer.zero_grad()
                    config["scheduler"].step()
        fabric.save("fabric.ckpt", {"model": model, "optimizer": optimizer})
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    weights, expected = fulmen.Fabric(**hardware(set_up)[0]).launch(train), plain_pytorch(accumulate=2)
    assert_same_weights(weights, expected)
    assert_same_weights(torch.load("fabric.ckpt")["model"], expected)


@pytest.mark.parametrize("set_up", ["single", "2 threads"])
def test_accumulation_and_loader_workers(set_up):
    model = InOrder()
    model.workers = 1
    quiet_trainer(**hardware(set_up)[0], gradient_clip_val=CLIP, accumulate_grad_batches=2).fit(model)
    assert_same_weights(model, plain_pytorch(accumulate=2))


@pytest.mark.parametrize("set_up", ["single", "2 threads"])
def test_manual_optimization(set_up):
    class Manual(InOrder):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            self.clip_gradients(optimizer, CLIP, "norm")
            optimizer.step()
            self.lr_schedulers().step()

    model = Manual()
    quiet_trainer(**hardware(set_up)[0]).fit(model)
    assert_same_weights(model, plain_pytorch())


@pytest.mark.parametrize("set_up", ["single", "2 threads", "sharded"])
def test_testing_and_predicting(set_up):
    flags, replicas = hardware(set_up)
    model, trainer = Tied(), quiet_trainer(**flags)
    (results,) = trainer.test(model, loader(replicas), verbose=False)
    predictions = trainer.predict(model, loader(replicas, samples=29), return_predictions=True)
    assert results["test_loss"] == pytest.approx(model.loss(dataset()[:]).item(), abs=1e-5)
    torch.testing.assert_close(torch.cat(predictions), model(dataset(29)[:][0]), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("set_up", "dialect"),
    [("single", "2"), ("single", "1.9"), ("2 threads", "1.9"), ("2 processes", "2"), ("sharded", "2")],
)
def test_resuming_with_dropout_is_bit_exact(set_up, dialect):
    flags, replicas = hardware(set_up)

    def fit(seed, **options):
        fulmen.seed_everything(seed, verbose=False)
        model, saver = TiedWithAdam(dropout=0.3), ModelCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=-1)
        trainer = quiet_trainer(**flags, enable_checkpointing=True, callbacks=[] if options else [saver])
        trainer.fit(model, loader(replicas, shuffle=True), loader(replicas), **options)
        return model

    unbroken = fit(1)
    for step in (3, 6) if replicas == 1 else (6,):  # each launch compiles anew
        assert_same_weights(fit(1, ckpt_path=f"step={step}.ckpt"), unbroken, tolerance=0)


def test_the_seed_decides_the_dropout():
    def fit(seed):
        fulmen.seed_everything(seed, verbose=False)
        model = Tied(dropout=0.3)
        quiet_trainer(**hardware("single")[0]).fit(model, loader())
        return model.mix.weight

    first = fit(1)
    assert torch.equal(fit(1), first) and not torch.equal(fit(2), first)


@pytest.mark.parametrize("set_up", ["single", "sharded"])
def test_fabric_resumes_with_dropout_bit_exactly(set_up):
    fabric = fulmen.Fabric(**hardware(set_up)[0])

    def train(resumes):
        fulmen.seed_everything(int(resumes), verbose=False)
        model = TiedWithAdam(dropout=0.3)
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), 0.03))
        state = {"model": model, "optimizer": optimizer, "data": fabric.setup_dataloaders(loader(shuffle=True))}
        if resumes:
            fabric.load("middle.ckpt", state)
        for index, batch in enumerate(state["data"]):
            optimizer.zero_grad()
            fabric.backward(model.loss(batch))
            optimizer.step()
            if index == 1 and not resumes:
                fabric.save("middle.ckpt", state)
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    unbroken = train(resumes=False)
    assert_same_weights(train(resumes=True), unbroken, tolerance=0)


def test_checkpoints_load_without_torch_xla():
    class WithExtras(TiedWithAdam):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["extras"] = [self.mix.bias, (self.mix.weight * 2,)]

    io = AsyncCheckpointIO()
    trainer = quiet_trainer(**hardware("single")[0], enable_checkpointing=True, plugins=io)
    trainer.fit(WithExtras(), loader(), loader())
    assert type(io.checkpoint_io) is XLACheckpointIO
    code = """
import sys
sys.modules["torch_xla"] = None
import torch
saved = torch.load(sys.argv[1])
assert saved["state_dict"]._metadata and type(saved["extras"][0]) is torch.nn.Parameter
print(saved["extras"][1][0].device, saved["optimizer_states"][0]["state"][0]["exp_avg"].device)
"""
    command = [sys.executable, "-c", code, trainer.checkpoint_callback.best_model_path]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "cpu cpu\n"


@pytest.mark.parametrize(
    ("set_up", "precision", "weights"),
    [
        ("single", "bf16", torch.float32),
        ("spmd", "bf16-mixed", torch.float32),
        ("2 threads", "bf16-true", torch.bfloat16),
    ],
)
def test_every_step_runs_in_bfloat16(set_up, precision, weights):
    class Checked(InOrder):
        def forward(self, tokens):
            logits = super().forward(tokens)
            assert logits.dtype == torch.bfloat16 and self.mix.weight.dtype == weights
            return logits

    model = Checked()
    trainer = quiet_trainer(**hardware(set_up)[0], precision=precision, gradient_clip_val=CLIP)
    trainer.fit(model)
    assert_same_weights(model.float(), plain_pytorch(), tolerance=0.05)
    trainer.test(model, loader(), verbose=False)
    assert trainer.predict(model, loader(), return_predictions=True)[0].dtype == torch.bfloat16


@pytest.mark.parametrize("set_up", ["spmd", "sharded"])
def test_spmd_really_splits(set_up):
    def rows_per_device(tensor):
        wait_device_ops()
        return [len(shard.data) for shard in XLAShardedTensor(tensor.detach()).local_shards]

    class Watched(TiedWithAdam):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            moment = self.optimizers().state[self.embed.weight]["exp_avg"]
            seen.append([rows_per_device(it) for it in (batch[0], self.embed.weight, moment)])

    seen, rows = [], [3 if set_up == "sharded" else 12] * 4
    flags = hardware(set_up)[0]
    quiet_trainer(**flags, max_epochs=1, enable_checkpointing=True).fit(Watched(), loader())
    quiet_trainer(**flags).fit(Watched(), loader(), ckpt_path="checkpoints/epoch=0-step=4.ckpt")
    assert seen == [[[2] * 4, rows, rows]] * 8


def test_spmd_takes_batches_that_do_not_divide():
    def fit(**flags):
        model = Tied()
        quiet_trainer(**flags).fit(model, DataLoader(dataset(23), 7))
        return model

    assert_same_weights(fit(**hardware("sharded")[0]), fit(accelerator="cpu"))


def test_debug_is_set_until_teardown():
    class Watched(Tied):
        def on_train_start(self):
            seen.append(os.environ.get("PT_XLA_DEBUG"))

    seen = []
    strategy = fulmen.strategies.SingleTPUStrategy(0, debug=True)
    quiet_trainer(strategy=strategy, max_steps=1).fit(Watched(), loader())
    assert seen == ["1"] and "PT_XLA_DEBUG" not in os.environ
