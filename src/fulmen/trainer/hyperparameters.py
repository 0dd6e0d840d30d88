"""What a run does with the hyperparameters of the module and the data module before it begins."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fulmen.core.hparams import note_constructors_changes
from fulmen.storage.interpolations import logged_form
from fulmen.utilities.exceptions import BadSetupError
from fulmen.utilities.parsing import clean_namespace

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def drop_unpicklable_hyperparameters(module: Any) -> None:
    note_constructors_changes(module)
    if isinstance(module.hparams, dict):
        clean_namespace(module.hparams)


def log_hyperparameters(trainer: Trainer) -> None:
    """Give the loggers the hyperparameters of the module and the data module, and the module's graph."""
    if not trainer.loggers:
        return
    owners = [it for it in (trainer.lightning_module, trainer.datamodule) if getattr(it, "_log_hyperparams", False)]
    hparams = logged_form(owners[0].hparams_initial) if owners else None
    if len(owners) == 2:
        ours, theirs = dict(hparams), dict(logged_form(owners[1].hparams_initial))  # type: ignore[arg-type]
        shared = sorted((ours.keys() & theirs.keys()) - {"_class_path"})
        if clashes := [name for name in shared if not _agree(ours[name], theirs[name])]:
            raise BadSetupError(
                f"The module and the data module have different values for the hyperparameters {clashes}. Rename"
                " them, or call `save_hyperparameters(logger=False)` in one of the two."
            )
        hparams = ours | theirs
    if hparams is not None and "_class_path" in hparams:
        hparams = {name: value for name, value in hparams.items() if name != "_class_path"}
    for logger in trainer.loggers:
        if hparams is not None and trainer.enable_autolog_hparams:
            logger.log_hyperparams(hparams)
        logger.log_graph(trainer.lightning_module)
        logger.save()


def _agree(first: Any, second: Any) -> bool:
    same = first is second or (type(first) is type(second) and first == second)
    return bool(same.all() if hasattr(same, "all") else same)
