"""torch's private names, each behind a plain one.

All are looked up on use, so a name that torch drops breaks only the feature that needs it. None of torch's slow modules
is imported until a function needs one.
"""

import contextlib
import itertools
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, TypeGuard

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer

# Modules


def is_batch_norm(module: Any) -> TypeGuard[torch.nn.BatchNorm1d]:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def tensor_tables(module: Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts in which a module holds its own parameters and buffers. Writing to them runs no checks."""
    return module._parameters, module._buffers


def child_table(module: Module) -> dict[str, Any]:
    """The dict in which a module holds its children."""
    return module._modules


def convert_tensors(module: Module, convert: Callable[[Any], Any]) -> Module:
    """Replace each parameter and buffer, as `module.to` does."""
    return module._apply(convert)


def reset_method(module: Module) -> Callable[[], None] | None:
    """The method that initialises a layer's weights. Attention and transformer layers keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def pruned_names(module: Module) -> list[str]:
    """The names of a layer's own tensors that `torch.nn.utils.prune` masks."""
    from torch.nn.utils.prune import BasePruningMethod

    return [hook._tensor_name for hook in module._forward_pre_hooks.values() if isinstance(hook, BasePruningMethod)]


def state_metadata(state: Mapping[str, Any]) -> Any:
    """The layers' version numbers that a module's state dict carries, or None."""
    return getattr(state, "_metadata", None)


def set_state_metadata(state: Any, metadata: Any) -> None:
    state._metadata = metadata


def device_index(device: Any) -> int:
    return torch._utils._get_device_index(device)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call this once the pass is over."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# torch.compile

COMPILED_CHILD = "_orig_mod"  # the level that compiling a module adds to the keys of its state dict


def is_compiled(value: Any) -> bool:
    """Whether this is what `torch.compile` returns for a module."""
    return isinstance(value, getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ()))


def uncompiled(value: Any) -> Any:
    """The module inside a compiled one; anything else as it is."""
    return value._orig_mod if is_compiled(value) else value


def is_compiled_function(value: Any) -> bool:
    return hasattr(value, "_torchdynamo_orig_callable")


def break_graph() -> None:
    """While the compiler traces: end its graph here."""
    torch._dynamo.graph_break()


def never_compile(function: Callable[..., Any]) -> None:
    """Like `torch.compiler.disable`, but that imports the compiler, which takes longer than importing torch."""
    with contextlib.suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


# Optimizers


def steps_plainly(optimizer: Any) -> bool:
    """Whether an optimizer's `step` is its class's and has no hooks. A scheduler's patch only notes the call."""
    patch, shared = optimizer.__dict__.get("step"), sys.modules[Optimizer.__module__]
    return not (
        (patch is not None and not hasattr(patch, "_wrapped_by_lr_sched"))
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or shared._global_optimizer_pre_hooks
        or shared._global_optimizer_post_hooks
    )


def note_optimizer_step(optimizer: Any) -> None:
    """Tell a scheduler that the optimizer has stepped, where that was done without its `step`."""
    optimizer._opt_called = True


def has_gradient_hooks(parameters: Iterable[torch.Tensor]) -> bool:
    for parameter in parameters:  # noqa: SIM110, as a generator would take longer
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return True
    return False


def inner_schedulers(scheduler: Any) -> list[Any]:
    """The schedulers that a `SequentialLR` or a `ChainedScheduler` is made of."""
    return getattr(scheduler, "_schedulers", [])


def is_unscaled(scaler: Any, optimizer: Optimizer) -> bool:
    """Whether anybody has called the scaler's `unscale_` or `step` for this optimizer since its last `update`."""
    return scaler._per_optimizer_states[id(optimizer)]["stage"].name != "READY"


