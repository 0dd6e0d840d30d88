"""What each rank is doing, and what proves that two of them can never meet again."""

import contextlib
import dataclasses
import itertools
import os
from types import FrameType

import torch
import torch.distributed as dist

import fulmen
from fulmen._torch.private import collectives_issued, gloo_collective_totals

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(fulmen.__file__) + os.sep
# Our shortcut for `backward` enters the autograd engine with no frame of torch's in between.
_CALLERS_OF_THE_ENGINE = (f"{_TORCH}autograd{os.sep}", f"{_OURS}_torch{os.sep}")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")
_MOST_RANKS_NAMED = 8
BACKWARD = "the gradient exchange of backward()"


@dataclasses.dataclass
class Record:
    """How far one rank has come."""

    rank: int
    calls: int = 0  # our exchanges that it has entered
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # torch's operations since then, by group
    totals: dict[str, int] = dataclasses.field(default_factory=dict)  # see `collective_totals`; only once it stalls
    waiting: str | None = None  # the tag of the exchange that it is in
    meeting: str | None = None
    blocked: str | None = None  # what it has been stuck in for a while
    where: str = ""  # its line of the program, if it is blocked or far slower than usual
    left: bool = False
    died: bool = False  # it left without a farewell, so nothing else in the record is known
    error: str | None = None

    def is_ahead_of(self, other: "Record") -> bool:
        """Whether this rank seems to have issued a collective that the other has not. It may be a `send` or `recv`."""
        return _exceeds(self.counts, other.counts)

    def waits_in_vain_for(self, other: "Record") -> bool:
        """Whether this rank has begun something that the other has left without, or has passed by for an exchange."""
        if self.waiting:
            return other.left and other.calls == self.calls - 1 and not other.waiting
        # A record from before or after another exchange is only out of date.
        finished = other.calls - 1 if other.waiting else other.calls
        is_held_up = other.left or (other.waiting and other.blocked)
        return bool(is_held_up) and finished == self.calls and _exceeds(self.totals, other.totals)

    def __str__(self) -> str:
        doing = "has reached the end of the program" if self.left else f"waits in {self.blocked or self.waiting}"
        cause = f", after it failed with {self.error}" if self.error else ""
        return f"rank {self.rank} {doing}{self.where and ', at '}{self.where}{cause}"


def _exceeds(counts: dict[str, int], others: dict[str, int]) -> bool:
    return any(count > others.get(group, count) for group, count in counts.items())


def collective_counts() -> dict[str, int]:
    """The operations issued so far in each process group, users' own included. Gloo also counts `send` and `recv`."""
    return {name: count for _, name, count in collectives_issued()}


def collective_totals() -> dict[str, int]:
    """The collectives alone, for the groups where that is known. Slower, but ranks that agree have the same totals."""
    on_gloo, totals = gloo_collective_totals(), {}
    for group, name, count in collectives_issued():
        with contextlib.suppress(KeyError, ValueError):  # unknown, or the group has just been destroyed
            totals[name] = count if count == 0 or dist.get_backend(group) == "nccl" else on_gloo[name]
    return totals


def users_line(frame: FrameType | None) -> str:
    """The innermost line of a stack that belongs to the program, not to a library under it."""
    while frame is not None:
        file = frame.f_code.co_filename
        standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
        if not standard and not file.startswith((_TORCH, _OURS, "<frozen")):
            return f"{file}:{frame.f_lineno} in {frame.f_code.co_name}"
        frame = frame.f_back
    return ""


def blocking_call(frame: FrameType | None) -> str | None:
    """The collective that a stack waits for, if its innermost frames are torch's and look like one."""
    while frame is not None:
        path, name = frame.f_code.co_filename, frame.f_code.co_name
        if path.startswith(_CALLERS_OF_THE_ENGINE) and "backward" in name:
            return BACKWARD
        if not path.startswith(_TORCH):
            break
        file = path[len(_TORCH) :].replace(os.sep, "/")
        if file == "distributed/distributed_c10d.py":
            return f"torch.distributed.{name}()" if name.startswith(_COLLECTIVES) else None
        if "distributed" in file:
            return "a collective of a distributed module or tensor"
        frame = frame.f_back
    return None


def find_disagreement(records: list[Record], world_size: int) -> list[Record]:
    """Ranks that provably wait for each other, or nothing."""
    held_up = [record for record in records if record.left or record.waiting]
    for one, other in itertools.product([record for record in records if record.blocked], held_up):
        if one.waits_in_vain_for(other):
            return [one, other]
    # If every rank is stuck in one of torch's collectives, two different ones at the same count prove it.
    raw = [record for record in records if str(record.blocked).startswith("torch.")]
    stuck = raw + [record for record in records if record.blocked == BACKWARD]
    if len(stuck) == world_size and len({(it.calls, *it.counts) for it in records}) == 1:
        for one, other in itertools.product(raw, stuck):
            is_known = one.counts.keys() == one.totals.keys() == other.totals.keys()
            as_far = not _exceeds(one.totals, other.totals) if other.blocked == BACKWARD else one.totals == other.totals
            if is_known and as_far and one.blocked != other.blocked:
                return [one, other]
    return []


def describe_disagreement(lines: list[str]) -> str:
    """The message for ranks that took different paths."""
    listed = "".join(f"\n  {line}" for line in lines)
    return (
        f"The ranks disagree about their next collective, and would wait for ever:{listed}\n"
        "Every rank must call the same collectives in the same order. Look for one under a condition on the rank."
    )


def describe_stall(records: list[Record], waiting: set[int]) -> str:
    """Which ranks these wait for: those that have long made no progress, and are blocked in nothing. "" if none is."""
    slow = [it for it in sorted(records, key=lambda it: it.rank) if it.where and not it.left and it.rank not in waiting]
    if not slow or not waiting:
        return ""
    ranks = ", ".join(map(str, sorted(waiting)[:_MOST_RANKS_NAMED])) + ", ..." * (len(waiting) > _MOST_RANKS_NAMED)
    lines = "".join(f"\n  rank {it.rank}, which is at {it.where}" for it in slow[:_MOST_RANKS_NAMED])
    return f"{f'Ranks {ranks} wait' if len(waiting) > 1 else f'Rank {ranks} waits'} for:{lines}"
