"""DeepSpeed's checkpoint folders. Ours have its layout, and beside that the files of a sharded checkpoint."""

import contextlib
import glob
import os
from collections.abc import Iterator
from typing import Any

import torch

from fulmen.storage import serialization, shards
from fulmen.utilities.imports import require
from fulmen.utilities.types import PathLike

TAG = "checkpoint"
# What an engine adds to the entries of a Trainer's checkpoint.
_ENGINES_KEYS = """module optimizer lr_scheduler buffer_names param_shapes frozen_param_shapes frozen_param_fragments
shared_params data_sampler random_ltd sparse_tensor_module_names skipped_steps global_steps global_samples
dp_world_size mp_world_size ds_config ds_version""".split()  # noqa: SIM905


@contextlib.contextmanager
def _allowing_its_records() -> Iterator[None]:
    """DeepSpeed pickles these few records. Anything else in a file is refused, as in any checkpoint."""
    require("deepspeed", extra="deepspeed")
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    with torch.serialization.safe_globals([DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address]):
        yield


def read_file(path: str, weights_only: bool | None = None) -> Any:
    with _allowing_its_records():
        return serialization.load(path, "cpu", weights_only)


def use_our_files(engine: Any, weights_only: bool | None) -> None:
    """Have an engine check the files that it reads, and run no code from them."""
    engine.checkpoint_engine.load = lambda path, map_location=None: read_file(path, weights_only)


def is_engines_folder(path: PathLike) -> bool:
    return os.path.isfile(os.path.join(path, "latest"))


def ds_checkpoint_dir(checkpoint_dir: PathLike, tag: str | None = None) -> str:
    """The folder, within a checkpoint's, that holds the engine's files."""
    if tag is None and not is_engines_folder(checkpoint_dir):
        raise FileNotFoundError(f"{checkpoint_dir} is no DeepSpeed checkpoint: it has no file named 'latest'.")
    if tag is None:
        with open(os.path.join(checkpoint_dir, "latest")) as file:
            tag = os.path.basename(file.read().strip())
    if not os.path.isdir(folder := os.path.join(checkpoint_dir, tag)):
        raise FileNotFoundError(f"{checkpoint_dir} has no folder for the tag {tag!r}.")
    return folder


def _engines_files(folder: str, pattern: str) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(folder), pattern)))


def read_rest(path: PathLike, weights_only: bool | None, tag: str | None = None) -> dict[str, Any]:
    """All that a checkpoint holds besides the engine's state. Lightning keeps it in the engine's first file."""
    if shards.find_folder(path):
        return shards.open_lazily(path, weights_only)
    state = read_file(_engines_files(ds_checkpoint_dir(path, tag), "*_model_states.pt")[0], weights_only)
    return {key: value for key, value in state.items() if key not in _ENGINES_KEYS}


def whole_weights(path: PathLike, weights_only: bool | None = None, tag: str | None = None) -> dict[str, Any]:
    """A checkpoint's weights, put together from all ranks' parts, in float32 where the optimizer has them so."""
    folder = ds_checkpoint_dir(path, tag)
    first = read_file(_engines_files(folder, "*_model_states.pt")[0], weights_only)
    if not _engines_files(folder, "*_optim_states.pt"):  # without ZeRO, nothing is split
        return first["module"]
    # DeepSpeed's converter would run code from the files, so they must first prove to hold none.
    for file in () if serialization.is_trusted(weights_only) else _engines_files(folder, "*.pt"):
        serialization.verify(file)
        with _allowing_its_records(), open(file, "rb") as opened:
            serialization.check_expansion(opened)
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    trained = get_fp32_state_dict_from_zero_checkpoint(str(path), os.path.basename(folder))
    return {**first["module"], **trained}  # stage 1 keeps frozen weights only in the former


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: PathLike, output_file: PathLike, tag: str | None = None
) -> dict[str, Any]:
    """Write a DeepSpeed checkpoint as one ordinary file without optimizer state, and return its contents."""
    checkpoint = read_rest(checkpoint_dir, None, tag) | {"state_dict": whole_weights(checkpoint_dir, None, tag)}
    checkpoint.pop("optimizer_states", None)
    serialization.save(checkpoint, output_file)
    return checkpoint
