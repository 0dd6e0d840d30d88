"""Freezing parts of a model, and thawing them as training goes on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from fulmen._torch.private import child_table, is_batch_norm, tensor_tables
from fulmen.core.callback import Callback
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.overrides import parameters_of
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer

Modules = nn.Module | Iterable[Any]


def multiplicative(epoch: int) -> float:
    """Double the backbone's learning rate each epoch."""
    return 2.0


def _set_trainable(module: nn.Module, trainable: bool) -> None:
    if is_batch_norm(module):
        module.track_running_stats = trainable
    for parameter in module.parameters(recurse=False):
        parameter.requires_grad = trainable


class BaseFinetuning(Callback):
    """A subclass freezes in `freeze_before_training` and thaws in `finetune_function`.

    The parameter groups that it adds, and what it has thawed, come back when a run is resumed.
    """

    _thawed: dict[str, bool] | None = None  # for each parameter and batch norm layer, by name

    def __init__(self) -> None:
        self._internal_optimizer_metadata: dict[int, list[dict[str, Any]]] = {}
        self._restarting = False

    def freeze_before_training(self, pl_module: LightningModule) -> None:
        """Freeze layers, before the optimizers are made."""
        raise NotImplementedError(f"{type(self).__name__} must define `freeze_before_training`.")

    def finetune_function(self, pl_module: LightningModule, epoch: int, optimizer: Optimizer, opt_idx: int = 0) -> None:
        """Thaw layers. Called for each optimizer as an epoch starts; may take the optimizer's index as well."""
        raise NotImplementedError(f"{type(self).__name__} must define `finetune_function`.")

    @staticmethod
    def flatten_modules(modules: Modules) -> list[nn.Module]:
        """The leaves among the modules and their descendants, and the others that have parameters of their own."""
        if isinstance(modules, nn.ModuleDict):
            modules = modules.values()
        if isinstance(modules, nn.Module):
            return [module for module in modules.modules() if tensor_tables(module)[0] or not child_table(module)]
        return [module for item in modules for module in BaseFinetuning.flatten_modules(item)]

    @staticmethod
    def filter_params(modules: Modules, train_bn: bool = True, requires_grad: bool = True) -> Iterator[nn.Parameter]:
        """The parameters with this `requires_grad`; those of batch norm layers only with `train_bn`."""
        for module in BaseFinetuning.flatten_modules(modules):
            if train_bn or not is_batch_norm(module):
                yield from (it for it in module.parameters(recurse=False) if it.requires_grad == requires_grad)

    @staticmethod
    def make_trainable(modules: Modules) -> None:
        """Thaw the modules and their descendants."""
        for module in BaseFinetuning.flatten_modules(modules):
            _set_trainable(module, True)

    @staticmethod
    def freeze_module(module: nn.Module) -> None:
        """Freeze one module's own parameters and batch statistics."""
        _set_trainable(module, False)

    @staticmethod
    def freeze(modules: Modules, train_bn: bool = True) -> None:
        """Freeze the modules and their descendants, except batch norm layers if `train_bn`."""
        for module in BaseFinetuning.flatten_modules(modules):
            _set_trainable(module, train_bn and is_batch_norm(module))

    @staticmethod
    def filter_on_optimizer(optimizer: Optimizer, params: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        """Those of `params` that the optimizer does not hold yet."""
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        params = list(params)
        new = [parameter for parameter in params if id(parameter) not in held]
        if len(new) < len(params):
            rank_zero_warn(
                f"{len(params) - len(new)} thawed parameters are in the optimizer already and keep their learning rate."
                " To avoid that, give the optimizer only parameters with `requires_grad`."
            )
        return new

    @staticmethod
    def unfreeze_and_add_param_group(
        modules: Modules,
        optimizer: Optimizer,
        lr: float | None = None,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
    ) -> None:
        """Thaw modules and add them as a group, at `lr` or else at the first group's rate over `initial_denom_lr`."""
        modules = modules if isinstance(modules, nn.Module) else list(modules)
        BaseFinetuning.make_trainable(modules)
        if new := BaseFinetuning.filter_on_optimizer(optimizer, BaseFinetuning.filter_params(modules, train_bn)):
            rate = optimizer.param_groups[0]["lr"] / initial_denom_lr if lr is None else float(lr)
            optimizer.add_param_group({"params": new, "lr": rate})

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pl_module.configure_model()  # layers made there must exist to be frozen
        self.freeze_before_training(pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._restarting:
            return
        self._restarting = False
        parameters = dict(pl_module.named_parameters())
        for index, saved in self._internal_optimizer_metadata.items():
            trainer.optimizers[index].param_groups[:] = self._apply_mapping_to_param_groups(saved, parameters)
        for name, item in [*parameters.items(), *pl_module.named_modules()]:
            if self._thawed is not None and name in self._thawed:
                switch = "track_running_stats" if isinstance(item, nn.Module) else "requires_grad"
                setattr(item, switch, self._thawed[name])

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.fit_loop.restarting:
            return  # the 1.9 dialect starts a resumed epoch a second time
        required = [it for it in parameters_of(self.finetune_function) if it.default is it.empty]
        wants_index = sum(it.kind < it.VAR_POSITIONAL for it in required) > 3
        names = {parameter: name for name, parameter in pl_module.named_parameters()}
        for index, optimizer in enumerate(trainer.optimizers):
            self.finetune_function(pl_module, trainer.current_epoch, optimizer, *[index] * wants_index)
            self._store(pl_module, index, len(self._internal_optimizer_metadata.get(index, ())), optimizer.param_groups)
        self._thawed = {name: parameter.requires_grad for parameter, name in names.items()}
        self._thawed |= {n: it.track_running_stats for n, it in pl_module.named_modules() if is_batch_norm(it)}

    # finetuning-scheduler calls the next two by these names.

    @staticmethod
    def _apply_mapping_to_param_groups(groups: list[dict[str, Any]], mapping: dict[Any, Any]) -> list[dict[str, Any]]:
        return [{**group, "params": [mapping[it] for it in group["params"]]} for group in groups]

    def _store(self, pl_module: nn.Module, index: int, known: int, groups: list[dict[str, Any]]) -> None:
        """Note an optimizer's groups after the `known` ones, with names in place of parameters."""
        names = {parameter: name for name, parameter in pl_module.named_parameters()}
        saved = self._internal_optimizer_metadata.setdefault(index, [])
        saved += self._apply_mapping_to_param_groups(groups[known if saved else 0 :], names)

    def state_dict(self) -> dict[str, Any]:
        return {"internal_optimizer_metadata": self._internal_optimizer_metadata, "fulmen": self._thawed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restarting = True
        self._internal_optimizer_metadata = state_dict.get("internal_optimizer_metadata", state_dict)
        self._thawed = state_dict.get("fulmen")


class BackboneFinetuning(BaseFinetuning):
    """Thaws `pl_module.backbone` at an epoch, with a small learning rate that `lambda_func(epoch)` then multiplies.

    The rate starts at `backbone_initial_lr`, or at `backbone_initial_ratio_lr` of the first group's.
    With `should_align` it never passes the first group's.
    """

    def __init__(
        self,
        unfreeze_backbone_at_epoch: int = 10,
        lambda_func: Callable[[int], float] = multiplicative,
        backbone_initial_ratio_lr: float = 0.1,
        backbone_initial_lr: float | None = None,
        should_align: bool = True,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
        verbose: bool = False,
        rounding: int = 12,
    ) -> None:
        super().__init__()
        self.unfreeze_backbone_at_epoch = unfreeze_backbone_at_epoch
        self.lambda_func = lambda_func
        self.backbone_initial_ratio_lr = backbone_initial_ratio_lr
        self.backbone_initial_lr = backbone_initial_lr
        self.should_align = should_align
        self.initial_denom_lr = initial_denom_lr
        self.train_bn = train_bn
        self.verbose = verbose
        self.rounding = rounding
        self.previous_backbone_lr: Any = None

    def freeze_before_training(self, pl_module: LightningModule) -> None:
        backbone = getattr(pl_module, "backbone", None)
        if not isinstance(backbone, nn.Module):
            raise MisconfigurationException(f"BackboneFinetuning needs {type(pl_module).__name__}.backbone, a module.")
        self.freeze(backbone)

    def finetune_function(self, pl_module: LightningModule, epoch: int, optimizer: Optimizer, opt_idx: int = 0) -> None:
        if epoch < self.unfreeze_backbone_at_epoch:
            return
        main_rate = optimizer.param_groups[0]["lr"]
        if epoch == self.unfreeze_backbone_at_epoch:
            rate = self.backbone_initial_lr
            rate = main_rate * self.backbone_initial_ratio_lr if rate is None else rate
            self.unfreeze_and_add_param_group(pl_module.backbone, optimizer, rate, self.initial_denom_lr, self.train_bn)
        else:
            rate = self.lambda_func(epoch + 1) * self.previous_backbone_lr
            rate = optimizer.param_groups[-1]["lr"] = min(rate, main_rate) if self.should_align else rate
        self.previous_backbone_lr = rate
        if self.verbose:
            rank_zero_info(f"Learning rate {round(main_rate, self.rounding)}, backbone {round(rate, self.rounding)}")

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "previous_backbone_lr": self.previous_backbone_lr}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.previous_backbone_lr = state_dict["previous_backbone_lr"]
