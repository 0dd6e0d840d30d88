"""From `{"class_path": ..., "init_args": ...}` to objects."""

import copy
import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, Union

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from fulmen.core.hparams import given_hyperparameters

T = TypeVar("T")


class ReduceLROnPlateau(lr_scheduler.ReduceLROnPlateau):
    """PyTorch's scheduler, with the name of the metric that it follows as an argument."""

    def __init__(self, optimizer: Optimizer, monitor: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(optimizer, *args, **kwargs)
        self.monitor = monitor


LRSchedulerTypeTuple = (LRScheduler, ReduceLROnPlateau)
LRSchedulerTypeUnion = Union[LRScheduler, ReduceLROnPlateau]  # noqa: UP007
LRSchedulerType = Union[type[LRScheduler], type[ReduceLROnPlateau]]  # noqa: UP007
OptimizerCallable = Callable[[Iterable], Optimizer]
LRSchedulerCallable = Callable[[Optimizer], LRSchedulerTypeUnion]


def instantiate_class(args: Any, init: dict[str, Any]) -> Any:
    """Call the class at `init["class_path"]` with `args` (one value, or a tuple of them) and `init["init_args"]`."""
    module, _, name = init["class_path"].rpartition(".")
    positional = args if isinstance(args, tuple) else (args,)
    return getattr(importlib.import_module(module), name)(*positional, **init.get("init_args", {}))


class RecordingInstantiator:
    """Builds a module so that `save_hyperparameters` keeps its config, not the objects that the config describes."""

    def __init__(self, key: str, config: dict[str, Any] | None) -> None:
        self.key, self.config = key, config or {}

    def __call__(self, cls: type[T], *args: Any, applied_instantiation_links: Any = None, **kwargs: Any) -> T:
        config = copy.deepcopy(self.config)
        for target, value in (applied_instantiation_links or {}).items():
            root, *parents, name = target.split(".")
            section = config
            for parent in parents if root == self.key else ():
                section = section.setdefault(parent, {})
            if root == self.key:
                section[name] = value
        if "class_path" in config:
            config = {
                "_class_path": config["class_path"],
                **config.get("init_args", {}),
                **config.get("dict_kwargs", {}),
            }
        if not self._describes(cls, kwargs, config):
            return cls(*args, **kwargs)
        # The path is Lightning's, so that it can load the checkpoint too.
        root = "pytorch_lightning" if "pytorch_lightning" in sys.modules else "lightning.pytorch"
        with given_hyperparameters(cls, {**config, "_instantiator": f"{root}.cli.instantiate_module"}):
            return cls(*args, **kwargs)

    @staticmethod
    def _describes(cls: type, kwargs: dict[str, Any], config: dict[str, Any]) -> bool:
        """A module given as an argument of another one is built through here too, and keeps its own arguments."""
        named = config.get("_class_path", cls.__name__).rpartition(".")[2]
        return named == cls.__name__ and kwargs.keys() <= config.keys()
