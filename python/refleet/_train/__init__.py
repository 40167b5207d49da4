"""The distributed optimizer, and saving and loading a training run."""
