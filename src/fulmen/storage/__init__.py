"""Reading and writing files: checkpoints, hyperparameters, and the local or remote storage under them."""
