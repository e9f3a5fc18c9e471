"""Convolutions, matrix products and their gradients."""
