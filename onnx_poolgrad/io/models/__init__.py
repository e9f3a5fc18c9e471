"""Reads and writes ONNX models."""

from onnx_poolgrad.io.models.external import load_weights
from onnx_poolgrad.io.models.reading import ModelSource, data_files_of, load_model
from onnx_poolgrad.io.models.writing import save_model, session_source, to_proto

__all__ = [
    "ModelSource",
    "data_files_of",
    "load_model",
    "load_weights",
    "save_model",
    "session_source",
    "to_proto",
]
