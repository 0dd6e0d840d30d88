"""`fit` gives the weights of the loop that one would write by hand."""

import contextlib
import functools
import pickle
from unittest import mock

import pytest
import torch
from small import DEVICE, Small, assert_same_weights, fitted, loader, module, quiet
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, IterableDataset

import fulmen as L


class Listener(L.Callback):
    def on_after_backward(self, trainer, pl_module):
        pass


def by_hand(accumulate=1, clip=None, epochs=2, dtype=torch.float32, autocast=None, skip=None):
    model = Small().to(DEVICE, dtype)
    optimizer = model.configure_optimizers()
    for _ in range(epochs):
        for index, batch in enumerate(loader()):
            with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
                loss = model.loss([it.to(DEVICE, dtype) for it in batch])
            if index != skip:
                (loss / accumulate).backward()
            if (index + 1) % accumulate == 0 or index == 4:
                clip and clip(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
    return model.cpu()


@pytest.mark.parametrize("callbacks", [[], [Listener()]], ids=["directly", "through the hooks"])
@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ({}, {}),
        ({"barebones": True}, {}),
        ({"accumulate_grad_batches": 2}, {"accumulate": 2}),
        ({"gradient_clip_val": 0.1}, {"clip": torch.nn.utils.clip_grad_norm_}),
        ({"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}, {"clip": torch.nn.utils.clip_grad_value_}),
        ({"precision": 64}, {"dtype": torch.float64}),
        ({"precision": "bf16-true"}, {"dtype": torch.bfloat16}),
        ({"precision": "bf16-mixed"}, {"autocast": torch.bfloat16}),
    ],
    ids=lambda options: ",".join(f"{name}={getattr(it, '__name__', it)}" for name, it in options.items()),
)
def test_weights_match_a_hand_written_loop(flags, settings, callbacks):
    fitted(model := Small(), callbacks=callbacks, **flags)
    assert_same_weights(model, by_hand(**settings))


@pytest.mark.parametrize("callbacks", [[], [Listener()]])
def test_a_step_may_return_a_dict_or_nothing(callbacks):
    seen = []
    model = module(
        training_step=lambda self, batch, index: None if index == 1 else {"loss": self.loss(batch), "index": index},
        on_train_batch_end=lambda self, outputs, *_: seen.append(outputs),
    )
    fitted(model, callbacks=callbacks)
    assert_same_weights(model, by_hand(skip=1))
    assert [outputs.get("index") for outputs in seen[:5]] == [0, None, 2, 3, 4]
    assert not seen[0]["loss"].requires_grad


@pytest.mark.parametrize("callbacks", [[], [Listener()]])
def test_lbfgs_calls_the_step_as_often_as_it_likes(callbacks):
    expected = Small().to(DEVICE)
    optimizer = torch.optim.LBFGS(expected.parameters(), 0.1, max_iter=3)
    for batch in loader():

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := expected.loss([it.to(DEVICE) for it in batch])).backward()
            return loss.detach()

        optimizer.step(closure)
    model = module(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3))
    assert fitted(model, max_epochs=1, callbacks=callbacks).global_step == 5
    assert_same_weights(model, expected.cpu())


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("callbacks", [[], [Listener()]])
@pytest.mark.parametrize("watcher", ["pre hook", "post hook", "global hook", "patch", "profiler"])
def test_whatever_watches_the_optimizers_step_sees_it(watcher, callbacks):
    def configure_optimizers(self):
        optimizer = Small.configure_optimizers(self)
        scheduler, step = StepLR(optimizer, 1, 1.0), optimizer.step
        if watcher == "patch":
            optimizer.step = functools.wraps(step)(lambda closure: note() or step(closure))
        elif watcher != "profiler":
            register = {"pre hook": optimizer.register_step_pre_hook, "post hook": optimizer.register_step_post_hook}
            stack.enter_context(register.get(watcher, register_optimizer_step_post_hook)(note))
        return [optimizer], [scheduler]

    note = mock.Mock(return_value=None)
    with contextlib.ExitStack() as stack:
        profile = stack.enter_context(torch.profiler.profile()) if watcher == "profiler" else None
        fitted(module(configure_optimizers=configure_optimizers), callbacks=callbacks)
    assert (sum(it.name == "Optimizer.step#SGD.step" for it in profile.events()) if profile else note.call_count) == 10


def test_a_gradient_scaler_changes_nothing_but_the_range():
    scaler = torch.amp.GradScaler(DEVICE, init_scale=4.0, growth_interval=4)
    expected, own_scaler = Small().to(DEVICE), torch.amp.GradScaler(DEVICE, init_scale=4.0, growth_interval=4)
    optimizer = expected.configure_optimizers()
    for batch in loader():
        with torch.autocast(DEVICE, torch.float16):
            loss = expected.loss([it.to(DEVICE) for it in batch])
        optimizer.zero_grad()
        own_scaler.scale(loss).backward()
        own_scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
        own_scaler.step(optimizer)
        own_scaler.update()
    plugin = L.plugins.MixedPrecision("16-mixed", DEVICE, scaler)
    fitted(model := Small(), plugins=plugin, max_epochs=1, gradient_clip_val=0.1)
    assert_same_weights(model, expected.cpu())
    assert scaler.get_scale() == 8.0


