"""Ray Train: DDP on two local workers, with a checkpoint reported each epoch, then a resume from the last one."""

import json
import os
import pathlib
import tempfile

folder = tempfile.TemporaryDirectory(prefix="ray")
os.chdir(folder.name)
# Keep Ray on loopback. Even with usage reports off, it asks cloud metadata servers where it runs unless it finds
# a cluster file in the home folder.
pathlib.Path("ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
os.environ.update(
    HOME=folder.name, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", GLOO_SOCKET_IFNAME="lo"
)
os.environ.update(RAY_worker_niceness="0")  # or its workers starve on a busy machine

import lightning.pytorch as pl
import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback, prepare_trainer
from ray.train.torch import TorchTrainer
from torch.utils.data import DataLoader, TensorDataset


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def train(config):
    pl.seed_everything(1)
    x = torch.randn(128, 4)
    data = TensorDataset(x, x.sum(1, keepdim=True))
    trainer = pl.Trainer(
        accelerator="cpu",
        devices="auto",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[RayTrainReportCallback()],
        max_epochs=config["epochs"],
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    assert (type(trainer).fit.__code__.co_filename.count("fulmen") > 0) == ("FULMEN_DIALECT" in os.environ)
    loaders = DataLoader(data, batch_size=8, shuffle=True), DataLoader(data, batch_size=16)
    prepare_trainer(trainer).fit(Regressor(), *loaders, ckpt_path=config.get("resume"))


def run(name, **config):
    storage = RunConfig(name=name, storage_path=os.path.abspath("results"))
    result = TorchTrainer(
        train, train_loop_config=config, scaling_config=ScalingConfig(num_workers=2), run_config=storage
    ).fit()
    return result.metrics, os.path.join(result.checkpoint.path, "checkpoint.ckpt")


ray.init(address="local", num_cpus=3, num_gpus=0, include_dashboard=False, log_to_driver=False, _temp_dir=folder.name)
try:
    first, path = run("first", epochs=2)
    second, path = run("second", epochs=3, resume=path)
finally:
    ray.shutdown()
results = {
    "val_loss": first["val_loss"],
    "resumed_val_loss": second["val_loss"],
    "steps": second["step"],
    "weights": Regressor.load_from_checkpoint(path).net[0].weight.abs().sum().item(),
}
print(json.dumps(results))
