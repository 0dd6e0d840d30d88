"""Checkpoints that are folders: every rank's tensors through torch.distributed.checkpoint, the rest in `meta.pt`."""

import contextlib
import dataclasses
import enum
import io
import json
import math
import os
import posixpath
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fulmen._torch.private import LAYOUT_LOADER, fsspec_checkpoint_reader, fsspec_checkpoint_writer, is_dtensor
from fulmen.storage import files, known, pickling, serialization
from fulmen.storage.limits import Allowance
from fulmen.storage.serialization import DamagedCheckpointError
from fulmen.utilities.apply_func import apply_to_collection, leaves
from fulmen.utilities.types import PathLike

REST, _INDEX, _CHECKSUMS = "meta.pt", ".metadata", ".checksums"
_CHUNK_BYTES = 4 * 2**20
_RECORDS = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")

Exchange = Callable[[Any, str], list[Any]]


@dataclasses.dataclass(frozen=True)
class _Source:
    """Where the values of a stand-in on the meta device are stored."""

    folder: str
    name: str
    index: Any


def _beside(path: str, suffix: str) -> str:
    parent, name = posixpath.split(path.replace(os.sep, "/").rstrip("/"))
    return posixpath.join(parent, f".{name}.{suffix}")


def find_folder(path: PathLike) -> str | None:
    """The sharded checkpoint at a path, or the one that was there if its writer died while replacing it."""
    if str(path).startswith(("http://", "https://")):
        return None
    places = (str(path), _beside(str(path), "replaced"))
    for folder in places[::-1] if _was_cut_off(str(path)) else places:
        if files.exists(folder):
            parts = set(files.listdir(folder)) if files.is_dir(folder) else set()
            return folder if parts & {REST, _INDEX} else None
    return None


def _was_cut_off(path: str) -> bool:
    """Whether the folder lacks the file that marks it whole, while the one that it was to replace has it."""
    is_unmarked = files.is_dir(path) and not files.exists(f"{path}/{_CHECKSUMS}")
    return is_unmarked and files.exists(f"{_beside(path, 'replaced')}/{_CHECKSUMS}")


@contextlib.contextmanager
def _plain_errors(kind: type[Exception], what: str) -> Iterator[None]:
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*single process")
            yield
    except CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        raise kind(f"{what} on rank {rank}: {cause.__context__ or cause}") from cause


def _split(value: Any, beside_shards: bool = False) -> tuple[Any, Any]:
    """A nested value with None for its distributed tensors, and those tensors. A module's buffers go with them."""
    if is_dtensor(value) or (beside_shards and isinstance(value, Tensor)):
        return None, value
    if not isinstance(value, (Mapping, list, tuple)) or not any(map(is_dtensor, leaves(value))):
        return value, None
    items = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
    holds_shards = any(map(is_dtensor, items.values()))
    parts = {key: _split(item, holds_shards) for key, item in items.items()}
    rest = {key: part[0] for key, part in parts.items()}
    tensors = {key: part[1] for key, part in parts.items() if part[1] is not None}
    return rest if isinstance(value, Mapping) else list(rest.values()), tensors


def write_by_collectives(tensors: dict[str, Any], folder: str) -> None:
    """Write every rank's shards. The ranks agree on who writes what through their process group."""
    import torch.distributed.checkpoint as dcp

    # Buffers differ between the ranks, and the first one's count, as they do in a single file.
    dcp.save(tensors, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True))


def write_by_exchange(rank: int, exchange: Exchange, tensors: dict[str, Any], folder: str) -> None:
    """The same steps without the process group, which a background thread must not use while training does."""
    import torch.distributed.checkpoint as dcp

    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    writer = dcp.FileSystemWriter(folder) if files.is_local(folder) else fsspec_checkpoint_writer(folder)
    planner.set_up_planner(tensors, writer.storage_meta(), rank == 0)
    writer.set_up_storage_writer(rank == 0, rank=rank)
    plans = exchange(writer.prepare_local_plan(planner.create_local_plan()), "planning a sharded save")
    if rank == 0:
        plans, index = planner.create_global_plan(plans)
    plans = exchange(writer.prepare_global_plan(plans) if rank == 0 else None, "planning a sharded save")[0]
    results = exchange(writer.write_data(planner.finish_plan(plans[rank]), planner).wait(), "writing shards")
    if rank == 0:
        writer.finish(index, results)


