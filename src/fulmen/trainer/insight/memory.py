"""How much memory this process uses, and whether that grows with each step. Nothing here waits for a device."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import sys
from collections import deque

import torch

from fulmen.history import text

_STRETCHES, _LEAST_BATCHES, _LEAST_GROWTH = 4, 10, 100 * 2**20


def used(device: torch.device) -> dict[str, int]:
    """Bytes. The host's are known on Linux, and leave out mapped files, which the system takes back when it must."""
    found = {"device": torch.cuda.memory_allocated(device)} if device.type == "cuda" else {}
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, mapped, *_ = file.read(200).split()
        found["host"] = (int(resident) - int(mapped)) * mmap.PAGESIZE
    return found


def peak(device: torch.device) -> dict[str, int]:
    """Bytes, since the process began."""
    found = {"device": torch.cuda.max_memory_allocated(device)} if device.type == "cuda" else {}
    if sys.platform != "win32":
        import resource

        found["host"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return found


class Growth:
    """Looks at the memory ever more seldom, so that it costs nothing in a long run and still finds a slow leak."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.due_at = device, _LEAST_BATCHES
        self._samples = deque([(0, used(device))], maxlen=_STRETCHES + 1)

    def look(self, batches: int) -> str:
        """What to tell the user, if the memory has grown at an even pace over the latest stretches."""
        samples, self.due_at = self._samples, batches + max(_LEAST_BATCHES, batches // 8)
        samples.append((batches, used(self.device)))
        for place in samples[-1][1] if len(samples) > _STRETCHES else ():
            points = [(at, memory.get(place, 0)) for at, memory in samples]
            paces = [(new - old) / (end - start) for (start, old), (end, new) in itertools.pairwise(points)]
            growth, span = points[-1][1] - points[0][1], batches - points[0][0]
            if growth >= _LEAST_GROWTH and max(paces) <= 2 * min(paces):
                return (
                    f"Memory {'on the GPU' if place == 'device' else 'on the host'} grows with each step: by"
                    f" {text.size(growth)} in the last {span} batches. Look for a list that keeps outputs or losses,"
                    " and keep `.item()` or `.detach()` of them instead, or clear it."
                )
        return ""
