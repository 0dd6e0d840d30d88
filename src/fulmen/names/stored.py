"""Classes that the pickles of earlier releases name under a module which is gone. Only unpickling needs these paths."""

import importlib
from typing import Any

# By old path, today's. All paths are below `fulmen`.
MOVED = {
    "core.metrics.MetricStore": "metrics.store.MetricStore",
    "runtime.checkpoint_io.AsyncCheckpointIO": "storage.checkpoint_io.AsyncCheckpointIO",
    "runtime.checkpoint_io.TorchCheckpointIO": "storage.checkpoint_io.TorchCheckpointIO",
    "runtime.checkpoint_io.WrappingCheckpointIO": "storage.checkpoint_io.WrappingCheckpointIO",
    "runtime.flags.Flags": "runtime.ranks.flags.Flags",
    "trainer.epoch_loop.TrainingEpochLoop": "trainer.loops.epoch.TrainingEpochLoop",
    "trainer.evaluation.EvaluationLoop": "trainer.loops.evaluation.EvaluationLoop",
    "trainer.fit_loop.FitLoop": "trainer.loops.fit.FitLoop",
    "trainer.optimization.Optimization": "trainer.step.train_step.TrainStep",
    "trainer.prediction.PredictionLoop": "trainer.loops.prediction.PredictionLoop",
    "trainer.reports.Reports": "metrics.reports.Reports",
    "trainer.resuming.current_run.CurrentRun": "trainer.runs.current_run.CurrentRun",
    "trainer.resuming.identity.Identity": "trainer.runs.identity.Identity",
    "trainer.sources.DataSource": "trainer.loops.sources.DataSource",
    "utilities.dialect.Dialect": "dialect.Dialect",
}


def is_old_module(module: str) -> bool:
    """Whether stored pickles name a class in this module, or in one below it."""
    return any(f"fulmen.{path}".startswith(f"{module}.") for path in MOVED)


def find_class(module: str, name: str) -> Any:
    if (path := MOVED.get(f"{module}.{name}".removeprefix("fulmen."))) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, name = f"fulmen.{path}".rpartition(".")
    return getattr(importlib.import_module(home), name)
