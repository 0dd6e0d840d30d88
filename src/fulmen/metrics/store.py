"""Where `self.log` puts its values. They stay tensors on their device until somebody reads them."""

import builtins
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen.data.sizes import count_samples
from fulmen.storage.values import host_copy
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.exceptions import MisconfigurationException, did_you_mean

_TRAINING_HOOKS = """training_step training_step_end on_train_batch_start on_train_batch_end on_before_backward backward
on_after_backward on_before_optimizer_step optimizer_step on_before_zero_grad optimizer_zero_grad
configure_gradient_clipping clip_gradients log_grad_norm""".split()  # noqa: SIM905
_EVALUATION_HOOKS = [
    hook.format(stage)
    for stage in ("validation", "test")
    for hook in ("{}_step", "{}_step_end", "on_{}_batch_start", "on_{}_batch_end")
]
_EPOCH_HOOKS = [
    hook.format(stage)
    for stage in ("train", "validation", "test")
    for hook in ("on_{}_start", "on_{}_epoch_start", "on_{}_epoch_end")
] + ["training_epoch_end", "validation_epoch_end", "test_epoch_end"]
_REDUCTIONS = {
    alias: name
    for name in ("mean", "sum", "min", "max")
    for alias in (name, getattr(torch, name), getattr(builtins, name, "avg"))
}
_WIDE = (torch.float32, torch.float64)
_MOST_NARROW_TERMS = 64  # a longer sum goes on in float64, where rounding errors do not pile up


class Options(NamedTuple):
    """The arguments of one `self.log` call."""

    prog_bar: bool
    logger: bool | None
    on_step: bool | None
    on_epoch: bool | None
    reduce_fx: Any
    enable_graph: bool
    sync_dist: bool
    sync_dist_group: Any
    add_dataloader_idx: bool
    rank_zero_only: bool

    def resolved(self, hook: str | None, name: str) -> "Options":
        """With the hook's defaults filled in. Refuses what the hook does not allow."""
        if hook not in (*_TRAINING_HOOKS, *_EVALUATION_HOOKS, *_EPOCH_HOOKS):
            raise MisconfigurationException(
                f"`self.log({name!r})` cannot be used {f'in `{hook}`' if hook else 'outside a hook'}. Log from a step"
                " or from a batch or epoch hook, or write to `self.logger.log_metrics` directly."
            )
        training = hook in _TRAINING_HOOKS
        on_step = training if self.on_step is None else bool(self.on_step)
        on_epoch = not training if self.on_epoch is None else bool(self.on_epoch)
        if hook in _EPOCH_HOOKS and (on_step or not on_epoch):
            raise MisconfigurationException(
                f"`self.log({name!r})` in `{hook}` is outside any step. It needs on_step=False and on_epoch=True."
            )
        if not on_step and not on_epoch:
            raise MisconfigurationException(f"`self.log({name!r})` would go nowhere. Set on_step or on_epoch.")
        reduction = _REDUCTIONS.get(self.reduce_fx.lower() if isinstance(self.reduce_fx, str) else self.reduce_fx)
        if reduction is None:
            raise MisconfigurationException(
                f"`self.log({name!r}, reduce_fx={self.reduce_fx!r})`: use 'mean', 'sum', 'min' or 'max', or log a"
                f" torchmetrics object.{did_you_mean(self.reduce_fx, ('mean', 'sum', 'min', 'max'))}"
            )
        return self._replace(on_step=on_step, on_epoch=on_epoch, reduce_fx=reduction, logger=self.logger is not False)


def combine(reduction: str, total: Any, value: Any) -> Any:
    """Fold a value into a running sum, minimum or maximum."""
    if reduction in ("mean", "sum"):
        return total + value
    if isinstance(total, Tensor) or isinstance(value, Tensor):
        return (torch.minimum if reduction == "min" else torch.maximum)(torch.as_tensor(total), torch.as_tensor(value))
    return (min if reduction == "min" else max)(total, value)


