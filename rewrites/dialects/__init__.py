"""Reads other tools' pooling nodes as ours."""

from onnx_poolgrad.rewrites.dialects.reading import is_foreign, read_dialects
from onnx_poolgrad.rewrites.dialects.yields import YIELD, open_yields

__all__ = ["YIELD", "is_foreign", "open_yields", "read_dialects"]
