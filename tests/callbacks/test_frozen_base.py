"""`save_trainable_only` where the frozen weights do not stay as they were: they thaw, are averaged, or are loaded."""

import copy
import os
import signal
from pathlib import Path

import pytest
import torch
from small import Small, assert_same_weights, loader, module, quiet

from fulmen.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from fulmen.runtime import originals
from fulmen.strategies import FSDPStrategy
from fulmen.trainer.runs import turns
from fulmen.utilities.exceptions import SIGTERMException

HEAD = {"net.2.weight", "net.2.bias"}


class Frozen(Small):
    """Its first epoch is its best."""

    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def validation_step(self, batch, batch_idx):
        self.log("val", float(self.global_step))

    def test_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))


class Thawing(Frozen):
    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch > 0)


class Following(Frozen):
    def on_train_epoch_start(self):
        self.net[0].weight.data *= 0.5 if self.current_epoch else 1


@pytest.fixture(params=["small", "large"])
def base_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(originals, "COPIED_WHOLE", 0)


def saver(**options):
    return ModelCheckpoint("saved", "{epoch}", save_trainable_only=True, **options)


def fit(model, *callbacks, ckpt_path=None, restore=None, **flags):
    trainer = quiet(callbacks=list(callbacks), **{"max_epochs": 3} | flags)
    trainer.fit(model, loader(), loader(4), ckpt_path=ckpt_path, restore=restore)
    return trainer


def after_one_epoch(**flags):
    fit(model := Frozen(), max_epochs=1, **flags)
    return model


def names_in(path):
    return set(torch.load(path)["state_dict"])


def stops_at(step):
    def stop(trainer, *args):
        if trainer.global_step == step:
            os.kill(os.getpid(), signal.SIGTERM)

    return LambdaCallback(on_train_batch_end=stop)


def test_the_module_that_thawed_a_layer_takes_a_file_from_before(base_size):
    trainer = fit(model := Thawing(), best := saver(monitor="val", save_last=True))
    ended = copy.deepcopy(model)
    assert names_in(best.best_model_path) == HEAD
    trainer.test(model, loader(), ckpt_path="best", verbose=False)
    assert_same_weights(model, after_one_epoch())
    for path, expected in (("saved/last.ckpt", ended), (best.best_model_path, after_one_epoch())):
        quiet().test(model, loader(), ckpt_path=path, verbose=False)
        assert_same_weights(model, expected)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_new_module_takes_the_files_of_a_run_in_any_order(base_size, weights_only):
    fit(Thawing(), saver(save_top_k=-1, save_weights_only=weights_only))
    model = Thawing.load_from_checkpoint("saved/epoch=2.ckpt")
    for epoch in (1, 0):
        quiet().test(model, loader(), ckpt_path=f"saved/epoch={epoch}.ckpt", verbose=False)
    assert_same_weights(model, after_one_epoch())


@pytest.mark.parametrize("resumed_from", ["its own file", "another saver's"])
def test_the_best_from_before_a_thaw_is_restored_by_a_run_that_resumed_after_it(base_size, resumed_from):
    def savers():
        others = [] if resumed_from == "its own file" else [ModelCheckpoint("whole", save_last=True)]
        return [saver(monitor="val", restore_best=True), *others]

    with pytest.raises(SIGTERMException):
        fit(Thawing(), *savers(), stops_at(8))
    fit(model := Thawing(), *savers(), ckpt_path="last")
    assert_same_weights(model, after_one_epoch())


class ThawsInItsStep(Frozen):
    def training_step(self, batch, batch_idx):
        self.net[0].requires_grad_(self.current_epoch > 0)
        return self.loss(batch)


class StepsByHand(ThawsInItsStep):
    def __init__(self, is_wrapped):
        super().__init__()
        self.automatic_optimization, self.is_wrapped = False, is_wrapped

    def training_step(self, batch, batch_idx):
        optimizer, loss = self.optimizers(use_pl_optimizer=self.is_wrapped), super().training_step(batch, batch_idx)
        optimizer.zero_grad()
        loss.backward() if self.is_wrapped else self.manual_backward(loss)
        optimizer.step()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [ThawsInItsStep, lambda: StepsByHand(True), lambda: StepsByHand(False)])
