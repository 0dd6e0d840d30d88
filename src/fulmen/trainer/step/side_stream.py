"""Copying the next batch to a GPU while the current step computes, for `PL_INTER_BATCH_PARALLELISM=1`."""

from collections.abc import Callable
from typing import Any

import torch

from fulmen.utilities.apply_func import move_data_to_device


class SideStreamCopy:
    """Copies batches on a CUDA stream of its own. It never looks inside one, so any batch that can be moved is safe."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)

    def begin(self, batch: Any) -> Callable[[], Any]:
        """Start the copy. Calling the result hands the batch to the current stream."""
        # The copy may get the memory of an earlier batch, so it waits for the steps that are queued already.
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            moved = move_data_to_device(batch, self.device)
        copied = self.stream.record_event()

        def finish() -> Any:
            torch.cuda.current_stream(self.device).wait_event(copied)
            return moved

        return finish
