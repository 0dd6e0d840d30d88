"""How an earlier run differs from this one, and how much each difference says."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from fulmen.trainer.runs.identity import CERTAIN, Identity
from fulmen.trainer.runs.settings import NUMBER, OPAQUE, digest_of, digests, flattened, short_name


class Weight(enum.IntEnum):
    NONE = 0
    DOUBT = 1  # the same run may have changed so between two starts
    OTHER = 2  # plainly another experiment


class Difference(NamedTuple):
    weight: Weight
    text: str  # the end of a sentence about the earlier run
    is_of_model: bool = False  # whether the earlier run's weights are those of another model
    may_be_drawn: bool = False  # whether a program may come to it by itself, so that a restarted job has it too


def differences(mine: Identity, theirs: Identity) -> list[Difference]:
    """The weightiest first. The name, the job and the turn are left to `rule.py`."""
    changed, dropped = _changed_words(mine, theirs)
    passed_over = set(map(short_name, dropped)) if _now_asks(mine, theirs) else set()
    found = [
        *_of_model(mine, theirs, bool(changed)),
        *_of_settings(mine, theirs, passed_over, bool(changed)),
        *_of_inputs(mine, theirs, bool(changed)),
        *of_optimizers(mine, theirs),
        *_of_flags(mine, theirs),
        *changed,
    ]
    return sorted(found, key=lambda it: -it.weight)


def _now_asks(mine: Identity, theirs: Identity) -> bool:
    """Whether "last" has been added since. A sweep passes it to every trial, but this user means to continue a run.

    Then the options that they have left out, and the paths that they have changed, raise no doubt.
    """
    return mine.asks_for_last and not theirs.asks_for_last and bool(theirs.words)


def _changed_words(mine: Identity, theirs: Identity) -> tuple[list[Difference], list[str]]:
    """The differences of the two commands, and the options that only the earlier one has."""
    if not theirs.words:
        return [Difference(Weight.DOUBT, "had another command line")] * (mine.command != theirs.command), []
    if all(any(name.startswith("config.") for name in it.settings) for it in (mine, theirs)):
        return [], []  # a CLI's config has all that its command says
    found, lenient = [], _now_asks(mine, theirs)
    for name in sorted(mine.words.keys() | theirs.words.keys()):
        now, before = mine.words.get(name), theirs.words.get(name)
        is_opaque = now is not None and before is not None and now[0] == before[0] == OPAQUE
        if now != before and not (lenient and (now is None or is_opaque)):
            how = "also had" if now is None else "did not have" if before is None else "had another"
            found.append(Difference(Weight.DOUBT, f"{how} {name} in its command", may_be_drawn=is_opaque))
    return found, [name for name in theirs.words if name not in mine.words]


def _of_model(mine: Identity, theirs: Identity, has_other_command: bool) -> Iterator[Difference]:
    if theirs.module != mine.module:
        yield Difference(Weight.OTHER, f"trains {theirs.module}", is_of_model=True)
    if None not in (mine.shapes, theirs.shapes) and mine.shapes != theirs.shapes:
        yield Difference(Weight.OTHER, "has weights of other shapes", is_of_model=True)
    elif None not in (mine.layers, theirs.layers) and mine.layers != theirs.layers:
        yield Difference(Weight.OTHER if has_other_command else Weight.DOUBT, "has other layers", is_of_model=True)
    names = [[digest_of(name) for name in it.filenames] for it in (mine, theirs)]
    if all(names) and set(names[0]).isdisjoint(names[1]):
        is_opaque = names[0][0][0] == names[1][0][0] == OPAQUE
        text = f"names its files {theirs.filenames[0]!r}"
        yield Difference(Weight.DOUBT if is_opaque else Weight.OTHER, text, not is_opaque, may_be_drawn=True)


def _of_settings(
    mine: Identity, theirs: Identity, passed_over: set[str], has_other_command: bool
) -> Iterator[Difference]:
    is_repeated = not has_other_command and mine.program != theirs.program
    for name in sorted(mine.settings.keys() | theirs.settings.keys()):
        now, before, owner = mine.settings.get(name), theirs.settings.get(name), name.partition(".")[0]
        if now == before or not (theirs.words or owner == "hparams"):  # release 0.1 kept no others
            continue
        kinds = {it[0] for it in (now, before) if it}
        if owner == "module" and (short_name(name) in passed_over or (OPAQUE in kinds and _now_asks(mine, theirs))):
            continue
        # One who resumes on other machines changes the batch size, and one who resumes may retune a callback.
        is_tuning = name.startswith("config.trainer.") or (short_name(name) == "batch_size" and owner != "hparams")
        # The same command may compute a number anew, such as the mean of a split that it draws.
        is_computed = is_repeated and owner in ("module", "data") and kinds == {NUMBER}
        is_plain = None not in (now, before) and OPAQUE not in kinds and not (is_tuning or is_computed)
        weight = Weight.OTHER if is_plain else Weight.DOUBT
        may_be_drawn = is_computed or NUMBER not in kinds
        yield Difference(weight, _about(name, mine, theirs), is_plain and owner == "hparams", may_be_drawn)


def _about(name: str, mine: Identity, theirs: Identity) -> str:
    shown = name.removeprefix("hparams.").removeprefix("config.")
    now, before = (dict(flattened(it.hparams, "hparams.")) for it in (mine, theirs))
    if name in now and name in before:
        return f"has {shown}={before[name]}, not {now[name]}"
    how = "has no" if name not in theirs.settings else "also has" if name not in mine.settings else "has another"
    return f"{how} {shown}"


def _of_inputs(mine: Identity, theirs: Identity, has_other_command: bool) -> Iterator[Difference]:
    """Neither is proof alone, since a program may pick its seed or its split at random."""
    weight = Weight.OTHER if has_other_command or mine.program == theirs.program else Weight.DOUBT
    if mine.has_other_seed(theirs):
        yield Difference(weight, f"has the seed {theirs.seed}, not {mine.seed}", may_be_drawn=True)
    elif mine.has_other_data(theirs):
        is_seeded = None not in (mine.seed, theirs.seed)
        if is_seeded or mine.data.get(CERTAIN) != theirs.data.get(CERTAIN, mine.data.get(CERTAIN)):
            yield Difference(weight, "has other data", may_be_drawn=True)


def of_optimizers(mine: Identity, theirs: Identity) -> Iterator[Difference]:
    if mine.processes != theirs.processes:  # a rate is often scaled by their number
        return
    for now, before in zip(mine.optimizers, theirs.optimizers, strict=False):
        if now["type"] != before["type"] and "" not in (now["type"], before["type"]):
            yield Difference(Weight.OTHER, f"trains with {before['type']}, not {now['type']}")
        for group, old in zip(now["groups"], before["groups"], strict=False):
            for key in digests(group, "").keys() & old.keys():
                if group[key] != old[key]:
                    yield Difference(Weight.OTHER, f"began with {key}={old[key]}, not {group[key]}")


def _of_flags(mine: Identity, theirs: Identity) -> Iterator[Difference]:
    for name in sorted(mine.flags.keys() & theirs.flags.keys()):
        keeps_batch = name == "accumulate_grad_batches" and mine.processes != theirs.processes
        if mine.flags[name] != theirs.flags[name] and not keeps_batch:
            yield Difference(Weight.DOUBT, f"has {name}={theirs.flags[name]}, not {mine.flags[name]}")
