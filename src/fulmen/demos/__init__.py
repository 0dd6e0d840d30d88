"""Tiny models and random data, for tests and bug reports."""

from typing import TYPE_CHECKING

from fulmen.compat.paths import names_of_lightning
from fulmen.demos.boring_classes import BoringDataModule, BoringModel, DemoModel

__all__ = ["BoringDataModule", "BoringModel", "DemoModel"]


if not TYPE_CHECKING:
    __getattr__ = names_of_lightning(__name__)
