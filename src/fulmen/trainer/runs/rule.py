"""The rule by which a start picks the run to go on with. It reads no file: `search.py` gathers the facts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from fulmen.storage.run_records import DEAD, DIVERGED, FINISHED, INTERRUPTED, RUNNING
from fulmen.trainer.runs.differences import Difference, Weight, differences, of_optimizers
from fulmen.trainer.runs.identity import NAME_VARIABLE, Identity
from fulmen.trainer.runs.settings import OPAQUE, digest_of

_TO_START_AFRESH = (
    f"To start afresh, give this run a name of its own: `Trainer(run_name=...)`, {NAME_VARIABLE} or"
    " `fulmen run --name`. See fulmen's docs/resume.md#which-run-last-continues."
)


@dataclasses.dataclass(eq=False)
class Earlier:
    """What is known of a run on disk."""

    id: str
    identity: Identity
    checkpoint: str = ""  # its furthest that can be used
    status: str = DEAD  # RUNNING only if that is certain
    is_here: bool = True  # whether it used the folder that this run would save to
    has_last_here: bool = False  # whether a "last" file in that folder is its own
    was_requeued: bool = False
    version: str = ""  # the name of its log folder
    parent: str = ""
    started: float = 0.0
    updated: float = 0.0

    def __str__(self) -> str:
        return f"run {self.identity.name or self.id} ({self.checkpoint or 'no checkpoint'})"

    @property
    def is_over(self) -> bool:
        return self.status in (FINISHED, DIVERGED)


@dataclasses.dataclass
class Decision:
    """Go on with `run`; or stop and ask, if there is a `doubt`; or else start afresh."""

    run: Earlier | None = None
    doubt: str = ""
    why_none: str = "there is no checkpoint of this run yet"


def decide(mine: Identity, runs: list[Earlier], asked: bool = True) -> Decision:
    """What a fit does. Unless it has `asked` to resume, it goes on only with an earlier start of its own job."""
    if not asked:
        runs = [run for run in runs if _is_restart(mine, run)]
    inputs_show_turn = _inputs_show_turn(mine, runs)
    judged = {run: _objection(mine, run, inputs_show_turn) for run in runs}
    same = [run for run, objection in judged.items() if objection is None]
    same = same or [run for run in runs if _is_restarted_with_other_draws(mine, run)]
    if same:
        return _among_same(mine, same)
    doubts = [run for run, it in judged.items() if it and it.weight == Weight.DOUBT and _could_go_on(mine, run)]
    if asked and (doubts := _not_superseded(doubts)):
        run = max(doubts, key=lambda it: it.updated)
        return Decision(doubt=_ask_about(run, judged[run].text))  # type: ignore[union-attr]
    if not runs:
        return Decision()
    nearest = max(runs, key=lambda run: (bool(run.checkpoint), run.updated))
    return Decision(why_none=f"{nearest} {judged[nearest].text}")  # type: ignore[union-attr]


def doubt_about_optimizers(mine: Identity, run: Earlier) -> str:
    """For the run that `decide` picked before the optimizers were built. By now the module has its weights."""
    found = None if mine.name or _is_restart(mine, run) else next(of_optimizers(mine, run.identity), None)
    return "" if found is None else _ask_about(run, found.text)


def _ask_about(run: Earlier, difference: str) -> str:
    return (
        f"ckpt_path='last' cannot tell whether to go on with {run}, which {difference}. To go on with it, pass"
        f" ckpt_path={run.checkpoint!r}. {_TO_START_AFRESH}"
    )


def is_branch(mine: Identity, theirs: Identity) -> bool:
    """Whether a fit from a file that the user named is a new run, and not the file's own that goes on."""
    if mine.name and theirs.name:
        return mine.name != theirs.name
    return any(it.is_of_model and it.weight == Weight.OTHER for it in differences(mine, theirs))


