"""The checks of `fulmen doctor`. This is an ordinary training script, so each rank runs it."""

import json
import os
import pathlib
import platform
import sys
import tempfile
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from fulmen.callbacks import ModelCheckpoint
from fulmen.core.module import LightningModule
from fulmen.fabric.fabric import Fabric
from fulmen.runtime.strategies.parallel import default_backend
from fulmen.trainer.trainer import Trainer
from fulmen.utilities.rank_zero import rank_zero_only

_STEPS, _ROWS_FOR_A_RANK = 8, 4
_TOLERANCE = 0.01  # of the weights, as TPUs and some GPUs multiply float32 matrices in fewer bits


class _Tiny(LightningModule):
    def __init__(self, ranks: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8))
        self.rows: Any = torch.randn(_STEPS * _ROWS_FOR_A_RANK * ranks, 8)

    def training_step(self, batch: Any, batch_idx: int) -> Any:  # type: ignore[override]
        return (self.net(batch) - batch.flip(1)).square().mean()

    def train_dataloader(self) -> Any:
        sampler: Any = DistributedSampler(self.rows, self.trainer.world_size, self.global_rank, shuffle=False)
        return DataLoader(self.rows, _ROWS_FOR_A_RANK, sampler=sampler)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.5)


class _Checkup:
    """Notes each step before it begins, for the doctor to name if this process does not get through it."""

    def __init__(self, notes: pathlib.Path, options: dict[str, Any]) -> None:
        self.notes, self.parent_folder = notes, options["folder"]
        self.is_doctors_child = os.getppid() == options["doctor"]
        self.hardware = {name: options[name] for name in ("accelerator", "devices", "num_nodes")}

    def begin(self, step: str) -> None:
        if self.is_doctors_child:  # the ranks that it starts itself lag behind, and would note earlier steps
            (self.notes / "step").write_text(step)

    def run(self) -> None:
        self.begin("choose the devices")
        fabric = Fabric(**self.hardware)
        _describe(fabric.strategy)

        self.begin("connect the ranks")
        folder, ranks = fabric.launch(self.connect)

        self.begin("train and save")
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=_STEPS // 2, save_top_k=-1)
        trained = self.fit(ranks, folder, callbacks=[saver])
        if not (error := _distance(trained, _by_hand(ranks))) <= _TOLERANCE:
            sys.exit(f"The trained weights differ from those of plain PyTorch on the CPU by {error:.2g}.")
        _say("Training", f"ok, {_STEPS} steps, within {error:.0e} of plain PyTorch on the CPU")

        self.begin("resume")
        path = os.path.join(folder, f"step={_STEPS // 2}.ckpt")
        if error := _distance(self.fit(ranks, folder, path, enable_checkpointing=False), trained):
            sys.exit(f"The resumed run's weights differ from the unbroken one's by {error:.2g}.")
        _say("Resuming", "ok, bit for bit")

    def connect(self, fabric: Fabric) -> tuple[str, int]:
        """Returns a new folder that all ranks see, and their number."""
        ranks, hosts = fabric.world_size, fabric.gather_objects(platform.node())
        total = float(fabric.all_reduce(torch.tensor(fabric.global_rank + 1.0, device=fabric.device), reduce_op="sum"))
        if total != ranks * (ranks + 1) / 2:
            raise RuntimeError(f"The sum of 1 to {ranks} over the ranks came out as {total}.")
        _say("Ranks", f"ok, {ranks} on {', '.join(dict.fromkeys(hosts))}")

        self.begin(f"write to {os.path.abspath(self.parent_folder)}")
        folder = None
        if fabric.is_global_zero:
            folder = os.path.abspath(tempfile.mkdtemp(prefix="fulmen-doctor-", dir=self.parent_folder))
            (self.notes / "folder").write_text(folder)
        folder = fabric.broadcast(folder)
        seen = fabric.gather_objects(os.path.isdir(folder) and os.path.samefile(self.parent_folder, f"{folder}/.."))
        if blind := dict.fromkeys(host for host, sees in zip(hosts, seen, strict=True) if not sees):
            sys.exit(f"{', '.join(blind)} cannot see rank 0's folder, so could not resume. Give a shared --folder.")
        return folder, ranks

    def fit(self, ranks: int, folder: str, ckpt_path: str | None = None, **flags: Any) -> _Tiny:
        quiet: Any = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        trainer = Trainer(**self.hardware, **quiet, **flags, max_epochs=1, default_root_dir=folder)
        trainer.fit(module := _Tiny(ranks), ckpt_path=ckpt_path)
        return module


@rank_zero_only
def _say(topic: str, text: str) -> None:
    print(f"{topic:<12} {text}", flush=True)


def _describe(strategy: Any) -> None:
    devices, environment = strategy.parallel_devices, strategy.cluster_environment
    _say("Devices", ", ".join(map(_device_name, devices)))
    if torch.version.cuda and not torch.cuda.device_count():
        _say("", f"torch is built for CUDA {torch.version.cuda}, and finds no GPU or no driver")
    elif not torch.cuda.device_count():
        _say("", "this build of torch has no CUDA")
    cluster = type(environment).__name__ if environment else "none"
    _say("Cluster", f"{cluster}, {strategy.num_nodes} x {len(devices)} ranks")
    backend = "none" if strategy.world_size == 1 else "XLA" if devices[0].type == "xla" else default_backend(devices[0])
    if backend == "nccl":
        backend += f" {'.'.join(map(str, torch.cuda.nccl.version()))}"
    _say("Strategy", f"{type(strategy).__name__}, backend {backend}")


def _device_name(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    properties = torch.cuda.get_device_properties(device)
    return f"{device} ({properties.name}, {properties.total_memory / 2**30:.0f} GiB)"


def _by_hand(ranks: int) -> _Tiny:
    module = _Tiny(ranks)
    optimizer = module.configure_optimizers()
    for index, batch in enumerate(module.rows.chunk(_STEPS)):
        optimizer.zero_grad()
        module.training_step(batch, index).backward()
        optimizer.step()
    return module


def _distance(first: _Tiny, second: _Tiny) -> float:
    vectors = [torch.nn.utils.parameters_to_vector(module.parameters()).detach() for module in (first, second)]
    return float((vectors[0] - vectors[1]).abs().max())


if __name__ == "__main__":
    _Checkup(pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])).run()
