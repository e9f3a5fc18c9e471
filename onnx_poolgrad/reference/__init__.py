"""The NumPy reference: slow, plain, and the judge of every other way to compute our operators."""

from onnx_poolgrad.reference.checks import check_inputs
from onnx_poolgrad.reference.evaluation import evaluator
from onnx_poolgrad.reference.operators import FUNCTIONS, OPERATORS
from onnx_poolgrad.reference.pooling import (
    adaptive_average_pool,
    adaptive_average_pool_grad,
    adaptive_max_pool,
    average_pool_grad,
    max_pool_grad,
    max_pool_grad_from_indices,
    max_pool_grad_from_positions,
    max_pool_with_positions,
)

__all__ = [
    "FUNCTIONS",
    "OPERATORS",
    "adaptive_average_pool",
    "adaptive_average_pool_grad",
    "adaptive_max_pool",
    "average_pool_grad",
    "check_inputs",
    "evaluator",
    "max_pool_grad",
    "max_pool_grad_from_indices",
    "max_pool_grad_from_positions",
    "max_pool_with_positions",
]
