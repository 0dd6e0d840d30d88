"""Checkpoints that leave out frozen weights, and hold a fingerprint of each to notice another base."""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from fulmen.runtime import fingerprints, originals
from fulmen.runtime.fingerprints import Fingerprint, matches
from fulmen.runtime.state import plain_state_dict
from fulmen.utilities.rank_zero import rank_zero_warn

KEY = "frozen_weights"
THAWED_KEY = "thawed_weights"
_STATES = ("state_dict", "current_model_state")  # the second is that of `WeightAveraging`


def _states(checkpoint: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The states that a module may be loaded from."""
    return [checkpoint[key] for key in _STATES if key in checkpoint]


def _averages(checkpoint: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The copies of the module that `StochasticWeightAveraging` keeps."""
    states = [it for it in (checkpoint.get("callbacks") or {}).values() if isinstance(it, dict)]
    return [it["average_model_state"] for it in states if it.get("average_model_state") is not None]


def _owner(key: str, names: Mapping[str, Any]) -> str | None:
    """The parameter that a state's key belongs to. A quantised one has further keys below its name."""
    while key and key not in names:
        key = key.rpartition(".")[0]
    return key or None


def _agreeing(state: Mapping[str, Any], weights: Mapping[str, Fingerprint]) -> dict[str, Fingerprint]:
    return {name: it for name, it in weights.items() if name not in state or matches(state[name], it)}


def _drop(state: dict[str, Any], weights: Mapping[str, Fingerprint]) -> None:
    for key in [key for key in state if _owner(key, weights)]:
        del state[key]


def leave_out(checkpoint: dict[str, Any], module: Module, base: Mapping[str, Fingerprint]) -> None:
    """Drop the weights that still are as in `base`. One that was trained for a while, or averaged into, stays."""
    unchanged = {name: it for name, it in fingerprints.of_frozen(module).items() if base.get(name) == it}
    originals.rely_on(module, unchanged)  # all ranks agree up to here, though only one may hold the states' values
    states = _states(checkpoint)
    for state in states if len(states) > 1 else ():  # the module holds only one of them
        unchanged = _agreeing(state, unchanged)
    for state in states:
        _drop(state, unchanged)
    for average in _averages(checkpoint):
        _drop(average, _agreeing(average, unchanged))
    checkpoint[KEY] = unchanged


def note_thawed(checkpoint: dict[str, Any], module: Module) -> None:
    """Name the weights that this checkpoint holds, and that an earlier one may have left out."""
    if thawed := originals.thawed(module):
        checkpoint[THAWED_KEY] = thawed


def fill_in(checkpoint: dict[str, Any], module: Module, path: Any, strict: bool) -> None:
    """Before a load: complete a checkpoint with the module's frozen weights, if they are the ones that it left out."""
    originals.keep(module, checkpoint.get(THAWED_KEY) or {})
    if not (left_out := checkpoint.get(KEY)):
        return
    own, kept = dict(plain_state_dict(module)), originals.record_of(module).copies
    present = {name: saved for name, saved in left_out.items() if name in own}
    quantised = [name for name, it in present.items() if it["dtype"].is_floating_point != own[name].is_floating_point()]
    if quantised:
        rank_zero_warn(f"{path} cannot be checked against {len(quantised)} frozen weights: only one side is quantised.")
    differing = []
    for name, saved in left_out.items():
        if name in quantised or matches(own.get(name), saved):
            continue
        if name in own and name in kept and matches(kept[name].tensor, saved):
            own[name] = kept[name].tensor
        else:
            differing.append(name)
    if differing:
        _report_other_base(path, differing, strict)
    originals.rely_on(module, present)
    for state in (*_states(checkpoint), *_averages(checkpoint)):
        state.update({key: value for key, value in own.items() if key not in state and _owner(key, present)})


def _report_other_base(path: Any, differing: list[str], strict: bool) -> None:
    names = ", ".join(differing[:8]) + ", ..." * (len(differing) > 8)
    problem = (
        f"{path} holds only trained weights, and was saved on another base than this module's. Of the frozen"
        f" weights, {len(differing)} are missing or differ: {names}."
    )
    if strict:
        raise RuntimeError(
            f"{problem} Build the module anew on the base that the run began with, or set `strict_loading = False`"
            " to go on anyway."
        )
    rank_zero_warn(problem)
