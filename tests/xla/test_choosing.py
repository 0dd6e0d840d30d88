"""From flags and hardware to an XLA strategy; and the profiler."""

import logging
import os
import pathlib
import socket
import subprocess
import sys

import pytest
import torch
import torch_xla.debug.profiler as xla_profiler
from xla_programs import Tied, loader, quiet_trainer

import fulmen
from fulmen.accelerators import CPUAccelerator, XLAAccelerator
from fulmen.plugins import SLURMEnvironment, XLACheckpointIO, XLAEnvironment, XLAPrecision
from fulmen.profilers import XLAProfiler
from fulmen.runtime.registry import Registry
from fulmen.runtime.xla import accelerator, backend
from fulmen.strategies import SingleDeviceXLAStrategy, XLAFSDPStrategy, XLASPMDStrategy, XLAStrategy
from fulmen.utilities.exceptions import MisconfigurationException


def with_pci_devices(*identities):
    """A machine whose PCI bus has these (vendor, device) pairs, where nobody has asked for the CPU client."""
    del os.environ["PJRT_DEVICE"]
    accelerator.PCI_DEVICES = os.path.abspath("pci")
    for slot, pair in enumerate(identities):
        os.makedirs(f"pci/{slot}")
        for name, number in zip(("vendor", "device"), pair, strict=True):
            pathlib.Path(f"pci/{slot}/{name}").write_text(f"{number}\n")


def test_names():
    kinds = {
        SingleDeviceXLAStrategy: ["single_xla", "single_tpu"],
        XLAStrategy: ["xla", "xla_debug", "tpu_spawn", "tpu_spawn_debug"],
        XLASPMDStrategy: ["xla_spmd"],
        XLAFSDPStrategy: ["xla_fsdp"],
    }
    for kind, names in kinds.items():
        kind.register_strategies(registry := Registry("strategy"))
        assert set(registry) == set(names)
        for name in names:
            for strategy in (quiet_trainer(strategy=name).strategy, fulmen.Fabric(strategy=name).strategy):
                assert isinstance(strategy, kind) and strategy.debug == name.endswith("debug")
                assert isinstance(strategy.accelerator, XLAAccelerator) and not strategy.is_distributed
                assert type(strategy.checkpoint_io) is XLACheckpointIO and type(strategy.precision) is XLAPrecision
    assert type(quiet_trainer(accelerator="xla", devices=2).strategy.cluster_environment) is XLAEnvironment
    assert type(quiet_trainer(strategy="xla_fsdp").strategy) is XLAFSDPStrategy and XLAFSDPStrategy().shard_parameters
    assert not backend.has_started()


def test_fsdp_refuses_what_it_cannot_follow():
    with pytest.raises(ValueError, match="Did you mean 'sharded'"):
        XLAFSDPStrategy(state_dict_type="shard")
    with pytest.raises(TypeError, match="flatten_parameters"):
        XLAFSDPStrategy(flatten_parameters=True)
    with pytest.raises(MisconfigurationException, match="AsyncCheckpointIO would go unused"):
        fulmen.Fabric(strategy=XLAFSDPStrategy(state_dict_type="sharded"), plugins=fulmen.plugins.AsyncCheckpointIO())


def test_lightnings_import_paths():
    fulmen.alias()
    from lightning.fabric.strategies import XLAFSDPStrategy as Sharded
    from lightning.pytorch.profilers import XLAProfiler as Profiler
    from pytorch_lightning.accelerators import TPUAccelerator
    from pytorch_lightning.plugins import TPUBf16PrecisionPlugin, TPUPrecisionPlugin
    from pytorch_lightning.strategies import SingleTPUStrategy, TPUSpawnStrategy

    assert (TPUAccelerator, Sharded, Profiler) == (XLAAccelerator, XLAFSDPStrategy, XLAProfiler)
    assert (SingleTPUStrategy, TPUSpawnStrategy) == (SingleDeviceXLAStrategy, XLAStrategy)
    assert (TPUPrecisionPlugin().precision, TPUBf16PrecisionPlugin().precision) == ("32-true", "bf16-mixed")


