"""What a fit trains, in a form that can be compared with what an earlier one left on disk."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import os
import re
import secrets
import sys
import weakref
import zlib
from argparse import Namespace
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from fulmen.callbacks import ModelCheckpoint
from fulmen.data.own_state import digest
from fulmen.loggers.logger import to_python
from fulmen.storage.run_records import whole_path

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

# Programs often save all their arguments as hyperparameters. These say how long, where or from what file to train, and
# are changed in order to resume.
_ABOUT_THE_JOB = re.compile(
    r"_instantiator|.*resume.*|(ckpt|checkpoint)_?(path|dir|file)?|((max|num|n)_)?epochs|max_(steps|time)|devices|gpus"
    r"|num_nodes|.*workers|(out|output|save|logs?|default_root|work|results?|run|exp)_?(dir|path|folder)",
    re.IGNORECASE,
)
_ABOUT_LOADING = re.compile(r"batch|pin_|prefetch", re.IGNORECASE)
_CHOOSES_DATA = re.compile(r"fold|seed|split", re.IGNORECASE)
_HOLDS_SETTINGS = re.compile(r"Config|Cfg|Args|Arguments|Params|Settings")  # in the name of a class
_ASKS_TO_RESUME = re.compile(r"resume|ckpt|checkpoint|^last$")
_MOST_ITEMS, _MOST_LEVELS, _MOST_CHARACTERS = 200, 6, 200
_MISSING = "(none)"


@dataclasses.dataclass
class Identity:
    """Runs that differ in the first five fields are different runs. The rest tells apart those that do not."""

    module: str = ""
    hparams: dict[str, Any] = dataclasses.field(default_factory=dict)
    shapes: int | None = None  # a checksum; None for layers that are not built yet
    filenames: list[str] = dataclasses.field(default_factory=list)  # that the user chose for checkpoints
    fit: int = 0  # how many other runs of this module, in this place, the program had begun before
    seed: int | None = None
    data: dict[str, int] = dataclasses.field(default_factory=dict)  # checksums of what shows of the data and arguments
    command: int = 0  # a checksum
    program: str = ""  # random, and the same for all fits of one start of a program

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Identity:
        blank = vars(cls())
        fits = {key: it for key, it in stored.items() if key in blank and isinstance(it, type(blank[key]))}
        return cls(**fits, **{key: stored[key] for key in ("shapes", "seed") if type(stored.get(key)) is int})

    def difference(self, other: Identity) -> str | None:
        """How the other run trains something else, as the end of a sentence about it."""
        if other.module != self.module:
            return f"trains {other.module}"
        if changed := self.changed_hparam(other.hparams):
            return f"has {changed}"
        if None not in (self.shapes, other.shapes) and self.shapes != other.shapes:
            return "has weights of other shapes"
        if self.filenames and other.filenames and set(self.filenames).isdisjoint(other.filenames):
            return f"names its files {other.filenames[0]!r}"
        return None

    def changed_hparam(self, hparams: dict[str, Any], only_shared: bool = False) -> str | None:
        mine, theirs = _settings(self.hparams), _settings(hparams)
        for name in sorted(mine.keys() & theirs.keys() if only_shared else mine.keys() | theirs.keys()):
            if mine.get(name, _MISSING) != theirs.get(name, _MISSING):
                return f"{name}={theirs.get(name, _MISSING)}, not {mine.get(name, _MISSING)}"
        return None

    def has_other_data(self, other: Identity, but: str = "") -> bool:
        return any(self.data[key] != other.data[key] for key in self.data.keys() & other.data.keys() if key != but)

    def has_other_seed(self, other: Identity) -> bool:
        return None not in (self.seed, other.seed) and self.seed != other.seed


def _settings(hparams: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in hparams.items():
        if not _ABOUT_THE_JOB.fullmatch(name):
            flat.update(_settings(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value})
    return flat


def _checksum(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())


def plain(value: Any, level: int = 0) -> Any:
    """A value as short JSON that is the same in every process. So an unknown object is only its class's name."""
    try:
        return _plain(value, level)
    except Exception:  # a hyperparameter can be anything, such as a closed file that is also a mapping
        return type(value).__qualname__


