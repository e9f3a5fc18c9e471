"""Our operators beyond pooling, in NumPy. A module lists its own in FUNCTIONS."""
