"""Being told to stop: all ranks finish the step, save, and exit, and the same command later goes on from there."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import signal
import sys
import threading
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from fulmen.callbacks import ModelCheckpoint
from fulmen.data.worker_signals import workers_shielded
from fulmen.runtime.environments import SLURMEnvironment
from fulmen.storage import files
from fulmen.utilities.exceptions import SIGTERMException
from fulmen.utilities.rank_zero import rank_zero_info

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_SIGTERM, _REQUEUE, _SHOULD_STOP = "sigterm", "requeue", "should_stop"


def _slurm(trainer: Trainer) -> Any:
    environment = trainer.strategy.cluster_environment
    environment = environment or (SLURMEnvironment() if SLURMEnvironment.detect() else None)
    return environment if isinstance(environment, SLURMEnvironment) and environment.auto_requeue else None


@contextlib.contextmanager
def handling_signals(trainer: Trainer) -> Iterator[None]:
    """Turn SIGTERM, and SLURM's warning, into flags that the loop acts on. A handler of the user's still runs."""
    trainer.fit_loop.preempted, trainer.received_sigterm, trainer.raised_flags = None, False, frozenset()
    flags = {signal.SIGTERM: _SIGTERM} if threading.current_thread() is threading.main_thread() else {}
    if flags and (slurm := _slurm(trainer)) is not None and slurm.requeue_signal is not None:
        flags[slurm.requeue_signal] = _REQUEUE
    process, previous = os.getpid(), {number: signal.getsignal(number) for number in flags}

    def handle(number: Any, frame: Any) -> None:
        if os.getpid() != process:  # a process that the user forked has no loop to tell
            os._exit(128 + number)
        trainer.received_sigterm = trainer.received_sigterm or flags[number] == _SIGTERM
        trainer.strategy.flags.post(flags[number])
        if callable(handler := previous[number]):
            handler(number, frame)

    for number in flags:
        signal.signal(number, handle)
    try:
        with workers_shielded(flags):
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        trainer.strategy.flags.pending.difference_update((_SIGTERM, _REQUEUE, _SHOULD_STOP))
    if trainer.received_sigterm:  # it came after the last step, with nothing left to save
        raise SIGTERMException


def _note(trainer: Trainer, flags: Any) -> None:
    if _SIGTERM in flags:
        trainer.received_sigterm = True
    if _SHOULD_STOP in flags:
        trainer.should_stop = True
    loop = trainer.fit_loop
    loop.preempted = loop.preempted or next((flag for flag in (_REQUEUE, _SIGTERM) if flag in flags), None)


def act_on_flags(trainer: Trainer) -> None:
    """After a batch, stop if a signal asks for it. Several ranks first finish their window, to save no gradients."""
    _note(trainer, trainer.raised_flags)
    if trainer.fit_loop.preempted and not (trainer.world_size > 1 and trainer.fit_loop._should_accumulate()):
        stop(trainer)


def agree_to_stop(trainer: Trainer) -> None:
    """`should_stop` holds at once if every rank has set it. Otherwise it becomes a flag, to stop all in one step."""
    strategy, may_stop = trainer.strategy, trainer.fit_loop._can_stop_early
    if trainer.world_size > 1 and may_stop and strategy.meet(_SHOULD_STOP, None, math.inf) is None:
        trainer.should_stop = False
        strategy.flags.post(_SHOULD_STOP)


def until_preempted(trainer: Trainer, batches: Iterator[Any]) -> Iterator[Any]:
    """Yield a validation's batches on several ranks, but stop at a signal: the job may be killed before they end."""
    flags = trainer.strategy.flags
    for step, batch in enumerate(batches):
        yield batch
        if trainer.fit_loop.preempted or not flags.foresee(step).isdisjoint((_SIGTERM, _REQUEUE)):
            break
    for pending in trainer.strategy.exchange(list(flags.pending), "the end of a validation loader"):
        _note(trainer, pending)
    if trainer.fit_loop.preempted:
        stop(trainer)


def agree_between_epochs(trainer: Trainer) -> None:
    """Share any rank's request to stop, and any signal that came during validation or the epoch's last hooks."""
    mine = (trainer.should_stop, list(trainer.strategy.flags.pending))
    for should_stop, flags in trainer.strategy.exchange(mine, "the end of a training epoch"):
        trainer.should_stop = trainer.should_stop or should_stop
        _note(trainer, flags)
    if trainer.fit_loop.preempted:
        stop(trainer)


def stop(trainer: Trainer) -> NoReturn:
    """Save where the next run will look, and exit."""
    savers = _savers(trainer)
    if trainer.fit_loop.preempted == _REQUEUE:
        number = trainer.strategy.broadcast(max(requeue_checkpoints(trainer.default_root_dir), default=0) + 1)
        trainer.save_checkpoint(os.path.join(trainer.default_root_dir, f"hpc_ckpt_{number}.ckpt"))
        getattr(trainer.strategy.checkpoint_io, "wait", lambda: None)()
        if trainer.is_global_zero:
            _slurm(trainer).requeue()
    elif savers and not trainer.sanity_checking and not trainer.fast_dev_run:
        saver = next((it for it in savers if it.save_last and not it.save_weights_only), savers[0])
        path = saver.last_model_path = saver._last_path(trainer, saver._monitor_candidates(trainer))
        if trainer.is_global_zero:
            note = {"folders": [it.dirpath for it in savers], "only_for_resuming": None if saver.save_last else path}
            with files.atomic_write(_note_path(trainer)) as file:
                file.write(json.dumps(note).encode())
        trainer.save_checkpoint(path)
        rank_zero_info(f"Stopping on SIGTERM. Saved {path}; `fit(..., ckpt_path='last')` goes on from there.")
    raise SIGTERMException


def requeue_checkpoints(folder: str) -> dict[int, str]:
    """The checkpoints of a requeued SLURM job by their numbers, newest first."""
    matches = filter(None, (re.fullmatch(r"hpc_ckpt_(\d+)\.ckpt", name) for name in files.listdir(folder)))
    return dict(sorted(((int(match[1]), os.path.join(folder, match[0])) for match in matches), reverse=True))


def _savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]


def _note_path(trainer: Trainer) -> str:
    """Where a pre-empted run says which folders it used, since the next one's logger will choose a new version."""
    command = "\0".join([os.path.basename(sys.argv[0]), *sys.argv[1:], type(trainer.lightning_module).__qualname__])
    return os.path.join(trainer.default_root_dir, f".preempted-{zlib.crc32(os.fsencode(command)):08x}.json")


def _read_note(trainer: Trainer) -> dict[str, Any] | None:
    if not files.exists(_note_path(trainer)):
        return None
    with files.open_file(_note_path(trainer)) as file:
        return json.load(file)


def return_to_preempted_folders(trainer: Trainer) -> None:
    note = trainer.strategy.broadcast(_read_note(trainer) if trainer.is_global_zero else None)
    for saver, folder in zip(_savers(trainer), note["folders"] if note else (), strict=False):
        if saver._folder_is_derived:
            saver.dirpath = folder


def clear_after_finished_run(trainer: Trainer) -> None:
    """Leave the files that an uninterrupted run would have: none that only served to resume."""
    savers = _savers(trainer)
    note = _read_note(trainer) if savers and trainer.is_global_zero else None
    if note is None or note["folders"] != [saver.dirpath for saver in savers]:
        return
    spare = note["only_for_resuming"]
    newer = [it.best_model_path for it in savers if it.best_model_path and files.exists(it.best_model_path)]
    if spare and files.exists(spare) and newer:
        trainer.strategy.remove_checkpoint(spare)
    files.remove(_note_path(trainer))
