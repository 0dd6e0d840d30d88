"""The lines that a fit ends with, and the notices of growing memory and of a loss that has blown up."""

import logging
import sys
import time
import warnings

import pytest
import torch
from small import Small, fitted, loader, module

from fulmen.callbacks import ModelCheckpoint
from fulmen.history import search
from fulmen.loggers import CSVLogger


def notices(model, *loaders, **flags):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted(model, *loaders, **flags)
    return [str(it.message) for it in caught if "grows" in str(it.message) or "blown" in str(it.message)]


def test_each_second_counts_for_one_part(caplog, monkeypatch):
    def passing(seconds, result=None):
        offset[0] += seconds
        return result

    offset, clock = [0.0], time.perf_counter
    for owner in ("time", "fulmen.trainer.stopwatch", "fulmen.trainer.loops.epoch"):
        monkeypatch.setattr(f"{owner}.perf_counter", lambda: clock() + offset[0])
    model = module(
        training_step=lambda self, batch, _: passing(800, self.loss(batch)),
        validation_step=lambda self, *_: passing(2000),
        on_save_checkpoint=lambda self, _: passing(3000),
    )
    data = loader(collate_fn=lambda rows: passing(200, torch.utils.data.default_collate(rows)))
    saver = ModelCheckpoint(save_on_train_epoch_end=False)  # so that it saves within the validation
    fitted(model, data, loader(2), logger=CSVLogger("logs", ""), callbacks=[saver], max_epochs=1)
    lines = [" ".join(line.split()) for line in caplog.messages[-1].splitlines()]
    assert lines[:3] == [
        "Logs logs/version_0",
        "Checkpoint logs/version_0/checkpoints/epoch=0-step=5.ckpt",
        "Time 2 h 47 min (data 10%, steps 40%, validation 20%, saving 30%)",
    ]
    kept = search.find_one(".").record.attempts[0]
    assert round(kept["seconds"]["saving"], -2) == 3000
    assert sys.platform == "win32" or (kept["peak_memory"]["host"] > 2**26 and lines[3].startswith("Peak memory"))


@pytest.mark.parametrize("how", ["level", "barebones", "nothing on"])
def test_a_quietened_fit_says_none_of_it(how, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "level", logging.WARNING if how == "level" else 0)
    fitted(Small(), **{"level": {"logger": CSVLogger(".")}, "barebones": {"barebones": True}}.get(how, {}))
    assert "Time" not in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="the host's memory is read from /proc")
@pytest.mark.parametrize(("leaks", "count"), [(lambda step: True, 1), (lambda step: 10 < step < 35, 0)])
def test_memory_that_grows_with_each_step(leaks, count):
    def keep(self, *_):
        kept.extend([torch.ones(2**20)] if leaks(self.global_step) else [])

    kept = []
    found = notices(module(on_train_batch_end=keep), loader(120), max_epochs=1, log_every_n_steps=10)
    assert len(found) == count and all("on the host grows with each step" in it for it in found)


@pytest.mark.parametrize("flags", [{}, {"log_every_n_steps": 1}, {"on_nonfinite": "skip"}])
@pytest.mark.parametrize(("large", "told", "status"), [((7, 99), 1, "diverged at 7"), ((7, 9), 0, "finished")])
def test_a_loss_that_has_blown_up_and_stays_finite(large, told, status, flags):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) + 1e5 * (large[0] <= self.global_step <= large[1])

    found = notices(module(training_step=training_step), max_epochs=6, logger=CSVLogger("."), **flags)
    assert len(found) == told and all("since step 7" in it for it in found)
    (run := search.find_one(".")).read()
    assert run.run.state == status
