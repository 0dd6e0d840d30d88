"""Showing the model's layers when a fit starts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fulmen.core.callback import Callback
from fulmen.utilities import model_summary as tables
from fulmen.utilities.imports import require
from fulmen.utilities.overrides import accepts
from fulmen.utilities.rank_zero import log

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer


class ModelSummary(Callback):
    """Prints the layers down to `max_depth`: 0 for none, -1 for all. Further keywords go to `summarize`."""

    def __init__(self, max_depth: int = 1, **summarize_kwargs: Any) -> None:
        self._max_depth = max_depth
        self._summarize_kwargs = summarize_kwargs

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._max_depth:
            return
        summary = self._summary(trainer, pl_module)  # on every rank, since a sharded forward pass communicates
        if trainer.is_global_zero:
            arguments = [summary._get_summary_data(), *summary._totals()]
            while not accepts(self.summarize, len(arguments)):  # older overrides take fewer totals
                arguments.pop()
            self.summarize(*arguments, **getattr(self, "_summarize_kwargs", {}))  # type: ignore[arg-type]

    def _summary(self, trainer: Trainer, pl_module: LightningModule) -> tables.ModelSummary:
        return tables.summarize(pl_module, self._max_depth)

    @staticmethod
    def summarize(
        summary_data: tables.Columns,
        total_parameters: int,
        trainable_parameters: int,
        model_size: float,
        total_training_modes: dict[str, int] | None = None,
        total_flops: int = 0,
        **summarize_kwargs: Any,
    ) -> None:
        """Show the table. Override this to send it elsewhere."""
        totals = total_parameters, trainable_parameters, model_size, total_training_modes, total_flops
        log.info("\n%s", tables._format_summary_table(*totals, *summary_data))


class RichModelSummary(ModelSummary):
    """`ModelSummary` drawn with Rich. `header_style` sets the style of the column titles."""

    def __init__(self, max_depth: int = 1, **summarize_kwargs: Any) -> None:
        require("rich", extra="rich")
        super().__init__(max_depth, **summarize_kwargs)

    @staticmethod
    def summarize(
        summary_data: tables.Columns,
        total_parameters: int,
        trainable_parameters: int,
        model_size: float,
        total_training_modes: dict[str, int] | None = None,
        total_flops: int = 0,
        **summarize_kwargs: Any,
    ) -> None:
        from rich import get_console
        from rich.table import Table
        from rich.text import Text  # a plain string would be read as markup

        columns = {title: cells for title, cells in summary_data if total_flops or title != "FLOPs"}
        table = Table(header_style=summarize_kwargs.get("header_style", "bold magenta"))
        for title in columns:
            table.add_column(Text(title), justify="left" if title in ("Name", "Type", "Mode") else "right")
        for row in zip(*columns.values(), strict=True):
            table.add_row(*map(Text, row))
        totals = total_parameters, trainable_parameters, model_size, total_training_modes, total_flops
        get_console().print(table)
        for label, value in tables.summary_footer(*totals).items():
            get_console().print(Text.assemble((label, "bold"), f": {value}"))
