"""Reading and writing: models, arrays, checkpoints and state files."""
