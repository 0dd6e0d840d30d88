"""The part of `fulmen verify` that runs inside the user's program: it notes a checksum of each part of each step."""

from __future__ import annotations

import json
import os
import signal
import zlib
from typing import TYPE_CHECKING, Any

import torch

from fulmen._torch.private import is_dtensor
from fulmen.core.callback import Callback
from fulmen.loggers.logger import DummyLogger
from fulmen.storage.checkpoint_io import wait_for_writes
from fulmen.utilities.apply_func import leaves

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

PROBE_VARIABLE = "FULMEN_VERIFY"  # JSON: `folder`, `batches`, and optionally `devices`, `save_after` or `resume`


def _checksum(data: Any) -> int:
    value = 0
    for item in leaves(data, (torch.Tensor, int, float, str)):
        if isinstance(item, torch.Tensor) and not torch.nn.parameter.is_lazy(item):
            tensor = (item.to_local() if is_dtensor(item) else item).detach().cpu().to_dense()  # type: ignore[attr-defined]
            value = zlib.crc32(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data, value)
        else:
            value = zlib.crc32(repr(item).encode(), value)
    return value


class Probe(Callback):
    """Ends the process with the fit, so that nothing after it overwrites a result of the user's."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan, self.batches, self.step = plan, 0, 0

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self.batches}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.batches = state_dict["batches"]

    def _note(self, trainer: Trainer, part: str, data: Any) -> None:
        with open(os.path.join(self.plan["folder"], f"trace-{trainer.global_rank}.jsonl"), "a") as file:
            print(json.dumps([self.batches, self.step, part, _checksum(data)]), file=file)

    def _note_state(self, trainer: Trainer) -> None:
        module, self.step = trainer.lightning_module, trainer.global_step
        self._note(trainer, "the weights before", list(module.parameters()))
        self._note(trainer, "the optimizer's state before", [list(it.state.values()) for it in trainer.optimizers])
        rates = [[group.get("lr") for group in it.param_groups] for it in trainer.optimizers]
        self._note(trainer, "the learning rate of", rates)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self.batches >= self.plan["batches"]:
            self.on_train_end(trainer, pl_module)
        if self.batches == self.plan.get("save_after", -2) + 1:  # one batch is trained and lost, as in a real kill
            self._leave(trainer, "killed")
        self._note_state(trainer)
        self._note(trainer, "the batch of", batch)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._note(trainer, "the loss of", outputs.get("loss") if isinstance(outputs, dict) else None)
        self._count(trainer)

    def _count(self, trainer: Trainer) -> None:
        self.batches += 1
        if self.batches == self.plan.get("save_after"):
            trainer.save_checkpoint(os.path.join(self.plan["folder"], "probe.ckpt"))
            wait_for_writes(trainer.strategy.checkpoint_io)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._note_state(trainer)
        self._leave(trainer, "ended")

    def _leave(self, trainer: Trainer, how: str) -> None:
        trainer.strategy.barrier("fulmen verify")
        with open(os.path.join(self.plan["folder"], how), "w"):
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


class UpdateProbe(Probe):
    """For runs on different numbers of processes, whose ranks see different batches. It counts updates instead."""

    _began_at: int | None = None  # the step at which the present update began

    def _note(self, trainer: Trainer, part: str, data: Any) -> None:
        if trainer.is_global_zero and part != "the batch of":
            super()._note(trainer, part, data)

    def _note_state(self, trainer: Trainer) -> None:
        super()._note_state(trainer)
        self._note(trainer, "the buffers before", list(trainer.lightning_module.buffers()))

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.world_size != self.plan["devices"]:
            raise RuntimeError(f"The program's strategy fixes its own {trainer.world_size} devices. Leave them open.")

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step != self._began_at:
            self._began_at = trainer.global_step
            super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step != self._began_at:
            self._count(trainer)


def planned_devices(devices: Any) -> Any:
    """The number that `fulmen verify --devices` asks for, in the place of the program's own."""
    return json.loads(os.environ.get(PROBE_VARIABLE, "{}")).get("devices", devices)


def attach_probe(trainer: Trainer, ckpt_path: Any, restore: Any) -> tuple[Any, Any]:
    """Send the Trainer's files to the probe's folder, and return the `ckpt_path` and `restore` to fit with."""
    plan = json.loads(os.environ[PROBE_VARIABLE])
    trainer._default_root_dir = os.path.join(plan["folder"], "root")
    trainer.loggers = [DummyLogger() for _ in trainer.loggers]
    for index, saver in enumerate(trainer.checkpoint_callbacks):
        vars(saver)["dirpath"] = os.path.join(plan["folder"], f"checkpoints-{index}")
    probe = UpdateProbe(plan) if "devices" in plan else Probe(plan)
    trainer.callbacks = [probe, *(it for it in trainer.callbacks if not isinstance(it, Probe))]
    return (plan["resume"], None) if "resume" in plan else (ckpt_path, restore)
