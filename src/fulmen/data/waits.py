"""Whether a loop is waiting for its data. A run that must stop can be saved then, since no update is half done."""

import contextlib
from collections.abc import Iterator
from threading import get_ident

# For each thread that is in a fetch: an object that stands for that one fetch.
fetch_of_thread: dict[int, object] = {}


@contextlib.contextmanager
def fetching() -> Iterator[None]:
    fetch_of_thread[get_ident()] = object()
    try:
        yield
    except BaseException as error:
        note_failed_fetch(error)
        raise
    finally:
        fetch_of_thread.pop(get_ident(), None)


def note_failed_fetch(error: BaseException) -> None:
    error.__dict__["ended_a_fetch"] = True


def ended_a_fetch(error: BaseException) -> bool:
    """Whether this error came out of a loader."""
    return "ended_a_fetch" in error.__dict__
