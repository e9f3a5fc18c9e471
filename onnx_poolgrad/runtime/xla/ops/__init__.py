"""The operators that XLA runs itself. Each module adds its own to `TABLE`."""

from onnx_poolgrad.runtime.xla.ops import (  # noqa: F401
    arithmetic,
    attention,
    control_flow,
    images,
    indexing,
    norms,
    pooling,
    products,
    regions,
    sequences,
    shapes,
    training,
)
from onnx_poolgrad.runtime.xla.ops.table import TABLE as TABLE
