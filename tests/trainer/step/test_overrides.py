"""Whatever is overridden or patched, at whatever time, is called by the one training step."""

import pytest
import torch
from small import quiet
from torch.utils.data import DataLoader, IterableDataset

import fulmen as L
from fulmen.plugins import Precision
from fulmen.strategies import SingleDeviceStrategy


class Line(L.LightningModule):
    """The loss is `weight * batch`, so a batch of ones takes 1 off the weight."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return (self.weight * batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class ManualLine(Line):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class Overstated(IterableDataset):
    """Claims 8 rows and has 5."""

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(torch.ones(5))


def fit(model, data=None, **flags):
    trainer = quiet(max_epochs=1, **flags)
    trainer.fit(model, DataLoader(torch.ones(4) if data is None else data))
    return trainer


LINKS = {
    "module": """on_before_batch_transfer transfer_batch_to_device on_after_batch_transfer on_train_batch_start
        optimizer_step training_step on_before_zero_grad optimizer_zero_grad on_before_backward backward
        on_after_backward on_before_optimizer_step configure_gradient_clipping clip_gradients on_train_batch_end""",
    "callback": """on_train_batch_start on_before_zero_grad on_before_backward on_after_backward
        on_before_optimizer_step on_train_batch_end""",
    "strategy": """batch_to_device on_train_batch_start optimizer_step training_step post_training_step backward
        pre_backward post_backward""",
    "precision": "convert_input optimizer_step train_step_context pre_backward backward post_backward",
    "optimizer": "step zero_grad",
}


@pytest.mark.parametrize("flags", [{}, {"gradient_clip_val": 9.0, "precision": "bf16-mixed"}], ids=["plain", "recipe"])
@pytest.mark.parametrize("on_class", [False, True], ids=["instance", "class"])
@pytest.mark.parametrize(("owner", "name"), [(owner, name) for owner in LINKS for name in LINKS[owner].split()])
def test_a_patch_made_in_the_middle_of_an_epoch_is_called_from_then_on(owner, name, on_class, flags, monkeypatch):
    class Patcher(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx != 1:
                return
            parts = {"module": module, "callback": bystander, "strategy": trainer.strategy}
            target = (parts | {"precision": trainer.precision_plugin, "optimizer": trainer.optimizers[0]})[owner]
            if on_class:
                target = next(cls for cls in type(target).__mro__ if name in vars(cls))
            original = getattr(target, name)

            def patch(*args, **kwargs):
                calls.append(name)
                return original(*args, **kwargs)

            monkeypatch.setattr(target, name, patch)

    calls, bystander, model = [], L.Callback(), Line()
    fit(model, callbacks=[bystander, Patcher()], **flags)
    follows_the_patcher = (owner, name) == ("module", "on_train_batch_end")
    is_inherited_by_the_patcher = on_class and owner == "callback" and name != "on_train_batch_end"
    assert len(calls) == 2 + follows_the_patcher + 2 * is_inherited_by_the_patcher
    assert model.weight == -4


def test_a_step_that_is_patched_in_gets_the_arguments_that_it_takes():
    class Swaps(Line):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.training_step = lambda batch: 10 * (self.weight * batch).mean()

    fit(model := Swaps())
    assert model.weight == -22


@pytest.mark.parametrize("optimizers", [1, 2])
def test_a_window_that_the_data_cuts_short_goes_through_optimizer_step(optimizers, monkeypatch):
    class Counting(Line):
        def training_step(self, batch, batch_idx, optimizer_idx=0):
            return (self.weight * batch).mean()

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_idx, optimizer_closure, **kwargs):
            updates.append((batch_idx, optimizer_idx))
            optimizer.step(closure=optimizer_closure)

        def configure_optimizers(self):
            return [Line.configure_optimizers(self) for _ in range(optimizers)]

    monkeypatch.setenv("FULMEN_DIALECT", "1.9")
    updates = []
    trainer = fit(Counting(), Overstated(), accumulate_grad_batches=2)
    assert updates == [(batch, index) for batch in (1, 3, 4) for index in range(optimizers)]
    assert trainer.global_step == len(updates)


def test_a_short_window_is_clipped_like_any_other():
    fit(model := Line(), Overstated(), accumulate_grad_batches=2, gradient_clip_val=0.25)
    assert model.weight.item() == pytest.approx(-0.75, abs=1e-4)


@pytest.mark.parametrize("kind", [Line, ManualLine])
def test_backward_passes_from_the_strategy_through_the_precision_to_the_module(kind):
    class Watching(SingleDeviceStrategy):
        def backward(self, closure_loss, optimizer, *args, **kwargs):
            calls.append(("strategy", optimizer))
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    class Halving(Precision):
        def backward(self, tensor, model, optimizer, *args, **kwargs):
            calls.append(("precision", optimizer))
            model.backward(tensor / 2, *args, **kwargs)

    calls, model = [], kind()
    trainer = fit(model, strategy=Watching("cpu"), plugins=[Halving()])
    optimizer = trainer.optimizers[0] if kind is Line else None
    assert calls == [("strategy", optimizer), ("precision", optimizer)] * 4
    assert model.weight == -2


def test_a_strategy_can_take_accumulation_over():
    class Engine(SingleDeviceStrategy):
        handles_gradient_accumulation = True
        calls = 0

        def optimizer_step(self, optimizer, closure, model=None, **kwargs):
            self.calls += 1
            return closure() if self.calls % 2 else super().optimizer_step(optimizer, closure, model, **kwargs)

    class Watched(Line):
        def on_before_optimizer_step(self, optimizer):
            gradients.append(self.weight.grad.item())

    gradients, model = [], Watched()
    trainer = fit(model, strategy=Engine("cpu"), accumulate_grad_batches=2)
    assert (trainer.strategy.calls, trainer.global_step, model.weight.item(), gradients) == (4, 2, -2, [1, 1])


def test_the_closure_has_gradients_inside_an_optimizer_that_turns_them_off():
    class Blunt(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure):
            closure()
            super().step()

    model = Line()
    model.configure_optimizers = lambda: Blunt(model.parameters(), lr=1.0)
    fit(model)
    assert model.weight == -4


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.Tensor, "backward"),
        (torch.autograd, "backward"),
        (torch.optim.SGD, "step"),
        (torch.optim.Optimizer, "zero_grad"),
        (torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"),
    ],
)
def test_a_patch_of_torch_itself_is_called(owner, name, monkeypatch):
    original, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: (calls.append(name), original(*args, **kwargs))[1])
    fit(model := Line(), [1.0] * 4)
    assert (len(calls), model.weight.item()) == (4, -4)


def test_torchs_profiler_still_sees_its_ranges():
    with torch.profiler.profile() as profile:
        fit(Line(), [1.0] * 4)
    counts = {event.key: event.count for event in profile.key_averages()}
    fetch = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
    assert counts[fetch] == counts["Optimizer.step#SGD.step"] == counts["Optimizer.zero_grad#SGD.zero_grad"] == 4
