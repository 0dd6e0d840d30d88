"""finetuning-scheduler: the head alone, then the body too, from the best checkpoint of the first phase."""

import json

import lightning.pytorch as pl
from finetuning_scheduler import FinetuningScheduler, FTSCheckpoint, FTSEarlyStopping
from regression import QUIET, Regression

phases = {0: {"params": ["head.*"], "max_transition_epoch": 2}, 1: {"params": ["body.*"], "lr": 0.02}}
callbacks = [FinetuningScheduler(phases), FTSCheckpoint("saved", monitor="val_loss"), FTSEarlyStopping("val_loss")]
trainer, model = pl.Trainer(logger=False, callbacks=callbacks, max_epochs=5, **QUIET), Regression()
trainer.fit(model)
results = {name: float(parameter.detach().sum()) for name, parameter in model.named_parameters()}
print(json.dumps(results | {"depth": callbacks[0].curr_depth, "val_loss": float(trainer.callback_metrics["val_loss"])}))
