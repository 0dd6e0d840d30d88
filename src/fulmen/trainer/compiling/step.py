"""The pass of `compile="step"`. It puts as much of a step into one graph as the hooks and the features allow."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fulmen._torch.private import note_optimizer_step
from fulmen.trainer.compiling import graphs, obstacles
from fulmen.trainer.compiling.rules import NUMBERS, RULES, State
from fulmen.trainer.context import RunContext
from fulmen.trainer.step import stages
from fulmen.trainer.step.outputs import Outputs
from fulmen.trainer.step.passes import Around, ForwardBackward, Work
from fulmen.utilities.rank_zero import rank_zero_info

if TYPE_CHECKING:
    from fulmen.trainer.compiling.compiler import Compiler


class CompiledStep(Around):
    """There are three ways, of which each batch takes the first that it can:

    - One graph for forward, backward, clipping and the update.
    - A graph for forward and backward, and one for clipping and the update.
    - The compiled `training_step` in the plain pass, and a graph for clipping and the update.

    `wrapped_by` names the option whose pass wraps this one, and has work to do before the update.
    """

    inner: ForwardBackward

    def __init__(self, context: RunContext, inner: ForwardBackward, wrapped_by: str | None) -> None:
        super().__init__(context, inner)
        self.wrapped_by = wrapped_by
        self.untraceable: str | None = None  # why forward and backward have failed to become one graph
        self.update_failed: str | None = None
        self._update_obstacle: str | None = "the precision or the strategy steps the optimizer"
        self._has_updated = self._clips_in_graph = False
        self._blank_states: dict[Tensor, State] = {}  # a parameter gets its state only with its first gradient
        self._numbers = torch.zeros(1, dtype=torch.float64, device="cpu")
        self._numbers_array = self._numbers.numpy()
        self._parameters: list[Tensor] = []
        self._told: set[tuple[str | None, ...]] = set()

    def step_optimizer(self, optimizer: Any, closure: Callable[[], Any]) -> Any:
        if self.context.compiler is None or not self.context.hooks.module.automatic_optimization:
            return self.inner.step_optimizer(optimizer, closure)
        outer, self._update_obstacle = self._update_obstacle, self.update_failed or obstacles.to_update(optimizer)
        try:
            if self._update_obstacle is not None:
                return self.inner.step_optimizer(optimizer, closure)
            self._has_updated = False
            with torch.enable_grad():
                loss = closure()
            if not self._has_updated:
                self._update(optimizer)
            return loss
        finally:
            self._update_obstacle, self._clips_in_graph = outer, False

    def clip(self, optimizer: Any) -> None:
        """Takes the place of the stage of this name."""
        if not self._clips_in_graph:
            stages.clip(self.context, optimizer)

    def run(self, work: Work) -> Outputs:
        compiler = self.context.compiler
        if compiler is None or work.skips_backward:
            return self.inner.run(work)
        if work.optimizer is None:
            self._tell(work, "manual optimization", None)
            return self.inner.run(work)
        self._parameters = [it for group in work.optimizer.param_groups for it in group["params"] if it.requires_grad]
        found = obstacles.find(self.context, self._parameters)
        self._clips_in_graph = self._update_obstacle is None and found.to_clipping is None
        first = self._obstacle_to_backward(compiler, work) or found.before_backward
        second = first or self._obstacle_to_update(work) or found.before_update or found.to_clipping
        result = None if first else self._run_graph(compiler, work, is_whole=second is None)
        if result is None:
            self._tell(work, first or self.untraceable, None)
            return self.inner.run(work)
        self._tell(work, None, second)
        outputs, gradients = result
        if second is None:
            self._adopt(work.optimizer, gradients)
        else:
            self._accumulate(work, outputs, gradients)
        if "loss" not in outputs:
            self.inner.go_without_loss()
        return outputs

    def forward(self, arguments: tuple[Any, ...]) -> Any:
        with torch.compiler.set_stance("force_eager"):  # the caller wants to look at each layer
            return self.inner.forward(arguments)

    def _obstacle_to_backward(self, compiler: Compiler, work: Work) -> str | None:
        if self.untraceable is not None:
            return self.untraceable
        if not compiler.traces_backward:
            return f"torch {torch.__version__}, which cannot trace it"
        if work.weigh is not None:
            return "weighted_loss"
        return None if self.inner.adapt_output is None else "the hooks of Lightning 1.x"

    def _obstacle_to_update(self, work: Work) -> str | None:
        return self.wrapped_by or ("accumulation" if work.size > 1 else self._update_obstacle)

    def _run_graph(self, compiler: Compiler, work: Work, is_whole: bool) -> tuple[Outputs, graphs.Gradients] | None:
        """None if no graph can be made. Nothing has run then, since that shows while the step is traced."""
        hooks, strategy, options = self.context.hooks, self.context.strategy, self._graph_options
        step, device = hooks.module.training_step, strategy.root_device.type
        step = getattr(step, "uncompiled", step)
        if is_whole:
            function = compiler.get(graphs.whole_step, "the training step", **options)
            inputs = (device, self._parameters, *self._update_inputs(work.optimizer))
        else:
            function = compiler.get(graphs.forward_and_backward, "the forward and backward pass", **options)
            inputs = (self._parameters, device)
        with hooks.attempt(), torch.enable_grad(), strategy.precision_plugin.train_step_context():
            try:
                return hooks.run_as("training_step", function, step, work.arguments, *inputs)
            except compiler.errors as error:
                self.untraceable = compiler.describe(error)
        return None

    @property
    def _graph_options(self) -> dict[str, Any]:
        return {"fullgraph": True, "check_inputs": self._check_inputs}

    def _check_inputs(self, inputs: list[Any]) -> None:
        """The graph gives gradients only to the optimizer's parameters, so nothing else may be in need of one."""
        own = set(map(id, self._parameters))
        if any(isinstance(it, Tensor) and it.requires_grad and id(it) not in own for it in inputs):
            raise ValueError("a tensor that requires a gradient, and that the optimizer does not hold")
        if any(type(it) is not Parameter or it.is_complex() for it in self._parameters):
            raise ValueError("a parameter that is complex or no plain tensor")

    def _accumulate(self, work: Work, outputs: Outputs, gradients: graphs.Gradients) -> None:
        if work.begins:
            self.inner.clear_gradients(work.optimizer)
        if "loss" not in outputs:
            return
        scale = work.share / work.size
        outputs["loss"] = outputs["loss"] if work.size == 1 else outputs["loss"] / work.size
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            if gradient is not None and (total := parameter.grad) is not None:
                total.add_(gradient, alpha=scale)
            elif gradient is not None:
                parameter.grad = gradient if scale == 1 else gradient.mul_(scale)
        self.context.hooks.on_all("on_after_backward")

    # The update

    def _update(self, optimizer: Any) -> None:
        """Clip and update with the gradients that the parameters hold."""
        compiler = self.context.compiler
        assert compiler is not None
        self._parameters = [it for group in optimizer.param_groups for it in group["params"] if it.grad is not None]
        gradients = [it.grad for it in self._parameters]
        function = compiler.get(graphs.clip_and_update, "the update", **self._graph_options)
        try:
            clipped = function(gradients, self._parameters, *self._update_inputs(optimizer))
        except compiler.errors as error:
            self.update_failed = compiler.describe(error)
            if self._clips_in_graph:
                stages.clip(self.context, optimizer)
            optimizer.step()
            return
        for gradient, new in zip(gradients, clipped, strict=True):
            if new is not gradient:
                gradient.copy_(new)  # type: ignore[union-attr]  # in place, since DDP's buckets may be what it views
        self._note_update(optimizer, clipped)

    def _update_inputs(self, optimizer: Any) -> tuple[Any, ...]:
        """The arguments of `graphs.clip_and_update` from `states` on, for `_parameters`."""
        rule, settings, own = RULES[type(optimizer)], self.context.settings, set(map(id, self._parameters))
        limit = (settings.gradient_clip_val or 0) if self._clips_in_graph else 0
        states, groups, numbers = [], [], [limit]
        for group in optimizer.param_groups:
            members = [it for it in group["params"] if id(it) in own]
            states += [optimizer.state.get(it) or self._blank_state(it, rule, group) for it in members]
            groups.append((len(members), rule.switches(group)))
            numbers += rule.numbers(group)
        if len(self._numbers_array) != len(numbers):
            self._numbers = torch.zeros(1 + NUMBERS * len(groups), dtype=torch.float64, device="cpu")
            self._numbers_array = self._numbers.numpy()
        self._numbers_array[:] = [*map(float, numbers)]
        clipping = (settings.gradient_clip_algorithm or "norm").lower() if limit > 0 else None
        return states, rule, groups, self._numbers, clipping

    def _blank_state(self, parameter: Tensor, rule: Any, group: dict[str, Any]) -> State:
        if not self._blank_states.get(parameter):
            self._blank_states[parameter] = rule.blank_state(parameter, group)
        return self._blank_states[parameter]

    def _adopt(self, optimizer: Any, gradients: graphs.Gradients) -> None:
        """Leave the gradients where an eager step leaves them, for the hooks that look after it."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        self._note_update(optimizer, gradients)

    def _note_update(self, optimizer: Any, gradients: graphs.Gradients) -> None:
        self._has_updated = True
        note_optimizer_step(optimizer)
        for parameter, gradient in zip(self._parameters, gradients, strict=True) if self._blank_states else ():
            if gradient is not None and (state := self._blank_states.pop(parameter, None)):
                optimizer.state[parameter] = state

    def _tell(self, work: Work, first: str | None, second: str | None) -> None:
        """One line for each new way that a window's last batch takes."""
        update = "manual optimization" if work.optimizer is None else self._update_obstacle
        if not work.ends or (first, second, update) in self._told:
            return
        self._told.add((first, second, update))
        last = f"The update is not compiled: {update}." if update else "The update has a graph of its own."
        if first is not None and first is self.untraceable:
            rank_zero_info(f"Compiled forward and backward apart, as one graph cannot hold this: {first}. {last}")
        elif first is not None:
            rank_zero_info(f"Compiled forward and backward apart, split before backward by {first}. {last}")
        elif second is not None:
            split = "" if second == update else f", split before the update by {second}"
            rank_zero_info(f"Compiled forward and backward as one graph{split}. {last}")
        else:
            rank_zero_info("Compiled forward, backward, clipping and the update as one graph.")

    # Resuming. The ways round differently, so a resumed run must not try one that the saved run had given up.

    def state_dict(self) -> dict[str, Any]:
        compiler = self.context.compiler
        state = {"untraceable": self.untraceable, "update_failed": self.update_failed}
        return self.inner.state_dict() | {"compiled": state | {"shapes_vary": bool(compiler and compiler.shapes_vary)}}

    def load_state_dict(self, ranks: list[dict[str, Any]]) -> list[str]:
        saved, inexact = ranks[self.context.strategy.global_rank % len(ranks)].get("compiled"), []
        if saved is not None and self.context.compiler is not None:
            self.untraceable, self.update_failed = saved["untraceable"], saved["update_failed"]
            if saved["shapes_vary"]:
                self.context.compiler.let_shapes_vary()
                inexact.append("its step had been compiled for many shapes, and new graphs may round differently")
        return inexact + self.inner.load_state_dict(ranks)
