"""The error for a call that cannot be served."""

from onnx_poolgrad.errors import UsageError


class ApiError(UsageError, RuntimeError):
    """Scripts for onnxruntime-training expect a RuntimeError."""
