import os
import pickle
import signal
import sys
import types
from pathlib import Path

import pytest
import torch

from fulmen import Fabric, plugins, strategies
from fulmen.accelerators import Accelerator, AcceleratorRegistry, CPUAccelerator, CUDAAccelerator
from fulmen.plugins import KubeflowEnvironment, MixedPrecision, SLURMEnvironment, TorchCheckpointIO
from fulmen.runtime.resolve import resolve
from fulmen.strategies import DDPStrategy, SingleDeviceStrategy, StrategyRegistry
from fulmen.utilities.exceptions import MisconfigurationException

CPUS = [torch.device("cpu")] * 2


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


@pytest.fixture
def four_gpus(monkeypatch, no_gpu):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


def summary(strategy):
    method = getattr(strategy, "_start_method", None)
    return method or type(strategy).__name__, [str(device) for device in strategy.parallel_devices]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ("popen", ["cuda:0", "cuda:1", "cuda:2", "cuda:3"])),
        ({"devices": 1}, ("SingleDeviceStrategy", ["cuda:0"])),
        ({"devices": "2,"}, ("SingleDeviceStrategy", ["cuda:2"])),
        ({"devices": [3], "strategy": "single_device"}, ("SingleDeviceStrategy", ["cuda:3"])),
        ({"devices": "1, 3", "accelerator": "gpu", "strategy": "ddp_notebook"}, ("fork", ["cuda:1", "cuda:3"])),
        ({"devices": "2", "strategy": "dp"}, ("DataParallelStrategy", ["cuda:0", "cuda:1"])),
        ({"accelerator": "cpu"}, ("SingleDeviceStrategy", ["cpu"])),
        ({"accelerator": "cpu", "num_nodes": 2}, ("popen", ["cpu"])),
        ({"strategy": DDPStrategy(parallel_devices=CPUS)}, ("popen", ["cpu", "cpu"])),
    ],
)
def test_flags_choose_devices_and_strategy(four_gpus, flags, expected):
    strategy = resolve(**flags)
    assert summary(strategy) == summary(pickle.loads(pickle.dumps(strategy))) == expected


def test_the_defaults_of_lightning_1_9(four_gpus, monkeypatch):
    monkeypatch.setenv("FULMEN_DIALECT", "1.9")
    assert Fabric().device.type == "cpu" and Fabric(accelerator="auto").device.type == "cuda"
    assert summary(resolve(None, None, 2)) == ("spawn", ["cpu", "cpu"])
    assert summary(resolve(None, None, 2, for_fabric=True)) == ("popen", ["cpu", "cpu"])
    assert resolve(None, precision=32, plugins=MixedPrecision("bf16", "cpu")).precision.precision == "bf16-mixed"


