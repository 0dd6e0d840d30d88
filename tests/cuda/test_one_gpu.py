import io
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from cuda_programs import BATCH, ROWS, Regressor, assert_same, by_hand, fitted, quiet, stacked
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.plugins import AsyncCheckpointIO

PRECISIONS = {"32-true": None, "16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_trainer_gives_plain_pytorchs_weights(precision):
    weights = fitted(Regressor(), precision=precision, gradient_clip_val=0.1)
    assert_same(weights, by_hand(Regressor(), 0.1, PRECISIONS[precision]), tolerance=0)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_fabric_gives_plain_pytorchs_weights(precision):
    fabric, module = L.Fabric(accelerator="cuda", devices=1, precision=precision), Regressor()
    net, optimizer = fabric.setup(module.net, module.configure_optimizers())
    for rows in fabric.setup_dataloaders(DataLoader(ROWS, BATCH)):
        optimizer.zero_grad()
        fabric.backward(nn.functional.mse_loss(net(rows), rows.flip(1)))
        fabric.clip_gradients(net, optimizer, max_norm=0.1, error_if_nonfinite=False)
        optimizer.step()
    assert_same(module.state_dict(), by_hand(Regressor(), 0.1, PRECISIONS[precision]))


@pytest.mark.parametrize("plugins", [None, AsyncCheckpointIO], ids=["blocking", "in the background"])
def test_resuming_restores_the_scaler_and_the_devices_generator(plugins):
    def train(ckpt_path=None):
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
        flags = {"precision": "16-mixed", "accumulate_grad_batches": 2, "plugins": plugins and plugins()}
        return fitted(Regressor(nn.Dropout()), ckpt_path=ckpt_path, callbacks=[saver], max_epochs=2, **flags)

    whole = train()
    assert_same(train("saved/step=1.ckpt"), whole, tolerance=0)


class Graph:
    """A batch that moves itself."""

    def __init__(self, rows):
        self.data = stacked(rows)

    def pin_memory(self):
        self.data = self.data.pin_memory()
        return self

    def to(self, device):
        self.data = self.data.to(device, non_blocking=True)
        return self


def packed(rows):
    """A batch with a tensor that stays on the host."""
    return pack_sequence([row[None] for row in rows])


@pytest.mark.parametrize("side_stream", ["0", "1"])
@pytest.mark.parametrize("collate", [stacked, Graph, packed])
def test_any_batch_from_pinned_memory_arrives_whole(collate, side_stream):
    class OnData(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch.data)

    os.environ["PL_INTER_BATCH_PARALLELISM"] = side_stream
    weights = fitted(OnData(), DataLoader(ROWS, BATCH, collate_fn=collate, num_workers=1, pin_memory=True))
    assert_same(weights, by_hand(Regressor()), tolerance=0)


def test_a_module_that_was_pickled_on_a_gpu_knows_where_it_was_loaded():
    torch.save(Regressor().cuda(), file := io.BytesIO())
    for location, expected in (("cpu", "cpu"), (None, "cuda")):
        module = torch.load(io.BytesIO(file.getvalue()), location, weights_only=False)
        assert module.device.type == module.double().device.type == expected


def test_what_was_saved_on_a_gpu_opens_on_a_machine_without_one():
    trainer = quiet(precision="16-mixed")
    trainer.fit(module := Regressor())
    torch.save([module.cuda(), L.LightningModule().cuda()], "whole.pt")
    trainer.save_checkpoint("run.ckpt")
    program = """
        import torch
        from cuda_programs import Regressor, assert_same, quiet

        module, without_tensors = torch.load("whole.pt", "cpu", weights_only=False)
        assert module.cpu().device.type == without_tensors.cpu().device.type == "cpu"
        assert_same(Regressor.load_from_checkpoint("run.ckpt").state_dict(), module.state_dict(), 0)
        quiet(accelerator="cpu", max_epochs=2).fit(Regressor(), ckpt_path="run.ckpt")
    """
    path = os.pathsep.join([os.path.dirname(__file__), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], env=variables, check=True)


def test_a_run_gives_the_devices_memory_back():
    quiet().fit(Regressor())  # the libraries keep workspaces from their first use on
    before = torch.cuda.memory_allocated()
    trainer = quiet(precision="bf16-mixed")
    trainer.fit(module := Regressor(nn.Linear(8, 512), nn.Linear(512, 8)))
    assert module.device.type == "cpu" and torch.cuda.memory_allocated() - before < 8 * 512 * 4


def test_the_batch_size_finder_meets_the_devices_limit():
    class Hungry(Regressor):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(ROWS.repeat(4, 1), self.batch_size)

        def training_step(self, batch, batch_idx):
            torch.empty(len(batch) * torch.cuda.mem_get_info()[1] // 12 if len(batch) > 8 else 1, device="cuda")
            return self.loss(batch)

    assert 4 < L.tuner.Tuner(quiet()).scale_batch_size(Hungry(), mode="power") <= 8
