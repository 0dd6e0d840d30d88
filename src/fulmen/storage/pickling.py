"""The pickle dialect of checkpoints: Lightning's class paths on disk, and a reader that runs no code from the file."""

import collections
import enum
import importlib
import io
import math
import os
import pickle
import re
import sys
import types
from collections.abc import Callable
from typing import IO, Any, ClassVar

import torch

from fulmen._torch import private
from fulmen.names import paths
from fulmen.storage import interpolations, known
from fulmen.storage.limits import Allowance
from fulmen.utilities.parsing import AttributeDict

_PATH_CLASSES = "Path PosixPath WindowsPath PurePath PurePosixPath PureWindowsPath"
# These only build a value. `_is_usual_call` and the file's allowance bound its size.
_ORDINARY = {
    "_collections": "deque",
    "argparse": "Namespace",
    "builtins": "Ellipsis bool bytes dict float frozenset int list range slice str tuple",
    "collections": "defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "jsonargparse._namespace": "Namespace",
    "numpy": "dtype bool bool_ complex64 complex128 float16 float32 float64 int8 int16 int32 int64 uint8",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode BytesNode FloatNode IntegerNode PathNode StringNode",
    "omegaconf.tupleconfig": "TupleConfig",
    "pathlib": _PATH_CLASSES,
    "torch.torch_version": "TorchVersion",
    "types": "SimpleNamespace",
    "typing": "Any Dict List Tuple",
}
_STOCK: dict[int, Callable[[Any], None]] = pickle._Unpickler.dispatch  # type: ignore[assignment]
_FOREIGN_PATH = "PosixPath" if os.name == "nt" else "WindowsPath"


class Unloaded(str):
    """The name of a class or function in a file, standing in for something that was not imported or run."""


class RefusedError(pickle.UnpicklingError):
    """The file needs more than the safe reader does. The argument says what."""


class Pickler(pickle.Pickler):
    """Writes our classes under Lightning's paths, so that the file opens in either framework."""

    def __init__(self, file: io.BytesIO, protocol: int) -> None:
        super().__init__(file, protocol)
        self._file = file

    def dump(self, obj: Any) -> None:
        super().dump(obj)
        data = self._file.getvalue()
        if b"cfulmen." not in data:
            return
        import pickletools

        # Renaming afterwards keeps the fast C pickler, which refuses a path that it cannot import.
        self._file.seek(0)
        copied = 0
        for opcode, argument, position in pickletools.genops(data):
            if opcode.name == "GLOBAL" and position and (path := paths.lightning_path(*str(argument).split())):
                self._file.write(data[copied:position] + "c{}\n{}\n".format(*path).encode())
                copied = position + len(f"c{argument}\n")
        self._file.write(data[copied:])
        self._file.truncate()


class TrustingUnpickler(pickle.Unpickler):
    """Plain pickle, except that Lightning's classes become ours, whether or not Lightning is installed."""

    def find_class(self, module: str, name: str) -> Any:
        return _lightning_global(module, name) or super().find_class(module, name)


