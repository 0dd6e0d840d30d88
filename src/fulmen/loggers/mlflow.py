"""Logging to MLflow."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fulmen.loggers.logger import Params, convert_params, flatten_dict, rank_zero_experiment, to_python
from fulmen.loggers.uploading import UploadingLogger
from fulmen.storage.interpolations import logged_form
from fulmen.utilities.imports import require
from fulmen.utilities.rank_zero import rank_zero_only, rank_zero_warn

_PARAMS_PER_CALL, _PARAM_LENGTH = 100, 250  # what every MLflow server accepts
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # in an object's text, which would differ for each copy
_STATUSES = {"success": "FINISHED", "finished": "FINISHED", "failed": "FAILED"}


def _mlflow(submodule: str) -> Any:
    return require(f"mlflow.{submodule}", extra="mlflow")


def _valid_name(name: str) -> str:
    valid = re.sub(r"[^\w/. -]", "", name)
    if valid != name:
        rank_zero_warn(
            f"MLflow refuses some characters of {name!r}; it is logged as {valid!r}.", category=RuntimeWarning
        )
    return valid


class MLFlowLogger(UploadingLogger):
    """Logs to an MLflow run: at `tracking_uri`, else at `MLFLOW_TRACKING_URI`, else in files under `save_dir`.

    `run_id` continues a run. `log_model=True` uploads the checkpoints when training ends, and "all" uploads each
    as it is written.
    """

    def __init__(
        self,
        experiment_name: str = "lightning_logs",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: dict[str, Any] | None = None,
        save_dir: str | None = "./mlruns",
        log_model: str | bool = False,
        prefix: str = "",
        artifact_location: str | None = None,
        run_id: str | None = None,
        synchronous: bool | None = None,
    ) -> None:
        _mlflow("tracking")
        super().__init__(log_model)
        self._experiment_name = experiment_name
        self._experiment_id: str | None = None
        self._run_name = run_name
        self._run_id = run_id
        self._tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or f"file:{save_dir}"
        self.tags = tags
        self._prefix = prefix
        self._artifact_location = artifact_location
        self._log_batch_kwargs = {} if synchronous is None else {"synchronous": synchronous}
        self._mlflow_client: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mlflow_client": None}

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The `MlflowClient`. The first use finds or creates the experiment and the run."""
        if self._mlflow_client is None:
            client = _mlflow("tracking").MlflowClient(self._tracking_uri)
            run = client.get_run(self._run_id) if self._run_id else self._create_run(client)
            self._mlflow_client, self._run_id, self._experiment_id = client, run.info.run_id, run.info.experiment_id
        return self._mlflow_client

    def _create_run(self, client: Any) -> Any:
        found = client.get_experiment_by_name(self._experiment_name)
        if found is None:
            experiment_id = client.create_experiment(self._experiment_name, self._artifact_location)
        else:
            experiment_id = found.experiment_id
        tags = {**(self.tags or {}), **({"mlflow.runName": self._run_name} if self._run_name else {})}
        return client.create_run(experiment_id, tags=_mlflow("tracking.context.registry").resolve_tags(tags))

    @property
    def run_id(self) -> str | None:
        """The run's id."""
        _ = self.experiment
        return self._run_id

    @property
    def experiment_id(self) -> str | None:
        """The experiment's id."""
        _ = self.experiment
        return self._experiment_id

    @property
    def name(self) -> str | None:
        return self.experiment_id

    @property
    def version(self) -> str | None:
        return self.run_id

    @property
    def save_dir(self) -> str | None:
        scheme, _, path = self._tracking_uri.partition(":")
        return path.removeprefix("//") if scheme == "file" else None

    @rank_zero_only
    def log_hyperparams(self, params: Params) -> None:
        flat = flatten_dict(convert_params(logged_form(params)))
        texts = {_valid_name(name): _ADDRESS.sub("", str(value))[:_PARAM_LENGTH] for name, value in flat.items()}
        logged = self.experiment.get_run(self.run_id).data.params if texts else {}
        for name in sorted(name for name, text in texts.items() if name in logged and logged[name] != text):
            self.experiment.set_tag(self.run_id, f"changed/{name}", texts[name])  # a parameter has one value for good
        entries = [_mlflow("entities").Param(name, text) for name, text in texts.items() if name not in logged]
        for first in range(0, len(entries), _PARAMS_PER_CALL):
            batch = entries[first : first + _PARAMS_PER_CALL]
            self.experiment.log_batch(self.run_id, params=batch, **self._log_batch_kwargs)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        now, entries = int(time.time() * 1000), []
        for name, value in self._prefixed(metrics).items():
            if isinstance(value, str):
                rank_zero_warn(f"MLflow metrics are numbers, so the text in {name!r} is not logged.")
            else:
                entries.append(_mlflow("entities").Metric(_valid_name(name), to_python(value), now, step or 0))
        self.experiment.log_batch(self.run_id, metrics=entries, **self._log_batch_kwargs)

    @rank_zero_only
    def finalize(self, status: str = "success") -> None:
        if self._experiment_id is not None:
            self._upload_kept_checkpoints()
            self.experiment.set_terminated(self.run_id, _STATUSES.get(status, status))

    def _upload(self, path: str, about: dict[str, Any], aliases: list[str]) -> None:
        folder = Path(path).stem
        self.experiment.log_artifact(self.run_id, path, folder)
        self.experiment.log_dict(self.run_id, about, f"{folder}/metadata.yaml")
        self.experiment.log_text(self.run_id, str(aliases), f"{folder}/aliases.txt")
