"""Callbacks that show, log or time a run."""

import io
import logging
import os
import pickle
import sys
from datetime import timedelta

import pytest
import torch
from toolbox_model import Net, Rows, fitted, trainer_with

import fulmen as L
from fulmen import callbacks
from fulmen.callbacks import timer
from fulmen.callbacks.progress import tqdm_progress
from fulmen.utilities import imports
from fulmen.utilities.grads import grad_norm
from fulmen.utilities.memory import is_oom_error, recursive_detach
from fulmen.utilities.model_summary import get_human_readable_count, summarize
from fulmen.utilities.throughput import Throughput, ThroughputMonitor, get_available_flops, measure_flops


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Clock(L.Callback):
    """A clock that moves by `tick` with each training batch."""

    def __init__(self, tick):
        self.now, self.tick = 1000.0, tick

    def monotonic(self):
        return self.now

    def on_train_batch_start(self, *_):
        self.now += self.tick


class CountingBar(callbacks.TQDMProgressBar):
    def __init__(self, **options):
        super().__init__(**options)
        self.drawn = []

    def get_metrics(self, trainer, pl_module):
        self.drawn.append((self.train_progress_bar.n, self.train_progress_bar.total))
        return {**super().get_metrics(trainer, pl_module), "mine": 7}


@pytest.mark.parametrize(
    ("tick", "rate", "drawn"), [(0.03, 1, [1, 5, 9]), (1, 4, [4, 8, 10]), (1, 1, list(range(1, 11)))]
)
def test_a_terminal_bar_reads_metrics_only_when_it_redraws(tick, rate, drawn, monkeypatch):
    clock, bar = Clock(tick), CountingBar(refresh_rate=rate)
    monkeypatch.setattr(tqdm_progress, "monotonic", clock.monotonic)
    monkeypatch.setattr(sys, "stdout", Terminal())
    fitted(clock, bar, model=Net(60), max_epochs=1)
    assert [done for done, _ in bar.drawn] == [*drawn, 10, 10]
    last = sys.stdout.getvalue().split("\r")[-1]
    assert all(part in last for part in ("Epoch 0: 100%", "10/10", "error=", "mine=7", "v_num=0"))


@pytest.mark.parametrize(("tick", "epochs"), [(0, [0, 29]), (1, [*range(0, 30, 2), 29])])
def test_a_log_file_gets_few_plain_lines(tick, epochs, monkeypatch, capsys):
    clock = Clock(tick)
    monkeypatch.setattr(tqdm_progress, "monotonic", clock.monotonic)
    trainer = fitted(clock, callbacks.TQDMProgressBar(), max_epochs=30)
    text = capsys.readouterr().out
    assert [line.split(" 4/4")[0] for line in text.splitlines()] == [f"Epoch {epoch}: 100%" for epoch in epochs]
    assert "\r" not in text and "\x1b" not in text
    assert pickle.loads(pickle.dumps(trainer.progress_bar_callback)).is_enabled


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("kind", [callbacks.TQDMProgressBar, callbacks.RichProgressBar])
def test_bars_cover_every_stage_and_a_resume(kind, terminal, monkeypatch):
    monkeypatch.setattr(sys, "stdout", Terminal() if terminal else io.StringIO())
    fitted(callbacks.ModelCheckpoint("saved", every_n_train_steps=3, save_top_k=-1), max_epochs=1)
    trainer = fitted(kind(), max_epochs=1, ckpt_path="saved/epoch=0-step=3.ckpt")
    for stage in (trainer.validate, trainer.test, trainer.predict):
        stage(trainer.lightning_module)
    lines = sys.stdout.getvalue().replace("\r", "\n").splitlines()
    for title in ("Epoch 0", "Validation", "Testing", "Predicting"):
        assert any(title in line and "4/4" in line for line in lines), title
    assert isinstance(pickle.loads(pickle.dumps(trainer.progress_bar_callback)), kind)


@pytest.mark.parametrize("kind", [callbacks.TQDMProgressBar, callbacks.RichProgressBar])
def test_leave_keeps_each_epoch_and_rate_zero_draws_nothing(kind, capsys):
    fitted(kind(refresh_rate=0))
    assert capsys.readouterr().out == ""
    fitted(kind(leave=True), max_epochs=3)
    assert [line[:7] for line in capsys.readouterr().out.splitlines() if "4/4" in line] == [
        "Epoch 0",
        "Epoch 1",
        "Epoch 2",
    ]


