"""Concatenation, and the gradients of slicing and gathering."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, product
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.nodes import attributes, required_inputs
from onnx_poolgrad.operators.indexing import (
    gather_gradient,
    gather_nd_gradient,
    listed_sizes,
    scatter_add,
    slice_gradient,
)


def concat_training(b: Builder, node: ir.Node) -> Replacement:
    parts, axis = required_inputs(node, len(node.inputs)), attributes(node).get("axis", 0)
    return b.Concat(*parts, axis=axis), b.vector([b.size(part, axis) for part in parts])


def split_training(b: Builder, node: ir.Node) -> Replacement:
    axis = attributes(node).get("axis", 0)
    return b.multi("Split", *required_inputs(node, 2), outputs=len(node.outputs), axis=axis)


def slice_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, x_shape, starts, ends = required_inputs(node, 4)
    return slice_gradient(b, dy, x_shape, starts, ends, *node.inputs[4:])


def gather_grad(b: Builder, node: ir.Node) -> ir.Value:
    x_shape, indices, dy = required_inputs(node, 3)
    return gather_gradient(b, dy, indices, x_shape, attributes(node).get("axis", 0))


def gather_elements_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, x_shape, indices = required_inputs(node, 3)
    return scatter_add(b, x_shape, indices, dy, attributes(node).get("axis", 0))


def gather_nd_grad(b: Builder, node: ir.Node) -> ir.Value:
    x_shape, indices, dy = required_inputs(node, 3)
    return gather_nd_gradient(b, dy, indices, listed_sizes(b, x_shape), attributes(node).get("batch_dims", 0))


def shrunken_gather(b: Builder, node: ir.Node) -> ir.Value:
    return b.Gather(*required_inputs(node, 2), axis=attributes(node).get("axis"))


def flatten_and_unpad(b: Builder, node: ir.Node) -> Replacement:
    """The rows that are no padding, counted through the first two axes, and the sizes of those."""
    x, rows = required_inputs(node, 2)
    sizes = b.sizes(x)
    return b.Gather(b.reshape(x, [product(sizes[:2]), *sizes[2:]]), rows), b.vector(sizes[:2])


def pad_and_unflatten(b: Builder, node: ir.Node) -> Replacement:
    x, rows, listed = required_inputs(node, 3)
    outer, inner = b.unpack(listed, 2), b.sizes(x)[1:]
    flat = b.vector([product(outer), *inner])
    return b.reshape(gather_gradient(b, x, rows, flat), [*outer, *inner]), flat


RULES: dict[str, Rule] = {
    "ConcatTraining": concat_training,
    "FlattenAndUnpad": flatten_and_unpad,
    "GatherElementsGrad": gather_elements_grad,
    "GatherGrad": gather_grad,
    "GatherNDGrad": gather_nd_grad,
    "PadAndUnflatten": pad_and_unflatten,
    "ShrunkenGather": shrunken_gather,
    "SliceGrad": slice_grad,
    "SplitTraining": split_training,
    "Trilu": lambda b, node: b.Trilu(*node.inputs, **attributes(node)),
}
