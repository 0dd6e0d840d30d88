"""What a fit trains, in a form that can be compared with what an earlier one left on disk."""

from __future__ import annotations

import dataclasses
import inspect
import os
import secrets
import sys
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from fulmen.callbacks import ModelCheckpoint
from fulmen.data.own_state import digest
from fulmen.metrics.objects import is_metric
from fulmen.storage import old_runs
from fulmen.storage.secrets import mask_settings
from fulmen.trainer.runs import jobs
from fulmen.trainer.runs.settings import checksum, command_digests, digests, flattened, plain
from fulmen.utilities.overrides import signature_of
from fulmen.utilities.seed import chosen_seed

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

NAME_VARIABLE = "FULMEN_RUN_NAME"
_FLAGS = """precision accumulate_grad_batches gradient_clip_val gradient_clip_algorithm limit_train_batches
overfit_batches""".split()  # noqa: SIM905
_OPTIONS = ("weighted_loss", "shard_iterables", "use_distributed_sampler")
_SOURCES = ("root", "path", "data_dir", "split", "fold")  # arguments by which a data set says what it reads
CERTAIN = "(selection)"  # the entry of `data` that does not depend on chance
_PROGRAMS: dict[int, str] = {}
# Training may change a module's attributes, so a later fit of the same object goes by what they were at first.
_FIRST_SEEN: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Identity:
    """The facts of one start of a run. `rule.py` says what follows from a difference in each."""

    name: str = ""  # that the user gave the run
    job: str = ""  # these three are from `jobs.py`
    task: str = ""
    restarts: list[int] = dataclasses.field(default_factory=list)
    agents: dict[str, str] = dataclasses.field(default_factory=dict)  # see `agent.meet`
    program: str = ""  # random, and the same for all fits of one start of a program
    fit: int = 0  # how many other runs of this module, in this place, the program had begun before
    phase: int = 0  # how many fits of this same run the program had made before
    asks_for_last: bool = False
    names_file: bool = False  # whether the fit was given a checkpoint to begin from
    limits: list[int] = dataclasses.field(default_factory=list)  # max_epochs and max_steps, or -1
    processes: int = 1

    module: str = ""
    shapes: int | None = None  # a checksum; None for layers that are not built yet
    layers: int | None = None  # a checksum of their types and options
    hparams: dict[str, Any] = dataclasses.field(default_factory=dict)  # those that are logged, masked, to be shown
    settings: dict[str, str] = dataclasses.field(default_factory=dict)  # digests: hparams.*, module.*, data.*, config.*
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)  # the Trainer's that shape training
    optimizers: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # see `checkpoints/changes.py`
    seed: int | None = None
    data: dict[str, int] = dataclasses.field(default_factory=dict)  # checksums of what shows of a loader's data
    filenames: list[str] = dataclasses.field(default_factory=list)  # that the user chose for checkpoints
    version: str = ""  # of the logger, if the user chose it
    words: dict[str, str] = dataclasses.field(default_factory=dict)  # digests of the command; none in release 0.1
    command: int = 0  # a checksum of the whole command, which is all that release 0.1 kept of it

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Identity:
        blank = vars(cls())
        fits = {key: it for key, it in stored.items() if key in blank and isinstance(it, type(blank[key]))}
        fits |= {key: stored[key] for key in ("shapes", "layers", "seed") if type(stored.get(key)) is int}
        identity = cls(**fits)
        if not identity.words:
            identity.settings = digests(identity.hparams, "hparams.")
        return identity

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self.from_stored(state)) | state)

    def has_other_data(self, other: Identity, but: str = "") -> bool:
        return any(self.data[key] != other.data[key] for key in self.data.keys() & other.data.keys() if key != but)

    def has_other_seed(self, other: Identity) -> bool:
        return None not in (self.seed, other.seed) and self.seed != other.seed


def check_name(name: object) -> str:
    """The Trainer's `run_name`, or else the environment's."""
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise ValueError(f"run_name={name!r} must be text that is not empty, such as 'baseline', or None.")
    return (name or os.environ.get(NAME_VARIABLE, "")).strip()


def savers_of(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]


def picks_new_folder(trainer: Trainer) -> bool:
    """Whether each start of the program logs to another version."""
    return bool(trainer.loggers) and getattr(trainer.loggers[0], "_picks_version", True)


def identify(trainer: Trainer, ckpt_path: object) -> Identity:
    """All that is known before any hook has run. `note_structure` and the optimizers' settings come later."""
    module, options, resumed = trainer.lightning_module, trainer._context.options, [str(ckpt_path)]
    source = trainer.fit_loop.data.source.instance if trainer.state.fn == "fit" else trainer.datamodule
    hparams = plain(module.hparams)
    hparams = hparams if isinstance(hparams, dict) else {}
    arguments = _FIRST_SEEN.setdefault(module, {}).setdefault("arguments", arguments_of(module))
    settings = digests(hparams, "hparams.", resumed) | (options.cli_settings or {})
    settings |= digests({name: it for name, it in arguments.items() if name not in hparams}, "module.", resumed)
    if hasattr(source, "train_dataloader") and not isinstance(source, torch.nn.Module):
        settings |= digests(arguments_of(source), "data.", resumed)
        settings |= digests(plain(getattr(source, "hparams", {})), "data.", resumed)
    flags = {name: getattr(trainer, name) for name in _FLAGS} | {name: getattr(options, name) for name in _OPTIONS}
    return Identity(
        name=options.run_name,
        job=jobs.job(),
        task=jobs.array_task(),
        restarts=jobs.restarts(),
        program=_PROGRAMS.setdefault(os.getpid(), secrets.token_hex(4)),
        asks_for_last=ckpt_path == "last",
        names_file=ckpt_path not in (None, "last", "hpc"),
        limits=[-1 if it is None else int(min(it, 2**62)) for it in (trainer.max_epochs, trainer.fit_loop.max_steps)],
        module=type(module).__qualname__,
        hparams=mask_settings(hparams) if module._log_hyperparams else {},
        settings=settings,
        flags=plain(flags),
        seed=chosen_seed(),
        data=_data_of(source) if isinstance(source, DataLoader) else {},
        filenames=[str(saver.filename) for saver in savers_of(trainer) if saver.filename],
        version=_chosen_version(trainer),
        words=command_digests(sys.argv, resumed),
        command=old_runs.command_checksum(),
    )