def unscale_tensors(scaler: Any, optimizer: Optimizer, gradients: list[torch.Tensor]) -> torch.Tensor:
    """`scaler.unscale_(optimizer)`, on these tensors in place of its gradients.

    Returns the tensor from which the scaler will read whether one overflowed, so that the caller can add to it.
    """
    if any(gradient.dtype == torch.float16 for gradient in gradients):
        raise ValueError("Loss scaling needs float32 parameters, and these are float16. Use precision='16-true'.")
    inverse, overflowed = scaler._scale.double().reciprocal().float(), torch.zeros_like(scaler._scale)
    for device, dtype in dict.fromkeys((gradient.device, gradient.dtype) for gradient in gradients):
        alike = [it._values() if it.is_sparse else it for it in gradients if (it.device, it.dtype) == (device, dtype)]
        found = torch.zeros_like(overflowed, device=device)
        # This copy blocks. The scaler's own does not, so the host could read it before it has arrived.
        torch._amp_foreach_non_finite_check_and_unscale_(alike, found, inverse.to(device))
        overflowed += found.to(overflowed.device)
    state = scaler._per_optimizer_states[id(optimizer)]
    state.update(found_inf_per_device={overflowed.device: overflowed}, stage=torch.amp.grad_scaler.OptState.UNSCALED)
    return overflowed


# Data loaders


def index_source(iterator: Any) -> Callable[[], Any] | None:
    """The function from which a DataLoader's iterator takes each batch's indices, or None for another iterator."""
    return getattr(iterator, "_next_index", None)


@contextlib.contextmanager
def outside_worker() -> Iterator[None]:
    """Within the block, `get_worker_info` says that this is no DataLoader's worker."""
    worker: Any = torch.utils.data._utils.worker
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info


def has_running_workers(loader: Any) -> bool:
    """Whether a DataLoader keeps persistent workers from an earlier pass."""
    return hasattr(getattr(loader, "_iterator", None), "_shutdown_workers")


def stop_workers(loader: Any) -> None:
    """End a loader's persistent workers, if any run. Left to the garbage collector, each would take seconds."""
    if has_running_workers(loader):
        loader._iterator._shutdown_workers()
        loader._iterator = None


def before_each_pass(callback: Callable[[Any], Any]) -> None:
    """In a DataLoader's worker: call this as each pass begins, which is when the worker makes a new fetcher.

    It gets the function that loads a map-style batch, and returns the one to use. For a stream it gets None.
    """
    kinds: Any = torch.utils.data.dataloader._DatasetKind
    create_fetcher, own_dataset = kinds.create_fetcher, getattr(torch.utils.data.get_worker_info(), "dataset", None)

    def begin_pass(kind: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if dataset is own_dataset and kind != kinds.Map:
            callback(None)  # first, since making the fetcher calls the stream's `__iter__`
        fetcher = create_fetcher(kind, dataset, *args, **kwargs)
        if dataset is own_dataset and kind == kinds.Map:
            fetcher.fetch = callback(fetcher.fetch)
        return fetcher

    kinds.create_fetcher = staticmethod(begin_pass)


def after_worker_signal_setup(callback: Callable[[], None]) -> None:
    """In a new process: if it becomes a DataLoader's worker, call this once torch has set its signal handlers."""
    handling: Any = torch.utils.data._utils.signal_handling
    set_handlers = handling._set_worker_signal_handlers

    def set_both() -> None:
        set_handlers()
        callback()

    handling._set_worker_signal_handlers = set_both


class _Rest:
    """A sampler without its first indices."""

    def __init__(self, sampler: Any, skipped: int) -> None:
        self.sampler, self.skipped = sampler, skipped

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self.skipped, None)


@contextlib.contextmanager
def skipping_batches(loader: Any, count: int) -> Iterator[None]:
    """A pass that begins in the block leaves out its first batches, whose indices are drawn but sent to no worker."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = vars(loader)[name]
    vars(loader)[name] = _Rest(sampler, count)
    if has_running_workers(loader):
        loader._iterator._index_sampler = vars(loader)[name]
    try:
        yield
    finally:
        vars(loader)[name] = sampler
        if has_running_workers(loader):
            loader._iterator._index_sampler = sampler


# Several processes


def is_dtensor(value: Any) -> bool:
    """Whether this is a tensor spread over ranks. There are none until torch's (slow) module is imported."""
    return has_dtensor((value,))


def has_dtensor(values: Iterable[Any]) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and any(issubclass(it, kind) for it in set(map(type, values)))


def default_store() -> Any:
    """The key-value store through which the ranks met."""
    return dist.distributed_c10d._get_default_store()


def collectives_issued() -> Iterator[tuple[Any, str, int]]:
    """Each process group that counts its collectives, as gloo and NCCL do, with its name and its count."""
    names: dict[Any, Any] = dist.distributed_c10d._world.pg_names
    for group, name in list(names.items()):
        with contextlib.suppress(RuntimeError, AttributeError):
            yield group, name, group._get_sequence_number_for_group()


