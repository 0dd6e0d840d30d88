"""What `global_batch_size` cannot keep its promise with. Each is refused by name, on any number of processes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NoReturn

import torch
from torch.utils.data import DataLoader

from fulmen.data.combined import CombinedLoader
from fulmen.data.own_state import generators_in
from fulmen.data.samplers import is_map_loader, is_shared_out, reads_its_samplers
from fulmen.trainer.context import RunContext
from fulmen.utilities.exceptions import MisconfigurationException


def refuse(context: RunContext, obstacle: str, for_bits: bool = False) -> NoReturn:
    flags = f"global_batch_size={context.options.global_batch_size}{' with deterministic=True' * for_bits}"
    raise MisconfigurationException(f"{flags} does not work with {obstacle}.")


def batches_in_window(context: RunContext, combined: CombinedLoader) -> int:
    loader, rows = combined.flattened[0], context.options.global_batch_size or 0
    if len(combined.flattened) > 1 or combined.iterables is not loader:
        refuse(context, "several training loaders, or one in a list or a dict. Join the data sets in one loader")
    if not is_map_loader(loader) or not reads_its_samplers(loader):
        refuse(
            context, f"a {_kind(loader)}, whose batches cannot be dealt out. Use a DataLoader over a map-style data set"
        )
    if is_shared_out(loader):
        refuse(context, "a sampler that shares the data out by itself. Leave that sampler out")
    size = getattr(loader.batch_sampler, "batch_size", None)
    if type(size) is not int:
        refuse(context, "a loader that has no batch size. Give it `batch_size`, or a batch sampler that has one")
    if rows % size:
        refuse(context, f"batches of {size} rows. Make it a multiple, such as {max(rows // size, 1) * size}")
    if context.options.keeps_bits and (owned := generators_in(loader.dataset, loader.collate_fn)):
        kind = type(next(iter(owned.values()))).__name__
        refuse(
            context, f"a data set that has a {kind} of its own. Draw from torch's, NumPy's or Python's global one", True
        )
    return rows // size


def _kind(loader: object) -> str:
    return (
        f"{type(loader).__name__} over a {type(loader.dataset).__name__}"
        if isinstance(loader, DataLoader)
        else type(loader).__name__
    )


def check_module(context: RunContext) -> None:
    """Once the strategy has set the module up."""
    strategy, module = context.strategy, context.hooks.module
    is_synced = any(isinstance(it, torch.nn.SyncBatchNorm) for it in module.modules())
    if is_synced or getattr(strategy, "_layer_sync", None) is not None:
        refuse(context, "synced batch norm, whose statistics depend on the number of processes. Leave one of them out")
    if any(
        hasattr(it, "going_to_accumulate_grad_batches") and any(n != 1 for n in it.scheduling.values())
        for it in context.settings.callbacks
    ):
        refuse(context, "a schedule of accumulation. Leave one of the two out")
    if not context.options.use_distributed_sampler and strategy.world_size > 1:
        refuse(context, "use_distributed_sampler=False, since it shares the data out. Leave that out")
    if context.options.keeps_bits and (obstacle := next(_obstacles_to_bits(context), None)):
        refuse(context, f"{obstacle}. Without deterministic=True, the weights agree up to rounding", True)


def _obstacles_to_bits(context: RunContext) -> Iterator[str]:
    strategy = context.strategy
    if strategy.communicates_in_forward or strategy.wraps_in_place:
        yield f"{type(strategy).__name__} when it shards the weights or has a static graph"
    if getattr(strategy, "_ddp_comm_hook", None) is not None:
        yield "a `ddp_comm_hook`"
    if context.options.micro_batch_size == "auto":
        yield "micro_batch_size='auto', under which ranks may split their batches differently"
    for name, layer in context.hooks.module.named_modules():
        if getattr(layer, "sparse", False) is True:
            yield f"the sparse gradients of `{name}`"
