"""One training run in each framework. Each takes a workload, a device and a folder, and returns the trained network.

"Full" runs have a progress bar, three logged values a step, a CSV row every 50 steps and a checkpoint each epoch.
"""

import functools
import os

import accelerate
import ignite.engine
import ignite.handlers
import ignite.metrics
import lightning.pytorch
from torch.nn.functional import cross_entropy

import fulmen


def by_hand(work, device, folder):
    network = work.network().to(device)
    optimizer = work.optimizer(network)
    for _ in range(work.epochs):
        for inputs, targets in work.loader:
            loss = cross_entropy(network(inputs.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return network


def with_fabric(fabric_class, work, device, folder):
    fabric, network = fabric_class(accelerator=device, devices=1), work.network()
    model, optimizer = fabric.setup(network, work.optimizer(network))
    loader = fabric.setup_dataloaders(work.loader)
    for _ in range(work.epochs):
        for inputs, targets in loader:
            loss = cross_entropy(model(inputs), targets)
            optimizer.zero_grad()
            fabric.backward(loss)
            optimizer.step()
    return network


def with_trainer(package, full, work, device, folder):
    class Classifier(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = work.network()

        def training_step(self, batch, batch_idx):
            loss = cross_entropy(self.network(batch[0]), batch[1])
            if full:
                self.log("loss", loss, prog_bar=True)
                self.log("mean_loss", loss, on_step=False, on_epoch=True)
                self.log("position", float(batch_idx))
            return loss

        def configure_optimizers(self):
            return work.optimizer(self)

    model, flags = Classifier(), {"barebones": True}
    if full:
        flags = {"logger": package.loggers.CSVLogger(folder), "callbacks": [package.callbacks.TQDMProgressBar()]}
    package.Trainer(accelerator=device, devices=1, max_epochs=work.epochs, **flags).fit(model, work.loader)
    return model.network


def with_accelerate(work, device, folder):
    accelerator, network = accelerate.Accelerator(cpu=device == "cpu"), work.network()
    model, optimizer, loader = accelerator.prepare(network, work.optimizer(network), work.loader)
    for _ in range(work.epochs):
        for inputs, targets in loader:
            loss = cross_entropy(model(inputs), targets)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
    return network


def with_ignite(full, work, device, folder):
    network = work.network().to(device)
    optimizer, events = work.optimizer(network), ignite.engine.Events

    def step(engine, batch):
        loss = cross_entropy(network(batch[0].to(device)), batch[1].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def write_row(engine):
        with open(os.path.join(folder, "metrics.csv"), "a") as file:
            print(engine.state.iteration, *engine.state.metrics.values(), sep=",", file=file)

    engine = ignite.engine.Engine(step)
    if full:
        ignite.metrics.RunningAverage(output_transform=lambda loss: loss, device=device).attach(engine, "loss")
        ignite.metrics.Average(device=device).attach(engine, "mean_loss")
        ignite.handlers.ProgressBar().attach(engine, ["loss"])
        engine.add_event_handler(events.ITERATION_COMPLETED(every=50), write_row)
        saver = ignite.handlers.Checkpoint({"network": network, "optimizer": optimizer, "engine": engine}, folder)
        engine.add_event_handler(events.EPOCH_COMPLETED, saver)
    engine.run(work.loader, max_epochs=work.epochs)
    return network


CONTENDERS = {
    "fulmen Trainer, full": functools.partial(with_trainer, fulmen, True),
    "Lightning Trainer, full": functools.partial(with_trainer, lightning.pytorch, True),
    "Ignite, full": functools.partial(with_ignite, True),
    "fulmen Trainer, bare": functools.partial(with_trainer, fulmen, False),
    "Lightning Trainer, bare": functools.partial(with_trainer, lightning.pytorch, False),
    "Ignite, bare": functools.partial(with_ignite, False),
    "fulmen Fabric": functools.partial(with_fabric, fulmen.Fabric),
    "Lightning Fabric": functools.partial(with_fabric, lightning.Fabric),
    "Accelerate": with_accelerate,
}
