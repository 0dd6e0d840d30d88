"""Ending a run when its loss jumps."""

from __future__ import annotations

import json
import math
import os
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from fulmen.core.callback import Callback
from fulmen.storage import files
from fulmen.utilities.exceptions import check_choice


class TrainingSpikeException(RuntimeError):
    """The loss jumped at batch `batch_idx`."""

    def __init__(self, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(batch_idx, *args, **kwargs)

    def __str__(self) -> str:
        return f"The loss spiked at batch {self.args[0]}."


class SpikeDetection(Callback):
    """Raises `TrainingSpikeException` when the loss is worse than the mean of the last `window` by both tolerances.

    `atol` is absolute and `rtol` a multiple of that mean; None drops one. Each epoch's first `warmup` batches pass.
    With `finite_only`, NaN and infinity are spikes too. The batch and the one before are listed in a JSON file.
    """

    def __init__(
        self,
        mode: str = "min",
        window: int = 10,
        warmup: int = 1,
        atol: float | None = None,
        rtol: float | None = 2.0,
        exclude_batches_path: str | os.PathLike | None = None,
        finite_only: bool = True,
    ) -> None:
        super().__init__()
        check_choice("mode", mode, ("min", "max"), ValueError)
        if window < 1:
            raise ValueError(f"`window` must be 1 or more, not {window}.")
        self.mode = mode
        self.warmup = warmup
        self.atol = atol
        self.rtol = rtol
        self.exclude_batches_path = exclude_batches_path
        self.finite_only = finite_only
        self.last_val = 0.0
        self.bad_batches: list[int] = []
        self._recent: deque[float] = deque(maxlen=window)

    def on_train_batch_end(
        self,
        trainer: Any = None,
        pl_module: Any = None,
        outputs: Any = None,
        batch: Any = None,
        batch_idx: Any = None,
        *,
        fabric: Any = None,
        loss: Any = None,
    ) -> None:
        """Check one batch. Fabric programs call this with `(fabric, loss, batch, batch_idx)`."""
        if trainer is not None and not isinstance(pl_module, torch.nn.Module):
            fabric, loss = trainer, pl_module if loss is None else loss
            batch_idx = batch if batch_idx is None else batch_idx
        elif fabric is None:
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        runner = fabric or trainer
        if self.exclude_batches_path is None:
            self.exclude_batches_path = os.getcwd() if fabric else trainer.default_root_dir
        if not str(self.exclude_batches_path).endswith(".json"):
            self.exclude_batches_path = os.path.join(self.exclude_batches_path, "skip_batches.json")
        value = float(loss.detach()) if isinstance(loss, torch.Tensor) else loss
        has_value = isinstance(value, float | int)  # a skipped step has none, but still joins the vote
        spiked = has_value and batch_idx >= self.warmup and self._is_spike(value)
        if runner.strategy.reduce_boolean_decision(spiked, all=False):
            self._handle_spike(runner, batch_idx)
        elif has_value and math.isfinite(value):
            self._recent.append(value)
            self.last_val = value

    def _is_spike(self, loss: float) -> bool:
        if not math.isfinite(loss):
            return self.finite_only
        if not self._recent:
            return False
        mean = sum(self._recent) / len(self._recent)
        worse_by = loss - mean if self.mode == "min" else mean - loss
        return worse_by > 0 and worse_by >= max(self.atol or 0, abs((self.rtol or 0) * mean))

    def _handle_spike(self, fabric: Any, batch_idx: int) -> None:
        self.bad_batches += [batch_idx - 1, batch_idx]  # the earlier batch may have harmed the weights
        if fabric.global_rank == 0:
            with files.atomic_write(str(self.exclude_batches_path)) as file:
                file.write(json.dumps(self.bad_batches).encode())
        fabric.strategy.barrier()  # no rank may end the job before the file is there
        raise TrainingSpikeException(batch_idx)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "running_mean" in state:  # pickled by Lightning, whose window is a torchmetrics object
            self._recent = deque(maxlen=vars(self).pop("running_mean").window)

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("last_val", "mode", "warmup", "atol", "rtol", "bad_batches")}
        path = self.exclude_batches_path and os.fspath(self.exclude_batches_path)
        return {**state, "bad_batches_path": path, "running": {}, "mean": {}, "fulmen": list(self._recent)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_val = state_dict["last_val"]  # the settings stay those that the user has just given
        self.bad_batches = list(state_dict["bad_batches"])
        self.exclude_batches_path = state_dict["bad_batches_path"]
        self._recent = deque(state_dict.get("fulmen", ()), self._recent.maxlen)
