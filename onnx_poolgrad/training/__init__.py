"""Training graphs from forward models, and a trainer that runs them."""

from onnx_poolgrad.training.export import export_training_graph
from onnx_poolgrad.training.sources import ImageFolder, hold_out
from onnx_poolgrad.training.trainer import Trainer

__all__ = ["ImageFolder", "Trainer", "export_training_graph", "hold_out"]
