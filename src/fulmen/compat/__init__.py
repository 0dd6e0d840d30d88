"""The import alias: `lightning`, `pytorch_lightning` and `lightning_fabric` resolve to fulmen.

`fulmen.names` maps Lightning's import paths to our modules, and serves them. The stubs, first on `PYTHONPATH`,
bring its finder into child processes, and their `dist-info` folders answer questions about the installed version.
The other modules here hold names that exist only for compatibility.
"""

import os
import sys

from fulmen.dialect import CHOICES, LAST_RELEASES
from fulmen.names import finder
from fulmen.names.paths import ROOTS

DIALECTS = ("2", *(release[:3] for release in reversed(LAST_RELEASES)))
_STUBS = os.path.join(os.path.dirname(__file__), "stubs")


def alias(dialect: str | None = None) -> None:
    """Make Lightning's packages resolve to fulmen, in this process and in its Python children.

    Call it before anything imports Lightning. `dialect` is "2", "2.0" to "2.6", or "1.0" to "1.9". It defaults to
    `FULMEN_DIALECT`, then to the version of an installed Lightning, then to "2".
    """
    for root in ROOTS:
        if sys.modules.get(root) is not None and not finder.is_served(root):
            raise RuntimeError(
                f"The real `{root}` is already imported, and its classes do not mix with fulmen's. Call"
                " `fulmen.alias()` before the first import of it, or start the program with `fulmen run`."
            )
    sys.path[:] = _with_stubs(sys.path, export_alias(dialect))
    finder.install(ROOTS)


def stand_in_for(root: str) -> None:
    """Turn the alias on from within the package that `fulmen install` has put in the place of Lightning's."""
    sys.path[:] = _with_stubs(sys.path, export_alias(None))
    finder.take_over(root)


def export_alias(dialect: str | None) -> str:
    """Turn the alias on for the processes that this one starts, and return the dialect."""
    dialect = str(dialect or os.environ.get("FULMEN_DIALECT") or _installed_dialect())
    if dialect not in DIALECTS:
        raise ValueError(f"{dialect!r} is not a dialect. Choose {CHOICES}.")
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ.update(FULMEN_DIALECT=dialect, PYTHONPATH=os.pathsep.join(_with_stubs(inherited, dialect)))
    return dialect


def _with_stubs(entries: list[str], dialect: str) -> list[str]:
    others = [entry for entry in entries if not str(entry).startswith(_STUBS)]
    records = "1.9" if dialect < "2" else "2" if dialect == DIALECTS[1] else dialect
    return [os.path.join(_STUBS, "roots"), os.path.join(_STUBS, records), *others]


def _installed_dialect() -> str:
    """The oldest counts, since `lightning` of any version brings the newest `pytorch-lightning`."""
    from importlib import metadata

    found = [next(iter(metadata.distributions(name=root)), None) for root in ROOTS]
    oldest = min((".".join(it.version.split(".")[:2]) for it in found if it is not None), default="2")
    return "1.0" if oldest < "1" else oldest if oldest in DIALECTS[2:] else "2"