class SafeUnpickler(pickle._Unpickler):
    """Reads what `torch.load(weights_only=True)` reads, and ordinary values too.

    A file may call only listed constructors, may change only the objects that those calls returned, and may expand
    only as far as its `allowance`.
    """

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(_STOCK)
    stack: list[Any]
    metastack: list[list[Any]]
    pop_mark: Callable[[], list[Any]]
    read: Callable[[int], bytes]

    # Set by `for_file`, since torch.load builds the unpickler itself.
    allowance: Allowance
    name: str

    @classmethod
    def for_file(cls, name: str, allowance: Allowance) -> Any:
        return type(cls.__name__, (cls,), {"name": name, "allowance": allowance})

    def __init__(self, file: IO[bytes], **kwargs: Any) -> None:
        super().__init__(file, **kwargs)
        self._trusted = private.safe_globals()
        self._users = set(map(id, private.user_safe_globals()))
        self._callable: dict[int, Any] = {}
        self._built: dict[int, Any] = {}
        self._storages: set[Any] = set()
        self._unloaded: list[Unloaded] = []
        self._config_states: list[tuple[Any, dict[str, Any]]] = []

    def refuse(self, what: str) -> Unloaded:
        raise RefusedError(what)

    def load(self) -> Any:
        result = super().load()
        # Before Lightning 1.5 a callback's state was keyed by its class. The name is all that is needed of it.
        keys = result.get("callbacks") if isinstance(result, dict) else None
        for name in self._unloaded:
            if not (isinstance(keys, dict) and name in keys):
                self.refuse(name)
        # OmegaConf containers get their contents last, because reading from one can call a registered resolver.
        for node, state in self._config_states:
            vars(node).update(state, _flags_cache=None)
        self.allowance.spend_on(result)
        interpolations.disarm([node for node, _ in self._config_states], self.allowance, f"The checkpoint {self.name}")
        return result

    def find_class(self, module: str, name: str) -> Any:
        module, name = private.python_3_name(module, name)
        module = module.replace("pathlib._local", "pathlib")
        found = self._find(module, name)
        if found is None:
            self._unloaded.append(Unloaded(f"{module}.{name}"))
            return self._unloaded[-1]
        self._callable[id(found)] = found
        return found

    def _find(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path in _STAND_INS:
            return _STAND_INS[path]
        if path in self._trusted:
            return self._trusted[path]
        if name in _ORDINARY.get(module, "").split():
            name = f"Pure{name}" if name == _FOREIGN_PATH else name
            try:
                return getattr(importlib.import_module(module), name)
            except (ImportError, AttributeError):
                return None
        if name in _RETIRED and paths.split(module):
            return _RETIRED[name]
        found = _lightning_global(module, name) or known.already_imported(module, name)
        is_enum = isinstance(found, enum.EnumMeta) and len(found.__members__) > 0
        return found if is_enum or found is AttributeDict or any(found is x for x in self._trusted.values()) else None

    def _objection(self, function: Any, arguments: Any) -> str | None:
        """What speaks against a call, if anything. Its arguments are paid for."""
        if isinstance(function, Unloaded):
            return function
        if id(function) not in self._callable or type(arguments) is not tuple or not callable(function):
            return f"a call of a {type(function).__name__} object"
        if unloaded := [argument for argument in arguments if isinstance(argument, Unloaded)]:
            return unloaded[0]
        is_users = id(function) in self._users
        loops = isinstance(function, type) and function is not torch.nn.Parameter and not is_users
        self.allowance.spend_on(arguments, iterated=loops)
        if private.rebuilds_converted_tensor(function):
            self.allowance.spend(
                arguments[0].nbytes - min(arguments[0].nbytes, arguments[0].untyped_storage().nbytes())
            )
        if private.rebuilds_quantized_tensor(function):
            self.allowance.spend(math.prod(map(abs, arguments[2])))
        if _calls_its_argument(function) and arguments:
            inner = arguments[0]
            if isinstance(inner, enum.EnumMeta) or _calls_its_argument(inner) or inner is _enum_member_by_name:
                return f"an indirect call of {inner}"
            if private.rebuilds_tensor_subclass(function):
                return self._objection(inner, arguments[2])
        if function is _enum_member_by_name and not isinstance(arguments[0], enum.EnumMeta):
            return "builtins.getattr"
        is_usual = is_users or isinstance(function, enum.EnumMeta) or _is_usual_call(function, arguments)
        return None if is_usual else f"an unusual call of {function.__name__}"

    def _call(self, function: Any, arguments: Any, *, only_new: bool) -> Any:
        if (objection := self._objection(function, arguments)) is not None:
            return self.refuse(objection)
        if isinstance(function, enum.EnumMeta):
            member = _enum_member(function, *arguments)
            return self.refuse(f"a value that {function.__name__} has no member for") if member is None else member
        built = function.__new__(function, *arguments) if only_new else function(*arguments)
        if id(built) not in self._callable and not isinstance(built, enum.Enum):
            self._built[id(built)] = built
        return built

    def load_reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], arguments, only_new=False)

    def load_newobj(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], arguments, only_new=True)

    def load_build(self) -> None:
        target, state = self.stack[-2:]
        package = type(target).__module__.partition(".")[0]
        if id(target) not in self._built or (package == "numpy" and not _is_plain_numpy_state(target, state)):
            self.stack.pop()
            self.refuse(f"a change to a {type(target).__name__} object")
        elif package == "omegaconf" and hasattr(type(target), "__setstate__") and type(state) is dict:
            self._config_states.append((target, self.stack.pop()))
        elif package == "omegaconf" and type(state) is not dict:
            self.refuse(f"a change to a {type(self.stack.pop()).__name__} object")
        else:
            self.allowance.spend_on(state)
            if type(target) is torch.Tensor:  # as torch before 0.4 wrote them
                target.set_(*self.stack.pop())
            else:
                _STOCK[pickle.BUILD[0]](self)

    def load_binpersid(self) -> None:
        key = self.stack[-1]
        if type(key) is not tuple or key[0] not in ("storage", b"storage"):
            raise RefusedError("a whole pickled module")
        self.allowance.spend_on(key)
        if key[2] not in self._storages:  # the format before torch 1.6 allocates whatever size the file claims
            self._storages.add(key[2])
            self.allowance.spend(abs(key[4]) * getattr(key[1], "dtype", torch.uint8).itemsize)
        _STOCK[pickle.BINPERSID[0]](self)

    def load_items(self, opcode: bytes, count: int | None) -> None:
        """Add the top `count` values, or all since the last mark, to the container beneath them."""
        target = self.metastack[-1][-1] if count is None else self.stack[-count - 1]
        if isinstance(target, (dict, list, set, collections.deque)):
            if isinstance(target, (dict, set)):
                added = self.stack if count is None else self.stack[-count:]
                self._pay_for_hashing(added[::2] if isinstance(target, dict) else added)
            elif opcode in (pickle.SETITEM, pickle.SETITEMS):  # assigning to a slice would copy the value
                raise RefusedError("an assignment into a list")
            _STOCK[opcode[0]](self)
            return
        self.refuse(f"a change to a {type(target).__name__} object")
        if count is None:
            self.pop_mark()
        else:
            del self.stack[-count:]

    def _pay_for_hashing(self, keys: list[Any]) -> None:
        for key in keys:
            if type(key) is not str:
                self.allowance.spend_on(key)

    def load_hashed(self, opcode: bytes) -> None:
        """Make a dict or a frozenset of the values since the last mark."""
        self._pay_for_hashing(self.stack[::2] if opcode == pickle.DICT else self.stack)
        _STOCK[opcode[0]](self)

    def load_bytearray(self) -> None:
        """The stock method allocates the stated length before it reads."""
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def load_unusual(self) -> None:
        raise RefusedError("a pickle instruction that torch.save does not write")

    dispatch[pickle.REDUCE[0]] = load_reduce
    dispatch[pickle.NEWOBJ[0]] = load_newobj
    dispatch[pickle.BUILD[0]] = load_build
    dispatch[pickle.BINPERSID[0]] = load_binpersid
    dispatch[pickle.APPEND[0]] = lambda self: self.load_items(pickle.APPEND, 1)
    dispatch[pickle.SETITEM[0]] = lambda self: self.load_items(pickle.SETITEM, 2)
    dispatch[pickle.APPENDS[0]] = lambda self: self.load_items(pickle.APPENDS, None)
    dispatch[pickle.SETITEMS[0]] = lambda self: self.load_items(pickle.SETITEMS, None)
    dispatch[pickle.ADDITEMS[0]] = lambda self: self.load_items(pickle.ADDITEMS, None)
    dispatch[pickle.DICT[0]] = lambda self: self.load_hashed(pickle.DICT)
    dispatch[pickle.FROZENSET[0]] = lambda self: self.load_hashed(pickle.FROZENSET)
    dispatch[pickle.BYTEARRAY8[0]] = load_bytearray
    dispatch.update(
        dict.fromkeys(
            pickle.INST + pickle.OBJ + pickle.NEWOBJ_EX + pickle.PERSID + pickle.EXT1 + pickle.EXT2 + pickle.EXT4,
            load_unusual,
        )
    )


