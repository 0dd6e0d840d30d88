"""Being told to stop: all ranks finish the step, save, and exit, and the same command later goes on from there."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from fulmen.data.waits import ended_a_fetch
from fulmen.runtime.environments import SLURMEnvironment
from fulmen.storage.checkpoint_io import wait_for_writes
from fulmen.storage.run_records import whole_path
from fulmen.trainer.checkpoints import saving
from fulmen.trainer.runs import jobs
from fulmen.trainer.runs.identity import savers_of
from fulmen.trainer.states import TrainerStatus
from fulmen.trainer.stopping.signals import Signals, Stalled, output_is_closed
from fulmen.utilities.exceptions import SIGTERMException
from fulmen.utilities.rank_zero import log, rank_zero_info

if TYPE_CHECKING:
    from fulmen.callbacks import ModelCheckpoint
    from fulmen.trainer.trainer import Trainer

_SIGTERM, _REQUEUE, _CTRL_C, _SHOULD_STOP = "SIGTERM", "requeue", "Ctrl-C", "should_stop"
_STOPS = (_REQUEUE, _SIGTERM, _CTRL_C)  # in the order in which they count


def _slurm(trainer: Trainer) -> Any:
    environment = trainer.strategy.cluster_environment
    environment = environment or (SLURMEnvironment() if SLURMEnvironment.detect() else None)
    return environment if isinstance(environment, SLURMEnvironment) and environment.auto_requeue else None


def _requeue_signal(trainer: Trainer) -> int | None:
    """SLURM's warning, unless the program has a handler for that signal, and so its own use for it."""
    number = getattr(_slurm(trainer), "requeue_signal", None)
    return None if number is None or callable(signal.getsignal(number)) else number


@contextlib.contextmanager
def requeueing_when_warned(trainer: Trainer) -> Iterator[None]:
    """For `validate`, `test` and `predict`. They have nothing to save, and go on until SLURM ends the job."""
    number = _requeue_signal(trainer) if threading.current_thread() is threading.main_thread() else None
    if number is None:
        yield
        return
    process = os.getpid()  # a loader's workers inherit the handler
    previous = signal.signal(
        number, lambda *_: trainer.is_global_zero and os.getpid() == process and _slurm(trainer).requeue()
    )
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if previous is None else previous)


@contextlib.contextmanager
def handling_signals(trainer: Trainer) -> Iterator[Signals]:
    """Turn SIGTERM, SLURM's warning and the first Ctrl-C into flags that the loop acts on."""
    loop, context = trainer.fit_loop, trainer.fit_loop.context
    loop.preempted, trainer.received_sigterm, trainer.raised_flags = None, False, frozenset()
    flags: dict[int, str] = {signal.SIGTERM: _SIGTERM}
    if (warning := _requeue_signal(trainer)) is not None:
        flags[warning] = _REQUEUE
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler and savers_of(trainer):
        flags[signal.SIGINT] = _CTRL_C

    def note(number: int) -> None:
        if number == signal.SIGINT and not (signals.is_training and _has_work_to_save(trainer)):
            raise KeyboardInterrupt
        trainer.received_sigterm = trainer.received_sigterm or flags[number] == _SIGTERM
        trainer.strategy.flags.post(flags[number])
        if trainer.world_size == 1:
            context.stops_now = True
            _note(trainer, [flags[number]])

    def take_over() -> None:
        try:
            if (device := trainer.strategy.root_device).type == "cuda":
                torch.cuda.set_device(device)  # each thread has its own
            _save_cut_off(trainer)
        except Exception:
            log.exception("The run could not be saved while its data stalls.")
        if signals.received != signal.SIGINT:  # that one must not end a notebook's kernel
            context.run.end(trainer, SIGTERMException())
            for child in multiprocessing.active_children():
                child.kill()
            os._exit(128 + signal.SIGTERM)

    signals = Signals(flags, note, take_over, is_forwarded=getattr(trainer.strategy.launcher, "returns_results", False))
    try:
        with signals:
            yield signals
    finally:
        trainer.strategy.flags.pending.difference_update((*_STOPS, _SHOULD_STOP))
        context.stops_now = False
    if trainer.received_sigterm:  # it came during the teardown
        raise SIGTERMException


