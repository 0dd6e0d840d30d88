"""Collectives among XLA replicas, all made of all-reduces of a few fixed shapes."""

import pickle
import struct
from typing import Any

import torch
from torch import Tensor

from fulmen.runtime.ranks.control import RankDisagreementError
from fulmen.runtime.xla import backend
from fulmen.runtime.xla.plugins import to_host

_TAG_BYTES, _INLINE_BYTES = 120, 1920
_FRAME = struct.Struct(f"<Q{_TAG_BYTES}s{_INLINE_BYTES}s")  # payload size, tag, payload if it fits


def _exchange_bytes(mine: bytes, size: int) -> list[bytes]:
    place = backend.place()
    rows = torch.zeros(place.world_size, size // 4, dtype=torch.int32, device="cpu")
    rows[place.global_rank] = torch.frombuffer(bytearray(mine.ljust(size, b"\0")), dtype=torch.int32)
    rows = rows.to(backend.take_device())
    backend.sum_over_replicas([rows])
    backend.end_graph()
    return [row.numpy().tobytes() for row in rows.cpu()]


def exchange(obj: Any, tag: str) -> list[Any]:
    """Every replica's object. Sizes are rounded up, as `xm.rendezvous` would compile anew for each one."""
    backend.end_graph()
    payload = pickle.dumps(to_host(obj), pickle.HIGHEST_PROTOCOL)
    frames = _exchange_bytes(_FRAME.pack(len(payload), tag.encode(), payload), _FRAME.size)
    sizes, tags, payloads = zip(*map(_FRAME.unpack, frames), strict=True)
    if len(set(tags)) > 1:
        names = (tag.rstrip(b"\0").decode(errors="replace") for tag in tags)
        places = "; ".join(f"rank {rank} is in {name}" for rank, name in enumerate(names))
        raise RankDisagreementError(f"The replicas disagree: {places}. All must call the same collectives, in order.")
    if max(sizes) > _INLINE_BYTES:
        payloads = tuple(_exchange_bytes(payload, 1 << max(sizes).bit_length()))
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
        return backend.concatenate_replicas(summable.unsqueeze(0)).to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone()
        backend.sum_over_replicas([total])
        return total[backend.place().global_rank]


@torch.no_grad()
def copy_from_first(tensors: list[Tensor]) -> None:
    """Overwrite tensors with those of rank 0."""
    if tensors:
        is_first = torch.tensor([backend.place().global_rank == 0], device="cpu").to(tensors[0].device)[0]
        parts = [torch.where(is_first, it.int() if it.dtype == torch.bool else it, 0) for it in tensors]
        backend.sum_over_replicas(parts)
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part)
        backend.end_graph()