class SkippingUnpickler(SafeUnpickler):
    """Leaves an `Unloaded` name wherever the safe reader would stop, to look inside any file."""

    def refuse(self, what: str) -> Unloaded:
        return Unloaded(what)

    def _call(self, function: Any, arguments: Any, *, only_new: bool) -> Any:
        if not private.rebuilds_quantized_tensor(function):
            return super()._call(function, arguments, only_new=only_new)
        # The meta device has no quantized tensors, so integers of the same width stand in.
        dtype = torch.int32 if arguments[0].dtype is torch.qint32 else torch.int8
        return torch.empty(arguments[2], dtype=dtype, device="meta")


def as_pickle_module(unpickler: type = TrustingUnpickler) -> Any:
    """Wrap our classes as the `pickle_module` that `torch.save` and `torch.load` take."""
    return types.SimpleNamespace(
        __name__=__name__,
        Pickler=Pickler,
        Unpickler=unpickler,
        load=lambda file, **kwargs: unpickler(file, **kwargs).load(),
    )


def _lightning_global(module: str, name: str) -> Any:
    where = paths.split(module)
    if where is None:
        return None
    row = paths.find(where, name)
    return _RETIRED.get(name) if row is None else row.load()


def _calls_its_argument(function: Any) -> bool:
    return function is collections.defaultdict or private.rebuilds_tensor_subclass(function)


