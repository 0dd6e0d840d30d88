"""The batches that all ranks train on together, where whole batches are dealt out to them."""

from typing import NamedTuple


class Round(NamedTuple):
    """Batches that the ranks train on at the same time. Rank 0 has the last, so it logs what one process would."""

    width: int = 1  # how many they are
    behind: int = 0  # how far this rank's batch lies before the last
    share: float = 1  # its rows over those of its whole window
    is_filler: bool = False  # whether there was none left for this rank, which repeats the first