def save(
    checkpoint: dict[str, Any],
    path: PathLike,
    rank: int,
    exchange: Exchange,
    write_tensors: Callable[[dict[str, Any], str], None] = write_by_collectives,
) -> None:
    """Write on every rank into a folder beside `path`, which takes that name only once it is whole."""
    replaced = _beside(str(path), "replaced")
    with contextlib.ExitStack() as stack:
        if rank == 0:
            files.makedirs(posixpath.dirname(replaced))
        partial = stack.enter_context(files.temporary_beside(replaced)) if rank == 0 else None
        partial = exchange(partial, "a sharded save")[0]
        rest, tensors = _split(checkpoint)
        with _plain_errors(OSError, f"The checkpoint {path} could not be written"):
            write_tensors(tensors or {}, partial)
        if rank == 0:
            serialization.save(rest, f"{partial}/{REST}")
        mine = [name for name in files.listdir(partial) if name.startswith(f"__{rank}_")]
        mine += [_INDEX, REST] if rank == 0 else []
        sums = exchange({name: _checksum(f"{partial}/{name}") for name in mine}, "the checksums of a sharded save")
        if rank == 0:
            with files.atomic_write(f"{partial}/{_CHECKSUMS}") as file:
                merged = {name: value for part in sums for name, value in part.items()}
                file.write(json.dumps(merged, separators=(",", ":")).encode())
            if _was_cut_off(str(path)):
                _remove(str(path))
            elif files.exists(path):
                if files.is_local(path) and files.is_dir(path):
                    files.copy_permissions(files.local_path(path), files.local_path(partial))
                _remove(replaced)
                _move(str(path), replaced)
            _move(partial, str(path))
            _remove(replaced)
    exchange(None, "the end of a sharded save")


