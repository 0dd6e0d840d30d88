"""How a fit takes up from a checkpoint: exactly from our positions, or as Lightning does from its counters."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING, Any

import torch

from fulmen.data.stream import warn_inexact
from fulmen.trainer.checkpoints.parts import FOR_LAST_HOOKS, FOR_LAST_PASS, PARTS, Moment, Part
from fulmen.trainer.loops.sources import as_when_loaded
from fulmen.trainer.progress import BATCH, EPOCH_END, EPOCH_START, Progress

if TYPE_CHECKING:
    from fulmen.trainer.loops.fit import FitLoop


def is_new_phase(ranks: list[dict[str, Any]], world_size: int) -> bool:
    """Whether a finished run is being extended after a new `torch.manual_seed`, which must then not be overwritten.

    darts trains on like this. Two kinds of seed do not count: one from `seed_everything`, which a program repeats at
    each start, and one that nobody set, which has more than 32 bits.
    """
    seed, before = torch.initial_seed(), ranks[0].get("finished_with_seed")
    is_chosen = seed < 2**32 and "PL_GLOBAL_SEED" not in os.environ
    return world_size == 1 and is_chosen and before not in (None, seed)


class Resume:
    """A restored position. The fit loop calls `load_data`, and after `on_train_start`, `enter`.

    This base has only the counters, as in Lightning's checkpoints: the epoch's batches are numbered on from the saved
    count, but read from the start of the data.
    """

    has_work = False  # whether the run that saved had hooks left to call, even if it has reached its limits

    def __init__(self, loop: FitLoop, progress: Progress, own_states: list[Any] | None = None) -> None:
        self.loop, self.context, self.progress, self.own_states = loop, loop.context, progress, own_states
        self.state: dict[str, Any] = {}
        self.mid_epoch = progress.phase not in (EPOCH_START, EPOCH_END)
        self.skips_sanity_check = self.mid_epoch or loop.max_steps != -1
        self._set_counters(dataclasses.replace(progress, phase=BATCH if self.mid_epoch else EPOCH_START))
        loop.restarting = loop.epoch_loop.restarting = self.mid_epoch

    def _set_counters(self, progress: Progress) -> None:
        for field in dataclasses.fields(progress):
            setattr(self.context.progress, field.name, getattr(progress, field.name))

    def load_data(self) -> None:
        """Build the training loaders. If the checkpoint was saved at the end of an epoch, advance the epoch counter."""
        loop, context, epoch_is_over = self.loop, self.context, self.progress.phase == EPOCH_END
        loop.setup_data(iterate=False)
        if loop.data.feed is not None:
            if self.own_states:
                loop.data.feed.load_own_states(self.own_states)
            # Under max_steps, Lightning begins one more pass for the finished epoch, and reads nothing from it.
            is_wasted = loop.max_steps != -1 and self.progress.is_last_batch and not self.mid_epoch
            if context.dialect.iterates_on_load or is_wasted:
                loop.data.begin_pass_early(context.progress.epoch + epoch_is_over, is_used=not is_wasted)
        context.progress.epoch += epoch_is_over

    def close_finished_run(self) -> None:
        """Called instead of `enter`, if nothing is left to train."""

    def prepare_last_pass(self) -> None:
        """After `close_finished_run`, for a callback that goes through the training data once more."""

    def enter(self) -> None:
        """Take up the position."""
        if self.mid_epoch:
            self._reenter_epoch()
            is_exhausted = self.loop.data.skip_to(self.progress.batch)
            self.context.progress.is_last_batch = self.progress.is_last_batch or is_exhausted
        self.loop.resuming = None

    def _reenter_epoch(self) -> None:
        self.loop.data.set_epoch(self.progress.epoch)
        if self.context.dialect.repeats_epoch_start_on_resume:
            self.context.hooks.on_all("on_train_epoch_start")


class ExactResume(Resume):
    """Hands each part its entry in `ranks`, which are the results of `position.capture`."""

    def __init__(self, loop: FitLoop, ranks: list[dict[str, Any]], inexact: list[str]) -> None:
        super().__init__(loop, Progress(**ranks[0]["progress"]))
        self.state = ranks[self.context.strategy.global_rank % len(ranks)]
        self.moment = Moment(self.progress, inexact, ranks=ranks)
        self.has_work = self.mid_epoch or bool(self.state["waiting"])
        self.context.progress.epoch += self.progress.phase == EPOCH_END

    def load_data(self) -> None:
        loop, context = self.loop, self.context
        if not self.state["data"]:
            loop.setup_data(iterate=False)
            return
        loaded_at = self.state["data"]["loaded_at"]
        if context.settings.reload_dataloaders_every_n_epochs:
            loop.data.combined = None
        with as_when_loaded(context, loaded_at):
            loop.setup_data(iterate=False)
        # No reload may come before `enter`.
        loop.data.loaded_at = {"epoch": context.progress.epoch, "random": loaded_at["random"]}

    def close_finished_run(self) -> None:
        """A run with nothing left to train may still have to step its plateau schedulers."""
        if self.progress.phase == EPOCH_END:
            self._set_counters(self.progress)
            self.context.log_to(self.loop.epoch_loop.store)
            self._restore(FOR_LAST_HOOKS)
            self.context.hooks.resume_with([])
            self.loop.on_advance_end()

    def prepare_last_pass(self) -> None:
        """The batches, and the modes and random numbers of their steps, are then those that the saved run had."""
        self.loop.data.set_epoch(self.progress.epoch - (self.progress.phase == EPOCH_START))
        self._restore(FOR_LAST_PASS)

    def enter(self) -> None:
        """Put everything as it was when the checkpoint was saved."""
        self._set_counters(self.progress)
        if self.mid_epoch:
            self._reenter_epoch()
        self._restore(PARTS)
        self.loop.resuming = None
        of_ranks = self.context.strategy.exchange(self.moment.inexact + self.state["inexact"], "resuming")
        warn_inexact([reason for reasons in of_ranks for reason in reasons])

    def _restore(self, parts: tuple[type[Part], ...]) -> None:
        for part in parts:
            part(self.loop, self.moment).load_state_dict(self.state)
