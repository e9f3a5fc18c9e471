"""What several dialects' readers share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError, ModelError, UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import Dim, fact_of, listed_dims
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.matching import look_through
from onnx_poolgrad.graph.nodes import attributes, describe, optional_input
from onnx_poolgrad.graph.window import Window


def known_attributes(node: ir.Node, known: Collection[str]) -> dict[str, Any]:
    """The node's attributes. An unknown one might change the gradient, so it is refused."""
    given = attributes(node)
    if unknown := sorted(given.keys() - set(known)):
        raise UnsupportedError(f"its attribute {unknown[0]!r} is unknown")
    return given


def exact_inputs(node: ir.Node, *names: str) -> tuple[ir.Value, ...]:
    present = tuple(value for value in node.inputs if value is not None)
    if len(present) != len(names) or present != node.inputs[: len(names)]:
        raise ModelError(f"{describe(node)} must have the inputs {', '.join(names)}")
    return present


def constant_input(node: ir.Node, index: int, name: str) -> list[int]:
    """The integers that an input holds; none if it is absent."""
    if (value := optional_input(node, index)) is None:
        return []
    if (listed := constant_list(value)) is None:
        raise UnsupportedError(f"its {name} is not a constant")
    if not all(isinstance(item, int) for item in listed):
        raise GeometryError(f"{name} is {listed}, expected integers")
    return [int(item) for item in listed]


def origin(value: ir.Value) -> ir.Value:
    """The value that this one is a copy of."""
    return look_through(value, ["Identity"])


def average_gradient(
    b: Builder, dy: ir.Value, x_shape: ir.Value, window: Window, channels_last: bool = False, **options: int
) -> ir.Value:
    _check_fit(dy, listed_dims(x_shape), window, channels_last)
    flags = {name: value or None for name, value in {**options, "channels_last": channels_last}.items()}
    return b.op("AveragePoolGrad", dy, x_shape, domain=DOMAIN, **window.attributes(), **flags)


def max_gradient(
    b: Builder, dy: ir.Value, x: ir.Value, window: Window, channels_last: bool = False
) -> ir.Value:
    _check_fit(dy, fact_of(x).dims, window, channels_last)
    return b.op(
        "MaxPoolGrad", dy, x, domain=DOMAIN, channels_last=channels_last or None, **window.attributes()
    )


def _check_fit(dy: ir.Value, x_dims: Sequence[Dim] | None, window: Window, channels_last: bool) -> None:
    """Reports now what static shapes already show, since not every target can at run time."""
    dy_dims = fact_of(dy).dims
    for name, dims in (("dY", dy_dims), ("X", x_dims)):
        if dims is not None and len(dims) != window.rank + 2:
            raise GeometryError(f"{name} has rank {len(dims)}, expected {window.rank + 2}")
    if dy_dims is None or x_dims is None:
        return
    expected = list(x_dims)
    for index, axis in enumerate(range(1, window.rank + 1) if channels_last else range(2, window.rank + 2)):
        if isinstance(size := x_dims[axis], int):
            expected[axis] = window.axis(index, size).output
    for axis, (size, wanted) in enumerate(zip(dy_dims, expected, strict=True)):
        if isinstance(size, int) and isinstance(wanted, int) and size != wanted:
            raise GeometryError(f"dY has size {size} on axis {axis}, expected {wanted} for this X and window")
