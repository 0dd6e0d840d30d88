"""Where and how a checkpoint dictionary is stored. The strategy decides who calls these."""

import copy
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from fulmen._torch.private import is_dtensor
from fulmen.storage import files, serialization
from fulmen.storage.files import AnyPath
from fulmen.utilities.overrides import signature_of
from fulmen.utilities.rank_zero import log, rank_zero_warn


class Stamp(NamedTuple):
    """What a checkpoint says of the save that wrote it. `order` grows with each save of a run."""

    run_id: str
    order: list[int]
    is_full: bool
    is_finite: bool

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Stamp":
        return cls(entry["id"], entry["order"], entry["full"], entry["finite"])


class CheckpointIO(ABC):
    """Stores checkpoints. Subclass it, and pass an instance in `plugins`, to use another format or place."""

    @abstractmethod
    def save_checkpoint(self, checkpoint: dict[str, Any], path: AnyPath, storage_options: Any = None) -> None:
        """Store `checkpoint` at `path`."""

    @abstractmethod
    def load_checkpoint(
        self, path: AnyPath, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Return the checkpoint at `path`."""

    @abstractmethod
    def remove_checkpoint(self, path: AnyPath) -> None:
        """Delete the checkpoint at `path`."""

    def teardown(self) -> None:  # noqa: B027
        """Finish pending work. Called at the end of each run."""


def _keep_on_cpu(storage: Any, location: str) -> Any:
    return storage


def load_through(io: CheckpointIO, path: AnyPath, **options: Any) -> dict[str, Any]:
    """Call `io.load_checkpoint` without the options left at None, which older subclasses do not take."""
    parameters = signature_of(io.load_checkpoint).parameters
    given = {name: value for name, value in options.items() if value is not None}
    takes_it = "weights_only" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not takes_it and given.pop("weights_only", False):
        raise TypeError(f"{type(io).__name__}.load_checkpoint takes no `weights_only`, so it cannot be True.")
    return io.load_checkpoint(path, **given)


def wait_for_writes(io: CheckpointIO) -> None:
    """Return once all that `io` has been given is stored. Only a plugin that works in the background has to wait."""
    getattr(io, "wait", lambda: None)()


def after_writes(io: CheckpointIO, job: Callable[[], None]) -> None:
    """Call `job` once all that `io` has been given is stored, and never if that fails. This does not wait."""
    while isinstance(io, WrappingCheckpointIO) and not isinstance(io, AsyncCheckpointIO):
        io = io._inner
    if isinstance(io, AsyncCheckpointIO) and io._executor is not None:
        io._submit(job)
    else:
        job()


def innermost(io: CheckpointIO) -> CheckpointIO:
    """The plugin that does the storing, inside any wrappers."""
    return innermost(io._inner) if isinstance(io, WrappingCheckpointIO) else io


class TorchCheckpointIO(CheckpointIO):
    """The default: one file in `torch.save`'s format, on any filesystem that fsspec knows."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: AnyPath, storage_options: Any = None) -> None:
        """Write the file whole, or leave what was there."""
        if storage_options is not None:
            raise TypeError(
                f"{type(self).__name__} has no use for `storage_options={storage_options!r}`."
                " Pass a CheckpointIO of your own that reads it."
            )
        serialization.save(checkpoint, path)

    def load_checkpoint(
        self, path: AnyPath, map_location: Callable | None = _keep_on_cpu, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Verify and read the file, with its tensors on the CPU unless `map_location` says otherwise."""
        if not str(path).startswith(("http://", "https://")) and not files.exists(path):
            raise FileNotFoundError(f"There is no checkpoint at {str(path)!r}.")
        return serialization.load(path, map_location, weights_only)

    def remove_checkpoint(self, path: AnyPath) -> None:
        """Delete the file, if it is there."""
        try:
            files.remove(path)
        except PermissionError as error:  # it is open on Windows, or the bucket allows no deleting
            rank_zero_warn(f"The old checkpoint {path} stays, as it could not be removed: {error}")


class WrappingCheckpointIO(CheckpointIO):
    """Passes every call to another `CheckpointIO`, which the strategy fills in if it is left as None."""

    def __init__(self, checkpoint_io: CheckpointIO | None = None) -> None:
        super().__init__()
        self._checkpoint_io = checkpoint_io

    @property
    def checkpoint_io(self) -> CheckpointIO | None:
        """The wrapped plugin. Assigning supplies the innermost one, and never replaces one that is set."""
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, checkpoint_io: CheckpointIO) -> None:
        if self._checkpoint_io is None:
            self._checkpoint_io = checkpoint_io
        elif isinstance(self._checkpoint_io, WrappingCheckpointIO):
            self._checkpoint_io.checkpoint_io = checkpoint_io

    @property
    def _inner(self) -> CheckpointIO:
        return self._checkpoint_io or TorchCheckpointIO()

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._inner.save_checkpoint(*args, **kwargs)

    def load_checkpoint(self, path: AnyPath, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._inner.load_checkpoint(path, *args, **kwargs) if args else load_through(self._inner, path, **kwargs)

    def remove_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._inner.remove_checkpoint(*args, **kwargs)

    def wait(self) -> None:
        """Return once the wrapped plugin has stored all that it was given."""
        wait_for_writes(self._inner)

    def teardown(self) -> None:
        self._inner.teardown()


_in_background: set[Future[None]] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_background.clear)


def is_writing_in_background() -> bool:
    """Whether an `AsyncCheckpointIO` of this process has work left, which ending the process would lose."""
    return bool(_in_background)


class AsyncCheckpointIO(WrappingCheckpointIO):
    """Writes in a background thread, from a copy in host memory, while training goes on.

    At most two copies exist: a third save waits for the first. Removals queue behind the saves, and are dropped if
    one of those fails. A failure is raised by the next call.
    """

    _MAX_SNAPSHOTS = 2

    def __init__(self, checkpoint_io: CheckpointIO | None = None) -> None:
        super().__init__(checkpoint_io)
        self._executor: ThreadPoolExecutor | None = None
        self._saves: deque[Future[None]] = deque()
        self._error: BaseException | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Copy `checkpoint` and queue its write."""
        self._save_with(self._inner.save_checkpoint, checkpoint, *args, **kwargs)

    def _save_with(self, write: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        while len(self._saves) >= self._MAX_SNAPSHOTS:
            self._saves.popleft().result()
        self._raise_failure()
        self._saves.append(self._submit(write, _snapshot(checkpoint, {}), *args, **kwargs))

    def remove_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Queue the removal, so that it follows the write of the checkpoint that replaces this one."""
        self._raise_failure()
        self._submit(self._inner.remove_checkpoint, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Wait for the queue, then load."""
        self.wait()
        return super().load_checkpoint(*args, **kwargs)

    def wait(self) -> None:
        """Return once everything queued is stored, or raise what went wrong."""
        if self._executor is not None:
            self._executor.shutdown()
        self._executor = None  # no idle thread is left to be lost in a fork
        self._saves.clear()
        error, self._error = self._error, None
        if error is not None:
            raise error
        super().wait()

    def teardown(self) -> None:
        self.wait()
        super().teardown()

    def _raise_failure(self) -> None:
        if self._error is not None:
            self.wait()

    def _submit(self, job: Callable[..., None], *args: Any, **kwargs: Any) -> Future[None]:
        def run() -> None:
            try:
                if self._error is None:
                    job(*args, **kwargs)
            except BaseException as error:
                self._error = error
                log.error(f"A checkpoint could not be stored in the background: {error}")  # there may be no next call

        self._executor = self._executor or ThreadPoolExecutor(1, "fulmen-checkpoint")
        _in_background.add(future := self._executor.submit(run))
        future.add_done_callback(_in_background.discard)
        return future

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_executor": None, "_saves": deque(), "_error": None}


def _snapshot(value: Any, memo: dict[Any, Any]) -> Any:
    """Copy `value` deeply with its tensors in host memory. Tensors that are one view of one storage stay one."""
    if is_dtensor(value):  # this rank's shard, with the record of where it belongs
        return value.detach().to("cpu", copy=True)
    if type(value) is torch.Tensor and value.layout is torch.strided and value.device.type not in ("cpu", "meta"):
        key = (value.device, value.data_ptr() or id(value), value.dtype, value.shape, value.stride())
        if key not in memo:
            memo[key] = value.detach().cpu()
        return memo[key]
    if isinstance(value, torch.Tensor) and not value.is_leaf:  # deepcopy refuses these
        memo.setdefault("alive", []).append(value := value.detach())  # or its id could be reused in the memo
    if isinstance(value, dict):
        duplicate = copy.copy(value)  # keeps the type, and a state dict's `_metadata`
        for name, item in value.items():
            duplicate[name] = _snapshot(item, memo)
        return duplicate
    if type(value) in (list, tuple):
        return type(value)(_snapshot(item, memo) for item in value)
    return copy.deepcopy(value, memo)
