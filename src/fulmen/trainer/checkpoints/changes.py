"""Settings of optimizers and schedulers that the user has changed since a checkpoint was saved.

A saved rate says nothing of that, since a schedule moves it. So each start notes its *first* settings, as
`configure_optimizers` gave them. Those that differ between two starts were changed, and win over the saved state.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fulmen.storage.stamps import stamp_in
from fulmen.trainer.runs.settings import ABOUT_THE_JOB, plain
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.overrides import is_overridden
from fulmen.utilities.rank_zero import rank_zero_info

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

Settings = dict[str, Any]

_LENGTHS = ("T_max", "total_steps", "total_iters")  # which no scheduler of torch's changes by itself
# Some programs build a scheduler at the step from which they resume. That is no change of its settings.
_LEFT_OUT = ABOUT_THE_JOB | {"last_epoch", "_step_count", "_last_lr", "T_cur"}
_FOLLOW_FROM_OTHERS = ("base_lrs", "_schedule_phases")  # not worth a word to the user


def _schedulers_of(trainer: Trainer, optimizer: Optimizer) -> dict[int, Any]:
    schedulers = enumerate(config.scheduler for config in trainer.lr_scheduler_configs)
    is_alone = len(trainer.optimizers) == 1  # a strategy may have wrapped it
    return {index: it for index, it in schedulers if is_alone or getattr(it, "optimizer", None) is optimizer}


def _options(group: Settings) -> Settings:
    """A group's options, with the rate that it was given, which a warm-up has lowered by now."""
    options = {key: it for key, it in group.items() if key not in ("params", "param_names", "initial_lr")}
    return options | ({"lr": group["initial_lr"]} if "initial_lr" in group else {})


def _comparable(settings: Settings) -> Settings:
    items = settings.items() if isinstance(settings, dict) else ()  # a scheduler of the user's may give anything
    return {key: plain(value, 1) for key, value in items if isinstance(key, str) and key not in _LEFT_OUT}


def first_settings(trainer: Trainer) -> list[Settings]:
    """For each optimizer that has just been built: its type if it is torch's, its groups' options, its schedulers."""
    return [
        {
            "type": type(optimizer).__name__ if type(optimizer).__module__.startswith("torch.optim") else "",
            "groups": [_comparable(_options(group)) for group in optimizer.param_groups],
            "schedulers": [_comparable(it.state_dict()) for it in _schedulers_of(trainer, optimizer).values()],
        }
        for optimizer in trainer.optimizers
    ]


