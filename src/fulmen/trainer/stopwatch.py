"""Where a fit's time goes, apart from its steps, which are what is left over."""

import contextlib
from collections.abc import Iterator
from time import perf_counter


class Stopwatch:
    """It runs only around what happens far less often than a step."""

    def __init__(self) -> None:
        self.seconds = {"data": 0.0, "validation": 0.0, "saving": 0.0}

    @contextlib.contextmanager
    def running(self, part: str) -> Iterator[None]:
        """The time of another part within this one, such as a save in a validation, counts only for that part."""
        began, counted = perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            self.seconds[part] += perf_counter() - began - (sum(self.seconds.values()) - counted)
