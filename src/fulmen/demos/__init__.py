"""Tiny models and random data, for tests and bug reports."""

from typing import TYPE_CHECKING

from fulmen.demos.boring_classes import BoringDataModule, BoringModel, DemoModel
from fulmen.names.paths import names_of_lightning

__all__ = ["BoringDataModule", "BoringModel", "DemoModel"]


if not TYPE_CHECKING:
    __getattr__ = names_of_lightning(__name__)
