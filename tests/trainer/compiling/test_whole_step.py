"""`compile="step"` against the same Trainer uncompiled. Most tests use a backend that traces and makes no C++."""

import logging
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop, lr_scheduler
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint

TRACED = {"step": True, "backend": "aot_eager"}
ONE_GRAPH = "forward, backward, clipping and the update as one graph"
needs_traced_backward = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="older torch cannot trace the backward pass"
)
pytestmark = pytest.mark.slow


class Task(L.LightningModule):
    def __init__(self, optimizer=AdamW, dropout=0.0, **settings):
        super().__init__()
        torch.manual_seed(1)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 1))
        self.spare, self.twins = nn.Parameter(torch.ones(2)), nn.ParameterList([torch.zeros(1), torch.zeros(1)])
        self.make_optimizer, self.settings = optimizer, settings

    def loss(self, batch):
        return (self.net(batch) + (self.twins[0] + self.twins[1]) - batch.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) * (1 + self.global_step / 100 + self.current_epoch)
        self.log_dict({"loss": loss, "position": float(batch_idx)}, on_epoch=True)
        return {"loss": loss, "loss_weight": (batch[:, 0] > -9).sum()}

    def configure_optimizers(self):
        groups = [{"params": self.net.parameters()}, {"params": [self.spare, *self.twins]}]
        optimizer = self.make_optimizer(groups, 0.01, **self.settings)
        cycles = self.make_optimizer in (Adam, AdamW) or "momentum" in self.settings
        scheduler = lr_scheduler.OneCycleLR(optimizer, [0.02, 0.01], total_steps=20, cycle_momentum=cycles)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(task, rows=16, ckpt_path=None, loader=None, **flags):
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(it, ModelCheckpoint) for it in flags.get("callbacks", ()))
    trainer = L.Trainer(**quiet | {"max_epochs": 2, "gradient_clip_val": 0.5, "enable_checkpointing": saves} | flags)
    L.seed_everything(0)
    trainer.fit(task, loader or DataLoader(torch.randn(rows, 4), 4, shuffle=True), ckpt_path=ckpt_path)
    return trainer


def outcome(trainer):
    module = trainer.lightning_module
    gradients = {name: it.grad for name, it in module.named_parameters()}
    return module.state_dict(), gradients, trainer.optimizers[0].state_dict()["state"], trainer.callback_metrics


@pytest.fixture
def compare(caplog):
    """Asserts that compiling changes nothing but the rounding, and returns what the user was told."""

    def run(make_task, make_flags=dict, compile=TRACED, tolerance=2e-5, **flags):
        expected = outcome(fit(make_task(), **flags, **make_flags()))
        with caplog.at_level(logging.INFO, "fulmen"):
            found = outcome(fit(make_task(), compile=compile, **flags, **make_flags()))
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
        return " ".join(it for it in caplog.messages if it.startswith("Compiled"))

    torch.compiler.reset()
    return run


@needs_traced_backward
@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        (AdamW, {"amsgrad": True}),
        (Adam, {"weight_decay": 0.1, "maximize": True}),
        (SGD, {}),
        (SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (RMSprop, {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ],
)
def test_one_graph_serves_every_step(compare, optimizer, settings):
    graphs = []
    counting = TRACED | {"backend": lambda graph, inputs: graphs.append(graph) or graph.forward}
    assert ONE_GRAPH in compare(lambda: Task(optimizer, **settings), compile=counting)
    assert len(graphs) == 1


def halve_gradients(trainer, module, *_):
    module.net[0].weight.grad.mul_(0.5)


@needs_traced_backward
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"accumulate_grad_batches": 3, "rows": 18}, "split before the update by accumulation"),
        ({"micro_batch_size": 3}, "by micro_batch_size"),
        ({"weighted_loss": True, "accumulate_grad_batches": 2}, "split before backward by weighted_loss"),
        ({"on_nonfinite": "skip"}, "by on_nonfinite"),
        ({"gradient_clip_algorithm": "value", "gradient_clip_val": 0.1}, ONE_GRAPH),
        ({"precision": "64-true"}, ONE_GRAPH),
        ({"precision": "bf16-mixed", "tolerance": 2e-2}, ONE_GRAPH),
        ({"make_flags": lambda: {"callbacks": [EMAWeightAveraging(decay=0.5)]}}, ONE_GRAPH),
        ({"callbacks": [LambdaCallback(on_before_optimizer_step=halve_gradients)]}, ".on_before_optimizer_step`"),
        ({"callbacks": [LambdaCallback(on_after_backward=halve_gradients)]}, ".on_after_backward`"),
        ({"callbacks": [LambdaCallback(on_before_backward=lambda *_: None)]}, "before backward by `LambdaCallback"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_features_and_hooks_split_the_graph_where_they_run(compare, flags, said):
    assert said in compare(Task, **flags)


class Prints(Task):
    def training_step(self, batch, batch_idx):
        print("a line")
        return self.loss(batch)


class Skips(Task):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else self.loss(batch)


class Outsider(Task):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def loss(self, batch):
        return super().loss(batch) * self.scale


class Hooked(Task):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 2:
            self.net[0].register_forward_hook(lambda layer, inputs, output: output * 2)
        if self.global_step == 4:
            self.net[0].weight.register_hook(lambda gradient: gradient * 0)


class Thaws(Task):
    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch > 0)


