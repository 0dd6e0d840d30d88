"""Gradient norms, for logging."""

from typing import Any

import torch

from fulmen.dialect import current_dialect


def grad_norm(module: torch.nn.Module, norm_type: float | str, group_separator: str = "/") -> dict[str, Any]:
    """`gradient_norms`. In the 1.9 dialect the values are numbers, rounded to four places."""
    norms = gradient_norms(module, norm_type, group_separator)
    return {name: round(float(it), 4) for name, it in norms.items()} if current_dialect().old_hooks else norms


def gradient_norms(module: torch.nn.Module, norm_type: float | str, group_separator: str) -> dict[str, torch.Tensor]:
    """The p-norm of each parameter's gradient, and of all of them together. `norm_type` may be "inf"."""
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"`norm_type` must be above 0 or 'inf', not {norm_type!r}.")
    label = f"grad_{order}_norm"
    gradients = {name: parameter.grad for name, parameter in module.named_parameters()}
    norms = {
        f"{label}{group_separator}{name}": g.detach().norm(order) for name, g in gradients.items() if g is not None
    }
    if norms:
        device = next(iter(norms.values())).device
        norms[f"{label}_total"] = torch.stack([norm.to(device) for norm in norms.values()]).norm(order)
    return norms
