"""Runs a node in another type, for which the device has a kernel, where that surely gives the same."""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, dtype_of, required_inputs
from onnx_poolgrad.graph.shape_inference import find_schema
from onnx_poolgrad.rewrites.lower.devices import ranges
from onnx_poolgrad.rewrites.lower.devices.placement import Origin, data_index, data_type, origin, takes

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
_LARGEST_LOOKUP = 2**20
_LOOKUP_KEY = "onnx_poolgrad.lookup"

_WITHOUT_KERNEL_OF_THEIR_OWN = ("Abs", "GatherElements", "Mod", "Neg", "Sign", "Slice")


def in_int32(b: Builder, node: ir.Node) -> Replacement | None:
    """For int64, bool and bytes. The results are cast back, and the next such node skips that cast."""
    dtype = data_type(node)
    if dtype not in (INT64, ir.DataType.BOOL, ir.DataType.UINT8):
        return None
    if node.op_type == "Cast":
        (x,), to = required_inputs(node, 1), ir.DataType(attributes(node)["to"])
        if to == dtype:
            return x
        if dtype != INT64 or not takes(b.engine, "Cast", to) or not _narrows_on_device(x):
            return None
        return b.cast(narrowed(b, x), to)
    if not takes(b.engine, node.op_type, INT32) and node.op_type not in _WITHOUT_KERNEL_OF_THEIR_OWN:
        return None
    inputs, outputs = _of_the_data_type(b, node)
    if not all(ranges.of(value).within(ranges.INT32) for value in (*inputs.values(), *outputs.values())):
        return None
    return _retyped(b, node, lambda x: narrowed(b, x))


def moved_as_floats(b: Builder, node: ir.Node) -> Replacement | None:
    """For an operator that only moves items, and only floats. Large integers follow their cells' numbers."""
    if data_type(node) != INT32 or not takes(b.engine, node.op_type, ir.DataType.FLOAT):
        return None
    inputs, _ = _of_the_data_type(b, node)
    is_exact = all(ranges.of(x).within(ranges.EXACT_IN_FLOAT32) for x in inputs.values())
    if is_exact and node.op_type in (*traits.MOVING, "Clip", "Pad"):
        return _retyped(b, node, lambda x: b.cast(x, ir.DataType.FLOAT))
    x = inputs[data_index(node)]
    if node.op_type not in traits.MOVING or x.shape is None or not x.shape.is_static():
        return None
    if (count := math.prod(x.shape.numpy())) > ranges.EXACT_IN_FLOAT32.high:
        return None
    numbers = b.cast(b.reshape(b.Range(0, count, 1), b.shape(x)), ir.DataType.FLOAT)
    return [b.Gather(b.Reshape(x, [-1]), cells) for cells in _retyped(b, node, lambda _: numbers)]


def narrowed(b: Builder, x: ir.Value) -> ir.Value:
    """X, whose items fit, in int32."""
    bounds = ranges.of(x)
    if (source := _uncast(x)) is not None:
        result = b.cast(source, INT32)
    elif not takes(b.engine, "Cast", x.dtype) and origin(x) == Origin.DATA and _fits_lookup(x):
        # WebGPU cannot cast an int64, but takes it as an index. A negative one counts from the table's end.
        ends = [(0, int(max(bounds.high, 0)) + 1), (int(min(bounds.low, 0)), 0)]
        result = b.Gather(b.cast(b.Concat(*(b.Range(*pair, 1) for pair in ends), axis=0), INT32), x)
        b.nodes[-1].metadata_props[_LOOKUP_KEY] = "1"
    else:
        result = b.cast(x, INT32)
    ranges.promise(result, bounds)
    return result


def is_lookup(node: ir.Node) -> bool:
    """Whether the node is a Gather by which `narrowed` casts its indices."""
    return _LOOKUP_KEY in node.metadata_props


def _fits_lookup(x: ir.Value) -> bool:
    return ranges.of(x).magnitude <= _LARGEST_LOOKUP


def _narrows_on_device(x: ir.Value) -> bool:
    return ranges.of(x).within(ranges.INT32) and (_uncast(x) is not None or _fits_lookup(x))


def _uncast(x: ir.Value) -> ir.Value | None:
    if x.dtype != INT64 or (node := made_by(x, "Cast")) is None:
        return None
    (source,) = required_inputs(node, 1)
    return None if source.dtype == INT64 else source


def _of_the_data_type(b: Builder, node: ir.Node) -> tuple[dict[int, ir.Value], dict[int, ir.Value]]:
    """By their places, the inputs and the outputs that the operator ties to its data's type."""
    schema = find_schema(node.op_type, b.opset)
    assert schema is not None
    tie = schema.inputs[data_index(node)].type_str
    inputs, outputs = (
        {i: x for i, x in enumerate(values) if x and formals[min(i, len(formals) - 1)].type_str == tie}
        for values, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs))
    )
    return inputs, outputs


def _retyped(b: Builder, node: ir.Node, convert: Callable[[ir.Value], ir.Value]) -> list[ir.Value]:
    tied, _ = _of_the_data_type(b, node)
    inputs = [convert(tied[i]) if i in tied else x for i, x in enumerate(node.inputs)]
    results = b.copy(node, *inputs)
    return [b.cast(new, dtype_of(old)) for old, new in zip(node.outputs, results, strict=True)]
