"""Hyperparameters as `hparams.yaml`, or as a CSV file of keys and values."""

import ast
import collections
import contextlib
import csv
import enum
import functools
import io
import numbers
import os
import pathlib
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from fulmen.names import paths
from fulmen.storage import files, interpolations, known, limits, secrets
from fulmen.storage.files import AnyPath
from fulmen.utilities.imports import is_installed
from fulmen.utilities.parsing import AttributeDict
from fulmen.utilities.rank_zero import rank_zero_warn

# YAML 1.1 reads `1e-3` as text. People who type it mean the number.
_EXPONENT_FLOAT = ("tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789")
_PYTHON_TAG = "tag:yaml.org,2002:python/"
_SEPARATORS = ",;\t"
_VALUE_COLUMN = re.compile(r"v|(.*[ _])?(val(ue)?|setting)s?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?[\d.]+,\d+([eE][-+]?\d+)?")
_FORMULA_STARTS = ("=", "+", "-", "@")
_MOST_ARRAY_VALUES = 10_000


def save_hparams_to_yaml(config_yaml: AnyPath, hparams: Any, use_omegaconf: bool = True) -> None:
    """Write hyperparameters to a YAML file in an existing folder. `use_omegaconf` resolves interpolations."""
    _require_folder(config_yaml)
    text = _yaml_text(hparams, use_omegaconf)
    with files.atomic_write(config_yaml) as file:
        file.write(text.encode())


def _yaml_text(hparams: Any, use_omegaconf: bool) -> str:
    import yaml

    dumper = _dumper(use_omegaconf)
    entries = {}
    for key, value in _as_mapping(hparams).items():
        try:
            entries[key] = yaml.dump({key: value.name if isinstance(value, enum.Enum) else value}, Dumper=dumper)
        except Exception as error:  # a record of the run is no reason to stop it
            rank_zero_warn(f"YAML cannot hold the hyperparameter {key!r} ({error}), so only its type is written.")
            entries[key] = yaml.dump({key: type(value).__name__}, Dumper=dumper)
    return "".join(entries[key] for key in sorted(entries, key=str)) or "{}\n"


def load_hparams_from_yaml(config_yaml: AnyPath, use_omegaconf: bool = True) -> dict[str, Any]:
    """Read hyperparameters from YAML: as a `DictConfig` if `use_omegaconf` and OmegaConf is installed."""
    if not files.exists(config_yaml):
        rank_zero_warn(f"There is no hyperparameter file at {str(config_yaml)!r}.", category=RuntimeWarning)
        return {}
    hparams = _read_yaml(config_yaml, trusted=True)
    return _as_config(hparams) if use_omegaconf else hparams


