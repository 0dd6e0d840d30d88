import csv
import gc
import multiprocessing
import os
import pickle
import signal
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import fulmen as L
from fulmen.demos.boring_classes import BoringModel
from fulmen.loggers import CSVLogger, DummyLogger, TensorBoardLogger
from fulmen.loggers.logger import merge_dicts
from fulmen.utilities.rank_zero import rank_zero_only

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0, "limit_train_batches": 2}


def rows(logger):
    with open(Path(logger.log_dir, "metrics.csv"), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def events(logger):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(logger.log_dir).Reload()


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_folders_and_versions(kind):
    for name in ("version_2", "version_10", "version_x", "other_99"):
        os.makedirs(f"logs/run/{name}")
    logger = kind(Path("logs"), name="run")
    assert (logger.save_dir, logger.root_dir, logger.log_dir) == ("logs", "logs/run", "logs/run/version_11")
    assert kind(root_dir="logs", name="run").root_dir == "logs"
    assert kind("logs", name=None, version="mine").log_dir == "logs/mine"
    with pytest.raises(TypeError, match="save_dir"):
        kind()


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_other_ranks_write_nothing(kind, monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    logger = kind("logs")
    logger.log_hyperparams({"a": 1})
    logger.log_metrics({"a": 1}, 0)
    logger.experiment.anything(1)
    logger.finalize("success")
    assert os.listdir() == []


def test_a_resumed_run_keeps_its_rows():
    class Model(BoringModel):
        def on_train_epoch_end(self):
            self.log("score", 1.0)

    for epochs, checkpoint in ((2, None), (4, "logs/run/v/checkpoints/epoch=1-step=4.ckpt")):
        logger = CSVLogger("logs", "run", "v")
        L.Trainer(max_epochs=epochs, logger=logger, **QUIET).fit(Model(), ckpt_path=checkpoint)
    assert [row["epoch"] for row in rows(logger)] == ["0", "1", "2", "3"]


def test_a_late_column_keeps_earlier_rows():
    logger = CSVLogger("logs", prefix="p", flush_logs_every_n_steps=1)
    logger.log_metrics({"z": torch.tensor(0.5)})
    logger.log_metrics({"a": np.float32(2), "z": -1})
    assert rows(logger) == [{"p-a": "", "p-z": "0.5", "step": "0"}, {"p-a": "2.0", "p-z": "-1", "step": "1"}]


def test_odd_names_survive_and_formulas_stay_text():
    plain, formulas = ["a,b", 'say "x"', "損失", "two\nlines"], ["=1+1", "'=1+1", "@cmd", "+x", "-x"]
    for step in range(2):
        logger = CSVLogger("logs", version=0)
        logger.log_metrics({**dict.fromkeys(plain + formulas, step), f"note{step}": "=A1"}, step)
        logger.finalize("success")
    for step, row in enumerate(rows(logger)):
        expected = dict.fromkeys([*plain, *(f"'{name}" for name in formulas), "step"], str(step))
        assert row == {**expected, f"note{step}": "'=A1", f"note{1 - step}": ""}


def test_a_torn_row_is_not_taken_for_a_number():
    path = Path("logs/run/v/metrics.csv")
    path.parent.mkdir(parents=True)
    path.write_bytes(b"step,x\r\n0,125\r\n1,12")
    logger = CSVLogger("logs", "run", "v", flush_logs_every_n_steps=1)
    logger.log_metrics({"x": 127}, 2)
    assert rows(logger) == [{"step": "0", "x": "125"}, {"step": "2", "x": "127"}]


def log_forever(flushed):
    logger = CSVLogger("logs", version=0, flush_logs_every_n_steps=1)
    for step in range(flushed.value, 10**9):
        logger.log_metrics({f"column{step // 3}": step}, step)
        flushed.value = step + 1


@pytest.mark.slow
def test_kills_during_flushes_lose_no_row():
    context = multiprocessing.get_context("fork")
    flushed = context.RawValue("q", 0)
    for _ in range(5):
        target, writer = flushed.value + 10, context.Process(target=log_forever, args=(flushed,))
        writer.start()
        while flushed.value < target and writer.is_alive():
            time.sleep(0.001)
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
        found = {int(row[f"column{int(row['step']) // 3}"]) for row in rows(CSVLogger("logs", version=0))}
        assert found >= set(range(target))


def test_long_runs_append_and_hold_few_rows():
    logger = CSVLogger("logs")
    logger.log_metrics({"x": 0}, 0)
    logger.save()
    inode = os.stat(logger.experiment.metrics_file_path).st_ino
    for step in range(2, 4000, 2):
        logger.log_metrics({"x": step}, step)
        assert len(logger.experiment.metrics) < 100
    logger.save()
    assert os.stat(logger.experiment.metrics_file_path).st_ino == inode
    assert len(rows(logger)) == 2000


@pytest.mark.slow
def test_rows_are_written_once_without_finalize_and_across_copies():
    logger = CSVLogger("logs", version=0)
    for step in range(3):
        logger.log_metrics({"x": step}, step)
    copy = pickle.loads(pickle.dumps(logger))
    child = multiprocessing.get_context("fork").Process(target=logger.save)
    child.start()
    child.join()
    del logger, child
    gc.collect()
    copy.log_metrics({"y": 3}, 3)
    del copy
    gc.collect()
    assert [row["step"] for row in rows(CSVLogger("logs", version=0))] == ["0", "1", "2", "3"]


def test_csv_on_a_remote_filesystem(tmp_path):
    import fsspec

    root = f"memory://{tmp_path.name}"
    for step in range(2):
        logger = CSVLogger(root, version=0)
        logger.log_metrics({"x": step}, step)
        logger.finalize("success")
    assert fsspec.open(f"{logger.log_dir}/metrics.csv").open().read() == b"step,x\r\n0,0\r\n1,1\r\n"
    assert CSVLogger(root).version == 1


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_hyperparameters_go_to_yaml_and_the_logger_pickles(kind):
    logger = kind("logs")
    logger.log_hyperparams(Namespace(rate=0.1, net={"width": 3}))
    logger.finalize("success")
    assert yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text()) == {"rate": 0.1, "net": {"width": 3}}
    assert pickle.loads(pickle.dumps(logger)).log_dir == logger.log_dir


def test_tensorboard_scalars_and_text():
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    logger, text = TensorBoardLogger("logs", sub_dir="sub"), "<b>*bold*</b> [x](y)"
    logger.log_hyperparams({"note": text, "net": {"sizes": [1, 2]}, "mask": torch.ones(2)})
    logger.log_metrics({"loss": torch.tensor(0.5)}, 7)
    with pytest.raises(ValueError, match="'loss' is 'high'"):
        logger.log_metrics({"loss": "high"})
    logger.finalize("success")
    found = events(logger)
    assert [(event.step, event.value) for event in found.Scalars("loss")] == [(7, 0.5)]
    assert found.Scalars("hp_metric")[0].value == -1
    info = parse_session_start_info_plugin_data(found.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    shown = {name: value.string_value for name, value in info.hparams.items()}
    assert shown == {"note": text, "net/sizes": "[1, 2]", "mask": "tensor([1., 1.])"}


@pytest.mark.parametrize("wanted", [False, True])
def test_tensorboard_graph_only_on_request(wanted):
    model, logger = BoringModel(), TensorBoardLogger("logs", log_graph=wanted)
    model.example_input_array = torch.zeros(1, 32)
    L.Trainer(max_epochs=1, logger=logger, **QUIET).fit(model)
    assert events(logger).Tags()["graph"] == wanted


def test_dummy_logger_accepts_anything():
    logger = pickle.loads(pickle.dumps(DummyLogger()))
    assert logger.log_image("x") is None
    assert logger[0].experiment["key"].add_text("x") is None


def test_merge_dicts():
    dicts = [{"a": 1, "d": {"x": 1}}, {"a": 3, "d": {"x": 5}, "b": 2}]
    assert merge_dicts(dicts, {"d": {"x": max}}) == {"a": 2, "d": {"x": 5}, "b": 2}


def test_columns_that_keep_coming_are_readable_at_once_and_cost_few_rewrites():
    def rows():
        with open(path, newline="") as file:
            return [{name: cell for name, cell in row.items() if cell} for row in csv.DictReader(file)]

    logger, expected, replacements, inode = CSVLogger(f"file://{os.getcwd()}", name="", version=0), [], 0, None
    path = "version_0/metrics.csv"
    for step in range(200):
        logger.log_metrics({f"class {step}, val": step}, step)
        logger.save()
        expected.append({f"class {step}, val": str(step), "step": str(step)})
        replacements, inode = replacements + (os.stat(path).st_ino != inode), os.stat(path).st_ino
        assert step % 37 or rows() == expected
    logger.finalize("success")
    with open(path, newline="") as file:
        header, *lines = csv.reader(file)
    assert rows() == expected and header == sorted(header) and {len(line) for line in lines} == {201}
    assert replacements < 20
