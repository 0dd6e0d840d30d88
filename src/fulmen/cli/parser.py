"""jsonargparse's parser, with methods that add Lightning's kinds of classes."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from torch.optim import Optimizer

from fulmen.cli import config_files
from fulmen.cli.instantiate import LRSchedulerTypeTuple
from fulmen.core.callback import Callback
from fulmen.core.datamodule import LightningDataModule
from fulmen.core.module import LightningModule
from fulmen.trainer.trainer import Trainer
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.imports import is_installed, require

# Packages import the CLI's names whether or not their users have jsonargparse.
if TYPE_CHECKING or is_installed("jsonargparse"):
    from jsonargparse import ArgumentParser, Namespace
else:
    from argparse import ArgumentParser, Namespace

ArgsType = list[str] | dict[str, Any] | Namespace | None
AUTOMATIC = "AUTOMATIC"


class LightningArgumentParser(ArgumentParser):
    """Adds the arguments of Trainers, modules, callbacks, optimizers and schedulers from their signatures."""

    def __init__(
        self,
        *args: Any,
        description: str = "Train, validate, test or predict",
        env_prefix: str = "PL",
        default_env: bool = False,
        **kwargs: Any,
    ) -> None:
        require("jsonargparse", extra="cli")
        super().__init__(*args, description=description, env_prefix=env_prefix, default_env=default_env, **kwargs)
        self.callback_keys: list[str] = []
        self._optimizers: dict[str, tuple[Any, str]] = {}  # key: its class or classes, and its link's target
        self._lr_schedulers: dict[str, tuple[Any, str]] = {}

    def add_lightning_class_args(
        self, lightning_class: Callable[..., Any], nested_key: str, subclass_mode: bool = False, required: bool = True
    ) -> list[str]:
        """Add the arguments of a Trainer, module, data module or callback class, or of a function that returns one.

        With `subclass_mode` the user picks any subclass, and `required` says whether they must.
        """
        cls: Any = lightning_class
        if callable(cls) and not isinstance(cls, type):
            cls = require("jsonargparse").class_from_function(cls)
        if not (isinstance(cls, type) and issubclass(cls, (Trainer, LightningModule, LightningDataModule, Callback))):
            raise MisconfigurationException(
                f"{lightning_class!r} is not a Trainer, LightningModule, LightningDataModule or Callback class, nor a"
                " function annotated to return one. For other classes, call `add_class_arguments`."
            )
        self.callback_keys += [nested_key] if issubclass(cls, Callback) else []
        if subclass_mode:
            self.add_subclass_arguments(cls, nested_key, required=required, fail_untyped=False)
            return []
        built_later = issubclass(cls, Trainer)  # once its callbacks are known
        return self.add_class_arguments(
            cls, nested_key, sub_configs=True, instantiate=not built_later, fail_untyped=False
        )

    def add_optimizer_args(
        self, optimizer_class: Any = (Optimizer,), nested_key: str = "optimizer", link_to: str = AUTOMATIC
    ) -> None:
        """Add the arguments of one optimizer class, or a choice among the subclasses of a tuple of classes.

        By default the result becomes the model's `configure_optimizers`. `link_to` names an argument to get it instead.
        """
        self._add_unbuilt(optimizer_class, nested_key, (Optimizer,), supplied="params")
        self._optimizers[nested_key] = optimizer_class, link_to

    def add_lr_scheduler_args(
        self, lr_scheduler_class: Any = LRSchedulerTypeTuple, nested_key: str = "lr_scheduler", link_to: str = AUTOMATIC
    ) -> None:
        """As `add_optimizer_args`, for a learning rate scheduler."""
        self._add_unbuilt(lr_scheduler_class, nested_key, LRSchedulerTypeTuple, supplied="optimizer")
        self._lr_schedulers[nested_key] = lr_scheduler_class, link_to

    def _add_unbuilt(self, classes: Any, key: str, bases: tuple[type, ...], supplied: str) -> None:
        is_choice = isinstance(classes, tuple)
        for cls in classes if is_choice else [classes]:
            if not (isinstance(cls, type) and issubclass(cls, bases)):
                raise MisconfigurationException(f"{cls!r}, given for {key!r}, is no subclass of {bases[0].__name__}.")
        options: dict[str, Any] = {"skip": {supplied}, "instantiate": False, "fail_untyped": False}
        if is_choice:
            self.add_subclass_arguments(classes, key, **options)
        else:
            self.add_class_arguments(classes, key, sub_configs=True, **options)

    def parse_args(self, *args: Any, **kwargs: Any) -> Any:
        with self._reading_files():
            return super().parse_args(*args, **kwargs)

    def parse_object(self, *args: Any, **kwargs: Any) -> Any:
        with self._reading_files():
            return super().parse_object(*args, **kwargs)

    def parse_path(self, *args: Any, **kwargs: Any) -> Any:
        with self._reading_files():
            return super().parse_path(*args, **kwargs)

    def error(self, message: str, *args: Any, **kwargs: Any) -> NoReturn:
        """Report bad input, with the config files that it may have come from."""
        if unnamed := [name for name in config_files.files_read if name not in message]:
            message += f"\nConfig read from: {', '.join(unnamed)}"
        message += "".join(f"\n{slip}" for slip in config_files.files_read.values() if slip and slip not in message)
        super().error(message, *args, **kwargs)

    @contextlib.contextmanager
    def _reading_files(self) -> Iterator[None]:
        try:
            with config_files.careful_reading():
                yield
        except config_files.ConfigFileError as error:
            self.error(str(error))


def keeping_nulls() -> dict[str, bool]:
    """The argument that makes `dump` and `save` write every key. jsonargparse 4.50 renamed it."""
    return {"skip_unset" if hasattr(require("jsonargparse"), "Unset") else "skip_none": False}


def _is_before(*version: int) -> bool:
    """Packages pin older releases of jsonargparse than our extra asks for."""
    return tuple(map(int, require("jsonargparse").__version__.split(".")[:2])) < version


def config_action() -> Any:
    """The action of `--config`."""
    return require("jsonargparse").ActionConfigFile if _is_before(4, 39) else "config"


def unchecked() -> dict[str, bool]:
    """The argument that makes `dump` take a config as it is."""
    return {"skip_check" if _is_before(4, 35) else "skip_validation": True}


def summary_of(component: object) -> str | None:
    """The first line of a docstring, for a subcommand's help."""
    return (inspect.getdoc(component) or "").partition("\n")[0].replace("%", "%%") or None
