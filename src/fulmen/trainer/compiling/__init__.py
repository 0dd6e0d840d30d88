"""`Trainer(compile=...)`: the step methods as graphs, and under "step" the backward pass and the update too."""
