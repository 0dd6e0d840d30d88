"""What a step costs, counted rather than timed."""

import collections
import gc
import os
import sys

import torch
from small import Small, assert_same_weights, fitted, loader, module
from torch.overrides import TorchFunctionMode

import fulmen as L
from fulmen.loggers import CSVLogger

SOURCE = os.path.dirname(L.__file__)


def training_step(self, batch, batch_idx):
    loss = self.loss(batch)
    self.log("loss", loss, prog_bar=True)
    self.log("mean", loss, on_step=False, on_epoch=True)
    self.log("double", 2 * loss)
    return loss


def with_everything_on(steps, every=1000, bar=True, **flags):
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=CSVLogger("logs"),
        log_every_n_steps=every,
        enable_progress_bar=bar,
        **flags,
    )
    trainer.fit(module(training_step=training_step), loader(2 * steps))


def calls_per_step(run):
    def calls(steps):
        count = 0

        def note(frame, event, argument):
            nonlocal count
            count += event == "call" and frame.f_code.co_filename.startswith(SOURCE)

        sys.setprofile(note)
        try:
            run(steps)
        finally:
            sys.setprofile(None)
        return count

    run(1)
    return (calls(250) - calls(50)) / 200


def test_python_calls_in_a_step():
    assert calls_per_step(with_everything_on) < 80
    assert calls_per_step(lambda steps: fitted(Small(), loader(2 * steps), max_epochs=1, barebones=True)) < 70


def test_values_are_read_only_for_a_row_and_then_in_one_copy():
    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_read = function.__name__ in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__")
            # The verdict on NaN is read once it has reached the host. tests/cuda shows that nothing waits for it.
            reads[function.__name__] += is_read and (function.__name__, args[0].dtype) != ("numpy", torch.bool)
            return function(*args, **kwargs or {})

    totals = []
    for steps, every in ((20, 1000), (60, 1000), (60, 20)):
        reads = collections.Counter()
        with Reads():
            with_everything_on(steps, every, bar=False, gradient_clip_val=1.0)
        totals.append(reads.total())
    assert totals == [totals[0], totals[0], totals[0] + 3]


def test_no_tensor_is_kept_for_each_step():
    def count(self, *_):
        if self.global_step in (10, 60):
            gc.collect()
            counts.append(sum(type(it) is torch.Tensor for it in gc.get_objects()))

    counts = []
    fitted(module(training_step=training_step, on_train_batch_end=count), loader(120), max_epochs=1)
    assert counts[0] == counts[1]


def test_logging_causes_no_recompilation_and_checkpoints_keep_their_keys():
    def backend(graph, inputs):
        compiled_at.append(model.global_step)
        return graph.forward

    compiled_at, model = [], module(training_step=training_step)
    torch.compiler.reset()
    fitted(model, compile={"backend": backend}).save_checkpoint("model.ckpt")
    assert set(compiled_at) == {0}
    fitted(plain := Small())
    assert_same_weights(Small.load_from_checkpoint("model.ckpt"), plain)
