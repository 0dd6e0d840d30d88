"""Settings of the step that do not fit with each other, or with the checkpoint that is resumed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fulmen.trainer.context import RunContext
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.overrides import positional_names

_FOR_ONE_OPTIMIZER = ("weighted_loss", "micro_batch_size", "global_batch_size")


def check_combinations(context: RunContext) -> None:
    options = context.options
    for name in _FOR_ONE_OPTIMIZER:
        if (value := getattr(options, name)) and (obstacle := next(_obstacles(context, name, value), None)):
            raise MisconfigurationException(f"{name}={value!r} does not work with {obstacle}.")
    strategy = context.strategy
    if options.guards_updates and (strategy.holds_gradients or strategy.root_device.type == "xla"):
        raise MisconfigurationException(
            f"on_nonfinite={options.on_nonfinite!r} does not work with {type(strategy).__name__}, which cannot show its"
            " gradients before each update. Leave it out."
        )
    if options.activation_checkpointing and getattr(context.strategy, "strategy_name", None) == "dp":
        raise MisconfigurationException("activation_checkpointing does not work with strategy='dp'. Use 'ddp'.")


def check_optimizer_count(context: RunContext, count: int) -> None:
    for name in _FOR_ONE_OPTIMIZER if count > 1 else ():
        if getattr(context.options, name):
            raise MisconfigurationException(
                f"{name} works with one optimizer, and there are {count}. Use one with several parameter groups."
            )


def changed_features(context: RunContext, ranks: list[dict[str, Any]]) -> list[str]:
    """The settings of the step that differ from those of the run that saved these positions, as reasons."""
    options, saved, reasons = context.options, ranks[context.strategy.global_rank % len(ranks)], []
    if saved["gradients"] and (saved.get("loss_weights") is not None) != options.weighted_loss:
        reasons.append("weighted_loss was changed in the middle of an accumulation window")
    if options.micro_batch_size not in ("auto", size := saved.get("micro_batch_size")):
        reasons.append(f"micro_batch_size was {size}, and is {options.micro_batch_size}")
    return reasons


def _obstacles(context: RunContext, name: str, value: object) -> Iterator[str]:
    module, strategy = context.hooks.module, context.strategy
    kind = type(strategy).__name__
    if not module.automatic_optimization:
        yield "manual optimization. Leave it out, or let the Trainer step the optimizer"
    if module.truncated_bptt_steps:
        yield "`truncated_bptt_steps`. Leave one of the two out"
    owns_gradients = strategy.handles_gradient_accumulation or strategy.holds_gradients
    if owns_gradients or getattr(strategy, "strategy_name", None) == "dp":
        yield f"{kind}, which puts the gradients together by itself. Use strategy='ddp' or 'fsdp'"
    if name != "weighted_loss" and "dataloader_iter" in positional_names(module.training_step):
        yield "a `training_step` that fetches from `dataloader_iter`. Let it take a batch"
    if value == "auto" and strategy.communicates_in_forward:
        yield (
            f"{kind} when parameters are sharded, batch norm is synced or the graph is static: a rank that ran out of"
            " memory would leave the others waiting. Give a number of rows"
        )
    if value == "auto" and getattr(strategy, "_ddp_comm_hook", None) is not None:
        yield "a `ddp_comm_hook`, as gradients are then exchanged outside DDP. Give a number of rows"
    if value == "auto" and strategy.root_device.type == "xla":
        yield "TPUs, where memory runs out only once a whole step is compiled. Give a number of rows"