class ClipsItself(Task):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.1, norm_type=1)


@needs_traced_backward
@pytest.mark.parametrize(
    ("make_task", "said"),
    [
        (Prints, "test_whole_step.py:"),
        (Skips, ONE_GRAPH),
        (Outsider, "the optimizer does not hold"),
        (Hooked, "a hook on a parameter"),
        (Thaws, ONE_GRAPH),
        (ClipsItself, "`ClipsItself.configure_gradient_clipping`"),
        (lambda: Task(Adagrad), "The update is not compiled: Adagrad"),
    ],
    ids=lambda it: getattr(it, "__name__", ""),
)
def test_unusual_modules_train_as_they_do_uncompiled(compare, make_task, said):
    assert said in compare(make_task)


def test_under_ddp_both_sides_of_the_exchange_are_compiled():
    class Checked(Task):
        def on_train_end(self):
            assert len(graphs) == 2  # the forward pass, and the update

    graphs, ranks = [], {"devices": 2, "strategy": "ddp_fork_find_unused_parameters_true", "rows": 32}
    counting = TRACED | {"backend": lambda graph, inputs: graphs.append(graph) or graph.forward}
    expected, found = fit(Task(), **ranks), fit(Checked(), compile=counting, **ranks)
    torch.testing.assert_close(found.lightning_module.state_dict(), expected.lightning_module.state_dict())


def test_a_step_that_keeps_compiling_is_named_and_then_takes_any_shape(compare):
    batches = [torch.full((rows, 4), 1 / rows) for rows in range(2, 12)]
    with pytest.warns(UserWarning, match="keeps being compiled anew.*size mismatch"):
        compare(Task, loader=DataLoader(batches, None), max_epochs=1)


def test_real_graphs_draw_the_same_dropout_and_resume_bit_for_bit(compare):
    def saving():
        return {
            "callbacks": [
                ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1, enable_version_counter=False)
            ]
        }

    compare(lambda: Task(dropout=0.3), compile="step")
    whole = outcome(fit(Task(dropout=0.3), compile="step", **saving()))
    resumed = outcome(fit(Task(dropout=0.3), compile="step", ckpt_path="saved/step=3.ckpt"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    uncompiled = outcome(fit(Task(dropout=0.3), ckpt_path="saved/step=3.ckpt"))
    torch.testing.assert_close(uncompiled, whole, atol=2e-5, rtol=2e-5)


def test_without_a_cpp_compiler_it_says_so_and_trains():
    program = "from test_whole_step import *; print(fit(Task(), compile='step').global_step)"
    environment = os.environ | {
        "CXX": "no-such-compiler",
        "PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), *sys.path]),
    }
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == ["8"] and "torch finds no C++ compiler" in done.stderr


@pytest.mark.parametrize("options", [TRACED, {"backend": "aot_eager"}])
def test_a_layer_that_thaws_after_it_was_compiled_is_trained(options):
    def weights(compile):
        model = Task()
        thaw = LambdaCallback(
            on_train_epoch_start=lambda trainer, _: model.net[0].requires_grad_(trainer.current_epoch > 0)
        )
        data = DataLoader(torch.randn(8, 4, generator=torch.Generator().manual_seed(0)), 4)
        flags = {"max_epochs": 2, "logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
        L.Trainer(accelerator="cpu", callbacks=[thaw], compile=compile, **flags).fit(model, data)
        return model.state_dict()

    torch.testing.assert_close(weights(options), weights(False))
