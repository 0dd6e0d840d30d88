"""Exact resume: what a checkpoint's `fulmen` entry holds, and how a fit takes up from it.

The entry has the `Progress`, the listeners that an interrupted hook had yet to reach, and for each rank the random
state, the position in the data, running metrics and any gradients that were still accumulating.
"""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fulmen.core.metrics import metric_objects, metric_state, set_metric_state
from fulmen.data.stream import warn_inexact
from fulmen.data.workers import has_persistent_workers, iterate
from fulmen.runtime.state import is_dtensor, plain_key
from fulmen.trainer.alignment import shortest_length
from fulmen.trainer.progress import (
    BATCH,
    BATCH_END,
    EPOCH_END,
    EPOCH_START,
    HOOK_OF_PHASE,
    STEP,
    VALIDATION,
    VALIDATION_END,
    Progress,
)
from fulmen.trainer.states import RunningStage
from fulmen.utilities.apply_func import apply_to_collection, move_data_to_device
from fulmen.utilities.overrides import may_read_argument
from fulmen.utilities.seed import rng_state, set_rng_state

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_PLAIN = (Tensor, int, float, str, bool, type(None))


def stored(data: Any) -> Any:
    """A copy on the host that later steps cannot change."""
    return apply_to_collection(data, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))


def is_storable(data: Any) -> bool:
    """Whether this is made of nothing but what a weights-only load reads."""
    if type(data) in (list, tuple, dict):
        return all(map(is_storable, [*data.keys(), *data.values()] if isinstance(data, dict) else data))
    return type(data) in _PLAIN


def settings(trainer: Trainer) -> dict[str, Any]:
    """What hooks may switch during a fit, and a resumed run would not otherwise know."""
    module = trainer.lightning_module
    modes = getattr(trainer.fit_loop.epoch_loop.val_loop, "_modes", None) or [
        (it, it.training) for it in module.modules()
    ]
    training = {id(submodule): mode for submodule, mode in modes}
    return {
        "accumulate": {"": trainer.accumulate_grad_batches},
        "training": {plain_key(name): training.get(id(it)) for name, it in module.named_modules()},
        "requires_grad": {plain_key(name): it.requires_grad for name, it in module.named_parameters()},
    }


def _changed_settings(trainer: Trainer) -> dict[str, Any]:
    now, baseline = settings(trainer), trainer.fit_loop._baseline
    return {
        kind: {name: it for name, it in now[kind].items() if before.get(name, it) != it}
        for kind, before in baseline.items()
    }


def _apply_settings(trainer: Trainer, changed: dict[str, Any]) -> None:
    module = trainer.lightning_module
    trainer.accumulate_grad_batches = changed.get("accumulate", {}).get("", trainer.accumulate_grad_batches)
    for kind, parts in (("training", module.named_modules()), ("requires_grad", module.named_parameters())):
        for name, part in parts if changed.get(kind) else ():
            if plain_key(name) in changed[kind]:
                setattr(part, kind, changed[kind][plain_key(name)])


def waiting_listeners(trainer: Trainer) -> list[Any] | None:
    """The listeners that the current phase's hook has yet to reach, or None if it is not running."""
    hook = HOOK_OF_PHASE.get(trainer.progress.phase)
    running = hook is not None and trainer._hooks.turn[0] is not None and not trainer.sanity_checking
    return trainer._hooks.waiting(hook or "") if running else None


def _reads(trainer: Trainer, listeners: list[Any], position: int) -> bool:
    module = trainer.lightning_module
    return any(may_read_argument(it.on_train_batch_end, position + (0 if it is module else 2)) for it in listeners)


