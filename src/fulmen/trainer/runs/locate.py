"""Finding the file that a `ckpt_path` means, and so the run that a fit continues."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from fulmen.runtime.ranks import shutdown
from fulmen.storage import files, old_runs, stamps
from fulmen.storage.interpolations import ResolverWarning
from fulmen.storage.run_records import whole_path
from fulmen.storage.serialization import DamagedCheckpointError
from fulmen.trainer.runs import agent, jobs, rule
from fulmen.trainer.runs.current_run import CurrentRun
from fulmen.trainer.runs.identity import Identity, savers_of
from fulmen.trainer.runs.search import Found, Search, changed_number, is_alive, records_near
from fulmen.utilities.exceptions import did_you_mean
from fulmen.utilities.overrides import accepted
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

Result = TypeVar("Result")

_SECONDS_TO_DIE = 6  # that the ranks of a killed launcher take


@dataclasses.dataclass
class Choice:
    """What a `ckpt_path` has come to."""

    paths: list[str] = dataclasses.field(default_factory=list)  # to try in turn
    run: Found | None = None  # None for files that name no run
    why_none: str = ""
    folders: list[str] = dataclasses.field(default_factory=list)  # to save to, if they are not this start's own
    # A fit's optimizers are built only later, and `confirm` then decides again with their settings.
    doubt: str = ""
    among: list[rule.Earlier] = dataclasses.field(default_factory=list)


def best_path(trainer: Trainer) -> str:
    callback = trainer.checkpoint_callback
    if path := getattr(callback, "best_model_path", ""):
        if getattr(callback, "monitor", "") is None and (stopper := trainer.early_stopping_callback) is not None:
            rank_zero_warn(
                f"No checkpoint is ranked, so the newest stands for the best. To keep the one with the best"
                f" {stopper.monitor!r}, add `ModelCheckpoint(monitor={stopper.monitor!r})`."
            )
        return path
    why = (
        "checkpointing is off"
        if callback is None
        else "fast_dev_run saves none"
        if trainer.fast_dev_run
        else "none was saved"
    )
    raise ValueError(f"There is no best checkpoint: {why}. Pass the model, or the path of a checkpoint.")


def _on_rank_zero(trainer: Trainer, function: Callable[[], Result]) -> Result:
    """Give every rank the function's result, or its error."""
    outcome: Any = None
    try:
        outcome = function() if trainer.is_global_zero else None
    except RuntimeError as error:
        outcome = error
    if isinstance(outcome := trainer.strategy.broadcast(outcome), RuntimeError):
        raise outcome
    return outcome


def _decide(search: Search, identity: Identity, keyword: str | None) -> Choice:
    """Apply the rule. The run that it picks has its files checked, which may change the facts."""
    trainer, deadline = search.trainer, time.monotonic() + _SECONDS_TO_DIE
    while True:
        facts = [it for it in search.facts() if it.was_requeued or keyword != "hpc"]
        if trainer.state.fn == "fit" and keyword != "best":
            decision = rule.decide(identity, facts, asked=keyword is not None)
        elif own := [it for it in facts if it.id == trainer.run_id]:
            decision = rule.Decision(own[0] if own[0].checkpoint else None)
        else:
            decision = rule.decide_to_evaluate(identity, facts, keyword or "last")
        if decision.run is None:
            return Choice(why_none=decision.why_none, doubt=decision.doubt, among=facts if decision.doubt else [])
        run = search.runs[decision.run.id]
        if not run.is_confirmed:
            search.confirm(run)
        elif not decision.doubt:
            damaged = search.damaged_lasts() if run.record is None else []
            paths, folders = [*damaged, *run.furthest(search.only_full)], [] if run.is_here else run.folders()
            return Choice(paths, run, folders=folders, among=[decision.run])
        elif time.monotonic() < deadline:
            time.sleep(0.2)
        else:
            latest = run.record.attempts[-1] if run.record is not None else {}
            advice = f" as process {latest.get('pid')} on {latest.get('host')}. Stop that one, or give this run a name"
            return Choice(doubt=f"{decision.doubt}{advice} of its own: `Trainer(run_name=...)`.", among=facts)


def _last(trainer: Trainer, identity: Identity) -> Choice:
    fitting = trainer.state.fn == "fit"
    search = Search(trainer, only_full=fitting)
    if not fitting and trainer.run_id and trainer.global_step and not search.lasts:
        return Choice()  # no checkpoint is as far as the module itself
    choice = _decide(search, identity, "last")
    if choice.paths or choice.doubt:
        return choice
    paths, why_not = search.unstamped_paths(identity) if not identity.name else ([], "")
    if paths or (marker := _first_release_marker(trainer)) is None:
        return Choice(paths, why_none=why_not or choice.why_none)
    before = [saver.dirpath for saver in savers_of(trainer)]
    _use_folders(trainer, marker[1]["folders"])
    paths = Search(trainer, only_full=fitting).unstamped_paths(identity)[0]
    _use_folders(trainer, before)
    return Choice(paths, why_none=choice.why_none, folders=marker[1]["folders"] if paths else [])


