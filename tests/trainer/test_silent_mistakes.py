"""Ordinary programs that would train wrongly without a word, unless the Trainer corrects them or speaks up."""

import dataclasses
from collections import OrderedDict, UserDict, UserList
from collections.abc import Mapping

import pytest
import torch
from small import Small, assert_same_weights, fitted, loader, module, quiet
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import fulmen as L
from fulmen import callbacks
from fulmen.tuner import Tuner
from fulmen.utilities import MisconfigurationException, apply_to_collection


@pytest.mark.parametrize("base", [dict, OrderedDict, UserDict])
def test_a_mapping_keeps_its_class_and_attributes(base):
    class Scan(base):
        def __init__(self, source, **images):
            super().__init__(images)
            self.source = source

    scan = Scan("clinic", image=torch.ones(1))
    twin = apply_to_collection(scan, torch.Tensor, torch.neg)
    assert (type(twin), twin.source, twin["image"], scan["image"]) == (Scan, "clinic", -1, 1)


def test_containers_of_the_users_own_need_no_constructor_that_takes_items():
    class Sample(Mapping):
        def __init__(self, image, split):
            self.held, self.split = {"image": image}, split

        def __getitem__(self, name):
            return self.held[name]

        def __iter__(self):
            return iter(self.held)

        def __len__(self):
            return len(self.held)

    @dataclasses.dataclass
    class Fields(Sample):
        held: dict
        split: str

    class Rows(UserList):
        def __init__(self, first, split):
            super().__init__([first])
            self.split = split

    one = torch.ones(1)
    for batch, key in (
        (Sample(one, "train"), "image"),
        (Fields({"image": one}, "train"), "image"),
        (Rows(one, "train"), 0),
    ):
        twin = apply_to_collection(batch, torch.Tensor, torch.neg)
        assert (type(twin), twin.split, twin[key], batch[key]) == (type(batch), "train", -1, 1)


def test_attributes_that_mirror_items_follow_them():
    @dataclasses.dataclass
    class Output(OrderedDict):
        loss: object = None
        logits: object = None

    class Rows(list):
        def __init__(self, first, name):
            super().__init__([first])
            self.first, self.name = first, name

    output = Output(logits=torch.ones(1))
    output["logits"] = output.logits
    output, rows = apply_to_collection((output, Rows(torch.ones(1), "a")), torch.Tensor, torch.neg)
    assert (output.loss, output.logits, output["logits"], rows, rows.first, rows.name) == (None, -1, -1, [-1], -1, "a")


def test_a_batch_sampler_is_told_the_epoch():
    class Batches(list):
        def set_epoch(self, epoch):
            told.add(epoch)

    told = set()
    fitted(Small(), DataLoader(loader().dataset, batch_sampler=Batches([[0, 1]])), max_epochs=3)
    assert told == {0, 1, 2}


def test_half_precision_leaves_complex_buffers_alone():
    model = Small()
    model.register_buffer("factors", torch.tensor([1j]))
    fitted(model, precision="bf16-true")
    assert (model.factors.item(), model.dtype) == (1j, torch.bfloat16)


def test_what_is_added_to_a_fabric_module_reaches_the_original():
    original = torch.nn.Linear(1, 1)
    model = L.Fabric(accelerator="cpu").setup(original)
    model.register_buffer("mask", torch.ones(1))
    model.register_parameter("scale", torch.nn.Parameter(torch.ones(1)))
    model.register_module("probe", torch.nn.Linear(1, 1, bias=False))
    assert {"mask", "scale", "probe.weight"} < set(model.state_dict())
    assert model.probe is original.probe


def test_a_setting_named_like_a_modules_method_is_the_originals():
    original = torch.nn.Linear(1, 1)
    original.type = "mean"
    model = L.Fabric(accelerator="cpu").setup(original)
    assert model.type == "mean"
    model.type = "max"
    assert (model.type, original.type, model.double().weight.dtype) == ("max", "max", torch.float64)


class Scheduled(Small):
    def __init__(self, make, lr=0.1):
        super().__init__()
        self.make, self.lr, self.rates, self.backbone = make, lr, [], self.net[0]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([it for it in self.parameters() if it.requires_grad], self.lr, momentum=0.9)
        return [optimizer], [self.make(optimizer, self.lr)]

    def on_train_epoch_end(self):
        self.rates.append([group["lr"] for group in self.trainer.optimizers[0].param_groups])


