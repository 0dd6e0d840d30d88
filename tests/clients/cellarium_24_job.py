"""cellarium-ml: fit through its command line, and resume from within an epoch and from an epoch's end."""

import json
import os

import anndata
import numpy as np
import pandas as pd
from cellarium.ml import CellariumModule
from cellarium.ml.cli import main
from weights import summary

# Its checkpoints hold the pickled model, which fulmen opens only when it is told to trust the file.
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
random = np.random.default_rng(0)
cells = pd.DataFrame({"kind": pd.Categorical(random.choice(["a", "b", "c"], 24))}, index=map(str, range(24)))
anndata.AnnData(random.random((24, 5), np.float32), cells).write_h5ad("cells.h5ad")
KEYS = {
    "x_ng": {"attr": "X"},
    "var_names_g": {"attr": "var_names"},
    "y_n": {"attr": "obs", "key": "kind", "convert_fn": "cellarium.ml.utilities.data.categories_to_codes"},
    "y_categories": {"attr": "obs", "key": "kind", "convert_fn": "cellarium.ml.utilities.data.get_categories"},
}


def fit(folder, ckpt_path=None):
    saving = {"dirpath": folder, "filename": "{step}", "every_n_train_steps": 2, "save_top_k": -1}
    saver = {"class_path": "lightning.pytorch.callbacks.ModelCheckpoint", "init_args": saving}
    shards = {"filenames": ["cells.h5ad"], "shard_size": 24}
    source = {"class_path": "cellarium.ml.data.DistributedAnnDataCollection", "init_args": shards}
    config = {
        "seed_everything": 0,
        "model": {"optim_fn": "torch.optim.Adam", "optim_kwargs": {"lr": 0.05}},
        "data": {"dadc": source, "batch_keys": KEYS, "batch_size": 6, "shuffle": True},
        "trainer": {"accelerator": "cpu", "max_epochs": 3, "callbacks": [saver], "default_root_dir": folder},
        "ckpt_path": ckpt_path,
    }
    main({"model_name": "logistic_regression", "subcommand": "fit", "fit": config})
    return summary(CellariumModule.load_from_checkpoint(f"{folder}/step=12.ckpt"), folder)


print(json.dumps(fit("whole") | fit("within", "whole/step=6.ckpt") | fit("between", "whole/step=4.ckpt")))
