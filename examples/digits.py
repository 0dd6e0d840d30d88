"""Train a small CNN on scikit-learn's handwritten digits, reload its best checkpoint and test it.

    python examples/digits.py

Checkpoints and logs go to lightning_logs/.
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import fulmen as L
from fulmen.callbacks import EarlyStopping, ModelCheckpoint


class DigitClassifier(L.LightningModule):
    def __init__(self, channels=32, learning_rate=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Conv2d(1, channels, 3, padding=1),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(channels * 4 * 4, 10),
        )

    def forward(self, images):
        return self.net(images)

    def score(self, batch, split):
        images, labels = batch
        logits = self(images)
        loss = nn.functional.cross_entropy(logits, labels)
        accuracy = (logits.argmax(1) == labels).float().mean()
        self.log_dict({f"{split}_loss": loss, f"{split}_accuracy": accuracy}, prog_bar=split == "val")
        return loss

    def training_step(self, batch, batch_idx):
        return self.score(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.score(batch, "val")

    def test_step(self, batch, batch_idx):
        self.score(batch, "test")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate)


def main():
    L.seed_everything(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    train, val, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.65, 0.15, 0.2])

    best = ModelCheckpoint(monitor="val_loss")
    trainer = L.Trainer(
        devices=1, max_epochs=40, log_every_n_steps=10, callbacks=[best, EarlyStopping("val_loss", patience=5)]
    )
    trainer.fit(DigitClassifier(), DataLoader(train, batch_size=32, shuffle=True), DataLoader(val, batch_size=256))

    model = DigitClassifier.load_from_checkpoint(best.best_model_path)
    (scores,) = trainer.test(model, DataLoader(test, batch_size=256), verbose=False)
    print(f"Best checkpoint: {best.best_model_path}")
    print(f"Test accuracy: {scores['test_accuracy']:.1%} on {len(test)} unseen digits")
    print(f"See the run with `{Path(sys.executable).with_name('fulmen')} runs`, or its curves with `fulmen report`.")


if __name__ == "__main__":
    main()
