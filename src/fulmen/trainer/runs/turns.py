"""Which of a program's fits this is. The folds of a cross-validation may differ in nothing else that we can see."""

from __future__ import annotations

import dataclasses
import weakref
from typing import TYPE_CHECKING

import torch

from fulmen.data.own_state import digest
from fulmen.storage.run_records import whole_path
from fulmen.trainer.runs.identity import Identity, picks_new_folder, savers_of, switches_of

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


@dataclasses.dataclass
class Fit:
    """A run that this program has begun."""

    identity: Identity
    module: weakref.ref[object]
    logger: weakref.ref[object] | None
    first_weights: int
    is_finished: bool = False
    is_cut_off: bool = False  # by a fault of the machine, after which programs try again

    def is_like(self, new: Identity, but: str = "") -> bool:
        old = self.identity
        return old.settings == new.settings and not (old.has_other_data(new, but) or old.has_other_seed(new))

    def goes_on_in(self, new: Fit, shares_folder: bool) -> bool:
        """Whether a later `fit` that asks to resume means this run, and is not the next fold, seed or member."""
        old, identity = self.identity, new.identity
        if old.module != identity.module:
            return False
        if not self.is_finished:
            # Made-up data comes out differently each time that it is made without a seed.
            is_like = self.is_like(identity, but="(values)" if identity.seed is None else "")
            return bool(identity.name) or self.module() is new.module() or is_like
        shares_logger = self.logger is not None and self.logger() is (new.logger and new.logger())
        shares_folder = shares_folder or shares_logger or bool(identity.name)
        if not shares_folder or old.limits != identity.limits:
            return shares_folder
        starts_alike = identity.seed is None or self.first_weights == new.first_weights or self.module() is new.module()
        return starts_alike and self.is_like(identity)


_FITS: dict[str, list[Fit]] = {}


def count_fit(trainer: Trainer, identity: Identity, resumes: bool, continues: Identity | None) -> Fit:
    """Set `identity.fit`. Fits are counted apart if they have other names, or else other modules or hyperparameters."""
    savers, module = savers_of(trainer), trainer.lightning_module
    given = [whole_path(saver.dirpath) for saver in savers if saver.dirpath and not saver.folder_is_derived]
    place = [whole_path(trainer.default_root_dir), given, [getattr(it, "_name", "") for it in trainer.loggers[:1]]]
    hparams = {name: it for name, it in identity.settings.items() if name.startswith("hparams.")}
    earlier = _FITS.setdefault(ascii([identity.name or [identity.module, hparams, identity.filenames], place]), [])
    weights = digest([parameter.data for parameter in module.parameters() if type(parameter) is torch.nn.Parameter])
    fit = Fit(identity, weakref.ref(module), None if trainer.logger is None else weakref.ref(trainer.logger), weights)
    shares_folder = any(saver.dirpath for saver in savers) or not picks_new_folder(trainer)
    if resumes and earlier and earlier[-1].is_cut_off:  # a retry may flip a switch, such as one that saves memory
        old = earlier[-1].identity.settings
        identity.settings |= {name: old[name] for name in switches_of(module) & old.keys() & identity.settings.keys()}
    same = [it for it in earlier if it.goes_on_in(fit, shares_folder)] if resumes else []
    alike = [it for it in same if it.is_like(identity)]
    before = continues or next((it.identity for it in reversed(alike or same)), None)
    identity.fit = len(earlier) if before is None else min(before.fit, len(earlier))
    identity.phase = 0 if before is None else before.phase + 1
    if not trainer.fast_dev_run:
        earlier[identity.fit : identity.fit + 1] = [fit]
    return fit


def forget_fit(fit: Fit) -> None:
    """For a fit that trained nothing, such as the Tuner's. A later start of the program may leave it out."""
    for fits in _FITS.values():
        if fits and fits[-1] is fit:
            fits.pop()
