"""Callbacks that change weights or learning rates."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from toolbox_model import Net, assert_same_weights, fitted, trainer_with

from fulmen import callbacks
from fulmen.callbacks.spike import TrainingSpikeException
from fulmen.utilities.exceptions import MisconfigurationException

STATEFUL = {
    "accumulation": lambda: callbacks.GradientAccumulationScheduler({1: 3, 2: 2}),
    "swa": lambda: callbacks.StochasticWeightAveraging(0.02, 2, annealing_epochs=2),
    "average": lambda: callbacks.WeightAveraging(use_buffers=False),
    "ema": lambda: callbacks.EMAWeightAveraging(decay=0.7, update_starting_at_step=5, update_starting_at_epoch=1),
    "backbone": lambda: callbacks.BackboneFinetuning(1),
    "pruning": lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2),
    "masks": lambda: callbacks.ModelPruning(
        "l1_unstructured", amount=0.2, make_pruning_permanent=False, use_lottery_ticket_hypothesis=False
    ),
}


EACH_STEP, AFTER_VALIDATION, EACH_EPOCH = (
    {"every_n_train_steps": 1},
    {"save_on_train_epoch_end": False},
    {"save_on_train_epoch_end": True},
)


@pytest.mark.parametrize(
    ("dialect", "when"), [("2", EACH_STEP), ("2", AFTER_VALIDATION), ("2", EACH_EPOCH), ("1.9", EACH_STEP)], ids=str
)
@pytest.mark.parametrize("name", STATEFUL)
def test_a_run_resumes_exactly_from_every_checkpoint(name, when, dialect, monkeypatch):
    monkeypatch.setenv("FULMEN_DIALECT", dialect)
    saver = callbacks.ModelCheckpoint("saved", save_top_k=-1, **when)
    whole = fitted(STATEFUL[name](), saver, model=Net(18), max_epochs=3)
    paths = sorted(Path("saved").iterdir())
    assert len(paths) >= 3
    for path in paths:
        if when != EACH_EPOCH or path != paths[-1]:  # the last epoch's checkpoint leaves nothing to run
            saver = callbacks.ModelCheckpoint("again", save_top_k=0, **when)
            resumed = fitted(STATEFUL[name](), saver, model=Net(18), max_epochs=3, ckpt_path=path)
            assert resumed.global_step == whole.global_step, path
            assert_same_weights(resumed.lightning_module, whole.lightning_module)


@pytest.mark.parametrize("name", STATEFUL)
def test_callbacks_pickle_after_a_fit(name):
    callback = STATEFUL[name]()
    fitted(callback, max_epochs=3)
    assert pickle.loads(pickle.dumps(callback)).state_dict().keys() == callback.state_dict().keys()


class Counting(Net):
    """Each step adds 1 to `count`."""

    def __init__(self):
        super().__init__(12)
        self.count, self.validated = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch, batch_idx):
        return -self.count

    def on_validation_batch_start(self, batch, batch_idx):
        self.validated += [self.count.item()] * (batch_idx == 0)

    def configure_optimizers(self):
        return torch.optim.SGD([self.count], 1.0)


def test_an_average_that_has_not_started_changes_nothing():
    model = Counting()
    ema = callbacks.EMAWeightAveraging(decay=0.5, update_starting_at_step=100)
    trainer = fitted(ema, callbacks.ModelCheckpoint("saved"), model=model)
    assert (model.validated, model.count) == ([0, 2, 4], 4)
    assert Counting.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).count == 4


def test_validation_checkpoints_and_later_evaluation_see_the_average():
    model = Counting()
    trainer = fitted(callbacks.EMAWeightAveraging(decay=0.5), callbacks.ModelCheckpoint("saved"), model=model)
    trainer.validate(model, ckpt_path="best", verbose=False)
    assert (model.validated, model.count) == ([0, 1.5, 3.125, 3.125], 3.125)


def test_swa_ends_on_the_mean_and_restores_the_trainer():
    model = Counting()
    trainer = fitted(callbacks.StochasticWeightAveraging(1.0, 2), model=model, max_epochs=4)
    assert model.count == (2 + 4 + 6) / 3
    assert (trainer.max_epochs, trainer.accumulate_grad_batches, model.backbone[1].momentum) == (4, 1, 0.1)


def test_the_backbone_waits_for_its_epoch():
    frozen = fitted(callbacks.BackboneFinetuning(2)).lightning_module
    thawed = fitted(callbacks.BackboneFinetuning(1))
    assert torch.equal(frozen.backbone[0].weight, Net().backbone[0].weight)
    assert not torch.equal(thawed.lightning_module.backbone[0].weight, Net().backbone[0].weight)
    assert [group["lr"] for group in thawed.optimizers[0].param_groups] == pytest.approx([0.0405, 0.00405])


def test_finetune_function_may_take_the_optimizer_index():
    calls = []

    class Old(callbacks.BaseFinetuning):
        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.backbone, train_bn=False)

        def finetune_function(self, pl_module, epoch, optimizer, opt_idx):
            calls.append((epoch, opt_idx, pl_module.backbone[1].track_running_stats))

    fitted(Old())
    assert calls == [(0, 0, False), (1, 0, False)]


def test_pruned_checkpoints_load_into_a_plain_model():
    pruning = callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], use_global_unstructured=False)
    trainer = fitted(pruning, callbacks.ModelCheckpoint("saved"))
    model = Net.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert model.backbone[0].weight.count_nonzero() == 24 / 4
    assert_same_weights(model, trainer.lightning_module)


def test_each_round_of_pruning_rewinds_to_the_initial_weights():
    weight = fitted(callbacks.ModelPruning("l1_unstructured", amount=0.1), max_epochs=3).lightning_module.head.weight
    assert weight.any() and torch.equal(weight, Net().head.weight * (weight != 0))


def test_accumulation_follows_the_schedule_over_two_fits():
    trainer = fitted(callbacks.GradientAccumulationScheduler({1: 2}))
    trainer.fit_loop.max_epochs = 3
    trainer.fit(trainer.lightning_module)
    assert trainer.global_step == 4 + 2 + 2
    with pytest.raises(ValueError, match="accumulate_grad_batches=3"):
        fitted(callbacks.GradientAccumulationScheduler({1: 2}), accumulate_grad_batches=3)


def test_a_spike_is_judged_against_losses_from_before_a_resume():
    class Spiking(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * 0 + (9 if batch_idx == 2 else 1)

    for path in (None, "saved/epoch=0-step=2.ckpt"):
        saver = callbacks.ModelCheckpoint("saved", every_n_train_steps=2)
        with pytest.raises(TrainingSpikeException, match="batch 2"):
            trainer_with(callbacks.SpikeDetection(), saver).fit(Spiking(), ckpt_path=path)
        assert json.loads(Path("skip_batches.json").read_text()) == [1, 2]


def test_spike_detection_under_fabric():
    from fulmen import Fabric

    detector = callbacks.SpikeDetection(exclude_batches_path="bad.json")
    fabric = Fabric(accelerator="cpu", callbacks=[detector])
    fabric.call("on_train_batch_end", fabric=fabric, loss=torch.tensor(1.0), batch=None, batch_idx=0)
    with pytest.raises(TrainingSpikeException):
        detector.on_train_batch_end(fabric, torch.tensor(float("nan")), None, 1)
    assert json.loads(Path("bad.json").read_text()) == [0, 1]


@pytest.mark.parametrize(
    ("make", "error", "named"),
    [
        (lambda: callbacks.GradientAccumulationScheduler({}), TypeError, "scheduling"),
        (lambda: callbacks.GradientAccumulationScheduler({-1: 2}), MisconfigurationException, "-1"),
        (lambda: callbacks.StochasticWeightAveraging(-0.1), MisconfigurationException, "swa_lrs"),
        (lambda: callbacks.StochasticWeightAveraging(0.1, 1.5), MisconfigurationException, "swa_epoch_start"),
        (lambda: callbacks.EMAWeightAveraging(decay=2), ValueError, "decay"),
        (lambda: callbacks.ModelPruning("l1_unstructure"), MisconfigurationException, "mean 'l1_unstructured'"),
        (lambda: callbacks.ModelPruning("ln_structured"), MisconfigurationException, "use_global_unstructured"),
        (lambda: callbacks.ModelPruning("ln_structured", (), None, False), MisconfigurationException, "pruning_dim"),
        (lambda: callbacks.SpikeDetection("low"), ValueError, "mode"),
        (lambda: callbacks.Timer("1:30"), MisconfigurationException, "DD:HH:MM:SS"),
        (lambda: callbacks.LearningRateMonitor("batch"), MisconfigurationException, "logging_interval"),
        (lambda: callbacks.BasePredictionWriter("end"), MisconfigurationException, "write_interval"),
        (lambda: callbacks.LambdaCallback(on_fit_end=3), MisconfigurationException, "on_fit_end"),
    ],
)
def test_bad_arguments_are_named(make, error, named):
    with pytest.raises(error, match=named):
        make()
