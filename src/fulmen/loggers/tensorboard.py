"""Metrics, hyperparameters and graphs as TensorBoard event files."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fulmen.loggers.logger import (
    FolderLogger,
    Params,
    convert_params,
    flatten_dict,
    rank_zero_experiment,
    sanitize_params,
    to_python,
)
from fulmen.storage import files
from fulmen.storage.interpolations import logged_form
from fulmen.utilities.imports import is_installed, require
from fulmen.utilities.model_summary import prepare_example
from fulmen.utilities.rank_zero import rank_zero_only, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule


def _backend(submodule: str = "") -> Any:
    package = "torch.utils.tensorboard" if is_installed("tensorboard") else "tensorboardX"
    return importlib.import_module(package + submodule)


class TensorBoardLogger(FolderLogger):
    """Logs to `save_dir/name/version_N[/sub_dir]` for TensorBoard. Further keywords go to the `SummaryWriter`."""

    _log_graph = False

    _wrote_no_hparams = False

    def __init__(
        self,
        save_dir: str | os.PathLike | None = None,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: str | os.PathLike | None = None,
        *,
        root_dir: str | os.PathLike | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        **kwargs: Any,
    ) -> None:
        if not is_installed("tensorboard") and not is_installed("tensorboardX"):
            require("tensorboard", extra="tensorboard")
        super().__init__(save_dir, root_dir, name, version, prefix)
        self._log_graph = log_graph
        self._default_hp_metric = default_hp_metric
        self._sub_dir = None if sub_dir is None else os.fspath(sub_dir)
        # The writer's own options are named above, since that is how the CLI knows them.
        self._kwargs = kwargs | {"comment": comment, "purge_step": purge_step, "filename_suffix": filename_suffix}
        self._kwargs |= {"max_queue": max_queue, "flush_secs": flush_secs}
        self.hparams: dict[str, Any] = {}

    @property
    def sub_dir(self) -> str | None:
        """The folder inside the run's folder that takes the events, if any."""
        return self._sub_dir

    @property
    def log_dir(self) -> str:
        run = super().log_dir
        return os.path.expandvars(os.path.join(run, self.sub_dir) if self.sub_dir else run)

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The `SummaryWriter`, for images, histograms and the like."""
        if self._experiment is None:
            files.makedirs(self.log_dir)
            self._experiment = _backend().SummaryWriter(self.log_dir, **self._kwargs)
        return self._experiment

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        writer = self.experiment
        for name, value in self._prefixed(metrics).items():
            if isinstance(value, dict):
                writer.add_scalars(name, value, step)
                continue
            try:
                number = float(to_python(value))
            except (TypeError, ValueError, RuntimeError) as error:
                raise ValueError(f"TensorBoard plots single numbers, but {name!r} is {value!r}.") from error
            writer.add_scalar(name, number, step)

    @rank_zero_only
    def log_hyperparams(self, params: Params, metrics: dict[str, Any] | None = None, step: int | None = None) -> None:
        """Record the settings; `metrics` names the values that the HParams tab compares runs by."""
        params = convert_params(logged_form(params))
        self.hparams.update(params)
        if metrics is None:
            metrics = {"hp_metric": -1} if self._default_hp_metric else {}
        elif not isinstance(metrics, Mapping):
            metrics = {"hp_metric": metrics}
        if metrics:
            self.log_metrics(metrics, step)
            # `add_hparams` would start a second run in a subfolder.
            for summary in _backend(".summary").hparams(sanitize_params(flatten_dict(params)), dict(metrics)):
                self.experiment._get_file_writer().add_summary(summary, step)

    @rank_zero_only
    def log_graph(self, model: LightningModule, input_array: Tensor | None = None) -> None:
        """Trace the model. The Trainer's own call, which passes no input, counts only with `log_graph=True`."""
        if input_array is None:
            if getattr(model, "_trainer", None) is not None and not self._log_graph:
                return
            input_array = getattr(model, "example_input_array", None)
        if isinstance(input_array, tuple) or hasattr(input_array, "shape"):
            model = getattr(model, "_original_module", model)
            self.experiment.add_graph(model, prepare_example(model, input_array))
        else:
            rank_zero_warn(
                "No graph was logged: tracing needs a tensor or a tuple of tensors as `input_array` or"
                f" `model.example_input_array`, and got {type(input_array).__name__}."
            )

    @rank_zero_only
    def save(self) -> None:
        from fulmen.storage.hparams_files import save_hparams_to_yaml

        if self._experiment is not None:
            self._experiment.flush()
        path = os.path.join(self.log_dir, self.NAME_HPARAMS_FILE)
        # A search by the Tuner leaves an empty file, which must not stand in for the fit's.
        if files.exists(self.log_dir) and (not files.exists(path) or (self._wrote_no_hparams and self.hparams)):
            save_hparams_to_yaml(path, self.hparams)
            self._wrote_no_hparams = not self.hparams

    @rank_zero_only
    def finalize(self, status: str) -> None:
        self.save()
        if self._experiment is not None:
            self._experiment.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"hparams": {}, **state})