def test_a_notebook_uses_one_gpu_or_forks(four_gpus, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert summary(resolve()) == ("SingleDeviceStrategy", ["cuda:0"])
    assert summary(resolve(devices=2))[0] == "fork"
    with pytest.raises(MisconfigurationException, match="ddp_notebook"):
        resolve(strategy="ddp", devices=2)


def test_what_the_cpu_cannot_do_falls_back_with_a_warning():
    with pytest.warns(UserWarning, match="bf16-mixed"):
        assert resolve(precision=16).precision.precision == "bf16-mixed"
    with pytest.warns(UserWarning, match="'ddp' is used"):
        assert isinstance(resolve(strategy="dp", devices=2), DDPStrategy)


@pytest.mark.parametrize(
    ("flags", "for_trainer", "for_fabric", "words"),
    [
        ({"accelerator": "cpuu"}, ValueError, ValueError, "Did you mean 'cpu'"),
        ({"accelerator": "gpu"}, MisconfigurationException, RuntimeError, "shows none"),
        ({"accelerator": "cuda"}, MisconfigurationException, RuntimeError, "no device"),
        ({"strategy": "ddp_spwan"}, ValueError, ValueError, "Did you mean 'ddp_spawn'"),
        ({"strategy": 3}, ValueError, ValueError, "strategy=3"),
        ({"devices": 0}, MisconfigurationException, ValueError, "devices=0"),
        ({"devices": [0, 1]}, TypeError, TypeError, "number of processes"),
        ({"num_nodes": 0}, ValueError, ValueError, "num_nodes=0"),
        ({"precision": "bf16-mixd"}, ValueError, ValueError, "Did you mean 'bf16-mixed'"),
        ({"precision": 64, "plugins": plugins.HalfPrecision()}, ValueError, ValueError, "Keep one"),
        ({"plugins": ["amp"]}, MisconfigurationException, TypeError, "'amp'"),
        ({"plugins": [TorchCheckpointIO(), TorchCheckpointIO()]}, MisconfigurationException, ValueError, "Keep one"),
        ({"strategy": "ddp_sharded"}, MisconfigurationException, NotImplementedError, "FairScale.*fsdp"),
        ({"strategy": "horovod"}, MisconfigurationException, NotImplementedError, "Horovod.*ddp"),
        ({"accelerator": "ipu"}, MisconfigurationException, NotImplementedError, "IPU"),
    ],
)
def test_bad_flags(flags, for_trainer, for_fabric, words):
    with pytest.raises(for_trainer, match=words):
        resolve(**flags)
    with pytest.raises(for_fabric, match=words):
        Fabric(**flags)


def test_a_strategys_own_parts_clash_with_flags_but_it_can_be_reused():
    for strategy, flags in [
        (DDPStrategy(checkpoint_io=TorchCheckpointIO()), {"plugins": TorchCheckpointIO()}),
        (DDPStrategy(precision=plugins.DoublePrecision()), {"precision": 32}),
        (DDPStrategy(accelerator=CPUAccelerator()), {"accelerator": "cpu"}),
        (DDPStrategy(parallel_devices=CPUS), {"accelerator": "cuda"}),
    ]:
        with pytest.raises(MisconfigurationException, match="DDPStrategy has"):
            resolve(strategy=strategy, **flags)
    strategy = DDPStrategy()
    resolve("cpu", strategy, 2, precision=64)
    assert resolve("cpu", strategy, 3, precision=32).world_size == 3 and strategy.precision.precision == "32-true"


@pytest.mark.parametrize(("devices", "error"), [(5, "GPUs"), ([0, 0], "only once"), ([7], "GPUs"), (-2, "at least")])
def test_gpus_that_are_not_there(four_gpus, devices, error):
    with pytest.raises(MisconfigurationException, match=error):
        CUDAAccelerator.parse_devices(devices)


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(ModuleNotFoundError, match="'bitsandbytes' extra"):
        plugins.BitsandbytesPrecision("nf4")


def test_unsupported_classes_name_an_alternative():
    with pytest.raises(NotImplementedError, match=r"does not support .*\. Use "):
        plugins.TransformerEnginePrecision(anything=1)


def test_flags_from_the_command_line(monkeypatch):
    os.environ.update(LT_DEVICES="2", LT_PRECISION="64-true", LT_STRATEGY="ddp_fork", LT_CLI_USED="1")
    strategy = resolve(devices=2)
    assert summary(strategy) == ("fork", ["cpu", "cpu"]) and strategy.precision.precision == "64-true"
    with pytest.raises(ValueError, match="devices=3 and the command line has --devices 2"):
        Fabric(devices=3)


def test_registered_accelerators_and_strategies():
    class Abacus(Accelerator):
        parse_devices = staticmethod(int)
        get_parallel_devices = staticmethod(lambda count: [torch.device("meta")] * count)
        auto_device_count = is_available = staticmethod(lambda: 1)

    AcceleratorRegistry.register("abacus", Abacus)
    try:

        @StrategyRegistry.register("beads", description="On the abacus", device="meta")
        class Beads(SingleDeviceStrategy):
            pass

        assert Fabric(accelerator="abacus").device.type == "meta"
        assert isinstance(Fabric(accelerator="abacus", strategy="beads").strategy, Beads)
        with pytest.raises(MisconfigurationException, match="override=True"):
            StrategyRegistry.register("beads", Beads)
    finally:
        AcceleratorRegistry.remove("abacus")
        StrategyRegistry.remove("beads")


def ranks(strategy):
    return strategy.global_rank, strategy.local_rank, strategy.node_rank, strategy.world_size


def test_a_parallel_strategy_without_an_environment():
    strategy = strategies.ParallelStrategy(parallel_devices=CPUS)
    assert ranks(strategy) == (0, 0, 0, 1) and strategy.is_global_zero
    assert strategy.distributed_sampler_kwargs == {"num_replicas": 1, "rank": 0}


@pytest.mark.slow
def test_slurm(monkeypatch):
    os.environ.update(SLURM_NTASKS="4", SLURM_NNODES="2", SLURM_JOB_ID="981234", SLURM_NODELIST="gpu[05-09,12],login")
    with pytest.raises(RuntimeError, match="--ntasks-per-node"):
        resolve(devices=2)
    os.environ.update(SLURM_NTASKS_PER_NODE="2", SLURM_PROCID="3", SLURM_LOCALID="1", SLURM_NODEID="1")
    strategy = resolve(devices=2, num_nodes=2)
    environment = strategy.cluster_environment
    assert ranks(strategy) == (3, 1, 1, 4)
    assert (environment.main_address, environment.main_port, environment.job_id()) == ("gpu05", 16234, 981234)
    assert environment.auto_requeue and environment.requeue_signal == signal.SIGUSR1
    with pytest.raises(ValueError, match="num_nodes=1, but the job has --nodes=2"):
        Fabric(devices=2).launch()

    Path("scontrol").write_text('#!/bin/sh\necho "$@" > called\n')
    Path("scontrol").chmod(0o755)
    os.environ.update(PATH=os.getcwd(), SLURM_ARRAY_JOB_ID="981200", SLURM_ARRAY_TASK_ID="34")
    assert environment.requeue() and Path("called").read_text() == "requeue 981200_34\n"
    os.environ["SLURM_JOB_NAME"] = "interactive"
    assert not SLURMEnvironment.detect()


def test_several_machines_need_a_place_to_meet(monkeypatch):
    monkeypatch.delenv("MASTER_PORT", raising=False)
    with pytest.raises(ValueError, match="MASTER_PORT"):
        Fabric(num_nodes=2).launch()


def test_kubeflow_and_torchrun():
    os.environ.update(WORLD_SIZE="3", RANK="2", MASTER_ADDR="trainer-0", MASTER_PORT="23456")
    assert ranks(resolve(num_nodes=3, plugins=KubeflowEnvironment())) == (2, 0, 2, 3)
    os.environ.update(TORCHELASTIC_RUN_ID="run", LOCAL_RANK="2")
    with pytest.raises(ValueError, match="torchrun started 3 processes"):
        Fabric(devices=2).launch()


def test_mpi(monkeypatch):
    hosts = ["a", "a", "b", "b"]
    world = types.SimpleNamespace(
        Get_size=lambda: 4, Get_rank=lambda: 3, allgather=lambda _: hosts, bcast=lambda port, root: 1234
    )
    monkeypatch.setitem(sys.modules, "mpi4py", types.ModuleType("mpi4py"))
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", types.SimpleNamespace(COMM_WORLD=world))
    os.environ["OMPI_COMM_WORLD_SIZE"] = "4"
    strategy = resolve(devices=2, num_nodes=2)
    assert ranks(strategy) == (3, 1, 1, 4)
    assert (strategy.cluster_environment.main_address, strategy.cluster_environment.main_port) == ("a", 1234)


def test_synchronised_batch_norm_is_reverted_with_its_state():
    sync, net = plugins.TorchSyncBatchNorm(), torch.nn.Sequential(torch.nn.BatchNorm2d(2))
    x = torch.randn(4, 2, 3, 3)
    net(x)
    expected = net.eval()(x)
    assert isinstance(sync.apply(net)[0], torch.nn.SyncBatchNorm)
    assert not isinstance(sync.revert(net)[0], torch.nn.SyncBatchNorm) and torch.equal(net(x), expected)


def test_xla_names_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    for flags in ({"accelerator": "tpu"}, *({"strategy": it} for it in ("single_tpu", "tpu_spawn", "xla", "xla_spmd"))):
        with pytest.raises(ModuleNotFoundError, match="'xla' extra"):
            resolve(**flags)
    assert resolve("auto", devices=1).root_device.type != "xla"
