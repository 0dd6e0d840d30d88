"""Saving, loading and checking checkpoint files. The code is in `fulmen.storage`."""

from fulmen.storage.hparams_files import (
    load_hparams_from_tags_csv,
    load_hparams_from_yaml,
    save_hparams_to_tags_csv,
    save_hparams_to_yaml,
)
from fulmen.storage.migrations import FORMAT_VERSION
from fulmen.storage.serialization import DamagedCheckpointError, load, save, verify

__all__ = [
    "FORMAT_VERSION",
    "DamagedCheckpointError",
    "load",
    "load_hparams_from_tags_csv",
    "load_hparams_from_yaml",
    "save",
    "save_hparams_to_tags_csv",
    "save_hparams_to_yaml",
    "verify",
]
