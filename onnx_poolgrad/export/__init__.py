"""Makes a step graph from a forward model."""
