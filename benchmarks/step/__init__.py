"""Times one whole training step."""
