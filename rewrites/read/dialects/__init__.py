"""Reads other tools' pooling nodes as ours, and Deeploy's others as onnxruntime-training's."""

from onnx_poolgrad.rewrites.read.dialects.deeploy import deeploy_rule, read_deeploy
from onnx_poolgrad.rewrites.read.dialects.reading import is_foreign, read_dialects
from onnx_poolgrad.rewrites.read.dialects.yields import YIELD, open_yields

__all__ = ["YIELD", "deeploy_rule", "is_foreign", "open_yields", "read_deeploy", "read_dialects"]
