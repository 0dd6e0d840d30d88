"""Import paths that have no file: Lightning's, and those that stored pickles name. Nothing here imports torch."""
