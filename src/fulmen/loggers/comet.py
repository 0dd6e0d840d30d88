"""Logging to Comet."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from fulmen.loggers.logger import Logger, Params, convert_params, flatten_dict, rank_zero_experiment, to_python
from fulmen.storage.interpolations import logged_form
from fulmen.utilities.imports import require
from fulmen.utilities.rank_zero import rank_zero_only


class CometLogger(Logger):
    """Logs to a Comet experiment, through `comet_ml.start`. Further keywords go to its `ExperimentConfig`.

    The older names `project_name`, `experiment_name`, `save_dir` and `offline` are understood too.
    """

    def __init__(
        self,
        api_key: str | None = None,
        *,
        workspace: str | None = None,
        project: str | None = None,
        experiment_key: str | None = None,
        mode: str | None = None,
        online: bool | None = None,
        prefix: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        os.environ.setdefault("COMET_DISABLE_AUTO_LOGGING", "1")  # its patches would log each value a second time
        comet = require("comet_ml", extra="comet")
        for old, new in (("experiment_name", "name"), ("save_dir", "offline_directory")):
            if (value := kwargs.pop(old, None)) is not None:
                kwargs.setdefault(new, os.fspath(value))
        old_project, offline = kwargs.pop("project_name", None), kwargs.pop("offline", None)
        self._api_key = api_key
        self._workspace = workspace
        self._project_name = project or old_project
        self._experiment_key = experiment_key
        self._mode = mode
        self._online = not offline if online is None and offline is not None else online
        self._prefix = prefix
        self._comet_config = comet.ExperimentConfig(**kwargs)
        self._experiment: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_experiment": None}

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The Comet experiment."""
        if self._experiment is None or not self._experiment.alive:
            self._experiment = require("comet_ml").start(
                api_key=self._api_key,
                workspace=self._workspace,
                project_name=self._project_name,
                experiment_key=self._experiment_key,
                mode=self._mode,
                online=self._online,
                experiment_config=self._comet_config,
            )
            self._experiment_key, self._mode = self._experiment.get_key(), None  # from now on, continue this one
            self._project_name = self._experiment.project_name
        return self._experiment

    def reset_experiment(self) -> None:
        """Drop the client; the next use connects again."""
        self._experiment = None

    @property
    def name(self) -> str | None:
        """The project's name."""
        return self._project_name

    @property
    def version(self) -> str | None:
        return self._experiment_key or self.experiment.get_key()

    @property
    def save_dir(self) -> str | None:
        return self._comet_config.offline_directory

    @rank_zero_only
    def log_hyperparams(self, params: Params) -> None:
        self.experiment.log_parameters(flatten_dict(convert_params(logged_form(params))))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        values = {name: to_python(value) for name, value in metrics.items()}
        epoch = values.pop("epoch", None)
        self.experiment.log_metrics(values, prefix=self._prefix or None, step=step, epoch=epoch)

    @rank_zero_only
    def log_graph(self, model: Module, input_array: Tensor | None = None) -> None:
        self.experiment.set_model_graph(model)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._experiment is not None:
            self._experiment.flush()  # not `end`: a test may follow the fit
