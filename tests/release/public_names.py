"""Writes a release's public names as text, and finds those that today's code no longer offers.

A line of `names.txt` is one of these:

    path(parameters)            a function or class; `...` stands for a default that is not a plain value
    path(parameters) < other    a class that extends `other`, and so has its members too
    path is other               a second name for what `other` describes
    path                        any other value
     member(parameters)         a method of the class above; `member` is a value, and `member=` can be assigned

`names-1.9.txt` holds the entries that read otherwise in that dialect.
"""

import ast
import contextlib
import importlib
import inspect
import io
import os
import pkgutil
import re
import sys
from pathlib import Path
from unittest import mock

import fulmen

# Public besides these is whatever a package's `__all__` or one of Lightning's paths names.
DOCUMENTED = """accelerators plugins strategies demos.boring_classes utilities.grads utilities.model_summary
utilities.rank_zero utilities.serialization utilities.throughput"""
# Lightning's paths lead to our loop classes, but these members are neither Lightning's nor documented.
LOOP_INTERNALS = """attach begin_pass finish_interrupted listener log_epoch log_step needs_marks note_stop progress
run_step set_length snapshot"""
# The first release had these functions only to raise an error, so no call of them worked.
ALWAYS_REFUSED = """remove_module_hooks convert_zero_checkpoint_to_fp32_state_dict ds_checkpoint_dir
deepspeed_param_size"""


def module_paths():
    source = Path(fulmen.__file__).parents[1]
    files = [it.relative_to(source) for it in source.glob("fulmen/**/*.py") if "stubs" not in it.parts]
    return sorted(".".join(it.with_suffix("").parts).removesuffix(".__init__") for it in files)


def command_words(*command):
    """The flags that a command's help shows, and their choices."""
    main = importlib.import_module("fulmen.__main__").main
    arguments = mock.patch.object(sys, "argv", ["fulmen", *command, "--help"])
    with arguments, contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main()
    words = set()
    for flag, choices in re.findall(r"(--[\w-]+)(?: \{(.*?)\})?", shown.getvalue()):
        words |= {flag, *(f"{flag}={choice}" for choice in choices.split(",") if choice)}
    return sorted(words)


def is_ours(value):
    # Under the alias, our classes carry Lightning's module names.
    return str(getattr(value, "__module__", "")).startswith(("fulmen", "lightning", "pytorch_lightning"))


def signature(value, is_method=False):
    """The parameters as text, or nothing for what cannot be called."""
    try:
        parameters = list(inspect.signature(value).parameters.values())
    except (TypeError, ValueError):
        return ""
    if is_method and parameters and parameters[0].kind != inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    for index, it in enumerate(parameters):
        is_plain = it.default is it.empty or type(it.default) in (type(None), bool, int, float, str)
        parameters[index] = it.replace(annotation=it.empty, default=it.default if is_plain else ...)
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def member_signature(cls, name):
    member = inspect.getattr_static(cls, name)
    if isinstance(member, property):
        return "=" if member.fset else ""
    if isinstance(member, (classmethod, staticmethod)):
        return signature(getattr(cls, name))
    return signature(member, is_method=True) if inspect.isfunction(inspect.unwrap(member)) else ""


def members(cls):
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base) if name[0] != "_"}
    if cls.__name__.endswith("Loop"):
        names -= set(LOOP_INTERNALS.split())
    return {name + member_signature(cls, name) for name in names}


def own_names():
    documented = [f"fulmen.{name}" for name in DOCUMENTED.split()]
    for path in module_paths():
        module = importlib.import_module(path)
        if path in documented or (hasattr(module, "__path__") and hasattr(module, "__all__")):
            defined = [name for name, it in vars(module).items() if getattr(it, "__module__", "") == path]
            offered = getattr(module, "__all__", None) or [name for name in defined if name[0] != "_"]
            yield from ((f"{path}.{name}", getattr(module, name)) for name in sorted(offered))


def lightnings_names():
    for place, rows in importlib.import_module("fulmen.compat.paths").table().items():
        yield from ((".".join(filter(None, ["lightning", place, name])), row.load()) for name, row in rows.items())


