"""deeplay: fit a classifier through its Trainer, whose own connector adds the history, and again with its Rich bar."""

import json

import deeplay as dl
import lightning as L
import torch
from weights import summary

L.seed_everything(0)
points = torch.randn(48, 2)
data = torch.utils.data.TensorDataset(points, (points.sum(1) > 0).long())
net = dl.MultiLayerPerceptron(2, [8], 2)
classifier = dl.Classifier(net, optimizer=dl.Adam(lr=0.01), num_classes=2).build()
trainer = dl.Trainer(max_epochs=3, accelerator="cpu")
trainer.fit(classifier, dl.DataLoader(data, batch_size=16, shuffle=True), dl.DataLoader(data, batch_size=16))
out = summary(classifier)
for name, record in trainer.history.history.items():
    out |= {f"{name}/{n}": float(value) for n, value in enumerate(record["value"])}
assert "train_loss_epoch/2" in out

again = dl.Trainer(max_epochs=1, accelerator="cpu")
again.rich_progress_bar()
again.fit(classifier, dl.DataLoader(data, batch_size=16))
print(json.dumps(out | summary(classifier, "again")))
