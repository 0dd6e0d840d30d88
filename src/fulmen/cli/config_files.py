"""Reads config files as editors really save them, and refuses absurd ones before they are parsed."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from typing import Any

from fulmen.names import finder
from fulmen.storage import limits

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),  # what `>` writes in Windows PowerShell
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv")  # jsonargparse reads a list argument from these, line by line
_LIGHTNING_CLASS = re.compile(r"""(class_path["']?\s*:\s*["']?)(?:lightning\.pytorch|pytorch_lightning)\.""")

# Slips that a YAML parser reports in words that do not name them.
_SLIPS = {
    r"\A\s*\Z": "is empty",
    r"(?m)^```": "has a Markdown code fence",
    r"(?m)^ *\t": "is indented with a tab, where YAML needs spaces",
    r"(?m)^ *(\S+:|-)?\xa0": "has a no-break space, where YAML needs a plain one",
}

files_read: dict[str, str] = {}  # in the parse now under way, each with the slip that it seems to have, or ""


class ConfigFileError(Exception):
    """Not a TypeError or ValueError, which jsonargparse takes to mean "try this value as another type"."""


@contextlib.contextmanager
def careful_reading() -> Iterator[None]:
    """Route jsonargparse's file reads through `_read`.

    It opens `--config`, `--model file.yaml`, nested and default config files in separate places, and has no hook for
    any of them. They meet only in one method of its `Path`, so that is replaced while a parse lasts.
    """
    from jsonargparse import Path

    method = "read_text" if hasattr(Path, "read_text") else "get_content"
    original = getattr(Path, method)
    if getattr(original, "is_careful", False):
        yield
        return

    def read(path: Any) -> str:
        is_local = not (path.is_url or path.is_fsspec or path.relative == "-")
        return _read(path.relative, path.absolute if is_local else None, lambda: original(path))

    read.is_careful = True  # type: ignore[attr-defined]
    setattr(Path, method, read)
    try:
        yield
    finally:
        setattr(Path, method, original)
        files_read.clear()


def _read(name: str, local_path: str | None, fetch: Any) -> str:
    if name.endswith(_LIST_SUFFIXES):
        return fetch().removeprefix("\ufeff")
    if local_path is None:
        data = fetch().encode()
    else:
        with open(local_path, "rb") as file:
            data = file.read(limits.TEXT_BYTES + 1)
    try:
        limits.check_text_size(name, data)
        text = re.sub(r"\r\n?", "\n", _decode(name, data))
        limits.check_yaml(name, text)
    except limits.TooLargeError as error:
        raise ConfigFileError(str(error)) from None
    files_read[name] = _slip(name, text)
    if not any(map(finder.is_served, finder.ROOTS)):
        text = _LIGHTNING_CLASS.sub(r"\1fulmen.pytorch.", text)  # a config written for Lightning
    return text


def _slip(name: str, text: str) -> str:
    for pattern, slip in _SLIPS.items() if name.lower().endswith((".yaml", ".yml")) else ():
        if match := re.search(pattern, text):
            line = text.count("\n", 0, match.start()) + 1
            return f"{name}, line {line}, {slip}."
    return ""


def _decode(name: str, data: bytes) -> str:
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigFileError(f"{name}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from None
