"""`save` leaves checkpoints and pickled callbacks in the current folder. `load` trains on from them, and prints how."""

import json
import logging
import pickle
import sys
import warnings
from pathlib import Path

from pytorch_lightning import callbacks, loggers
from toolbox_programs import OLD, Model, digest, trainer_with

RESUMED = {
    "swa": lambda: callbacks.StochasticWeightAveraging(0.02, 1),
    "backbone": lambda: callbacks.BackboneFinetuning(3),
    "timer": lambda: callbacks.Timer("00:01:00:00"),
    **({} if OLD else {"ema": lambda: callbacks.EMAWeightAveraging(decay=0.5)}),
}


def model():
    plain = Model(norm=False, shuffle=False)
    del plain.backbone[2]  # without dropout, the random state that only fulmen saves plays no part
    return plain


def train(*given, logger=None, ckpt_path=None, **flags):
    trainer, trained = trainer_with(*given, **flags), model()
    trainer.loggers = logger or trainer.loggers
    trainer.fit(trained, ckpt_path=ckpt_path)
    return digest(trained.state_dict())


def save():
    for name, make in RESUMED.items():
        train(make(), callbacks.ModelCheckpoint(name, "{epoch}", save_top_k=-1), enable_checkpointing=True)
    for bar in [callbacks.TQDMProgressBar()] + [callbacks.RichProgressBar()] * (not OLD):  # 1.9 needs an older Rich
        files = [loggers.CSVLogger("csv"), loggers.TensorBoardLogger("events")]
        others = [callbacks.LearningRateMonitor(), callbacks.Timer(), callbacks.ModelSummary()]
        others += [callbacks.GradientAccumulationScheduler({1: 2}), callbacks.DeviceStatsMonitor()]
        Path(f"{type(bar).__name__}.pickle").write_bytes(pickle.dumps(([bar, *others], files)))


def load():
    found = {name: train(make(), ckpt_path=f"{name}/epoch=1.ckpt") for name, make in RESUMED.items()}
    for path in sorted(Path().glob("*.pickle")):
        given, files = pickle.loads(path.read_bytes())
        found[path.stem] = train(*given, logger=files, enable_progress_bar=True)
    print("\n" + json.dumps(found))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    {"save": save, "load": load}[sys.argv[1]]()
