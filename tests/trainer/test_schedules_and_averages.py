"""A schedule runs as it was sized, and an average is the average."""

import functools

import pytest
import torch
from small import Small, assert_same_weights, fitted, loader, module, points, quiet
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from fulmen import callbacks
from fulmen.utilities import MisconfigurationException


def scheduled(make, **settings):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [{"scheduler": make(optimizer, self.trainer), **settings}]

    return module(configure_optimizers=configure_optimizers)


def scheduler_steps(trainer):
    return trainer.lr_scheduler_configs[0].scheduler.last_epoch


def decay(step, *, num_training_steps):
    return 1 - step / num_training_steps


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda it, trainer: lr_scheduler.OneCycleLR(it, 0.1, epochs=4, steps_per_epoch=5), 20),
        (lambda it, trainer: lr_scheduler.CosineAnnealingLR(it, trainer.estimated_stepping_batches), 20),
        (lambda it, trainer: lr_scheduler.LinearLR(it, total_iters=trainer.estimated_stepping_batches // 2), 20),
        (lambda it, trainer: lr_scheduler.LambdaLR(it, functools.partial(decay, num_training_steps=20)), 20),
        (lambda it, trainer: lr_scheduler.OneCycleLR(it, 0.1, total_steps=4), 4),
        (lambda it, trainer: lr_scheduler.CosineAnnealingLR(it, 100), 4),
    ],
)
def test_a_schedule_with_no_interval_is_stepped_as_it_was_sized(make, steps):
    assert scheduler_steps(fitted(scheduled(make), max_epochs=4)) == steps


def test_a_length_that_may_be_in_steps_needs_an_interval():
    def make(optimizer, trainer):
        return lr_scheduler.CosineAnnealingLR(optimizer, 20)

    with pytest.raises(MisconfigurationException, match="'interval': 'step'"):
        fitted(scheduled(make), max_epochs=4)
    assert scheduler_steps(fitted(scheduled(make, interval="epoch"), max_epochs=4)) == 4