def _has_work_to_save(trainer: Trainer) -> bool:
    is_idle = trainer.sanity_checking or trainer.fast_dev_run or trainer.fit_loop.resuming is not None
    return bool(savers_of(trainer)) and trainer.progress.total_batches > 0 and not is_idle


@contextlib.contextmanager
def saving_when_cut_off(trainer: Trainer, signals: Signals) -> Iterator[None]:
    """Around the training: save also if the loop cannot reach the place where it acts on a signal."""
    signals.is_training = True
    try:
        yield
        agree_between_epochs(trainer)  # on a signal that came in the closing hooks
    except (Exception, Stalled) as error:
        lost_output = isinstance(error, BrokenPipeError) and output_is_closed()
        # After any other error the weights may be half updated, and must not replace a sound checkpoint.
        if error is trainer._context.logger_error and not lost_output:
            _save_cut_off(trainer)
            raise
        if not (lost_output or (signals.received and ended_a_fetch(error))):
            raise
        signals.outlive_closed_output()
        _save_cut_off(trainer)
        if not signals.received:
            raise
        raise (KeyboardInterrupt if signals.received == signal.SIGINT else SIGTERMException) from None
    finally:
        signals.is_training = False


def _save_cut_off(trainer: Trainer) -> None:
    """Save without counting on the other ranks, which may be waiting for this one inside their step."""
    trainer.state.status = TrainerStatus.INTERRUPTED
    if (feed := trainer.fit_loop.data.feed) is None or not _has_work_to_save(trainer):
        return
    feed.abandon_fetch()
    if _REQUEUE in (trainer.fit_loop.preempted, *trainer.strategy.flags.pending):
        _save_and_requeue(trainer, together=False)
    else:
        _save_last(trainer, "in the middle of an epoch", together=False)
    wait_for_writes(trainer.strategy.checkpoint_io)


def _note(trainer: Trainer, flags: Any) -> None:
    if _SIGTERM in flags:
        trainer.received_sigterm = True
    if _SHOULD_STOP in flags:
        trainer.should_stop = True
    loop = trainer.fit_loop
    loop.preempted = loop.preempted or next((flag for flag in _STOPS if flag in flags), None)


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
        if trainer.fit_loop.preempted or not flags.foresee(step).isdisjoint(_STOPS):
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
    cause = trainer.fit_loop.preempted
    if cause == _REQUEUE:
        _save_and_requeue(trainer, together=True)
    elif savers_of(trainer) and not trainer.sanity_checking and not trainer.fast_dev_run:
        _save_last(trainer, f"on {cause}", together=True)
    raise KeyboardInterrupt if cause == _CTRL_C else SIGTERMException


def _save(trainer: Trainer, path: str, together: bool) -> None:
    if together:
        trainer.save_checkpoint(path)
    else:
        saving.save(trainer, path, saving.Options(frozen_base=trainer._frozen_base, may_be_alone=True))


def _resuming_saver(trainer: Trainer) -> ModelCheckpoint:
    """The one whose folder and settings a save on a signal has."""
    savers = savers_of(trainer)
    return next((it for it in savers if it.save_last and not it.save_weights_only), savers[0])


def _save_and_requeue(trainer: Trainer, together: bool) -> None:
    with _resuming_saver(trainer).leaving_out_base(trainer) if savers_of(trainer) else contextlib.nullcontext():
        _save(trainer, jobs.requeue_path(trainer.default_root_dir, trainer.run_id or ""), together)
    wait_for_writes(trainer.strategy.checkpoint_io)
    if trainer.is_global_zero or not together:
        _slurm(trainer).requeue()


def save_resume_point(trainer: Trainer, together: bool) -> str | None:
    """Save where `ckpt_path="last"` will look, and return that path."""

    def write(path: str, is_spare: bool) -> None:
        if is_spare:
            trainer._context.run.record.spare = whole_path(path)
        _save(trainer, path, together)

    return _resuming_saver(trainer).save_resume_point(trainer, write, together)


def _save_last(trainer: Trainer, occasion: str, together: bool) -> None:
    if (path := save_resume_point(trainer, together)) is None:
        return
    say = rank_zero_info if together else log.info
    say(f"Stopping {occasion}. Saved {path}; the same command with `ckpt_path='last'` goes on from there.")
