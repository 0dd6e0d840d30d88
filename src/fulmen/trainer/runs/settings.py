"""Settings as digests, which compare across processes and give no value away.

A digest begins with its kind. Two numbers or words that differ were chosen to differ. An *opaque* value, such as a
path, a date or an id, may be new at each start of the same run.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import os
import re
import sys
import zlib
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from fulmen.loggers.logger import to_python
from fulmen.storage.secrets import is_secret

NUMBER, WORD, OPAQUE = "nwo"

# Exact names of settings and options that say how long, where or how loudly a job runs, and not what it trains.
_SWITCHES = frozenset(
    """verbose v vv quiet q silent profile progress progress_bar no_progress no_progress_bar enable_progress_bar
    enable_model_summary wandb no_wandb use_wandb tensorboard offline overwrite pin_memory persistent_workers compile
    cpu cuda no_cuda detect_anomaly benchmark foreach fused capturable""".split()  # noqa: SIM905
)
ABOUT_THE_JOB = _SWITCHES | frozenset(
    """epochs n_epochs num_epochs max_epochs num_train_epochs max_steps max_time time_limit timeout
    accelerator device devices gpu gpus n_gpus num_gpus gpu_id gpu_ids nodes num_nodes strategy world_size rank_id
    local_rank node_rank host hostname port master_addr master_port dist_url job_id slurm_job_id
    j workers n_workers num_workers dataloader_num_workers threads num_threads prefetch_factor
    out_dir outdir output_dir output_path output_folder save_dir save_path savedir log_dir logdir logs_dir log_path
    log_file default_root_dir work_dir workdir result_dir results_dir run_dir exp_dir ckpt_dir checkpoint_dir
    dirpath cache_dir tmp_dir log_level loglevel log_every log_every_n_steps log_interval print_freq
    refresh_rate profiler num_sanity_val_steps _instantiator""".split()  # noqa: SIM905
)
# These count only if they name some other file, which may hold pretrained weights.
_ASKING_TO_RESUME = frozenset(
    """resume auto_resume resume_from resume_path resume_ckpt resume_training resume_from_checkpoint continue
    ckpt ckpt_path ckpt_file checkpoint checkpoint_path checkpoint_file""".split()  # noqa: SIM905
)
_NO_FILE = ("", "none", "null", "true", "false", "last", "latest", "auto", "hpc", "best")
_HOSTS = ("ipykernel_launcher.py", "colab_kernel_launcher.py", "default_worker.py")  # whose words are not the user's
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_NAMED_JOB = re.compile(r"(?<![a-z])(job|slurm)s?[-_./]?(id[-_.]?)?\d+", re.IGNORECASE)
_HOLDS_SETTINGS = re.compile(r"Config|Cfg|Args|Arguments|Params|Settings")  # in the name of a class
_OPTION = re.compile(r"(--[A-Za-z][\w.+-]{0,80}|-[A-Za-z]{1,2})(?:=(.*))?|[+~]*([A-Za-z][\w./]{0,80})=(.*)", re.DOTALL)
_RESOLVER_CALL = re.compile(r"\$\{[^}]*:")
_MOST_ITEMS, _MOST_LEVELS, _MOST_CHARACTERS = 200, 6, 200
_LARGEST_CHOSEN_NUMBER = 10**9  # larger ones are times


def checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def digest_of(value: object) -> str:
    """The kind and a checksum of a `plain` value."""
    if isinstance(value, (int, float)):
        return f"{NUMBER if abs(value) < _LARGEST_CHOSEN_NUMBER else OPAQUE}{checksum(float(value)):08x}"
    if isinstance(value, list):
        items = [digest_of(item) for item in value]
        kinds = {item[0] for item in items}
        return f"{OPAQUE if OPAQUE in kinds else NUMBER if NUMBER in kinds else WORD}{checksum(items):08x}"
    text = "job" if _NAMED_JOB.fullmatch(str(value)) else str(value)
    is_path = "/" in text or "\\" in text
    is_opaque = is_path or "${" in text or sum(map(str.isdigit, text)) > 3
    return f"{OPAQUE if is_opaque else WORD}{checksum(_placeless(text) if is_path else text):08x}"


def _placeless(path: str) -> str:
    """A path without what each start of a job has of its own: the working folder, scratch space and the job's id."""
    for folder in (os.environ.get("SLURM_TMPDIR"), os.getcwd(), os.environ.get("TMPDIR")):
        if folder and path.startswith(os.path.join(folder, "")):
            path = path.removeprefix(os.path.join(folder, ""))
    for job in filter(None, map(os.environ.get, _JOB_VARIABLES)):
        if len(job) > 3:  # a shorter one may as well be the number of a fold
            path = re.sub(rf"(?<!\d){re.escape(job)}(?!\d)", "0", path)
    return _NAMED_JOB.sub("job", os.path.normpath(path))


