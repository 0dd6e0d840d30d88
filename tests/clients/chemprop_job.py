"""chemprop: fit a message-passing network on small molecules, test, reload the best checkpoint, predict."""

import json

import lightning.pytorch as pl
import numpy as np
import torch
from chemprop import data, models, nn
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

pl.seed_everything(1)
smiles = ["C" * length + end for length in range(1, 13) for end in ("", "O", "N", "Cl")]
points = [data.MoleculeDatapoint.from_smi(it, np.array([len(it) + 3.0 * ("O" in it)])) for it in smiles]
train, val = data.MoleculeDataset(points[::2] + points[1::6]), data.MoleculeDataset(points[3::6] + points[5::6])
train_loader = data.build_dataloader(train, batch_size=8, seed=1)
val_loader = data.build_dataloader(val, batch_size=8, shuffle=False)
head = nn.RegressionFFN(input_dim=32, hidden_dim=32, dropout=0.1)
model = models.MPNN(nn.BondMessagePassing(d_h=32), nn.MeanAggregation(), head, metrics=[nn.RMSE(), nn.MAE()])
best = ModelCheckpoint("checkpoints", monitor="val_loss", save_last=True)
trainer = pl.Trainer(accelerator="cpu", max_epochs=5, callbacks=[best, EarlyStopping("val_loss")])
trainer.fit(model, train_loader, val_loader)
(scores,) = trainer.test(dataloaders=val_loader, ckpt_path="best", weights_only=False)
reloaded = models.MPNN.load_from_checkpoint(best.best_model_path)
predictions = torch.cat(pl.Trainer(accelerator="cpu", logger=False).predict(reloaded, val_loader))
results = {**scores, "best": best.best_model_score, "steps": trainer.global_step, "predicted": predictions.sum()}
print(json.dumps({name: float(value) for name, value in results.items()}))