def test_a_schedulers_keys_may_stand_one_level_too_high_but_not_be_misspelt():
    def configure_optimizers(self):
        optimizer = Small.configure_optimizers(self)
        return {"optimizer": optimizer, "scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}

    assert scheduler_steps(fitted(module(configure_optimizers=configure_optimizers))) == 10
    with pytest.raises(MisconfigurationException, match="Did you mean 'interval'"):
        fitted(scheduled(lambda it, _: lr_scheduler.ExponentialLR(it, 0.5), intervall="step"))


@pytest.mark.parametrize(("accumulate", "steps"), [(1, 5), (2, 3)])
def test_frequency_counts_optimizer_steps_across_epochs(accumulate, steps):
    model = scheduled(lambda it, _: lr_scheduler.ExponentialLR(it, 0.5), interval="step", frequency=4)
    assert scheduler_steps(fitted(model, max_epochs=4, accumulate_grad_batches=accumulate)) == steps


@pytest.mark.parametrize(
    "callback", [callbacks.BatchSizeFinder(max_trials=2), callbacks.GradientAccumulationScheduler({1: 3})]
)
def test_the_estimate_of_the_steps_is_what_the_fit_takes(callback):
    model = scheduled(lambda it, trainer: lr_scheduler.LinearLR(it, total_iters=trainer.estimated_stepping_batches))
    model.batch_size, model.train_dataloader = 1, lambda: loader(16, model.batch_size)
    trainer = fitted(model, None, max_epochs=3, callbacks=[callback])
    assert trainer.lr_scheduler_configs[0].scheduler.total_iters == trainer.global_step < 48


def test_the_rate_finder_keeps_the_ratios_of_groups():
    def configure_optimizers(self):
        return torch.optim.SGD(
            [{"params": self.net[0].parameters(), "lr": self.lr / 100}, {"params": self.net[2].parameters()}], self.lr
        )

    model = module(configure_optimizers=configure_optimizers, lr=1e-5)
    trainer = fitted(
        model, loader(60), callbacks=[callbacks.LearningRateFinder(1e-3, 0.1, 20, early_stop_threshold=None)]
    )
    assert [it["lr"] for it in trainer.optimizers[0].param_groups] == pytest.approx([model.lr / 100, model.lr])
    assert model.lr > 1e-3


@pytest.mark.parametrize(("losses", "epochs"), [([5, 6, 7, 4, 3, 2, 1], 7), ([5, 6, 7, 8, 9, 2, 1], 5)])
def test_a_stop_during_min_epochs_is_dropped_if_the_score_recovers(losses, epochs):
    model = module(validation_step=lambda self, *_: self.log("val", float(losses[self.current_epoch])))
    stopper = callbacks.EarlyStopping("val", patience=2)
    assert fitted(model, loader(2), loader(2), max_epochs=7, min_epochs=5, callbacks=[stopper]).current_epoch == epochs


def test_a_moving_average_is_exact_in_bfloat16_and_leaves_masks_and_whole_numbers():
    def on_train_batch_end(self, *_):
        self.net[2].bias.data.fill_(1 if self.global_step == 0 else 2)
        self.mask.fill_(self.global_step % 2)

    model = module(training_step=lambda self, *_: None, on_train_batch_end=on_train_batch_end).bfloat16()
    model.validation_step, model.net[2].bias.data[:] = lambda *_: None, 1
    fixed = {"positions": torch.arange(512), "limits": torch.tensor([-torch.inf, 0.3])}
    for name, value in {**fixed, "mask": torch.zeros(1)}.items():
        model.register_buffer(name, value.clone())
    average = callbacks.EMAWeightAveraging(decay=0.999)
    fitted(model, range(300), range(1), max_epochs=1, val_check_interval=2, callbacks=[average])
    assert model.net[2].bias.item() == pytest.approx(2 - 0.999**299, abs=0.005)
    assert all(torch.equal(getattr(model, name), value) for name, value in fixed.items())
    assert model.mask.item() in (0, 1)


@pytest.mark.parametrize("callback", [callbacks.WeightAveraging(), callbacks.StochasticWeightAveraging(0.1, 1)])
def test_an_average_takes_in_lazy_layers_and_the_summary_lets_them_be(callback):
    model = Small()
    model.net[2] = torch.nn.LazyLinear(1)
    assert fitted(model, max_epochs=3, callbacks=[callback], enable_model_summary=True).global_step == 15


def test_a_fit_that_stops_early_ends_on_the_average_with_its_statistics():
    seen, model = [], module(on_train_epoch_start=lambda self: seen.append(self.net[0].weight.clone()))
    model.net[1] = torch.nn.BatchNorm1d(4)
    trainer = fitted(model, max_epochs=9, max_steps=18, callbacks=[callbacks.StochasticWeightAveraging(0.1, 2)])
    torch.testing.assert_close(model.net[0].weight, torch.stack(seen[1:]).mean(0))
    torch.testing.assert_close(model.net[1].running_mean, model.net[0](points().tensors[0]).mean(0))
    assert (trainer.global_step, trainer.max_epochs, model.net[1].momentum) == (18, 9, 0.1)


@pytest.mark.parametrize("max_steps", [13, 15])
@pytest.mark.parametrize("has_generator", [False, True])
def test_a_fit_that_stopped_early_ends_on_the_same_statistics_when_it_is_started_again(max_steps, has_generator):
    def start():
        model = Small()
        model.net[1] = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.BatchNorm1d(4))
        both = [callbacks.StochasticWeightAveraging(0.1, 2), callbacks.ModelCheckpoint("saved", save_last=True)]
        data = loader(shuffle=True, generator=torch.Generator().manual_seed(1) if has_generator else None)
        quiet(max_epochs=9, max_steps=max_steps, callbacks=both).fit(model, data, ckpt_path="last")
        return model

    assert_same_weights(start(), start())


def test_averaging_takes_in_a_group_that_thaws():
    model = module(configure_optimizers=lambda self: torch.optim.SGD(self.net[2].parameters(), 0.1))
    model.backbone, before = model.net[0], model.net[0].weight.clone()
    both = [callbacks.StochasticWeightAveraging([0.1, 0.02], 1), callbacks.BackboneFinetuning(1)]
    trainer = fitted(model, DataLoader(points(), 2), max_epochs=4, callbacks=both)
    assert [it["swa_lr"] for it in trainer.optimizers[0].param_groups] == [0.1, 0.02]
    assert not torch.equal(model.net[0].weight, before)
