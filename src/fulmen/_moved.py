"""Modules that a release had under another path. Programs import them there, and pickles name their classes there."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and the modules that hold its names today. All paths are below `fulmen`.
HOMES = {
    "core.metric_sync": ["metrics.sync", "metrics.objects"],
    "core.metrics": ["metrics.store", "metrics.objects"],
    "data.host": [],
    "runtime.checkpoint_io": ["storage.checkpoint_io"],
    "runtime.control": ["runtime.ranks.control"],
    "runtime.flags": ["runtime.ranks.flags"],
    "runtime.lifeline": ["runtime.ranks.lifeline"],
    "runtime.shards": ["storage.shards"],
    "runtime.shutdown": ["runtime.ranks.shutdown"],
    "runtime.watchdog": ["runtime.ranks.records", "runtime.ranks.watchdog"],
    "trainer.alignment": ["trainer.loops.alignment"],
    "trainer.checkpoints": ["trainer.resuming.checkpoints"],
    "trainer.epoch_loop": ["trainer.loops.epoch"],
    "trainer.evaluation": ["trainer.loops.evaluation"],
    "trainer.fit_loop": ["trainer.loops.fit"],
    "trainer.locate": ["trainer.resuming.locate"],
    "trainer.loop": ["trainer.loops.base"],
    "trainer.loop_state": ["trainer.resuming.loop_state"],
    "trainer.optimization": ["trainer.step.train_step"],
    "trainer.position": ["trainer.resuming.position"],
    "trainer.prediction": ["trainer.loops.prediction"],
    "trainer.reports": ["metrics.reports", "trainer.hyperparameters"],
    "trainer.resume": ["trainer.resuming.resume"],
    "trainer.sources": ["trainer.loops.sources"],
    "trainer.stock": [],
    "utilities.dialect": ["dialect"],
    "utilities.files": ["storage.files"],
    "utilities.hparams_files": ["storage.hparams_files"],
    "utilities.optimizers": ["_torch"],
    "utilities.pickling": ["storage.pickling"],
}
# Classes that a pickled Trainer names, by their old module: the old name, and today's.
RENAMED = {"trainer.optimization": {"Optimization": "TrainStep"}}


class _Finder:
    """Stands last on `sys.meta_path`, so it is asked only for a module that has no file."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        root, _, old = fullname.partition(".")
        return ModuleSpec(fullname, self) if root == "fulmen" and old in HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """A plain module will do."""

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("fulmen.")
        for home in HOMES[old]:
            names = vars(importlib.import_module(f"fulmen.{home}"))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})
        vars(module).update({name: getattr(module, new) for name, new in RENAMED.get(old, {}).items()})


def serve_old_paths() -> None:
    sys.meta_path.append(_Finder())
