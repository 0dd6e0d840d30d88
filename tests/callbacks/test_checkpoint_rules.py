"""No trained weights are lost: the end is saved, what is due happens, the best is the best, a file has one owner."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from small import Rows, Small, assert_same_weights, fitted, loader, module, points, quiet
from torch.utils.data import DataLoader, IterableDataset

from fulmen import callbacks
from fulmen.callbacks import EarlyStopping, ModelCheckpoint
from fulmen.plugins import AsyncCheckpointIO, TorchCheckpointIO
from fulmen.utilities.exceptions import MisconfigurationException, SIGTERMException


def steps(folder="saved"):
    return {path.name: torch.load(path)["global_step"] for path in Path(folder).glob("*.ckpt")}


def scoring(score=lambda step: float(step), **methods):
    """Its score is a function of the step: by default it only gets worse."""
    return module(validation_step=lambda self, *_: self.log("val", score(self.global_step)), **methods)


def fit(model, *savers, ckpt_path=None, **flags):
    trainer = quiet(callbacks=list(savers), **flags)
    trainer.fit(model, loader(), loader(2), ckpt_path=ckpt_path)
    return trainer


def failing_at(step, how=None):
    def strike(trainer, *_):
        if trainer.global_step == step:
            os.kill(os.getpid(), how) if how else 1 / 0

    return callbacks.LambdaCallback(on_train_batch_start=strike)


@pytest.fixture(params=["2", "1.9"])
def dialect(request, monkeypatch):
    monkeypatch.setenv("FULMEN_DIALECT", request.param)


@pytest.mark.parametrize(
    ("saver", "flags", "expected"),
    [
        ({}, {"max_epochs": 3, "check_val_every_n_epoch": 2}, [15]),
        ({"every_n_train_steps": 4, "save_top_k": -1}, {}, [4, 8, 10]),
        ({"every_n_epochs": 2}, {"max_epochs": 3}, [15]),
        ({"every_n_epochs": 3, "save_top_k": -1}, {"max_epochs": 4, "check_val_every_n_epoch": 2}, [15, 20]),
        ({"monitor": "val", "save_last": True}, {"max_epochs": 3}, [5, 15]),
        ({"monitor": "val", "save_last": "link"}, {"max_epochs": 3}, [5, 15]),
        ({"monitor": "val"}, {"max_steps": 8}, [5]),
        ({"monitor": "val"}, {"max_steps": 3}, [3]),
        ({"monitor": "val"}, {"limit_val_batches": 0}, [10]),
        ({"monitor": "val", "every_n_train_steps": 4, "save_top_k": -1}, {}, [4, 5, 8, 10]),
        ({"save_top_k": 0}, {}, []),
        ({"every_n_epochs": 0}, {}, []),
    ],
)
@pytest.mark.filterwarnings("ignore:ModelCheckpoint monitors")
def test_the_steps_that_are_left_on_disk(dialect, saver, flags, expected):
    fit(scoring(), ModelCheckpoint("saved", **saver), **flags)
    assert sorted(steps().values()) == expected


@pytest.mark.parametrize("kind", ["swa", "own hook", "epoch average", "weights only"])
def test_the_average_that_a_fit_ends_on_is_in_a_file(kind):
    class ByEpoch(callbacks.WeightAveraging):
        def should_update(self, step_idx=None, epoch_idx=None):
            return epoch_idx is not None

    averaging = {
        "swa": lambda: callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=1),
        "own hook": lambda: callbacks.LambdaCallback(on_train_end=lambda _, it: it.net[0].bias.data.zero_()),
        "epoch average": ByEpoch,
        "weights only": lambda: callbacks.EMAWeightAveraging(decay=0.5),
    }[kind]()
    saver = ModelCheckpoint("saved", save_weights_only=kind == "weights only", save_on_train_epoch_end=False)
    fit(model := scoring(), averaging, saver, max_epochs=3)
    path = "saved/final.ckpt" if kind in ("swa", "own hook") else saver.best_model_path
    assert_same_weights(Small.load_from_checkpoint(path), model)


@pytest.mark.parametrize(("how", "save_last"), [(signal.SIGTERM, None), (None, "link")])
def test_a_run_that_is_stopped_at_an_end_without_a_score_leaves_the_files_of_an_unbroken_one(how, save_last):
    def start(*others):
        saver = ModelCheckpoint("saved", "{step}", "val", save_last=save_last, save_top_k=-1, every_n_train_steps=7)
        fit(scoring(), saver, *others, max_steps=7, ckpt_path="last")

    def strike(*_):
        os.kill(os.getpid(), how) if how else 1 / 0

    with pytest.raises((SIGTERMException, ZeroDivisionError)):
        start(callbacks.LambdaCallback(on_train_end=strike))
    start()
    assert steps() == {"step=7.ckpt": 7} | ({"last.ckpt": 7} if save_last else {})


@pytest.mark.slow
def test_the_caller_of_a_fit_in_other_processes_gets_its_weights_unrounded():
    fit(model := scoring(), saver := ModelCheckpoint("saved"), devices=2, strategy="ddp_fork", precision="64-true")
    saved = torch.load(saver.best_model_path)["state_dict"]
    torch.testing.assert_close(dict(model.state_dict()), dict(saved), rtol=0, atol=0)


def test_a_save_that_the_count_of_steps_jumps_over_is_made_up():
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for _ in range(3):
            self.optimizers().step()

    model = module(training_step=training_step)
    model.automatic_optimization = False
    fitted(model, max_epochs=1, callbacks=[ModelCheckpoint("saved", every_n_train_steps=4, save_top_k=-1)])
    assert sorted(steps().values()) == [6, 9, 12, 15]


@pytest.mark.parametrize(
    "flags",
    [
        {"limit_val_batches": 0, "check_val_every_n_epoch": 2},
        {"check_val_every_n_epoch": 9},
        {"val_check_interval": 99, "check_val_every_n_epoch": None},
    ],
)
def test_saves_do_not_wait_for_a_validation_that_never_comes(flags):
    with pytest.raises(ZeroDivisionError):
        fit(scoring(), failing_at(7), ModelCheckpoint("saved"), **flags)
    assert list(steps().values()) == [5]


def test_a_stream_that_is_shorter_than_the_interval_is_validated_at_its_end():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(points())

    seen = []
    model = module(validation_step=lambda self, *_: seen.append(self.global_step))
    fitted(model, DataLoader(Stream(), 2), loader(2), val_check_interval=7)
    assert seen == [5, 10]


def test_a_misspelt_monitor_is_refused_in_the_first_epoch():
    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self.loss(batch))
        return loss

    with pytest.raises(MisconfigurationException, match="Did you mean 'train_loss'"):
        fitted(module(training_step=training_step), callbacks=[ModelCheckpoint("saved", monitor="train_los")])


@pytest.mark.parametrize(
    ("saver", "flags"),
    [
        ({"every_n_train_steps": 3}, {}),
        ({"every_n_train_steps": 3}, {"val_check_interval": 2}),
        ({"save_on_train_epoch_end": True}, {"check_val_every_n_epoch": 2}),
        ({}, {"max_steps": 13}),
    ],
)
def test_a_score_is_that_of_the_weights_in_its_file(dialect, saver, flags):
    saver = ModelCheckpoint("saved", monitor="val", mode="max", save_top_k=3, **saver)
    fit(scoring(), saver, **{"max_epochs": 4, **flags})
    assert saver.best_k_models
    assert all(torch.load(path)["global_step"] == score for path, score in saver.best_k_models.items())


def test_a_score_that_the_epochs_last_hook_logs_ranks_that_epoch(dialect):
    model = module(on_train_epoch_end=lambda self: self.log("distance", abs(self.global_step - 10.0)))
    fitted(model, max_epochs=3, callbacks=[ModelCheckpoint("saved", monitor="distance")])
    assert list(steps().values()) == [10]


def test_plain_scores_are_maximised():
    higher = [
        "val_acc",
        "val/F1",
        "valAccuracy",
        "val/mIoU",
        "mAP@50",
        "val_acc1",
        "top5_acc",
        "val_acc/dataloader_idx_0",
    ]
    lower = ["val_loss", "dice_loss", "DiceLoss", "neg_acc", "1-iou", "accel", "brier_score", "acc_gap", "top1_error"]
    for kind in (ModelCheckpoint, EarlyStopping):
        assert [kind(monitor=it).mode for it in higher + lower] == ["max"] * len(higher) + ["min"] * len(lower)
    assert ModelCheckpoint(monitor="val_acc", mode="min").mode == "min"


@pytest.mark.parametrize("in_background", [False, True])
def test_a_file_that_was_not_written_is_not_the_best(in_background):
    class FillsUp(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *args, **kwargs):
            if checkpoint["global_step"] > 5:
                raise OSError("full")
            super().save_checkpoint(checkpoint, *args, **kwargs)

    saver, io = ModelCheckpoint("saved", monitor="val", mode="max"), FillsUp()
    with pytest.raises(OSError, match="full"):
        fit(scoring(), saver, plugins=[AsyncCheckpointIO(io) if in_background else io])
    assert (saver.best_model_score, os.listdir("saved")) == (5, [os.path.basename(saver.best_model_path)])


def test_the_best_survives_a_resume_into_another_folder():
    fit(scoring(), first := ModelCheckpoint("first", monitor="val", save_last=True))
    fit(scoring(), second := ModelCheckpoint("second", monitor="val"), ckpt_path="first/last.ckpt", max_epochs=4)
    assert (second.best_model_path, list(steps("second").values())) == (first.best_model_path, [20])


def test_a_resume_may_keep_fewer_files():
    fit(scoring(), ModelCheckpoint("saved", monitor="val", save_top_k=3, save_last=True), max_epochs=3)
    fit(scoring(), ModelCheckpoint("saved", monitor="val", save_last=True), ckpt_path="last", max_epochs=4)
    assert sorted(steps().values()) == [5, 20]


def test_callbacks_start_afresh_with_another_module_and_a_trainer_refuses():
    shared = ModelCheckpoint("saved", monitor="val"), EarlyStopping("val", patience=1)
    for offset in (0.0, 100.0):
        trainer = fit(scoring(lambda step, offset=offset: offset - step), *shared, max_epochs=3)
        assert (trainer.global_step, shared[0].best_model_score) == (15, offset - 15)
    with pytest.raises(MisconfigurationException, match="new Trainer for each module"):
        trainer.fit(scoring(), loader(), loader(2))
    trainer.fit_loop.max_epochs = 4
    trainer.fit(scoring(), loader(), loader(2))
    assert trainer.global_step == 20


class Slow(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(0.1)
        super().save_checkpoint(*args, **kwargs)


@pytest.mark.parametrize("counts_versions", [True, False])
def test_two_savers_in_one_folder_keep_their_own_files(counts_versions):
    best, newest = (
        ModelCheckpoint("saved", monitor=it, enable_version_counter=counts_versions) for it in ("val", None)
    )
    fit(scoring(), best, newest, plugins=[AsyncCheckpointIO(Slow())])
    assert (sorted(steps().values()), len(os.listdir("saved"))) == ([5, 10], 2)


def test_a_name_that_another_job_is_writing_to_is_taken():
    class Overtaken(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            fitted(Small(), max_steps=2, callbacks=[ModelCheckpoint("saved", "model")])
            super().save_checkpoint(*args, **kwargs)

    fitted(Small(), max_epochs=1, callbacks=[ModelCheckpoint("saved", "model")], plugins=[Overtaken()])
    assert steps() == {"model.ckpt": 5, "model-v1.ckpt": 2}


@pytest.mark.parametrize("filename", [None, "model"])
def test_the_file_that_the_user_resumes_from_stays(dialect, filename):
    fit(scoring(), saver := ModelCheckpoint("saved", filename))
    fit(scoring(), ModelCheckpoint("saved", filename), ckpt_path=saver.best_model_path, max_epochs=4)
    assert sorted(steps().values()) == [10, 20]


@pytest.mark.parametrize("options", [{"save_top_k": 2, "enable_version_counter": False}, {"save_on_exception": True}])
def test_nothing_worse_is_written_over_the_best(options):
    with pytest.raises(ZeroDivisionError):
        fit(scoring(), failing_at(12), ModelCheckpoint("saved", "model", "val", **options), max_epochs=3)
    assert steps()["model.ckpt"] == 5


def test_weights_are_not_written_over_the_point_to_resume_from():
    for stop in (failing_at(2, signal.SIGTERM), failing_at(7), failing_at(None)):
        model, saver = scoring(), ModelCheckpoint("saved", save_last=True, save_weights_only=True)
        with contextlib.suppress(SIGTERMException, ZeroDivisionError):
            trainer = fit(model, stop, saver, ckpt_path="last")
    assert trainer.ckpt_path.endswith("last-full.ckpt")
    assert steps() == {"epoch=1-step=10.ckpt": 10, "last.ckpt": 10}


@pytest.mark.filterwarnings("ignore:.*failed")
@pytest.mark.parametrize(("method", "step"), [("save", 10), ("log_metrics", 5), ("after_save_checkpoint", 10)])
def test_a_failing_logger_costs_no_save(method, step):
    def fail(*args, **kwargs):
        if model.global_step:
            raise OSError("the log's disk is full")

    model, logger = scoring(), Rows()
    setattr(logger, method, fail)
    with contextlib.suppress(OSError):
        fit(model, ModelCheckpoint("saved", save_last=True), logger=logger)
    assert steps()["last.ckpt"] == step


def test_a_folder_that_cannot_be_written_is_found_before_training():
    Path("file").touch()
    trainer = quiet(callbacks=[ModelCheckpoint("file/saved")])
    with pytest.raises(OSError, match="dirpath"):
        trainer.fit(Small(), loader())
    assert trainer.global_step == 0


def test_a_logger_hears_of_a_background_save_once_the_file_is_there():
    class Uploader(Rows):
        def after_save_checkpoint(self, callback):
            found.append(os.path.exists(callback.best_model_path))

    found = []
    fit(scoring(), ModelCheckpoint("saved"), logger=Uploader(), plugins=[AsyncCheckpointIO(Slow())])
    assert found == [True, True]


def test_the_best_of_a_layer_that_thaws_later_is_restored():
    model = scoring(on_train_epoch_start=lambda self: self.net[0].requires_grad_(self.current_epoch > 0))
    model.net[0].requires_grad_(False)
    fit(model, ModelCheckpoint("saved", monitor="val", restore_best=True, save_trainable_only=True))
    (expected := Small()).net[0].requires_grad_(False)
    fitted(expected, max_epochs=1)
    assert_same_weights(model, expected)


def test_ranks_that_log_different_scores_name_the_same_best(on_ranks):
    def train(fabric):
        def training_step(self, batch, batch_idx):
            self.log("own", float(self.global_step if self.global_rank else -self.global_step))
            return self.loss(batch)

        saver = ModelCheckpoint("saved", monitor="own", save_top_k=2)
        fitted(module(training_step=training_step), max_epochs=3, callbacks=[saver], devices=2, strategy="ddp")
        return saver.best_model_path, float(saver.best_model_score)

    first, second = on_ranks(train)
    assert first == second and os.path.exists(first[0])
