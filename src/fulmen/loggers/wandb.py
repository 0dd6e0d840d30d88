"""Logging to Weights & Biases."""

from __future__ import annotations

import os
from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from torch.nn import Module

from fulmen.loggers.logger import Params, convert_params, rank_zero_experiment, storable
from fulmen.loggers.uploading import UploadingLogger
from fulmen.storage.interpolations import logged_form
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.imports import require
from fulmen.utilities.rank_zero import rank_zero_only, rank_zero_warn

_STEP = "trainer/global_step"


def _wandb() -> Any:
    return require("wandb", extra="wandb")


class WandbLogger(UploadingLogger):
    """Logs to a W&B run, started on first use. Further keywords go to `wandb.init`.

    `dir` and `id` are other names for `save_dir` and `version`. `log_model=True` uploads the checkpoints when
    training ends, and "all" uploads each as it is written.
    """

    def __init__(
        self,
        name: str | None = None,
        save_dir: str | os.PathLike | None = ".",
        version: str | None = None,
        offline: bool = False,
        dir: str | os.PathLike | None = None,
        id: str | None = None,
        anonymous: bool | None = None,
        project: str | None = None,
        log_model: str | bool = False,
        experiment: Any = None,
        prefix: str = "",
        checkpoint_name: str | None = None,
        add_file_policy: str = "mutable",
        **kwargs: Any,
    ) -> None:
        _wandb()
        super().__init__(log_model)
        if offline and log_model:
            raise MisconfigurationException("An offline run cannot upload checkpoints: drop `offline` or `log_model`.")
        folder = dir or save_dir
        self._save_dir = None if folder is None else os.fspath(folder)
        self._project = project or os.environ.get("WANDB_PROJECT", "lightning_logs")
        self._name = name
        self._id = version or id
        self._offline = offline
        self._experiment = experiment
        self._prefix = prefix
        self._checkpoint_name = checkpoint_name
        self.add_file_policy = add_file_policy
        self._wandb_init = {"name": name, "project": self._project, "dir": self._save_dir, "id": self._id}
        self._wandb_init |= {"resume": "allow", **({"anonymous": "allow"} if anonymous else {}), **kwargs}

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None and rank_zero_only.rank == 0:
            return {**self.__dict__, "_experiment": self.experiment}  # the new process attaches to this one's run
        run = self.version
        return {**self.__dict__, "_experiment": None, "_id": run, "_wandb_init": {**self._wandb_init, "id": run}}

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The W&B run."""
        if self._experiment is None:
            wandb = _wandb()
            if wandb.run is not None:
                rank_zero_warn("WandbLogger joins the W&B run in progress. Call `wandb.finish()` first for a new one.")
            options = {"mode": "offline", **self._wandb_init} if self._offline else self._wandb_init
            folder = options["dir"] and os.path.abspath(options["dir"])  # W&B's service has its own working folder
            self._experiment = wandb.run or wandb.init(**{**options, "dir": folder})
            if not options.get("sync_tensorboard"):
                self._experiment.define_metric(_STEP)
                self._experiment.define_metric("*", step_metric=_STEP, step_sync=True)
        return self._experiment

    @property
    def name(self) -> str | None:
        """The project's name. The run's own is `experiment.name`."""
        return self._project

    @property
    def version(self) -> str | None:
        return self._id if self._experiment is None else self._experiment.id

    @property
    def save_dir(self) -> str | None:
        return self._save_dir

    def watch(self, model: Module, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True) -> None:
        """Have W&B record the model's gradients or parameters."""
        self.experiment.watch(model, log=log, log_freq=log_freq, log_graph=log_graph)

    @rank_zero_only
    def log_hyperparams(self, params: Params) -> None:
        self.experiment.config.update(storable(convert_params(logged_form(params))), allow_val_change=True)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        has_step = step is not None and not self._wandb_init.get("sync_tensorboard")
        self.experiment.log({**self._prefixed(metrics), **({_STEP: step} if has_step else {})})

    @rank_zero_only
    def log_table(
        self,
        key: str,
        columns: list[str] | None = None,
        data: Any = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        """Log a table, from `columns` and `data` or from a pandas `dataframe`."""
        self.log_metrics({key: _wandb().Table(columns=columns, data=data, dataframe=dataframe)}, step)

    log_text = log_table

    @rank_zero_only
    def _log_media(self, kind: str, key: str, items: list[Any], step: int | None, options: dict[str, Any]) -> None:
        if not isinstance(items, list):
            raise TypeError(f"{key!r} must be logged as a list, not as {type(items).__name__}.")
        for name, values in options.items():
            if len(values) != len(items):
                raise ValueError(f"`{name}` needs one entry for each of the {len(items)} items, not {len(values)}.")
        make = getattr(_wandb(), kind)
        media = [make(item, **{name: values[i] for name, values in options.items()}) for i, item in enumerate(items)]
        self.log_metrics({key: media}, step)

    def log_image(self, key: str, images: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """Log images. Each further keyword, such as `caption`, is a list with an entry per image."""
        self._log_media("Image", key, images, step, kwargs)

    def log_audio(self, key: str, audios: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """Log sounds. Each further keyword, such as `sample_rate`, is a list with an entry per sound."""
        self._log_media("Audio", key, audios, step, kwargs)

    def log_video(self, key: str, videos: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """Log videos. Each further keyword, such as `fps`, is a list with an entry per video."""
        self._log_media("Video", key, videos, step, kwargs)

    @staticmethod
    @rank_zero_only
    def download_artifact(
        artifact: str,
        save_dir: str | Path | None = None,
        artifact_type: str | None = None,
        use_artifact: bool | None = True,
    ) -> str:
        """Download an artifact and return its folder. `use_artifact` marks it as an input of the current run."""
        wandb = _wandb()
        fetch = wandb.run.use_artifact if wandb.run is not None and use_artifact else wandb.Api().artifact
        return fetch(artifact, type=artifact_type).download(root=save_dir and os.fspath(save_dir))

    def use_artifact(self, artifact: str, artifact_type: str | None = None) -> Any:
        """Mark an artifact as an input of this run, and return it."""
        return self.experiment.use_artifact(artifact, type=artifact_type)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if status == "success" and self._experiment is not None:
            self._upload_kept_checkpoints()

    def _upload(self, path: str, about: dict[str, Any], aliases: list[str]) -> None:
        name = self._checkpoint_name or f"model-{self.experiment.id}"
        artifact = _wandb().Artifact(name, type="model", metadata=about)
        artifact.add_file(path, name="model.ckpt", policy=self.add_file_policy)
        self.experiment.log_artifact(artifact, aliases=aliases)
