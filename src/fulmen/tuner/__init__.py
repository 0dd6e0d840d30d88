"""Searching for a learning rate or a batch size before training."""

from fulmen.tuner.tuning import Tuner

__all__ = ["Tuner"]
