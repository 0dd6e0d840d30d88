"""pina-mathlab: train a physics-informed network on a Poisson problem in batches, with its metric tracker."""

import json

import lightning as L
from pina import Trainer
from pina.callback import MetricTracker
from pina.model import FeedForward
from pina.problem.zoo import Poisson2DSquareProblem
from pina.solver import PhysicsInformedSingleModelSolver
from weights import summary

L.seed_everything(0)
problem = Poisson2DSquareProblem()
problem.discretise_domain(20)
solver = PhysicsInformedSingleModelSolver(problem, FeedForward(2, 1, inner_size=8))
tracker = MetricTracker()
shares = {"train_size": 0.6, "val_size": 0.2, "test_size": 0.2}
trainer = Trainer(solver, 4, **shares, max_epochs=3, accelerator="cpu", callbacks=[tracker])
trainer.train()
out = summary(solver) | {f"{name}/{n}": float(it) for name, its in tracker.metrics.items() for n, it in enumerate(its)}
print(json.dumps(out | trainer.test()[0]))
