import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")

# Starting CUDA would break the tests that fork, so each of these is a script.
PROGRAM = """
    import json, torch
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
    import fulmen as L

    DATA = TensorDataset(*torch.randn(2, 24, 4, generator=torch.Generator().manual_seed(0)))

    class Regressor(L.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(4, 8), *layers(), nn.Tanh(), nn.Linear(8, 4))

        def training_step(self, batch, batch_idx=0):
            return (self.net(batch[0]) - batch[1]).square().mean()

        def train_dataloader(self):
            world, rank = self.trainer.world_size, self.global_rank
            return DataLoader(DATA, 8 // world, sampler=DistributedSampler(DATA, world, rank, shuffle=False))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def by_hand(half=False):
        module, scaler = Regressor().cuda(), torch.amp.GradScaler("cuda", enabled=half)
        optimizer = module.configure_optimizers()
        for batch in DataLoader(DATA, 8):
            with torch.autocast("cuda", torch.float16, enabled=half):
                loss = module.training_step([part.cuda() for part in batch])
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(module.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        return module.cpu().state_dict()

    def fitted(ckpt_path=None, **flags):
        trainer = L.Trainer(accelerator="cuda", max_epochs=1, gradient_clip_val=0.1, logger=False, **flags)
        trainer.fit(Regressor(), ckpt_path=ckpt_path)
        trainer.save_checkpoint("run.ckpt")
        return torch.load("run.ckpt", "cpu")["state_dict"]

    layers = list
"""


def passes(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    return "checked" in output


def test_the_gradient_scaler_matches_plain_pytorch(script):
    main = """
    torch.testing.assert_close(fitted(devices=1, precision="16-mixed"), by_hand(half=True), rtol=0, atol=0)
    fabric, module = L.Fabric(accelerator="cuda", devices=1, precision="16-mixed"), Regressor()
    net, optimizer = fabric.setup(module.net, module.configure_optimizers())
    for x, y in fabric.setup_dataloaders(DataLoader(DATA, 8)):
        optimizer.zero_grad()
        fabric.backward((net(x) - y).square().mean())
        fabric.clip_gradients(net, optimizer, max_norm=0.1, error_if_nonfinite=False)
        optimizer.step()
    torch.testing.assert_close(module.cpu().state_dict(), by_hand(half=True), rtol=0, atol=1e-4)
    print("checked")
    """
    assert passes(script(PROGRAM + main))


def test_nccl_matches_one_process(script):
    main = """
    devices = min(2, torch.cuda.device_count())
    for strategy in ("ddp", "fsdp", "fsdp_cpu_offload"):
        torch.testing.assert_close(fitted(devices=devices, strategy=strategy), by_hand())
    layers = lambda: [nn.BatchNorm1d(8)]
    torch.testing.assert_close(fitted(devices=devices, strategy="ddp", sync_batchnorm=True), by_hand())
    fabric = L.Fabric(accelerator="cuda", devices=devices, strategy="ddp")
    fabric.launch()
    assert fabric.strategy.process_group_backend == "nccl"
    assert fabric.all_gather(fabric.global_rank).tolist() == list(range(devices))
    assert fabric.all_reduce(1.0, reduce_op="sum") == devices
    print("checked")
    """
    assert passes(script(PROGRAM + main))


def test_resuming_restores_the_scaler_and_the_devices_generator(script):
    main = """
    layers = lambda: [nn.Dropout()]
    flags = {"devices": 1, "precision": "16-mixed"}
    saver = lambda: L.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fitted(callbacks=saver(), **flags)
    torch.testing.assert_close(fitted("saved/step=1.ckpt", callbacks=saver(), **flags), whole, rtol=0, atol=0)
    print("checked")
    """
    assert passes(script(PROGRAM + main))


def test_logging_does_not_make_the_host_wait_for_the_device(script):
    main = """
    class Watched(Regressor):
        def train_dataloader(self):
            return DataLoader(TensorDataset(*(part.cuda() for part in DATA.tensors)), 4)

        def training_step(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if 0 < batch_idx < 5 else "default")
            loss = super().training_step(batch)
            self.log("loss", loss, on_epoch=True, prog_bar=True)
            self.log("synced", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

    for strategy in ("auto", "ddp"):
        quiet = {"logger": False, "enable_progress_bar": False}
        L.Trainer(accelerator="cuda", devices=1, strategy=strategy, max_epochs=1, **quiet).fit(Watched())
    print("checked")
    """
    assert passes(script(PROGRAM + main))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_data_parallel_matches_one_device(script):
    main = """
    torch.testing.assert_close(fitted(devices=2, strategy="dp"), by_hand())
    print("checked")
    """
    assert passes(script(PROGRAM + main))
