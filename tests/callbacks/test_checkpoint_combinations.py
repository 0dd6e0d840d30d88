"""Features fail where they meet, so this draws combinations of them. Give each new feature an entry in `FEATURES`.

`COMBINATION_SEEDS=500` draws more.
"""

import contextlib
import os
import random
import signal
from pathlib import Path

import pytest
import torch
from small import Small, assert_same_weights, loader, quiet

import fulmen as L
from fulmen import callbacks
from fulmen.plugins import AsyncCheckpointIO
from fulmen.runtime import originals
from fulmen.utilities.exceptions import SIGTERMException

# For each feature, the chance that it is drawn, and its variants. A variant holds arguments of the "saver" and of the
# "trainer", or a function that makes a "callback" or a "plugin".
FEATURES = [
    (0.6, [{"saver": {"monitor": "val", "save_top_k": k}} for k in (1, 1, 2, -1)]),
    (0.3, [{"saver": {"monitor": "val", "restore_best": True}}]),
    (0.5, [{"saver": it} for it in ({"every_n_train_steps": 3}, {"every_n_train_steps": 7}, {"every_n_epochs": 3})]),
    (0.6, [{"saver": {"save_last": it}} for it in (True, "link")]),
    (0.2, [{"saver": {"filename": "model"}}]),
    (0.35, [{"saver": {"save_trainable_only": True}, "base": it} for it in ("small", "large")]),
    (
        0.6,
        [  # each says how many batches make an update, so they exclude each other
            *({"trainer": {"accumulate_grad_batches": it}} for it in (2, 3)),
            *({"trainer": {"global_batch_size": 8, "deterministic": it}} for it in (False, True)),
        ],
    ),
    (0.3, [{"trainer": {"max_steps": it}} for it in (4, 7)]),
    (0.2, [{"trainer": {"validate_at_end": True}}]),
    (0.2, [{"trainer": {"micro_batch_size": 1}}]),
    (0.2, [{"trainer": {"on_nonfinite": "skip"}}]),
    (0.2, [{"trainer": {"precision": "64-true"}}]),
    (
        0.5,
        [
            {"trainer": {"val_check_interval": 2}},
            {"trainer": {"check_val_every_n_epoch": 3}},
            {"trainer": {"val_check_interval": 7, "check_val_every_n_epoch": None}},
        ],
    ),
    (0.3, [{"plugin": AsyncCheckpointIO}]),
    (0.2, [{"callback": lambda: callbacks.EarlyStopping("val", patience=1, strict=False)}]),
    (
        0.3,
        [
            {"callback": lambda: callbacks.EMAWeightAveraging(decay=0.6)},
            {"callback": lambda: callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2)},
        ],
    ),
    (
        0.3,
        [
            {"callback": lambda: callbacks.ModelCheckpoint("saved", "recent-{step}", every_n_train_steps=4)},
            {
                "callback": lambda: callbacks.ModelCheckpoint(
                    "saved", "w{step}", every_n_epochs=2, save_weights_only=True
                )
            },
        ],
    ),
    (0.2, [{"callback": callbacks.Rollback}]),
    (0.1, [{"trainer": {"compile": {"step": True, "backend": "aot_eager"}}}]),  # it traces, and makes no C++
]
HOOKS = ["on_train_batch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end"]


class Model(Small):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch >= 2)

    def training_step(self, batch, batch_idx):
        return self.loss((batch[0] + 0.3 * torch.randn_like(batch[0]), batch[1]))

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))


class Killed(Exception):
    pass


class Stop(L.Callback):
    """Counts the calls of `HOOKS`, and stops the run at one of them."""

    def __init__(self, at=None, by_signal=False):
        self.calls, self.at, self.by_signal = 0, at, by_signal
        vars(self).update(dict.fromkeys(HOOKS, self.count))

    def count(self, *args):
        self.calls += 1
        if self.calls == self.at and not self.by_signal:
            raise Killed
        if self.calls == self.at:
            os.kill(os.getpid(), signal.SIGTERM)


def fit(plan, stop):
    def arguments(owner):
        return {name: value for variant in plan for name, value in variant.get(owner, {}).items()}

    def made(kind):
        return [variant[kind]() for variant in plan if kind in variant]

    L.seed_everything(0, verbose=False)
    model, saver = Model(), callbacks.ModelCheckpoint("saved", **arguments("saver"))
    all_callbacks = [stop, saver, *made("callback")]
    trainer = quiet(max_epochs=4, callbacks=all_callbacks, plugins=made("plugin"), **arguments("trainer"))
    trainer.fit(model, loader(shuffle=True), loader(6, 6), ckpt_path="last")
    return trainer, saver


def weights_in(path, dtype, module=None):
    module = module or Model().to(dtype)
    quiet(precision=64 if dtype is torch.float64 else 32).validate(module, loader(2), ckpt_path=path, verbose=False)
    return module


def outcome(trainer, saver):
    paths = sorted(Path("saved").iterdir())
    return {
        "weights": [it.tolist() for it in trainer.lightning_module.state_dict().values()],
        "files": {it.name: [t.tolist() for t in torch.load(it)["state_dict"].values()] for it in paths},
        "ranking": {Path(path).name: float(score) for path, score in saver.best_k_models.items()},
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(it, marks=[pytest.mark.slow] * (it >= 10))
        for it in range(int(os.getenv("COMBINATION_SEEDS", "60")))
    ],
)
def test_scores_are_true_the_end_is_saved_and_a_stop_changes_nothing(seed, monkeypatch, tmp_path):
    draws = random.Random(seed)
    plan = [draws.choice(variants) for chance, variants in FEATURES if draws.random() < chance]
    if any(variant.get("base") == "large" for variant in plan):
        monkeypatch.setattr(originals, "COPIED_WHOLE", 0)
    for name in ("whole", "parts"):
        Path(name).mkdir()

    monkeypatch.chdir(tmp_path / "whole")
    trainer, saver = fit(plan, counter := Stop())
    expected, ended = outcome(trainer, saver), trainer.lightning_module
    dtype = ended.net[0].weight.dtype
    batch = [it.to(dtype) for it in next(iter(loader(6, 6)))]
    for path, score in saver.best_k_models.items():
        assert weights_in(path, dtype).loss(batch).item() == pytest.approx(score.item(), rel=1e-5), plan
    if (saver.monitor is None or saver.save_last) and not saver.restore_best:
        losses = [weights_in(path, dtype).loss(batch).item() for path in Path("saved").iterdir()]
        assert pytest.approx(ended.loss(batch).item(), rel=1e-6) in losses, plan
    if saver.save_last:
        assert torch.load("saved/last.ckpt")["global_step"] == trainer.global_step, plan
    for path in Path("saved").iterdir():  # the module that has trained takes each file, as a new one does
        assert_same_weights(weights_in(path, dtype, ended), weights_in(path, dtype))

    monkeypatch.chdir(tmp_path / "parts")
    with contextlib.suppress(Killed, SIGTERMException):
        fit(plan, Stop(draws.randint(1, counter.calls), by_signal=draws.random() < 0.5))
    left = {it: it.read_bytes() for it in Path().glob("saved/*.ckpt")}
    trainer, saver = fit(plan, Stop())
    if trainer.ckpt_path is None:  # no file could be resumed from, so any of weights alone are another run's, and stay
        for path, contents in left.items():
            assert path.read_bytes() == contents, plan
            path.unlink()
    assert outcome(trainer, saver) == expected, plan
