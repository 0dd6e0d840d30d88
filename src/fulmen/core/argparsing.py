"""Command-line options from a constructor's signature, as Lightning 1.9 made them with argparse."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import inspect
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from fulmen.utilities.overrides import signature_of

_TRUE, _FALSE = ("y", "yes", "t", "true", "on", "1"), ("n", "no", "f", "false", "off", "0")
_removed_and_typed: set[str] = set()


def str_to_bool_or_str(val: str) -> str | bool:
    """The truth value that a word spells, or else the word."""
    return val.lower() in _TRUE if val.lower() in (*_TRUE, *_FALSE) else val


def str_to_bool(val: str) -> bool:
    """The truth value that a word spells."""
    if not isinstance(value := str_to_bool_or_str(val), bool):
        raise ValueError(f"{val!r} is neither true nor false.")
    return value


def str_to_bool_or_int(val: str) -> bool | int | str:
    """The truth value or the whole number that a word spells, or else the word."""
    value = str_to_bool_or_str(val)
    return _int_or_str(value) if isinstance(value, str) else value


def _int_or_str(text: str) -> int | str:
    return int(text) if text.lstrip("-").isdigit() else text


def _int_or_float(text: str) -> int | float:
    return int(text) if text.lstrip("-").isdigit() else float(text)


def _parameters(cls: type) -> list[inspect.Parameter]:
    own = signature_of(cls.__init__)  # type: ignore[misc]
    with contextlib.suppress(NameError, TypeError):
        own = inspect.signature(cls.__init__, eval_str=True)  # type: ignore[misc]
    found = cls._command_line_parameters(own.parameters) if issubclass(cls, ArgparseMethods) else own.parameters
    return [it for it in list(found.values())[1:] if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]


def get_init_arguments_and_types(cls: type) -> list[tuple[str, tuple[Any, ...], Any]]:
    """Each constructor argument's name, the types that it allows, and its default."""
    return [(it.name, _allowed(it.annotation), it.default) for it in _parameters(cls)]


def _allowed(annotation: Any) -> tuple[Any, ...]:
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if union else (annotation,)


def _converter(name: str, allowed: tuple[Any, ...]) -> Callable[[str], Any]:
    if bool in allowed:
        return str_to_bool_or_str if str in allowed else str_to_bool_or_int if int in allowed else str_to_bool
    if name in ("gpus", "tpu_cores", "precision"):
        return _int_or_str
    if name == "track_grad_norm":
        return float
    if int in allowed and float in allowed:
        return _int_or_float
    return next(kind for kind in (str, int, float) if kind in allowed)


def _help(cls: type, name: str) -> str:
    """An argument's entry under "Args:" in the docstring of the constructor or the class, and its default."""
    text = "\n".join(inspect.cleandoc(it.__doc__ or "") for it in (cls.__init__, cls))  # type: ignore[misc]
    entry = re.search(rf"^( +){name}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", text, re.MULTILINE)
    return (
        f"{' '.join(entry[2].split()).replace('%', '%%')} (default: %(default)s)" if entry else "default: %(default)s"
    )


def add_argparse_args(cls: type, parent_parser: Any, *, use_argument_group: bool = True) -> Any:
    """Add an option for each argument that can be typed on a command line."""
    if isinstance(parent_parser, argparse._ArgumentGroup):
        raise RuntimeError("`add_argparse_args` makes its own group. Pass the parser itself.")
    result = parent_parser if use_argument_group else argparse.ArgumentParser(parents=[parent_parser], add_help=False)
    target = result.add_argument_group(cls.__qualname__) if use_argument_group else result
    for parameter in _parameters(cls):
        _add_option(target, cls, parameter)
    if issubclass(cls, ArgparseMethods) and (removed := cls._removed_parameters()):
        parse = functools.partial(_parse_with_removed, result, result.parse_known_args, cls, removed)
        result.parse_known_args = parse  # type: ignore[method-assign]
    return result


