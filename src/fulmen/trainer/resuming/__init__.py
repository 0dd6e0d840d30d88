"""Checkpoints of a run: putting one together, finding the one that is meant, and going on from it."""
