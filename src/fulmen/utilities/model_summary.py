"""A table of a model's layers: their parameters and, given an example input, their shapes and FLOPs."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fulmen.names.paths import names_of_lightning
from fulmen.utilities.rank_zero import rank_zero_warn

PARAMETER_NUM_UNITS = [" ", "K", "M", "B", "T"]
UNKNOWN_SIZE = "?"
LEFTOVER_PARAMS_NAME = "other params"
NOT_APPLICABLE = "n/a"

Columns = list[tuple[str, list[str]]]


def _count(parameters: Iterable[torch.Tensor]) -> int:
    # DeepSpeed's stage 3 empties the parameters that it shards, and notes their size.
    return sum(getattr(it, "ds_numel", None) or it.numel() for it in parameters if not nn.parameter.is_lazy(it))


class LayerSummary:
    """One row of the table. The shapes are those of its first call on the example input."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._hook_handle: Any = None
        self.in_size: Any = UNKNOWN_SIZE
        self.out_size: Any = UNKNOWN_SIZE

    def _register_hook(self) -> None:
        def record(module: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
            inputs = (*args, *kwargs.values())
            self.in_size = parse_batch_shape(inputs[0] if len(inputs) == 1 else inputs) or UNKNOWN_SIZE
            self.out_size = parse_batch_shape(output)
            self.detach_hook()

        if not isinstance(self._module, torch.jit.ScriptModule):  # scripted modules refuse hooks
            self._hook_handle = self._module.register_forward_hook(record, with_kwargs=True)

    def detach_hook(self) -> None:
        """Stop waiting for the layer's first call."""
        if self._hook_handle is not None:
            self._hook_handle.remove()

    @property
    def layer_type(self) -> str:
        """The name of the layer's class."""
        return type(self._module).__name__

    @property
    def num_parameters(self) -> int:
        """How many numbers the layer's parameters hold."""
        return _count(self._module.parameters())

    @property
    def training(self) -> bool:
        """Whether the layer is in training mode."""
        return self._module.training


def _per_layer(attribute: str, doc: str) -> Any:
    return property(lambda self: [getattr(layer, attribute) for layer in self._layer_summary.values()], doc=doc)


class ModelSummary:
    """The layers of `model` down to `max_depth` (-1 for all). Print it to see the table."""

    layer_types = _per_layer("layer_type", "Each layer's class name.")
    in_sizes = _per_layer("in_size", "Each layer's input shapes.")
    out_sizes = _per_layer("out_size", "Each layer's output shapes.")
    param_nums = _per_layer("num_parameters", "Each layer's number of parameters.")
    training_modes = _per_layer("training", "Whether each layer is in training mode.")

    def __init__(self, model: Any, max_depth: int = 1) -> None:
        if not isinstance(max_depth, int) or max_depth < -1:
            raise ValueError(f"`max_depth` must be -1 (all levels), 0 or a positive integer, not {max_depth!r}.")
        self._model, self._max_depth = model, max_depth
        self._flops: dict[str, dict[Any, int]] = {}
        self._layer_summary = self.summarize()
        if any(map(nn.parameter.is_lazy, model.parameters())):
            rank_zero_warn("The summary leaves out lazy parameters. Set `example_input_array` to have them counted.")

    @property
    def named_modules(self) -> list[tuple[str, nn.Module]]:
        """The layers in the table, with their names."""
        if self._max_depth == 1:
            return list(self._model.named_children())
        below = list(self._model.named_modules())[1:]
        return [(name, module) for name, module in below if self._max_depth == -1 or name.count(".") < self._max_depth]

    @property
    def layer_names(self) -> list[str]:
        """Each layer's name."""
        return list(self._layer_summary)

    @property
    def total_training_modes(self) -> dict[str, int]:
        """How many submodules are in "train" and in "eval" mode."""
        modes = Counter(module.training for module in self._model.modules() if module is not self._model)
        return {"train": modes[True], "eval": modes[False]}

    @property
    def total_parameters(self) -> int:
        """The model's number of parameters."""
        return _count(self._model.parameters())

    @property
    def trainable_parameters(self) -> int:
        """The number of parameters that take gradients."""
        return _count(parameter for parameter in self._model.parameters() if parameter.requires_grad)

    @property
    def total_layer_params(self) -> int:
        """The sum of the table's parameter column."""
        return sum(self.param_nums)

    @property
    def model_size(self) -> float:
        """The parameters' size in megabytes."""
        return sum(_count([it]) * it.dtype.itemsize for it in self._model.parameters()) / 1e6

    @property
    def total_flops(self) -> int:
        """Floating-point operations in one forward pass of the example input."""
        return sum(self._flops.get("Global", {}).values())

    @property
    def flop_counts(self) -> dict[str, dict[Any, int]]:
        """Each layer's operations on the example input, by operator."""
        return {name: self._flops.get(f"{type(self._model).__name__}.{name}", {}) for name in self._layer_summary}

    def _has_example(self) -> bool:
        """Asked each time, as by Lightning. A module may draw a random example, which then moves the generator."""
        return getattr(self._model, "example_input_array", None) is not None

    def summarize(self) -> dict[str, LayerSummary]:
        """Describe each layer, running the example input through the model if there is one."""
        layers = {name: LayerSummary(module) for name, module in self.named_modules}
        if self._has_example():
            with contextlib.ExitStack() as cleanup:
                for layer in layers.values():
                    layer._register_hook()
                    cleanup.callback(layer.detach_hook)
                self._forward_example_input()
        return layers

    def _forward_example_input(self) -> None:
        from torch.utils.flop_counter import FlopCounterMode

        model, counter = self._model, FlopCounterMode(display=False)
        example = prepare_example(model, model.example_input_array)
        modes = {module: module.training for module in model.modules()}
        trainer = getattr(model, "_trainer", None)
        precision = trainer.precision_plugin.forward_context() if trainer else contextlib.nullcontext()
        model.eval()
        try:
            with torch.no_grad(), precision, counter:
                if isinstance(example, dict):
                    model(**example)
                else:
                    model(*(example if isinstance(example, list | tuple) else [example]))
        finally:
            for module, training in modes.items():
                module.training = training
        self._flops = counter.get_flop_counts()

    def _get_summary_data(self) -> Columns:
        columns = {
            " ": [str(index) for index in range(len(self._layer_summary))],
            "Name": self.layer_names,
            "Type": self.layer_types,
            "Params": [get_human_readable_count(count) for count in self.param_nums],
            "Mode": ["train" if training else "eval" for training in self.training_modes],
            "FLOPs": [get_human_readable_count(sum(counts.values())) for counts in self.flop_counts.values()],
        }
        if self._has_example():
            columns |= {"In sizes": list(map(str, self.in_sizes)), "Out sizes": list(map(str, self.out_sizes))}
        if (leftover := self.total_parameters - self.total_layer_params) > 0:
            row = {" ": " ", "Name": LEFTOVER_PARAMS_NAME, "Params": get_human_readable_count(leftover)}
            for title, cells in columns.items():
                cells.append(row.get(title, NOT_APPLICABLE))
        return list(columns.items())

    def _totals(self) -> tuple[int, int, float, dict[str, int], int]:
        modes = self.total_training_modes
        return self.total_parameters, self.trainable_parameters, self.model_size, modes, self.total_flops

    def __repr__(self) -> str:
        return _format_summary_table(*self._totals(), *self._get_summary_data())


def summarize(lightning_module: Any, max_depth: int = 1) -> ModelSummary:
    """The summary of a model, down to `max_depth` levels (-1 for all)."""
    return ModelSummary(lightning_module, max_depth)


def prepare_example(model: Any, example: Any) -> Any:
    """An example input after the hooks that every batch goes through on its way to the device."""
    if not hasattr(model, "_apply_batch_transfer_handler"):
        return example
    return model._apply_batch_transfer_handler(model._on_before_batch_transfer(example))


def parse_batch_shape(batch: Any) -> Any:
    """The shape of a tensor, or the shapes of a sequence of them; "?" for anything else."""
    if hasattr(batch, "shape"):
        return list(batch.shape)
    return [parse_batch_shape(item) for item in batch] if isinstance(batch, list | tuple) else UNKNOWN_SIZE


def get_human_readable_count(number: float) -> str:
    """A count in thousands, millions, billions or trillions: 1234 is "1.2 K"."""
    power = min((len(str(int(number))) - 1) // 3, len(PARAMETER_NUM_UNITS) - 1)
    scaled = number / 1000**power
    digits = f"{scaled:.1f}" if power and scaled < 100 else f"{int(scaled):,}"
    return f"{digits} {PARAMETER_NUM_UNITS[power]}"


def get_formatted_model_size(total_model_size: float) -> str:
    """Megabytes as the table shows them."""
    return f"{total_model_size:,.3f}"


def summary_footer(total: int, trainable: int, size: float, modes: dict[str, int] | None, flops: int) -> dict[str, str]:
    """The totals under the table, by label. FLOPs appear only if they were counted."""
    footer = {
        "Trainable params": get_human_readable_count(trainable),
        "Non-trainable params": get_human_readable_count(total - trainable),
        "Total params": get_human_readable_count(total),
        "Size of the params (MB)": get_formatted_model_size(size),
    }
    footer |= {f"Modules in {mode} mode": str(count) for mode, count in (modes or {}).items()}
    return footer | ({"Total FLOPs": get_human_readable_count(flops)} if flops else {})


def _format_summary_table(
    total: int, trainable: int, size: float, modes: dict[str, int] | None, flops: int, *columns: tuple[str, list[str]]
) -> str:
    shown = [[title, *map(str, cells)] for title, cells in columns if flops or title != "FLOPs"]
    padded = [[cell.ljust(width) for cell in column] for column in shown for width in [max(map(len, column))]]
    header, *rows = (" | ".join(row) for row in zip(*padded, strict=True))
    footer = [f"{value:<9} {label}" for label, value in summary_footer(total, trainable, size, modes, flops).items()]
    return "\n".join([header, "-" * len(header), *rows, "-" * len(header), *footer])


if not TYPE_CHECKING:
    __getattr__ = names_of_lightning(__name__)
    __path__ = []  # in Lightning this is a package
