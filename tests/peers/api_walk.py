"""`describe PACKAGE...` prints Lightning's public API as JSON. `compare FILE`, run under the alias, prints our gaps."""

import importlib
import inspect
import json
import pkgutil
import sys
import types
import warnings
from inspect import Parameter


def is_lightnings(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] in (
        "lightning",
        "pytorch_lightning",
        "lightning_fabric",
    )


def is_tombstone(value):
    """Lightning 1.9 keeps names that it removed earlier, only to raise errors."""
    module = getattr(getattr(value, "fget", value), "__module__", None) or ""
    return module.startswith("pytorch_lightning._graveyard")


def parameters(function):
    """Name, kind and, where it is a plain value, default of each parameter but `self`."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    plain = (type(None), bool, int, float, str)
    return [
        [it.name, it.kind, None if it.default is it.empty else repr(it.default) if type(it.default) in plain else "?"]
        for it in found
        if it.name not in ("self", "cls")
    ]


def method(cls, name):
    """A member as an instance would see it, so that its first parameter may have any name."""
    member = getattr(cls, name, None)
    is_static = isinstance(inspect.getattr_static(cls, name, None), staticmethod)
    return types.MethodType(member, cls) if inspect.isfunction(member) and not is_static else member


def describe_class(cls):
    """The members that Lightning's own classes contribute."""
    owners = [base for base in cls.__mro__ if is_lightnings(base)]
    names = {name for base in owners for name in vars(base) if name[0] != "_" or name == "__init__"}
    return {
        name: {
            "owner": next(base.__name__ for base in owners if name in vars(base)),
            "parameters": parameters(member) if inspect.isroutine(member := method(cls, name)) else [],
        }
        for name in sorted(names)
        if not is_tombstone(getattr(cls, name, None))
    }


def describe(packages):
    api = {}
    for package in packages:
        below = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        for path in [package, *(found.name for found in below if "._" not in found.name)]:
            module = importlib.import_module(path)
            for name, value in list(vars(module).items()):
                defines_it = getattr(value, "__module__", None) == path or hasattr(module, "__path__")
                if name[0] == "_" or not defines_it or not is_lightnings(value) or is_tombstone(value):
                    continue
                if inspect.isclass(value):
                    api[f"{path}.{name}"] = describe_class(value) if value.__module__ == path else {}
                elif inspect.isfunction(value):
                    api[f"{path}.{name}"] = parameters(value) if value.__module__ == path else []
    return api


def signature_gaps(theirs, function):
    ours = parameters(function)
    kinds = {kind for _, kind, _ in ours}
    by_name = {name: (position, kind, default) for position, (name, kind, default) in enumerate(ours)}
    for position, (name, kind, default) in enumerate(theirs):
        if kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD) or name[0] == "_":
            continue
        if name not in by_name:
            if Parameter.VAR_KEYWORD not in kinds:
                yield name, "missing"
            continue
        our_position, our_kind, our_default = by_name[name]
        moved = our_position != position or our_kind == Parameter.KEYWORD_ONLY
        if kind != Parameter.KEYWORD_ONLY and moved and Parameter.VAR_POSITIONAL not in kinds:
            yield name, f"is not positional argument {position}"
        elif default is not None and (
            our_default is None or ("?" not in (default, our_default) and default != our_default)
        ):
            yield name, f"defaults to {our_default}, not {default}"


def has_attribute(cls, name):
    """A plain attribute that some method assigns is as good as a property."""
    functions = [it for base in cls.__mro__ for it in vars(base).values() if inspect.isfunction(it)]
    return hasattr(cls, name) or any(name in inspect.unwrap(it).__code__.co_names for it in functions)


def compare(api):
    gaps = {}
    for path, theirs in api.items():
        module, _, name = path.rpartition(".")
        short = path.replace("pytorch_lightning", "pytorch").replace("lightning_fabric", "fabric")
        short = short.removeprefix("lightning.")
        side = short.partition(".")[0]
        try:
            ours = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError):
            gaps[short] = "missing"
            continue
        if "_only_imports" in getattr(ours, "__dict__", ()):  # a stand-in, which raises when it is used
            gaps[short] = "missing"
        elif isinstance(theirs, list):
            gaps |= {f"{short}({argument})": gap for argument, gap in signature_gaps(theirs, ours)}
        elif "Unsupported" not in [it.__name__ for it in getattr(ours, "__mro__", ())]:  # those only refuse
            for member, details in theirs.items():
                label = f"{side}.{details['owner']}.{member}"
                if not (hasattr(ours, member) or (not details["parameters"] and has_attribute(ours, member))):
                    gaps[label] = "missing"
                elif callable(getattr(ours, member, None)):
                    found = signature_gaps(details["parameters"], method(ours, member))
                    gaps |= {f"{label}({argument})": gap for argument, gap in found}
    return gaps


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "describe":
        print(json.dumps(describe(sys.argv[2:])))
    else:
        with open(sys.argv[2]) as file:
            print(json.dumps(compare(json.load(file))))
