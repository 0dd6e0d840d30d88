"""Lightning's closure and its results, for programs that build a step themselves. Our step passes a plain function."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fulmen.trainer.step.outputs import manual_outputs, split_loss
from fulmen.utilities.exceptions import MisconfigurationException


@dataclasses.dataclass
class ClosureResult:
    """The loss to differentiate, a copy of it without its graph, and the step's other outputs."""

    closure_loss: Tensor | None
    loss: Tensor | None = dataclasses.field(init=False, default=None)
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.loss = None if self.closure_loss is None else self.closure_loss.detach().clone()

    @classmethod
    def from_training_step_output(cls, training_step_output: Any, normalize: int = 1) -> "ClosureResult":
        loss, outputs = split_loss(training_step_output)
        extra = {key: value for key, value in outputs.items() if key not in ("loss", "hiddens")}
        return cls(None if loss is None else loss / normalize, extra=extra)

    def asdict(self) -> dict[str, Any]:
        return {"loss": self.loss, **self.extra}


@dataclasses.dataclass
class ManualResult:
    """A step's outputs under manual optimization."""

    extra: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_training_step_output(cls, training_step_output: Any) -> "ManualResult":
        return cls({key: value for key, value in manual_outputs(training_step_output).items() if key != "hiddens"})

    def asdict(self) -> dict[str, Any]:
        return self.extra


class Closure:
    """Runs a step, clears the gradients and runs the backward pass. It keeps the result until that is taken."""

    def __init__(
        self,
        step_fn: Callable[[], ClosureResult],
        backward_fn: Callable[[Tensor], None] | None = None,
        zero_grad_fn: Callable[[], None] | None = None,
    ) -> None:
        self._step_fn, self._backward_fn, self._zero_grad_fn = step_fn, backward_fn, zero_grad_fn
        self._result: ClosureResult | None = None

    def closure(self, *args: Any, **kwargs: Any) -> ClosureResult:
        result = self._step_fn()
        if self._zero_grad_fn is not None:
            self._zero_grad_fn()
        if self._backward_fn is not None and result.closure_loss is not None:
            self._backward_fn(result.closure_loss)
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor | None:
        self._result = self.closure(*args, **kwargs)
        return self._result.loss

    def consume_result(self) -> ClosureResult:
        result, self._result = self._result, None
        if result is None:
            raise MisconfigurationException("The closure has not run. The optimizer's `step` must call it.")
        return result