def _plain(value: Any, level: int) -> Any:
    if type(value).__module__.startswith("omegaconf."):
        value = _from_config(value)
    value = to_python(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, (str, os.PathLike, range, torch.dtype)):
        text = "".join(str(value))  # a subclass of str would be pickled as one
        return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}... ({_checksum(text):x})"
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int):
        return value if type(value) in (bool, type(None)) else int(value)  # type: ignore[arg-type]
    if isinstance(value, functools.partial):
        value = {"function": value.func, **value.keywords}
    elif not isinstance(value, (type, Mapping, tuple)) and _holds_settings(value):
        value = {name: item for name, item in vars(value).items() if not name.startswith("_")}
    if not isinstance(value, (Mapping, list, tuple, set, frozenset)) or level == _MOST_LEVELS:
        return value.__qualname__ if inspect.isroutine(value) or inspect.isclass(value) else type(value).__qualname__
    if len(value) > _MOST_ITEMS and level:
        return f"{len(value)} items"
    if isinstance(value, Mapping):
        return {str(plain(key, level + 1)): plain(item, level + 1) for key, item in value.items()}
    items = [plain(item, level + 1) for item in value]
    return sorted(items, key=str) if isinstance(value, (set, frozenset)) else items


def _holds_settings(value: Any) -> bool:
    is_record = isinstance(value, (Namespace, SimpleNamespace)) or dataclasses.is_dataclass(value)
    return is_record or _HOLDS_SETTINGS.search(type(value).__name__) is not None


def _from_config(config: Any) -> Any:
    convert = sys.modules["omegaconf"].OmegaConf.to_container
    for resolve in (True, False):
        with contextlib.suppress(Exception):  # a value may be missing, or need a resolver that is not registered
            return convert(config, resolve=resolve)
    return None


def shapes_of(module: torch.nn.Module) -> int | None:
    """Names are left out, since strategies and the compiler change them."""
    parameters = list(module.parameters())
    is_built = not any(map(torch.nn.parameter.is_lazy, parameters))
    return _checksum(sorted(tuple(parameter.shape) for parameter in parameters)) if is_built else None


def _arguments_of(owner: Any) -> dict[str, Any]:
    """The arguments of its constructor that an object keeps under their own names."""
    kept = getattr(owner, "__dict__", {})
    return {name: kept[name] for name in inspect.signature(type(owner).__init__).parameters if name in kept}


def _unsaved_settings(module: Any) -> dict[str, int]:
    """Many modules never call `save_hyperparameters`. Their rates and the like still show in their attributes."""
    arguments = _arguments_of(module).items()
    chosen = {
        name: it for name, it in arguments if type(it) is float or (type(it) is int and _CHOOSES_DATA.search(name))
    }
    return {f"module.{name}": _checksum(value) for name, value in chosen.items()}


