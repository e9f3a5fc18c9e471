"""A simulation of a training step on many cores."""
