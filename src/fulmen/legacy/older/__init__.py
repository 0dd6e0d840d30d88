"""What Lightning removed between 1.0 and 1.8, on top of the 1.9 dialect. `table.py` lists it."""