def _first_release_marker(trainer: Trainer) -> tuple[str, dict[str, Any]] | None:
    return old_runs.first_release_marker(trainer.default_root_dir, type(trainer.lightning_module).__qualname__)


def _restarted(trainer: Trainer, identity: Identity, keyword: str | None) -> Choice:
    """For "hpc", and for a job that was given no `ckpt_path`."""
    is_sure = keyword is not None or any(identity.restarts)
    if not (is_sure or identity.agents or jobs.requeue_files(trainer.default_root_dir)):
        return Choice()
    search = Search(trainer, only_full=True)
    choice = _decide(search, identity, keyword)
    if choice.doubt:
        raise RuntimeError(choice.doubt)
    if choice.paths or not is_sure:
        return dataclasses.replace(choice, among=[])
    unstamped = [path for path in search.requeued if stamps.read_stamp(path) is None]  # Lightning's
    return Choice([path for path in unstamped if not changed_number(stamps.outline_of(path), identity)])


def _past_named_file(trainer: Trainer, identity: Identity) -> Choice:
    """What an earlier start of this job saved after it began from a named file, to which it must not go back."""
    choice = _restarted(trainer, identity, None)

    def is_past(path: str) -> bool:
        theirs = Identity.from_stored((stamps.read_stamp(path) or {}).get("identity", {}))
        return theirs.names_file and theirs.phase >= identity.phase and rule.is_later_start(identity, theirs)

    return dataclasses.replace(choice, paths=list(filter(is_past, choice.paths)))


def _best(trainer: Trainer, identity: Identity) -> Choice:
    """The best checkpoint of the run that "last" would find, for a Trainer that has not fitted it itself."""
    choice = _decide(Search(trainer, only_full=False), identity, "best")
    if choice.run is None:
        return choice
    monitor = getattr(trainer.checkpoint_callback, "monitor", None)
    ranked = list(choice.run.record.best) if choice.run.record is not None and choice.run.record.written_at else []
    for path in choice.paths if not ranked else ():  # each full checkpoint knows the best up to then
        states = (stamps.outline_of(path) or {}).get("callbacks") or {}
        for state in (it for it in states.values() if isinstance(it, dict) and it.get("best_model_path")):
            beside = os.path.join(os.path.dirname(path), os.path.basename(state["best_model_path"]))
            ranked.append({"path": beside, "monitor": state.get("monitor")})
        if ranked:
            break
    fitting = [it["path"] for it in ranked if monitor in (None, it["monitor"]) and stamps.is_there(it["path"])]
    why_none = f"run {choice.run.id} has no checkpoint that is ranked by {monitor!r}"
    return Choice(fitting[:1], choice.run if trainer.state.fn != "fit" else None, why_none)


def _use_folders(trainer: Trainer, folders: list[str]) -> None:
    """A resumed run saves where it did before, though its logger has picked a new version."""
    for saver, folder in zip(savers_of(trainer), folders, strict=False):
        if saver.folder_is_derived:
            saver.dirpath = folder


def _choose(trainer: Trainer, ckpt_path: Any, identity: Identity) -> Choice:
    fitting, fn = trainer.state.fn == "fit", getattr(trainer.state.fn, "value", "")
    if fitting and jobs.may_be_restarted():  # torchrun's agents each count only the failures on their own node
        of_ranks = trainer.strategy.exchange(jobs.restarts(), "counting restarts")
        identity.restarts = [sum(counts) for counts in zip(*of_ranks, strict=True)]
    is_trial = trainer.fast_dev_run or any(getattr(it, "_early_exit", False) for it in trainer.callbacks)  # the Tuner's
    may_be_restart = fitting and not is_trial and jobs.may_be_restarted()
    if ckpt_path is None and not may_be_restart:
        return Choice()
    if identity.names_file and may_be_restart:
        own = _on_rank_zero(trainer, lambda: _past_named_file(trainer, identity))
        if own.paths:
            _use_folders(trainer, own.folders)
            return own
    has_fitted = trainer.fast_dev_run or trainer.run_id
    if ckpt_path == "best" and (has_fitted or getattr(trainer.checkpoint_callback, "best_model_path", True)):
        return Choice([best_path(trainer)])
    if ckpt_path not in (None, "hpc", "last", "best"):
        return Choice([ckpt_path])
    look = {"last": _last, "best": _best}.get(ckpt_path, functools.partial(_restarted, keyword=ckpt_path))
    choice = _on_rank_zero(trainer, lambda: look(trainer, identity))
    if choice.doubt and not (fitting and ckpt_path == "last"):
        raise RuntimeError(choice.doubt)
    _use_folders(trainer, choice.folders if fitting else [])
    if choice.paths or choice.doubt or ckpt_path is None:
        return choice
    if ckpt_path == "hpc":
        raise ValueError(f"ckpt_path='hpc', but {trainer.default_root_dir} has no requeued checkpoint of this run.")
    if ckpt_path == "best":
        raise ValueError(f"There is no best checkpoint: {choice.why_none}. Pass the path of a checkpoint.")
    if fitting:
        _say_afresh(choice.why_none if trainer.checkpoint_callbacks else "checkpointing is off")
    elif trainer.global_step:
        rank_zero_warn("There is no last checkpoint, so the module's present weights are used.")
    else:
        raise FileNotFoundError(f"ckpt_path='last' found no checkpoint to {fn}: {choice.why_none}. Pass a file's path.")
    return choice


