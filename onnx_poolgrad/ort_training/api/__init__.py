"""The training loop's objects."""

from onnx_poolgrad.ort_training.api.checkpoint_state import CheckpointState, Parameter
from onnx_poolgrad.ort_training.api.lr_scheduler import LinearLRScheduler
from onnx_poolgrad.ort_training.api.module import Module
from onnx_poolgrad.ort_training.api.optimizer import Optimizer

__all__ = ["CheckpointState", "LinearLRScheduler", "Module", "Optimizer", "Parameter"]
