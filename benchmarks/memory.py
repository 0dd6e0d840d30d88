"""Peak memory of micro-batches and of `fulmen export`. Each case is a process, and a figure its peak resident size."""

import os
import pathlib
import subprocess
import sys
import tempfile

TRAIN = """
import sys, torch, fulmen
class Deep(fulmen.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(it for _ in range(16) for it in (torch.nn.Linear(64, 64), torch.nn.Tanh())))
    def training_step(self, batch, batch_idx):
        return self.layers(batch.expand(-1, 2048, 64)).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
rows, size = map(int, sys.argv[1:])
trainer = fulmen.Trainer(accelerator="cpu", max_epochs=1, barebones=True, micro_batch_size=size or None)
trainer.fit(Deep(), torch.utils.data.DataLoader(torch.ones(2 * rows, 1, 1), rows))
"""
SAVE = """
import sys, torch, fulmen
net = torch.nn.ParameterList(torch.ones(2**13, 2**13) for _ in range(8))
fabric = fulmen.Fabric(accelerator="cpu", devices=2 if sys.argv[1] == "fsdp" else 1, strategy=sys.argv[1])
fabric.launch()
fabric.save("model.ckpt", {"state_dict": fabric.setup(net)})
"""


def peak_megabytes(folder, *arguments):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=folder, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This case failed: {arguments}")
    return usage.ru_maxrss / 1024


def main():
    # glibc keeps freed blocks of under 32 MB and reuses them badly, which would count as if they were alive.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**20)
    with tempfile.TemporaryDirectory() as folder:
        idle, whole, parts = (peak_megabytes(folder, "-c", TRAIN, *it) for it in ((1, 0), (128, 0), (128, 32)))
        whole, parts = whole - idle, parts - idle
        print(f"Activations: {whole:.0f} MB for a batch, {parts:.0f} MB in four parts ({parts / whole:.2f}).")
        del os.environ["MALLOC_MMAP_THRESHOLD_"]
        torch_alone = peak_megabytes(folder, "-c", "import torch")
    for kind, strategy in (("file", "auto"), ("folder of shards", "fsdp")):
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "save.py").write_text(SAVE)
            peak_megabytes(folder, "save.py", strategy)
            extra = peak_megabytes(folder, "-m", "fulmen", "export", "model.ckpt", "model.safetensors") - torch_alone
            size = os.path.getsize(f"{folder}/model.safetensors") / 2**20
            print(f"Export of {size:.0f} MB from a {kind}: {extra:.0f} MB beyond torch's import ({extra / size:.2f}).")


if __name__ == "__main__":
    main()
