"""The data of a project, in one object."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from fulmen.core.argparsing import ArgparseMethods
from fulmen.core.hooks import DataHooks
from fulmen.core.hparams import HyperparametersMixin
from fulmen.core.loading import class_only, load_from_checkpoint
from fulmen.data.combined import CombinedLoader
from fulmen.data.sizes import sized_len
from fulmen.utilities.overrides import is_overridden, signature_of
from fulmen.utilities.types import MAP_LOCATION

if TYPE_CHECKING:
    from typing_extensions import Self

    from fulmen.trainer.trainer import Trainer


class LightningDataModule(DataHooks, HyperparametersMixin, ArgparseMethods):
    """Prepares data and provides its loaders, so that they can be shared between models."""

    _declares_hooks = True
    name: str | None = None
    CHECKPOINT_HYPER_PARAMS_KEY = "datamodule_hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "datamodule_hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "datamodule_hparams_type"

    def __init__(self) -> None:
        super().__init__()
        self.trainer: Trainer | None = None

    @classmethod
    def from_datasets(
        cls,
        train_dataset: Dataset | Iterable[Dataset] | None = None,
        val_dataset: Dataset | Iterable[Dataset] | None = None,
        test_dataset: Dataset | Iterable[Dataset] | None = None,
        predict_dataset: Dataset | Iterable[Dataset] | None = None,
        batch_size: int = 1,
        num_workers: int = 0,
        **datamodule_kwargs: Any,
    ) -> Self:
        """A data module with a loader for each data set given. The training one is shuffled."""
        parameters = signature_of(cls.__init__).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        shared = {"batch_size": batch_size, "num_workers": num_workers}
        instance = cls(**{key: it for key, it in shared.items() if takes_any or key in parameters}, **datamodule_kwargs)
        datasets = {"train": train_dataset, "val": val_dataset, "test": test_dataset, "predict": predict_dataset}
        for stage, dataset in datasets.items():
            if dataset is not None:
                setattr(instance, f"{stage}_dataloader", _Loaders(dataset, stage == "train", shared))
        return instance

    def state_dict(self) -> dict[str, Any]:
        """What to keep in checkpoints."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    def on_exception(self, exception: BaseException) -> None:
        """Runs when an error or a signal interrupts the run."""

    @class_only
    def load_from_checkpoint(
        cls,
        checkpoint_path: str | Path | IO,
        map_location: MAP_LOCATION = None,
        hparams_file: str | Path | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Build the data module from a checkpoint's hyperparameters, with `kwargs` on top, and restore its state."""
        return load_from_checkpoint(cls, checkpoint_path, map_location, hparams_file, None, weights_only, kwargs)

    def __str__(self) -> str:
        lines = []
        for label, stage in (("Train", "train"), ("Validation", "val"), ("Test", "test"), ("Predict", "predict")):
            try:
                defined = is_overridden(f"{stage}_dataloader", self)
                loaders = CombinedLoader(getattr(self, f"{stage}_dataloader")()).flattened if defined else []
            except Exception:  # printing must work before `setup` has run
                loaders = []
            sizes = [sized_len(getattr(loader, "dataset", None)) for loader in loaders]
            parts = [f"size={'NA' if size is None else size}" for size in sizes]
            text = " ; ".join(f"{number}. {part}" if parts[1:] else part for number, part in enumerate(parts, 1))
            lines.append(f"{{{label} dataloader: {text or None}}}")
        return "\n".join(lines)


class _Loaders:
    """A `*_dataloader` hook for a data set, or for a dict or list of them."""

    def __init__(self, datasets: Any, shuffle: bool, options: dict[str, Any]) -> None:
        self.datasets, self.shuffle, self.options = datasets, shuffle, options

    def __call__(self) -> Any:
        if isinstance(self.datasets, Mapping):
            return {key: self._loader(dataset) for key, dataset in self.datasets.items()}
        return (
            list(map(self._loader, self.datasets))
            if isinstance(self.datasets, Sequence)
            else self._loader(self.datasets)
        )

    def _loader(self, dataset: Any) -> DataLoader:
        return DataLoader(dataset, shuffle=self.shuffle and not isinstance(dataset, IterableDataset), **self.options)
