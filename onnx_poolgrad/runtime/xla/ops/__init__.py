"""The operators that XLA runs itself. Each module adds its own to `TABLE`."""

from onnx_poolgrad.runtime.xla.ops import (  # noqa: F401
    arithmetic,
    attention,
    control_flow,
    indexing,
    norms,
    pooling,
    products,
    shapes,
    training,
)
from onnx_poolgrad.runtime.xla.ops.table import TABLE as TABLE
