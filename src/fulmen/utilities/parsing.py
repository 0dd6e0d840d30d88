"""Reading constructor arguments from frames, and finding settings wherever a module keeps them."""

import inspect
import pickle
from collections.abc import MutableMapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from fulmen.names.paths import names_of_lightning
from fulmen.utilities.overrides import signature_of
from fulmen.utilities.rank_zero import rank_zero_warn


class AttributeDict(dict):
    """A dictionary whose keys are attributes too."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {key!r}")
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def __delattr__(self, key: str) -> None:
        del self[key]

    def __repr__(self) -> str:
        width = max((len(str(key)) for key in self), default=0) + 3
        return "\n".join(f"""{f'"{key}":':<{width}} {self[key]}""" for key in sorted(self, key=str))


def is_picklable(obj: object) -> bool:
    """Whether `pickle` can store the object."""
    try:
        pickle.dumps(obj)
    except (pickle.PickleError, AttributeError, RuntimeError, TypeError):
        return False
    return True


def clean_namespace(hparams: MutableMapping[str, Any]) -> None:
    """Drop the hyperparameters that a checkpoint could not hold."""
    for key in [key for key, value in hparams.items() if not is_picklable(value)]:
        rank_zero_warn(f"hparams loses {key!r}, which does not pickle. Use `save_hyperparameters(ignore=[{key!r}])`.")
        del hparams[key]


def parse_class_init_keys(cls: type) -> tuple[str, str | None, str | None]:
    """The names that a constructor gives to `self`, `*args` and `**kwargs`."""
    parameters = signature_of(cls.__init__).parameters.values()  # type: ignore[misc]
    first = next((it.name for it in parameters if it.kind < it.VAR_POSITIONAL), "self")
    by_kind = {it.kind: it.name for it in parameters}
    return first, by_kind.get(inspect.Parameter.VAR_POSITIONAL), by_kind.get(inspect.Parameter.VAR_KEYWORD)


def constructor_call(frame: FrameType) -> tuple[Any, dict[str, Any]]:
    """The object that a frame is constructing and the arguments that it got, or `(None, {})`."""
    variables = frame.f_locals
    if "__class__" not in variables or frame.f_code.co_name != "__init__":
        return None, {}
    cls = variables["__class__"]
    self_name, args_name, kwargs_name = parse_class_init_keys(cls)
    names = signature_of(cls.__init__).parameters
    arguments = {name: variables[name] for name in names if name in variables}
    arguments.update(arguments.get(kwargs_name or "", {}))
    skipped = (self_name, args_name, kwargs_name)
    return variables.get(self_name), {name: value for name, value in arguments.items() if name not in skipped}


def get_init_args(frame: FrameType) -> dict[str, Any]:
    """The arguments of the constructor running in a frame, with `**kwargs` spread out."""
    return constructor_call(frame)[1]


def collect_init_args(
    frame: FrameType, path_args: list[dict[str, Any]], inside: bool = False, classes: tuple[type, ...] = ()
) -> list[dict[str, Any]]:
    """Append the arguments of one object's chain of constructors, from this frame outwards."""
    subject = None
    current: FrameType | None = frame
    while current is not None:
        instance, arguments = constructor_call(current)
        if instance is not None and isinstance(instance, classes or object):
            if subject is not None and instance is not subject:
                break  # another object, which is building this one
            subject = instance
            path_args.append(arguments)
        elif (inside or subject is not None) and not _decorates(current, subject):
            break
        current = current.f_back
    return path_args


def _decorates(frame: FrameType, subject: Any) -> bool:
    """Whether the frame is a method or wrapper that was handed the object, between two of its constructors."""
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_varnames else None
    return subject is not None and (first is subject or (type(first) is tuple and bool(first) and first[0] is subject))


def _holders(model: Any, attribute: str) -> list[Any]:
    """Everything that has the attribute, from the module itself to its data module's hparams."""
    trainer = getattr(model, "_trainer", None)
    holders = []
    for owner in (model, getattr(trainer, "datamodule", None)):
        if hasattr(owner, attribute):
            holders.append(owner)
        if attribute in getattr(owner, "hparams", ()):
            holders.append(owner.hparams)  # type: ignore[union-attr]
    return holders


def _require_holders(model: Any, attribute: str) -> list[Any]:
    if holders := _holders(model, attribute):
        return holders
    raise AttributeError(f"Neither the module, its data module nor their hparams have {attribute!r}.")


def lightning_hasattr(model: Any, attribute: str) -> bool:
    """Whether the module, its data module or their hparams have the attribute."""
    return bool(_holders(model, attribute))


def lightning_getattr(model: Any, attribute: str) -> Any:
    """The attribute's value. The data module's wins over the module's, and hparams over a plain attribute."""
    holder = _require_holders(model, attribute)[-1]
    return holder[attribute] if isinstance(holder, dict) else getattr(holder, attribute)


def set_tuned_value(model: Any, attribute: str, value: Any) -> None:
    """`lightning_setattr`, and have the loggers record that value in place of the one that the constructor got."""
    lightning_setattr(model, attribute, value)
    for owner in (model, getattr(model.trainer, "datamodule", None)):
        if attribute in (initial := getattr(owner, "_hparams_initial", {})):
            initial[attribute] = value


def lightning_setattr(model: Any, attribute: str, value: Any) -> None:
    """Set the attribute everywhere that it is found."""
    for holder in _require_holders(model, attribute):
        if isinstance(holder, dict):
            holder[attribute] = value
        else:
            setattr(holder, attribute, value)


if not TYPE_CHECKING:
    __getattr__ = names_of_lightning(__name__)