def _objection(mine: Identity, run: Earlier, inputs_show_turn: bool) -> Difference | None:
    """The weightiest reason not to take this for the same run."""
    theirs = run.identity
    if mine.name and mine.name != theirs.name:
        return Difference(Weight.OTHER, f"is not named {mine.name!r}")
    if "" not in (mine.task, theirs.task) and mine.task != theirs.task and (not mine.name or run.status == RUNNING):
        return Difference(Weight.OTHER, f"is the array's task {theirs.task}")
    if theirs.fit != mine.fit and not (inputs_show_turn and _has_same_inputs(mine, theirs)):
        # A later fit whose earlier ones have left nothing may be this one, in a program that now leaves those out.
        may_be_mine = theirs.fit > mine.fit and theirs.program != mine.program and run.status != RUNNING
        may_be_mine = may_be_mine and not differences(mine, theirs) and not _of_place(mine, run)
        text = f"is the program's fit {theirs.fit + 1}, not {mine.fit + 1}"
        return Difference(Weight.DOUBT if may_be_mine else Weight.OTHER, text)
    if mine.name:
        return None
    found = [*differences(mine, theirs), *_of_place(mine, run)]
    objection = max(found, key=lambda it: it.weight, default=None)
    if objection is not None and run.status == RUNNING:  # a run that is still training is not the one being restarted
        return Difference(Weight.OTHER, f"is still running, and {objection.text}")
    if objection is not None and objection.weight == Weight.DOUBT:
        return Difference(Weight.DOUBT, ", and ".join(it.text for it in found[:3]))
    return objection


def _of_place(mine: Identity, run: Earlier) -> list[Difference]:
    found = [Difference(Weight.DOUBT, "has a name")] if run.identity.name else []
    if mine.version and not run.is_here and mine.version != run.version:
        is_opaque = digest_of(mine.version)[0] == digest_of(run.version)[0] == OPAQUE
        if not (is_opaque and run.status == INTERRUPTED):  # a version that is the time of the start
            weight = Weight.DOUBT if is_opaque else Weight.OTHER
            found.append(Difference(weight, "has another version", may_be_drawn=True))
    return found


def _has_same_inputs(mine: Identity, theirs: Identity) -> bool:
    """Whether the data, the seed and all the arguments that both have are the same."""
    shared = mine.settings.keys() & theirs.settings.keys()
    has_same_settings = all(mine.settings[name] == theirs.settings[name] for name in shared)
    return has_same_settings and not (mine.has_other_data(theirs) or mine.has_other_seed(theirs))


def _inputs_show_turn(mine: Identity, runs: list[Earlier]) -> bool:
    """A program that skips its finished folds counts its fits differently, but then the data shows which is which."""
    peers = [run.identity for run in runs if (run.identity.name, run.identity.module) == (mine.name, mine.module)]
    in_my_turn = [it for it in peers if it.fit == mine.fit]
    is_other_program = all(it.program != mine.program for it in peers if _has_same_inputs(mine, it))
    return is_other_program and bool(in_my_turn) and not any(_has_same_inputs(mine, it) for it in in_my_turn)


def _is_restart(mine: Identity, run: Earlier) -> bool:
    """Whether the scheduler has started that run's job again."""
    theirs = run.identity
    if not theirs.words:  # release 0.1 noted no job
        return run.was_requeued and any(mine.restarts)
    was_requeued = run.was_requeued and mine.program != theirs.program and _is_same_job(mine, theirs)
    return was_requeued or is_later_start(mine, theirs)


def _is_same_job(mine: Identity, theirs: Identity) -> bool:
    return bool(mine.job) and (mine.job, mine.task) == (theirs.job, theirs.task)


def is_later_start(mine: Identity, theirs: Identity) -> bool:
    """Of the same job. One start may run many commands, and another job may be given the same `--rdzv-id`."""
    if not _is_same_job(mine, theirs):
        return False
    if mine.agents and theirs.agents and not mine.restarts[0]:
        return any(theirs.agents.get(agent, start) != start for agent, start in mine.agents.items())
    return any(mine.restarts) and (mine.restarts, mine.agents) != (theirs.restarts, theirs.agents)


def _is_restarted_with_other_draws(mine: Identity, run: Earlier) -> bool:
    """A job's script stays the same, so what differs in a restart is the program's own doing: a time, id or seed."""
    theirs = run.identity
    if run.is_over or not _is_restart(mine, run) or (mine.name, mine.fit) != (theirs.name, theirs.fit):
        return False
    return all(it.may_be_drawn for it in differences(mine, theirs))


