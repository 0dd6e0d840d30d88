"""`fulmen check`: what a project uses from Lightning that fulmen lacks, found without running it."""

import argparse
import collections
import importlib.util
import json
import os
import re
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from fulmen import compat

_REQUIREMENTS = re.compile(r"METADATA|pyproject\.toml|setup\.(py|cfg)|requirements.*\.txt|environment\.ya?ml")
_SUFFIXES = (".py", ".ipynb", ".yaml", ".yml")


def main(arguments: list[str]) -> int:
    """Return 1 if something is lacking, or a file could not be read."""
    parser = argparse.ArgumentParser(
        prog="fulmen check",
        description="Read a project without running it. List what it uses from Lightning that fulmen lacks, and tell"
        " which dialect it needs.",
    )
    parser.add_argument("target", metavar="PATH_OR_PACKAGE", help="a folder, a file, a wheel, or an installed package")
    parser.add_argument(
        "--dialect",
        choices=compat.DIALECTS,
        metavar="VERSION",
        help="check for this dialect, and not the one that fits best",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON, for other programs")
    options = parser.parse_args(arguments)
    try:
        result = check(options.target, options.dialect)
    except (OSError, LookupError, zipfile.BadZipFile) as error:
        parser.error(str(error))
    print(json.dumps(result) if options.json else _as_text(result))
    return int(bool(result["gaps"]))


def check(target: str, dialect: str | None = None) -> dict[str, Any]:
    """What `--json` prints."""
    from fulmen.compat.gaps import Gap, find_gaps, needed_dialect
    from fulmen.compat.uses import Uses

    uses, requirements, unread, count = Uses(), collections.defaultdict(list), [], 0
    for file, contents in _files(target):
        if _REQUIREMENTS.fullmatch(name := os.path.basename(file)):
            depth = 0 if name == "METADATA" else len(Path(file).parts)
            requirements[depth].append(_requirement_lines(name, contents))
        try:
            if file.endswith((".yaml", ".yml")):
                uses.add_config(file, contents.decode("utf-8-sig", "replace"))
            elif file.endswith((".py", ".ipynb")):
                count += 1
                uses.add_python(file, contents if file.endswith(".py") else _code_of_notebook(contents))
        except (SyntaxError, ValueError, KeyError, RecursionError) as error:
            if b"lightning" in contents:
                line = isinstance(error, SyntaxError) and error.lineno
                unread.append(
                    Gap(file, line or 1, "unread", f"This file cannot be read, so it is not checked: {error}")
                )
    if not count and not uses.names:
        raise LookupError(f"{target} has no Python files")
    outermost = requirements[min(requirements, default=0)]  # those further down belong to examples or borrowed code
    dialect, reason = (dialect, "") if dialect else needed_dialect(uses, "\n".join(outermost))
    gaps = [gap._asdict() for gap in sorted(unread + find_gaps(uses, dialect))]
    return {
        "files": count,
        "uses_lightning": uses.mentions_lightning,
        "dialect": dialect,
        "reason": reason,
        "gaps": gaps,
    }


def _requirement_lines(name: str, contents: bytes) -> str:
    """A wheel's record goes on with its README, whose words are no requirements. Nor are comments."""
    lines = contents.decode("utf-8-sig", "replace").splitlines()
    return "\n".join(it.partition("#")[0] for it in lines if name != "METADATA" or it.startswith("Requires-Dist:"))


def _code_of_notebook(contents: bytes) -> str:
    """Lines are counted through the code cells. A line for IPython, such as `%pip install`, does nothing."""
    cells = ["".join(cell["source"]) for cell in json.loads(contents)["cells"] if cell["cell_type"] == "code"]
    code = "\n".join(re.sub(r"(?m)^", "#", cell) if cell.startswith("%%") else cell for cell in cells)
    return re.sub(r"(?m)^([ \t]*)[%!].*", r"\1pass", code)


def _is_wanted(path: str) -> bool:
    return path.endswith(_SUFFIXES) or bool(_REQUIREMENTS.fullmatch(os.path.basename(path)))


def _files(target: str) -> Iterator[tuple[str, bytes]]:
    if target.endswith((".whl", ".zip")):
        with zipfile.ZipFile(target) as archive:
            yield from ((name, archive.read(name)) for name in filter(_is_wanted, archive.namelist()))
        return
    for path in [target] if os.path.exists(target) else _installed(target):
        yield from ((file, Path(file).read_bytes()) for file in filter(_is_wanted, _walk(path)))


def _walk(path: str) -> Iterator[str]:
    """The files below a path, but not those of hidden folders or of environments."""
    if os.path.isfile(path):
        yield path
    for folder, folders, names in os.walk(path):
        if "pyvenv.cfg" in names or "conda-meta" in folders:
            folders[:] = names[:] = []
        folders[:] = sorted(it for it in folders if it[0] != "." and it != "site-packages")
        yield from filter(os.path.isfile, (os.path.join(folder, name) for name in sorted(names)))


def _installed(name: str) -> list[str]:
    """The files of a package, by the name that pip knows or the one that is imported."""
    names = [name, *metadata.packages_distributions().get(name, ())]
    distribution = next((it for each in names for it in metadata.distributions(name=each)), None)
    found = [str(it.locate()) for it in (distribution and distribution.files) or ()]
    if not any(path.endswith(".py") and "__editable__" not in path for path in found):
        module = name.replace("-", "_")
        spec = importlib.util.find_spec(module) if module.isidentifier() else None  # a dotted name would be imported
        if spec is None:
            raise LookupError(f"{name!r} is neither a path nor an installed package")
        found += spec.submodule_search_locations or [str(spec.origin)]
    return found


def _as_text(result: dict[str, Any]) -> str:
    lines = ["{file}:{line}: {text}".format(**gap) for gap in result["gaps"]]
    files = f"{result['files']} file{'s' * (result['files'] != 1)}"
    if not result["uses_lightning"] and not lines:
        return f"Nothing in {files} imports Lightning."
    reason = result["reason"] and f", since {result['reason']}"
    lines.append(f"Dialect: {result['dialect']}{reason}.")
    count = len(result["gaps"])
    lines.append(f"{count} problem{'s' * (count != 1)} in {files}." if count else f"Nothing is lacking in {files}.")
    return "\n".join(lines)
