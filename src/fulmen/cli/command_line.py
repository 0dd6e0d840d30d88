"""`LightningCLI`: build the parser, parse, seed, build the objects, run the subcommand."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import fulmen
from fulmen.cli import instantiate, saved_settings
from fulmen.cli.parser import (
    AUTOMATIC,
    ArgsType,
    LightningArgumentParser,
    config_action,
    keeping_nulls,
    summary_of,
    unchecked,
)
from fulmen.cli.save_config import SaveConfigCallback
from fulmen.core.callback import Callback
from fulmen.core.datamodule import LightningDataModule
from fulmen.core.instantiate import build_config
from fulmen.core.module import LightningModule
from fulmen.core.untrusted import only_known_classes
from fulmen.dialect import current_dialect
from fulmen.names import finder
from fulmen.names.members import refuse_ignored_overrides
from fulmen.storage import serialization, stamps
from fulmen.trainer.runs.identity import note_config
from fulmen.trainer.trainer import Trainer
from fulmen.utilities.exceptions import MisconfigurationException, did_you_mean
from fulmen.utilities.imports import require
from fulmen.utilities.overrides import is_overridden
from fulmen.utilities.rank_zero import rank_zero_warn
from fulmen.utilities.seed import seed_everything

# Arguments of Lightning 1.9's CLI, and their successors in `save_config_kwargs` and `parser_kwargs`.
_OLD_SAVE_ARGUMENTS = {
    "save_config_filename": "config_filename",
    "save_config_overwrite": "overwrite",
    "save_config_multifile": "multifile",
}
_OLD_PARSER_ARGUMENTS = {"description": "description", "env_prefix": "env_prefix", "env_parse": "default_env"}


def _made_by() -> str:
    """The package that the program has imported, and its version."""
    for root, package in (("pytorch_lightning", "pytorch_lightning"), ("lightning", "lightning.pytorch")):
        if finder.is_served(root):
            return f"{package}=={current_dialect().lightning_version}"
    return f"fulmen=={fulmen.__version__}"


class LightningCLI:
    """Turns a module's and a data module's signatures into a command line with config files, and runs it.

    Args:
        model_class: A module class, or a function that returns a module. None lets `--model` name any.
        datamodule_class: Likewise for the data module, which `--data` may also leave out.
        save_config_callback: The callback class that stores the config, or None.
        save_config_kwargs: Its arguments.
        trainer_class: A Trainer class, or a function that returns a Trainer.
        trainer_defaults: Defaults for the Trainer's flags. Callbacks given here are always added.
        seed_everything_default: The default of `--seed_everything`: a seed, True to choose one, or False.
        parser_kwargs: Arguments of the parser. Under a subcommand's name, those of that subcommand's parser.
        parser_class: The parser class.
        subclass_mode_model: Let the user choose any subclass of `model_class`.
        subclass_mode_data: Let the user choose any subclass of `datamodule_class`.
        args: What to parse in place of `sys.argv`: a list of words, or a config as a dict or namespace.
        run: False offers no subcommands, and only builds `trainer`, `model` and `datamodule`.
        auto_configure_optimizers: Offer `--optimizer` and `--lr_scheduler`.
        load_from_checkpoint_support: Save the config as the hyperparameters, so that `load_from_checkpoint` can
            rebuild arguments that are objects.
    """

    _builds_with_config = False

    def __init__(
        self,
        model_class: Callable[..., LightningModule] | None = None,
        datamodule_class: Callable[..., LightningDataModule] | None = None,
        save_config_callback: type[SaveConfigCallback] | None = SaveConfigCallback,
        save_config_kwargs: dict[str, Any] | None = None,
        trainer_class: Callable[..., Trainer] = Trainer,
        trainer_defaults: dict[str, Any] | None = None,
        seed_everything_default: bool | int = True,
        parser_kwargs: dict[str, Any] | None = None,
        parser_class: type[LightningArgumentParser] = LightningArgumentParser,
        subclass_mode_model: bool = False,
        subclass_mode_data: bool = False,
        args: ArgsType = None,
        run: bool = True,
        auto_configure_optimizers: bool = True,
        load_from_checkpoint_support: bool = True,
        **kwargs: Any,
    ) -> None:
        self.model_class, self.datamodule_class = model_class, datamodule_class
        self.subclass_mode_model = subclass_mode_model or model_class is None
        self.subclass_mode_data = subclass_mode_data or datamodule_class is None
        self.trainer_class, self.trainer_defaults = trainer_class, dict(trainer_defaults or {})
        self.save_config_callback, self.save_config_kwargs = save_config_callback, dict(save_config_kwargs or {})
        self.parser_class, self.parser_kwargs = parser_class, dict(parser_kwargs or {})
        self.seed_everything_default = False if seed_everything_default is None else seed_everything_default
        self.auto_configure_optimizers = auto_configure_optimizers
        self._accept_old_arguments(kwargs)
        refuse_ignored_overrides([self])
        # Lightning 1.9's CLI neither writes a config into checkpoints nor reads one back.
        config_in_checkpoints = current_dialect().cli_config_in_checkpoints
        self._records_config = load_from_checkpoint_support and config_in_checkpoints

        self.setup_parser(run, *self._setup_parser_kwargs(self.parser_kwargs))
        self._typed = saved_settings.typed_keys(sys.argv[1:] if args is None else args)
        self.parse_arguments(self.parser, args)
        self.subcommand: str | None = self.config["subcommand"] if run else None
        if self.subcommand and config_in_checkpoints:
            self._parse_ckpt_path()
        self._set_seed()
        if self._records_config:
            self._add_instantiators()
        self.before_instantiate_classes()
        self.instantiate_classes()
        self.after_instantiate_classes()
        if self.subcommand:
            self._run_subcommand(self.subcommand)

    def _accept_old_arguments(self, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            if name in _OLD_SAVE_ARGUMENTS:
                self.save_config_kwargs[_OLD_SAVE_ARGUMENTS[name]] = value
            elif name in _OLD_PARSER_ARGUMENTS:
                self.parser_kwargs[_OLD_PARSER_ARGUMENTS[name]] = value
            else:
                known = inspect.signature(LightningCLI).parameters
                raise TypeError(f"LightningCLI has no argument {name!r}.{did_you_mean(name, known)}")

    # The parser

    def _setup_parser_kwargs(self, parser_kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The main parser's arguments, and those of each subcommand's."""
        per_subcommand = {name: parser_kwargs[name] for name in self.subcommands() if name in parser_kwargs}
        return {name: value for name, value in parser_kwargs.items() if name not in per_subcommand}, per_subcommand

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        """Name the Trainer methods to offer, each with the arguments that the command line does not set."""
        supplied, loaders = {"model", "datamodule"}, {"train_dataloaders", "val_dataloaders"}
        fitting = ("fit", "tune") if current_dialect().cli_has_tune else ("fit",)
        return {name: supplied | loaders | ({"dataloaders"} if name == "tune" else set()) for name in fitting} | {
            name: supplied | {"dataloaders"} for name in ("validate", "test", "predict")
        }

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        """Return a new parser that takes `--config`."""
        parser = self.parser_class(**{"dump_header": [_made_by()], **kwargs})
        parser.add_argument("-c", "--config", action=config_action(), help="A YAML or JSON file of settings.")
        return parser

    def setup_parser(
        self, add_subcommands: bool, main_kwargs: dict[str, Any], subparser_kwargs: dict[str, Any]
    ) -> None:
        """Build `self.parser`, and a parser for each subcommand."""
        # A class is found by its short name, as in `--trainer.logger=CSVLogger`, only once it is imported.
        for package in ("accelerators", "callbacks", "loggers", "plugins", "profilers", "strategies"):
            inspect.getmembers(importlib.import_module(f"fulmen.{package}"))
        self.parser = self.init_parser(**main_kwargs)
        self._subcommand_parsers: dict[str, LightningArgumentParser] = {}
        self._subcommand_method_arguments: dict[str, list[str]] = {}
        if add_subcommands:
            self._add_subcommands(self.parser, **subparser_kwargs)
        else:
            self._add_arguments(self.parser)

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        trainer_class: Any = self.trainer_class
        if not isinstance(trainer_class, type):
            trainer_class = require("jsonargparse").class_from_function(trainer_class)
        choices = parser.add_subcommands()
        for name in self.subcommands():
            summary = summary_of(getattr(trainer_class, name))
            options = {"description": summary, **kwargs.get(name, {})}
            self._subcommand_parsers[name] = self._prepare_subcommand_parser(trainer_class, name, **options)
            choices.add_subcommand(name, self._subcommand_parsers[name], help=summary)

    def _prepare_subcommand_parser(self, klass: type, subcommand: str, **kwargs: Any) -> LightningArgumentParser:
        subparser, supplied = self.init_parser(**kwargs), self.subcommands()[subcommand]
        self._add_arguments(subparser)
        self._subcommand_method_arguments[subcommand] = subparser.add_method_arguments(
            klass, subcommand, skip={*supplied}
        )
        return subparser

    def _add_arguments(self, parser: LightningArgumentParser) -> None:
        self.add_default_arguments_to_parser(parser)
        self.add_core_arguments_to_parser(parser)
        self.add_arguments_to_parser(parser)
        if self.auto_configure_optimizers and not parser._optimizers:
            parser.add_optimizer_args()
        if self.auto_configure_optimizers and not parser._lr_schedulers:
            parser.add_lr_scheduler_args()
        self.link_optimizers_and_lr_schedulers(parser)

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add `--seed_everything`."""
        parser.add_argument(
            "--seed_everything",
            type=bool | int,
            default=self.seed_everything_default,
            help="The seed to set before anything is built: a number, true to choose one, or false for none.",
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add `--trainer`, `--model` and `--data`."""
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults({f"trainer.{k}": value for k, value in self.trainer_defaults.items() if k != "callbacks"})
        parser.add_lightning_class_args(self.model_class or LightningModule, "model", self.subclass_mode_model)
        data_class = self.datamodule_class or LightningDataModule
        parser.add_lightning_class_args(data_class, "data", self.subclass_mode_data, self.datamodule_class is not None)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Override this to add or link arguments."""

    @staticmethod
    def link_optimizers_and_lr_schedulers(parser: LightningArgumentParser) -> None:
        """Pass each optimizer's or scheduler's settings to the argument that its `link_to` names."""
        for key, (classes, target) in (parser._optimizers | parser._lr_schedulers).items():
            if target != AUTOMATIC:
                describe = None if isinstance(classes, tuple) else functools.partial(_specification, classes)
                parser.link_arguments(key, target, compute_fn=describe)

    # The config

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Parse `args`, or the command line, into `self.config`."""
        if args is not None and len(sys.argv) > 1:
            rank_zero_warn(f"LightningCLI was given `args`, so it ignores the command line {sys.argv[1:]}.")
        is_config = args is not None and not isinstance(args, (list, tuple))
        self.config = parser.parse_object(args) if is_config else parser.parse_args(args)

    def _parse_ckpt_path(self) -> None:
        """The weights in a checkpoint fit the model that wrote them, so its hyperparameters win over the defaults."""
        path = self._get(self.config, "ckpt_path")
        if not (path and os.path.isfile(path)):
            return
        weights_only = self._get(self.config, "weights_only")
        checkpoint = serialization.load(path, "meta", weights_only)
        saved = {k: value for k, value in checkpoint.get("hyper_parameters", {}).items() if k != "_instantiator"}
        dicts = saved_settings.dicts_in(self._get(self.config, "model"))
        saved = saved_settings.without(saved, self._given_by_user(checkpoint), dicts)
        if "_class_path" in saved:
            saved = {"class_path": saved.pop("_class_path"), "dict_kwargs": saved}
        elif self.subclass_mode_model and saved:
            saved = {"init_args": saved}
        if saved:
            guard = only_known_classes(saved, [self.model_class or LightningModule], self.config)
            try:
                with contextlib.nullcontext() if serialization.is_trusted(weights_only) else guard:
                    self.config = self.parser.parse_object({self.subcommand: {"model": saved}}, self.config)
            except SystemExit:
                print(f"These are the model's hyperparameters in {path}.", file=sys.stderr)
                raise

    def _given_by_user(self, checkpoint: dict[str, Any]) -> set[saved_settings.Key]:
        """The model's settings that win over the checkpoint's: those typed now, and for a fit those in a config file.

        A file does not undo what the command that trained the checkpoint had typed on top of it.
        """
        words = (stamps.stamp_in(checkpoint) or {"identity": {}})["identity"].get("words")
        if self.subcommand != "fit" or not words:
            return self._typed
        files = [*(self.config.get("config") or ()), *(self._get(self.config, "config") or ())]
        return self._typed | (saved_settings.keys_in_files(files) - saved_settings.typed_keys(list(words)))

    def _set_seed(self) -> None:
        seed = self._get(self.config, "seed_everything", False)
        if seed is not False:
            self._section(self.config)["seed_everything"] = seed_everything(None if seed is True else seed, True)

    def _section(self, config: Any) -> Any:
        return config.get(self.subcommand, config) if self.subcommand else config

    def _get(self, config: Any, key: str, default: Any = None) -> Any:
        return self._section(config).get(key, default)

    def _parser(self, subcommand: str | None) -> LightningArgumentParser:
        return self._subcommand_parsers[subcommand] if subcommand else self.parser

    # The objects

    def before_instantiate_classes(self) -> None:
        """Override this to act between parsing and building."""

    def instantiate_classes(self) -> None:
        """Build `config_init`, and from it `datamodule`, `model` and `trainer`."""
        self.config_init = build_config(self.parser, self.config, self._recording_instantiators())
        self.datamodule = self._get(self.config_init, "data")
        self.model = self._get(self.config_init, "model")
        self._add_configure_optimizers_method_to_model(self.subcommand)
        self.trainer = self.instantiate_trainer()
        if isinstance(self.trainer, Trainer):
            defaults = {name: it.default for name, it in inspect.signature(Trainer).parameters.items()}
            note_config(self.trainer, self._section(self.config).as_dict(), defaults)

    def after_instantiate_classes(self) -> None:
        """Override this to act between building and running."""

    def _add_instantiators(self) -> None:
        """Have the config become the hyperparameters. A subclass overrides this with nothing to turn that off."""
        self._builds_with_config = True

    def _dump_config(self) -> None:
        import yaml

        options: Any = {"format": "yaml", "skip_link_targets": False, **unchecked(), **keeping_nulls()}
        self.config_dump = self._section(yaml.safe_load(self.parser.dump(self.config, **options)))

    def _recording_instantiators(self) -> list[tuple[Any, type]]:
        if not self._builds_with_config:
            return []
        self._dump_config()
        targets = (("model", self.model_class, LightningModule), ("data", self.datamodule_class, LightningDataModule))
        return [
            (instantiate.RecordingInstantiator(key, self.config_dump.get(key)), cls or base)
            for key, cls, base in targets
            if cls is None or isinstance(cls, type)  # a function's arguments are not those of the class it returns
        ]

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """Return a new Trainer from the config. `kwargs` replace its settings."""
        callbacks = [self._get(self.config_init, key) for key in self._parser(self.subcommand).callback_keys]
        return self._instantiate_trainer({**self._get(self.config_init, "trainer", {}), **kwargs}, callbacks)

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: list[Callback]) -> Trainer:
        defaults = _as_list(self.trainer_defaults.get("callbacks"))
        defaults = [instantiate.instantiate_class((), it) if isinstance(it, dict) else it for it in defaults]
        added = [*_as_list(callbacks), *defaults]
        if self.save_config_callback and not config.get("fast_dev_run"):
            parser, settings = self._parser(self.subcommand), self._section(self.config)
            added.append(self.save_config_callback(parser, settings, **self.save_config_kwargs))
        if "callbacks" in config:
            config = {**config, "callbacks": [*_as_list(config["callbacks"]), *added]}
        elif added:
            rank_zero_warn(f"{self.trainer_class.__name__} takes no `callbacks`, so the CLI's own are left out.")
        return self.trainer_class(**config)

    @staticmethod
    def configure_optimizers(
        lightning_module: LightningModule, optimizer: Optimizer, lr_scheduler: LRScheduler | None = None
    ) -> Any:
        """Return what the model's `configure_optimizers` should, given `--optimizer` and `--lr_scheduler`."""
        if isinstance(lr_scheduler, instantiate.ReduceLROnPlateau):
            schedule = {"scheduler": lr_scheduler, "monitor": lr_scheduler.monitor}
            return {"optimizer": optimizer, "lr_scheduler": schedule}
        return optimizer if lr_scheduler is None else ([optimizer], [lr_scheduler])

    def _add_configure_optimizers_method_to_model(self, subcommand: str | None) -> None:
        if not self.auto_configure_optimizers:
            return
        parser = self._parser(subcommand)
        chosen_optimizer, chosen_scheduler = map(self._chosen, (parser._optimizers, parser._lr_schedulers))
        if not chosen_optimizer:
            if chosen_scheduler and subcommand == "fit":
                raise MisconfigurationException(
                    "The config's lr_scheduler would have no effect, because the config names no optimizer. Add"
                    " `--optimizer`, or remove `lr_scheduler` and return the scheduler from `configure_optimizers`."
                )
            if chosen_scheduler:
                rank_zero_warn("The config's lr_scheduler has no effect, because it names no optimizer.")
            return
        if is_overridden("configure_optimizers", self.model, LightningModule):
            rank_zero_warn(f"The config's optimizer replaces {type(self.model).__name__}.configure_optimizers.")
        self.model.configure_optimizers = functools.partial(
            _build_optimizers, self.configure_optimizers, self.model, chosen_optimizer, chosen_scheduler
        )

    def _chosen(self, offered: dict[str, tuple[Any, str]]) -> Any:
        keys = [key for key, (_, target) in offered.items() if target == AUTOMATIC]
        if len(keys) > 1:
            raise MisconfigurationException(
                f"The CLI can set up one optimizer and one scheduler by itself, not all of {keys}. Give each a"
                " `link_to`, or pass `auto_configure_optimizers=False`."
            )
        if not keys:
            return None
        classes, settings = offered[keys[0]][0], self._get(self.config_init, keys[0])
        return settings if isinstance(classes, tuple) else _specification(classes, settings)

    # The run

    def _run_subcommand(self, subcommand: str) -> None:
        arguments = self._prepare_subcommand_kwargs(subcommand)
        method = getattr(self, subcommand, None) or getattr(self.trainer, subcommand)
        getattr(self, f"before_{subcommand}", lambda: None)()
        method(**arguments)
        getattr(self, f"after_{subcommand}", lambda: None)()

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        settings = self.config_init[subcommand]
        arguments = {name: settings[name] for name in self._subcommand_method_arguments[subcommand] if name in settings}
        return {
            **arguments,
            "model": self.model,
            **({} if self.datamodule is None else {"datamodule": self.datamodule}),
        }


def _specification(cls: type, settings: Any) -> dict[str, Any]:
    arguments = settings.as_dict() if hasattr(settings, "as_dict") else settings or {}
    return {"class_path": f"{cls.__module__}.{cls.__name__}", "init_args": arguments}


def _as_list(value: Any) -> list[Any]:
    return [item for item in (value if isinstance(value, (list, tuple)) else [value]) if item is not None]


def _build_optimizers(configure: Callable[..., Any], model: LightningModule, optimizer: Any, scheduler: Any) -> Any:
    """The Trainer calls this once the model has all its layers, also those from `setup` and `configure_model`."""
    optimizer = instantiate.instantiate_class(model.parameters(), optimizer)
    scheduler = instantiate.instantiate_class(optimizer, scheduler) if scheduler else None
    return configure(model, optimizer=optimizer, lr_scheduler=scheduler)