def short_name(name: str) -> str:
    """`num_workers` for `--data.num-workers`."""
    return name.rpartition(".")[2].lstrip("-").replace("-", "_").lower()


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _names_no_file(value: object, resumed: Collection[str]) -> bool:
    return str(value).lower() in _NO_FILE or value in (0, 1, *resumed)


def digests(settings: Any, prefix: str, resumed: Collection[str] = ()) -> dict[str, str]:
    """Of the `plain` settings that may shape training. `resumed` has the `ckpt_path` of this start."""
    found = {}
    for name, value in flattened(settings if isinstance(settings, dict) else {}, prefix):
        short = short_name(name)
        is_request = short in _ASKING_TO_RESUME and _names_no_file(value, resumed)
        if not (short in ABOUT_THE_JOB or is_request or is_secret(short, value)):
            found[name] = digest_of(value)
    return found


def command_digests(words: list[str], resumed: Collection[str] = ()) -> dict[str, str]:
    """Each option's values by its name, and the other words by their place. So the order of options plays no part."""
    words = words[:1] if words and os.path.basename(words[0]) in _HOSTS else words
    options: dict[str, list[str]] = {}
    loose: list[str] = []
    values = loose
    for word in words[1:]:
        if (match := _OPTION.fullmatch(word)) is not None:
            name, value = match[1] or match[3], match[2] if match[1] else match[4]
            values = options.setdefault(name.replace("_", "-"), [])
            if value is not None:
                values.append(value)
                values = loose
        elif values is not loose and _is_value_of(short_name(name), word, len(values)):
            values.append(word)
        else:
            values = loose
            loose += [] if word in ("last", "resume", *resumed) else [word]
    settings = {name: _as_typed(given) for name, given in options.items()}
    settings |= {f"argument {place}": _as_typed([word]) for place, word in enumerate(loose, 1)}
    return digests(settings | {"script": os.path.basename(words[0]) if words else ""}, "", resumed)


def _is_value_of(option: str, word: str, earlier_values: int) -> bool:
    """A word that follows an exempt option may be an argument of its own, which must not be left out with it."""
    if option in _SWITCHES:
        return word.isdigit() or word.lower() in ("true", "false")
    return not (earlier_values and option in ABOUT_THE_JOB | _ASKING_TO_RESUME) or word.isdigit()


def _as_typed(words: list[str]) -> Any:
    """`1e-3` and `0.001` are the same value."""
    values: list[Any] = list(words) or [True]
    for index, word in enumerate(words):
        with contextlib.suppress(ValueError):
            values[index] = float(word)
    return values[0] if len(values) == 1 else values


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
        return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}... ({checksum(text):x})"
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
    """An OmegaConf config with its references followed. A resolver may run code or read a secret, and stays text."""
    omegaconf = sys.modules["omegaconf"].OmegaConf
    with contextlib.suppress(Exception):  # a value that it refers to may be missing
        root = omegaconf.create(_without_calls(omegaconf.to_container(config._get_root(), resolve=False)))
        return omegaconf.to_container(omegaconf.select(root, config._get_full_key(None)), resolve=True)
    return omegaconf.to_container(config, resolve=False)


def _without_calls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_calls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_calls(item) for item in value]
    is_call = isinstance(value, str) and _RESOLVER_CALL.search(value)
    return re.sub(r"\\*\$\{", r"\\${", value) if is_call else value
