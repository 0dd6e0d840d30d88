"""Layers whose statistics are computed over all ranks."""

from abc import ABC, abstractmethod

from torch import Tensor, nn


class LayerSync(ABC):
    """Swaps layers for synchronised ones during a run, and back afterwards."""

    @abstractmethod
    def apply(self, model: nn.Module) -> nn.Module:
        """Put the synchronised layers in."""

    @abstractmethod
    def revert(self, model: nn.Module) -> nn.Module:
        """Take them out again."""


class _BatchNorm(nn.modules.batchnorm._BatchNorm):
    """Batch normalisation for any number of dimensions, since `SyncBatchNorm` forgets which it replaced."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


class TorchSyncBatchNorm(LayerSync):
    """What `sync_batchnorm=True` uses: `torch.nn.SyncBatchNorm`, which needs GPUs."""

    def apply(self, model: nn.Module) -> nn.Module:
        return nn.SyncBatchNorm.convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        for name, child in model.named_children():
            setattr(model, name, self.revert(child))
        if not isinstance(model, nn.SyncBatchNorm):
            return model
        plain = _BatchNorm(model.num_features, model.eps, model.momentum, model.affine, model.track_running_stats)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked", "training"):
            setattr(plain, name, getattr(model, name))
        return plain