def gloo_collective_totals() -> dict[str, int]:
    """How many collectives each gloo group has issued, by its name. Unlike the count above, it leaves out `send` and
    `recv`. It reads torch's flight recorder, which takes milliseconds, and lacks a group that has long been idle.
    """
    with contextlib.suppress(RuntimeError, AttributeError, KeyError):
        c10d: Any = torch._C._distributed_c10d
        entries = pickle.loads(c10d._dump_fr_trace(True, False, False))["entries"]
        return {entry["process_group"][0]: entry["collective_seq_id"] for entry in entries}
    return {}


def broadcast_weights(module: Module) -> None:
    """Give every rank the first one's parameters and buffers, as wrapping the module in DDP would."""
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    named = [*module.named_parameters(), *module.named_buffers()]
    if tensors := [tensor.detach() for name, tensor in named if name not in ignored]:
        dist._broadcast_coalesced(dist.distributed_c10d._get_default_group(), tensors, 250 * 2**20, 0)


def has_stateful_comm_hook(wrapper: Any) -> bool:
    """Whether this is a DDP wrapper with a communication hook that was given more than a process group."""
    states = [state for _, state in getattr(wrapper, "__dict__", {}).get("_comm_hooks", ())]
    return any(state is not None and not isinstance(state, dist.ProcessGroup) for state in states)


def sync_ddp_buffers(wrapper: Any) -> None:
    wrapper._sync_buffers()


def rebuild_ddp_buckets(wrapper: Any) -> None:
    """What DDP's forward does once after the first backward pass: lay the gradients out in the order they came."""
    wrapper.reducer._rebuild_buckets()


def modules_picked_by(policy: Any, root: Module) -> Any:
    """The modules that one of FSDP's policy objects selects, or None if `policy` is no such object."""
    return policy._run_policy(root, set(), {}) if hasattr(policy, "_run_policy") else None


# Files

LAYOUT_LOADER = "_get_layout"  # the function in `torch.serialization` that a pickle calls for a tensor's layout


def rebuilds_tensor_subclass(function: Any) -> bool:
    """Whether this is what a pickle calls for a subclass of Tensor. It calls its own first argument."""
    return _is_named(function, "torch._tensor", "_rebuild_from_type_v2")


def rebuilds_converted_tensor(function: Any) -> bool:
    """Whether this is the function that copies a tensor to another device and dtype."""
    return _is_named(function, "torch._utils", "_rebuild_device_tensor_from_cpu_tensor")


def rebuilds_quantized_tensor(function: Any) -> bool:
    return _is_named(function, "torch._utils", "_rebuild_qtensor")


def _is_named(function: Any, module: str, name: str) -> bool:
    return function is not None and function is getattr(sys.modules.get(module), name, None)


def safe_globals() -> dict[str, Any]:
    """What `torch.load(weights_only=True)` may build, by import path, with what the user has allowed."""
    from torch import _weights_only_unpickler

    return _weights_only_unpickler._get_allowed_globals() | _weights_only_unpickler._get_user_allowed_globals()


def user_safe_globals() -> list[Any]:
    """What the program has passed to `torch.serialization.add_safe_globals`."""
    from torch import _weights_only_unpickler

    return list(_weights_only_unpickler._get_user_allowed_globals().values())


def python_3_name(module: str, name: str) -> tuple[str, str]:
    """Today's path for a global that pickle's protocol 2, which torch writes, names as Python 2 did."""
    module, name = torch._utils.NAME_MAPPING.get((module, name), (module, name))
    return torch._utils.IMPORT_MAPPING.get(module, module), name


def archive_records(file: IO[bytes]) -> list[str] | None:
    """The names inside a file in `torch.save`'s zip format, or None for the format before torch 1.6."""
    return torch._C.PyTorchFileReader(file).get_all_records() if torch.serialization._is_zipfile(file) else None


def fsspec_checkpoint_writer(folder: str) -> Any:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

    return FsspecWriter(folder)


def fsspec_checkpoint_reader(folder: str) -> Any:
    """The reader of torch's distributed checkpoints that also takes remote folders."""
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

    return FsspecReader(folder)
