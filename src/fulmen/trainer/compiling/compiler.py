"""Compiling functions for the length of one run, and telling the user how that goes."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fulmen._torch import compiler as dynamo
from fulmen.core.logging import log_queued
from fulmen.trainer.compiling.flag import compile_options, compiles_whole_step
from fulmen.trainer.context import RunContext
from fulmen.utilities.overrides import is_overridden, positional_names
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_COUNTERS = (r".*\.progress\.(global_step|epoch|batch|total_batches)$", r"L\['arguments'\]\[1\]$")
MOST_FIXED_GRAPHS = 6  # torch stops compiling a function at 8


class Compiled:
    """A compiled function. It makes the calls of `self.log` that its graphs have queued, and counts its graphs."""

    def __init__(self, compiler: Compiler, function: Callable[..., Any], name: str, **options: Any) -> None:
        self.compiler, self.uncompiled, self.name, self.options = compiler, function, name, options
        self.compilations, self.reasons = 0, dynamo.failed_guards()
        self.function = compiler.compile(function, **options)
        self._trainable: dict[tuple[int, ...], list[bool]] = {}  # at the latest call, for each of 1.9's optimizers

    def _follow_thaws(self, indices: tuple[Any, ...]) -> None:
        """Older torch keeps a graph when a parameter thaws, and that parameter would never get a gradient."""
        key = tuple(it for it in indices if type(it) is int)
        now = [it.requires_grad for it in self.compiler.context.hooks.module.parameters()]
        if self._trainable.setdefault(key, now) != now:
            self._trainable = {key: now}
            torch.compiler.reset()  # also the graphs of frames below the step

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.compiler.traces_backward and self.name == "`training_step`":
            self._follow_thaws((*args[2:], kwargs.get("optimizer_idx")))
        context, graphs = self.compiler.context, dynamo.graphs_compiled()
        if not self.compilations:
            rank_zero_info(f"Compiling {self.name}. That can take a minute; a restart finds it in torch's cache.")
            self.compilations = 1
            graphs = -1
        outer, context.queued_logs = context.queued_logs, []
        try:
            result = self.function(*args, **kwargs)
            log_queued(context)
        finally:
            context.queued_logs = outer
        if graphs not in (-1, dynamo.graphs_compiled()):
            self._note_compilation()
        return result

    def _note_compilation(self) -> None:
        self.compilations += 1
        known, self.reasons = self.reasons, dynamo.failed_guards()
        if self.compilations == MOST_FIXED_GRAPHS:
            reason = min(self.reasons - known, default="its inputs differ").strip().splitlines()[0]
            rank_zero_warn(
                f"{self.name[0].upper()}{self.name[1:]} keeps being compiled anew, {self.compilations} times so far."
                f" The latest reason: {re.sub(r'^[- 0-9/_]*: *', '', reason)}. Pad batches to a few shapes, and keep"
                " numbers that change in tensors."
            )
            self.compiler.let_shapes_vary()


class Compiler:
    """`context.compiler`. It lasts for one run."""

    errors, describe = dynamo.TRACING_ERRORS, staticmethod(dynamo.describe_failure)
    traces_backward = dynamo.can_trace_backward()
    shapes_vary = False  # whether it has given up a graph for each shape

    def __init__(self, context: RunContext, given: Callable[[Any], Any] | None) -> None:
        self.context, self.given = context, given
        self.options = compile_options(context.options.compile)
        self.is_whole_step = compiles_whole_step(context.options.compile)
        # With a graph for each shape, the graph that a batch meets does not depend on the batches before it. A resumed
        # run then rounds as the unbroken one did.
        self.shapes_are_fixed = self.is_whole_step and "dynamic" not in self.options
        self.functions: dict[Callable[..., Any], Compiled] = {}

    def compile(self, function: Callable[..., Any], check_inputs: Any = None, **own: Any) -> Callable[..., Any]:
        """`check_inputs` is shown the tensors of each new graph, and may raise."""
        if not self.is_whole_step:
            return torch.compile(function, **self.options) if self.given is None else self.given(function)
        options: dict[str, Any] = dict(self.options) | ({"dynamic": False} if self.shapes_are_fixed else {})
        chosen = (options.pop("backend", "inductor"), options.pop("mode", None), options.pop("options", None))
        backend = dynamo.backend_for(*chosen)

        def checked(graph: Any, inputs: list[Any]) -> Any:
            if check_inputs is not None:
                check_inputs(inputs)
            return backend(graph, inputs)

        return torch.compile(function, backend=checked, **options | own)

    def get(self, function: Callable[..., Any], name: str, **options: Any) -> Compiled:
        if function not in self.functions:
            self.functions[function] = Compiled(self, function, name, **options)
        return self.functions[function]

    def let_shapes_vary(self) -> None:
        """From now on, a size or a number that has changed becomes an input of the next graph."""
        if self.shapes_are_fixed:
            self.shapes_are_fixed, self.shapes_vary = False, True
            self.forget()
            for compiled in self.functions.values():
                compiled.function = self.compile(compiled.uncompiled, **compiled.options)

    def forget(self) -> None:
        for function in self.functions if self.is_whole_step else ():
            dynamo.forget(getattr(function, "__func__", function))

    def lacks_cpp_compiler(self) -> bool:
        uses_inductor = self.given is None and self.options.get("backend", "inductor") == "inductor"
        makes_cpu_code = self.is_whole_step or self.context.strategy.root_device.type == "cpu"
        return uses_inductor and makes_cpu_code and not dynamo.has_cpp_compiler()


def _as_method(compiled: Compiled) -> Callable[..., Any]:
    """A function with the step's own signature, by which the loops choose its arguments."""

    @functools.wraps(compiled.uncompiled)
    def step(*args: Any, **kwargs: Any) -> Any:
        return compiled(*args, **kwargs)

    step.uncompiled = compiled.uncompiled  # type: ignore[attr-defined]
    return step


@contextlib.contextmanager
def compiling(context: RunContext, given: Callable[[Any], Any] | None) -> Iterator[None]:
    """Compile the step methods in place. They run inside the strategy's wrapper, and the module keeps its keys.

    `given` compiles as the user's own `torch.compile(module)` would.
    """
    module, compiler = context.hooks.module, Compiler(context, given)
    if compiler.lacks_cpp_compiler():
        rank_zero_warn("Nothing is compiled, as torch finds no C++ compiler. Install g++, or name one in CXX.")
        yield
        return
    steps = {name: getattr(module, name) for name in _STEPS if is_overridden(name, module) or name == "predict_step"}
    own = {name: vars(module)[name] for name in steps if name in vars(module)}
    indices = {rf"L\['{names[1]}'\]$" for step in steps.values() if len(names := positional_names(step)) > 1}
    vars(module).update({name: _as_method(compiler.get(step, f"`{name}`")) for name, step in steps.items()})
    context.compiler = compiler
    try:
        with dynamo.tracing_settings([*_COUNTERS, *sorted(indices)], compiler.is_whole_step):
            yield
    finally:
        context.compiler = None
        compiler.forget()
        for name in steps:
            del vars(module)[name]
        vars(module).update(own)
