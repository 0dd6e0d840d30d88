"""A checkpoint that is saved in `on_train_batch_end` leaves the later listeners' hooks to the run that resumes."""

import warnings

import pytest
import torch
from small import assert_same_weights, fitted, loader, module, quiet

import fulmen as L


class Opaque:
    pass


class SaveAtStepTwo(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            trainer.save_checkpoint("saved.ckpt")


def shrinking_by(key):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "factor": 0.9, "opaque": Opaque()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        factor = 0.9 if isinstance(outputs[key], Opaque) else outputs[key]
        with torch.no_grad():
            next(self.parameters()).mul_(factor).add_(batch[0].mean())

    return module(training_step=training_step, on_train_batch_end=on_train_batch_end)


def test_a_hook_gets_its_batch_and_the_outputs_that_could_be_saved():
    fitted(whole := shrinking_by("factor"), loader(), callbacks=[SaveAtStepTwo()])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not bit for bit")
        quiet().fit(resumed := shrinking_by("factor"), loader(), ckpt_path="saved.ckpt")
    assert_same_weights(resumed, whole)


def test_a_hook_that_needs_another_output_is_skipped_with_a_warning():
    whole = fitted(shrinking_by("opaque"), loader(), callbacks=[SaveAtStepTwo()])
    with pytest.warns(UserWarning, match="`on_train_batch_end` is skipped"):
        (resumed := quiet()).fit(shrinking_by("opaque"), loader(), ckpt_path="saved.ckpt")
    assert resumed.global_step == whole.global_step
