"""The private names of `torch.compile`. Importing this imports the compiler, which takes as long as torch itself."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch._dynamo


def can_trace_backward() -> bool:
    """Whether a graph may hold a call of `torch.autograd.grad`."""
    return hasattr(torch._dynamo.config, "trace_autograd_ops")


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, RuntimeError):
        return False
    return True


@contextlib.contextmanager
def tracing_settings(counters: Iterable[str], whole_step: bool) -> Iterator[None]:
    """Within the block, the whole numbers whose paths match these patterns are inputs of a graph, not constants."""
    config: Any = torch.compiler.config
    sources = ",".join(filter(None, [config.dynamic_sources, *counters]))
    settings = {"allow_unspec_int_on_nn_module": True}
    if whole_step:
        settings["skip_nnmodule_hook_guards"] = False  # a forward hook that is added during the fit must run
        optional = {"trace_autograd_ops": True, "record_runtime_overhead": False}
        settings |= {name: value for name, value in optional.items() if hasattr(torch._dynamo.config, name)}
    with torch._dynamo.config.patch(settings), config.patch(dynamic_sources=sources):
        yield


def backend_for(backend: Any, mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """What `torch.compile` would hand its graphs to, given these arguments."""
    if backend == "inductor":
        wrapper = torch._TorchCompileInductorWrapper(mode, options, None)
        wrapper.config.setdefault("fallback_random", True)  # dropout then draws the numbers that it draws uncompiled
        wrapper.config.setdefault("size_asserts", False)  # the guards have checked each size already
        return wrapper
    return torch._TorchCompileWrapper(backend, mode, options, None)


def graphs_compiled() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def failed_guards() -> set[str]:
    """The reasons for which any function has been compiled again."""
    return {str(reason) for reasons in torch._dynamo.utils.guard_failures.values() for reason in reasons}


def forget(function: Callable[..., Any]) -> None:
    """Drop a function's graphs, which count towards torch's limit for as long as they are kept."""
    torch._dynamo.eval_frame.remove_from_cache(function)


TRACING_ERRORS = (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit)


def describe_failure(error: BaseException) -> str:
    """Why a function could not be made one graph, and at which line of the program."""
    cause = getattr(error, "inner_exception", None) or error
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return "it was compiled anew too often"
    frames = [it for it in getattr(error, "real_stack", None) or () if not it.filename.startswith(torch.__path__[0])]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{(str(cause).strip() or type(cause).__name__).splitlines()[0].rstrip('.')}{place}"
