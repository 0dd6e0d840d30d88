"""Values that are not finite are reported, skipped, or traced to where they began."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from small import Small, assert_same_weights, fitted, module, quiet
from torch import nn
from torch.utils.data import DataLoader

from fulmen.callbacks import LambdaCallback, ModelCheckpoint
from fulmen.plugins import MixedPrecision
from fulmen.utilities.exceptions import NonFiniteError


def data(bad=None, value=torch.nan, without=()):
    source = torch.Generator().manual_seed(0)
    batches = [[torch.randn(4, 3, generator=source), torch.ones(4, 1)] for _ in range(8)]
    if bad is not None:
        batches[bad][0][0, 0] = value
    return DataLoader([it for index, it in enumerate(batches) if index not in without], batch_size=None)


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_layer(layer):
    model = Small()
    model.net.insert(1, layer)
    return model


def test_one_warning_names_the_first_bad_step():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted(Small(), data(), log_every_n_steps=3)
        fitted(Small(), data(bad=4), log_every_n_steps=3, on_nonfinite="warn")
    (message,) = [str(it.message) for it in caught if "finite" in str(it.message)]
    assert "first in step 4" in message


def test_a_dead_fit_ends_and_is_recorded_so():
    flags = {"log_every_n_steps": 3, "max_epochs": 9, "min_epochs": 9}
    with pytest.warns(UserWarning, match="first in step 4.*That ends the fit"):
        trainer = fitted(Small(), data(bad=4), callbacks=[ModelCheckpoint("run/saved")], **flags)
    (record,) = [path for path in Path().rglob("*.json") if trainer.run_id in path.name]
    assert (trainer.diverged, trainer.global_step, json.loads(record.read_text())["status"]) == (True, 8, "diverged")
    assert fitted(Small(), data(bad=4), on_nonfinite="warn", **flags).global_step == 72


def test_a_nan_placeholder_ends_no_fit():
    model = Small()
    model.unused = nn.Parameter(torch.tensor(torch.nan))
    assert fitted(model, data(), log_every_n_steps=3).global_step == 16


@pytest.mark.parametrize(("strategy", "epochs"), [("ddp", 50), ("fsdp", 1)])
def test_a_dead_fit_ends_on_all_ranks(on_ranks, strategy, epochs):
    def run(fabric):
        flags = {"devices": 2, "strategy": strategy, "use_distributed_sampler": False, "max_epochs": epochs}
        trainer = fitted(Small(), data(bad=4 if fabric.global_rank else None), **flags)
        return trainer.diverged, trainer.global_step

    first, second = on_ranks(run)
    assert first == second and first[0] and first[1] < 16


def test_a_bad_gradient_in_the_last_step_is_noticed_in_the_weights():
    model = with_layer(Applies(lambda x: x + (0 * x).sqrt()))
    with pytest.warns(UserWarning, match="A gradient was not finite in step 0"):
        fitted(model, data(), max_steps=1)


@pytest.mark.parametrize(("accumulate", "left_out"), [(1, [3]), (2, [2, 3])])
def test_skip_leaves_out_the_window_and_its_buffers(accumulate, left_out):
    skipping, spared = with_layer(nn.BatchNorm1d(4)), with_layer(nn.BatchNorm1d(4))
    with pytest.warns(UserWarning, match="left out"):
        fitted(skipping, data(bad=3), on_nonfinite="skip", accumulate_grad_batches=accumulate)
    fitted(spared, data(without=left_out), accumulate_grad_batches=accumulate)
    assert_same_weights(skipping, spared)


def test_skip_under_manual_optimization_and_a_scaler():
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

    models = [module(training_step=training_step, automatic_optimization=False) for _ in range(2)]
    for model, loader in zip(models, (data(bad=5), data(without=[5])), strict=True):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**18))
        fitted(model, loader, on_nonfinite="skip", plugins=[plugin])
        assert plugin.scaler.get_scale() < 2**18
    assert_same_weights(*models)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_all_ranks_skip_and_stop_together(on_ranks, strategy):
    def run(fabric):
        flags = {"devices": 2, "strategy": strategy, "use_distributed_sampler": False}
        fitted(model := Small(), data(bad=3 if fabric.global_rank else None), on_nonfinite="skip", **flags)
        with pytest.raises(NonFiniteError, match=r"step 3 .*On rank 1: .*batch\[0\] holds NaN"):
            fitted(Small(), data(bad=3 if fabric.global_rank else None), on_nonfinite="stop", **flags)
        return {name: getattr(it, "full_tensor", it.detach)() for name, it in model.state_dict().items()}

    fitted(spared := Small(), data(without=[3]))
    torch.testing.assert_close(on_ranks(run), [spared.state_dict()] * 2)


@pytest.mark.parametrize(
    ("function", "value", "words"),
    [
        (lambda x: x, torch.nan, r"loss of step 2 .*input already: batch\[0\] holds NaN"),
        (lambda x: x.square().exp() * 0, 1e3, r"loss of step 2 .*NaN in the layer `net.1` \(Applies\)"),
        (
            lambda x: x + (x.abs() < 99).mul(x.abs()).sqrt(),
            1e6,
            r"gradient of step 2 .*backward pass of the layer `net.1`.*Sqrt",
        ),
    ],
)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_stop_names_where_it_began_and_keeps_the_weights(function, value, words, accumulate):
    model, flags = with_layer(Applies(function)), {"accumulate_grad_batches": accumulate}
    with pytest.raises(NonFiniteError, match=words):
        fitted(model, data(bad=2 * accumulate, value=value), on_nonfinite="stop", **flags)
    fitted(earlier := with_layer(Applies(function)), data(), max_steps=2, **flags)
    assert_same_weights(model, earlier)


def test_stop_blames_no_mask_that_a_later_layer_copes_with():
    layers = nn.Sequential(
        Applies(lambda x: x.masked_fill(x < 0, -torch.inf)), nn.Sigmoid(), Applies(lambda x: (x - 2).log())
    )
    with pytest.raises(NonFiniteError, match=r"NaN in the layer `net.1.2`"):
        fitted(with_layer(layers), data(), on_nonfinite="stop")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("what", ["input", "loss alone"])
@pytest.mark.parametrize("saved_after", [0, 1, 2, 3])
def test_a_window_that_a_resume_cuts_in_two_is_left_out_whole(what, saved_after):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (torch.inf if (what, batch_idx) == ("loss alone", 1) else 0.0)

    def save(trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (0, saved_after):
            trainer.save_checkpoint("cut.ckpt")

    def fit(ckpt_path=None):
        model = module(training_step=training_step)
        model.net[1] = torch.nn.BatchNorm1d(4)
        flags = {"on_nonfinite": "skip", "accumulate_grad_batches": 3}
        trainer = quiet(callbacks=[LambdaCallback(on_train_batch_end=save)], **flags)
        trainer.fit(model, data(bad=1 if what == "input" else None), ckpt_path=ckpt_path)
        return model

    unbroken = fit()
    assert unbroken.net[1].num_batches_tracked == 10
    assert_same_weights(fit("cut.ckpt"), unbroken)


@pytest.mark.filterwarnings("ignore")
def test_a_bad_loss_that_the_module_accumulates_by_hand_is_remembered_by_a_resume():
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) + (torch.inf if batch_idx == 2 else 0.0))
        if batch_idx == 3:
            seen.append(self.net[0].weight.clone())
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 2:
            self.trainer.save_checkpoint("cut.ckpt")
        if batch_idx == 3:
            seen.append(self.net[0].weight.clone())

    for ckpt_path in (None, "cut.ckpt"):
        seen, model = [], module(training_step=training_step, on_train_batch_end=on_train_batch_end)
        model.automatic_optimization = False
        quiet(on_nonfinite="skip", max_epochs=1).fit(model, data(), ckpt_path=ckpt_path)
        assert torch.equal(*seen)
