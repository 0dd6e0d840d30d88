"""`self.log` and `self.log_dict`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fulmen._torch.private import break_graph, never_compile
from fulmen.metrics.objects import is_metric
from fulmen.metrics.store import Options
from fulmen.metrics.sync import reduce_as_logged
from fulmen.metrics.weighted import note_original
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from torchmetrics import Metric, MetricCollection

_is_tracing = torch.compiler.is_dynamo_compiling


def _check_single(name: str, value: Any) -> None:
    if isinstance(value, (list, tuple, Mapping)):
        raise ValueError(f"`self.log({name!r})` takes one number, but got a {type(value).__name__}.")


def _as_logged(value: Any, enable_graph: bool) -> Any:
    """A tensor as it is now, since the rest of the graph may change it in place."""
    return (value if enable_graph else value.detach()).clone() if isinstance(value, Tensor) else value


def log_queued(context: Any) -> None:
    """Make the calls of `self.log` that a compiled step has put off."""
    calls = context.queued_logs.copy()
    context.queued_logs.clear()
    for call, original in calls:
        LoggingMixin.log(*call)
        if original is not None and context.reports.store is not None:
            note_original(context.reports.store, call[2], original)


class LoggingMixin:
    """The logging methods of a LightningModule."""

    _trainer: Any
    _fabric: Any

    def log(
        self,
        name: str,
        value: "Metric | Tensor | int | float",
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[[Any], Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Record a number, a one-element tensor or a torchmetrics object for loggers, callbacks and the bar.

        Training hooks log each step by default, and all others the epoch's `reduce_fx`; with both `on_step` and
        `on_epoch` the names get the suffixes `_step` and `_epoch`. Means are weighted by `batch_size`, which is taken
        from the batch if not given. `sync_dist` combines the values of all ranks.
        """
        trainer = self._trainer
        context: Any = None if trainer is None else trainer._context
        if _is_tracing():
            if context is not None and context.queued_logs is not None:  # the real call follows the graph
                options = (prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist, sync_dist_group)
                others = (add_dataloader_idx, batch_size, metric_attribute, rank_zero_only)
                queued = (self, name, _as_logged(value, enable_graph), *options, *others)
                context.queued_logs.append((queued, value if context.options.weighted_loss else None))
                return
            break_graph()  # the caller's graph ends here, and this call then runs as plain Python
        elif context is not None and context.queued_logs:
            log_queued(context)
        store = None if context is None else context.reports.store
        if store is None:
            self._log_without_store(name, value, logger)
            return
        hook = context.hooks.current
        call = (
            hook,
            name,
            store.loader_idx,
            prog_bar,
            logger,
            on_step,
            on_epoch,
            reduce_fx,
            enable_graph,
            sync_dist,
            sync_dist_group,
            add_dataloader_idx,
            rank_zero_only,
        )
        plain = type(value) is Tensor or type(value) is float
        if not plain and isinstance(value, Mapping) and trainer.dialect.logs_dicts:
            for field, item in value.items():
                store.record(store.declare(hook, name, field, Options(*call[3:])), item, batch_size)
            return
        entry = store.by_call.get(call)
        if entry is None:
            entry = store.by_call[call] = store.declare(hook, name, None, Options(*call[3:]))
            if logger and not trainer.loggers:
                rank_zero_warn(f"`self.log({name!r}, logger=True)` has no logger to write to. Give the Trainer one.")
        if plain or not is_metric(value):
            store.record(entry, value, batch_size)
            if sync_dist and not rank_zero_only:
                reduce_as_logged(store, entry, context.strategy)
        else:
            store.record_metric(entry, value, self, metric_attribute)

    def _log_without_store(self, name: str, value: Any, logger: bool | None) -> None:
        if self._fabric is not None:
            _check_single(name, value)
            if logger is not False:
                self._fabric.log(name, value)
        elif self._trainer is None:
            rank_zero_warn("`self.log` does nothing until a Trainer runs the module.")
        elif self._trainer.barebones:
            rank_zero_warn("`self.log` does nothing with `Trainer(barebones=True)`.")
        else:
            raise MisconfigurationException(
                f"`self.log({name!r})` works only during fit, validate and test. Return the value from `predict_step`,"
                " or write to `self.logger.log_metrics` directly."
            )

    def log_dict(
        self,
        dictionary: "Mapping[str, Metric | Tensor | int | float] | MetricCollection",
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[[Any], Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """`log` for each item of a dict or a torchmetrics `MetricCollection`."""
        if _is_tracing() and (self._trainer is None or self._trainer._context.queued_logs is None):
            break_graph()
        if self._fabric is not None:
            for name, value in dictionary.items():
                _check_single(name, value)
            if logger is not False:
                self._fabric.log_dict(dictionary)
            return
        options = {
            "prog_bar": prog_bar,
            "logger": logger,
            "on_step": on_step,
            "on_epoch": on_epoch,
            "reduce_fx": reduce_fx,
            "enable_graph": enable_graph,
            "sync_dist": sync_dist,
            "sync_dist_group": sync_dist_group,
            "add_dataloader_idx": add_dataloader_idx,
            "batch_size": batch_size,
            "rank_zero_only": rank_zero_only,
        }
        # A collection would otherwise hand out metrics whose state is a copy of their compute group's.
        items = dictionary.items(copy_state=False) if hasattr(dictionary, "compute_groups") else dictionary.items()  # type: ignore[call-arg]
        for name, value in items:
            self.log(name, value, **options)  # type: ignore[arg-type]


# The compiler would compile these anew for each logged name.
never_compile(LoggingMixin.log)
never_compile(LoggingMixin.log_dict)


@contextlib.contextmanager
def lend_logging(module: LoggingMixin, callbacks: list[Any]) -> Iterator[None]:
    """Give callbacks the module's `log` and `log_dict`. They are taken back, so that a pickle holds no module."""
    lent = [(it, name) for it in callbacks for name in ("log", "log_dict") if not hasattr(it, name)]
    for callback, name in lent:
        vars(callback)[name] = getattr(module, name)
    try:
        yield
    finally:
        for callback, name in lent:
            vars(callback).pop(name, None)