def _checksum(path: str) -> int:
    value = 0
    with files.open_file(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            value = zlib.crc32(chunk, value)
    return value


def _move(old: str, new: str) -> None:
    """Where there is no rename, the files are copied one by one. The checksums go last, and mark the folder whole."""
    if files.is_local(old) and files.rename(files.local_path(old), files.local_path(new)):
        files.sync_folder(os.path.dirname(files.local_path(new)) or ".")
        return
    if files.is_dir(old):
        files.makedirs(new)
        for name in sorted(files.listdir(old), key=lambda it: it == _CHECKSUMS):
            files.copy(f"{old}/{name}", f"{new}/{name}")
    else:
        files.copy(old, new)
    _remove(old)


def _remove(folder: str) -> None:
    if files.is_dir(folder) and not os.path.islink(folder):
        files.remove(f"{folder}/{_CHECKSUMS}")  # first, so that what a kill leaves is not taken for whole
    files.remove(folder)


class _IndexUnpickler(pickling.SafeUnpickler):
    """torch keeps the index of a folder as a pickle. This reads the records that belong in one, and runs nothing."""

    def _find(self, module: str, name: str) -> Any:
        found = known.already_imported(module, name)
        if module in _RECORDS and getattr(found, "__module__", None) in _RECORDS:
            return found if dataclasses.is_dataclass(found) or isinstance(found, enum.EnumMeta) else None
        belongs = module == "pathlib" or isinstance(found, torch.dtype) or name in ("Size", LAYOUT_LOADER)
        return super()._find(module, name) if belongs else None


def _read_index(folder: str) -> Any:
    import torch.distributed.checkpoint  # noqa: F401  (the unpickler imports nothing itself)

    with files.open_file(f"{folder}/{_INDEX}") as file:
        data = file.read()
    with serialization.naming_errors(f"{folder}/{_INDEX}"):
        return _IndexUnpickler.for_file(_INDEX, Allowance(len(data)))(io.BytesIO(data)).load()


def _check_files(folder: str, rank: int, world_size: int) -> bool:
    """Compare this rank's share of the files with their checksums. The first release and Lightning wrote none."""
    if not files.exists(f"{folder}/{_CHECKSUMS}"):
        return False
    with files.open_file(f"{folder}/{_CHECKSUMS}") as file:
        sums = json.load(file)
    for name in sorted({*sums, _INDEX, REST})[rank::world_size]:
        if sums.get(name) != _checksum(f"{folder}/{posixpath.basename(name)}"):
            raise ValueError(f"{name} does not match its checksum")
    return True


def _check_parts(folder: str, index: Any, rank: int, world_size: int) -> None:
    """Check that the tensors are as large as the index says, and that torch can safely read this rank's share."""
    allowance = Allowance(sum(files.size(f"{folder}/{name}") for name in files.listdir(folder)))
    allowance.spend(sum(abs(part.length) for part in index.storage_data.values()))
    for name, entry in index.state_dict_metadata.items():
        allowance.spend(abs(math.prod(entry.size)) * entry.properties.dtype.itemsize if hasattr(entry, "size") else 0)
        allowance.spend(sum(8 * abs(key) for key in index.planner_data[name] if isinstance(key, int)))  # see `_place`
    for place, part in list(index.storage_data.items())[rank::world_size]:
        stored = _stored_bytes(folder, part)
        serialization.verify(stored)
        if hasattr(index.state_dict_metadata[place.fqn], "size"):  # torch's own reader, which gets these, has no limits
            serialization.check_expansion(stored)
        del stored  # before the next one is read


def verify(path: PathLike, rank: int = 0, world_size: int = 1, exchange: Exchange | None = None) -> tuple[Any, bool]:
    """Check a folder, sharing the work among the ranks. Returns its index, and whether checksums covered every byte."""
    folder, index, is_checked, problem = str(path), None, False, None
    try:
        is_checked = _check_files(folder, rank, world_size)
        index = _read_index(folder)
        _check_parts(folder, index, rank, world_size)
        if not files.exists(f"{folder}/{REST}"):
            problem = f"it has no {REST}"
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    problems = [problem] if exchange is None else exchange(problem, "a sharded load")
    if problem := next(filter(None, problems), None):
        raise DamagedCheckpointError(f"The sharded checkpoint {folder} is damaged or incomplete ({problem}).")
    return index, is_checked


def load_outline(path: PathLike) -> dict[str, Any]:
    """A folder's structure, unverified, as `serialization.load_outline` gives a file's."""
    checkpoint, index = serialization.load_outline(f"{path}/{REST}"), _read_index(str(path))
    for name, entry in index.state_dict_metadata.items():
        keys = index.planner_data[name]
        if hasattr(entry, "size") and all(isinstance(key, str) for key in keys):
            _place(checkpoint, keys, torch.empty(entry.size, dtype=entry.properties.dtype, device="meta"))
    return checkpoint


def open_lazily(
    path: PathLike, weights_only: bool | None, rank: int = 0, world_size: int = 1, exchange: Exchange | None = None
) -> dict[str, Any]:
    """Verify a folder and read all but its tensors: `read` gets those."""
    folder, (index, _) = str(path), verify(path, rank, world_size, exchange)
    checkpoint = serialization.load(f"{folder}/{REST}", "cpu", weights_only)
    stored_at = {place.fqn: part for place, part in index.storage_data.items()}
    for name, entry in index.state_dict_metadata.items():
        if hasattr(entry, "size"):
            value = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            vars(value)["_source"] = _Source(folder, name, index)
        else:
            value = serialization.load(_stored_bytes(folder, stored_at[name]), "cpu", weights_only)
        _place(checkpoint, index.planner_data[name], value)
    return checkpoint


def _stored_bytes(folder: str, part: Any) -> io.BytesIO:
    with files.open_file(f"{folder}/{posixpath.basename(part.relative_path)}") as file:
        file.seek(part.offset)
        data = file.read(part.length)
    if len(data) < part.length or not data.startswith(b"PK"):
        raise EOFError(f"{part.relative_path} is cut short or overwritten")
    return io.BytesIO(data)


def _place(container: Any, keys: tuple[Any, ...], value: Any) -> None:
    """Put a value at a path of keys, which torch has turned into strings, making containers as needed."""
    key = keys[0]
    if isinstance(container, list):
        container.extend([None] * (key + 1 - len(container)) if isinstance(key, int) else ())
        key = int(key)
    else:
        key = int(key) if key not in container and key.isdigit() and int(key) in container else key
        container.setdefault(key, None)
    if len(keys) == 1:
        container[key] = value
        return
    if container[key] is None:
        container[key] = [] if isinstance(keys[1], int) else {}
    _place(container[key], keys[1:], value)


def read(value: Any, layouts: Mapping[int, Tensor] | None = None) -> Any:
    """A nested value with its stand-ins read: whole, or just this rank's part if `layouts[id(it)]` is distributed."""
    wanted = {id(tensor): tensor for tensor in leaves(value) if "_source" in vars(tensor)}
    if not wanted:
        return value
    import torch.distributed.checkpoint as dcp

    loaded = {}
    for key, tensor in wanted.items():
        layout: Any = (layouts or {}).get(key)
        sharded = is_dtensor(layout) and layout.shape == tensor.shape
        template = layout if sharded else torch.empty_like(tensor, device="cpu")
        loaded[key] = torch.empty_like(template, dtype=tensor.dtype)
    sources = {key: vars(tensor)["_source"] for key, tensor in wanted.items()}
    first = next(iter(sources.values()))
    reader: Any = (dcp.FileSystemReader if files.is_local(first.folder) else fsspec_checkpoint_reader)(first.folder)
    reader.read_metadata = lambda *_, **__: first.index
    with _plain_errors(DamagedCheckpointError, f"The sharded checkpoint {first.folder} could not be read"):
        dcp.load({sources[key].name: tensor for key, tensor in loaded.items()}, storage_reader=reader, no_dist=True)
    return apply_to_collection(value, Tensor, lambda tensor: loaded.get(id(tensor), tensor))


def read_by_rows(stand_in: Tensor) -> Iterator[Tensor]:
    """A stand-in's values in order: each rank's part in turn if the ranks split its rows, and else all at once."""
    source = vars(stand_in).get("_source")
    chunks = [] if source is None else source.index.state_dict_metadata[source.name].chunks
    chunks = sorted((it for it in chunks if math.prod(it.sizes)), key=lambda it: tuple(it.offsets))
    if source is None or len(chunks) < 2 or any(it.sizes[1:] != stand_in.shape[1:] for it in chunks):
        yield read(stand_in)
        return
    parts = {place.offset: part for place, part in source.index.storage_data.items() if place.fqn == source.name}
    rows = 0
    for chunk in chunks:
        piece = serialization.load(_stored_bytes(source.folder, parts[chunk.offsets]), "cpu", True)
        if (chunk.offsets[0], piece.shape, piece.dtype) != (rows, chunk.sizes, stand_in.dtype):
            break
        rows += len(piece)
        yield piece
        del piece  # before the next one is read
    if rows != len(stand_in):
        raise DamagedCheckpointError(f"The parts of {source.name} in {source.folder} do not match the folder's index.")
