import os
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import wrap
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.multiprocessing.spawn import ProcessException, ProcessRaisedException
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fulmen as L
from fulmen.callbacks import LambdaCallback, ModelCheckpoint
from fulmen.plugins import MixedPrecision, Precision
from fulmen.strategies import DataParallelStrategy, DDPStrategy, FSDPStrategy, ModelParallelStrategy

DATA = TensorDataset(*torch.randn(2, 12, 4, generator=torch.Generator().manual_seed(0)))
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Regressor(L.LightningModule):
    """Every step sees the same global batch, however many ranks share it."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.bias = nn.Parameter(torch.zeros(4))

    def loss(self, batch):
        return (self.net(batch[0]) + self.bias - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def train_dataloader(self):
        share = self.trainer.strategy.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return DataLoader(DATA, 4 // share["num_replicas"], sampler=DistributedSampler(DATA, shuffle=False, **share))

    def val_dataloader(self):
        return DataLoader(TensorDataset(*DATA[:7]), 2)


class Manual(Regressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()


class TensorParallel(Regressor):
    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.net[0].weight, DTensor):
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)


class ShardedByHand(Regressor):
    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.bias, DTensor):
            fully_shard(self, mesh=self.device_mesh["data_parallel"])


class WrappedByHand(Regressor):
    def configure_model(self):
        self.net = wrap(self.net)


def fit(module, devices=1, ckpt_path=None, **flags):
    trainer = L.Trainer(**{**QUIET, "devices": devices, "max_epochs": 2, "enable_checkpointing": False, **flags})
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def weights(module):
    def whole(tensor):
        return tensor.to(tensor.device_mesh.device_type).full_tensor() if isinstance(tensor, DTensor) else tensor

    return {key: whole(tensor).cpu() for key, tensor in module.state_dict().items()}


def outcome(module, **flags):
    trainer = fit(module, **flags)
    during = float(trainer.callback_metrics["loss"])
    return weights(module), during, trainer.validate(module, verbose=False)[0]["loss"]


def test_every_strategy_matches_one_process(on_ranks):
    flags = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    cases = {
        "ddp": (Regressor, "ddp", flags),
        "ddp searching": (Regressor, "ddp_find_unused_parameters_true", flags),
        "ddp manual": (Manual, "ddp", {}),
        "fsdp": (Regressor, FSDPStrategy(auto_wrap_policy={nn.Linear}), flags),
        "fsdp by value": (Regressor, "fsdp", {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
        "fsdp offloaded": (Regressor, "fsdp_cpu_offload", flags),
        "fsdp manual": (Manual, "fsdp", {}),
        "fsdp wrap": (WrappedByHand, "fsdp", flags),
        "tensor parallel": (TensorParallel, ModelParallelStrategy(), flags),
        "fully_shard": (ShardedByHand, ModelParallelStrategy(data_parallel_size=2), flags),
    }

    def run(_):
        return {name: outcome(kind(), devices=2, strategy=how, **more) for name, (kind, how, more) in cases.items()}

    expected = {name: outcome(kind(), **more) for name, (kind, _, more) in cases.items()}
    for results in on_ranks(run):
        torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_a_sharded_run_resumes_on_two_ranks_and_on_one(on_ranks, kind):
    def run(_):
        def sharded(module, **flags):
            saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1, save_last=True)
            strategy = FSDPStrategy(state_dict_type=kind)
            fit(module, 2, strategy=strategy, callbacks=[saver], enable_checkpointing=True, **flags)
            return weights(module)

        return sharded(Regressor()), sharded(Regressor(1), ckpt_path="saved/step=4.ckpt")

    (whole, resumed), _ = on_ranks(run)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert os.path.isdir("saved/last.ckpt") == (kind == "sharded")
    assert not [name for name in os.listdir("saved") if name.startswith(".")]
    with pytest.warns(UserWarning):
        fit(alone := Regressor(1), ckpt_path="saved/step=3.ckpt")
    torch.testing.assert_close(weights(alone), whole)


@pytest.mark.slow
def test_the_caller_of_a_fork_gets_the_results():
    trainer = fit(module := Regressor(), 2, strategy="ddp_fork")
    fit(alone := Regressor())
    torch.testing.assert_close(weights(module), weights(alone))
    assert pickle.loads(pickle.dumps(trainer)).global_step == 6 and trainer.world_size == 2


class Skipping(Regressor):
    def __init__(self, ranks):
        super().__init__()
        self.ranks = ranks

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return None if batch_idx == 1 and self.global_rank in self.ranks else loss


class Zeroing(Regressor):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (batch_idx != 1 or self.global_rank == 0)


def test_a_step_without_a_loss_adds_no_gradient(on_ranks):
    def run(_):
        for strategy in ("ddp", "ddp_find_unused_parameters_true"):
            fit(skipping := Skipping([1]), 2, strategy=strategy)
            fit(zeroing := Zeroing(), 2, strategy=strategy)
            torch.testing.assert_close(weights(skipping), weights(zeroing), rtol=0, atol=0)
        modules = {strategy: Skipping([0, 1]) for strategy in ("ddp", "ddp_find_unused_parameters_true", "fsdp")}
        return [fit(module, 2, strategy=strategy) and weights(module) for strategy, module in modules.items()]

    fit(alone := Skipping([0]))  # Adam would have moved on a gradient of zeros
    torch.testing.assert_close(on_ranks(run)[1], [weights(alone)] * 3)
    with pytest.raises(ProcessRaisedException, match="returned None on rank 1"):
        on_ranks(lambda _: fit(Skipping([1]), 2, strategy="fsdp") and None)


@pytest.mark.cpu_only("NCCL takes no sparse tensors")
def test_ranks_take_turns_at_skipping_with_buffers_and_sparse_gradients(on_ranks):
    class Mixed(Regressor):
        def __init__(self, skips):
            super().__init__()
            self.skips, self.table = skips, nn.Embedding(2, 4, sparse=True)
            self.net.append(nn.BatchNorm1d(4))

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch) + self.table(torch.tensor(self.global_rank)).sum()
            return loss if batch_idx != self.global_rank else None if self.skips else loss * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def run(_):
        for accumulate in (1, 2):
            skipping, zeroing = Mixed(skips=True), Mixed(skips=False)
            for module in (skipping, zeroing):
                fit(module, 2, strategy="ddp", accumulate_grad_batches=accumulate)
            torch.testing.assert_close(weights(skipping), weights(zeroing), rtol=0, atol=0)

    on_ranks(run)


@pytest.mark.slow
def test_an_error_is_shown_even_if_its_handler_gets_stuck(impatient, capfd):
    class Failing(Regressor):
        def training_step(self, batch, batch_idx):
            assert self.global_rank == 0, "the first error"
            return self.loss(batch)

    waiting = LambdaCallback(on_exception=lambda trainer, *_: trainer.strategy.barrier())
    with pytest.raises(ProcessException):
        fit(Failing(), 2, strategy="ddp_fork", callbacks=[waiting])
    assert "after it failed with AssertionError: the first error" in capfd.readouterr().err


@pytest.mark.slow
def test_unused_parameters_name_the_fix():
    module = Regressor()
    module.spare = nn.Linear(1, 1)
    with pytest.raises(ProcessRaisedException, match="ddp_find_unused_parameters_true"):
        fit(module, 2, strategy="ddp_fork")


def test_a_communication_hook_and_a_sharded_optimizer(on_ranks):
    class Zero(Regressor):
        def configure_optimizers(self):
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.01)

    def run(fabric):
        buckets = []

        def hook(state, bucket):
            buckets.append(state)
            return default_hooks.allreduce_hook(None, bucket)

        trainer = fit(module := Zero(), 2, strategy=DDPStrategy(ddp_comm_hook=hook, ddp_comm_state="state"))
        trainer.save_checkpoint("zero.ckpt")
        return weights(module), buckets, len(fabric.load("zero.ckpt")["optimizer_states"][0]["state"])

    fit(alone := Regressor())
    (trained, buckets, states), _ = on_ranks(run)
    torch.testing.assert_close(trained, weights(alone))
    assert (buckets, states) == (["state"] * 6, 5)


def test_evaluation_alone_starts_from_the_first_ranks_weights(on_ranks):
    def validate(module, devices):
        return L.Trainer(devices=devices, **QUIET).validate(module, verbose=False)[0]["loss"]

    expected = pytest.approx(validate(Regressor(0), 1))
    assert on_ranks(lambda fabric: validate(Regressor(fabric.global_rank), 2)) == [expected] * 2


@pytest.mark.cpu_only("it scales for the CPU")
def test_loss_scaling_matches_plain_pytorch():
    def scaler():
        return torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=2)

    plugin = MixedPrecision("16-mixed", "cpu", scaler())
    fit(module := Regressor(), plugins=plugin, gradient_clip_val=0.1, max_epochs=3)
    plain, reference = Regressor(), scaler()
    optimizer = plain.configure_optimizers()
    for batch in list(DataLoader(DATA, 4)) * 3:
        with torch.autocast("cpu", torch.float16):
            loss = plain.loss(batch)
        optimizer.zero_grad()
        reference.scale(loss).backward()
        reference.unscale_(optimizer)
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        reference.step(optimizer)
        reference.update()
    torch.testing.assert_close(weights(module), weights(plain), rtol=0, atol=0)
    assert plugin.state_dict() == reference.state_dict() and reference.get_scale() < 2.0**20


def test_plugins_written_for_the_trainer(on_ranks):
    calls = []

    class OwnPrecision(Precision):
        def backward(self, tensor, model, optimizer, *args, **kwargs):
            calls.append("backward")
            super().backward(tensor, model, optimizer, *args, **kwargs)

        def optimizer_step(self, optimizer, model, closure, **kwargs):
            calls.append(type(model).__name__)
            return super().optimizer_step(optimizer, model, closure, **kwargs)

    class OwnStrategy(DDPStrategy):
        def configure_ddp(self):
            self.model = nn.parallel.DistributedDataParallel(self.model, gradient_as_bucket_view=True)

        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            super().save_checkpoint(checkpoint | {"signed": True}, filepath, storage_options)

    def run(fabric):
        trainer = fit(module := Regressor(), 2, strategy=OwnStrategy(precision_plugin=OwnPrecision()))
        trainer.save_checkpoint("own.ckpt")
        return weights(module), calls, fabric.load("own.ckpt")["signed"]

    fit(alone := Regressor())
    (trained, seen, signed), _ = on_ranks(run)
    torch.testing.assert_close(trained, weights(alone))
    assert seen == ["Regressor", "backward"] * 6 and signed


class OnTheHost(DataParallelStrategy):
    strategy_name = "dp without GPUs"


@pytest.mark.filterwarnings("ignore:.*1.9")
@pytest.mark.parametrize("reduces", [True, False])
def test_data_parallel_gives_step_end_hooks_each_devices_part(reduces):
    class Ending(Regressor):
        def training_step_end(self, parts):
            shapes.add(parts.shape)
            return parts.sum() if reduces else None

    shapes = set()
    fit(module := Ending(), strategy=OnTheHost())
    fit(alone := Regressor())
    torch.testing.assert_close(weights(module), weights(alone), rtol=0, atol=0)
    assert shapes == {(1,)}


def test_data_parallel_steps_run_through_its_wrapper():
    fit(module := Regressor(), strategy=OnTheHost())
    fit(alone := Regressor())
    torch.testing.assert_close(weights(module), weights(alone), rtol=0, atol=0)
