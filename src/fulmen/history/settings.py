"""A run's settings under flat names, and which of them a sweep has varied.

A name's first part says where it is from, as in `data.batch_size`. Saved hyperparameters have no such part.
"""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fulmen.history.text import cell

Settings = Mapping[str, Any]
_SOURCES = ("data", "trainer", "config", "module", "optimizer", "command")
_OPTION = re.compile(r"--([A-Za-z][\w.-]*)(?:=(.*))?|[+~]*([A-Za-z][\w./]*)=(.*)", re.DOTALL)
_NOT_SWEPT = re.compile(
    r"(^|\.)(_\w*|(default_root|save|log|out|output|run|work|checkpoint|ckpt)_?(dir|path)|dirpath|ckpt|resume\w*"
    r"|run_name|config|local_rank)$"
)


def flat(settings: Settings, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in settings.items():
        found |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {f"{prefix}{name}": value}
    return found


def of_record(identity: Settings, attempt: Settings) -> dict[str, Any]:
    """All but the hyperparameters."""
    found = flat(attempt.get("settings", {})) | flat(identity.get("flags", {}), "trainer.")
    found |= {"trainer.seed": identity.get("seed"), "module.class": identity.get("module")}
    for index, optimizer in enumerate(identity.get("optimizers", [])):
        prefix = f"optimizer.{index}." if index else "optimizer."
        found |= {f"{prefix}type": optimizer["type"]} | flat(next(iter(optimizer["groups"]), {}), prefix)
    return found | flat(_options_in(attempt.get("command", [])), "command.")


def _options_in(words: Sequence[str]) -> dict[str, Any]:
    found = {}
    for word, following in itertools.pairwise([*words, "--"]):
        if match := _OPTION.fullmatch(word):
            value = match[2] if match[1] else match[4]
            is_switch = following.startswith("--") or _OPTION.fullmatch(following)
            given = value if value is not None else True if is_switch else following
            found[(match[1] or match[3]).replace("-", "_")] = _as_number(given)
    return found


def _as_number(value: object) -> object:
    for kind in (int, float) if isinstance(value, str) else ():
        with contextlib.suppress(ValueError):
            return kind(str(value))
    return value


def _comparable(value: object) -> str:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 2**53
    return repr(float(value) if is_number else value)  # type: ignore[arg-type]


def _priority(name: str) -> int:
    source, dot, _ = name.partition(".")
    return _SOURCES.index(source) + 1 if dot and source in _SOURCES else 0


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _echoes(name: str, other: str, tables: Sequence[Settings]) -> bool:
    """Whether a setting repeats an earlier one. A schedule makes the optimizer's rate a multiple of it."""
    is_derived = name.startswith(("optimizer.", "command."))
    if not (
        is_derived or _last_part(name) == _last_part(other) or (other.startswith("trainer.") and "config." in name)
    ):
        return False
    pairs = [(table[name], table.get(other)) for table in tables if table.get(name) is not None]
    if name.startswith("optimizer.") and all(type(own) is float and type(it) is float and it for own, it in pairs):
        return len({f"{own / it:.6g}" for own, it in pairs}) == 1
    return all(_comparable(own) == _comparable(it) for own, it in pairs)


def swept(tables: Sequence[Settings]) -> dict[str, str]:
    """The names whose values differ between runs, each with its shortest label. A setting that only echoes another, as
    the optimizer's rate echoes `lr`, is left out."""
    kept: list[str] = []
    for name in sorted(dict.fromkeys(itertools.chain(*tables)), key=_priority):
        if _NOT_SWEPT.search(name):
            continue
        values, source = [_comparable(table.get(name)) for table in tables], _priority(name)
        # Lightning's runs and older records lack whole sources, and that is no difference.
        knows = [name in table or (bool(table) if not source else "trainer.max_epochs" in table) for table in tables]
        known = list(itertools.compress(values, knows))
        if len(set(known)) < 2:
            continue
        if not any(_echoes(name, other, tables) for other in kept):
            kept.append(name)
    labels = {}
    for name in kept:
        parts = [it for it in name.split(".") if it != "init_args"]
        least = 2 if parts[-1] in ("class_path", "class", "type", "name") or parts[-1].isdigit() else 1
        ends = (".".join(parts[-length:]) for length in range(least, len(parts)))
        others = [f".{it}".replace(".init_args", "") for it in kept if it != name]
        labels[name] = next((end for end in ends if not any(it.endswith(f".{end}") for it in others)), ".".join(parts))
    return labels


def full_name(given: str, tables: Sequence[Settings]) -> str:
    """The setting that a user means by the end of its name, or by its label in the table."""
    names, ending = sorted(dict.fromkeys(itertools.chain(*tables)), key=_priority), f".{given.replace('-', '_')}"
    labelled = [name for name, label in swept(tables).items() if label == given]
    fitting = labelled + [it for it in names if it == given or f".{it}".replace(".init_args", "").endswith(ending)]
    if not fitting:
        known = ", ".join(list(dict.fromkeys(map(_last_part, names)))[:30]) or "none"
        raise ValueError(f"no run has a setting {given!r}. They have {known}.")
    return fitting[0]


def meets(value: object, operator: str, wanted: str) -> bool:
    """`1e-2` equals 0.01, and so does a number that the table shows as 0.01."""
    number, own = _as_number(wanted), _as_number(value)
    if not isinstance(own, bool) and isinstance(number, (int, float)) and isinstance(own, (int, float)):
        is_equal = own == number or float(cell(own)) == number
        is_less, is_more = own < number and not is_equal, own > number and not is_equal
    else:
        is_equal = str(value).lower().replace(" ", "") == wanted.lower().replace(" ", "")
        is_less = is_more = False
    if operator == "!=":
        return not is_equal
    return (is_equal and "=" in operator) or (is_less and "<" in operator) or (is_more and ">" in operator)