def _is_usual_call(function: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether pickle itself would write this call. With other arguments, a few bytes could ask for any size."""
    package = str(function.__module__).partition(".")[0]
    first = arguments[0] if arguments else None
    if function in (bool, dict, float, int, list, str, tuple) or package == "typing":
        return not arguments  # files only name these, as the factory of a defaultdict for instance
    if function in (bytes, bytearray):
        return first is None or (type(first) in (bytes, str) and arguments[1:] in ((), ("latin-1",), ("latin1",)))
    if package == "_codecs":
        return arguments[1:] == ("latin1",)
    if package == "fractions":
        return all(type(it) is int or (type(it) is str and re.fullmatch(r"-?\d+(/\d+)?", it)) for it in arguments)
    if package == "numpy":
        return function.__name__ == "dtype" and type(first) is str and bool(re.fullmatch(r"[a-zA-Z]\d{0,7}", first))
    if package == "omegaconf":
        return not arguments
    allocates = package == "torch" and isinstance(function, type) and function.__name__.endswith(("Tensor", "Storage"))
    return not (allocates and arguments)


def _enum_member(cls: Any, value: Any) -> Any:
    """Find a member without calling the class, which would run the user's `_missing_`."""
    for member in cls.__members__.values():
        if member._value_ == value:
            return member
    if issubclass(cls, enum.Flag) and type(value) is int:
        return vars(enum.Flag)["_missing_"].__func__(cls, value)
    return None


def _enum_member_by_name(cls: Any, name: str) -> Any:
    """Stands in for `getattr`, which is how some Python versions pickle members and nested classes."""
    return cls.__members__[name]


def _empty_array(*_: Any) -> Any:
    return importlib.import_module("numpy").empty(0)


def _numpy_scalar(dtype: Any, data: bytes) -> Any:
    numpy = importlib.import_module("numpy")
    if not isinstance(dtype, numpy.dtype):
        raise RefusedError("a NumPy scalar without a dtype")
    return numpy.frombuffer(data, dtype)[0] if data else dtype.type()


def _is_plain_numpy_state(target: Any, state: Any) -> bool:
    """A dtype's state may set its byte order and time unit. Its fields and flags could turn bytes into pointers."""
    numpy = sys.modules["numpy"]
    if isinstance(target, numpy.dtype):
        return not target.isbuiltin and type(state) is tuple and state[2:8] == target.__reduce__()[2][2:8]
    if type(target) is not numpy.ndarray or type(state) is not tuple or target.size:
        return False
    shape, _, _, data = state[-4:]
    return all(type(it) is int for it in shape) and math.prod(shape) <= len(data)


_STAND_INS: dict[str, Any] = {
    "builtins.getattr": _enum_member_by_name,
    "numpy.ndarray": _empty_array,
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}
# Things that early Lightning versions left in checkpoints, and that mean nothing today.
_RETIRED: dict[str, Any] = {"_gpus_arg_default": str, "_FaultTolerantMode": str}
