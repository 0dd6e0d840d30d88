"""Pruning during training, with `torch.nn.utils.prune`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.utils import prune

from fulmen._torch.private import pruned_names
from fulmen.core.callback import Callback
from fulmen.dialect import current_dialect
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.overrides import signature_of
from fulmen.utilities.rank_zero import rank_zero_info

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer

Targets = Sequence[tuple[nn.Module, str]]
_METHODS = {
    "ln_structured": prune.LnStructured,
    "l1_unstructured": prune.L1Unstructured,
    "random_structured": prune.RandomStructured,
    "random_unstructured": prune.RandomUnstructured,
}


def _at(setting: Any, epoch: int) -> Any:
    return setting(epoch) if callable(setting) else setting


def _is_parameter(layer: nn.Module, name: str) -> bool:
    """A parameter that is being pruned goes by another name, and a plain tensor stands in for it."""
    return any(isinstance(getattr(layer, it, None), nn.Parameter) for it in (name, f"{name}_orig"))


class ModelPruning(Callback):
    """Prunes `amount` of the remaining weights after each epoch.

    `pruning_fn` names a function of `torch.nn.utils.prune` or is a `BasePruningMethod` class. `amount`,
    `apply_pruning` and `use_lottery_ticket_hypothesis` (rewind the survivors) may be functions of the epoch.
    """

    PARAMETER_NAMES = ("weight", "bias")
    _load_hook: Any = None

    def __init__(
        self,
        pruning_fn: Callable | str,
        parameters_to_prune: Targets = (),
        parameter_names: list[str] | None = None,
        use_global_unstructured: bool = True,
        amount: float | Callable[[int], float] = 0.5,
        apply_pruning: bool | Callable[[int], bool] = True,
        make_pruning_permanent: bool = True,
        use_lottery_ticket_hypothesis: bool | Callable[[int], bool] = True,
        resample_parameters: bool = False,
        pruning_dim: int | None = None,
        pruning_norm: int | None = None,
        verbose: int = 0,
        prune_on_train_epoch_end: bool = True,
    ) -> None:
        self._parameters_to_prune = parameters_to_prune
        self._parameter_names = parameter_names or self.PARAMETER_NAMES
        self._use_global_unstructured = use_global_unstructured
        self.amount = amount
        self._apply_pruning = apply_pruning
        self._make_pruning_permanent = make_pruning_permanent
        self._use_lottery_ticket_hypothesis = use_lottery_ticket_hypothesis
        self._resample_parameters = resample_parameters
        self._verbose = verbose
        self._prune_on_train_epoch_end = prune_on_train_epoch_end
        self._original_layers: dict[int, nn.Module] = {}
        for name in self._parameter_names:
            check_choice("parameter_names", name, self.PARAMETER_NAMES)
        check_choice("verbose", verbose, (0, 1, 2))
        if not (isinstance(amount, int | float) or callable(amount)):
            raise MisconfigurationException(f"`amount` must be a share, a count or a function, not {amount!r}.")
        self._choose_method(pruning_fn, pruning_dim, pruning_norm)

    def _choose_method(self, method: Any, dim: int | None, norm: int | None) -> None:
        if isinstance(method, str):
            check_choice("pruning_fn", method.lower(), _METHODS)
            method = _METHODS[method.lower()]
        elif not (isinstance(method, type) and issubclass(method, prune.BasePruningMethod)):
            raise MisconfigurationException(
                f"`pruning_fn` must be a name or a BasePruningMethod class, not {method!r}."
            )
        if self._use_global_unstructured and method.PRUNING_TYPE != "unstructured":
            raise MisconfigurationException(f"{method.__name__} prunes per layer: set `use_global_unstructured=False`.")
        self.pruning_fn, self._global_kwargs = method, {}
        for keyword, argument, value in (("dim", "pruning_dim", dim), ("n", "pruning_norm", norm)):
            if keyword in signature_of(method).parameters and value is not None:
                self._global_kwargs[keyword] = value
            elif keyword in signature_of(method).parameters and method in _METHODS.values():
                raise MisconfigurationException(f"{method.__name__} needs `{argument}`.")

    def filter_parameters_to_prune(self, parameters_to_prune: Targets = ()) -> Targets:
        """Override this to choose among the `(module, parameter name)` pairs."""
        return parameters_to_prune

    @staticmethod
    def sanitize_parameters_to_prune(
        pl_module: nn.Module, parameters_to_prune: Targets = (), parameter_names: Sequence[str] = ()
    ) -> Targets:
        """The given pairs once checked, or else every parameter of the model with one of the names."""
        layers = [it for it in pl_module.modules() if not isinstance(it, nn.Sequential | nn.ModuleList | nn.ModuleDict)]
        if not parameters_to_prune:
            names = parameter_names or ModelPruning.PARAMETER_NAMES
            pairs = ((layer, name) for name in names for layer in layers)
            return [(layer, name) for layer, name in pairs if _is_parameter(layer, name)]
        for pair in parameters_to_prune:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and pair[0] in layers and hasattr(*pair)):
                raise MisconfigurationException(
                    f"`parameters_to_prune` holds {pair!r}, which is not a layer of the model and a parameter's name."
                )
        return parameters_to_prune

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pairs = self.sanitize_parameters_to_prune(pl_module, self._parameters_to_prune, self._parameter_names)
        self._parameters_to_prune = self.filter_parameters_to_prune(pairs)
        if self._use_lottery_ticket_hypothesis and not prune.is_pruned(pl_module):
            copies = {layer: copy.deepcopy(layer) for layer, _ in self._parameters_to_prune}
            self._original_layers = {i: copies[layer] for i, (layer, _) in enumerate(self._parameters_to_prune)}
        if not self._make_pruning_permanent:
            self._load_hook = pl_module.register_load_state_dict_pre_hook(self._make_room_for_masks)

    def _make_room_for_masks(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for layer, name, key in self._keyed(model):
            if f"{prefix}{key}_mask" in state and not hasattr(layer, f"{name}_mask"):
                prune.identity(layer, name)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._load_hook is not None:
            self._load_hook.remove()
            self._load_hook = None

    def _keyed(self, model: nn.Module) -> list[tuple[nn.Module, str, str]]:
        """Each pruned layer and parameter name, with the parameter's key in the state dict."""
        paths = {layer: path for path, layer in model.named_modules()}
        return [(layer, name, f"{paths[layer]}.{name}".lstrip(".")) for layer, name in self._parameters_to_prune]

    def apply_pruning(self, amount: float) -> None:
        """Prune this share, or this many, of the weights that are left."""
        pairs, options = self._parameters_to_prune, {"amount": amount, **self._global_kwargs}
        if self._use_global_unstructured:
            prune.global_unstructured(pairs, self.pruning_fn, **options)
        else:
            for layer, name in pairs:
                self.pruning_fn.apply(layer, name, **options)
        if self._verbose:
            masks = [getattr(layer, f"{name}_mask") for layer, name in pairs]
            counts = [(int((mask == 0).sum()), mask.numel()) for mask in masks]
            zeros, total = map(sum, zip(*counts, strict=True))
            rank_zero_info(f"Pruned {zeros} of {total} weights so far ({zeros / total:.2%}).")
            for (layer, name), (zeros, total) in zip(pairs, counts, strict=True) if self._verbose == 2 else ():
                rank_zero_info(f"  {layer!r}.{name}: {zeros} of {total} ({zeros / total:.2%})")

    def apply_lottery_ticket_hypothesis(self) -> None:
        """Rewind the surviving weights to their initial values, or to new ones with `resample_parameters`."""
        sources: dict[int, nn.Module] = {}
        for index, (layer, name) in enumerate(self._parameters_to_prune):
            if id(layer) not in sources:
                source = sources[id(layer)] = self._original_layers[index]
                if self._resample_parameters and hasattr(source, "reset_parameters"):
                    sources[id(layer)] = copy.deepcopy(source)
                    sources[id(layer)].reset_parameters()  # type: ignore[operator]
            moved = hasattr(layer, f"{name}_orig") and current_dialect().rewinds_pruned_weights
            getattr(layer, f"{name}_orig" if moved else name).data.copy_(getattr(sources[id(layer)], name).data)

    def make_pruning_permanent(self, module: nn.Module) -> None:
        """Write the masks into the weights and remove them."""
        for layer in module.modules():
            for name in pruned_names(layer):
                prune.remove(layer, name)

    def _run_pruning(self, current_epoch: int) -> None:
        if _at(self._apply_pruning, current_epoch) and (amount := _at(self.amount, current_epoch)):
            self.apply_pruning(amount)
            if _at(self._use_lottery_ticket_hypothesis, current_epoch):
                self.apply_lottery_ticket_hypothesis()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._prune_on_train_epoch_end:
            self._run_pruning(trainer.current_epoch)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._prune_on_train_epoch_end and not trainer.sanity_checking and trainer.state.fn == "fit":
            self._run_pruning(trainer.current_epoch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._make_pruning_permanent:
            self.make_pruning_permanent(pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._make_pruning_permanent:
            state = checkpoint["state_dict"]
            for key in [key.removesuffix("_mask") for key in state if key.endswith("_mask")]:
                if f"{key}_orig" in state:
                    state[key] = state.pop(f"{key}_orig") * state.pop(f"{key}_mask")

    def state_dict(self) -> dict[str, Any]:
        pairs = list(enumerate(self._parameters_to_prune))
        # The next round ranks the masked weights as of the last forward pass, so those are kept beside the masks.
        pruned = {
            index: (getattr(layer, f"{name}_mask").bool(), getattr(layer, name).detach())
            for index, (layer, name) in pairs
            if hasattr(layer, f"{name}_mask")
        }
        initial = {i: getattr(self._original_layers[i], name).data for i, (_, name) in pairs if self._original_layers}
        return {"fulmen": {"pruned": pruned, "initial": initial}}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("callbacks", {}).get(self.state_key, {}).get("fulmen")
        if saved is None or trainer.state.fn != "fit":
            return
        for index, (layer, name) in enumerate(self._parameters_to_prune):
            if index in saved["initial"] and self._original_layers:
                getattr(self._original_layers[index], name).data.copy_(saved["initial"][index])
            if index in saved["pruned"]:
                mask, masked = saved["pruned"][index]
                prune.identity(layer, name)
                getattr(layer, f"{name}_mask").copy_(mask)
                setattr(layer, name, masked.to(trainer.strategy.root_device))
