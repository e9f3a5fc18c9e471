"""Blocks that add nodes to a model: losses, optimizers, and those that a script defines."""

from onnx_poolgrad.ort_training.onnxblock import blocks, loss, optim
from onnx_poolgrad.ort_training.onnxblock.blocks import Block
from onnx_poolgrad.ort_training.onnxblock.checkpoint_utils import load_checkpoint_to_model, save_checkpoint
from onnx_poolgrad.ort_training.onnxblock.model_accessor import base, custom_op_library, empty_base
from onnx_poolgrad.ort_training.onnxblock.onnxblock import ForwardBlock, TrainingBlock

__all__ = [
    "Block",
    "ForwardBlock",
    "TrainingBlock",
    "base",
    "blocks",
    "custom_op_library",
    "empty_base",
    "load_checkpoint_to_model",
    "loss",
    "optim",
    "save_checkpoint",
]
