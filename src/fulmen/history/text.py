"""Numbers, times and tables, as people read them in a terminal."""

from collections.abc import Sequence


def cell(value: object) -> str:
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return text if text.isprintable() else ascii(text)[1:-1]


def shortened(text: str, width: int) -> str:
    """The end of a name or a path says the most, so more of that is kept."""
    start = 0 if text.endswith(".ckpt") else (width - 2) // 3
    return text if len(text) <= width else f"{text[:start]}..{text[start + 2 - width :]}"


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join((indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return (
        f"{hours // 24} d {hours % 24} h" if hours > 47 else f"{hours} h {minutes} min" if hours else f"{minutes} min"
    )


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GB" if count >= 2**30 else f"{count / 2**20:.0f} MB"


def memory(used: dict[str, int]) -> str:
    places = {"host": "on the host", "device": "on the GPU"}
    return ", ".join(f"{size(used[name])} {place}" for name, place in places.items() if used.get(name))


def shares(seconds: dict[str, float]) -> str:
    """The whole time of a fit's parts, and each one's share of it."""
    total = sum(seconds.values())
    parts = ", ".join(f"{name} {spent / (total or 1):.0%}" for name, spent in seconds.items())
    return f"{duration(total)} ({parts})"
