"""What packages built on Lightning count on beyond its public API, and Lightning's paths under our own name."""

import importlib
import pathlib
import pickle
import runpy
import traceback

import pytest
import torch
import torchmetrics
from fulmen.fabric.loggers import Logger as FabricLogger
from fulmen.fabric.plugins.collectives import TorchCollective
from small import Rows, Small, assert_same_weights, fitted, loader, module, quiet

import fulmen as L
from fulmen.loggers import Logger
from fulmen.names import paths


def test_every_path_of_lightnings_works_under_our_name():
    checked = 0
    for place, rows in paths.table().items():
        for name, row in rows.items() if place.startswith("pytorch.") else ():
            if not row.only_in_1_9 and not name.startswith("_") and not row.home.startswith("cli"):
                found = getattr(importlib.import_module(place.replace("pytorch", "fulmen", 1)), name)
                assert found is row.load(), (place, name)
                checked += 1
    assert checked > 200


def test_the_stubs_for_type_checkers_are_current():
    built = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "docs" / "build_stubs.py"))
    assert {path: path.read_text() for path in built["STUBS"].rglob("*.pyi")} == built["stubs"]()


@pytest.mark.slow
def test_star_imports_need_no_optional_package_and_the_rank_is_shared(script):
    source = """
    import sys
    sys.modules["rich"] = None
    from lightning.pytorch.callbacks import *
    from lightning_utilities.core.rank_zero import rank_zero_only
    assert RichProgressBar and rank_zero_only.rank == 3
    """
    process = script(source, "-m", "fulmen", "run", RANK="3")
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output


class Counter(L.Callback):
    def on_test_epoch_end(self, trainer, pl_module):
        self.log("one", 1.0)
        self.log_dict({"two": 2.0})


def test_a_callback_logs_and_keeps_no_hold_on_the_module():
    class Silent(torchmetrics.SumMetric):
        def compute(self):
            return None

    model, counter = module(test_step=lambda self, *_: self.log("nothing", self.silent)), Counter()
    model.silent = Silent()
    with pytest.warns(UserWarning, match="compute"):
        assert quiet(callbacks=[counter]).test(model, loader(), verbose=False) == [{"one": 1.0, "two": 2.0}]
    assert vars(pickle.loads(pickle.dumps(counter))) == {}


def test_a_logger_on_both_bases_sees_lightnings_names_on_the_stack():
    class ForFabric(FabricLogger):
        name, version, log_hyperparams = "stack", 0, Rows.log_hyperparams

        def log_metrics(self, metrics, step=None):
            callers.update(frame.name for frame in traceback.extract_stack())

    def step(self, batch, batch_idx):
        self.log("value", 1.0, on_epoch=True)

    callers, logger = set(), type("Both", (Logger, ForFabric), {})()
    fitted(module(training_step=step, validation_step=step), loader(), loader(), logger=logger, log_every_n_steps=1)
    assert {"update_train_step_metrics", "update_train_epoch_metrics", "log_eval_end_metrics"} <= callers


def test_the_checkpoint_connector_saves_and_restores_in_parts():
    trainer = fitted(model := Small())
    connector = trainer._checkpoint_connector
    trainer.strategy.save_checkpoint(connector.dump_checkpoint(), "saved.ckpt")
    other = fitted(restored := Small(), max_epochs=1)
    other._checkpoint_connector.resume_start("saved.ckpt")
    other._checkpoint_connector.restore_model()
    other._checkpoint_connector.restore_optimizers_and_schedulers()
    assert_same_weights(model, restored)
    torch.testing.assert_close(other.optimizers[0].state_dict()["state"], trainer.optimizers[0].state_dict()["state"])
    assert other.global_step == 5


@pytest.mark.slow
def test_a_collective_has_a_group_of_its_own(on_ranks):
    def share(fabric):
        everyone = TorchCollective().setup().create_group()
        total = everyone.all_reduce(torch.tensor(everyone.rank + 1), "max")
        chosen = everyone.broadcast_object_list([everyone.rank], src=1)
        everyone.teardown()
        return int(total), chosen

    assert on_ranks(share) == [(2, [1])] * 2


def test_the_cli_builds_a_default_callback_from_its_description(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    one = {"class_path": "fulmen.callbacks.EarlyStopping", "init_args": {"monitor": "error"}}
    cli = L.cli.LightningCLI(Small, trainer_defaults={"callbacks": one}, run=False)
    assert cli.trainer.early_stopping_callback.monitor == "error"
