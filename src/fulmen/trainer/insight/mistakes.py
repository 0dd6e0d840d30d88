"""Slips that would let a run end well and yet not do what was meant."""

from __future__ import annotations

import difflib
import inspect
import re
from typing import Any

from fulmen._torch.private import is_batch_norm
from fulmen.core.callback import Callback
from fulmen.core.datamodule import LightningDataModule
from fulmen.core.module import LightningModule
from fulmen.trainer.context import RunContext
from fulmen.utilities.overrides import is_overridden

_HOOK = re.compile(r"on_(?!gpu)\w+|\w+_(step|dataloader)|configure_\w+|prepare_data|transfer_batch_to_device")
_SYNONYMS = {"val": "validation", "valid": "validation", "validate": "validation", "training": "train"}
_SYNONYMS |= {"testing": "test", "prediction": "predict", "begin": "start", "loader": "dataloader"}
_LIKENESS = 0.93  # a letter or two. `train_step` and `shared_step` are further from any hook than that.


def _spelt_alike(name: str) -> str:
    return "_".join(_SYNONYMS.get(word, word) for word in name.lower().split("_"))


def check_spelling(context: RunContext, owners: list[Any]) -> None:
    """Warn of a method whose name is nearly that of a hook which its object does not define."""
    for owner in owners:
        base = next((it for it in (LightningModule, LightningDataModule, Callback) if isinstance(owner, it)), None)
        classes = [it for it in type(owner).__mro__ if base is not None and it not in base.__mro__]
        methods = [(name, value) for it in classes for name, value in vars(it).items() if inspect.isfunction(value)]
        # By the function's module, since under the alias our classes bear Lightning's.
        own = {name for name, method in methods if not str(method.__module__).startswith("fulmen.")}
        own = {name for name in own if not name.startswith("_") and not hasattr(base, name)}
        hooks = {_spelt_alike(name): name for name in dir(base) if _HOOK.fullmatch(name)} if own else {}
        for name in sorted(own):
            shuffled = [hook for hook in hooks if sorted(hook) == sorted(_spelt_alike(name))]
            for near in shuffled[:1] or difflib.get_close_matches(_spelt_alike(name), hooks, 1, _LIKENESS):
                if not is_overridden(hooks[near], owner, base):
                    where = f"{type(owner).__name__}.{name}"
                    context.warn_once(
                        where, f"`{where}` is no hook, so the Trainer never calls it. Is `{hooks[near]}` meant?"
                    )


def check_training_start(context: RunContext, batches: float) -> None:
    settings, module = context.settings, context.hooks.module
    if settings.loggers and batches < settings.log_every_n_steps and not settings.fast_dev_run:
        context.warn_once(
            "log interval",
            f"An epoch has fewer batches ({batches}) than log_every_n_steps={settings.log_every_n_steps}, so some"
            " epochs log no step values. Lower it to see them.",
        )
    # Frozen parts, and batch norm with fixed statistics, are in eval mode on purpose.
    idle = [
        name or type(module).__name__
        for name, part in module.named_modules()
        if not part.training and not is_batch_norm(part) and any(it.requires_grad for it in part.parameters(False))
    ]
    if idle:
        context.warn_once(
            "eval mode",
            f"{len(idle)} modules with weights to train, such as `{idle[0]}`, are in eval mode, which turns dropout off"
            " and freezes batch norm. If that is not intended, call `.train()` on them before `fit`.",
        )