def _add_option(target: argparse._ActionsContainer, cls: type, parameter: inspect.Parameter) -> None:
    name, allowed, default = parameter.name, _allowed(parameter.annotation), parameter.default
    if any(kind in allowed for kind in (str, int, float, bool)):
        options: dict[str, Any] = {"nargs": "?", "const": True} if bool in allowed else {}
        options |= {"required": True} if default is inspect.Parameter.empty else {"default": default}
        target.add_argument(f"--{name}", type=_converter(name, allowed), help=_help(cls, name), **options)


def _parse_with_removed(
    parser: argparse.ArgumentParser,
    parse: Callable[..., object],
    cls: type,
    removed: list[inspect.Parameter],
    args: list[str] | None = None,
    namespace: argparse.Namespace | None = None,
) -> object:
    """A removed flag becomes an option only once it is typed, since a later program may have an option of its name."""
    typed = {word.partition("=")[0] for word in (sys.argv[1:] if args is None else args)}
    for parameter in (it for it in removed if f"--{it.name}" in typed):
        with contextlib.suppress(argparse.ArgumentError):  # the program has one
            _add_option(parser, cls, parameter)
            _removed_and_typed.add(parameter.name)
    return parse(args, namespace)


def parse_argparser(cls: type, arg_parser: argparse.ArgumentParser | argparse.Namespace) -> argparse.Namespace:
    """The parsed options, in which a switch that was given without a value is True."""
    parsed = arg_parser.parse_args() if isinstance(arg_parser, argparse.ArgumentParser) else arg_parser
    switches = {name for name, allowed, default in get_init_arguments_and_types(cls) if isinstance(default, bool)}
    return argparse.Namespace(
        **{key: key in switches or None if it is None else it for key, it in vars(parsed).items()}
    )


def from_argparse_args(cls: type, args: argparse.ArgumentParser | argparse.Namespace, **kwargs: Any) -> Any:
    """An instance built from the options that its constructor knows, with `kwargs` on top."""
    parse = getattr(cls, "parse_argparser", functools.partial(parse_argparser, cls))
    options = vars(parse(args) if isinstance(args, argparse.ArgumentParser) else args)
    removed = cls._removed_parameters() if issubclass(cls, ArgparseMethods) else []
    known = [*_parameters(cls), *(it for it in removed if it.name in _removed_and_typed)]
    return cls(**{it.name: options[it.name] for it in known if it.name in options} | kwargs)


def parse_env_variables(cls: type, template: str = "PL_%(cls_name)s_%(cls_argument)s") -> argparse.Namespace:
    """The arguments that environment variables set."""
    found = argparse.Namespace()
    for parameter in _parameters(cls):
        text = os.environ.get(template % {"cls_name": cls.__name__.upper(), "cls_argument": parameter.name.upper()})
        if text:
            setattr(found, parameter.name, text)
            with contextlib.suppress(ValueError, SyntaxError):
                setattr(found, parameter.name, ast.literal_eval(text))
    return found


class ArgparseMethods:
    """Lightning 1.9's command-line helpers, for the arguments of the class's constructor."""

    @classmethod
    def add_argparse_args(cls, parent_parser: Any, **kwargs: Any) -> Any:
        """Add an option for each argument to an `argparse` parser."""
        return add_argparse_args(cls, parent_parser, **kwargs)

    @classmethod
    def from_argparse_args(cls, args: Any, **kwargs: Any) -> Any:
        """An instance built from parsed options, with `kwargs` on top."""
        return from_argparse_args(cls, args, **kwargs)

    @classmethod
    def parse_argparser(cls, arg_parser: Any) -> Any:
        """The parsed options."""
        return parse_argparser(cls, arg_parser)

    @classmethod
    def get_init_arguments_and_types(cls) -> list[tuple[str, tuple[Any, ...], Any]]:
        """Each argument's name, types and default."""
        return get_init_arguments_and_types(cls)

    @classmethod
    def _removed_parameters(cls) -> list[inspect.Parameter]:
        """Those of earlier releases that the constructor still takes, and that its signature does not show."""
        return []

    @classmethod
    def _command_line_parameters(cls, own: Mapping[str, inspect.Parameter]) -> Mapping[str, inspect.Parameter]:
        return own
