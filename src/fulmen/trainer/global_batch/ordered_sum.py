"""Adding up the gradients of a window in the order of its batches, which no number of ranks changes.

Each rank keeps one slice of the sum. After a round it gets that slice of every rank's gradient, and adds those in turn.
"""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import Tensor


class OrderedSum:
    """For parameters of one dtype. After their gradients, a flat tensor has a mark for each that has one."""

    def __init__(self, parameters: list[Tensor], rank: int, ranks: int) -> None:
        self.parameters, self.rank, self.ranks = parameters, rank, ranks
        self.sizes = [*(it.numel() for it in parameters), len(parameters)]
        self.total = parameters[0].new_zeros(math.ceil(sum(self.sizes) / ranks))
        self._sent = self.total.new_zeros(ranks, len(self.total))
        self._received = torch.empty_like(self._sent) if ranks > 1 else self._sent
        *pieces, self._marks = self._sent.view(-1)[: sum(self.sizes)].split(self.sizes)
        self._pieces = [piece.view(it.shape) for piece, it in zip(pieces, parameters, strict=True)]
        self._seen = [False] * len(parameters)  # those that have had a gradient on this rank

    def clear(self) -> None:
        self.total.zero_()
        self._seen = [False] * len(self.parameters)

    def add_round(self, width: int) -> None:
        """Take the gradients off the parameters. The first `width` ranks hold batches, and rank 0 the latest."""
        self._marks.fill_(1)
        for index, (parameter, piece) in enumerate(zip(self.parameters, self._pieces, strict=True)):
            if parameter.grad is None:
                piece.zero_()
                self._marks[index].zero_()
            else:
                piece.copy_(parameter.grad)
                parameter.grad, self._seen[index] = None, True
        if self.ranks > 1:
            dist.all_to_all_single(self._received, self._sent)
        for rank in reversed(range(width)):
            self.total += self._received[rank]

    def hand_out(self) -> None:
        """Give the parameters their sums. They view memory that the next round writes to."""
        if self.ranks > 1:
            dist.all_gather(list(self._sent), self.total)
        else:
            self._sent[0].copy_(self.total)
        # Reading the marks makes the host wait for the device, so it is left out where they are known.
        marks = self._seen if all(self._seen) else self._marks.tolist()
        for parameter, piece, mark in zip(self.parameters, self._pieces, marks, strict=True):
            if mark:
                parameter.grad = piece if parameter.is_contiguous() else torch.empty_like(parameter).copy_(piece)

    def take_over(self, slices: list[Tensor]) -> None:
        """Go on from the slices that any number of ranks have saved."""
        self._sent.zero_().view(-1)[: sum(self.sizes)] = torch.cat(slices)[: sum(self.sizes)]
        self.total.copy_(self._sent[self.rank])