def capture(trainer: Trainer, stopping: bool = False) -> dict[str, Any]:
    """This rank's position. With `stopping`, one from which a longer run goes on."""
    fit_loop, module = trainer.fit_loop, trainer.lightning_module
    epoch_loop, feed = fit_loop.epoch_loop, fit_loop._feed
    val_loop, progress = epoch_loop.val_loop, dataclasses.replace(trainer.progress)
    waiting = None if stopping else waiting_listeners(trainer)
    inexact, refetch, outputs = [], False, None
    if progress.phase == STEP:
        progress.batch, progress.total_batches = progress.batch - 1, progress.total_batches - 1
        progress.phase, progress.is_last_batch, refetch = BATCH, False, True
        inexact.append("it was saved in the middle of a training step, which is done again")
    elif progress.phase == BATCH_END and waiting:
        refetch = _reads(trainer, waiting, 1)
        if _reads(trainer, waiting, 0):
            outputs = stored(epoch_loop.outputs)
            if not is_storable(outputs):
                waiting, refetch, outputs = [], False, None
                inexact.append(
                    "`on_train_batch_end` of its last batch is skipped, as the step's outputs are not tensors"
                )
    refetch = refetch and feed is not None and epoch_loop._iterator is None

    before = val_loop.before if progress.phase == VALIDATION else None
    metrics = metric_objects(module)
    if before is not None:  # the validation is redone, so what it has counted so far must go
        metrics = {name: it for name, it in metrics.items() if it._update_count == before["updates"].get(name)}
    accumulating = not progress.is_last_batch and progress.batch % trainer.accumulate_grad_batches != 0
    within_epoch = progress.phase not in (EPOCH_START, EPOCH_END)
    # In manual optimization, only the user knows whether gradients are being accumulated.
    keeps_gradients = within_epoch and (accumulating or not module.automatic_optimization)
    gradients = {name: it.grad for name, it in module.named_parameters() if keeps_gradients and it.grad is not None}
    val_loaders = [] if val_loop._combined_loader is None else val_loop._combined_loader.flattened
    reports, listener = trainer._reports, epoch_loop.listener
    epochs_trained = progress.epoch + (progress.phase == EPOCH_END or (within_epoch and progress.is_last_batch))
    if epoch_loop.store.in_steps and trainer.training:
        reports.publish()
    return {
        "progress": dataclasses.asdict(progress),
        "waiting": waiting and [trainer._hooks.label(it) for it in waiting],
        "inexact": inexact,
        "rng": rng_state() if before is None else before["rng"],
        "finished_with_seed": torch.initial_seed() if epochs_trained == trainer.max_epochs else None,
        "data": feed and feed.state_dict(feed.fetched - refetch),
        "data_loaded_at": fit_loop._loaded_at,
        "pass_is_fresh": fit_loop._pass_is_fresh,
        "refetch": refetch,
        "outputs": outputs,
        "gradients": stored(
            {plain_key(name): it.to_local() if is_dtensor(it) else it for name, it in gradients.items()}
        ),
        "settings": _changed_settings(trainer),
        "store": stored(epoch_loop.store.state_dict()),
        "metric_objects": stored({name: metric_state(it) for name, it in metrics.items() if it._update_count}),
        "reports": [stored({key: it for key, it in values.items() if is_storable(it)}) for values in reports.all()],
        "listener": listener and listener.state_dict(),
        "validation": {
            "store": stored(val_loop.store.state_dict()) if progress.phase == VALIDATION_END else [],
            "steps_logged": dict(val_loop.steps_logged) if before is None else before["steps_logged"],
            "loaded_at": val_loop._loaded_at if val_loaders else None,
            "has_run": val_loop._has_run,
            "running_workers": [has_persistent_workers(it) and it._iterator is not None for it in val_loaders],
        },
    }


def is_new_phase(trainer: Trainer, ranks: list[dict[str, Any]]) -> bool:
    """Whether a finished run is being extended under a `torch.manual_seed` of its own, which then holds.

    darts trains on like this. A seed from `seed_everything` belongs to the program's start, and one that nobody set
    has more than 32 bits; neither asks for other random numbers than the saved run would have drawn next.
    """
    seed, before = torch.initial_seed(), ranks[0].get("finished_with_seed")
    is_chosen = seed < 2**32 and "PL_GLOBAL_SEED" not in os.environ
    return trainer.world_size == 1 and is_chosen and before not in (None, seed)


