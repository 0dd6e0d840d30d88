"""The cluster environment, checkpoint storage and precision that go with XLA devices."""

import copy
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from fulmen.runtime.environments import ClusterEnvironment
from fulmen.runtime.precision import SHORT_NAMES, Precision, precision_for
from fulmen.runtime.xla import backend
from fulmen.runtime.xla.accelerator import XLAAccelerator
from fulmen.storage.checkpoint_io import TorchCheckpointIO
from fulmen.storage.files import AnyPath
from fulmen.utilities.apply_func import leaves, map_children
from fulmen.utilities.exceptions import check_choice


class XLAEnvironment(ClusterEnvironment):
    """The ranks that torch_xla gives its replicas. Before the launch, those that the flags imply."""

    def __init__(self) -> None:
        backend.check_installed()
        self._place = backend.place() if backend.has_started() else backend.Place()

    @property
    def creates_processes_externally(self) -> bool:
        return False

    @property
    def main_address(self) -> str:
        raise NotImplementedError("XLA replicas find each other through the TPU runtime, and have no main address.")

    @property
    def main_port(self) -> int:
        raise NotImplementedError("XLA replicas find each other through the TPU runtime, and have no main port.")

    @staticmethod
    def detect() -> bool:
        return XLAAccelerator.is_available()

    def expect(self, replicas: int) -> None:
        """Stand for the first of this many replicas, until they are launched."""
        self._place = backend.Place(world_size=replicas)

    def join(self) -> None:
        """Take the ranks of the replica that calls."""
        self._place = backend.place()

    def world_size(self) -> int:
        return self._place.world_size

    def global_rank(self) -> int:
        return self._place.global_rank

    def local_rank(self) -> int:
        return self._place.local_rank

    def node_rank(self) -> int:
        return self._place.node_rank


def to_host(data: Any) -> Any:
    """Nested data with its XLA tensors copied to the CPU. Containers that hold none are left as they are."""
    if not any(tensor.is_xla for tensor in leaves(data)):
        return data
    if isinstance(data, Tensor):
        copied = backend.read(data)
        return Parameter(copied, data.requires_grad) if isinstance(data, Parameter) else copied
    if not isinstance(data, dict):
        return map_children(data, to_host)
    twin = copy.copy(data)  # keeps a state dict's `_metadata`
    twin.update({key: to_host(value) for key, value in data.items()})
    return twin


class XLACheckpointIO(TorchCheckpointIO):
    """Writes ordinary checkpoints with every tensor on the CPU, so that they load where torch_xla is missing."""

    def __init__(self) -> None:
        backend.check_installed()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: AnyPath, storage_options: Any = None) -> None:
        super().save_checkpoint(to_host(checkpoint), path, storage_options)


class XLAPrecision(Precision):
    """Precision on XLA devices: "32-true", "bf16-mixed" (autocast), "bf16-true" or "16-true"."""

    def __init__(self, precision: str = "32-true") -> None:
        backend.check_installed()
        self.precision = SHORT_NAMES.get(str(precision), str(precision))
        check_choice("On XLA, precision", self.precision, ("32-true", "bf16-mixed", "bf16-true", "16-true"), ValueError)
        self._format = precision_for(self.precision, "xla")

    @property
    def for_fabric(self) -> bool:  # type: ignore[override]
        return self._format.for_fabric

    @for_fabric.setter
    def for_fabric(self, value: bool) -> None:
        self._format.for_fabric = value

    def convert_module(self, module: Module) -> Module:
        return self._format.convert_module(module)

    def convert_input(self, data: Any) -> Any:
        return self._format.convert_input(data)

    def convert_output(self, data: Any) -> Any:
        return self._format.convert_output(data)

    def tensor_init_context(self) -> AbstractContextManager:
        return self._format.tensor_init_context()

    def forward_context(self) -> AbstractContextManager:
        return self._format.forward_context()


class XLABf16Precision(XLAPrecision):
    """Lightning 1.9's plugin for `precision="bf16"`."""

    def __init__(self) -> None:
        super().__init__("bf16-mixed")
