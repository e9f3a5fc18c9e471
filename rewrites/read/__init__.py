"""Converts other tools' graphs into graphs of our operators."""