def describe():
    """The entries of `names.txt` for the code that is imported."""
    values, first_path = dict([*own_names(), *lightnings_names()]), {}
    for path, value in values.items():
        if callable(value) and is_ours(value):
            first_path.setdefault(id(value), path)
    for path, value in values.items():
        if id(value) not in first_path:
            yield path
        elif first_path[id(value)] != path:
            yield f"{path} is {first_path[id(value)]}"
        elif inspect.isclass(value):
            base = next((it for it in value.__mro__[1:] if id(it) in first_path), object)
            extends = "" if base is object else f" < {first_path[id(base)]}"
            heading = path + (signature(value) if is_ours(value.__init__) else "") + extends
            yield "\n ".join([heading, *sorted(members(value) - members(base))])
        else:
            yield path + signature(value)


def parse_parameters(text):
    """The names that can be passed by position, those that can be passed by name, and each one's default."""
    found = ast.parse(f"def f{text}: ...").body[0].args
    by_position = [it.arg for it in found.posonlyargs + found.args]
    defaults = [None] * (len(by_position) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = by_position + [it.arg for it in found.kwonlyargs]
    defaults = {name: it and ast.unparse(it) for name, it in zip(names, defaults, strict=True)}
    return by_position, names[len(found.posonlyargs) :], defaults, found


def broken_calls(before, now):
    """A call that worked must still reach the same parameters, and get the same defaults."""
    if not before.startswith("("):
        return
    if not now.startswith("("):
        yield "cannot be called"
        return
    old_positions, old_names, old_defaults, old = parse_parameters(before)
    positions, names, defaults, new = parse_parameters(now)
    if positions[: len(old_positions)] != old_positions or (old.vararg and positions != old_positions):
        yield f"takes {positions} by position, and took {old_positions}"
    if (old.vararg and not new.vararg) or (old.kwarg and not new.kwarg):
        yield "lost its `*` or `**` parameter"
    yield from (f"lost `{name}`" for name in old_names if name not in names and not new.kwarg)
    for name, default in defaults.items():
        if name not in old_defaults and default is None:
            yield f"now needs `{name}`"
        elif old_defaults.get(name) not in (None, default):
            yield f"changed the default of `{name}`"


def read(file):
    """For each path: its parameters, its members, and the path that it extends or repeats."""
    entries, latest_members = {}, {}
    for line in Path(file).read_text(encoding="utf-8").splitlines():
        name, takes, relation, other = re.fullmatch(r" ?([\w.]+)(\(.*\)|=|)(?: (<|is) (\S+))?", line).groups()
        if line.startswith(" "):
            latest_members[name] = takes
        else:
            entries[name] = (takes, latest_members := {}, relation, other)
    return entries


def promised(entries, path):
    takes, own_members, relation, other = entries[path]
    if relation == "is":
        return promised(entries, other)
    return takes, (promised(entries, other)[1] if other else {}) | own_members


def faults_of(entries, path, root):
    try:
        value = pkgutil.resolve_name(":".join(path.rsplit(".", 1)))
    except (ImportError, AttributeError) as error:
        yield f"{path} is gone: {error}"
        return
    takes, its_members = promised(entries, path)
    if "product" in its_members or path.rpartition(".")[2] in ALWAYS_REFUSED.split():
        takes = signature(value)  # the release refused every call of this class or function, so none is promised
    yield from (f"{path} {fault}" for fault in broken_calls(takes, signature(value)))
    *_, relation, other = entries[path]
    if relation == "<" and other.startswith((root, "fulmen")) and not issubclass(value, pkgutil.resolve_name(other)):
        yield f"{path} no longer extends {other}"
    for name, before in its_members.items():
        if not any(name in vars(base) for base in value.__mro__):
            yield f"{path}.{name} is gone"
        elif before == "=" and getattr(inspect.getattr_static(value, name), "fset", True) is None:
            yield f"{path}.{name} cannot be assigned"
        else:
            yield from (f"{path}.{name} {fault}" for fault in broken_calls(before, member_signature(value, name)))


def faults(release, root):
    """What the current dialect no longer offers of a release's names under `root`: "fulmen" or "lightning"."""
    entries = read(Path(release, "names.txt"))
    if os.environ.get("FULMEN_DIALECT") == "1.9":
        entries |= read(Path(release, "names-1.9.txt"))
    return [fault for path in entries if path.startswith(f"{root}.") for fault in faults_of(entries, path, root)]