@pytest.mark.parametrize(
    ("dialect", "flags"), [("2", {"accelerator": "tpu", "devices": [1]}), ("1.9", {"tpu_cores": [2]})]
)
def test_one_device_by_its_index(dialect, flags):
    class Watched(Tied):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            seen.extend([self.device, self.mix.weight.device, batch[0].device])

    seen = []
    quiet_trainer(**flags, max_steps=1).fit(Watched(), loader())
    assert seen == [torch.device("xla", 1)] * 3


def test_the_cpu_client_is_used_with_one_notice_and_only_when_asked_for(caplog):
    caplog.set_level(logging.INFO)
    assert type(quiet_trainer(accelerator="auto").accelerator) is CPUAccelerator
    quiet_trainer(accelerator="tpu", max_steps=1).fit(Tied(), loader())
    assert caplog.text.count("CPU client") == 1


def test_no_chip_is_a_clear_error():
    with_pci_devices(("0x1ae0", "0x0042"), ("0x8086", "0x005e"))  # a network card, and another maker's number
    assert type(quiet_trainer(accelerator="auto").accelerator) is CPUAccelerator
    with pytest.raises(MisconfigurationException, match=r"finds no device.*PJRT_DEVICE=CPU"):
        quiet_trainer(accelerator="tpu")


@pytest.mark.parametrize(("chip", "devices"), [("0x0027", 8), ("0x005e", 4)])
def test_chips_are_found_without_the_network(chip, devices):
    def refuse(event, arguments):
        if event.startswith("socket."):
            raise AssertionError(event)

    with_pci_devices(*[("0x1ae0", chip)] * 4)
    sys.addaudithook(refuse)
    trainer = quiet_trainer(accelerator="auto")
    assert type(trainer.strategy) is XLAStrategy and trainer.world_size == devices
    for wrong in (2, [devices], [0, 1]):
        with pytest.raises(ValueError, match=f"on all {devices}"):
            quiet_trainer(accelerator="tpu", devices=wrong)
    assert not backend.has_started()


def test_flags_that_cannot_work():
    for flags, message in [
        ({"accelerator": "tpu", "strategy": "ddp"}, "cannot run on TPUs"),
        ({"accelerator": "cpu", "strategy": "xla"}, "needs accelerator='tpu'"),
        ({"accelerator": "tpu", "precision": 64}, "precision='64-true'"),
        ({"strategy": "xla", "sync_batchnorm": True}, "xla_spmd"),
        ({"strategy": "xla", "plugins": SLURMEnvironment()}, "Leave the SLURMEnvironment out"),
        ({"strategy": "xla_spmd", "num_nodes": 2}, "one machine"),
    ]:
        with pytest.raises((ValueError, MisconfigurationException), match=message):
            quiet_trainer(**flags)
    with pytest.warns(UserWarning, match="On TPUs, 'bf16-mixed'"):
        assert quiet_trainer(accelerator="tpu", precision=16).precision_plugin.precision == "bf16-mixed"


def test_a_cpu_run_never_imports_torch_xla():
    code = """
import sys, fulmen, fulmen.accelerators, fulmen.plugins, fulmen.strategies
from fulmen.demos import BoringModel
fulmen.seed_everything(0)
fulmen.Trainer(max_steps=2, logger=False).fit(BoringModel())
assert "torch_xla" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_profiler_serves_traces_that_name_the_steps():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    trainer = quiet_trainer(accelerator="tpu", max_epochs=1, profiler=XLAProfiler(port))
    xla_profiler.start_trace("trace")
    trainer.fit(Tied(), loader(), loader())
    xla_profiler.stop_trace()
    socket.create_connection(("127.0.0.1", port)).close()
    (trace,) = pathlib.Path("trace").rglob("*.xplane.pb")
    assert all(name in trace.read_bytes() for name in (b".training_step", b".backward", b".validation_step"))
    assert type(quiet_trainer(profiler="xla").profiler) is XLAProfiler