def test_the_old_dialect_counts_validation_and_shows_the_loss(monkeypatch, capsys):
    monkeypatch.setenv("FULMEN_DIALECT", "1.9")
    bar = CountingBar()
    fitted(bar, max_epochs=1, val_check_interval=2)
    assert bar.drawn[-1] == (12, 12)
    assert "loss=" in capsys.readouterr().out


def test_rich_shows_names_as_text(capsys):
    class Marked(Net):
        def on_train_epoch_end(self):
            self.log("[/red]", 1.0, prog_bar=True)

    model = Marked()
    model.add_module("[bold]x", torch.nn.ReLU())
    fitted(callbacks.RichModelSummary(), callbacks.RichProgressBar(console_kwargs={"width": 200}), model=model)
    text = capsys.readouterr().out
    assert "[bold]x" in text and "[/red]: 1.000" in text


def test_summary_counts_shapes_and_flops_and_leaves_modes_alone():
    model = Net()
    model.extra, model.example_input_array = torch.nn.Parameter(torch.zeros(5)), torch.zeros(2, 4)
    model.head.eval().requires_grad_(False)
    summary = summarize(model)
    assert (summary.layer_names, summary.param_nums) == (["backbone", "head"], [42, 7])
    assert (summary.in_sizes, summary.out_sizes) == ([[2, 4], [2, 6]], [[2, 6], [2, 1]])
    assert (summary.total_parameters, summary.trainable_parameters, summary.total_flops) == (54, 47, 96 + 24)
    assert [sum(counts.values()) for counts in summary.flop_counts.values()] == [96, 24]
    assert (summary.training_modes, model.backbone[1].num_batches_tracked) == ([True, False], 0)
    assert "other params" in str(summary)
    assert len(summarize(model, -1).layer_names) == 5
    assert list(map(get_human_readable_count, (0, 1234, 123456, 5e15))) == ["0  ", "1.2 K", "123 K", "5,000 T"]


def test_the_summary_callback_logs_and_serves_old_overrides(caplog):
    class Old(callbacks.ModelSummary):
        def summarize(self, summary_data, total_parameters, trainable_parameters, model_size):
            self.total = total_parameters

    old = Old()
    with caplog.at_level(logging.INFO, "fulmen"):
        fitted(callbacks.ModelSummary(2), old)
    assert "backbone.1 | BatchNorm1d" in caplog.text
    assert old.total == 49


def test_learning_rates_are_logged():
    trainer = fitted(callbacks.LearningRateMonitor(log_momentum=True, log_weight_decay=True))
    assert trainer.logger.series("lr-SGD") == [(0, 0.05), (4, 0.05 * 0.9)]
    assert trainer.logger.series("lr-SGD-momentum") == [(0, 0.9), (4, 0.9)]
    assert trainer.callback_metrics["lr-SGD-weight_decay"] == 0


@pytest.mark.parametrize(("interval", "steps"), [("step", 6), ("epoch", 8)])
@pytest.mark.parametrize("duration", ["00:00:01:00", timedelta(minutes=1), {"minutes": 1}])
def test_the_time_limit_covers_a_run_and_its_resume(duration, interval, steps, monkeypatch):
    clock = Clock(10)
    monkeypatch.setattr(timer, "time", clock)
    fitted(clock, callbacks.Timer(duration, interval), callbacks.ModelCheckpoint("saved"), max_epochs=1)
    limit = callbacks.Timer(duration, interval)
    trainer = fitted(clock, limit, max_epochs=9, ckpt_path="saved/epoch=0-step=4.ckpt")
    assert (trainer.global_step, limit.time_elapsed(), limit.time_remaining()) == (steps, 10 * steps, 60 - 10 * steps)


class StepsToFile(Net):
    def on_train_end(self):
        with open(f"steps{self.global_rank}", "w") as file:
            file.write(str(self.global_step))


@pytest.mark.slow
def test_the_time_limit_stops_all_ranks_on_one_step():
    flags = {"strategy": "ddp_fork", "devices": 2, "accelerator": "cpu", "max_epochs": -1, "limit_val_batches": 0}
    fitted(model=StepsToFile(2400), max_time={"seconds": 0.3}, **flags)
    with open("steps0") as first, open("steps1") as second:
        assert int(first.read()) == int(second.read()) > 0


def test_predictions_are_written_with_their_indices():
    written = []

    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, pl_module, prediction, batch_indices, *_):
            written.append((len(prediction), list(batch_indices)))

        def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
            written.append((len(predictions), batch_indices))

    trainer_with(Writer("batch_and_epoch")).predict(Net(3, 2), return_predictions=False)
    assert written == [(2, [0, 1]), (1, [2]), (2, [[[0, 1], [2]]])]


