"""One CLI program gives the same weights on both frameworks, and each reads the other's config and checkpoint."""

import json
import pathlib

import pytest

PROGRAM = """
import argparse, enum, json, pathlib, sys, torch
import pytorch_lightning as pl
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.demos.boring_classes import BoringDataModule, BoringModel

class Model(BoringModel):
    def __init__(self, scale: float = 1.0, activation: torch.nn.Module = None):
        super().__init__()
        self.save_hyperparameters()
        self.activation = activation

    def forward(self, x):
        return self.hparams.scale * self.activation(self.layer(x))

cli = LightningCLI(Model, BoringDataModule)
path = cli.trainer.checkpoint_callback.best_model_path
other = pathlib.Path("other")
reloaded = Model.load_from_checkpoint(other.read_text()) if other.exists() else None
print(json.dumps({
    "weights": cli.model.layer.weight.tolist(),
    "hparams": sorted(cli.model.hparams),
    "reloaded": reloaded and [reloaded.activation.negative_slope, reloaded.layer.weight.tolist()],
    "paths": [cli.trainer.log_dir + "/config.yaml", path],
}))
"""
WORDS = """fit --seed_everything=3 --trainer.max_epochs=2 --trainer.limit_train_batches=5 --model.scale=2
--model.activation=torch.nn.LeakyReLU --model.activation.negative_slope=0.3 --optimizer=Adam --optimizer.lr=1e-2
--lr_scheduler=StepLR --lr_scheduler.step_size=1 --trainer.callbacks+=LearningRateMonitor"""


def run(run_on, framework, *words):
    return json.loads(run_on(framework, "2", "train.py", *words).splitlines()[-1])


@pytest.mark.parametrize(("writer", "reader"), [("lightning", "fulmen"), ("fulmen", "lightning")])
def test_configs_and_checkpoints_cross_over(run_on, writer, reader):
    pathlib.Path("train.py").write_text(PROGRAM)
    first = run(run_on, writer, *WORDS.split())
    config, checkpoint = first["paths"]
    pathlib.Path("other").write_text(checkpoint)
    second = run(run_on, reader, "fit", "--config", config)
    assert (second["weights"], second["hparams"]) == (first["weights"], first["hparams"])
    assert second["reloaded"] == [0.3, first["weights"]]


EVERY_CLASS = """
import inspect, json, pathlib, sys
import jsonargparse
import pytorch_lightning as pl

def parser_for(path):
    package, name = path.split(".")
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(getattr(getattr(pl, package), name), fail_untyped=False)
    return parser

if sys.argv[1] == "write":
    packages = "callbacks loggers plugins profilers strategies".split()
    paths = [f"{it}.{name}" for it in packages for name in getattr(pl, it).__all__] + ["trainer.Trainer"]
    paths = [path for path in paths if inspect.isclass(eval(f"pl.{path}")) and "LitLogger" not in path]
    plain = (type(None), bool, int, float, str)
    defaults = {path: {k: v for k, v in parser_for(path).get_defaults().items() if type(v) in plain} for path in paths}
    pathlib.Path("defaults.json").write_text(json.dumps(defaults))
else:
    from fulmen.runtime.unsupported import Unsupported

    refused = {}
    for path, settings in json.loads(pathlib.Path("defaults.json").read_text()).items():
        if not issubclass(eval(f"pl.{path}"), Unsupported):  # those only refuse
            ours = parser_for(path).get_defaults()
            refused |= {path: lacking} if (lacking := [name for name in settings if name not in ours]) else {}
    print(json.dumps(refused))
"""


def test_each_class_has_every_key_that_lightning_writes_in_its_config(run_on):
    run_on("lightning", "2", "-c", EVERY_CLASS, "write")
    assert len(json.loads(pathlib.Path("defaults.json").read_text())) > 50
    assert json.loads(run_on("fulmen", "2", "-c", EVERY_CLASS, "read").splitlines()[-1]) == {}