def _could_go_on(mine: Identity, run: Earlier) -> bool:
    """For a run in doubt. A finished one has nothing to lose, unless this start may be meant to extend it."""
    return bool(run.checkpoint) and (not run.is_over or _has_higher_limits(mine, run.identity))


def _has_higher_limits(mine: Identity, theirs: Identity) -> bool:
    pairs = zip(mine.limits, theirs.limits, strict=False)
    return any(before != -1 and (now > before or now == -1) for now, before in pairs)


def _not_superseded(runs: list[Earlier]) -> list[Earlier]:
    """Leave out a run that another took over from, or that was given up for one that has since finished."""
    parents = {run.parent for run in runs if run.checkpoint}
    done = max((run.started for run in runs if run.is_over), default=0.0)
    return [run for run in runs if run.id not in parents and (run.is_over or not 0 < run.updated < done)]


def _among_same(mine: Identity, runs: list[Earlier]) -> Decision:
    runs = _not_superseded(_preferring(runs, lambda run: _is_restart(mine, run)))
    if not (saved := [run for run in runs if run.checkpoint]):
        return Decision(why_none=f"{runs[-1]} left no checkpoint to go on from") if runs else Decision()
    if mine.name:
        saved = [max(saved, key=lambda run: (run.started, run.updated))]
    saved = _preferring(saved, lambda run: not mine.has_other_data(run.identity))
    unfinished = [run for run in saved if not run.is_over]
    if len(unfinished) > 1:
        return Decision(doubt=f"{_cannot_tell('last', unfinished)} {_TO_START_AFRESH}")
    if unfinished and unfinished[0].status == RUNNING:
        return Decision(unfinished[0], f"ckpt_path='last' means {unfinished[0]}, which is still running")
    if unfinished:
        return Decision(unfinished[0])
    # The program may have been edited in ways that we cannot see, so a finished run goes on only on a sign.
    wanted = [
        run
        for run in saved
        if mine.name or run.has_last_here or _is_restart(mine, run) or _has_higher_limits(mine, run.identity)
    ]
    if wanted:
        return Decision(max(wanted, key=lambda run: run.updated))
    return Decision(why_none=f"{saved[-1]} has finished")


def decide_to_evaluate(mine: Identity, runs: list[Earlier], keyword: str = "last") -> Decision:
    """Whose weights `validate`, `test` and `predict` take. Their command and data differ from the fit's anyway."""
    mine, why_none = dataclasses.replace(mine, flags={}, asks_for_last=False), Decision.why_none
    distances = {}
    for run in (run for run in runs if run.checkpoint):
        found = differences(mine, run.identity)
        if mine.name and mine.name != run.identity.name:
            why_none = f"{run} is not named {mine.name!r}"
        elif not mine.name and (other := next((it for it in found if it.is_of_model), None)):
            why_none = f"{run} {other.text}"
        else:
            is_other_task = mine.task != run.identity.task
            distances[run] = (is_other_task, len(found), run.identity.program != mine.program)
    nearest = _not_superseded([run for run, it in distances.items() if it == min(distances.values())])
    if not nearest:
        return Decision(why_none=why_none)
    newest = max(nearest, key=lambda run: run.updated)

    def is_repeat(run: Earlier) -> bool:
        is_alike = mine.name or (run.is_over and not differences(newest.identity, run.identity))
        return run is newest or (run.identity.fit == newest.identity.fit and bool(is_alike))

    return Decision(newest) if all(map(is_repeat, nearest)) else Decision(doubt=_cannot_tell(keyword, nearest))


def _cannot_tell(keyword: str, runs: list[Earlier]) -> str:
    return (
        f"ckpt_path={keyword!r} cannot tell which run is meant: {' or '.join(map(str, runs[:5]))}. Pass the file of"
        " one as `ckpt_path`."
    )


def _preferring(runs: list[Earlier], test: Callable[[Earlier], bool]) -> list[Earlier]:
    return [run for run in runs if test(run)] or runs
