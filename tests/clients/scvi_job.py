"""scvi-tools: train scVI with early stopping and its own checkpoint callback, then save, load and train scANVI on."""

import json

import scvi
from scvi.train import SaveCheckpoint

scvi.settings.seed = 1
data = scvi.data.synthetic_iid(batch_size=100, n_genes=30)
scvi.model.SCVI.setup_anndata(data, batch_key="batch", labels_key="labels")
model = scvi.model.SCVI(data, n_hidden=16, n_latent=4)
saver = SaveCheckpoint("checkpoints", monitor="elbo_validation", load_best_on_end=True)
model.train(4, accelerator="cpu", batch_size=32, early_stopping=True, enable_checkpointing=True, callbacks=[saver])
results = {name: float(model.history[name].to_numpy()[-1, 0]) for name in ("elbo_train", "elbo_validation")}
results["epochs"] = len(model.history["elbo_train"])
model.save("saved")
loaded = scvi.model.SCVI.load("saved", data)
results["latent"] = float(abs(loaded.get_latent_representation()).sum())
labelled = scvi.model.SCANVI.from_scvi_model(loaded, "label_0")
labelled.train(2, accelerator="cpu", batch_size=32)
results["scanvi_loss"] = float(labelled.history["elbo_train"].to_numpy()[-1, 0])
print("\n" + json.dumps(results))
