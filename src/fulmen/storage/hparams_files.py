"""Hyperparameters as `hparams.yaml`, or as a CSV file of keys and values."""

import ast
import contextlib
import csv
import enum
import functools
import io
import os
import pathlib
import re
import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from fulmen.compat import paths
from fulmen.storage import files
from fulmen.storage.files import AnyPath
from fulmen.utilities.imports import is_installed
from fulmen.utilities.parsing import AttributeDict
from fulmen.utilities.rank_zero import rank_zero_warn

# YAML 1.1 reads `1e-3` as text. People who type it mean the number.
_EXPONENT_FLOAT = ("tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789")
_PYTHON_TAG = "tag:yaml.org,2002:python/"


def save_hparams_to_yaml(config_yaml: AnyPath, hparams: Any, use_omegaconf: bool = True) -> None:
    """Write hyperparameters to a YAML file in an existing folder. `use_omegaconf` resolves interpolations."""
    import yaml

    _require_folder(config_yaml)
    dumper = _dumper(use_omegaconf)
    entries = {}
    for key, value in _as_mapping(hparams).items():
        try:
            entries[key] = yaml.dump({key: value.name if isinstance(value, enum.Enum) else value}, Dumper=dumper)
        except Exception as error:  # a record of the run is no reason to stop it
            rank_zero_warn(f"YAML cannot hold the hyperparameter {key!r} ({error}), so only its type is written.")
            entries[key] = yaml.dump({key: type(value).__name__}, Dumper=dumper)
    text = "".join(entries[key] for key in sorted(entries, key=str))
    with files.atomic_write(config_yaml) as file:
        file.write((text or "{}\n").encode())


def load_hparams_from_yaml(config_yaml: AnyPath, use_omegaconf: bool = True) -> dict[str, Any]:
    """Read hyperparameters from YAML: as a `DictConfig` if `use_omegaconf` and OmegaConf is installed."""
    import yaml

    if not files.exists(config_yaml):
        rank_zero_warn(f"There is no hyperparameter file at {str(config_yaml)!r}.", category=RuntimeWarning)
        return {}
    with files.open_file(config_yaml) as file:
        hparams = yaml.load(file, _loader()) or {}
    if not isinstance(hparams, dict):
        raise ValueError(f"{str(config_yaml)!r} should hold `name: value` lines, not a {type(hparams).__name__}.")
    if use_omegaconf and is_installed("omegaconf"):
        import omegaconf

        with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
            return omegaconf.OmegaConf.create(hparams)  # type: ignore[return-value,unused-ignore]
    return hparams


def save_hparams_to_tags_csv(tags_csv: AnyPath, hparams: Any) -> None:
    """Write hyperparameters as `key,value` rows in an existing folder."""
    _require_folder(tags_csv)
    text = io.StringIO(newline="")
    csv.writer(text).writerows([("key", "value"), *_as_mapping(hparams).items()])
    with files.atomic_write(tags_csv) as file:
        file.write(text.getvalue().encode())


def load_hparams_from_tags_csv(tags_csv: AnyPath) -> dict[str, Any]:
    """Read hyperparameters from `key,value` rows under a header. Values that spell Python literals become them."""
    if not files.exists(tags_csv):
        rank_zero_warn(f"There is no hyperparameter file at {str(tags_csv)!r}.", category=RuntimeWarning)
        return {}
    with files.open_file(tags_csv, "r", encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.reader(file) if any(row)]
    for row in rows:
        if len(row) < 2 or any(row[2:]):
            raise ValueError(f"{str(tags_csv)!r} should have two comma-separated columns, but holds the row {row}.")
    return {row[0]: parse_literal(row[1]) for row in rows[1:]}


def parse_literal(val: str) -> Any:
    """Return the Python literal that `val` spells, or else `val` itself."""
    try:
        return ast.literal_eval(val)
    except (ValueError, SyntaxError):
        return val


def _require_folder(path: AnyPath) -> None:
    folder = os.path.dirname(str(path)) or "."
    if files.is_local(path) and not files.is_dir(folder):
        raise RuntimeError(f"Cannot write {str(path)!r}: the folder {folder!r} does not exist.")


def _as_mapping(hparams: Any) -> Mapping[Any, Any]:
    if not isinstance(hparams, (Mapping, Namespace)):
        raise TypeError(f"`hparams` must be a dict or a Namespace, not {type(hparams).__name__}.")
    return vars(hparams) if isinstance(hparams, Namespace) else hparams


@functools.cache
def _dumper(resolve_configs: bool) -> Any:
    import yaml

    class Dumper(yaml.Dumper):
        def represent_data(self, data: Any) -> Any:
            package = type(data).__module__.partition(".")[0]
            if package == "omegaconf" and sys.modules[package].OmegaConf.is_config(data):
                data = sys.modules[package].OmegaConf.to_container(data, resolve=resolve_configs)
            elif package == "numpy" and getattr(data, "shape", None) == ():
                data = data.item()
            return super().represent_data(dict(data) if isinstance(data, AttributeDict) else data)

        def generate_anchor(self, node: Any) -> str:
            return f"id{next(anchors):03d}"  # entries are dumped one by one, and may not share an anchor's name

    anchors = iter(range(1, sys.maxsize))
    Dumper.add_implicit_resolver(*_EXPONENT_FLOAT)
    return Dumper


@functools.cache
def _loader() -> Any:
    """PyYAML's loader that calls nothing, taught the few objects that hyperparameter files ordinarily hold."""
    import yaml

    class Loader(yaml.FullLoader):
        def construct_ordinary(self, suffix: str, node: Any) -> Any:
            module, _, name = suffix.partition(":")[2].rpartition(".")
            if module.partition(".")[0] == "pathlib":
                return pathlib.Path(*self.construct_sequence(node))
            if (module, name) == ("argparse", "Namespace"):
                return Namespace(**self.construct_mapping(node, deep=True))  # type: ignore[misc,unused-ignore]
            if name == "AttributeDict" and paths.split(module):
                return AttributeDict(self.construct_mapping(node, deep=True).get("dictitems", {}))
            return self.construct_undefined(node)

    Loader.add_implicit_resolver(*_EXPONENT_FLOAT)
    Loader.add_multi_constructor(f"{_PYTHON_TAG}object", Loader.construct_ordinary)
    return Loader
