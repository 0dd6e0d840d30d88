"""Rebuilding a module from the config that `LightningCLI` has left in its checkpoint."""

import contextlib
import sys
from typing import Any, TypeVar

from fulmen.core.untrusted import only_known_classes
from fulmen.utilities.imports import require

T = TypeVar("T")


def instantiate_module(class_type: type[T], config: dict[str, Any], *, trusted: bool = True) -> T:
    """Rebuild a module or data module from its config. Unless `trusted`, that may name only known classes."""
    parser = require("jsonargparse", extra="cli").ArgumentParser(exit_on_error=False)
    arguments = {name: value for name, value in config.items() if name not in ("_class_path", "_instantiator")}
    if "_class_path" in config:
        parser.add_subclass_arguments(class_type, "target", fail_untyped=False)
        arguments = {"class_path": config["_class_path"], "dict_kwargs": arguments}
    else:
        parser.add_class_arguments(class_type, "target", fail_untyped=False)
    with contextlib.nullcontext() if trusted else only_known_classes(arguments, [class_type]):
        return build_config(parser, parser.parse_object({"target": arguments}), [])["target"]


def build_config(parser: Any, config: Any, instantiators: list[tuple[Any, type]]) -> Any:
    """Build every object in a parsed config, using each instantiator for the subclasses of its class."""
    if hasattr(sys.modules["jsonargparse"], "Unset"):
        return parser.instantiate(config, instantiators=[(*pair, True) for pair in instantiators])
    for instantiator, cls in instantiators:  # jsonargparse before 4.50
        parser.add_instantiator(instantiator, cls)
    return parser.instantiate_classes(config)