class Entry:
    """One logged name in one hook: its latest value, and its running reduction over the epoch."""

    terms = 0  # how many values `total` holds
    is_widened = False  # whether `total` has a wider dtype than readers get
    window: Any = None  # of a weighted loss: the sum over its accumulation window so far, and the sum's weight
    may_repeat = False  # whether each rank may hold the sum over all the data already

    def __init__(self, hook: str, name: str, field: str | None, loader_idx: int | None, options: Options) -> None:
        self.hook, self.name, self.field, self.loader_idx, self.options = hook, name, field, loader_idx, options
        self.suffix = f"/dataloader_idx_{loader_idx}" if options.add_dataloader_idx and loader_idx is not None else ""
        self.dtype = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
        self.synced = False  # whether other ranks' values are combined with ours
        self.latest: Any = None
        self.total: Any = None
        self.weight: Any = 0
        self.result: Any = None  # the epoch's value, once worked out
        self.metric: Any = None
        self.metric_attribute: str | None = None

    @property
    def key(self) -> tuple[str, str, str | None]:
        """What identifies the entry, on any rank."""
        return self.hook, self.name + self.suffix, self.field

    def widen(self) -> None:
        """Go on in float64, on the devices that have it."""
        total = self.total
        if type(total) is Tensor and total.dtype is torch.float32 and total.device.type not in ("mps", "xla"):
            self.total, self.is_widened = total.double(), True

    def tensor(self, value: Any) -> Any:
        return torch.tensor(value, dtype=self.dtype, device="cpu") if isinstance(value, (int, float)) else value

    def epoch_value(self, synced: bool = True) -> Any:
        if self.result is not None:
            return self.result
        if self.metric is None:
            if self.total is None:
                return None
            result = self.tensor(self.total / self.weight if self.options.reduce_fx == "mean" else self.total)
            self.result = result.to(self.dtype) if self.is_widened else result
        elif synced:
            result = self.metric.compute()
            if not isinstance(result, Tensor | Mapping | None):  # one that was never updated may give None
                raise ValueError(f"The metric logged as {self.name!r} computes {result!r}, which is not a tensor.")
            self.result = result
        return self.result

    def state_dict(self) -> dict[str, Any]:
        return {
            "hook": self.hook,
            "name": self.name,
            "field": self.field,
            "loader_idx": self.loader_idx,
            "options": self.options._replace(sync_dist_group=None)._asdict(),
            "dtype": self.dtype,
            "latest": self.latest,
            "total": self.total,
            "weight": self.weight,
            "terms": self.terms,
            "is_widened": self.is_widened,
            "window": self.window,
            "metric_attribute": self.metric_attribute,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], module: Any) -> "Entry":
        entry = cls(state["hook"], state["name"], state["field"], state["loader_idx"], Options(**state["options"]))
        entry.dtype, entry.latest = state["dtype"], state["latest"]
        entry.total, entry.weight = state["total"], state["weight"]
        vars(entry).update({name: state[name] for name in ("terms", "is_widened", "window") if name in state})
        entry.metric_attribute = state["metric_attribute"]
        entry.metric = dict(module.named_modules()).get(entry.metric_attribute)
        return entry


