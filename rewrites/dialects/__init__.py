"""Reads other tools' pooling nodes as ours."""

from onnx_poolgrad.rewrites.dialects.reading import is_foreign, read_dialects, translate

__all__ = ["is_foreign", "read_dialects", "translate"]
