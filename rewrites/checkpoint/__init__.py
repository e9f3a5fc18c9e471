"""onnxruntime-training's checkpoints."""

from onnx_poolgrad.rewrites.checkpoint.reading import parse_checkpoint, read_checkpoint
from onnx_poolgrad.rewrites.checkpoint.schema import MOMENTS, Checkpoint, OptimizerState, Property
from onnx_poolgrad.rewrites.checkpoint.storing import CARRIED_STEP, fits, store_weights, take_carried
from onnx_poolgrad.rewrites.checkpoint.writing import write_checkpoint

__all__ = [
    "CARRIED_STEP",
    "MOMENTS",
    "Checkpoint",
    "OptimizerState",
    "Property",
    "fits",
    "parse_checkpoint",
    "read_checkpoint",
    "store_weights",
    "take_carried",
    "write_checkpoint",
]
