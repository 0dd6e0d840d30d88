"""rl4co: train an attention model on small tours with a rollout baseline, test it, and load its checkpoint."""

import json

import lightning as L
from rl4co.envs import TSPEnv
from rl4co.models import AttentionModel, AttentionModelPolicy
from rl4co.utils import RL4COTrainer
from weights import summary

L.seed_everything(0)
env = TSPEnv(generator_params={"num_loc": 6})
policy = AttentionModelPolicy(env_name=env.name, embed_dim=16, num_encoder_layers=1, num_heads=2, feedforward_hidden=16)
sizes = {"batch_size": 8, "train_data_size": 32, "val_data_size": 16, "test_data_size": 16}
model = AttentionModel(env, policy, baseline="rollout", optimizer_kwargs={"lr": 1e-3}, **sizes)
trainer = RL4COTrainer(max_epochs=2, accelerator="cpu", devices=1, precision="32-true", logger=False)
trainer.fit(model)
out = summary(model.policy) | trainer.test(model)[0]
trainer.save_checkpoint("model.ckpt")
loaded = AttentionModel.load_from_checkpoint("model.ckpt", load_baseline=False, weights_only=False)
print(json.dumps(out | summary(loaded.policy, "loaded")))
