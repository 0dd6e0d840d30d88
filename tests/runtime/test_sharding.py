import functools
import os
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

from fulmen import Fabric
from fulmen.plugins import AsyncCheckpointIO, TorchCheckpointIO
from fulmen.runtime.strategies.fsdp import select_modules
from fulmen.strategies import FSDPStrategy, ModelParallelStrategy
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.serialization import DamagedCheckpointError

DATA = TensorDataset(*torch.randn(2, 24, 4, generator=torch.Generator().manual_seed(0)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.blocks, self.last = nn.Linear(4, 4), nn.ModuleList([Block(), Block()]), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("shift", torch.full((4,), seed / 10))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x) * self.scale + self.shift

    def training_step(self, x, y):
        return (self(x) - y).square().mean()


def adam(module):
    return torch.optim.Adam(module.parameters(), lr=0.01, foreach=False)


def train(fabric, model, optimizer, accumulate=False):
    """One epoch in global batches of 12, clipped by norm."""
    replicas = (fabric.strategy.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    for x, y in fabric.setup_dataloaders(DataLoader(DATA, 12 // replicas)):
        optimizer.zero_grad()
        parts = list(zip(x.chunk(1 + accumulate), y.chunk(1 + accumulate), strict=True))
        for index, part in enumerate(parts):
            with fabric.no_backward_sync(model, enabled=index + 1 < len(parts)):
                fabric.backward(model.training_step(*part) / len(parts))
        fabric.clip_gradients(model, optimizer, max_norm=0.1)
        optimizer.step()


def whole(model):
    return {key: it.full_tensor() if isinstance(it, DTensor) else it for key, it in model.state_dict().items()}


def reference(epochs=1):
    net = Net()
    optimizer = adam(net)
    for x, y in list(DataLoader(DATA, 12)) * epochs:
        optimizer.zero_grad()
        net.training_step(x, y).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
    return dict(net.state_dict())


def tensor_parallel(net, mesh):
    for block in net.blocks:
        parallelize_module(block, mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return net


def launched(outer, strategy, **flags):
    fabric = Fabric(accelerator="cpu", devices=outer.world_size, strategy=strategy, **flags)
    fabric.launch()
    return fabric


STRATEGIES = {
    "ddp": lambda: "ddp",
    "fsdp": lambda: "fsdp",
    "fsdp by class": lambda: FSDPStrategy(auto_wrap_policy={Block, nn.Linear}, activation_checkpointing_policy={Block}),
    "fsdp keeping parameters": lambda: FSDPStrategy(sharding_strategy="SHARD_GRAD_OP", auto_wrap_policy={Block}),
    "fsdp replicated": lambda: FSDPStrategy(sharding_strategy="NO_SHARD"),
    "tensor parallel": lambda: ModelParallelStrategy(tensor_parallel),
}


def test_every_strategy_matches_one_process(on_ranks):
    def run(outer):
        results = {}
        for name, strategy in STRATEGIES.items():
            fabric = launched(outer, strategy())
            net = Net(seed=0 if "tensor" in name else fabric.global_rank)  # the first rank's weights count
            model, optimizer = fabric.setup(net, adam(net))
            train(fabric, model, optimizer, accumulate=True)
            assert isinstance(net.blocks[0].up.weight, DTensor) == (name != "ddp")
            results[name] = whole(model)
        return results

    for results in on_ranks(run):
        torch.testing.assert_close(results, dict.fromkeys(STRATEGIES, reference()))


def test_both_parallelisms_on_four_ranks(on_ranks):
    def both(net, mesh):
        net = tensor_parallel(net, mesh)
        return fully_shard(net, mesh=mesh["data_parallel"], ignored_params={net.scale.requires_grad_(False)})

    def run(outer):
        fabric = launched(outer, ModelParallelStrategy(both, data_parallel_size=2, tensor_parallel_size=2))
        model = fabric.setup_module(Net())
        train(fabric, model, fabric.setup_optimizers(adam(model)))
        fabric.save("run", {"model": model})
        return whole(model)

    fabric, net = Fabric(accelerator="cpu"), Net()
    net.scale.requires_grad_(False)
    train(fabric, *fabric.setup(net, adam(net)))
    torch.testing.assert_close(on_ranks(run, 4)[3], dict(net.state_dict()))
    torch.testing.assert_close(fabric.load("run")["model"], dict(net.state_dict()))


@pytest.mark.parametrize("kind", ["sharded", "full"])
def test_checkpoints_load_on_any_number_of_ranks(on_ranks, kind):
    def setup(fabric, seed):
        model = fabric.setup_module(Net(seed))
        return {"net": {"model": model}, "optimizer": fabric.setup_optimizers(adam(model)), "step": seed}

    def first(outer):
        fabric = launched(outer, FSDPStrategy(auto_wrap_policy={Block}, state_dict_type=kind))
        state = setup(fabric, 0)
        fabric.save("run", state)
        train(fabric, state["net"]["model"], state["optimizer"])
        fabric.save("run", state | {"note": "second"})

    def second(fabric):
        state = setup(fabric, 5)
        assert fabric.load("run", state) == {"note": "second"} and state["step"] == 0
        train(fabric, state["net"]["model"], state["optimizer"])
        return whole(state["net"]["model"])

    def on_three(outer):
        return second(launched(outer, "fsdp"))

    on_ranks(first)
    assert os.listdir() == ["run"] and Path("run/meta.pt").exists() == (kind == "sharded")
    torch.testing.assert_close(on_ranks(on_three, 3)[2], reference(2))
    torch.testing.assert_close(second(Fabric(accelerator="cpu")), reference(2))


def test_a_sharded_checkpoint_is_whole_or_refused(on_ranks):
    class Unsaveable:
        def __reduce__(self):
            raise OSError("the disk is full")

    def save(outer, extra):
        fabric = launched(outer, "fsdp")
        fabric.save("run", {"model": fabric.setup(Net(0 if extra is None else 1)), "extra": extra})

    def load(outer):
        with pytest.raises(DamagedCheckpointError, match="run is damaged"):
            launched(outer, "fsdp").load("run")
        return True

    on_ranks(functools.partial(save, extra=None))
    with pytest.raises(Exception, match="the disk is full"):
        on_ranks(functools.partial(save, extra=Unsaveable()))
    fabric = Fabric(accelerator="cpu")
    torch.testing.assert_close(fabric.load("run")["model"], dict(Net().state_dict()))

    shard = Path("run/__1_0.distcp")
    data = bytearray(intact := shard.read_bytes())
    data[data.index(Net().blocks[1].up.weight[-1].detach().numpy().tobytes())] ^= 1
    shard.write_bytes(data)
    assert on_ranks(load) == [True, True]

    class Call:
        def __reduce__(self):
            return open, ("marker", "w")

    shard.write_bytes(intact)
    Path("run/.metadata").write_bytes(pickle.dumps(Call()))
    Path("run/.checksums").unlink()
    with pytest.raises(DamagedCheckpointError, match="open"):
        fabric.load("run")
    assert not Path("marker").exists()


def test_a_module_from_the_meta_device_gets_values(on_ranks):
    def run(outer):
        fabric = launched(outer, FSDPStrategy(auto_wrap_policy={Block}), precision="bf16-true")
        with fabric.init_module(empty_init=True):
            net = nn.Sequential(nn.Linear(4, 4), Block(), nn.Linear(4, 4))
            net[2].weight = net[0].weight
        assert net[0].weight.is_meta
        model = fabric.setup(net)
        fabric.backward(model(torch.ones(4)).sum())
        assert net[2].weight is net[0].weight and isinstance(net[1], FSDPModule)
        return whole(model)["1.up.weight"]

    first, second = on_ranks(run)
    assert torch.equal(first, second) and first.dtype == torch.bfloat16
    assert 0 < first.abs().max() <= 0.5 and not torch.equal(*first.chunk(2))


def test_wrap_policies():
    net = Net()
    by_size = functools.partial(size_based_auto_wrap_policy, min_num_params=50)
    for policy in ({Block}, Block, ModuleWrapPolicy({Block}), by_size):
        assert select_modules(net, policy) == list(net.blocks)
    assert select_modules(net, None) == []


def test_bad_settings():
    with pytest.raises(ValueError, match="Did you mean 'sharded'"):
        FSDPStrategy(state_dict_type="shard")
    with pytest.raises(TypeError, match="param_init_fn"):
        FSDPStrategy(param_init_fn=print)
    with pytest.raises(MisconfigurationException, match="Own would go unused"):
        Fabric(accelerator="cpu", strategy="fsdp", plugins=AsyncCheckpointIO(type("Own", (TorchCheckpointIO,), {})()))
    with pytest.raises(RuntimeError, match="must be the number of ranks, 2"):
        _ = Fabric(
            accelerator="cpu", devices=2, strategy=ModelParallelStrategy(2, 2)
        ).strategy.distributed_sampler_kwargs
