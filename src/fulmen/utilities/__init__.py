"""Helpers that the rest of fulmen builds on."""

from typing import TYPE_CHECKING

from fulmen.names.paths import names_of_lightning
from fulmen.utilities.apply_func import apply_to_collection, move_data_to_device
from fulmen.utilities.enums import GradClipAlgorithmType, LightningEnum
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.overrides import is_overridden
from fulmen.utilities.parsing import AttributeDict, is_picklable
from fulmen.utilities.rank_zero import (
    rank_zero_debug,
    rank_zero_deprecation,
    rank_zero_info,
    rank_zero_only,
    rank_zero_warn,
)
from fulmen.utilities.seed import isolate_rng
from fulmen.utilities.warnings import disable_possible_user_warnings

__all__ = [
    "AttributeDict",
    "GradClipAlgorithmType",
    "LightningEnum",
    "MisconfigurationException",
    "apply_to_collection",
    "disable_possible_user_warnings",
    "is_overridden",
    "is_picklable",
    "isolate_rng",
    "move_data_to_device",
    "rank_zero_debug",
    "rank_zero_deprecation",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
]


if TYPE_CHECKING:
    from fulmen.pytorch.utilities import *  # noqa: F403
else:
    __getattr__ = names_of_lightning(__name__)