class MetricStore:
    """The entries of one loop, for its current epoch."""

    adds_widely = False  # whether all sums are in float64, so that their order leaves no trace in the result
    pools_training = False  # whether all training values cover all ranks, and not only the `monitored` ones
    monitored: Collection[Any] = ()  # the names that callbacks and schedulers act on
    is_filler = False  # whether the running training step repeats a batch, which must not count
    planned_samples: Callable[[], int | None] | None = None  # those that the loader put in the batch, if it can say
    noted: list[tuple[Entry, Any, Any, Any]] | None = (
        None  # if set: each entry, its value, its earlier total and weight
    )

    def __init__(self, training: bool) -> None:
        self.training = training
        self.entries: dict[tuple[str, str, str | None], Entry] = {}
        self.by_call: dict[tuple[Any, ...], Entry] = {}  # so that a call's arguments are checked only once
        self.in_steps = False  # whether readers see step values; otherwise they see the epoch's
        self.has_step_values = False
        self.distributed = False
        self.skips_unawaited = False  # whether other ranks have gone past a step that we skipped without syncing
        self.loader_idx: int | None = None
        self.batch: Any = None
        self.batch_size: int | None = None
        self.unsynced: dict[Entry, Any] = {}  # step values that await other ranks', with their weights

    def begin_batch(self, batch: Any) -> None:
        self.batch, self.batch_size, self.in_steps = batch, None, True

    def is_pooled(self, entry: Entry) -> bool:
        """Whether the epoch's value covers all ranks' steps, which needs no `sync_dist`.

        A value from an epoch's own hooks does not, nor a training sum: programs often work those out for all ranks.
        """
        if entry.options.rank_zero_only or entry.hook in _EPOCH_HOOKS:
            return False
        is_wanted = self.pools_training or entry.name in self.monitored or f"{entry.name}_epoch" in self.monitored
        return entry.hook in _EVALUATION_HOOKS or (is_wanted and entry.options.reduce_fx != "sum")

    def declare(self, hook: str | None, name: str, field: str | None, given: Options) -> Entry:
        """The entry for a call that has not been seen this epoch."""
        if "/dataloader_idx_" in name:
            raise MisconfigurationException(f"`self.log({name!r})`: leave out '/dataloader_idx_'; it is added for you.")
        options = given.resolved(hook, name)
        entry = Entry(str(hook), name, field, self.loader_idx, options)
        entry.synced = self.distributed and options.sync_dist and not options.rank_zero_only
        entry = self.entries.setdefault(entry.key, entry)
        if entry.options._replace(sync_dist_group=options.sync_dist_group) != options:
            changed = [key for key, it in options._asdict().items() if it != getattr(entry.options, key)]
            raise MisconfigurationException(f"`{hook}` logs {name!r} twice, with different {', '.join(changed)}.")
        entry.options = options
        self.has_step_values = self.has_step_values or bool(options.on_step)
        return entry

    def record(self, entry: Entry, value: Any, batch_size: int | None) -> None:
        """Take in a number or a one-element tensor."""
        options = entry.options
        if self.noted is not None:
            self.noted.append((entry, value, entry.total, entry.weight))
        if type(value) is Tensor and value.dtype in _WIDE and not value.ndim:
            if value.requires_grad and not options.enable_graph:
                value = value.data if value.is_cpu else value.detach()  # the same, without the dispatcher
        elif type(value) is not float:
            value = self._scalar(entry, value)
        if options.on_step:
            entry.latest = value if type(value) is float else value.clone()  # the caller may change it in place
            if entry.synced:
                self.unsynced[entry] = batch_size or self._step_weight(entry)
        if not options.on_epoch or self.is_filler:
            return
        if self.adds_widely and type(value) is Tensor and value.dtype is torch.float32 and value.device.type != "mps":
            value, entry.is_widened = value.double(), True
        elif entry.terms == _MOST_NARROW_TERMS:
            entry.widen()
        entry.result, entry.terms, total = None, entry.terms + 1, entry.total
        if options.reduce_fx != "mean":
            entry.total = value * 1 if total is None else combine(options.reduce_fx, total, value)
            return
        if batch_size is None:
            batch_size = self._batch_size(entry)
        entry.weight = entry.weight + batch_size
        if type(total) is Tensor and type(value) is Tensor and type(batch_size) is int:
            entry.total = total.add(value, alpha=batch_size)
        else:
            entry.total = value * batch_size if total is None else total + value * batch_size

    def _scalar(self, entry: Entry, value: Any) -> Any:
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.full_tensor() if hasattr(value, "full_tensor") else value
            value = (value if entry.options.enable_graph else value.detach()).reshape(())
            return value if value.dtype in _WIDE else value.to(entry.dtype)
        if isinstance(value, numbers.Real):
            return float(value)
        got = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        fix = "Use `self.log_dict`" if isinstance(value, Mapping) else "Reduce it to one number, e.g. with `.mean()`"
        raise ValueError(f"`self.log({entry.name!r})` takes one number, but got {got}. {fix}.")

    def _batch_size(self, entry: Entry) -> int:
        if self.batch is None or entry.hook in _EPOCH_HOOKS:
            return 1
        if self.batch_size is None:
            batch = self.batch
            first = batch
            if type(batch) in (list, tuple, dict):
                for first in batch.values() if type(batch) is dict else batch:  # noqa: B007
                    break
            is_first, planned = entry.total is None, self.planned_samples and self.planned_samples()
            rows = first.shape[0] if not is_first and type(first) is Tensor and first.ndim else None
            self.batch_size = rows if rows and planned in (None, rows) else count_samples(batch, planned, warn=is_first)
        return self.batch_size

    def _step_weight(self, entry: Entry) -> int:
        try:
            return self.batch_size or count_samples(self.batch, self.planned_samples and self.planned_samples())
        except MisconfigurationException:
            return 1

    def record_metric(self, entry: Entry, metric: Any, module: Any, attribute: str | None) -> None:
        """Take in a torchmetrics object, which accumulates and syncs by itself."""
        if entry.metric is not metric:
            found = (name for name, child in module.named_modules() if child is metric)
            entry.metric, entry.metric_attribute = metric, attribute or next(found, None)
            if entry.metric_attribute is None:
                raise MisconfigurationException(
                    f"The metric logged as {entry.name!r} is not part of the module, so it is neither moved nor saved."
                    " Assign it in `__init__` (in an `nn.ModuleDict` for several), or pass `metric_attribute`."
                )
        entry.result = None
        if entry.options.on_step:
            entry.latest = metric._forward_cache

    def values(self) -> Iterator[tuple[Entry, str, Any]]:
        """What readers see now: each entry, the name that it goes by, and its value."""
        for entry in self.entries.values():
            options = entry.options
            if self.in_steps:
                value = entry.tensor(entry.latest) if entry.loader_idx == self.loader_idx or not entry.suffix else None
            else:  # a metric object on many ranks would communicate, so that waits for `sync_epoch`
                value = entry.epoch_value(synced=not self.distributed) if options.on_epoch else None
            if value is not None:
                fork = ("_step" if self.in_steps else "_epoch") if options.on_step and options.on_epoch else ""
                yield entry, entry.name + fork + entry.suffix, value

    def reset(self) -> None:
        """Forget the epoch, and reset the metric objects that were logged in it."""
        for entry in self.entries.values():
            if entry.metric is not None:
                entry.metric.reset()
        self.entries, self.by_call, self.unsynced = {}, {}, {}
        self.in_steps, self.has_step_values, self.loader_idx, self.batch = False, False, None, None
        self.is_filler, self.planned_samples = False, None

    def state_dict(self) -> list[dict[str, Any]]:
        """The running values, for a checkpoint in the middle of an epoch."""
        return host_copy([entry.state_dict() for entry in self.entries.values()])

    def load_state_dict(self, state: list[dict[str, Any]], module: Any, device: torch.device) -> None:
        """Restore what `state_dict` returned. With the states of several ranks in one list, their sums are merged."""
        self.entries, self.by_call = {}, {}
        for saved in move_data_to_device(state, device):
            new = Entry.from_state(saved, module)
            new.synced = self.distributed and new.options.sync_dist and not new.options.rank_zero_only
            entry = self.entries.setdefault(new.key, new)
            if entry is not new and new.total is not None:
                entry.total = (
                    new.total if entry.total is None else combine(new.options.reduce_fx, entry.total, new.total)
                )
                entry.weight, entry.is_widened = entry.weight + new.weight, entry.is_widened or new.is_widened

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "batch": None, "by_call": {}, "planned_samples": None}


def put(target: dict[str, Any], entry: Entry, name: str, value: Any) -> None:
    """Enter a value under its name; a field of a logged dict goes into that dict."""
    if entry.field is None:
        target[name] = value
    else:
        target[name] = {**(target[name] if isinstance(target.get(name), dict) else {}), entry.field: value}
