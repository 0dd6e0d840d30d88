"""What `configure_optimizers` returns, and the wrapper that routes an optimizer's step through the Trainer."""

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fulmen._torch.shortcuts import zero_grad
from fulmen.core.schedules import Sizing, sizing_of
from fulmen.names.paths import names_of_lightning
from fulmen.utilities.exceptions import MisconfigurationException, check_choice, did_you_mean
from fulmen.utilities.overrides import default_hook, is_overridden
from fulmen.utilities.rank_zero import rank_zero_warn

_LIKENESS = 0.85  # of a misspelt key to the right one: a letter or two


@dataclasses.dataclass
class LRSchedulerConfig:
    """A scheduler, and when the Trainer steps it."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True
    opt_idx: int | None = dataclasses.field(default=None, compare=False)  # only 1.9 has it
    sizing = cast(Sizing | None, None)  # of a scheduler that was given no interval. It is no field, nor a key.


def _nothing() -> None:
    return None


@functools.cache
def _wrapper_class(wrapper: type, wrapped: type) -> type:
    return type(f"Lightning{wrapped.__name__}", (wrapper, wrapped), {})


class LightningOptimizer:
    """An optimizer whose `step` goes through the strategy, the precision and the hooks. The rest passes through."""

    _OWN = ("_optimizer", "_trainer", "_on_before_step", "_on_after_step", "__class__")

    def __init__(self, optimizer: Optimizer, trainer: Any = None) -> None:
        self._optimizer, self._trainer = optimizer, trainer
        self._on_before_step: Callable[[], Any] = _nothing
        self._on_after_step: Callable[[], Any] = _nothing
        self.__class__ = _wrapper_class(type(self), type(optimizer))  # type: ignore[arg-type]

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer itself."""
        return self._optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A scheduler built on the wrapper patches its `step`, which must not replace the inner one.
        object.__setattr__(self, name, value) if name in (*self._OWN, "step") else setattr(self._optimizer, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return LightningOptimizer, (self._optimizer, self._trainer)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the optimizer's state."""
        self._optimizer.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clear the gradients."""
        self._optimizer.zero_grad(*args, **kwargs) if args or kwargs else zero_grad(self._optimizer)

    @default_hook
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Run the closure, unscale, call `on_before_optimizer_step`, clip, and update the parameters."""
        if closure is not None and not callable(closure):
            raise MisconfigurationException(f"`optimizer.step` takes a function as its closure, not {closure!r}.")
        optimizer, trainer = self._optimizer, self._trainer
        if trainer is None:
            return optimizer.step(closure, **kwargs)  # type: ignore[arg-type]
        self._on_before_step()
        result = trainer._step_optimizer(optimizer, closure, **kwargs)
        self._on_after_step()
        return result

    @contextlib.contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        """Train only this optimizer's parameters in the block. Without `sync_grad`, gradients stay on their rank."""
        strategy = self._trainer.strategy
        syncing = contextlib.nullcontext() if sync_grad else strategy.block_backward_sync()
        with syncing, strategy.lightning_module.toggled_optimizer(self):
            yield


def _unwrapped(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer


def _is_optimizer(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("step", "param_groups", "state_dict"))


def _check_keys(config: Mapping[str, Any], known: Any, where: str) -> None:
    """A misspelt key would lose a schedule or its setting. Any other may be the program's own."""
    for key in config:
        if key in known:
            continue
        if near := difflib.get_close_matches(str(key), [it for it in known if it not in config], 1, _LIKENESS):
            raise MisconfigurationException(f"{key!r} in {where} would have no effect. Did you mean {near[0]!r}?")
        rank_zero_warn(f"{key!r} in {where} has no effect.{did_you_mean(key, known)}", category=RuntimeWarning)


def _with_settings_nested(item: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's dict, where a 'scheduler' or its 'interval' has been put one level too high."""
    item = dict(item)
    if "scheduler" in item and "lr_scheduler" not in item:
        item["lr_scheduler"] = item.pop("scheduler")
    if "interval" in item and (given := item.get("lr_scheduler")) is not None:
        outer = {"interval": item.pop("interval")}
        item["lr_scheduler"] = outer | (dict(given) if isinstance(given, Mapping) else {"scheduler": given})
    return item


def _split(result: Any) -> tuple[list[Any], list[tuple[Any, str | None]], list[int]]:
    """The optimizers, the schedulers with their default monitors, and 1.9's frequencies."""
    items = list(result) if isinstance(result, (list, tuple)) else [result]
    if items and all(map(_is_optimizer, items)):
        return items, [], []
    if len(items) == 2 and isinstance(items[0], (list, tuple)) and all(map(_is_optimizer, items[0])):
        schedulers = items[1] if isinstance(items[1], (list, tuple)) else [items[1]]
        return list(items[0]), [(scheduler, None) for scheduler in schedulers], []
    if items and all(isinstance(item, Mapping) and _is_optimizer(item.get("optimizer")) for item in items):
        items = list(map(_with_settings_nested, items))
        for item in items:
            _check_keys(item, ("optimizer", "lr_scheduler", "monitor", "frequency"), "`configure_optimizers`")
        frequencies = [item["frequency"] for item in items if item.get("frequency") is not None and len(items) > 1]
        if 0 < len(frequencies) < len(items):
            raise ValueError("Only some optimizers have a 'frequency'. Give one to all of them, or to none.")
        schedulers = [(it["lr_scheduler"], it.get("monitor")) for it in items if it.get("lr_scheduler") is not None]
        return [item["optimizer"] for item in items], schedulers, frequencies
    raise MisconfigurationException(
        f"`configure_optimizers` returned {result!r}. Return an optimizer, a list of them, `(optimizers, schedulers)`"
        " as two lists, or one or more dicts with an 'optimizer' and optionally an 'lr_scheduler'."
    )


def _scheduler_config(entry: Any, monitor: str | None, module: Any, optimizers: list[Any]) -> LRSchedulerConfig:
    given = dict(entry) if isinstance(entry, Mapping) else {"scheduler": entry}
    fields = [field.name for field in dataclasses.fields(LRSchedulerConfig)]
    if "scheduler" not in given:
        raise MisconfigurationException(f"The 'lr_scheduler' dict has the keys {list(given)}, but needs 'scheduler'.")
    _check_keys(given, fields, "the 'lr_scheduler' dict")
    config = LRSchedulerConfig(**{key: value for key, value in given.items() if key in fields})
    scheduler, name = config.scheduler, type(config.scheduler).__name__
    if not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
        raise TypeError(f"The scheduler {name} cannot be saved. Give it `state_dict` and `load_state_dict`.")
    positions = [
        index for index, it in enumerate(optimizers) if it is _unwrapped(getattr(scheduler, "optimizer", None))
    ]
    if not positions:
        raise MisconfigurationException(f"The optimizer of {name} is not one that `configure_optimizers` returned.")
    if config.opt_idx not in (None, positions[0]):
        raise MisconfigurationException(f"{name} has opt_idx={config.opt_idx}, but its optimizer is {positions[0]}.")
    config.opt_idx = positions[0]
    if not module.automatic_optimization:
        if unused := [key for key in given if key in ("frequency", "reduce_on_plateau", "monitor", "strict")]:
            rank_zero_warn(
                f"{unused} have no effect in manual optimization: step {name} yourself.", category=RuntimeWarning
            )
        return config
    check_choice("interval", config.interval, ("step", "epoch"))
    config.reduce_on_plateau = given.get("reduce_on_plateau", isinstance(scheduler, ReduceLROnPlateau))
    config.monitor = config.monitor or (monitor if config.reduce_on_plateau else None)
    if config.reduce_on_plateau and config.monitor is None:
        raise MisconfigurationException(f"{name} needs a metric: add a 'monitor' key to the dict that holds it.")
    if not callable(getattr(scheduler, "step", None)) and not is_overridden("lr_scheduler_step", module):
        raise MisconfigurationException(f"{name} has no `step`. Override `lr_scheduler_step` to say how to step it.")
    if "interval" not in given and not config.reduce_on_plateau:
        config.sizing = sizing_of(scheduler)
    return config


class NoOptimizer(Optimizer):
    """Stands in when `configure_optimizers` returns None: steps run, and nothing is updated."""

    def __init__(self) -> None:
        super().__init__([{"params": []}], {})
        self.param_groups = []

    def step(self, closure: Any = None) -> Any:
        return None if closure is None else closure()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def parse_optimizers(result: Any, module: Any) -> tuple[list[Any], list[LRSchedulerConfig], list[int]]:
    """The optimizers, scheduler settings and frequencies in any form that `configure_optimizers` may return."""
    if result is None:
        rank_zero_warn("`configure_optimizers` returned None, so this fit updates no weights.")
        return [NoOptimizer()], [], []
    optimizers, schedulers, frequencies = _split(result)
    optimizers = list(map(_unwrapped, optimizers))
    return optimizers, [_scheduler_config(*entry, module, optimizers) for entry in schedulers], frequencies


if not TYPE_CHECKING:
    __getattr__ = names_of_lightning(__name__)
