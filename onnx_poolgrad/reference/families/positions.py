"""Our rotary embedding, and the product with a table of relative positions."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_poolgrad.reference.arrays import Array, like, wide


def rotation(x: Array, cos: Array, sin: Array, **_: Any) -> Array:
    return like(wide(x) * cos + np.roll(wide(x), x.shape[-1] // 2, -1) * sin, x)


def gathered_product(
    x: Array, table: Array, indices: Array, scale: float = 1.0, transposed: int = 0, **_: Any
) -> Array:
    y = np.stack(
        [np.einsum("id,ijd->ij", one, rows[indices]) for one, rows in zip(wide(x), table, strict=True)]
    )
    return like(scale * (y.swapaxes(1, 2) if transposed else y), x)


def gathered_product_grad(
    x: Array, table: Array, indices: Array, dy: Array, scale: float = 1.0, transposed: int = 0, **_: Any
) -> tuple[Array, Array]:
    dy = scale * wide(dy.swapaxes(1, 2) if transposed else dy)
    dx, d_table = np.zeros(x.shape), np.zeros(table.shape)
    for n in range(len(x)):
        dx[n] = np.einsum("ij,ijd->id", dy[n], table[n][indices])
        np.add.at(d_table[n], indices, dy[n, :, :, None] * x[n, :, None])
    return like(dx, x), like(d_table, x)


FUNCTIONS = {
    "GatheredProduct": gathered_product,
    "GatheredProductGrad": gathered_product_grad,
    "Rotation": rotation,
}
