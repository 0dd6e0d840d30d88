"""Finding a stream that several ranks or loader workers each read from its start, so that samples count many times.

The readers' first batches are compared as they come, so nothing is loaded twice. Readers that differ are cleared by
their first batch. A header that all begin with proves nothing, and nor does data that never varies.
"""

import itertools
import sys
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import IterableDataset

from fulmen.data.sizes import has_iterable_dataset
from fulmen.data.stream_shares import StreamShare
from fulmen.runtime.ranks.control import compare_with_others
from fulmen.utilities.apply_func import leaves
from fulmen.utilities.exceptions import MisconfigurationException

_PROOF = 8  # batches that differ from each other, and that all readers have
_MOST_ROUNDS = 16  # of one batch from each worker
_END = object()


def fingerprint(data: Any) -> int | None:
    """A checksum of a batch or a sample, from a bounded part of it. None if it has nothing that the host can read."""
    arrays = (sys.modules["numpy"].ndarray, sys.modules["numpy"].generic) if "numpy" in sys.modules else ()
    parts = []
    for item in itertools.islice(leaves(data, (Tensor, str, bytes, int, float, *arrays)), 4096):
        if isinstance(item, Tensor) and (
            type(item) is not Tensor or not item.is_cpu or item.is_sparse or item.is_nested
        ):
            return None
        if isinstance(item, (Tensor, *arrays)):
            flat = item.reshape(-1)  # type: ignore[attr-defined]
            item = flat[:: len(flat) // 512 | 1].tolist()
        parts.append(item)
    return zlib.crc32(repr(parts).encode()) if parts else None


class Repeats(NamedTuple):
    by_workers: int = 1  # how many times a rank gets each batch
    by_ranks: bool = False


class Watch:
    """Looks at the first batches of one pass. `share` is this rank's share of the data, or None to compare no ranks."""

    def __init__(self, loader: Any, share: int | None) -> None:
        self.workers, self.share = max(getattr(loader, "num_workers", 1), 1), share
        self.prints: list[int | None] = []

    @classmethod
    def if_needed(cls, loader: Any, share: int | None) -> "Watch | None":
        stream = loader.dataset if has_iterable_dataset(loader) else loader
        if not isinstance(stream, IterableDataset) or isinstance(stream, StreamShare):
            return None
        watch = cls(loader, share)
        return watch if watch.workers > 1 or share is not None else None

    def see(self, batch: Any) -> Repeats | None:
        """The finding, which is the same on all ranks, or None if that needs another batch."""
        if batch is not _END:
            self.prints.append(fingerprint(batch))
        mine = (self.share, self.prints, batch is _END, self._workers_agree())
        everyone = (self.share is not None and compare_with_others("a stream's first batches", mine)) or [mine]
        by_share = {share: prints for share, prints, _, _ in everyone}
        ranks_agree = len(by_share) > 1 and all(it == self.prints for it in by_share.values())
        workers_agree = all(agree for _, _, _, agree in everyone)
        if not (ranks_agree or workers_agree) or any(None in prints for prints in by_share.values()):
            return Repeats()
        distinct = min(len(set(prints)) for prints in by_share.values())
        is_over = any(ended or len(prints) >= _MOST_ROUNDS * self.workers for _, prints, ended, _ in everyone)
        if distinct < _PROOF and not is_over:
            return None
        return Repeats(self.workers if workers_agree else 1, ranks_agree) if distinct > 1 else Repeats()

    def _workers_agree(self) -> bool:
        """A loader takes its workers in turn, so each round is then one batch many times."""
        firsts = (self.prints[index - index % self.workers] for index in range(len(self.prints)))
        return self.workers > 1 and list(firsts) == self.prints

    def refusing(self, batches: Iterator[Any], fix: str) -> Iterator[Any]:
        """The batches. If they turn out to be repeated, an error comes within the first few."""

        def first_ones() -> Iterator[Any]:
            while (found := self.see(batch := next(batches, _END))) is None:
                yield batch
            if found != Repeats():
                raise refusal(found, fix)
            if batch is not _END:
                yield batch
                self.prints = []

        def rest() -> Iterator[Any]:
            yield first_ones()
            if not self.prints:  # a stream that has ended is not asked again
                yield batches

        return itertools.chain.from_iterable(rest())

    def look_ahead(self, batches: Iterator[Any]) -> tuple[Repeats, Iterator[Any]]:
        """The finding, before any batch is used, and all the batches."""
        seen = []
        while True:
            batch = next(batches, _END)
            seen += [] if batch is _END else [batch]
            if (found := self.see(batch)) is not None:
                return found, itertools.chain(seen, batches)


def refusal(found: Repeats, fix: str) -> MisconfigurationException:
    readers = " and ".join(["process"] * found.by_ranks + ["loader worker"] * (found.by_workers > 1))
    return MisconfigurationException(
        f"Every {readers} reads the same batches from this IterableDataset, so each sample of the stream would count"
        f" several times. Split it in `__iter__`, by the rank and `get_worker_info()`. {fix}"
    )
