"""What a checkpoint holds, how it is saved, and how a fit takes up from it."""
