"""How bytes get from every rank to every other: small ones through the store, large ones on the process group.

The store is where the ranks met, so a job that can start at all can reach it. No other backend or port is needed.
"""

import contextlib
import secrets
import struct
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_HEADER = struct.Struct("<II")  # the sender's rank, and the size of its message
_PIECE_BYTES = 32 * 2**20  # the most device memory that a large message takes at a time
_ALL, _ABANDONED = "all", "abandoned"


def device_for_backend(device: torch.device, group: Any = None) -> torch.device:
    """Where host data must be for a group's collectives: on the host, unless the backend, like NCCL, needs `device`."""
    return torch.device("cpu") if "cpu:" in dist.get_backend_config(group) else device


def fresh_namespace(store: Any, rank: int, world_size: int, timeout: timedelta) -> Any:
    """A part of the store that is the same on all ranks, and that no earlier start of the job has written to.

    torchrun's store keeps its keys over a restart, and its agents count restarts differently. So each rank asks
    with a random word of its own, and rank 0 answers every word that it finds until all ranks have confirmed.
    """
    word = secrets.token_hex(8)
    if rank > 0:
        store.set(f"fulmen/asks/{rank}", word)
        name = store.get(f"fulmen/answer/{word}").decode()
        store.add(f"fulmen/{name}/confirmed", 1)
        return dist.PrefixStore(name, store)
    asks, answered = [f"fulmen/asks/{other}" for other in range(1, world_size)], set[bytes]()
    deadline = time.monotonic() + timeout.total_seconds()
    while (confirmed := 1 + store.add(f"fulmen/{word}/confirmed", 0)) < world_size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Only {confirmed} of {world_size} ranks joined within {timeout}. Did all nodes start?")
        for theirs in set(store.multi_get(asks)) - answered:
            store.set(f"fulmen/answer/{theirs.decode()}", word)
            answered.add(theirs)
        time.sleep(0.005)
    return dist.PrefixStore(word, store)


def gather_in_store(store: Any, number: int, rank: int, world_size: int, message: bytes) -> list[bytes]:
    """Every rank's message in the exchange with this number. Raises a RuntimeError if it is abandoned."""
    messages, count, sent, read = (f"{number}/{name}" for name in ("messages", "count", "sent", "read"))
    store.append(messages, _HEADER.pack(rank, len(message)) + message)
    if store.add(count, 1) == world_size:
        store.set(sent, _ALL)
    verdict, data = store.multi_get([sent, messages])  # waits for both keys
    if verdict.decode() != _ALL:
        raise RuntimeError("The exchange was abandoned.")
    if store.add(count, 1) == 2 * world_size:
        store.set(read, _ALL)
    # The store may live in rank 0's process, which could exit next. So it goes on only when all have read.
    if rank == 0 and store.get(read).decode() == _ALL:
        for key in (messages, count, sent, read):
            store.delete_key(key)
    gathered, offset = [b""] * world_size, 0
    while offset < len(data):
        sender, size = _HEADER.unpack_from(data, offset)
        offset += _HEADER.size + size
        gathered[sender] = data[offset - size : offset]
    return gathered


def abandon(store: Any, number: int, after_failure: bool) -> None:
    """Release the ranks that wait in an exchange for one that has left. One that all have entered still ends well."""
    with contextlib.suppress(RuntimeError):  # if the store has gone, that has released them
        store.compare_set(f"{number}/sent", "", _ABANDONED)
        if after_failure:  # the rank may have failed between sending and reading
            store.compare_set(f"{number}/read", "", _ABANDONED)


def gather_on_group(message: bytes, device: torch.device, sizes: list[int] | None = None) -> list[Any]:
    """Every rank's message, through the default process group. Give `sizes` if the ranks know them already."""
    device = device_for_backend(device)
    with torch.inference_mode(False):  # gloo's threads could not write to an inference tensor
        if sizes is None:
            size = torch.tensor([len(message)], device=device)
            all_sizes = size.new_empty(dist.get_world_size(), 1)
            dist.all_gather(list(all_sizes), size)
            sizes = all_sizes.flatten().tolist()
        gathered = [bytearray(message if rank == dist.get_rank() else size) for rank, size in enumerate(sizes)]
        # Gathering pads every message to the largest, which would multiply the bytes of a lone sender's.
        share = _gather_pieces if 2 * sum(sizes) > max(sizes) * len(sizes) else _broadcast_pieces
        share([_view(data) for data in gathered], device)
    return gathered


def _view(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8, device="cpu")


def _broadcast_pieces(messages: list[torch.Tensor], device: torch.device) -> None:
    for sender, message in enumerate(messages):
        for piece in message.split(_PIECE_BYTES) if len(message) else ():
            travelling = piece.to(device)
            dist.broadcast(travelling, sender)
            piece.copy_(travelling)


def _gather_pieces(messages: list[torch.Tensor], device: torch.device) -> None:
    width = _PIECE_BYTES // len(messages)
    for start in range(0, max(map(len, messages)), width):
        pieces = [message[start : start + width] for message in messages]
        mine, longest = pieces[dist.get_rank()], max(map(len, pieces))
        rows = torch.empty(len(pieces), longest, dtype=torch.uint8, device=device)
        dist.all_gather(list(rows), torch.nn.functional.pad(mine, (0, longest - len(mine))).to(device))
        for piece, row in zip(pieces, rows.cpu(), strict=True):
            piece.copy_(row[: len(piece)])