def test_a_layer_may_thaw_within_the_step(base_size, build):
    fit(model := build(), saver(save_top_k=-1))
    quiet().test(model, loader(), ckpt_path="saved/epoch=0.ckpt", verbose=False)
    assert_same_weights(model, after_one_epoch())


@pytest.mark.parametrize("strategy", ["auto", pytest.param("ddp_fork", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_later_fit_without_the_option_may_thaw_the_base(base_size, is_loaded, strategy):
    fit(model := Frozen(), saver(), max_epochs=1, strategy=strategy, devices=1)
    model = Frozen.load_from_checkpoint("saved/epoch=0.ckpt") if is_loaded else model
    fit(model.requires_grad_(True), strategy=strategy, devices=1)
    quiet().test(model, loader(), ckpt_path="saved/epoch=0.ckpt", verbose=False)
    assert_same_weights(model, after_one_epoch(strategy=strategy, devices=1))


@pytest.mark.parametrize("strategy", ["auto", pytest.param("ddp_fork", marks=pytest.mark.slow)])
def test_what_an_earlier_fit_trained_is_no_base(strategy):
    fit(model := Frozen().requires_grad_(True), max_epochs=1, strategy=strategy, devices=1)
    model.net[0].requires_grad_(False)
    fit(model, saver(), strategy=strategy, devices=1)
    assert_same_weights(Frozen.load_from_checkpoint("saved/epoch=2.ckpt", map_location="cpu"), model)


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_start"])
def test_a_layer_that_a_hook_freezes_before_the_first_step_is_left_out(hook):
    fit(module(**{hook: lambda self: self.net[0].requires_grad_(False)}), saver(), limit_val_batches=0)
    assert names_in("saved/epoch=2.ckpt") == HEAD


def test_a_frozen_layer_that_gets_its_weights_from_the_first_batch_is_saved():
    model = Frozen()
    model.net[0] = torch.nn.LazyLinear(4)
    for parameter in model.net[0].parameters():
        parameter.requires_grad = False
    fit(model, saver())
    assert_same_weights(Frozen.load_from_checkpoint("saved/epoch=2.ckpt", map_location="cpu"), model)


def test_a_small_base_may_be_changed_by_hand():
    fit(model := Following(), saver(monitor="val", restore_best=True))
    assert_same_weights(model, after_one_epoch())


def test_a_large_base_that_was_changed_by_hand_is_named_with_the_file_and_loads_into_a_new_module(monkeypatch):
    monkeypatch.setattr(originals, "COPIED_WHOLE", 0)
    with pytest.raises(RuntimeError, match=r"epoch=0\.ckpt holds only.*net\.0\.weight\. Build the module anew"):
        fit(Following(), saver(monitor="val", restore_best=True))
    assert_same_weights(Following.load_from_checkpoint("saved/epoch=0.ckpt", map_location="cpu"), after_one_epoch())


def test_no_copy_outlasts_the_fit_of_a_base_that_stays_frozen(base_size):
    fit(model := Frozen(), saver())
    assert not originals.record_of(model).copies


def exponential(average, current, count):
    return 0.6 * average + 0.4 * current


@pytest.mark.parametrize(
    "average",
    [
        lambda: EMAWeightAveraging(decay=0.6),
        lambda: StochasticWeightAveraging(0.05, swa_epoch_start=1, avg_fn=exponential, device=None),
    ],
)
def test_an_average_leaves_frozen_weights_as_they_are_and_out_of_the_file(base_size, average):
    def build():
        model = Frozen()
        model.register_parameter("wide", torch.nn.Parameter(torch.randn(50_000), requires_grad=False))
        return model

    fit(unbroken := build(), average(), saver(save_top_k=-1))
    assert torch.equal(unbroken.wide, build().wide)
    assert max(it.stat().st_size for it in Path("saved").iterdir()) < unbroken.wide.nbytes / 2
    fit(resumed := build(), average(), saver(save_top_k=-1), ckpt_path="saved/epoch=1.ckpt")
    assert_same_weights(resumed, unbroken)


def test_a_stop_during_validation_saves_a_frozen_weight_that_only_the_average_still_has():
    def callbacks():
        return [EMAWeightAveraging(decay=0.5, update_every_n_steps=100), saver(save_last=True)]

    def save(trainer, module, *args):
        if trainer.current_epoch == 1:
            trainer.checkpoint_callback.save_resume_point(trainer, lambda *_: trainer.save_checkpoint("cut.ckpt"), True)

    fit(Following(), *callbacks(), LambdaCallback(on_validation_batch_end=save))
    halved = Frozen().net[0].weight * 0.5
    assert torch.equal(torch.load("cut.ckpt")["current_model_state"]["net.0.weight"].cpu(), halved)


def test_a_signal_saves_no_more_than_the_schedule_does():
    with pytest.raises(SIGTERMException):
        fit(Frozen(), saver(), stops_at(7))
    assert names_in("saved/last.ckpt") == HEAD
    fit(resumed := Frozen(), saver(), ckpt_path="last")
    fit(unbroken := Frozen())
    assert_same_weights(resumed, unbroken)


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true"])
def test_a_run_that_takes_up_the_option_as_it_resumes_keeps_what_it_had_trained(precision):
    def build(frozen):
        model = Frozen()
        model.net[2].bias.requires_grad_(not frozen)
        return model

    flags = {"ckpt_path": "last", "run_name": "one", "precision": precision}
    fit(build(frozen=False), ModelCheckpoint("saved", "{epoch}"), max_epochs=1, **flags)
    fit(model := build(frozen=True), saver(), **flags)
    assert (os.listdir("saved"), names_in("saved/epoch=2.ckpt")) == (["epoch=2.ckpt"], HEAD)
    quiet(precision=precision).test(loaded := Frozen(), loader(), ckpt_path="saved/epoch=2.ckpt", verbose=False)
    assert_same_weights(loaded, model)


def test_a_restarted_job_takes_its_base_from_the_file_that_it_began_with(monkeypatch):
    fit(Small(), max_epochs=1, limit_val_batches=0).save_checkpoint("pretrained.ckpt", weights_only=True)
    start = {"ckpt_path": "pretrained.ckpt", "restore": ["weights"]}
    fit(unbroken := Frozen(), **start)
    for name, value in {"NTASKS": 1, "JOB_NAME": "train", "JOB_ID": 7, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    turns._FITS.clear()  # each start is a new program
    with pytest.raises(SIGTERMException):
        fit(Frozen(), saver(), stops_at(7), **start)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    turns._FITS.clear()
    steps = []
    counter = LambdaCallback(on_train_batch_start=lambda trainer, *_: steps.append(trainer.global_step))
    fit(restarted := Frozen(), saver(), counter, **start)
    assert (steps[0], names_in("saved/epoch=2.ckpt")) == (7, HEAD)
    assert_same_weights(restarted, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_the_caller_of_a_fit_in_other_processes_tests_its_best(base_size, strategy):
    flags = {"devices": 2, "strategy": strategy}
    trainer = fit(model := Thawing(), saver(monitor="val"), **flags)
    trainer.test(model, loader(), ckpt_path="best", verbose=False)
    assert_same_weights(model, Thawing.load_from_checkpoint("saved/epoch=0.ckpt"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_shards_that_thaw_under_an_average_end_on_their_best(on_ranks, base_size, kind):
    def run(fabric):
        def ended(folder, ckpt_path=None):
            savers = [
                ModelCheckpoint(folder, monitor="val", restore_best=True, save_trainable_only=True),
                ModelCheckpoint(folder, "{step}", save_top_k=-1, save_trainable_only=True),
            ]
            flags = {"devices": 2, "strategy": FSDPStrategy(state_dict_type=kind), "ckpt_path": ckpt_path}
            fit(model := Thawing(), EMAWeightAveraging(decay=0.6), *savers, **flags)
            return {name: it.full_tensor().cpu() for name, it in model.state_dict().items()}

        return ended("saved"), ended("saved", "saved/step=6.ckpt")

    results = on_ranks(run)
    best = Thawing.load_from_checkpoint("saved/epoch=0-step=3.ckpt", map_location="cpu").state_dict()
    for weights in (it for of_rank in results for it in of_rank):
        torch.testing.assert_close(weights, dict(best), rtol=0, atol=0)
