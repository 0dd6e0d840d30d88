"""The loops, which decide what happens next: epochs, batches, validation and prediction."""
