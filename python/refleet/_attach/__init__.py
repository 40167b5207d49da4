"""attach(): the eager budget for a training loop that is not written around it."""