def _data_of(source: Any) -> dict[str, int]:
    """What tells one fold from another, as far as that can be seen without running the user's code."""
    if isinstance(source, torch.nn.Module):
        return {}
    if hasattr(source, "train_dataloader"):
        hparams = plain(getattr(source, "hparams", {}))
        settings = _settings(plain(_arguments_of(source)) | (hparams if isinstance(hparams, dict) else {}))
        # Of a path only the last part counts, since the same data is often unpacked to another place for each job.
        names = {key: os.path.basename(str(it).rstrip("/")) for key, it in settings.items() if it is not None}
        return {key: _checksum(name) for key, name in names.items() if not _ABOUT_LOADING.search(key)}
    if not isinstance(source, DataLoader):
        return {}
    dataset: Any = source.dataset
    chosen = [source.sampler.indices] if type(source.sampler) is SubsetRandomSampler else []
    while isinstance(dataset, Subset):
        dataset, chosen = dataset.dataset, [*chosen, dataset.indices]
    sampled = [[len(it), *map(int, it[:: len(it) // 64 + 1])] for it in chosen if _holds_positions(it)]
    held = list(vars(dataset).values()) if hasattr(dataset, "__dict__") else [dataset]
    arrays = [it for value in held for it in (value[:8] if type(value) in (list, tuple) else [value])]
    return {"(indices)": _checksum(sampled), "(values)": digest([it for it in arrays if _is_array(it)])}


def _holds_positions(indices: Any) -> bool:
    is_sequence = type(indices) in (list, tuple, range) or (_is_array(indices) and indices.ndim == 1)
    return is_sequence and len(indices) > 0 and hasattr(indices[0], "__index__")


def _is_array(value: Any) -> bool:
    return type(value) is torch.Tensor or type(value).__name__ == "ndarray"


def savers_of(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]


def identify(trainer: Trainer) -> Identity:
    """All but the `shapes` and the `fit`, from the module and the data as the user passed them."""
    module, seed = trainer.lightning_module, torch.initial_seed()
    words = [os.path.basename(sys.argv[0]), *sys.argv[1:], os.environ.get("SLURM_ARRAY_TASK_ID", "")]
    hparams = plain(module.hparams)
    source = trainer.fit_loop.data.source.instance if trainer.state.fn == "fit" else trainer.datamodule
    return Identity(
        module=type(module).__qualname__,
        hparams=hparams if isinstance(hparams, dict) else {},
        filenames=[str(saver.filename) for saver in savers_of(trainer) if saver.filename],
        seed=seed if seed < 2**32 else None,  # one that nobody chose has more bits
        data=_data_of(source) | _unsaved_settings(module),
        command=_checksum([word for word in words if not _ASKS_TO_RESUME.search(word)]),
        program=_PROGRAMS.setdefault(os.getpid(), secrets.token_hex(4)),
    )


@dataclasses.dataclass
class Fit:
    """A run that this program has begun."""

    identity: Identity
    module: weakref.ref[Any]
    logger: weakref.ref[Any] | None
    first_weights: int
    limits: tuple[Any, ...]
    is_finished: bool = False

    def goes_on_in(self, new: Fit, shares_folder: bool) -> bool:
        """Whether a later `fit` that asks to resume means this run, and is not the next fold, seed or member."""
        old, identity = self.identity, new.identity
        if not self.is_finished:
            # Made-up data comes out differently each time that it is made without a seed.
            other_data = old.has_other_data(identity, but="(values)" if identity.seed is None else "")
            return self.module() is new.module() or not (other_data or old.has_other_seed(identity))
        shares_folder = shares_folder or (self.logger is not None and self.logger() is (new.logger and new.logger()))
        if not shares_folder or self.limits != new.limits:
            return shares_folder
        starts_alike = identity.seed is None or self.first_weights == new.first_weights or self.module() is new.module()
        return starts_alike and not (old.has_other_data(identity) or old.has_other_seed(identity))


_PROGRAMS: dict[int, str] = {}
_FITS: dict[str, list[Fit]] = {}


def count_fit(trainer: Trainer, identity: Identity, resumes: bool, continues: Identity | None) -> Fit:
    """Set `identity.fit`. The folds of a cross-validation may differ in nothing else that we can see."""
    savers, module = savers_of(trainer), trainer.lightning_module
    given = [whole_path(saver.dirpath) for saver in savers if saver.dirpath and not saver._folder_is_derived]
    place = [whole_path(trainer.default_root_dir), given, [getattr(it, "_name", "") for it in trainer.loggers[:1]]]
    earlier = _FITS.setdefault(ascii([identity.module, _settings(identity.hparams), identity.filenames, place]), [])
    weights = digest([parameter.data for parameter in module.parameters() if type(parameter) is torch.nn.Parameter])
    logger = None if trainer.logger is None else weakref.ref(trainer.logger)
    fit = Fit(identity, weakref.ref(module), logger, weights, (trainer.max_epochs, trainer.fit_loop.max_steps))
    shares_folder = any(saver.dirpath for saver in savers) or not picks_new_folder(trainer)
    same = [it for it in earlier if it.goes_on_in(fit, shares_folder)] if resumes else []
    alike = [it for it in same if not (it.identity.has_other_data(identity) or it.identity.has_other_seed(identity))]
    before = continues or next((it.identity for it in reversed(alike or same)), None)
    identity.fit = len(earlier) if before is None else min(before.fit, len(earlier))
    if not trainer.fast_dev_run:
        earlier[identity.fit : identity.fit + 1] = [fit]
    return fit


def forget_fit(fit: Fit) -> None:
    """For a fit that trained nothing, such as the Tuner's. A later start of the program may leave it out."""
    for fits in _FITS.values():
        if fits and fits[-1] is fit:
            fits.pop()


def picks_new_folder(trainer: Trainer) -> bool:
    """Whether each start of the program logs to another version."""
    return bool(trainer.loggers) and getattr(trainer.loggers[0], "_picks_version", True)
