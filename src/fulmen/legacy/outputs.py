"""Keeping the outputs of an epoch's steps for a `*_epoch_end` hook."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import Tensor

from fulmen.legacy.end_hooks import EndHooks
from fulmen.storage.values import host_copy, is_storable
from fulmen.utilities.apply_func import apply_to_collection, move_data_to_device
from fulmen.utilities.exceptions import MisconfigurationException


class EpochOutputs:
    """A loop's `listener`. One exists only where the module has the hook, so that nothing is kept in vain."""

    def __init__(self, loop: Any, stage: str, end_hooks: EndHooks, to_cpu: bool) -> None:
        self.loop, self.stage, self.end_hooks, self.to_cpu = loop, stage, end_hooks, to_cpu
        self.outputs: defaultdict[int, list[Any]] = defaultdict(list)

    def collect(self, output: Any, loader_idx: int = 0) -> None:
        outputs = self.outputs[loader_idx]
        if (
            output is None
            or (self.stage == "training" and not output)
            or f"{self.stage}_epoch_end" not in self.end_hooks
        ):
            return
        if self.stage == "training":  # a graph kept for each batch would fill the memory
            output = apply_to_collection(output, Tensor, Tensor.detach)
        outputs.append(move_data_to_device(output, "cpu") if self.to_cpu else output)

    def end_epoch(self) -> None:
        outputs, self.outputs = self.outputs, defaultdict(list)
        if self.stage == "training" and not outputs:  # resumed after the last batch, with nothing to show for it
            return
        loaders = 1 if self.stage == "training" else self.loop.trainer._active_loop.num_dataloaders
        by_loader = [outputs[index] for index in range(loaders)]
        if self.stage == "training" and len(by_loader[0]) == 1 and isinstance(by_loader[0][0], list):
            by_loader = by_loader[0]  # 1.9 drops the level of batches when there is only one
        result = self.end_hooks.call(f"{self.stage}_epoch_end", by_loader if loaders > 1 else by_loader[0])
        if result is not None and self.stage == "training":
            raise MisconfigurationException("`training_epoch_end` must return None. Report values with `self.log`.")

    def state_dict(self) -> dict[str, Any]:
        outputs = host_copy(self.outputs.get(0, []))
        return {"outputs": outputs if is_storable(outputs) else None}

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns the reasons, if any, why the resumed epoch is not exact."""
        if state["outputs"] is None:
            return ["`training_epoch_end` misses the epoch's earlier outputs, which were not all tensors and numbers"]
        self.outputs = defaultdict(list, {0: state["outputs"]})
        return []
