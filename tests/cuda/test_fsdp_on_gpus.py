"""FSDP on NCCL, where optimizers update many parameters in one operator and host tensors cannot be sent."""

import sys

import pytest
import torch
import torchmetrics
from cuda_programs import Regressor, assert_same, by_hand, fitted
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

from fulmen.callbacks import LambdaCallback
from fulmen.plugins import MixedPrecision
from fulmen.strategies import FSDPStrategy

pytestmark = pytest.mark.parametrize("devices", [1, 2])
OFFLOADS = pytest.mark.parametrize("offload", [False, True], ids=["on the device", "offloaded"])
OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-3),
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, fused=True),
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=0.01, eps=1e-3),
}


class Mixture(Regressor):
    """FSDP cannot shard `temperature`, and leaves `scale` plain if it is told to, or under manual optimization."""

    def __init__(self, optimizer="SGD", manual=False):
        super().__init__()
        self.temperature, self.scale = nn.Parameter(torch.tensor(0.9)), nn.Parameter(torch.full((4,), 1.5))
        self.register_buffer("shift", torch.ones(4))
        self.optimizer, self.automatic_optimization = optimizer, not manual

    def loss(self, rows):
        return super().loss(rows * self.scale + self.shift) * self.temperature.square()

    def training_step(self, batch, batch_idx):
        if self.automatic_optimization:
            return self.loss(batch)
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

    def configure_optimizers(self):
        return OPTIMIZERS[self.optimizer](self.parameters())


@OFFLOADS
def test_plain_and_sharded_parameters_train_together(on_ranks, devices, offload):
    def run(_):
        results = {}
        for optimizer in OPTIMIZERS:
            module = Mixture(optimizer)
            strategy = FSDPStrategy(cpu_offload=offload, ignored_params={module.scale}, auto_wrap_policy={nn.Linear})
            results[optimizer] = fitted(module, devices=devices, strategy=strategy, gradient_clip_val=0.1)
        return results, fitted(Mixture(manual=True), devices=devices, strategy=FSDPStrategy(cpu_offload=offload))

    results, manual = on_ranks(run, devices)[0]
    for optimizer, weights in results.items():
        assert_same(weights, by_hand(Mixture(optimizer), 0.1))
    assert_same(manual, by_hand(Mixture()))


@OFFLOADS
@pytest.mark.parametrize("clip", [None, 0.1])
def test_loss_scaling_gives_plain_pytorchs_weights(on_ranks, devices, offload, clip):
    def run(_):
        plugin = MixedPrecision("16-mixed", "cuda", torch.amp.GradScaler("cuda", 2.0**10))
        strategy = FSDPStrategy(cpu_offload=offload)
        simcuda = sys.modules.get("simcuda")
        weights = fitted(Mixture(), devices=devices, strategy=strategy, plugins=plugin, gradient_clip_val=clip)
        # FSDP itself sends each of the five sharded gradients to the host without blocking, and then waits for them.
        # The watch for NaN makes two more such copies, at the start and the end, and reads each after its event.
        assert simcuda is None or simcuda.late_copies() == 4 * 5 * offload + 2
        return weights

    assert_same(on_ranks(run, devices)[0], by_hand(Mixture(), clip, torch.float16, 2.0**10), tolerance=5e-3)


@OFFLOADS
def test_an_overflow_in_one_ranks_shard_skips_the_update_on_all(on_ranks, devices, offload):
    def run(fabric):
        def spoil(_, module):
            if fabric.global_rank == devices - 1:
                module.net[0].weight.grad.to_local()[0, 0] = torch.inf

        flags = {"precision": "16-mixed", "callbacks": [LambdaCallback(on_after_backward=spoil)]}
        weights = fitted(module := Mixture(), devices=devices, strategy=FSDPStrategy(cpu_offload=offload), **flags)
        return weights, module.trainer.precision_plugin.scaler.get_scale()

    for weights, scale in on_ranks(run, devices):
        assert_same(weights, Mixture().state_dict(), tolerance=0)
        assert scale == 2.0**16 / 2**4


def test_an_offloaded_module_keeps_its_metrics_on_the_device(on_ranks, devices):
    class Counting(Regressor):
        def training_step(self, batch, batch_idx):
            assert self.device == batch.device
            self.rows.update(batch.new_ones(len(batch)))
            self.log("rows", self.rows, on_step=False, on_epoch=True)
            return self.loss(batch)

    def run(_):
        module = Counting()
        module.rows = torchmetrics.SumMetric()
        fitted(module, devices=devices, strategy=FSDPStrategy(offload_policy=CPUOffloadPolicy()))
        return module.trainer.callback_metrics["rows"].item(), {it.device.type for it in module.parameters()}

    assert on_ranks(run, devices) == [(32, {"cpu"})] * devices


@OFFLOADS
@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_resuming_within_an_accumulation_is_bit_for_bit(on_ranks, devices, offload, kind):
    def train(ckpt_path=None):
        save = LambdaCallback(on_train_batch_end=lambda it, *args: args[-1] == 2 and it.save_checkpoint("part.ckpt"))
        strategy, flags = FSDPStrategy(cpu_offload=offload, state_dict_type=kind), {"accumulate_grad_batches": 2}
        return fitted(Mixture(), ckpt_path=ckpt_path, devices=devices, strategy=strategy, callbacks=[save], **flags)

    whole, resumed = on_ranks(lambda _: (train(), train("part.ckpt")), devices)[0]
    assert_same(resumed, whole, tolerance=0)
