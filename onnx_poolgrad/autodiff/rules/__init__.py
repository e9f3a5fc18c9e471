"""The gradient rules, a file for each family. Importing a file enters its rules in the table."""

from onnx_poolgrad.autodiff.rules import (  # noqa: F401
    activations,
    arithmetic,
    composite,
    einsum,
    indexing,
    linear,
    losses,
    normalization,
    padding,
    pooling,
    reductions,
    sampling,
    shapes,
)
