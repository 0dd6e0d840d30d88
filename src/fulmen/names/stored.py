"""Classes that the pickles of earlier releases name under a module which is gone. Only unpickling needs these paths."""

import importlib
from typing import Any

# By old path, today's. All paths are below `fulmen`.
MOVED = {
    "runtime.checkpoint_io.AsyncCheckpointIO": "storage.checkpoint_io.AsyncCheckpointIO",
    "runtime.checkpoint_io.TorchCheckpointIO": "storage.checkpoint_io.TorchCheckpointIO",
    "runtime.checkpoint_io.WrappingCheckpointIO": "storage.checkpoint_io.WrappingCheckpointIO",
    "runtime.flags.Flags": "runtime.ranks.flags.Flags",
    "trainer.epoch_loop.TrainingEpochLoop": "trainer.loops.epoch.TrainingEpochLoop",
    "trainer.evaluation.EvaluationLoop": "trainer.loops.evaluation.EvaluationLoop",
    "trainer.fit_loop.FitLoop": "trainer.loops.fit.FitLoop",
    "trainer.prediction.PredictionLoop": "trainer.loops.prediction.PredictionLoop",
}
# Inner parts of a Trainer. `trainer.old_pickles` takes what it needs from their attributes.
GONE = (
    "core.metrics.Entry",
    "core.metrics.MetricStore",
    "core.metrics.Options",
    "trainer.optimization.Optimization",
    "trainer.reports.Reports",
    "trainer.resuming.current_run.CurrentRun",
    "trainer.resuming.identity.Identity",
    "trainer.sources.DataSource",
    "trainer.step.train_step.TrainStep",
    "utilities.dialect.Dialect",
)


class Remains:
    """Holds the attributes of a pickled object whose class is gone."""

    unscale = announce_step = clip = None  # a pickled step names these methods of its own

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments


def is_old_module(module: str) -> bool:
    """Whether stored pickles name a class in this module, or in one below it."""
    return any(f"fulmen.{path}".startswith(f"{module}.") for path in (*MOVED, *GONE))


def find_class(module: str, name: str) -> Any:
    path = f"{module}.{name}".removeprefix("fulmen.")
    if path in GONE:
        return Remains
    if path not in MOVED:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, name = f"fulmen.{MOVED[path]}".rpartition(".")
    return getattr(importlib.import_module(home), name)
