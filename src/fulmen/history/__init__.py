"""Past and present runs, read from their folders. Nothing here imports torch, so listing them is quick."""
