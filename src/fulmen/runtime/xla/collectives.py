"""Collectives among XLA replicas, all made of all-reduces of a few fixed shapes."""

import pickle
import struct
from typing import Any

import torch
from torch import Tensor

from fulmen.runtime.ranks.control import RankDisagreementError
from fulmen.runtime.xla import backend
from fulmen.runtime.xla.ledger import own_ledger
from fulmen.runtime.xla.plugins import to_host

_TAG_BYTES, _INLINE_BYTES = 120, 1920
_FRAME = struct.Struct(f"<QI{_TAG_BYTES}s{_INLINE_BYTES}s")  # payload size, ledger's checksum, tag, payload if it fits


def sum_over_replicas(tensors: list[Tensor], what: str, scale: float = 1.0, names: Any = None) -> None:
    """Trace an all-reduce, in place, and enter it in the ledger. `names` tell tensors of equal shapes apart."""
    own_ledger().add(what, names or [(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
    backend.sum_over_replicas(tensors, scale)


def _exchange_bytes(mine: bytes, size: int, tag: str) -> list[bytes]:
    place = backend.place()
    rows = torch.zeros(place.world_size, size // 4, dtype=torch.int32, device="cpu")
    rows[place.global_rank] = torch.frombuffer(bytearray(mine.ljust(size, b"\0")), dtype=torch.int32)
    rows = rows.to(backend.take_device())
    sum_over_replicas([rows], tag)
    backend.end_graph()
    return [row.numpy().tobytes() for row in rows.cpu()]


def exchange(obj: Any, tag: str) -> list[Any]:
    """Every replica's object. Sizes are rounded up, as `xm.rendezvous` would compile anew for each one."""
    backend.end_graph()
    payload = pickle.dumps(to_host(obj), pickle.HIGHEST_PROTOCOL)
    frames = _exchange_bytes(_FRAME.pack(len(payload), own_ledger().checksum, tag.encode(), payload), _FRAME.size, tag)
    sizes, checksums, tags, payloads = zip(*map(_FRAME.unpack, frames), strict=True)
    if len(set(tags)) > 1:
        names = (tag.rstrip(b"\0").decode(errors="replace") for tag in tags)
        places = "; ".join(f"rank {rank} is in {name}" for rank, name in enumerate(names))
        raise RankDisagreementError(f"The replicas disagree: {places}. All must call the same collectives, in order.")
    if len(set(checksums)) > 1:  # tensors of equal shapes have paired up, so nobody waited, but the sums are wrong
        raise RankDisagreementError(
            f"Before {tag}, the replicas have summed tensors that do not belong together. In each step, all must use "
            "the same parameters and call the same collectives."
        )
    if max(sizes) > _INLINE_BYTES:
        payloads = tuple(_exchange_bytes(payload, 1 << max(sizes).bit_length(), tag))
    rank = backend.place().global_rank
    return [obj if index == rank else pickle.loads(data) for index, data in enumerate(payloads)]


def gather_ragged(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """Every replica's tensor, whatever their shapes. torchmetrics passes a `group`, which is always None here."""
    return [part.to(tensor.device) for part in exchange(tensor.detach(), "gather_ragged()")]


class AllGather(torch.autograd.Function):
    """Stacks the replicas' tensors. Each one's gradient is the sum of what all replicas find for it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        summable = tensor.int() if tensor.dtype == torch.bool else tensor
        own_ledger().add("all_gather()", ("gather", tuple(tensor.shape), tensor.dtype))
        return backend.concatenate_replicas(summable.unsqueeze(0)).to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone()
        sum_over_replicas([total], "the backward pass of all_gather()")
        return total[backend.place().global_rank]


@torch.no_grad()
def copy_from_first(tensors: list[Tensor]) -> None:
    """Overwrite tensors with those of rank 0."""
    if tensors:
        is_first = torch.tensor([backend.place().global_rank == 0], device="cpu").to(tensors[0].device)[0]
        parts = [torch.where(is_first, it.int() if it.dtype == torch.bool else it, 0) for it in tensors]
        sum_over_replicas(parts, "copying the first replica's weights or buffers")
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part)
        backend.end_graph()
