"""onnxruntime-training's checkpoints."""

from onnx_poolgrad.io.checkpoints.reading import parse_checkpoint, read_checkpoint
from onnx_poolgrad.io.checkpoints.schema import MOMENTS, Checkpoint, OptimizerState, Property
from onnx_poolgrad.io.checkpoints.storing import CARRIED_STEP, fits, store_weights, take_carried
from onnx_poolgrad.io.checkpoints.writing import write_checkpoint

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
