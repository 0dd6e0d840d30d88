"""Two ways for gradients to get past `DistributedDataParallel`, after which the ranks drift apart in silence."""

import functools
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from fulmen.runtime import buckets
from fulmen.utilities.rank_zero import rank_zero_warn

_REQUIRES_GRAD = attrgetter("requires_grad")
_GRADIENTS_WATCHED = 8  # for each parameter; a step's code soon repeats itself, and a hook costs time


class ThawGuard:
    """DDP averages only what was trainable when it was built. This builds it again, in place, after a thaw."""

    def __init__(self, wrapper: DistributedDataParallel, options: dict[str, Any], comm_hook: Any) -> None:
        self.options, self.comm_hook = options, comm_hook
        self._watch(wrapper)

    def _watch(self, wrapper: DistributedDataParallel) -> None:
        self.covered = buckets.trainable(wrapper)
        self.frozen = [parameter for parameter in wrapper.parameters() if not parameter.requires_grad]
        if self.frozen:  # other models pay nothing
            wrapper.register_forward_pre_hook(self)
            vars(wrapper)["_thaw_guard"] = self

    def __call__(self, wrapper: DistributedDataParallel, *_: Any) -> None:
        if not any(map(_REQUIRES_GRAD, self.frozen)):
            return
        toggled = [parameter for parameter in self.covered if not parameter.requires_grad]
        for parameter in toggled:
            parameter.requires_grad_(True)
        module, training, syncs = wrapper.module, wrapper.training, wrapper.require_backward_grad_sync
        vars(wrapper).clear()  # which takes the old reducer's hooks off the parameters
        DistributedDataParallel.__init__(wrapper, module, **{**self.options, "init_sync": False})
        wrapper.training, wrapper.require_backward_grad_sync = training, syncs
        buckets.record_order(wrapper)
        if self.comm_hook is not None:
            wrapper.register_comm_hook(*self.comm_hook)
        self._watch(wrapper)
        for parameter in toggled:
            parameter.requires_grad_(False)


def follow_thaw(wrapper: DistributedDataParallel) -> None:
    """Do now what the wrapper's next forward would."""
    if (guard := vars(wrapper).get("_thaw_guard")) is not None:
        guard(wrapper)


class BareBackwardGuard:
    """Notices a `loss.backward()` in manual optimization, which DDP has not been told to expect."""

    def __init__(self, module: Module) -> None:
        self.in_manual_backward = self.was_bypassed = False
        parameters = buckets.trainable(module)
        self._left = [_GRADIENTS_WATCHED] * len(parameters)
        self._handles = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._note, index))
            for index, parameter in enumerate(parameters)
        ]

    def _note(self, index: int, _: Tensor) -> None:
        self._left[index] -= 1
        if not self._left[index]:
            self._handles[index].remove()
        if not self.in_manual_backward and not self.was_bypassed:
            self.was_bypassed = True
            rank_zero_warn(
                "`training_step` calls `loss.backward()`, which bypasses DDP. The gradients are averaged at each"
                " optimizer step instead, which is slower and comes after clipping. Call `self.manual_backward(loss)`."
            )

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
