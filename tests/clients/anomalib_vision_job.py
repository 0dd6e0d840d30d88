"""anomalib's PaDiM on an untrained backbone and made-up images: fit, test and predict through its `Engine`."""

import json
import os
import pathlib

os.environ["HF_HUB_OFFLINE"] = "1"

import lightning.pytorch as pl
import torch
from anomalib.data import Folder
from anomalib.engine import Engine
from anomalib.models import Padim
from torchvision.utils import save_image

pl.seed_everything(0)
for kind, count in (("good", 10), ("bad", 6)):
    pathlib.Path("images", kind).mkdir(parents=True)
    for index in range(count):
        image = 0.5 + 0.05 * torch.randn(3, 32, 32)
        image[:, 8:16, 8:16] += 0.4 * (kind == "bad")
        save_image(image, f"images/{kind}/{index}.png")

data = Folder("toy", "good", "images", "bad", train_batch_size=4, eval_batch_size=4, num_workers=0, seed=0)
small = Padim.configure_pre_processor((32, 32))
model = Padim(layers=["layer1"], pre_trained=False, n_features=8, pre_processor=small, visualizer=False)
engine = Engine(accelerator="cpu", logger=False, enable_progress_bar=False)
engine.fit(model, datamodule=data)
results = dict(engine.test(model, datamodule=data, verbose=False)[0])
results["scores"] = sum(float(batch.pred_score.sum()) for batch in engine.predict(model, datamodule=data))
print(json.dumps(results))
