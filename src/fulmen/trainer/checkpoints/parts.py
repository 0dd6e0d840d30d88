"""The parts of a fit that an exact resume brings back. `PARTS` lists them, and docs/formats.md their entries.

A position is one rank's state: each part's `state_dict` adds its own entries, and its `load_state_dict` reads them.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import TYPE_CHECKING, Any

from fulmen._torch.private import stop_workers
from fulmen.metrics.isolation import TRAINING, note_stage, stage_of
from fulmen.metrics.objects import metric_objects, metric_states, restore_metric_states
from fulmen.storage.values import host_copy
from fulmen.trainer.loops.sources import as_when_loaded
from fulmen.trainer.progress import EPOCH_END, EPOCH_START, VALIDATION_END, Progress
from fulmen.trainer.states import RunningStage
from fulmen.trainer.step.outputs import PartialOutputs, storable_part
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.overrides import is_overridden
from fulmen.utilities.seed import set_rng_state

if TYPE_CHECKING:
    from fulmen.trainer.loops.evaluation import Snapshot
    from fulmen.trainer.loops.fit import FitLoop

Position = dict[str, Any]


@dataclasses.dataclass
class Moment:
    """The point of the fit that is being saved or restored."""

    progress: Progress
    inexact: list[str] = dataclasses.field(default_factory=list)  # parts add why a resumed run will differ
    # On saving
    waiting: list[str] | None = None  # the listeners that the running hook has yet to call
    needs_outputs: bool = False  # whether one of those is given the step's outputs
    needs_batch: bool = False  # whether the latest batch must be fetched again
    snapshot: Snapshot | None = None  # what a running validation has changed since, as it was before
    # On restoring
    ranks: list[Position] = dataclasses.field(default_factory=list)  # of all the ranks that saved

    @property
    def mid_epoch(self) -> bool:
        return self.progress.phase not in (EPOCH_START, EPOCH_END)


class Part:
    """A `Resumable` view of one part of the fit."""

    def __init__(self, loop: FitLoop, moment: Moment) -> None:
        self.loop, self.context, self.moment = loop, loop.context, moment
        self.epoch_loop, self.val_loop = loop.epoch_loop, loop.epoch_loop.val_loop

    def state_dict(self) -> Position:
        raise NotImplementedError

    def load_state_dict(self, state: Position) -> None:
        raise NotImplementedError

    def _snapshot(self) -> Snapshot:
        self.moment.snapshot = self.moment.snapshot or self.val_loop.snapshot(self.moment.progress.phase)
        return self.moment.snapshot

    def _taken_over(self) -> list[Position]:
        """With fewer shares of the data than before, each takes over the sums of several. A share counts once."""
        group = self.context.strategy.data_group
        shares: dict[int, Position] = {}
        for rank, position in enumerate(self.moment.ranks):
            shares.setdefault(position.get("share", rank), position)
        return list(shares.values())[group.rank :: group.size]


class Switches(Part):
    def state_dict(self) -> Position:
        return {"switches": self.loop.switches.state_dict(self.val_loop.modes_before)}

    def load_state_dict(self, state: Position) -> None:
        self.loop.switches.load_state_dict(state["switches"])


class Attributes(Part):
    def state_dict(self) -> Position:
        return {"attributes": self.loop.switches.attributes.state_dict(self._snapshot().attributes)}

    def load_state_dict(self, state: Position) -> None:
        if self.context.strategy.global_rank < len(self.moment.ranks):
            self.loop.switches.attributes.load_state_dict(state.get("attributes", {}))
        else:  # a new rank must not repeat another's draws
            numbers = {name: it for name, it in state.get("attributes", {}).items() if type(it["value"]) is not dict}
            self.loop.switches.attributes.load_state_dict(numbers)


class Validation(Part):
    """A checkpoint that is saved during a validation holds the state from its start, so that it is done again."""

    def state_dict(self) -> Position:
        val_loop, phase, snapshot = self.val_loop, self.moment.progress.phase, self._snapshot()
        logged = val_loop.store.state_dict() if phase == VALIDATION_END else []
        set_aside = val_loop.isolation.of_other_stages if val_loop.isolation else {}
        return {
            "validation": {
                "logged": [it for it in logged if it["metric_attribute"] not in set_aside],  # or it would be reset
                "steps_logged": snapshot.steps_logged,
                "loaded_at": None if val_loop._combined_loader is None else val_loop._loaded_at,
                "has_run": val_loop.has_run,
                "workers": snapshot.workers,
            }
        }

    def load_state_dict(self, state: Position) -> None:
        saved, val_loop, trainer, context = state["validation"], self.val_loop, self.loop.trainer, self.context
        if saved["loaded_at"] is not None and trainer.enable_validation:
            if trainer.reload_dataloaders_every_n_epochs:
                val_loop._combined_loader = None
            trainer.state.stage = RunningStage.VALIDATING
            with as_when_loaded(context, saved["loaded_at"]):
                val_loop.setup_data()
            trainer.state.stage, val_loop._loaded_at = RunningStage.TRAINING, saved["loaded_at"]
        for stream, workers in zip(val_loop.streams, saved["workers"], strict=False):
            stop_workers(stream.loader)  # a sanity check may have started them
            stream.seek(workers, within_pass=workers["at_start"] is not None)
            self.moment.inexact += stream.inexact
        val_loop.steps_logged, val_loop.has_run = Counter(saved["steps_logged"]), saved["has_run"]
        val_loop.store.load_state_dict(saved["logged"], context.hooks.module, context.strategy.root_device)
        for entry in val_loop.store.entries.values():
            entry.options = entry.options._replace(on_epoch=False)  # reported already; only the reset is left to do


class Data(Part):
    def state_dict(self) -> Position:
        share = self.context.strategy.data_group.rank
        return {"data": self.loop.data.state_dict(refetch=self.moment.needs_batch), "share": share}

    def load_state_dict(self, state: Position) -> None:
        if state["data"] and (feed := self.loop.data.feed) is not None:
            for stream in feed.streams:
                stream.program_has_state = is_overridden("load_state_dict", self.context.hooks.datamodule)
            ranks = [it["data"] for it in self.moment.ranks]
            self.epoch_loop.held, inexact = self.loop.data.load_state_dict(ranks, self.moment.mid_epoch)
            self.moment.inexact += inexact


class Epoch(Part):
    """The epoch's running values, and if hooks are still to be given them, the latest step's outputs."""

    def state_dict(self) -> Position:
        epoch_loop = self.epoch_loop
        outputs, are_lost = storable_part(epoch_loop.outputs) if self.moment.needs_outputs else (None, False)
        return {
            "epoch": {
                "outputs": outputs,
                "outputs_are_lost": are_lost,
                "logged": epoch_loop.store.state_dict(),
                "collected": epoch_loop.listener and epoch_loop.listener.state_dict(),
            }
        }

    def load_state_dict(self, state: Position) -> None:
        saved, epoch_loop, device = state["epoch"], self.epoch_loop, self.context.strategy.root_device
        outputs = move_data_to_device(saved["outputs"], device)
        epoch_loop.outputs = PartialOutputs(outputs) if saved["outputs_are_lost"] else outputs
        logged = [entry for it in self._taken_over() for entry in it["epoch"]["logged"]]
        epoch_loop.store.load_state_dict(logged, self.context.hooks.module, device)
        epoch_loop.store.in_steps = self.moment.mid_epoch and self.context.progress.batch > 0
        if epoch_loop.listener is not None and saved["collected"] is not None:
            self.moment.inexact += epoch_loop.listener.load_state_dict(move_data_to_device(saved["collected"], device))


class MetricObjects(Part):
    def state_dict(self) -> Position:
        module, isolation = self.context.hooks.module, self.val_loop.isolation
        states = metric_states(module, self._snapshot().metric_updates)
        set_aside = isolation.states_set_aside() if isolation else {}
        validated = [name for name, it in metric_objects(module).items() if stage_of(it) == "validation"]
        return {
            "metric_objects": host_copy(states | set_aside),
            "left_by_validation": [name for name in validated if name not in set_aside],
        }

    def load_state_dict(self, state: Position) -> None:
        restore_metric_states(self.context.hooks.module, [it["metric_objects"] for it in self._taken_over()])
        for name, metric in metric_objects(self.context.hooks.module).items():
            note_stage([metric], "validation" if name in state.get("left_by_validation", ()) else TRAINING)


class Reports(Part):
    def state_dict(self) -> Position:
        return {"reports": self.context.reports.state_dict()}

    def load_state_dict(self, state: Position) -> None:
        self.context.reports.load_state_dict(state["reports"])


class Step(Part):
    """The accumulation window, with its gradients."""

    def state_dict(self) -> Position:
        step, progress = self.epoch_loop.train_step, self.moment.progress
        self.moment.inexact += step.window.unsaved(progress)
        return step.state_dict(progress)

    def load_state_dict(self, state: Position) -> None:
        self.moment.inexact += self.epoch_loop.train_step.load_state_dict(self.moment.ranks)


class Waiting(Part):
    def state_dict(self) -> Position:
        return {"waiting": self.moment.waiting}

    def load_state_dict(self, state: Position) -> None:
        self.context.hooks.resume_with(state["waiting"])


class Generators(Part):
    def state_dict(self) -> Position:
        return {"random": self._snapshot().random}

    def load_state_dict(self, state: Position) -> None:
        # A new rank must not repeat another's draws, unless each batch has a seed of its own.
        if self.context.strategy.global_rank < len(self.moment.ranks) or self.context.options.global_batch_size:
            set_rng_state(state["random"])


# In the order in which they are restored. The generators come last, since winding the data forward draws from them.
PARTS = (Switches, Validation, Data, Epoch, MetricObjects, Attributes, Reports, Step, Waiting, Generators)
# For a run that has only its epoch's end left to do, and for one that then renews the statistics of batch norm.
FOR_LAST_HOOKS = (Epoch, MetricObjects, Attributes, Reports)
FOR_LAST_PASS = (Switches, Data, Attributes, Generators)
