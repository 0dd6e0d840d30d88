"""Stands in for the wires between TPU chips.

XLA's CPU client cannot pair up its replicas' collectives, so `xm.all_reduce` is replaced by an exchange through host
memory. All else is torch_xla's own. The exchange is eager: count no compilations or reads under it.
"""

import multiprocessing
import os
import pathlib
import tempfile
import time

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla.experimental import plugins


def connect_replicas(count):
    """Call this before the launch. It serves threads and processes alike."""
    barrier = multiprocessing.get_context("fork").Barrier(count, timeout=300)
    folder = pathlib.Path(tempfile.mkdtemp(dir="."))

    def all_reduce(reduce_type, inputs, scale=1.0, groups=None, pin_layout=True):
        assert reduce_type == "sum" and not groups
        tensors = [inputs] if isinstance(inputs, torch.Tensor) else inputs
        torch.save(xm._maybe_convert_to_cpu([it.detach() for it in tensors]), folder / str(xr.global_ordinal()))
        barrier.wait()
        everyone = [torch.load(folder / str(rank)) for rank in range(count)]
        barrier.wait()
        if len({tuple((it.shape, it.dtype) for it in theirs) for theirs in everyone}) > 1:
            time.sleep(300)  # chips that have entered different collectives wait for each other
        totals = [torch.stack(parts).sum(0, dtype=parts[0].dtype) for parts in zip(*everyone, strict=True)]
        totals = [(total if scale == 1 else total * scale).to(tensors[0].device) for total in totals]
        if isinstance(inputs, torch.Tensor):
            return totals[0]
        with torch.no_grad():
            for tensor, total in zip(tensors, totals, strict=True):
                tensor.copy_(total)
        return inputs

    xm.all_reduce = all_reduce


def one_process_per_replica(count):
    """Have torch_xla launch as from TPU v4 on. The CPU client thinks each process alone, so it is told its rank."""

    class Chips(plugins.DevicePlugin):
        def physical_chip_count(self):
            return count

        def configure_multiprocess(self, local_rank, local_world_size):
            os.environ["CPU_NUM_DEVICES"] = "1"
            xr._WORLD_SIZE, xr._ORDINAL = count, local_rank
            torch_xla._XLAC._xla_get_device_ordinal = lambda device: local_rank
            everyone_has_a_rank.wait()  # or the pool could hand one process two ranks in turn

    everyone_has_a_rank = multiprocessing.get_context("fork").Barrier(count, timeout=300)
    plugins.default, plugins.using_dynamic_plugins = Chips, lambda: True