def test_manual_optimization_with_a_step_that_fetches():
    def training_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)  # a step that fetches its batches also moves them
        self.optimizers().zero_grad()
        self.manual_backward(self.loss([it.to(self.device) for it in batch]))
        self.optimizers().step()

    model = module(training_step=training_step)
    model.automatic_optimization = False
    assert fitted(model).global_step == 10
    assert_same_weights(model, by_hand())


@pytest.mark.parametrize(
    ("form", "halvings"),
    [
        (lambda o: ([o], [StepLR(o, 1, 0.5)]), 2),
        (lambda o: {"optimizer": o, "lr_scheduler": StepLR(o, 1, 0.5)}, 2),
        (lambda o: [{"optimizer": o, "lr_scheduler": {"scheduler": StepLR(o, 1, 0.5), "interval": "step"}}], 10),
        (lambda o: ([o], [{"scheduler": StepLR(o, 1, 0.5), "interval": "step", "frequency": 2}]), 5),
        (lambda o: {"optimizer": o, "lr_scheduler": ReduceLROnPlateau(o, "min", 0.5, 0), "monitor": "flat"}, 1),
        (lambda o: [o], 0),
    ],
)
@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
def test_each_form_of_configure_optimizers(form, halvings):
    model = module(
        configure_optimizers=lambda self: form(Small.configure_optimizers(self)),
        on_train_epoch_end=lambda self: self.log("flat", 1.0),
    )
    assert fitted(model).optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 * 0.5**halvings)


def test_a_stream_shorter_than_its_length_is_still_validated():
    class Short(IterableDataset):
        def __len__(self):
            return 10

        def __iter__(self):
            return iter(loader(6, None))

    validated = []
    model = module(validation_step=lambda self, *_: validated.append(self.global_step))
    fitted(model, DataLoader(Short(), 2), loader(2), accumulate_grad_batches=2)
    assert validated == [2, 4]


def test_a_second_fit_goes_on_and_the_trainer_pickles():
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, logger=L.loggers.CSVLogger("logs"))
    trainer.fit(model := Small(), loader())
    twin = pickle.loads(pickle.dumps(trainer))
    for each, its_model in ((trainer, model), (twin, twin.lightning_module)):
        each.fit_loop.max_epochs = 3
        each.fit(its_model, loader())
        assert (each.current_epoch, each.global_step) == (3, 15)
    assert_same_weights(model, twin.lightning_module)


def test_ctrl_c_tells_the_callbacks_and_exits():
    def interrupt(*_):
        raise KeyboardInterrupt

    trainer = quiet(callbacks=[callback := mock.Mock(spec=L.Callback, state_key="mock")])
    with pytest.raises(SystemExit) as exit:
        trainer.fit(module(on_train_epoch_end=interrupt), loader())
    assert exit.value.code == 1 and trainer.interrupted
    assert isinstance(callback.on_exception.call_args.args[2], KeyboardInterrupt)
    assert callback.on_after_backward.call_count == 5


def test_flags_from_the_environment_give_way_to_arguments(monkeypatch):
    monkeypatch.setenv("PL_TRAINER_MAX_STEPS", "3")
    assert fitted(Small()).global_step == 3
    assert fitted(Small(), max_steps=4).global_step == 4


def test_min_steps_holds_back_a_request_to_stop():
    model = module(on_train_batch_end=lambda self, *_: setattr(self.trainer, "should_stop", True))
    assert fitted(model, min_steps=7).global_step == 7


@pytest.mark.parametrize("how", ["instance", "class", "late callback", "module"])
def test_a_hook_that_appears_in_the_middle_of_an_epoch_is_called(how):
    class Own(L.Callback):
        pass

    steps, callback = [], Own()

    def hook(*_):
        steps.append(model.global_step)

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 3 and how == "late callback":
            self.trainer.callbacks.append(L.callbacks.LambdaCallback(on_after_backward=hook))
        elif self.global_step == 3:
            {"instance": callback, "class": Own, "module": self}[how].on_after_backward = hook

    fitted(model := module(on_train_batch_start=on_train_batch_start), callbacks=[callback], max_epochs=1)
    assert steps == [3, 4]


def test_the_order_of_hooks():
    calls = []
    names = [name for name in dir(L.Callback) if name.startswith("on_")]
    recorder = L.callbacks.LambdaCallback(**{name: lambda *_, name=name: calls.append(name[3:]) for name in names})
    model = module(validation_step=lambda *_: None)
    fitted(model, loader(2), loader(2), max_epochs=1, callbacks=[recorder])
    assert " ".join(calls) == (
        "fit_start train_start train_epoch_start train_batch_start before_zero_grad before_backward after_backward"
        " before_optimizer_step train_batch_end validation_start validation_epoch_start validation_batch_start"
        " validation_batch_end validation_epoch_end validation_end train_epoch_end train_end fit_end"
    )


def test_evaluation_leaves_each_submodule_in_its_mode():
    model = module(validation_step=lambda self, *_: modes.append((self.net[0].training, torch.is_grad_enabled())))
    modes = []
    model.net[2].eval()
    fitted(model, loader(), loader(2))
    assert modes == [(False, False)] * 2
    assert (model.net[0].training, model.net[2].training) == (True, False)


def test_predict_returns_each_loaders_batches():
    model, x = Small(), loader().dataset.tensors[0]
    first, second = quiet().predict(model, [DataLoader(x, 4), DataLoader(x[:3], 4)])
    torch.testing.assert_close(torch.cat(first), model(x))
    assert [len(batch) for batch in second] == [3]
    assert quiet().predict(model, DataLoader(x, 4), return_predictions=False) is None
