"""`fulmen inspect`: a checkpoint's position, hyperparameters, tensors and integrity."""

import argparse
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fulmen.storage import files, serialization, shards
from fulmen.storage.pickling import Unloaded

_TENSORS_SHOWN = 20
_VALUE_WIDTH = 100


def main(arguments: list[str]) -> int:
    """Describe one file or sharded folder. The status is 1 if it is damaged or unreadable."""
    parser = argparse.ArgumentParser(
        prog="fulmen inspect",
        description="Show what a checkpoint holds, without running code from it.",
        epilog="The exit status is 1 if the file is damaged. See docs/checkpoint-files.md#looking-inside.",
    )
    parser.add_argument("file", help="a checkpoint file or a folder of shards, as a path or URL")
    parser.add_argument("--all", action="store_true", help=f"list every tensor, not the first {_TENSORS_SHOWN}")
    options = parser.parse_args(arguments)
    status = 0
    try:
        folder = shards.find_folder(options.file)
        if folder is None and files.is_local(options.file) and files.is_dir(options.file):
            raise OSError(f"{options.file!r} is a folder, but no sharded checkpoint. Name a checkpoint in it.")
        checked = shards.verify(folder)[1] if folder else serialization.verify(options.file)
        integrity = "intact (all checksums match)" if checked else "unknown (it was saved without full checksums)"
    except serialization.DamagedCheckpointError as error:
        status, integrity = 1, f"DAMAGED. {error}"
    except (OSError, ImportError, ValueError) as error:
        print(f"fulmen inspect: {error}", file=sys.stderr)
        return 1
    print(f"{'File':<11}{options.file}\n{'Integrity':<11}{integrity if integrity.isprintable() else ascii(integrity)}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are about loading, which this is not
            checkpoint = shards.load_outline(folder) if folder else serialization.load_outline(options.file)
    except Exception as error:
        print(f"{'Contents':<11}unreadable" + ("" if status else f" ({error!r})"))
        return 1
    for line in _describe(checkpoint if isinstance(checkpoint, dict) else {"value": checkpoint}, options.all):
        print(line if line.isprintable() else ascii(line))  # text from the file must not drive the terminal
    return status


def _describe(checkpoint: dict[Any, Any], every_tensor: bool) -> Iterator[str]:
    extras = _mapping(checkpoint.get("fulmen"))
    if version := checkpoint.get("pytorch-lightning_version"):
        ours = f", with fulmen's format {_show(extras.get('format'))}" if extras else ""
        yield f"{'Layout':<11}Lightning {_show(version).strip(chr(39))}{ours}"
    if run := _mapping(extras.get("run")):
        yield f"{'Run':<11}{_show(run.get('id')).strip(chr(39))}"
    position = {key: checkpoint[key] for key in ("epoch", "global_step") if key in checkpoint}
    position |= {key: value for key, value in _mapping(extras.get("progress")).items() if key in ("batch", "phase")}
    if isinstance(extras.get("ranks"), list):
        position["processes"] = len(extras["ranks"])
    if position:
        yield f"{'Position':<11}" + ", ".join(f"{key} {_show(value)}" for key, value in position.items())
    yield f"{'Keys':<11}" + ", ".join(map(str, checkpoint))
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        if hparams := _mapping(checkpoint.get(key)):
            yield from ("", key.replace("hyper_", "hyper").replace("_", " ").capitalize())
            yield from (f"  {name}: {_show(value)}" for name, value in hparams.items())

    tensors = dict(_tensors(checkpoint.get("state_dict", checkpoint), "", set()))
    values = sum(tensor.numel() for tensor in tensors.values())
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    yield from ("", f"Tensors: {len(tensors)}, holding {values:,} values in {size / 2**20:,.1f} MiB")
    shown = list(tensors)[: None if every_tensor else _TENSORS_SHOWN]
    width = max(map(len, shown), default=0)
    yield from (f"  {name:<{width}}  {_show(tensors[name])}" for name in shown)
    if len(shown) < len(tensors):
        yield f"  and {len(tensors) - len(shown)} more (--all lists them)"


def _mapping(value: Any) -> Mapping[Any, Any]:
    if type(value).__name__ == "DictConfig":  # reading it the usual way would call its resolvers
        return sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)
    return vars(value) if isinstance(value, argparse.Namespace) else value if isinstance(value, dict) else {}


def _tensors(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, (dict, list, tuple)) and id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(item, f"{name}.{key}" if name else str(key), seen)


def _show(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    text = f"<{value}, not loaded>" if isinstance(value, Unloaded) else " ".join(repr(value).split())
    return text if len(text) <= _VALUE_WIDTH else f"{text[: _VALUE_WIDTH - 3]}..."
