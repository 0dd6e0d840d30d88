"""Write docs/api.md from the signatures and docstrings of the public API: `python docs/build_api.py`."""

import ast
import functools
import importlib
import inspect
import pathlib
import re
import textwrap

PAGE = pathlib.Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

<!-- Built from the docstrings by docs/build_api.py. Edit those, and run it. -->

Each entry gives the signature and the docstring. A class lists its own documented members; inherited ones are under
the base class. Lightning's deep import paths work too: see [Moving from Lightning](migrating.md).
"""
# Each module with the names to show. None stands for its `__all__`.
SECTIONS = {
    "fulmen": "Trainer LightningModule LightningDataModule Callback Fabric seed_everything alias",
    "fulmen.callbacks": None,
    "fulmen.loggers": None,
    "fulmen.strategies": None,
    "fulmen.plugins": None,
    "fulmen.accelerators": None,
    "fulmen.profilers": None,
    "fulmen.tuner": None,
    "fulmen.cli": None,
    "fulmen.data": None,
    "fulmen.utilities": None,
    "fulmen.utilities.grads": "grad_norm",
    "fulmen.utilities.model_summary": "ModelSummary summarize",
    "fulmen.utilities.throughput": "Throughput ThroughputMonitor measure_flops",
    "fulmen.utilities.serialization": "save load verify DamagedCheckpointError",
}


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("fulmen.")


def parameters(function):
    """Parameters as the source writes them, which reads the same on every version of Python and torch."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    arguments = definition.args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(arguments))


def prose(doc):
    """A docstring as Markdown, with each entry of its `Args:` section as an item."""
    text, _, arguments = inspect.cleandoc(doc or "").partition("Args:\n")
    return (text + re.sub(r"(?m)^    (\w+):", r"- `\1`:", arguments)).strip()


def member_line(name, member):
    function = getattr(member, "__func__", member)
    is_property = isinstance(member, (property, functools.cached_property))
    if not (is_property or inspect.isfunction(function)) or not function.__doc__:
        return None
    label = name if is_property else f"{name}({parameters(function)})"
    return f"- `{label}`: {' '.join(function.__doc__.split())}"


def describe_class(name, cls, shown):
    constructor = next((vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)), None)
    takes = parameters(constructor) if is_ours(constructor) else ""
    # Bases without an entry of their own, such as mixins, lend their members to the classes that have one.
    base = next((it for it in cls.__mro__[1:] if it in shown), None)
    owners = [it for it in cls.__mro__ if is_ours(it) and not (base and issubclass(base, it))]
    members = {key: value for owner in reversed(owners) for key, value in vars(owner).items() if key[0] != "_"}
    lines = filter(None, (member_line(key, members[key]) for key in sorted(members)))
    extends = f"Extends `{base.__name__}`." if base else ""
    return [signature(name, takes), prose(vars(cls).get("__doc__")), extends, "\n".join(lines)]


def signature(name, takes):
    return "```\n" + textwrap.fill(f"{name}({takes})", 116, subsequent_indent="    ", break_on_hyphens=False) + "\n```"


def build():
    sections = {}
    for path, names in SECTIONS.items():
        module = importlib.import_module(path)
        values = {name: getattr(module, name) for name in (names.split() if names else sorted(module.__all__))}
        sections[path] = {name: it for name, it in values.items() if is_ours(it) and hasattr(it, "__qualname__")}
    shown = {value for values in sections.values() for value in values.values()}
    contents = ", ".join(f"[`{path}`](#{path.replace('.', '')})" for path in sections)
    parts, described = [INTRODUCTION.strip(), contents], {}
    for path, values in sections.items():
        parts.append(f"## `{path}`")
        for name, value in values.items():
            parts.append(f"### {name}")
            if described.setdefault(value, f"{path}.{name}") != f"{path}.{name}":
                parts.append(f"The same as `{described[value]}`.")
            elif inspect.isclass(value):
                parts += describe_class(name, value, shown)
            else:
                parts += [signature(name, parameters(value)), prose(value.__doc__)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build(), encoding="utf-8")
