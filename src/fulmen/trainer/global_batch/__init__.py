"""`Trainer(global_batch_size=N)`: each update covers N rows, and the number of processes does not change the result."""
