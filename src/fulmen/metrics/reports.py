"""Handing logged values to callbacks, the progress bar and the loggers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fulmen.metrics.store import MetricStore, put
from fulmen.metrics.sync import sync_epoch
from fulmen.utilities.apply_func import read_scalars

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class Reports:
    """The latest value of each logged name. It is brought up to date when it is read, not on every step."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.clear()

    def clear(self) -> None:
        self.for_callbacks: dict[str, Any] = {}
        self.for_bar: dict[str, Any] = {}
        self.logged: dict[str, Any] = {}

    def all(self) -> list[dict[str, Any]]:
        return [self.for_callbacks, self.for_bar, self.logged]

    def publish(self) -> dict[str, Any]:
        """Take in the running loop's values, and return those that are meant for the loggers."""
        store, row = self.trainer._store, {}  # type: ignore[var-annotated]
        for entry, name, value in () if store is None else store.values():
            if store.training or not store.in_steps:  # type: ignore[union-attr]
                put(self.for_callbacks, entry, entry.name + entry.suffix, value)
                put(self.for_callbacks, entry, name, value)
            if entry.options.prog_bar:
                put(self.for_bar, entry, name, value)
            if entry.options.logger:
                put(row, entry, name, value)
        self.logged.update(row)
        return row

    def end_steps(self, store: MetricStore) -> None:
        """Switch readers from step values to the epoch's."""
        if store.in_steps:
            self.publish()
        store.in_steps, store.batch = False, None
        self.settle(store)

    def settle(self, store: MetricStore) -> None:
        """Combine the ranks' epoch values now, at a point that all pass, so that reading them never communicates."""
        if store.distributed:
            sync_epoch(store, self.trainer.strategy)

    def write(self, row: dict[str, Any], step: int | None = None, default_step: int | None = None) -> None:
        """Send a row to the loggers. Without `step`, it gets the epoch, and a logged "step" chooses its position."""
        trainer = self.trainer
        if not row or not trainer.loggers:
            return
        numbers = read_scalars(row)
        if step is None and "step" in numbers:
            step = int(numbers.pop("step"))
        elif step is None:
            numbers.setdefault("epoch", trainer.current_epoch)
            step = trainer.progress.logger_step if default_step is None else default_step
        for logger in trainer.loggers:
            logger.log_metrics(metrics=numbers, step=step)

    def flush(self) -> None:
        for logger in self.trainer.loggers:
            logger.save()


def log_hyperparameters(trainer: Trainer) -> None:
    """Give the loggers the hyperparameters of the module and the data module, and the module's graph."""
    if not trainer.loggers:
        return
    owners = [it for it in (trainer.lightning_module, trainer.datamodule) if getattr(it, "_log_hyperparams", False)]
    hparams = owners[0].hparams_initial if owners else None
    if len(owners) == 2:
        ours, theirs = dict(hparams), dict(owners[1].hparams_initial)  # type: ignore[arg-type]
        shared = sorted((ours.keys() & theirs.keys()) - {"_class_path"})
        if clashes := [name for name in shared if not _agree(ours[name], theirs[name])]:
            raise RuntimeError(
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


def results_table(results: list[dict[str, Any]], stage: str) -> str:
    """The results of validate or test: a row for each metric, a column for each loader."""
    columns = [{name.split("/dataloader_idx_")[0]: value for name, value in result.items()} for result in results]
    names = sorted({name for column in columns for name in column})
    rows = [[f"{stage.capitalize()} metric", *(f"DataLoader {index}" for index in range(len(columns)))]]
    rows += [[name, *(str(column.get(name, "")) for column in columns)] for name in names]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
