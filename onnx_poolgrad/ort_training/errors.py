"""Our errors, as the RuntimeErrors that scripts for onnxruntime-training expect."""

from onnx_poolgrad.errors import DivergenceError, UsageError


class ApiError(UsageError, RuntimeError):
    """A call cannot be served."""


class NotFoundError(ApiError, LookupError):
    """A model lacks a tensor."""


class NotFiniteError(DivergenceError, RuntimeError):
    """An optimizer's step was not taken."""
