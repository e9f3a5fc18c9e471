"""The built-in losses, and how they read a net's outputs."""
