"""Sending large tensors to the first rank alone, so that no other rank's memory grows with the number of ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen.runtime.ranks.transport import device_for_backend

_CHUNK_BYTES = 8 * 2**20  # NCCL needs room on the first rank's device for one chunk from each rank


def gather_on_first(
    tensors: dict[str, Tensor], exchange: Callable[[Any, str], list[Any]], device: torch.device
) -> list[dict[str, Tensor] | None]:
    """Each rank's host tensors on the first rank. Another rank gets its own, and None in the other places.

    The ranks may differ in the names, shapes and dtypes that they have.
    """
    rank, device = dist.get_rank(), device_for_backend(device)
    sparse = {name: it for name, it in tensors.items() if it.layout is not torch.strided}  # small: they go whole
    dense = {name: it.contiguous() for name, it in tensors.items() if name not in sparse}
    offers = exchange(({name: (it.shape, it.dtype) for name, it in dense.items()}, sparse), "saving gradients")
    layouts = [layout for layout, _ in offers]
    received = [
        {name: torch.empty(shape, dtype=dtype, device="cpu") for name, (shape, dtype) in layout.items()}
        for layout in (layouts[1:] if rank == 0 else ())
    ]
    for name in dict.fromkeys(name for layout in layouts[1:] for name in layout):
        size = max(it[name][0].numel() * it[name][1].itemsize for it in layouts[1:] if name in it)
        for start in range(0, size, _CHUNK_BYTES):
            chunk = torch.empty(min(_CHUNK_BYTES, size - start), dtype=torch.uint8, device=device)
            mine = _chunk_of(dense.get(name) if rank else None, start)
            chunk[: len(mine)] = mine
            chunks = [torch.empty_like(chunk) for _ in layouts] if rank == 0 else None
            dist.gather(chunk, chunks, dst=0)
            for theirs, arrived in zip(received, (chunks or [])[1:], strict=True):
                target = _chunk_of(theirs.get(name), start)
                target.copy_(arrived[: len(target)])
    if rank:
        return [tensors if other == rank else None for other in range(len(offers))]
    return [tensors, *(theirs | whole for theirs, (_, whole) in zip(received, offers[1:], strict=True))]


def _chunk_of(tensor: Tensor | None, start: int) -> Tensor:
    """A view of up to one chunk of a tensor's bytes."""
    if tensor is None or not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return tensor.view(-1).view(torch.uint8)[start : start + _CHUNK_BYTES]
