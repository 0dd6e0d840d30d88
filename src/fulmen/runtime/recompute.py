"""Activation checkpointing: chosen modules keep only their inputs, and run again in the backward pass."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.nn import Module

from fulmen._torch.private import modules_picked_by, tensor_tables
from fulmen.utilities.exceptions import MisconfigurationException


def check_policy(name: str, policy: Any) -> None:
    """Refuse what is neither classes of modules nor one of torch's wrap policies."""
    items = policy if isinstance(policy, Collection) and not isinstance(policy, str) else [policy]
    are_classes = all(isinstance(it, type) and issubclass(it, Module) for it in items)
    is_torchs = type(policy).__module__.startswith("torch.distributed")
    if (
        policy is not None
        and not are_classes
        and not is_torchs
        and (not callable(policy) or isinstance(policy, Module))
    ):
        raise MisconfigurationException(f"{name}={policy!r} must be a set of module classes, such as {{Block}}.")


def select_modules(root: Module, policy: Any) -> list[Module]:
    """The submodules that a set of classes, or one of torch's wrap policies, picks. Children come before parents."""
    if (picked := modules_picked_by(policy, root)) is not None:
        policy = lambda module, recurse, **_: recurse or module in picked  # noqa: E731
    elif isinstance(policy, type) or (policy and not callable(policy)):
        classes = (policy,) if isinstance(policy, type) else tuple(policy)
        policy = lambda module, recurse, **_: recurse or isinstance(module, classes)  # noqa: E731
    chosen: dict[Module, None] = {}

    def visit(module: Module) -> int:
        """Returns how many of the module's parameters are inside chosen modules."""
        size = sum(parameter.numel() for parameter in module.parameters())
        if not policy(module=module, recurse=True, nonwrapped_numel=size):
            return 0
        taken = sum(map(visit, module.children()))
        if module is root or not has_forward(module):
            return taken
        if not policy(module=module, recurse=False, nonwrapped_numel=size - taken):
            return taken
        chosen[module] = None
        return size

    if policy:
        visit(root)
    return list(chosen)


def has_forward(module: Module) -> bool:
    return type(module).forward is not Module.forward


class _Recomputed:
    """Takes the place of a module's `forward`. The module keeps its class, and its weights their names."""

    def __init__(self, module: Module) -> None:
        self.module, self.own_forward = module, vars(module).get("forward")

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        from torch.utils.checkpoint import checkpoint

        count, names = len(args), list(kwargs)

        def forward(*inputs: Any) -> Any:  # all go by position, so that no keyword is taken for one of `checkpoint`
            return self._forward(*inputs[:count], **dict(zip(names, inputs[count:], strict=True)))

        has_buffers = not torch.compiler.is_compiling() and next(self.module.buffers(), None) is not None
        options: dict[str, Any] = {"context_fn": self._contexts} if has_buffers else {}
        return checkpoint(forward, *args, *kwargs.values(), use_reentrant=False, **options)

    def _contexts(self) -> tuple[Any, Any]:
        return contextlib.nullcontext(), _OnCopiedBuffers(self.module)


class _OnCopiedBuffers:
    """The context of the second forward pass, in which batch norm must not count its batch again."""

    def __init__(self, module: Module) -> None:
        self.tables = [tensor_tables(part)[1] for part in module.modules() if part.training]

    def __enter__(self) -> None:
        self.originals = [dict(table) for table in self.tables]
        for table in self.tables:
            table.update({name: buffer.clone() for name, buffer in table.items() if buffer is not None})

    def __exit__(self, *error: object) -> None:
        for table, originals in zip(self.tables, self.originals, strict=True):
            table.update(originals)


def recompute(module: Module) -> bool:
    """Have a module's activations recomputed. Returns False if they are already."""
    if isinstance(vars(module).get("forward"), _Recomputed):
        return False
    vars(module)["forward"] = _Recomputed(module)
    return True


@contextlib.contextmanager
def recomputing(root: Module, policy: Any) -> Iterator[None]:
    """Within the block, recompute the submodules that a policy picks."""
    if not (chosen := select_modules(root, policy)):
        present = sorted({type(part).__name__ for part in root.modules() if part is not root and has_forward(part)})
        raise MisconfigurationException(
            f"activation_checkpointing={policy!r} picks no part of {type(root).__name__}. Its parts are of the classes"
            f" {', '.join(present)}."
        )
    changed = [part for part in chosen if recompute(part)]
    try:
        yield
    finally:
        for part in changed:
            if (own_forward := vars(part).pop("forward").own_forward) is not None:
                vars(part)["forward"] = own_forward
