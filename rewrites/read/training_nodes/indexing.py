"""Concatenation, and the gradients of slicing and gathering."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, product
from onnx_poolgrad.graph.editing import Form, Replacement
from onnx_poolgrad.graph.nodes import attributes, required_inputs
from onnx_poolgrad.operators.indexing import gather_gradient, gather_nd_gradient, scatter_add, slice_gradient


def concat_training(b: Builder, *parts: ir.Value, axis: int = 0) -> Replacement:
    return b.Concat(*parts, axis=axis), b.vector([b.size(part, axis) for part in parts])


def split_training(b: Builder, node: ir.Node) -> Replacement:
    axis = attributes(node).get("axis", 0)
    return b.multi("Split", *required_inputs(node, 2), outputs=len(node.outputs), axis=axis)


def flatten_and_unpad(b: Builder, x: ir.Value, rows: ir.Value) -> Replacement:
    """The rows that are no padding, counted through the first two axes, and the sizes of those."""
    sizes = b.sizes(x)
    return b.Gather(b.reshape(x, [product(sizes[:2]), *sizes[2:]]), rows), b.vector(sizes[:2])


def pad_and_unflatten(b: Builder, x: ir.Value, rows: ir.Value, listed: ir.Value) -> Replacement:
    outer, inner = b.unpack(listed, 2), b.sizes(x)[1:]
    flat = b.vector([product(outer), *inner])
    return b.reshape(gather_gradient(b, x, rows, flat), [*outer, *inner]), flat


RULES: dict[str, Form] = {
    "ConcatTraining": concat_training,
    "FlattenAndUnpad": flatten_and_unpad,
    "GatherElementsGrad": lambda b, dy, shape, at, *, axis=0: scatter_add(b, shape, at, dy, axis),
    "GatherGrad": lambda b, shape, at, dy, *, axis=0: gather_gradient(b, dy, at, shape, axis),
    "GatherNDGrad": gather_nd_gradient,
    "PadAndUnflatten": pad_and_unflatten,
    "ShrunkenGather": lambda b, x, at, *, axis=None: b.Gather(x, at, axis=axis),
    "SliceGrad": lambda b, node: slice_gradient(b, *required_inputs(node, 4), *node.inputs[4:]),
    "SplitTraining": split_training,
    "Trilu": lambda b, x, k=None, *, upper=None: b.Trilu(x, k, upper=upper),
}
