"""onnxruntime-training's two pooling gradients, after `preparation` has told them where X is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_poolgrad.errors import GeometryError, UnsupportedError
from onnx_poolgrad.graph.window import WINDOW_ATTRIBUTES, Window
from onnx_poolgrad.reference import pooling
from onnx_poolgrad.reference.arrays import Array


def average_pool_grad(dy: Array, *inputs: Array, x_sizes: Sequence[int] = (), **attributes: Any) -> Array:
    """`inputs` are the tensors that may be X; `x_sizes` are X's spatial sizes, if declared."""
    shapes = {x.shape for x in inputs} or {(*dy.shape[:2], *x_sizes)}
    if len(shapes) > 1:
        fitting = sorted(shape for shape in shapes if _pools_to(shape, dy, attributes))
        if len(fitting) != 1:
            raise UnsupportedError(f"AveragePoolGrad: cannot tell X's shape among {sorted(shapes)}")
        shapes = set(fitting)
    return pooling.average_pool_grad(dy, np.array(shapes.pop(), np.int64), **attributes)


def max_pool_grad(
    dy: Array, second: Array, x: Array | None = None, x_sizes: Sequence[int] = (), **attributes: Any
) -> Array:
    """The second input is Indices, or X as some other tools write the node."""
    if not np.issubdtype(second.dtype, np.integer):
        window = {name: attributes[name] for name in WINDOW_ATTRIBUTES if name in attributes}
        return pooling.max_pool_grad(dy, second, **window)
    if x is None and not x_sizes:
        raise UnsupportedError("MaxPoolGrad: no MaxPool made its Indices, and dX's shape is not declared")
    shape = np.array((*dy.shape[:2], *x_sizes) if x is None else x.shape, np.int64)
    order = attributes.get("storage_order", 0)
    return pooling.max_pool_grad_from_indices(dy, second, shape, storage_order=order)


def _pools_to(shape: Sequence[int], dy: Array, attributes: Mapping[str, Any]) -> bool:
    try:
        axes = Window.from_attributes(attributes).axes(shape[2:])
    except GeometryError:
        return False
    return (*shape[:2], *(axis.output for axis in axes)) == dy.shape
