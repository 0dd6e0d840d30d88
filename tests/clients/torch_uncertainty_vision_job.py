"""torch-uncertainty: fit a classification routine, and test it through the loop that prints its own tables."""

import contextlib
import io
import json

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset
from torch_uncertainty import TUTrainer
from torch_uncertainty.routines import ClassificationRoutine
from weights import summary

L.seed_everything(0)
points = torch.randn(64, 4)
data = TensorDataset(points, points[:, :3].argmax(1))
net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
optimizer = torch.optim.SGD(net.parameters(), 0.1)
routine = ClassificationRoutine(net, num_classes=3, loss=torch.nn.CrossEntropyLoss(), optim_recipe=optimizer)
trainer = TUTrainer(accelerator="cpu", max_epochs=3, enable_progress_bar=False, logger=False)
trainer.fit(routine, DataLoader(data, 16, shuffle=True), DataLoader(data, 16))
with contextlib.redirect_stdout(io.StringIO()) as printed:
    (results,) = trainer.test(routine, DataLoader(data, 16))
assert "Calibration" in printed.getvalue()
print(json.dumps(summary(net) | {name: value for name, value in results.items() if value == value}))
