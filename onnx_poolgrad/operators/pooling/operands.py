"""Brings a node's tensors to the layout and type in which standard operators can work on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError, UnsupportedError
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.facts import Dim, Fact, fact_of, listed_dims
from onnx_poolgrad.graph.nodes import attributes, dtype_of, required_inputs
from onnx_poolgrad.graph.shape_inference import assume
from onnx_poolgrad.graph.window import MAX_SPATIAL_AXES
from onnx_poolgrad.operators.guards import checked, shape_faults
from onnx_poolgrad.operators.registry import INTEGER_TYPES, SCHEMAS

Item = TypeVar("Item")

FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def tensor_rank(node: ir.Node) -> int:
    """The rank of X, for one of our nodes."""
    given, names = attributes(node), SCHEMAS[node.op_type].inputs
    listed = given.get("kernel_shape") or given.get("output_size")
    ranks = [len(listed) + 2] if listed else []
    for name, value in zip(names, node.inputs, strict=True):
        dims = listed_dims(value) if name == "x_shape" else fact_of(value).dims
        if dims is not None and ranks and len(dims) != ranks[0]:
            raise GeometryError(f"{name} is of a tensor of rank {len(dims)}, expected rank {ranks[0]}")
        ranks += [] if dims is None else [len(dims)]
    if not ranks and node.outputs[0].shape is not None:
        ranks.append(len(node.outputs[0].shape))
    if not ranks:
        raise UnsupportedError("the rank of its inputs is unknown; declare their shapes in the model")
    if not 1 <= ranks[0] - 2 <= MAX_SPATIAL_AXES:
        raise GeometryError(f"X has rank {ranks[0]}, expected batch, channels and 1 to 3 more axes")
    return ranks[0]


def element_type(node: ir.Node) -> ir.DataType:
    """The type of X and its gradient, for one of our nodes."""
    names = SCHEMAS[node.op_type].inputs
    inputs = required_inputs(node, len(names))
    dtype = inputs[0].dtype or dtype_of(node.outputs[0])
    if dtype not in FLOAT_TYPES:
        raise GeometryError(f"{names[0]} has type {dtype.numpy().name}, expected a floating-point type")
    for name, value in zip(names, inputs, strict=True):
        if value.dtype not in (None, expected := INTEGER_TYPES.get(name, dtype)):
            raise GeometryError(
                f"{name} has type {dtype_of(value).numpy().name}, expected {expected.numpy()}"
            )
    return dtype


class Operands:
    """One of our nodes. Sizes and tensors come out channels-first, and the half types as float32."""

    def __init__(self, b: Builder, node: ir.Node) -> None:
        self.b, self.attributes = b, attributes(node)
        names = SCHEMAS[node.op_type].inputs
        self.inputs = dict(zip(names, required_inputs(node, len(names)), strict=True))
        self.rank, self.dtype = tensor_rank(node), element_type(node)
        self.channels_last = bool(self.attributes.get("channels_last"))
        self.stored_axes = [0, *range(2, self.rank), 1] if self.channels_last else list(range(self.rank))
        """The channels-first axes in the order in which they are stored."""

        if "X" in self.inputs:
            sizes, symbols = b.sizes(self.inputs["X"], self.rank), fact_of(self.inputs["X"]).dims
        else:
            x_shape = self.inputs["x_shape"]
            symbols = listed_dims(x_shape)
            sizes = b.unpack(x_shape if symbols else b.Reshape(x_shape, [self.rank]), self.rank)
        if any(isinstance(size, int) and size < 0 for size in sizes):
            raise GeometryError(f"x_shape is {symbols}, expected a list of sizes")
        self.x_sizes: list[Size] = self.first(sizes)
        self._x_symbols: list[Dim] = self.first(symbols or [None] * self.rank)

    @property
    def spatial(self) -> list[Size]:
        return self.x_sizes[2:]

    def first(self, stored: Sequence[Item]) -> list[Item]:
        """One item for each axis, from the stored order to channels first."""
        return [stored[self.stored_axes.index(axis)] for axis in range(self.rank)]

    def stored(self, first: Sequence[Item]) -> list[Item]:
        return [first[axis] for axis in self.stored_axes]

    def widened(self, value: ir.Value) -> ir.Value:
        assume(value, Fact(self.dtype))
        return self.b.cast(value, self.b.accumulator_type(value))

    def to_first(self, value: ir.Value) -> ir.Value:
        return self.b.Transpose(value, perm=self.first(range(self.rank))) if self.channels_last else value

    def to_stored(self, value: ir.Value) -> ir.Value:
        return self.b.Transpose(value, perm=self.stored_axes) if self.channels_last else value

    def x(self) -> ir.Value:
        return self.to_first(self.widened(self.inputs["X"]))

    def dy_sizes(self) -> list[Size]:
        """dY's own spatial sizes."""
        return self.first(self.b.sizes(self.inputs["dY"], self.rank))[2:]

    def stored_dy(self, outputs: Sequence[Size]) -> ir.Value:
        """dY, checked to have X's batch and channels, these spatial sizes, and the shape of the winners."""
        b, dy = self.b, self.inputs["dY"]
        expected = self.stored([*self.x_sizes[:2], *outputs])
        symbols = self._x_symbols[:2] + [None] * len(outputs)
        faults = shape_faults(b, "dY", dy, expected, self.stored(symbols))
        for name in sorted(self.inputs.keys() & {"Indices", "Positions"}):
            faults += shape_faults(b, name, self.inputs[name], expected, self.stored(symbols))
        return checked(b, self.widened(dy), faults, "dY_does_not_fit_X")

    def dy(self, outputs: Sequence[Size]) -> ir.Value:
        return self.to_first(self.stored_dy(outputs))

    def result(self, value: ir.Value) -> ir.Value:
        """A channels-first result in the node's own layout and type."""
        return self.b.cast(self.to_stored(value), self.dtype)
