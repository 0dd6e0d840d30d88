"""The updates of torch's common optimizers, as plain arithmetic that goes into a graph.

An optimizer's own `step` reads `.grad` and Python numbers, and each change of those would need a new graph. Here the
gradients and the numbers are inputs. The state keeps torch's layout, so checkpoints pass between the two.
"""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor

State = dict[str, Tensor]
NUMBERS = 6  # the most that a rule takes


class Rule(Protocol):
    def numbers(self, group: dict[str, Any]) -> tuple[float, ...]:
        """The `NUMBERS` settings that a scheduler may change at any step."""

    def switches(self, group: dict[str, Any]) -> tuple[bool, ...]:
        """The settings that choose between formulas."""

    def blank_state(self, parameter: Tensor, group: dict[str, Any]) -> State:
        """The state before a parameter's first update."""

    def update(self, parameter: Tensor, gradient: Tensor, state: State, numbers: Any, switches: Any) -> None: ...


def _blank(parameter: Tensor, group: dict[str, Any], *names: str) -> State:
    on_device = group.get("capturable") or group.get("fused")
    dtype = torch.float64 if torch.get_default_dtype() is torch.float64 and not group.get("fused") else torch.float32
    step = torch.zeros((), dtype=dtype, device=parameter.device if on_device else "cpu")
    return {"step": step} | {name: torch.zeros_like(parameter) for name in names}


def _once(number: Tensor) -> Tensor:
    """The same number. A strided view needs it in memory, so the compiler does not work it out for each weight anew."""
    return number.as_strided((1,), (1,))[0]


class SGD:
    def numbers(self, group: dict[str, Any]) -> tuple[float, ...]:
        return group["lr"], group["momentum"], group["weight_decay"], 0, 0, 0

    def switches(self, group: dict[str, Any]) -> tuple[bool, ...]:
        return group["momentum"] != 0, group["weight_decay"] != 0, group["nesterov"], group["maximize"]

    def blank_state(self, parameter: Tensor, group: dict[str, Any]) -> State:
        return {"momentum_buffer": torch.zeros_like(parameter)} if group["momentum"] else {}

    def update(self, parameter: Tensor, gradient: Tensor, state: State, numbers: Any, switches: Any) -> None:
        (rate, momentum, decay, *_), (has_momentum, decays, nesterov, maximize) = numbers, switches
        gradient = -gradient if maximize else gradient
        if decays:
            gradient = gradient + decay * parameter
        if has_momentum:
            velocity = state["momentum_buffer"].copy_(momentum * state["momentum_buffer"] + gradient)
            gradient = gradient + momentum * velocity if nesterov else velocity
        parameter.sub_(rate * gradient)


class Adam:
    def numbers(self, group: dict[str, Any]) -> tuple[float, ...]:
        return group["lr"], *group["betas"], group["eps"], group["weight_decay"], 0

    def switches(self, group: dict[str, Any]) -> tuple[bool, ...]:
        return group["weight_decay"] != 0, group["decoupled_weight_decay"], group["amsgrad"], group["maximize"]

    def blank_state(self, parameter: Tensor, group: dict[str, Any]) -> State:
        return _blank(parameter, group, "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"])

    def update(self, parameter: Tensor, gradient: Tensor, state: State, numbers: Any, switches: Any) -> None:
        (rate, beta1, beta2, epsilon, decay, _), (decays, is_decoupled, amsgrad, maximize) = numbers, switches
        gradient = -gradient if maximize else gradient
        if decays and not is_decoupled:
            gradient = gradient + decay * parameter
        step = state["step"].add_(1)
        mean = state["exp_avg"].add_((1 - beta1) * (gradient - state["exp_avg"]))
        square = state["exp_avg_sq"].copy_(beta2 * state["exp_avg_sq"] + (1 - beta2) * gradient * gradient)
        if amsgrad:
            square = state["max_exp_avg_sq"].copy_(torch.maximum(state["max_exp_avg_sq"], square))
        size, correction = _once(rate / (1 - beta1**step)), _once((1 - beta2**step).rsqrt())
        decayed = parameter * (1 - rate * decay) if decays and is_decoupled else parameter
        parameter.copy_(decayed - size * mean / (square.sqrt() * correction + epsilon))


class RMSprop:
    def numbers(self, group: dict[str, Any]) -> tuple[float, ...]:
        return group["lr"], group["alpha"], group["eps"], group["weight_decay"], group["momentum"], 0

    def switches(self, group: dict[str, Any]) -> tuple[bool, ...]:
        return group["weight_decay"] != 0, group["momentum"] > 0, group["centered"], group["maximize"]

    def blank_state(self, parameter: Tensor, group: dict[str, Any]) -> State:
        others = ["momentum_buffer"] * (group["momentum"] > 0) + ["grad_avg"] * group["centered"]
        return _blank(parameter, group, "square_avg", *others)

    def update(self, parameter: Tensor, gradient: Tensor, state: State, numbers: Any, switches: Any) -> None:
        (rate, alpha, epsilon, decay, momentum, _), (decays, has_momentum, centered, maximize) = numbers, switches
        gradient = -gradient if maximize else gradient
        if decays:
            gradient = gradient + decay * parameter
        state["step"].add_(1)
        square = state["square_avg"].copy_(alpha * state["square_avg"] + (1 - alpha) * gradient * gradient)
        if centered:
            square = square - state["grad_avg"].add_((1 - alpha) * (gradient - state["grad_avg"])).square()
        change = gradient / (square.sqrt() + epsilon)
        if has_momentum:
            change = state["momentum_buffer"].copy_(momentum * state["momentum_buffer"] + change)
        parameter.sub_(rate * change)


RULES: dict[type, Rule] = {
    torch.optim.SGD: SGD(),
    torch.optim.Adam: Adam(),
    torch.optim.AdamW: Adam(),
    torch.optim.RMSprop: RMSprop(),
}