def _say_afresh(reason: str) -> None:
    rank_zero_info(f"Starting afresh: {reason}.")


def confirm(trainer: Trainer, identity: Identity, choice: Choice) -> None:
    """Decide again, now that the optimizers' settings are known. Raises if the choice is in doubt."""

    def look_again() -> None:
        if not choice.doubt:
            if doubt := rule.doubt_about_optimizers(identity, choice.among[0]):
                raise RuntimeError(doubt)
            return
        decision = rule.decide(identity, choice.among)
        if decision.doubt or decision.run is not None:
            raise RuntimeError(choice.doubt)
        _say_afresh(decision.why_none)

    if choice.among:
        _on_rank_zero(trainer, look_again)


def load(trainer: Trainer, ckpt_path: Any, weights_only: bool | None, identity: Identity) -> tuple[Any, Any, Choice]:
    """The path and the contents of the checkpoint that is meant, or None for both, and how it was chosen."""
    choice = _choose(trainer, ckpt_path, identity)
    damage: list[DamagedCheckpointError] = []
    for path in choice.paths:
        if files.is_local(path) and not stamps.is_there(path):
            if trainer.node_rank > 0 and path != ckpt_path:  # rank 0 has found it, on another machine
                raise FileNotFoundError(
                    f"Rank 0 resumes from {path}, which node {trainer.node_rank} cannot see. Keep checkpoints on "
                    "shared storage, or copy the file to that path on every node."
                )
            folder, name = os.path.split(str(path))
            nearest = did_you_mean(name, [*files.listdir(folder or "."), "best", "last"])
            raise FileNotFoundError(f"ckpt_path={str(path)!r} does not exist.{nearest}")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ResolverWarning)  # the module keeps its own hyperparameters
                options = accepted(trainer.strategy.load_checkpoint, weights_only=weights_only)
                checkpoint = trainer.strategy.load_checkpoint(path, **options)
        except DamagedCheckpointError as error:
            damage.append(error)
            continue
        stamp = stamps.stamp_in(checkpoint)
        if choice.run is not None and stamp is not None and stamp["id"] != choice.run.id:
            continue  # the record's file is gone, and another run has used its name
        if damage:
            rank_zero_warn(f"{' '.join(map(str, damage))} The newest intact one, {path}, is used instead.")
        if choice.run is not None and trainer.state.fn == "fit":
            rank_zero_info(
                f"Resuming run {identity.name or choice.run.id} at step {checkpoint.get('global_step')} from {path}"
            )
        else:
            rank_zero_info(f"Restoring {path}")
        return path, checkpoint, choice
    if damage:
        raise damage[0]
    return None, None, choice if choice.doubt else Choice()


@contextlib.contextmanager
def naming_the_way_out(identity: Identity, choice: Choice) -> Iterator[None]:
    """Around loading the weights. A name finds its run whatever has changed, and a hook may still adapt them."""
    try:
        yield
    except RuntimeError as error:
        if not identity.name or choice.run is None or choice.run.identity().shapes == identity.shapes:
            raise
        raise RuntimeError(
            f"The run named {identity.name!r} has weights of other shapes. To train this module afresh, give it"
            f" another name. {error}"
        ) from None


