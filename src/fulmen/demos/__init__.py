"""Tiny models and random data, for tests and bug reports."""

from fulmen.demos.boring_classes import BoringDataModule, BoringModel, DemoModel

__all__ = ["BoringDataModule", "BoringModel", "DemoModel"]
