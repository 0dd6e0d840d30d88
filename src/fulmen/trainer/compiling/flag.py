"""Reading `Trainer(compile=...)`."""

from collections.abc import Mapping
from typing import Any

Flag = bool | str | Mapping[str, Any]


def check_compile(flag: Any) -> None:
    if not isinstance(flag, (bool, Mapping)) and flag != "step":
        kind = ValueError if isinstance(flag, str) else TypeError
        raise kind(f"compile={flag!r} must be True, False, 'step' or a dict of `torch.compile` options.")


def compiles_whole_step(flag: Flag) -> bool:
    return bool(flag.get("step")) if isinstance(flag, Mapping) else flag == "step"


def compile_options(flag: Flag) -> dict[str, Any]:
    """The arguments of `torch.compile`."""
    return {name: value for name, value in flag.items() if name != "step"} if isinstance(flag, Mapping) else {}
