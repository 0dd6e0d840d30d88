"""How a fit takes up from a checkpoint: exactly from our positions, or as Lightning does from its counters."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING, Any

import torch

from fulmen._torch import is_dtensor, stop_workers
from fulmen.data.feed import ResumableFeed
from fulmen.data.stream import warn_inexact
from fulmen.metrics.store import metric_objects, set_metric_state
from fulmen.metrics.sync import merge_metric_state
from fulmen.runtime.state import plain_key
from fulmen.trainer.loops.alignment import shortest_length
from fulmen.trainer.progress import (
    BATCH,
    EPOCH_END,
    EPOCH_START,
    Progress,
)
from fulmen.trainer.resuming.position import apply_settings
from fulmen.trainer.states import RunningStage
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.seed import rng_state, set_rng_state

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def is_new_phase(trainer: Trainer, ranks: list[dict[str, Any]]) -> bool:
    """Whether a finished run is being extended under a `torch.manual_seed` of its own, which then holds.

    darts trains on like this. A seed from `seed_everything` belongs to the program's start, and one that nobody set
    has more than 32 bits; neither asks for other random numbers than the saved run would have drawn next.
    """
    seed, before = torch.initial_seed(), ranks[0].get("finished_with_seed")
    is_chosen = seed < 2**32 and "PL_GLOBAL_SEED" not in os.environ
    return trainer.world_size == 1 and is_chosen and before not in (None, seed)


class Resume:
    """A restored position, until the fit loop has taken up from it.

    This base has only the counters, as in Lightning's checkpoints: the epoch's batches are numbered on from the saved
    count, but read from the start of the data.
    """

    has_work = False  # whether the run that saved had hooks left to call, even if it has reached its limits

    def __init__(self, trainer: Trainer, progress: Progress, own_states: list[Any] | None = None) -> None:
        self.trainer, self.progress, self.own_states = trainer, progress, own_states
        self.state: dict[str, Any] = {}
        self.mid_epoch = progress.phase not in (EPOCH_START, EPOCH_END)
        self.skips_sanity_check = self.mid_epoch or trainer.max_steps != -1
        self._show(dataclasses.replace(progress, phase=BATCH if self.mid_epoch else EPOCH_START))
        trainer.fit_loop.restarting = trainer.fit_loop.epoch_loop.restarting = self.mid_epoch

    def _show(self, progress: Progress) -> None:
        for field in dataclasses.fields(progress):
            setattr(self.trainer.progress, field.name, getattr(progress, field.name))

    def load_data(self) -> None:
        """Ask for the training data. From here on, an epoch that is as good as over counts as done."""
        trainer, fit_loop = self.trainer, self.trainer.fit_loop
        fit_loop.setup_data(iterate=False)
        if fit_loop._feed is not None and self.own_states:
            fit_loop._feed.load_own_states(self.own_states)
        # Each pass that Lightning begins draws random numbers, also one that it then finds nothing to do in.
        is_wasted = trainer.max_steps != -1 and self.progress.is_last_batch and not self.mid_epoch
        if fit_loop._feed is not None and (trainer.dialect.iterates_on_load or is_wasted):
            fit_loop._feed.set_epoch(trainer.current_epoch + (self.progress.phase == EPOCH_END))
            fit_loop.begin_pass()
            fit_loop._pass_is_fresh = not is_wasted
        trainer.progress.epoch += self.progress.phase == EPOCH_END

    def close_finished_run(self) -> None:
        """Called instead of `enter`, if nothing is left to train."""

    def enter(self) -> None:
        """Take up the position. `on_train_start` has run."""
        trainer, fit_loop = self.trainer, self.trainer.fit_loop
        if self.mid_epoch:
            feed = self._reenter_epoch()
            feed.skip_to(self.progress.batch, begun=fit_loop._pass_is_fresh)
            fit_loop._pass_is_fresh = False
            trainer.progress.is_last_batch = self.progress.is_last_batch or feed.done
        fit_loop.resuming = None

    def _reenter_epoch(self) -> ResumableFeed:
        feed = self.trainer.fit_loop._feed
        assert feed is not None
        feed.set_epoch(self.progress.epoch)
        if self.trainer.dialect.repeats_epoch_start_on_resume:
            self.trainer._hooks.on_all("on_train_epoch_start")
        return feed


class ExactResume(Resume):
    """Taking up from `ranks`, which are the results of `position.capture`."""

    def __init__(self, trainer: Trainer, ranks: list[dict[str, Any]], inexact: list[str]) -> None:
        super().__init__(trainer, Progress(**ranks[0]["progress"]))
        self.ranks, self.inexact, self.state = ranks, inexact, ranks[trainer.global_rank % len(ranks)]
        self.has_work = self.mid_epoch or bool(self.state["waiting"])
        trainer.progress.epoch += self.progress.phase == EPOCH_END

    def _as_when_loaded(self, loaded_at: Any, load: Any) -> None:
        """Ask for data in the epoch and with the random state in which the saved run did."""
        progress, epoch, rng = self.trainer.progress, self.trainer.progress.epoch, rng_state()
        progress.epoch = max(loaded_at[0], 0)
        set_rng_state(loaded_at[1])
        load()
        progress.epoch = epoch
        set_rng_state(rng)

    def load_data(self) -> None:
        trainer, fit_loop = self.trainer, self.trainer.fit_loop
        if not self.state.get("data"):
            fit_loop.setup_data(iterate=False)
            return
        loaded_at, reloads = self.state["data_loaded_at"], trainer.reload_dataloaders_every_n_epochs
        if reloads:
            fit_loop._combined_loader = None
        self._as_when_loaded(loaded_at, lambda: fit_loop.setup_data(iterate=False))
        fit_loop._loaded_at = (trainer.current_epoch, loaded_at[1])  # no reload may come before `enter`

    def _load_validation_data(self, saved: dict[str, Any]) -> None:
        trainer, val_loop = self.trainer, self.trainer.fit_loop.epoch_loop.val_loop
        if saved["loaded_at"] is not None and trainer.enable_validation:
            if trainer.reload_dataloaders_every_n_epochs:
                val_loop._combined_loader = None
            trainer.state.stage = RunningStage.VALIDATING
            self._as_when_loaded(saved["loaded_at"], val_loop.setup_data)
            trainer.state.stage, val_loop._loaded_at = RunningStage.TRAINING, tuple(saved["loaded_at"])
        for stream, position in zip(val_loop.streams, saved["workers"], strict=False):
            stop_workers(stream.loader)  # a sanity check may have started them
            stream.seek(position, within_pass=position["at_start"] is not None)
            self.inexact += stream.inexact
        val_loop.steps_logged.clear()
        val_loop.steps_logged.update(saved["steps_logged"])
        val_loop._has_run = saved["has_run"]

    def close_finished_run(self) -> None:
        """For a run with nothing left to train: only its last plateau step may be missing."""
        if self.progress.phase == EPOCH_END:
            self._show(self.progress)
            self.trainer._use_store(self.trainer.fit_loop.epoch_loop.store)
            self._restore_metrics()
            self.trainer._hooks.unfinished = []
            self.trainer.fit_loop.on_advance_end()

    def enter(self) -> None:
        """Put everything as it was when the checkpoint was saved. `on_train_start` has run."""
        trainer, fit_loop, state = self.trainer, self.trainer.fit_loop, self.state
        self._show(self.progress)
        if self.mid_epoch:
            self._reenter_epoch()
        apply_settings(trainer, state["settings"])
        self._load_validation_data(state["validation"])
        if state["data"]:
            self._seek()
        self._restore_metrics()
        self._restore_gradients()
        fit_loop.epoch_loop.outputs = move_data_to_device(state["outputs"], trainer.strategy.root_device)
        trainer._hooks.unfinished = state["waiting"]
        if trainer.global_rank < len(self.ranks):
            set_rng_state(state["rng"])
        self.inexact += state["inexact"]
        fit_loop.resuming = None
        warn_inexact([reason for reasons in trainer.strategy.exchange(self.inexact, "resuming") for reason in reasons])

    def _seek(self) -> None:
        trainer, fit_loop, state = self.trainer, self.trainer.fit_loop, self.state
        feed = fit_loop._feed
        assert feed is not None
        fit_loop._loaded_at, fit_loop._pass_is_fresh = tuple(state["data_loaded_at"]), state["pass_is_fresh"]
        within_pass = self.mid_epoch or state["pass_is_fresh"]
        feed.keeps_marks = fit_loop.needs_marks()
        feed.seek([rank["data"] for rank in self.ranks], trainer.global_rank, trainer.world_size, within_pass)
        self.inexact += feed.inexact
        if state["refetch"]:
            fit_loop.epoch_loop.held = next(feed, None)
        feed.end_seek()
        if self.mid_epoch and feed.length != feed._full_length:
            fit_loop.set_length(shortest_length(trainer, feed.length))
        if self.mid_epoch and feed.done and not state["refetch"] and len(self.ranks) != trainer.world_size:
            trainer.progress.is_last_batch = True

    def _restore_metrics(self) -> None:
        trainer, state, ranks = self.trainer, self.state, self.ranks
        epoch_loop, module = trainer.fit_loop.epoch_loop, trainer.lightning_module
        device = trainer.strategy.root_device
        mine = ranks[trainer.global_rank :: trainer.world_size]  # with fewer ranks than before, several are merged
        entries = [entry for rank in mine for entry in rank["store"]]
        epoch_loop.store.load_state_dict(move_data_to_device(entries, device), module)
        epoch_loop.store.in_steps = self.mid_epoch and self.progress.batch > 0
        epoch_loop.val_loop.store.load_state_dict(move_data_to_device(state["validation"]["store"], device), module)
        for entry in epoch_loop.val_loop.store.entries.values():
            entry.options = entry.options._replace(on_epoch=False)  # published already; only the reset is left
        for name, metric in metric_objects(module).items():
            metric.reset()
            for index, saved in enumerate(it["metric_objects"][name] for it in mine if name in it["metric_objects"]):
                (merge_metric_state if index else set_metric_state)(metric, saved)
        for values, saved in zip(trainer._reports.all(), state["reports"], strict=True):
            values.update(move_data_to_device(saved, device))
        if epoch_loop.listener is not None and state["listener"] is not None:
            self.inexact += epoch_loop.listener.load_state_dict(move_data_to_device(state["listener"], device))

    def _restore_gradients(self) -> None:
        trainer, ranks = self.trainer, self.ranks
        same_world = len(ranks) == trainer.world_size
        is_manual = not trainer.lightning_module.automatic_optimization
        trainer.fit_loop.epoch_loop.optimization.has_unused_gradients = is_manual and bool(self.state["gradients"])
        for name, parameter in trainer.lightning_module.named_parameters():
            saved = [rank["gradients"].get(plain_key(name)) for rank in ([self.state] if same_world else ranks)]
            if any(gradient is None for gradient in saved) or (is_dtensor(parameter) and not same_world):
                continue
            parameter.grad = torch.zeros_like(parameter, layout=saved[0].layout)
            target = parameter.grad.to_local() if is_dtensor(parameter) else parameter.grad  # type: ignore[attr-defined]
            if target.shape == saved[0].shape:
                target.copy_(saved[0] if same_world else torch.stack(saved).mean(0))
