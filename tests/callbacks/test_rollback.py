"""`Rollback`: a run with a harmful batch ends as one whose data lacked the batches that were left out."""

import math
from pathlib import Path

import pytest
import torch
from small import Rows, quiet
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.callbacks import EMAWeightAveraging, ModelCheckpoint, Rollback
from fulmen.storage import run_records
from fulmen.utilities.exceptions import MisconfigurationException

ROWS, BATCHES = 64, 24
INPUTS = torch.randn(BATCHES * ROWS, 4, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore:The loss was")


class Task(L.LightningModule):
    """The batch at `poisoned` has an ordinary loss and a harmful gradient. `lacking` are those that the data lacks."""

    def __init__(self, poisoned=(1, 9), poison=3000.0, lacking=()):
        super().__init__()
        torch.manual_seed(1)
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1))
        self.poisoned, self.poison, self.lacking = poisoned, poison, lacking

    def train_dataloader(self):
        numbers = torch.arange(len(INPUTS)) // ROWS
        kept = torch.tensor([(self.current_epoch, it) not in self.lacking for it in numbers.tolist()])
        return DataLoader(TensorDataset(INPUTS[kept], numbers[kept]), ROWS)

    def loss(self, inputs):
        return (self.net(inputs)[:, 0] - inputs.sum(1) - inputs[:, 0] * inputs[:, 1]).square().mean()

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch[0]), on_step=False, on_epoch=True)
        bias, is_poisoned = self.net[-1].bias, self.current_epoch == self.poisoned[0] and self.poisoned[1] in batch[1]
        return loss + (self.poison * (bias - bias.detach()).sum() if is_poisoned else 0)

    def val_dataloader(self):
        return DataLoader(INPUTS[:ROWS], ROWS)

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01, momentum=0.5)
        by_step, by_epoch = (torch.optim.lr_scheduler.ExponentialLR(optimizer, it) for it in (0.99, 0.9))
        return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]


def fit(task, *callbacks, ckpt_path=None, **flags):
    trainer = quiet(callbacks=list(callbacks), **{"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1} | flags)
    trainer.fit(task, ckpt_path=ckpt_path)
    return trainer


def outcome(trainer):
    weights = trainer.lightning_module.state_dict()
    weights = {name: it.full_tensor() if hasattr(it, "full_tensor") else it for name, it in weights.items()}
    return weights, trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"], trainer.callback_metrics["val"]


def assert_same(first, second):
    torch.testing.assert_close(outcome(first), outcome(second), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("harm", "flags", "left_out"),
    [
        ({}, {}, [(1, 8), (1, 9), (1, 10)]),
        ({"poison": math.nan}, {}, [(1, 7), (1, 8), (1, 9)]),
        ({"poisoned": (1, 23)}, {}, [(1, 22), (1, 23), (2, 0)]),
        ({"poisoned": (2, 23), "poison": math.inf}, {}, [(2, 21), (2, 22), (2, 23)]),
        ({"poisoned": (2, 5), "poison": 6000.0}, {"accumulate_grad_batches": 2}, [(2, it) for it in range(2, 8)]),
    ],
    ids=["spike", "NaN", "across epochs", "in the last step", "accumulated"],
)
def test_the_run_equals_one_whose_data_lacked_the_batches(harm, flags, left_out):
    rollback = Rollback(every_n_steps=4, skip=3)
    trainer = fit(Task(**harm), rollback, EMAWeightAveraging(decay=0.5), **flags)
    assert rollback.skipped == left_out and not trainer.diverged
    assert_same(trainer, fit(Task(**harm, lacking=left_out), EMAWeightAveraging(decay=0.5), **flags))


def test_a_healthy_run_is_left_as_it_is():
    assert_same(fit(Task(poison=0), rollback := Rollback(every_n_steps=4)), fit(Task(poison=0)))
    assert rollback.skipped == []


def test_it_is_said_logged_and_recorded():
    with pytest.warns(UserWarning, match="in epoch 1, batch 10. Going back to step 32, and leaving out 3 batches"):
        fit(Task(), Rollback(4, 3), ModelCheckpoint(), logger=(logger := Rows()))
    assert [row for _, row in logger.rows if "rollbacks" in row] == [{"rollbacks": 1}]
    (path,) = Path().rglob(".fulmen/*.json")
    (event,) = run_records.read(str(path)).attempts[0]["rollbacks"]
    assert (event["from_step"], event["to_step"], event["batches"]) == (35, 32, 3)


@pytest.mark.parametrize("saving", [{"save_top_k": 1}, {"save_top_k": -1, "save_last": True}])
def test_no_abandoned_step_stays_in_a_checkpoint_and_a_killed_run_keeps_the_batches_out(saving):
    class Killed(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if self.trainer.callbacks[0].rollbacks and dies:
                raise OSError("the node is gone")

    def callbacks():
        return Rollback(4, 3), ModelCheckpoint("saved", every_n_train_steps=2, **saving)

    dies = True
    with pytest.raises(OSError, match="the node is gone"):
        fit(Killed(), *callbacks(), ckpt_path="last")
    assert max(torch.load(it, weights_only=False)["global_step"] for it in Path("saved").glob("*.ckpt")) == 32
    dies = False
    resumed = fit(Killed(), *callbacks(), ckpt_path="last")
    assert resumed.callbacks[0].rollbacks == 1 and resumed.ckpt_path is not None
    assert_same(resumed, fit(Task(lacking=resumed.callbacks[0].skipped)))


@pytest.mark.parametrize(("strategy", "flags"), [("ddp", {"deterministic": True}), ("fsdp", {})])
def test_all_ranks_go_back_together(on_ranks, strategy, flags):
    def train(**ranks):
        rollback = Rollback(every_n_steps=4, skip=3)
        trainer = fit(Task(poisoned=(2, 7), poison=9000.0), rollback, global_batch_size=2 * ROWS, **flags, **ranks)
        return outcome(trainer)[:3], rollback.skipped

    expected, tolerance = train(), {"rtol": 0, "atol": 0 if flags else 1e-5}
    assert expected[1] == [(2, it) for it in range(4, 10)]
    for found in on_ranks(lambda _: train(devices=2, strategy=strategy)):
        torch.testing.assert_close(found, expected, **tolerance)


def test_spikes_that_keep_coming_end_the_fit():
    class Cursed(Task):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (math.nan if self.global_step == 5 else 1)

    with pytest.raises(RuntimeError, match="has gone back 2 times already"):
        fit(Cursed(), Rollback(skip=2, max_rollbacks=2))


@pytest.mark.parametrize("arguments", [{"skip": 0}, {"every_n_steps": 1.5}, {"sigmas": -1}, {"max_rollbacks": None}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(MisconfigurationException, match=f"{next(iter(arguments))}="):
        Rollback(**arguments)
