"""Training time with the settings that people really use, as a ratio to a hand-written loop that does the same.

The full recipe has clipping, accumulation, bfloat16, a scheduler for each step, validation, early stopping and a
learning rate monitor. Each Trainer has a bar, a CSV log, three logged values a step and a checkpoint each epoch.
"""

import argparse
import dataclasses
import functools
import logging
import warnings

import lightning.pytorch
import torch
from compare import quartiles, timed
from torch.nn.functional import cross_entropy
from workloads import small_mlp

import fulmen


@dataclasses.dataclass(frozen=True)
class Recipe:
    clip: float | None = None
    accumulate: int = 1
    is_full: bool = False


RECIPES = {"clipped": Recipe(clip=1.0), "accumulated": Recipe(accumulate=4), "full": Recipe(1.0, 2, is_full=True)}


def scheduler_for(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def by_hand(recipe, validation, work, device, folder):
    network = work.network().to(device)
    optimizer = work.optimizer(network)
    scheduler = scheduler_for(optimizer) if recipe.is_full else None

    def plain_loss(inputs, targets):
        return cross_entropy(network(inputs.to(device)), targets.to(device))

    loss_of = torch.autocast(device, torch.bfloat16)(plain_loss) if recipe.is_full else plain_loss
    for _ in range(work.epochs):
        for count, batch in enumerate(work.loader, 1):
            loss = loss_of(*batch)
            (loss if recipe.accumulate == 1 else loss / recipe.accumulate).backward()
            if count % recipe.accumulate == 0 or count == len(work.loader):
                if recipe.clip:
                    torch.nn.utils.clip_grad_norm_(network.parameters(), recipe.clip)
                optimizer.step()
                optimizer.zero_grad()
                if scheduler is not None:
                    scheduler.step()
        if recipe.is_full:
            with torch.no_grad():
                sum(loss_of(*batch) for batch in validation)
    return network


def with_trainer(package, recipe, validation, work, device, folder):
    class Classifier(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = work.network()

        def training_step(self, batch, batch_idx):
            loss = cross_entropy(self.network(batch[0]), batch[1])
            self.log("loss", loss, prog_bar=True)
            self.log("mean_loss", loss, on_step=False, on_epoch=True)
            self.log("position", float(batch_idx))
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", cross_entropy(self.network(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = work.optimizer(self)
            return [optimizer], [{"scheduler": scheduler_for(optimizer), "interval": "step"}] if recipe.is_full else []

    model, callbacks = Classifier(), [package.callbacks.TQDMProgressBar()]
    if recipe.is_full:
        callbacks += [package.callbacks.LearningRateMonitor(), package.callbacks.EarlyStopping("val_loss", patience=99)]
    package.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=work.epochs,
        logger=package.loggers.CSVLogger(folder),
        callbacks=callbacks,
        gradient_clip_val=recipe.clip,
        accumulate_grad_batches=recipe.accumulate,
        precision="bf16-mixed" if recipe.is_full else "32-true",
        limit_val_batches=float(recipe.is_full),
        num_sanity_val_steps=0,
    ).fit(model, work.loader, validation)
    return model.network


def ratios(package, recipe, validation, work, device, rounds):
    found = []
    for _ in range(rounds + 1):
        base, expected = timed(functools.partial(by_hand, recipe, validation), work, device)
        seconds, weights = timed(functools.partial(with_trainer, package, recipe, validation), work, device)
        if not all(torch.equal(weights[key], expected[key]) for key in expected):
            raise SystemExit(f"{package.__name__} ended on other weights than the hand-written loop.")
        found.append(seconds / base)
    return found[1:]  # the first round warms up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scale", type=float, default=0.6, help="multiplies the number of steps")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(1)
    work, validation = small_mlp(options.scale), small_mlp(options.scale / 4).loader
    print("| |", " | ".join(RECIPES), "|\n" + "|---" * (len(RECIPES) + 1) + "|")
    for name, package in (("fulmen", fulmen), ("Lightning", lightning.pytorch)):
        columns = [ratios(package, it, validation, work, options.device, options.rounds) for it in RECIPES.values()]
        cells = [f"{middle:.2f} ({low:.2f} to {high:.2f})" for low, middle, high in map(quartiles, columns)]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
