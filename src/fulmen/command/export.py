"""`fulmen export`: a checkpoint's weights as a safetensors file, with one tensor in memory at a time."""

import argparse
import contextlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch
from torch import Tensor
from tqdm import tqdm

from fulmen.runtime import frozen
from fulmen.storage import files, serialization, shards

_PIECE_BYTES = 64 * 2**20
_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
    **{torch.bool: "BOOL", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64"},
}


class _File:
    """A checkpoint file, mapped into memory. Pages that were read stay there, so the mapping is renewed as it goes."""

    def __init__(self, path: str) -> None:
        serialization.verify(path)
        self.path, self.bytes_read, self.checkpoint = path, 0, serialization.load_mapped(path)

    def pieces(self, name: str) -> Iterator[Tensor]:
        shape, size = (weight := _weights(self.checkpoint)[name]).shape, weight.nbytes
        rows = max(1, _PIECE_BYTES * shape[0] // size) if shape and size else 1
        del weight
        for start in range(0, shape[0] if shape else 1, rows):
            if self.bytes_read >= _PIECE_BYTES:
                self.bytes_read, self.checkpoint = 0, serialization.load_mapped(self.path)
            piece = torch.atleast_1d(_weights(self.checkpoint)[name])[start : start + rows]
            self.bytes_read += piece.nbytes
            yield piece


class _Folder:
    """A sharded checkpoint."""

    def __init__(self, path: str) -> None:
        self.checkpoint = shards.open_lazily(path, None)

    def pieces(self, name: str) -> Iterator[Tensor]:
        return shards.read_by_rows(_weights(self.checkpoint)[name])


def _weights(checkpoint: Any) -> Mapping[str, Any]:
    """A Trainer's `state_dict`, or else a file's tensors by their dotted paths, as in Fabric's checkpoints."""
    if isinstance(checkpoint, Mapping) and isinstance(checkpoint.get("state_dict"), Mapping):
        return checkpoint["state_dict"]
    found = {}
    for key, value in checkpoint.items() if isinstance(checkpoint, Mapping) else ():
        if isinstance(value, Tensor):
            found[str(key)] = value
        elif isinstance(value, Mapping) and "param_groups" not in value:
            found.update({f"{key}.{name}": item for name, item in value.items()})
    return found


def _header(weights: Mapping[str, Tensor], prefix: str) -> bytes:
    """The safetensors library writes only from tensors that are all in memory, so its header is put together here."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in weights.items():
        if tensor.dtype not in _DTYPES or tensor.layout is not torch.strided:
            raise ValueError(f"safetensors cannot hold {name}, a {tensor.layout} tensor of {tensor.dtype}.")
        span = [offset, offset := offset + tensor.nbytes]
        entries[name.removeprefix(prefix)] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": span,
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _chosen(checkpoint: Any, prefix: str) -> dict[str, Tensor]:
    """Stand-ins for the tensors to export. The widest come first, which keeps each aligned to its element size."""
    tensors = {name: it for name, it in _weights(checkpoint).items() if isinstance(it, Tensor)}
    if not tensors:
        raise ValueError("the checkpoint holds no weights. For one of DeepSpeed's, convert it to one file first.")
    names = sorted((name for name in tensors if name.startswith(prefix)), key=lambda it: -tensors[it].element_size())
    if not names:
        starts = dict.fromkeys(".".join(name.split(".")[:-1][:2]) + "." for name in tensors)
        raise ValueError(f"no weight's name starts with {prefix!r}. They start with {', '.join(list(starts)[:8])}")
    return {
        name: tensors[name].to("meta") if tensors[name].layout is torch.strided else tensors[name] for name in names
    }


def _write(source: _File | _Folder, weights: Mapping[str, Tensor], prefix: str, file: IO[bytes]) -> None:
    file.write(_header(weights, prefix))
    total = sum(it.nbytes for it in weights.values())
    with tqdm(total=total, unit="B", unit_scale=True, delay=2, leave=False, disable=None) as bar:
        for name in weights:
            for piece in source.pieces(name):
                file.write(piece.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
                bar.update(piece.nbytes)
                del piece  # before the next one is read


@contextlib.contextmanager
def _opened(path: str) -> Iterator[_File | _Folder]:
    if folder := shards.find_folder(path):
        yield _Folder(folder)
    elif not files.exists(path) or files.is_dir(path):
        raise FileNotFoundError(f"there is no checkpoint at {path!r}.")
    elif files.is_local(path):
        yield _File(files.local_path(path))
    else:
        with files.open_file(path) as remote, tempfile.NamedTemporaryFile() as copy:
            shutil.copyfileobj(remote, copy)
            copy.flush()
            yield _File(copy.name)


def main(arguments: list[str]) -> int:
    """Export one checkpoint. The status is 1 if that fails, and no file is then left."""
    parser = argparse.ArgumentParser(prog="fulmen export", description="Write a checkpoint's weights as safetensors.")
    parser.add_argument("checkpoint", help="a checkpoint file, or a folder of shards")
    parser.add_argument("output", help="the file to write, such as model/model.safetensors")
    parser.add_argument("--prefix", default="", help="export only the weights below this name, and take it off theirs")
    options = parser.parse_args(arguments)
    prefix = options.prefix and options.prefix.removesuffix(".") + "."
    try:
        if not options.output.endswith(".safetensors"):
            raise ValueError(f"the output {options.output!r} must end in .safetensors.")
        with _opened(options.checkpoint) as source:
            weights = _chosen(source.checkpoint, prefix)
            with files.atomic_write(options.output) as file:
                _write(source, weights, prefix, file)
    except Exception as error:  # a damaged file can raise nearly anything
        print(f"fulmen export: {error}", file=sys.stderr)
        return 1
    print(f"Wrote {len(weights)} tensors to {options.output}.")
    if left_out := source.checkpoint.get(frozen.KEY):
        print(f"The checkpoint was saved without its {len(left_out)} frozen weights, so the export lacks them too.")
    return 0