def test_a_failure_leaves_a_checkpoint_that_success_removes():
    def fail(trainer, *_):
        raise KeyError("boom")

    saver = callbacks.OnExceptionCheckpoint("saved")
    with pytest.raises(KeyError):
        fitted(saver, callbacks.LambdaCallback(on_train_epoch_end=fail))
    assert torch.load(saver.ckpt_path)["global_step"] == 4
    assert fitted(saver, ckpt_path=saver.ckpt_path).global_step == 8
    assert os.path.exists(saver.ckpt_path)  # the user named it
    with pytest.raises(KeyError):
        fitted(saver := callbacks.OnExceptionCheckpoint("again"), callbacks.LambdaCallback(on_train_epoch_end=fail))
    assert fitted(saver, ckpt_path="last").global_step == 8
    assert not os.path.exists(saver.ckpt_path)


def test_device_statistics_follow_the_logging_interval():
    logger = fitted(callbacks.DeviceStatsMonitor(), log_every_n_steps=3).logger
    assert [step for step, _ in logger.series("DeviceStatsMonitor.on_train_batch_end/cpu_vm_percent")] == [2, 5]
    assert not any("Stats" in str(row) for row in fitted(callbacks.DeviceStatsMonitor(False)).logger.rows)


def test_throughput_under_the_trainer():
    monitor = callbacks.ThroughputMonitor(lambda batch: len(batch[0]), window_size=2)
    logger = fitted(monitor, log_every_n_steps=4).logger
    assert logger.series("train/samples") == [(3, 24), (7, 48)]
    assert logger.series("validate/samples") == [(4, 24), (4, 24)]
    assert len(logger.series("train/device/samples_per_sec")) == 2


def test_throughput_under_fabric():
    logger = Rows()
    monitor = ThroughputMonitor(L.Fabric(accelerator="cpu", loggers=logger), window_size=2, available_flops=100)
    for batches in (1, 2):
        monitor.update(time=batches / 2, batches=batches, samples=4 * batches, flops=10)
        monitor.compute_and_log()
    assert (logger.series("device/samples_per_sec"), logger.series("device/mfu")) == ([(1, 8)], [(1, 0.2)])
    with pytest.raises(ValueError, match="grow"):
        monitor.update(time=0, batches=3, samples=12)
    with pytest.raises(ValueError, match="window_size"):
        Throughput(window_size=1)


@pytest.mark.parametrize(("name", "peak"), [("NVIDIA A100-SXM4-40GB", 312e12), ("NVIDIA A10", 125e12)])
def test_peak_flops_by_device_name(name, peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert get_available_flops(torch.device("cuda"), torch.bfloat16) == peak


def test_measure_flops_on_the_meta_device():
    with torch.device("meta"):
        layer, inputs = torch.nn.Linear(4, 8), torch.zeros(2, 4)
    assert measure_flops(layer, lambda: layer(inputs)) == 128
    assert measure_flops(layer, lambda: layer(inputs), torch.sum) == 256


def test_gradient_norms_and_memory_helpers():
    layer = torch.nn.Linear(1, 1)
    layer.weight.grad, layer.bias.grad = torch.tensor([[3.0]]), torch.tensor([-4.0])
    assert grad_norm(layer, 2) == {"grad_2.0_norm/weight": 3, "grad_2.0_norm/bias": 4, "grad_2.0_norm_total": 5}
    assert grad_norm(layer, "inf")["grad_inf_norm_total"] == 4
    assert not recursive_detach({"a": [layer.bias * 2]})["a"][0].requires_grad
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**58)
    assert is_oom_error(failure.value) and not is_oom_error(RuntimeError("shape mismatch"))


@pytest.mark.parametrize("group", ["fulmen", "lightning.pytorch", "pytorch_lightning"])
def test_installed_packages_add_callbacks_through_entry_points(group, tmp_path, monkeypatch):
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info" / "METADATA").write_text("Name: plugin\nVersion: 1")
    entry = f"[{group}.callbacks_factory]\nmine = fulmen.callbacks:LearningRateMonitor"
    (tmp_path / "plugin-1.dist-info" / "entry_points.txt").write_text(entry)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(imports, "_entry_points", imports._entry_points.__wrapped__)  # uncached
    assert [type(it).__name__ for it in L.Trainer().callbacks].count("LearningRateMonitor") == 1
