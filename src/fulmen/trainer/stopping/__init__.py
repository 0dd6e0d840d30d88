"""Being told to stop: signals, the save that follows, and requeueing."""