class Resume:
    """A restored checkpoint's position, until the fit loop has taken up from it.

    `ranks` are the results of `capture`. Without them, as from Lightning, the epoch's batches are numbered on from the
    saved count, but read from the start of the data.
    """

    def __init__(
        self,
        trainer: Trainer,
        progress: Progress,
        ranks: list[dict[str, Any]] | None,
        own_states: list[Any] | None = None,
    ) -> None:
        self.trainer, self.progress, self.ranks, self.own_states = trainer, progress, ranks, own_states
        self.saved: dict[str, Any] | None = None  # the checkpoint's entry, passed on if we save before taking up
        self.inexact: list[str] = []
        self.state = ranks[trainer.global_rank % len(ranks)] if ranks else {}
        self.mid_epoch = progress.phase not in (EPOCH_START, EPOCH_END)
        # Until training goes on, an epoch that is as good as over counts as done.
        self._show(dataclasses.replace(progress, epoch=progress.epoch + (progress.phase == EPOCH_END)))
        trainer.progress.phase = BATCH if self.mid_epoch else EPOCH_START
        trainer.fit_loop.restarting = trainer.fit_loop.epoch_loop.restarting = self.mid_epoch

    def _show(self, progress: Progress) -> None:
        for field in dataclasses.fields(progress):
            setattr(self.trainer.progress, field.name, getattr(progress, field.name))

    @property
    def has_work(self) -> bool:
        """Whether the run that saved had hooks left to call, even if it has reached its limits."""
        return bool(self.ranks) and (self.mid_epoch or bool(self.state["waiting"]))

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
            if fit_loop._feed is not None and self.own_states:
                fit_loop._feed.load_own_states(self.own_states)
            if fit_loop._feed is not None and trainer.dialect.iterates_on_load and not self.ranks:
                fit_loop._feed.set_epoch(trainer.current_epoch)
                fit_loop.begin_pass()
                fit_loop._pass_is_fresh = True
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
        loaders = [] if val_loop._combined_loader is None else val_loop._combined_loader.flattened
        for loader, running in zip(loaders, saved["running_workers"], strict=False):
            if running and has_persistent_workers(loader) and loader._iterator is None:
                iterate(loader)  # starting workers draws a random number, which the saved run has behind it
        val_loop.steps_logged.clear()
        val_loop.steps_logged.update(saved["steps_logged"])
        val_loop._has_run = saved["has_run"]

    def close_finished_run(self) -> None:
        """For a run with nothing left to train: only its last plateau step may be missing."""
        if self.ranks and self.progress.phase == EPOCH_END:
            self._show(self.progress)
            self.trainer._use_store(self.trainer.fit_loop.epoch_loop.store)
            self._restore_metrics()
            self.trainer._hooks.unfinished = []
            self.trainer.fit_loop.on_advance_end()

    def enter(self) -> None:
        """Put everything as it was when the checkpoint was saved. `on_train_start` has run."""
        trainer, fit_loop, state = self.trainer, self.trainer.fit_loop, self.state
        feed = fit_loop._feed
        assert feed is not None
        self._show(self.progress)
        if self.mid_epoch:
            feed.set_epoch(self.progress.epoch)
            if trainer.dialect.repeats_epoch_start_on_resume:
                trainer._hooks.on_all("on_train_epoch_start")
        if not self.ranks:
            if self.mid_epoch:
                feed.skip_to(self.progress.batch, begun=fit_loop._pass_is_fresh)
                fit_loop._pass_is_fresh = False
                trainer.progress.is_last_batch = self.progress.is_last_batch or feed.done
        else:
            _apply_settings(trainer, state["settings"])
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
        assert feed is not None and self.ranks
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
        trainer, state, ranks = self.trainer, self.state, self.ranks or []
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
            if mine and name in state["metric_objects"]:
                set_metric_state(metric, state["metric_objects"][name])
        for values, saved in zip(trainer._reports.all(), state["reports"], strict=True):
            values.update(move_data_to_device(saved, device))
        if epoch_loop.listener is not None and state["listener"] is not None:
            self.inexact += epoch_loop.listener.load_state_dict(move_data_to_device(state["listener"], device))

    def _restore_gradients(self) -> None:
        trainer, ranks = self.trainer, self.ranks or []
        same_world = len(ranks) == trainer.world_size
        for name, parameter in trainer.lightning_module.named_parameters():
            saved = [rank["gradients"].get(plain_key(name)) for rank in ([self.state] if same_world else ranks)]
            if any(gradient is None for gradient in saved) or (is_dtensor(parameter) and not same_world):
                continue
            parameter.grad = torch.zeros_like(parameter, layout=saved[0].layout)
            target = parameter.grad.to_local() if is_dtensor(parameter) else parameter.grad  # type: ignore[attr-defined]
            if target.shape == saved[0].shape:
                target.copy_(saved[0] if same_world else torch.stack(saved).mean(0))