def read_hparams_file(path: AnyPath, trusted: bool, saved: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Read a YAML or CSV file. Unless `trusted`, it may name only a model's parts, and calls no OmegaConf resolver.

    A log holds a tensor as a list, an object as its name and a secret as a mask. So where the file has just what a
    logger writes for one of the `saved` hyperparameters, that one is returned.
    """
    extension = str(path).rpartition(".")[2].lower()
    if extension not in ("csv", "yml", "yaml"):
        raise ValueError(f"hparams_file={str(path)!r} must end in .yaml, .yml or .csv.")
    if not files.exists(path):
        raise FileNotFoundError(f"hparams_file={str(path)!r} does not exist.")
    if extension == "csv":
        return load_hparams_from_tags_csv(path)
    written, originals = _read_yaml(path, trusted), dict(secrets.entries(saved) or ())
    logged = _as_read_back(interpolations.logged_form(saved or {}))
    unedited = {name: originals[name] for name, it in logged.items() if name in written and written[name] == it}
    config = _as_config(written) if trusted else disarmed(_as_config(written), repr(str(path)))
    hparams = {name: unedited[name] if name in unedited else config[name] for name in written}
    for name in hparams.keys() & originals.keys() - unedited.keys():
        if hasattr(originals[name], "new_tensor") and isinstance(written[name], (list, int, float)):
            hparams[name] = originals[name].new_tensor(written[name])
    return hparams


def _as_read_back(hparams: Mapping[str, Any]) -> dict[str, Any]:
    import yaml

    with warnings.catch_warnings(), contextlib.suppress(yaml.YAMLError, ValueError):
        warnings.simplefilter("ignore")
        return yaml.load(_yaml_text(hparams, True), _loader(trusted=True))
    return {}


def disarmed(hparams: Any, name: str) -> Any:
    """Hyperparameters that are safe to read: if they are an OmegaConf config, its resolver calls have become text."""
    if type(hparams).__module__.startswith("omegaconf."):
        try:
            interpolations.disarm(list(interpolations.nodes_of(hparams)), limits.Allowance(0), name)
        except limits.TooLargeError as error:
            raise limits.TooLargeError(f"{name} {error}.") from None
    return hparams


def _read_yaml(path: AnyPath, trusted: bool) -> dict[str, Any]:
    import yaml

    name = repr(str(path))
    with files.open_file(path) as file:
        data = file.read()
    # A logger writes whatever a module was given, such as a vocabulary, so only the growth of a file is limited.
    limits.check_yaml(name, data, limits.TEXT_VALUES + len(data))
    stream = io.BytesIO(data)
    stream.name = str(path)  # for PyYAML's messages
    try:
        hparams = yaml.load(stream, _loader(trusted)) or {}
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:  # as in `!!int x`
        raise ValueError(f"{name} holds a value that cannot be read: {error}") from error
    if not isinstance(hparams, dict):
        raise ValueError(f"{name} should hold `name: value` lines, not a {type(hparams).__name__}.")
    return hparams


def _as_config(hparams: dict[str, Any]) -> dict[str, Any]:
    if is_installed("omegaconf"):
        import omegaconf

        with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
            return omegaconf.OmegaConf.create(hparams)  # type: ignore[return-value,unused-ignore]
    return hparams


def save_hparams_to_tags_csv(tags_csv: AnyPath, hparams: Any) -> None:
    """Write hyperparameters as `key,value` rows in an existing folder."""
    _require_folder(tags_csv)
    text = io.StringIO(newline="")
    csv.writer(text).writerows([("key", "value"), *(map(_as_cell, row) for row in _as_mapping(hparams).items())])
    with files.atomic_write(tags_csv) as file:
        file.write(text.getvalue().encode())


def load_hparams_from_tags_csv(tags_csv: AnyPath) -> dict[str, Any]:
    """Read hyperparameters from `key,value` rows under a header. Values that spell Python literals become them."""
    if not files.exists(tags_csv):
        rank_zero_warn(f"There is no hyperparameter file at {str(tags_csv)!r}.", category=RuntimeWarning)
        return {}
    name, rows = repr(str(tags_csv)), _csv_rows(tags_csv)
    if rows and not _VALUE_COLUMN.fullmatch(rows[0][1][1]):
        if isinstance(_from_cell(rows[0][1][1]), str):
            raise ValueError(
                f"{name} begins with {rows[0][1]}, which may be a header or a value. Begin with `key,value`."
            )
        rows.insert(0, rows[0])  # no header has a number or a truth value in it
    hparams = {}
    for line, (key, cell) in rows[1:]:
        key = parse_literal(key) if key.startswith(("'", '"')) else key
        if key in hparams:
            raise ValueError(f"{name}, line {line}, sets {key!r} a second time. Remove one of the rows.")
        hparams[key] = _from_cell(cell)
    return hparams


def _csv_rows(path: AnyPath) -> list[tuple[int, list[str]]]:
    """The rows that are not empty, as two cells each, with their line numbers."""
    name = repr(str(path))
    try:
        with files.open_file(path, "r", encoding="utf-8-sig", newline="") as file:
            text = file.read()
        separator = next((character for character in text if character in _SEPARATORS), ",")
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except csv.Error as error:
        raise ValueError(f"{name}, line {reader.line_num}, is not CSV: {error}.") from None
    rows = [(line, row) for line, row in rows if any(row)]
    # A title or Excel's `sep=;` may stand above a header, and the table need not begin in the first column.
    for index, (_, row) in enumerate(rows[:10]):
        names = [cell.lower() for cell in row]
        if {"key", "value"} <= set(names) and all(sum(map(bool, above)) == 1 for _, above in rows[:index]):
            columns = names.index("key"), names.index("value")
            rows = [(line, _only(row, columns, len(names))) for line, row in rows[index:]]
            break
    for line, row in rows:
        if len(row) < 2 or any(row[2:]):
            raise ValueError(f"{name} should have two columns, a key and a value, but line {line} holds {row}.")
        if separator != "," and _DECIMAL_COMMA.fullmatch(row[1]):
            raise ValueError(
                f"{name}, line {line}: {row[1]!r} may be one number or two. Write a number with a decimal point and no"
                " other separator, and a pair in parentheses."
            )
    return [(line, row[:2]) for line, row in rows]


def _only(row: list[str], columns: tuple[int, int], width: int) -> list[str]:
    """The cells in these columns, and any past the header's width, which an unquoted separator must have made."""
    return [row[column] for column in columns if column < len(row)] + row[width:]


def _as_cell(value: Any) -> Any:
    """Text is quoted, as Python would, if a spreadsheet would run it or if it would be read back as something else."""
    if value is None or isinstance(value, numbers.Number):
        return value
    text = str(value)
    is_misread = isinstance(value, str) and _from_cell(text.strip()) != text
    return repr(text) if is_misread or text.lstrip().startswith(_FORMULA_STARTS) else text


def _from_cell(cell: str) -> Any:
    return {"true": True, "false": False}.get(cell.lower(), parse_literal(cell))  # spreadsheets write TRUE and FALSE


def parse_literal(val: str) -> Any:
    """Return the Python literal that `val` spells, or else `val` itself."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the compiler comments on text such as a Windows path
            return ast.literal_eval(val)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # the last two mean deep nesting
        return val


def _require_folder(path: AnyPath) -> None:
    folder = os.path.dirname(str(path)) or "."
    if files.is_local(path) and not files.is_dir(folder):
        raise RuntimeError(f"Cannot write {str(path)!r}: the folder {folder!r} does not exist.")


def _as_mapping(hparams: Any) -> Mapping[Any, Any]:
    if not isinstance(hparams, (Mapping, Namespace)):
        raise TypeError(f"`hparams` must be a dict or a Namespace, not {type(hparams).__name__}.")
    return vars(hparams) if isinstance(hparams, Namespace) else hparams


def _without_numpy(value: Any) -> Any:
    """A number, an array or a dtype in a form that people can read and that loads without running code."""
    import numpy as np

    if not isinstance(value, (np.ndarray, np.generic)):
        return str(value) if isinstance(value, np.dtype) else value
    if value.size > _MOST_ARRAY_VALUES:
        raise ValueError(f"an array of more than {_MOST_ARRAY_VALUES} values would take long to write")
    return value.tolist()


def _readable(value: Any) -> Any:
    """An object in a form that loads without running code, and that shows nothing which the object keeps to itself."""
    if type(value) is Namespace or isinstance(value, pathlib.PurePath):
        return value
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "new_tensor"):
        if value.numel() > _MOST_ARRAY_VALUES:
            raise ValueError(f"a tensor of more than {_MOST_ARRAY_VALUES} values would take long to write")
        return value.tolist()
    if isinstance(value, (list, tuple, set, frozenset, range)):
        return str(value) if isinstance(value, range) else list(value)
    if (fields := secrets.entries(value)) is not None:
        return dict(fields)
    for plain in (str, int, float):
        if isinstance(value, plain):
            return plain(value)
    has_text = type(value).__module__ in ("torch", "datetime", "decimal", "fractions", "uuid")  # as a dtype has
    return str(value) if has_text and " at 0x" not in str(value) else type(value).__name__


@functools.cache
def _dumper(resolve_configs: bool) -> Any:
    import yaml

    class Dumper(yaml.Dumper):
        def represent_data(self, data: Any) -> Any:
            package = type(data).__module__.partition(".")[0]
            if package == "omegaconf" and sys.modules[package].OmegaConf.is_config(data):
                data = sys.modules[package].OmegaConf.to_container(data, resolve=resolve_configs)
            elif package == "numpy":
                data = _without_numpy(data)
            return super().represent_data(dict(data) if isinstance(data, AttributeDict) else data)

        def generate_anchor(self, node: Any) -> str:
            return f"id{next(anchors):03d}"  # entries are dumped one by one, and may not share an anchor's name

        def represent_object(self, data: Any) -> Any:
            plain = _readable(data)
            return super().represent_object(data) if plain is data else self.represent_data(plain)

    anchors = iter(range(1, sys.maxsize))
    Dumper.add_multi_representer(object, Dumper.represent_object)
    Dumper.add_representer(collections.OrderedDict, Dumper.represent_object)
    Dumper.add_implicit_resolver(*_EXPONENT_FLOAT)
    return Dumper


@functools.cache
def _loader(trusted: bool) -> Any:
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

        def construct_known(self, suffix: str, node: Any) -> Any:
            found = known.already_imported(*suffix.rpartition(".")[::2])
            if not known.is_model_part(found):
                raise ValueError(
                    f"{suffix} is not imported or is no known part of a model. {known.how_to_allow(suffix)}"
                )
            return found

    Loader.add_implicit_resolver(*_EXPONENT_FLOAT)
    Loader.add_multi_constructor(f"{_PYTHON_TAG}object", Loader.construct_ordinary)
    if not trusted:
        Loader.add_multi_constructor(f"{_PYTHON_TAG}name:", Loader.construct_known)
    return Loader