def refuse_idle_change(identity: Identity, checkpoint: dict[str, Any], changed: list[str]) -> None:
    """A name finds its run with any settings. If that run is over, the old weights would pass for the new ones'."""
    stamp = stamps.stamp_in(checkpoint)
    if not (changed and identity.name and identity.asks_for_last and stamp and stamp["is_at_limit"]):
        return
    theirs = Identity.from_stored(stamp["identity"])
    is_as_before = (theirs.limits, theirs.processes) == (identity.limits, identity.processes)
    if is_as_before and not rule.is_later_start(identity, theirs):
        raise RuntimeError(
            f"The run named {identity.name!r} has finished, so nothing would be trained with this change:"
            f" {', '.join(changed)}. Give the run another name to start afresh, or higher limits to go on."
        )


def is_outrun(identity: Identity, checkpoint: dict[str, Any] | None, choice: Choice) -> bool:
    """Whether an earlier start of this job finished this fit, and has only a checkpoint of a later one left."""
    if choice.run is None or (stamp := stamps.stamp_in(checkpoint)) is None:
        return False
    theirs = Identity.from_stored(stamp["identity"])
    return theirs.phase > identity.phase and rule.is_later_start(identity, theirs)


def run_to_fit(trainer: Trainer, identity: Identity, checkpoint: dict[str, Any] | None, choice: Choice) -> CurrentRun:
    """The checkpoint's run if this fit goes on with it in its own folder, or else a new one."""
    stamp = stamps.stamp_in(checkpoint)

    def decide() -> CurrentRun:
        run = CurrentRun.new(trainer, identity, parent=stamp["id"] if stamp else "")
        folders = [whole_path(saver.dirpath) for saver in savers_of(trainer) if saver.dirpath]
        if choice.run is not None:
            run_id, record = choice.run.id, choice.run.record
            attempt = max(it["order"][0] for it in choice.run.checkpoints.values())
        elif stamp is not None and not rule.is_branch(identity, Identity.from_stored(stamp["identity"])):
            run_id, attempt = stamp["id"], stamp["order"][0]
            records = (it for it in records_near(trainer) if it.id == run_id)
            record = next((it for it in records if not set(it.folders).isdisjoint(folders)), None)
            is_here = record is not None or whole_path(trainer.ckpt_path).startswith(tuple(it + "/" for it in folders))
            if not is_here or is_alive(record):
                return run
        else:
            marker = _first_release_marker(trainer) if checkpoint is not None else None
            if marker is not None and marker[1]["only_for_resuming"] == trainer.ckpt_path:
                run.record.spare = whole_path(trainer.ckpt_path)
            return run
        if record is None or not record.written_at:  # none is kept with these files
            record, run.record.id, run.record.parent = run.record, run_id, ""
        return CurrentRun(identity, record, attempt)

    return _on_rank_zero(trainer, decide)


def follow_move(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Rewrite the paths in a checkpoint of this run, if its folder has been moved or copied since."""
    stamp, states = stamps.stamp_in(checkpoint), checkpoint.get("callbacks") or {}
    for saver in savers_of(trainer) if stamp is not None and stamp["id"] == trainer.run_id else ():
        old = (states.get(saver.state_key) or {}).get("dirpath")
        if old and saver.dirpath and old != saver.dirpath:
            for table in (states, checkpoint["fulmen"].get("callbacks", {})):
                if saver.state_key in table:
                    table[saver.state_key] = _moved(table[saver.state_key], str(old), saver.dirpath)


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    if isinstance(value, str) and value.startswith(os.path.join(old, "")):
        return os.path.join(new, value.removeprefix(os.path.join(old, "")))
    return new if isinstance(value, str) and value == old else value


def clear_after_finished_run(trainer: Trainer, run: CurrentRun) -> None:
    """Leave the files that an uninterrupted run would have: none that only served to resume."""
    savers, spare = savers_of(trainer), run.record.spare
    if not trainer.is_global_zero:
        return
    for path in jobs.requeue_files(trainer.default_root_dir) if run.identity.job else ():
        if path.endswith(f"_{run.record.id}.ckpt"):
            trainer.strategy.remove_checkpoint(path)
    kept = {path for it in savers for path in (*it.kept_files(), it.last_model_path if it.save_last else "") if path}
    if spare and files.exists(spare) and any(map(files.exists, kept)):
        if (stamps.read_stamp(spare) or {"id": run.record.id})["id"] == run.record.id:
            _remove_spare(trainer, spare)
        run.record.spare = spare if agent.will_restart() else ""
    marker = _first_release_marker(trainer)
    if savers and marker is not None and marker[1]["folders"] == [saver.dirpath for saver in savers]:
        files.remove(marker[0])


def _remove_spare(trainer: Trainer, path: str) -> None:
    if agent.will_restart():  # until the program has ended well, the file saves a restart from training again
        shutdown.at_exit(lambda: None if shutdown.fatal_error() else files.remove(path), priority=0)
    else:
        trainer.strategy.remove_checkpoint(path)
