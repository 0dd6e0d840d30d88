"""No graph break is of our making, by torch_xla's own counts."""

import pytest
import torch
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
from xla_programs import CLIP, TiedWithAdam, hardware, loader

import fulmen
from fulmen.callbacks import LearningRateMonitor
from fulmen.callbacks.progress import tqdm_progress
from fulmen.loggers import CSVLogger

BATCHES = 6


def counts():
    """Compilations, executions and reads so far."""
    xm.wait_device_ops()
    groups = (["CompileTime"], ["ExecuteTime", "ExecuteReplicatedTime"], ["TransferFromDeviceTime"])
    return torch.tensor([sum((metrics.metric_data(name) or [0])[0] for name in names) for names in groups])


class Counter(fulmen.Callback):
    """Counts from the start of each batch to the next batch, or to the validation that follows."""

    def __init__(self):
        self.marks, self.at_epoch_start = [], []

    def on_train_epoch_start(self, trainer, module):
        self.marks.append([])
        self.at_epoch_start.append(counts())

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.marks[-1].append(counts())

    def on_validation_start(self, trainer, module):
        if not trainer.sanity_checking:
            self.marks[-1].append(counts())

    def per_batch(self, epoch):
        return torch.stack(self.marks[epoch]).diff(dim=0)


def fit(set_up, model=None, **flags):
    counter = Counter()
    trainer = fulmen.Trainer(
        **hardware(set_up)[0],
        **{"gradient_clip_val": CLIP} | flags,
        max_epochs=5,
        logger=CSVLogger("."),
        log_every_n_steps=3,
        callbacks=[counter, LearningRateMonitor()],
    )
    trainer.fit(model or TiedWithAdam(dropout=0.1), loader(samples=8 * BATCHES, shuffle=True), loader())
    assert counts()[0] == counter.at_epoch_start[2][0], "something was compiled after the first two epochs"
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")], "an operation fell back"
    return torch.stack([counter.per_batch(epoch) for epoch in (2, 3, 4)])


@pytest.mark.parametrize(("set_up", "dialect"), [("single", "2"), ("single", "1.9"), ("spmd", "2"), ("sharded", "2")])
def test_a_step_is_one_execution_and_reads_only_what_it_shows(set_up, dialect, monkeypatch):
    monkeypatch.setattr(tqdm_progress, "monotonic", lambda: 0.0)  # no redraw of the bar comes due
    steps = fit(set_up)
    assert steps[..., 1].tolist() == [[1] * BATCHES] * 3
    assert (steps[..., 2] > 0).tolist() == [[False, False, True] * 2] * 3


@pytest.mark.parametrize(("set_up", "dialect"), [("single", "2"), ("spmd", "1.9")])
def test_redrawing_the_bar_executes_nothing(set_up, dialect, monkeypatch):
    monkeypatch.setattr(tqdm_progress, "_can_redraw", lambda: True)
    monkeypatch.setattr(tqdm_progress, "REDRAW_SECONDS", 0)
    steps = fit(set_up)
    assert steps[..., 1].tolist() == [[1] * BATCHES] * 3
    assert (steps[..., 2] > 0).all()


def test_a_replicas_step_is_one_execution_with_its_all_reduce(monkeypatch):
    """Gradients take XLA's own lazy all-reduce here. It has only this process to sum over, so no value is checked."""

    class Judge(Counter):
        def on_train_end(self, trainer, module):
            assert len(reduced) == 3 * BATCHES and counts()[0] == self.at_epoch_start[2][0]
            assert self.per_batch(2)[:-1].tolist() == [[0, 1, 0]] * (BATCHES - 1)  # the last batch is logged

    def all_reduce(kind, tensors, scale=1.0, **options):
        reduced.extend([len(tensors)] if scale != 1 else [])
        return (eager if scale == 1 else lazy)(kind, tensors, scale=scale, **options)

    monkeypatch.setattr(tqdm_progress, "monotonic", lambda: 0.0)
    lazy, flags, eager, reduced = xm.all_reduce, hardware("2 processes")[0], xm.all_reduce, []
    xm.all_reduce = all_reduce
    trainer = fulmen.Trainer(
        **flags, max_epochs=3, gradient_clip_val=CLIP, log_every_n_steps=BATCHES, callbacks=[Judge()]
    )
    trainer.fit(TiedWithAdam(), loader(2, samples=8 * BATCHES), loader(2))
    assert trainer.global_step == 3 * BATCHES


def test_an_accumulating_batch_is_one_execution():
    assert fit("single", accumulate_grad_batches=2)[..., 1].tolist() == [[1] * BATCHES] * 3


def test_a_manual_step_with_two_updates_is_one_execution():
    class Twice(TiedWithAdam):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for _ in range(2):
                self.optimizers().zero_grad()
                self.manual_backward(loss := self.loss(batch))
                self.optimizers().step()
            self.log("loss", loss)

    assert fit("single", Twice(), gradient_clip_val=None)[..., 1].tolist() == [[1] * BATCHES] * 3


@pytest.mark.parametrize("set_up", ["single", "spmd", "sharded"])
def test_a_fabric_step_is_one_execution_and_no_read(set_up):
    fabric, model = fulmen.Fabric(**hardware(set_up)[0]), TiedWithAdam(dropout=0.1)
    (optimizer,), (config,) = model.configure_optimizers()
    model, optimizer = fabric.setup(model, optimizer)
    batches, total = fabric.setup_dataloaders(loader()), torch.zeros((), device=fabric.device)
    for _ in range(3):
        before = counts()
        for batch in batches:
            optimizer.zero_grad()
            fabric.backward(loss := model.loss(batch))
            fabric.clip_gradients(model, optimizer, max_norm=CLIP, error_if_nonfinite=False)
            optimizer.step()
            config["scheduler"].step()
            total += loss.detach()
        with torch.no_grad():
            for batch in batches:
                total += model.loss(batch)
    assert (counts() - before).tolist() == [0, 2 * len(batches), 0]