class Changes:
    """Make it before any state is loaded. Then `check` and `apply` go around the loading."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.first = trainer, first_settings(trainer)
        self.groups = [
            [{key: _own_copy(it) for key, it in group.items() if key != "params"} for group in optimizer.param_groups]
            for optimizer in trainer.optimizers
        ]
        self.states = [_own_copy(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs]

    def check(self, checkpoint: Settings, parts: Collection[str]) -> None:
        for now, before in zip(self.first, self._before(checkpoint) if "optimizers" in parts else (), strict=False):
            types = {now["type"], before["type"]}
            if len(types) > 1 and "" not in types and types != {"Adam", "AdamW"}:
                raise MisconfigurationException(
                    f"{self.trainer.ckpt_path} was trained with {before['type']}, whose state {now['type']} cannot use."
                    " To go on with a fresh optimizer, pass `restore=['weights', 'progress', 'data', 'callbacks']`."
                )

    def apply(self, checkpoint: Settings, parts: Collection[str]) -> list[str]:
        """Put the changed settings in the place of the loaded ones. Says, and returns, a few words on each."""
        said: list[str] = []
        for index, before in enumerate(self._before(checkpoint)[: len(self.first)] if "optimizers" in parts else ()):
            optimizer, now = self.trainer.optimizers[index], self.first[index]
            schedulers = _schedulers_of(self.trainer, optimizer)
            of_groups = [_changed(new, old) for new, old in zip(now["groups"], before["groups"], strict=False)]
            pairs = zip(now["schedulers"], before["schedulers"], strict=False) if "schedulers" in parts else ()
            of_schedulers = [_changed(new, old) for new, old in pairs]
            if not any(of_groups + of_schedulers):
                continue
            for changed in of_groups + of_schedulers:
                said += [f"{key} from {old} to {new}" for key, (old, new) in changed.items() if _is_worth_saying(key)]
            for group, fresh, changed in zip(optimizer.param_groups, self.groups[index], of_groups, strict=False):
                _update_group(group, fresh, changed, is_scheduled=bool(schedulers))
            if any(of_schedulers) and self._can_replay(optimizer, self.groups[index], schedulers):
                self._replay(optimizer, self.groups[index], schedulers)
                said = said or ["the schedule"]
                continue
            for (place, scheduler), changed in zip(schedulers.items(), of_schedulers, strict=False):
                state, fresh = scheduler.state_dict(), self.states[place]
                scheduler.load_state_dict(state | {key: _joined(fresh[key], state.get(key)) for key in changed})
        if said := list(dict.fromkeys(said)):
            rank_zero_info(f"Changed since the checkpoint, and in force from here on: {', '.join(said)}.")
        return said

    def _before(self, checkpoint: Settings) -> list[Settings]:
        """The first settings of the start that saved. Where it noted none, those that its other entries give away."""
        if noted := (stamp_in(checkpoint) or {"identity": {}})["identity"].get("optimizers"):
            return noted
        saved, mine = plain(checkpoint.get("hyper_parameters")), plain(self.trainer.lightning_module.hparams)
        shared = saved.keys() & mine.keys() if isinstance(saved, dict) and isinstance(mine, dict) else ()
        old_of = {mine[key]: saved[key] for key in shared if type(mine[key]) is type(saved[key]) is float}
        before, states = copy.deepcopy(self.first), dict(enumerate(checkpoint.get("lr_schedulers") or ()))
        for optimizer, settings in zip(self.trainer.optimizers, before, strict=True):
            for group in settings["groups"]:
                group |= {key: old_of.get(group[key], group[key]) for key in ("lr", "weight_decay") if key in group}
            for place, first in zip(_schedulers_of(self.trainer, optimizer), settings["schedulers"], strict=True):
                first |= {key: states[place][key] for key in _LENGTHS if key in first and key in states.get(place, ())}
                if "base_lrs" in first:
                    first["base_lrs"] = [old_of.get(rate, rate) for rate in first["base_lrs"]]
        return before

    def _can_replay(self, optimizer: Optimizer, groups: list[Settings], schedulers: dict[int, Any]) -> bool:
        """Whether the rates follow from the number of steps alone."""
        kinds = all(isinstance(it, LRScheduler) and not isinstance(it, ReduceLROnPlateau) for it in schedulers.values())
        kinds = kinds and all({"last_epoch", "_schedulers"} & self.states[place].keys() for place in schedulers)
        kinds = kinds and not any(self.trainer.lr_scheduler_configs[place].reduce_on_plateau for place in schedulers)
        has_own_step = is_overridden("lr_scheduler_step", self.trainer.lightning_module)
        return kinds and not has_own_step and len(groups) == len(optimizer.param_groups)

    def _replay(self, optimizer: Optimizer, groups: list[Settings], schedulers: dict[int, Any]) -> None:
        """Take the new schedule from its start to where the run is."""
        steps = {place: _steps_taken(it.state_dict()) for place, it in schedulers.items()}
        for group, fresh in zip(optimizer.param_groups, groups, strict=True):
            for key in ("lr", "initial_lr", "max_lr", "min_lr"):
                if key in fresh:
                    _assign(group, key, fresh[key])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of steps without the optimizer's
            for place, scheduler in schedulers.items():
                scheduler.load_state_dict(_own_copy(self.states[place]))
            for place, scheduler in schedulers.items():
                for _ in range(steps[place] - _steps_taken(self.states[place])):
                    scheduler.step()


def _changed(now: Settings, before: Settings) -> dict[str, tuple[Any, Any]]:
    return {key: (before[key], now[key]) for key in now if key in before and now[key] != before[key]}


def _is_worth_saying(key: str) -> bool:
    return key not in _FOLLOW_FROM_OTHERS and not key.startswith("_")


def _update_group(group: Settings, fresh: Settings, changed: dict[str, tuple[Any, Any]], is_scheduled: bool) -> None:
    """A rate that a schedule has lowered stays lowered by the same factor."""
    for key, (old, new) in changed.items():
        if key == "lr" and is_scheduled and old and isinstance(old, float):
            _assign(group, "lr", new if float(group["lr"]) == old else float(group["lr"]) * new / old)
            if "initial_lr" in group:
                _assign(group, "initial_lr", new)
        elif key in fresh:
            _assign(group, key, fresh[key])


def _assign(group: Settings, key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):  # a compiled or captured step holds on to it
        group[key].fill_(value)
    else:
        group[key] = _own_copy(value)


def _joined(fresh: Any, loaded: Any) -> Any:
    """A list with an entry for each group keeps those of the groups that were added during the fit."""
    return [*fresh, *loaded[len(fresh) :]] if type(fresh) is type(loaded) is list else fresh


def _steps_taken(state: Settings) -> int:
    return int(state["last_epoch"]) if "last_epoch" in state else _steps_taken(state["_schedulers"][0])


def _own_copy(value: Any) -> Any:
    """Of containers and tensors only: a scheduler's state may refer to the optimizer, or to the module."""
    if type(value) is dict:
        return {key: _own_copy(item) for key, item in value.items()}
    if type(value) is list:
        return [_own_copy(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value