def switches_of(module: torch.nn.Module) -> set[str]:
    """The names in `settings` of the arguments that are True or False, and are no hyperparameters."""
    return {f"module.{name}" for name, value in _FIRST_SEEN[module]["arguments"].items() if type(value) is bool}


def note_config(trainer: Trainer, config: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Have a CLI's whole config count for the Trainer's runs, less what is compared in other ways or not at all."""
    flags = {  # one that a later release adds must not make a difference
        name: value
        for name, value in (config.get("trainer") or {}).items()
        if name not in (*_FLAGS, *_OPTIONS, "logger", "plugins", "profiler", "strategy", "run_name")
        and value != defaults.get(name)
    }
    left_out = ("config", "ckpt_path", "restore", "weights_only", "seed_everything")
    rest = {name: value for name, value in config.items() if name not in left_out}
    leaves = dict(flattened(rest | {"trainer": flags}))  # first, since a config is nested deeper than `plain` goes
    options = trainer._context.options
    options.cli_settings, options.cli_config = digests(plain(leaves), "config."), mask_settings(plain(leaves))


def _chosen_version(trainer: Trainer) -> str:
    """The name of its folder. Under SLURM that is often the job's number, which says nothing of what is trained."""
    if not trainer.loggers or picks_new_folder(trainer):
        return ""
    version, number = trainer.loggers[0].version, os.environ.get("SLURM_JOB_ID")
    if number and str(version) == number:
        return ""
    return version if isinstance(version, str) else f"version_{version}"


def note_structure(identity: Identity, module: torch.nn.Module) -> None:
    """Set `shapes` and `layers`. Names are left out, since strategies and the compiler change them."""
    parameters = list(module.parameters())
    is_built = not any(map(torch.nn.parameter.is_lazy, parameters))
    identity.shapes = checksum(sorted(tuple(parameter.shape) for parameter in parameters)) if is_built else None
    layers = checksum([text for layer in module.modules() if (text := _describe(layer))]) if is_built else None
    identity.layers = _FIRST_SEEN.setdefault(module, {}).setdefault(f"layers of {identity.shapes}", layers)


def _describe(layer: torch.nn.Module) -> str:
    """One of torch's own layers, or one of the user's that has no parts. "" for a wrapper, container or metric."""
    if next(layer.children(), None) is not None or is_metric(layer) or isinstance(layer, torch.nn.ModuleDict):
        return ""
    kind = next(it for it in type(layer).__mro__ if not it.__name__.startswith("FSDP"))
    if not kind.__module__.startswith("torch.nn.modules"):
        return kind.__name__
    name = "BatchNorm" if "BatchNorm" in kind.__name__ else kind.__name__  # `sync_batchnorm` changes the class
    return f"{name}({layer.extra_repr()})"


def arguments_of(owner: object) -> dict[str, Any]:
    """The arguments of its constructors that an object keeps under their own names, or after an underscore."""
    kept, names = getattr(owner, "__dict__", {}), []
    for kind in type(owner).__mro__:
        if inspect.isfunction(constructor := vars(kind).get("__init__")):
            names += list(signature_of(constructor).parameters)[1:]
    return {name: plain(kept[key], 1) for name in names for key in (f"_{name}", name) if key in kept}


def _data_of(loader: DataLoader[Any]) -> dict[str, int]:
    """What tells one fold from another, as far as that can be seen without running the user's code."""
    dataset: Any = loader.dataset
    chosen = [loader.sampler.indices] if type(loader.sampler) is SubsetRandomSampler else []
    while isinstance(dataset, Subset):
        dataset, chosen = dataset.dataset, [*chosen, dataset.indices]
    sampled = [[len(it), *map(int, it[:: len(it) // 64 + 1])] for it in chosen if _holds_positions(it)]
    held = list(vars(dataset).values()) if hasattr(dataset, "__dict__") else [dataset]
    arrays = [it for value in held for it in (value[:8] if type(value) in (list, tuple) else [value]) if _is_array(it)]
    # A draw changes which rows there are, but not how many, and it leaves no indices in order.
    in_order = [it for it in sampled if len(it) > 4 and it[1:] == sorted(it[1:])]
    sources = digests({key: plain(it) for key, it in arguments_of(dataset).items() if key in _SOURCES}, "")
    certain = checksum([in_order, [it[0] for it in sampled], sorted(sources.items())])
    return {"(indices)": checksum(sampled), "(values)": digest(arrays), CERTAIN: certain}


def _holds_positions(indices: Any) -> bool:
    is_sequence = type(indices) in (list, tuple, range) or (_is_array(indices) and indices.ndim == 1)
    return is_sequence and len(indices) > 0 and hasattr(indices[0], "__index__")


def _is_array(value: object) -> bool:
    return type(value) is torch.Tensor or type(value).__name__ == "ndarray"