SCHEDULES = [
    lambda optimizer, _: lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5 ** (epoch + 1)),
    lambda optimizer, _: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2),
    lambda optimizer, rate: lr_scheduler.OneCycleLR(optimizer, rate, total_steps=10),
    lambda optimizer, _: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 5)], [2]
    ),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", SCHEDULES)
def test_a_schedule_is_built_on_the_rate_that_was_found(make):
    model = Scheduled(make, lr=1e-7)
    fitted(model, loader(40), max_epochs=3, callbacks=[callbacks.LearningRateFinder(1e-3, 0.1, 20)])
    plain = Scheduled(make, lr=model.lr)
    fitted(plain, max_epochs=3)
    torch.testing.assert_close(model.rates[-3:], plain.rates, rtol=1e-6, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", SCHEDULES)
def test_a_schedule_takes_in_a_thawed_group(make):
    model, plain = Scheduled(make), Scheduled(make)
    fitted(model, max_epochs=3, callbacks=[callbacks.BackboneFinetuning(1)])
    fitted(plain, max_epochs=3)
    assert [rates[0] for rates in model.rates] == [rates[0] for rates in plain.rates]
    assert 0 < model.rates[1][1] < model.rates[1][0]


def test_the_range_test_leaves_a_lazy_layer_with_its_first_weights():
    model, first = Small(), []
    model.net = torch.nn.LazyLinear(1)
    model.net.register_forward_hook(lambda layer, *_: first.append(layer.weight.clone()))
    Tuner(quiet()).lr_find(model, loader(40), min_lr=0.01, max_lr=0.1, num_training=15, update_attr=False)
    assert torch.equal(model.net.weight, first[0])
    assert not torch.equal(first[-1], first[0])


def test_steps_that_are_not_counted_bring_a_warning():
    model = module(training_step=lambda self, batch, batch_idx: self.trainer.optimizers[0].step())
    model.automatic_optimization = False
    with pytest.warns(UserWarning, match="`global_step` at 0"):
        fitted(model, callbacks=[saver := callbacks.ModelCheckpoint()])
    assert saver.best_model_path.endswith("epoch=1-step=0.ckpt")


def test_a_plateau_scheduler_ahead_of_validation_names_the_cause():
    def configure_optimizers(self):
        optimizer = Small.configure_optimizers(self)
        return {"optimizer": optimizer, "lr_scheduler": lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "val"}

    model = module(configure_optimizers=configure_optimizers, validation_step=lambda self, *_: self.log("val", 1.0))
    with pytest.raises(MisconfigurationException, match=r"check_val_every_n_epoch=2.*frequency"):
        fitted(model, loader(), loader(), check_val_every_n_epoch=2)


@pytest.mark.parametrize(
    "hook", ["on_train_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end"]
)
def test_a_fit_goes_on_after_a_test_within_it(hook):
    def training_step(self, batch, batch_idx):
        assert self.training
        self.log("loss", loss := self.loss(batch))
        return loss

    def test_step(self, batch, batch_idx):
        self.log("error", self.loss(batch))

    def test_now(trainer, model, *_):
        results.extend(trainer.test(model, loader(), verbose=False))

    results, models = [], []
    for extra in ([], [callbacks.LambdaCallback(**{hook: test_now})]):
        models.append(module(training_step=training_step, validation_step=test_step, test_step=test_step))
        fitted(models[-1], loader(shuffle=True), loader(), callbacks=extra)
    assert_same_weights(*models)
    assert "error" in results[0]


def test_a_checkpoint_cannot_be_loaded_within_a_fit():
    best = callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.predict(dataloaders=loader()))
    with pytest.raises(RuntimeError, match="During its fit"):
        fitted(Small(), callbacks=[best])


def test_a_step_checkpoint_is_ranked_by_its_own_validation():
    errors = {2: 3.0, 4: 1.0, 6: 9.0, 8: 5.0}
    model = module(validation_step=lambda self, *_: self.log("error", errors[self.global_step]))
    best = callbacks.ModelCheckpoint("kept", monitor="error", every_n_train_steps=2)
    fitted(model, loader(20), loader(2), max_steps=8, val_check_interval=2, callbacks=[best])
    assert best.best_model_path.endswith("step=4.ckpt")


def test_renewing_batch_norm_leaves_the_averaged_weights_alone():
    seen = []
    model = module(on_train_epoch_start=lambda self: seen.append(self.net[0].weight.clone()))
    model.net[1] = torch.nn.BatchNorm1d(4)
    fitted(model, max_epochs=4, callbacks=[callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=2)])
    torch.testing.assert_close(model.net[0].weight, torch.stack(seen[1:4]).mean(0))
