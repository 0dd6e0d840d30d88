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

from fulmen.command.export_peft import Adapted, SeveralModelsError, holds_adapters
from fulmen.runtime import adapters, frozen
from fulmen.storage import files, serialization, shards

_SUFFIX = ".safetensors"
_GIVE_CONFIG = "Write them with `LoraConfig(...).save_pretrained(DIR)`, and give DIR as --adapter-config."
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


def _header(weights: Mapping[str, Tensor], names: Mapping[str, str]) -> bytes:
    """The safetensors library writes only from tensors that are all in memory, so its header is put together here."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in weights.items():
        if tensor.dtype not in _DTYPES or tensor.layout is not torch.strided:
            raise ValueError(f"safetensors cannot hold {name}, a {tensor.layout} tensor of {tensor.dtype}.")
        span = [offset, offset := offset + tensor.nbytes]
        entries[names[name]] = {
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


def _write(source: _File | _Folder, weights: Mapping[str, Tensor], names: Mapping[str, str], file: IO[bytes]) -> None:
    file.write(_header(weights, names))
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


def _export(source: _File | _Folder, options: argparse.Namespace) -> Iterator[str]:
    """Write the files, and yield what the user is told of them."""
    prefix, output = options.prefix and options.prefix.removesuffix(".") + ".", options.output
    weights, is_file = _chosen(source.checkpoint, prefix), output.endswith(_SUFFIX)

    def write(path: str, names: Mapping[str, str]) -> None:
        with files.atomic_write(path) as file:
            _write(source, {key: it for key, it in weights.items() if key in names}, names, file)

    try:
        adapted = Adapted.find(source.checkpoint, weights, options.adapter_config)
    except SeveralModelsError:
        if not is_file:
            raise
        adapted = None
    if adapted is None and (options.merge or options.base or not is_file):
        if holds_adapters(weights):
            raise ValueError(f"the checkpoint lacks its adapter's settings. {_GIVE_CONFIG}")
        rule = "--merge and --base need one" if is_file else f"the output {output!r} must end in {_SUFFIX}"
        raise ValueError(f"the checkpoint holds no peft model, and {rule}.")
    if adapted is not None and options.merge and is_file:
        raise ValueError(f"--merge writes a folder, so the output {output!r} must not end in {_SUFFIX}.")
    if is_file:
        write(output, {key: key.removeprefix(prefix) for key in weights})
        yield f"Wrote {len(weights)} tensors to {output}."
    if is_file and (left_out := [key for key in source.checkpoint.get(frozen.KEY) or () if key.startswith(prefix)]):
        yield (
            f"The checkpoint was saved without its {len(left_out)} frozen weights, so that file lacks them too. Build"
            " the module on the same base, and call `load_state_dict(load_file(path), strict=False)`."
        )
    if adapted is not None:
        folder = f"{output.removesuffix(_SUFFIX)}-adapter" if is_file else output
        yield (adapted.merge if options.merge else adapted.export)(folder, write, options.base)
    elif holds_adapters(weights):
        is_described = adapters.KEY in source.checkpoint.get("fulmen", {})
        advice = "--prefix to choose one of its models." if is_described else f"its settings. {_GIVE_CONFIG}"
        yield f"They load only into the module that was trained, on its base. A folder for peft needs {advice}"


def main(arguments: list[str]) -> int:
    """Export one checkpoint. The status is 1 if that fails, and no file is then left half written."""
    parser = argparse.ArgumentParser(prog="fulmen export", description="Write a checkpoint's weights as safetensors.")
    add = parser.add_argument
    add("checkpoint", help="a checkpoint file, or a folder of shards")
    add("output", help="the file to write, such as model/model.safetensors; or for a peft model, a folder")
    add("--prefix", default="", help="export only the weights below this name, and take it off theirs")
    add("--merge", action="store_true", help="merge a peft adapter into its base, as a folder that transformers loads")
    add("--base", metavar="NAME", help="the folder or Hub name of the adapter's base (default: the one it names)")
    add("--adapter-config", metavar="FILE", help="peft's adapter_config.json, for a checkpoint that lacks its contents")
    options = parser.parse_args(arguments)
    try:
        with _opened(options.checkpoint) as source:
            for line in _export(source, options):
                print(line)
    except BrokenPipeError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        print(f"fulmen export: {error}", file=sys.stderr)
        return 1
    return 0
