"""`torch.compile` under the Trainer, with a backend that counts graphs and runs them as they are."""

import pytest
import torch

import fulmen as L
from fulmen.demos import BoringModel


class Model(BoringModel):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()

    def training_step(self, batch, batch_idx):
        loss = self.step(batch)
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        self.log_dict({"double": 2 * loss, "constant": 1.0})
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.step(batch))


@pytest.fixture
def options():
    def backend(graph, inputs):
        backend.graphs += 1
        return graph.forward

    backend.graphs = 0
    torch.compiler.reset()
    yield {"backend": backend}
    torch.compiler.reset()


def fit(model, *callbacks, ckpt_path=None, **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "limit_train_batches": 4, "limit_val_batches": 2}
    trainer = L.Trainer(callbacks=list(callbacks), **{"max_epochs": 3, **quiet, **flags})
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("how", ["flag", "wrapper"])
def test_compiling_changes_no_result_and_logging_recompiles_nothing(how, options):
    counts = []
    count = L.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: counts.append(options["backend"].graphs))
    plain = fit(Model())
    compiled = fit(Model(), count, compile=options) if how == "flag" else fit(torch.compile(Model(), **options), count)
    assert counts[0] == counts[-1] > 0
    assert torch.equal(compiled.lightning_module.layer.weight, plain.lightning_module.layer.weight)
    assert compiled.callback_metrics == plain.callback_metrics


@pytest.mark.parametrize("saved", ["plain", "whole", "part"])
def test_checkpoints_pass_between_compiled_and_plain_modules(saved, options):
    def make(kind):
        model = Model()
        model.layer = torch.compile(model.layer, **options) if kind == "part" else model.layer
        return torch.compile(model, **options) if kind == "whole" else model

    expected = fit(Model(), max_epochs=2, enable_checkpointing=False).lightning_module.layer.weight
    path = fit(make(saved), max_epochs=1).checkpoint_callback.best_model_path
    assert list(torch.load(path)["state_dict"]) == ["layer.weight", "layer.bias"]
    for kind in ("plain", "whole", "part"):
        resumed = fit(make(kind), ckpt_path=path, max_epochs=2, enable_checkpointing=False)
        assert torch.equal(resumed.lightning_module.layer.weight, expected)


@pytest.mark.slow
def test_steps_are_compiled_under_ddp(options):
    class Checked(Model):
        def on_train_end(self):
            assert isinstance(self.trainer.model, torch.nn.parallel.DistributedDataParallel)
            assert options["backend"].graphs > 0

    ranks = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_fork", "max_epochs": 1}
    plain, compiled = fit(Model(), **ranks), fit(Checked(), compile=options, **ranks)
    assert torch.equal(compiled.lightning_module.layer.weight, plain.lightning_module.layer.weight)


@pytest.mark.parametrize("how", ["flag", "wrapper"])
def test_logs_in_a_loop_and_the_counters_stay_in_one_graph(how, options):
    class Counting(Model):
        def training_step(self, batch, batch_idx):
            loss = self.step(batch) * (self.global_step + self.trainer.current_epoch + 1) / 100
            for name, value in {"loss": loss, "position": float(batch_idx), "step": self.trainer.global_step}.items():
                self.log(f"my {name}", value, on_epoch=True)
            return loss

    options, flags = options | {"fullgraph": True}, {"limit_val_batches": 0}
    compiled = (
        fit(Counting(), compile=options, **flags)
        if how == "flag"
        else fit(torch.compile(Counting(), **options), **flags)
    )
    assert options["backend"].graphs == 1
    torch.testing.assert_close(compiled.callback_metrics, fit(Counting(), **flags).callback_metrics)


def test_a_step_reads_back_what_it_has_logged(options):
    class Reading(Model):
        def training_step(self, batch, batch_idx):
            self.log("index", float(batch_idx))
            seen.append(self.trainer.callback_metrics["index"].item())
            return self.step(batch)

    seen = []
    fit(Reading(), compile=options, max_epochs=1)
    assert seen == [0, 1, 2, 3]
