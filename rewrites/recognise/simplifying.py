"""Clears away what exporters write around the layers, which would hide them or cost passes over memory."""

from __future__ import annotations

import collections
import itertools

import onnx_ir as ir

from onnx_poolgrad.autodiff.detaching import is_detach
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import discard, take_over
from onnx_poolgrad.graph.facts import dims_of, fact_of
from onnx_poolgrad.graph.fills import fill_of
from onnx_poolgrad.graph.known_values import constant, constant_list
from onnx_poolgrad.graph.matching import readers
from onnx_poolgrad.graph.nodes import (
    attributes,
    detach,
    op_key,
    optional_input,
    required_inputs,
    transposition,
)
from onnx_poolgrad.graph.pytorch_calls import call_of
from onnx_poolgrad.graph.shape_rules import takes_all
from onnx_poolgrad.rewrites.recognise.rewriting import Rewriter


def simplify_layers(rewriter: Rewriter) -> None:
    for rules in ((_without_work,), (_as_one_split, _before_transpose)):
        for node in rewriter.graph:
            if node.domain or node.op_type == "Constant" or not rewriter.kept.isdisjoint(node.outputs):
                continue
            b = rewriter.builder(node)
            found = next(filter(None, (rule(b, node) for rule in rules)), {})
            if found and rewriter.kept.isdisjoint(found):
                _put_in(rewriter.graph, node, b, found)
            discard(b)
        rewriter.remove_unused()


_Replacements = dict[ir.Value, ir.Value]


def _put_in(graph: ir.Graph, place: ir.Node, b: Builder, found: _Replacements) -> None:
    graph.insert_before(graph[0], [made for made in b.nodes if made.op_type == "Constant"])
    graph.insert_after(place, [made for made in b.nodes if made.op_type != "Constant"])
    for old, new in found.items():
        if (maker := new.producer()) in b.nodes and maker and maker.op_type != "Constant":
            take_over(old, new)
        else:
            old.replace_all_uses_with(new)
    for old in found:
        if (maker := old.producer()) is not None:
            detach(maker)


def _without_work(b: Builder, node: ir.Node) -> _Replacements | None:
    x, y, op = optional_input(node, 0), node.outputs[0], node.op_type
    if len(node.outputs) == 1 and (known := constant(y)) is not None and y.dtype is not None:
        return {y: b.constant(known, y.dtype)}
    if op in traits.CONVOLUTIONS and fill_of(optional_input(node, 2)) == 0:
        node.resize_inputs(2)
    if x is None or not isinstance(x.type, ir.TensorType) or y.dtype is None:
        return None
    if (op in traits.CASTS and x.dtype == y.dtype) or (op == "Identity" and not is_detach(node)):
        return {y: x}
    if op == "Slice" and takes_all(node):
        return {y: x}
    if op == "CastLike":
        return {y: b.op("Cast", x, to=int(y.dtype), **attributes(node))}
    is_same = x.shape is not None and fact_of(x) == fact_of(y)
    # A symbolic size may be 1 at run time, and a Reshape that no exporter wrote may be there as a check.
    if is_same and (
        (op == "Expand" and x.shape and x.shape.is_static()) or (op == "Reshape" and call_of(node).function)
    ):
        return {y: x}
    return None


def _piece(node: ir.Node) -> tuple[int, int, int] | None:
    """The axis, start and end of what a Slice or a Gather of one item takes."""
    dims, lists = dims_of(optional_input(node, 0)), list(map(constant_list, node.inputs[1:]))
    if not dims or any(items is None or len(items) != 1 for items in lists):
        return None
    numbers = [items[0] for items in lists if items]
    if op_key(node) == ("", "Slice") and numbers[3:] in ([], [1]):
        axis, start, end = (*numbers, 0)[2], numbers[0], numbers[1]
    elif (
        op_key(node) == ("", "Gather")
        and fact_of(node.inputs[1]).dims == []
        and call_of(node).function != "embedding"
    ):
        axis, start, end = attributes(node).get("axis", 0), numbers[0], numbers[0] + 1 or None
    else:
        return None
    if not -len(dims) <= axis < len(dims) or not isinstance(size := dims[axis], int):
        return None
    start, end, _ = slice(start, end).indices(size)
    return (axis % len(dims), start, end) if start < end else None


def _as_one_split(b: Builder, node: ir.Node) -> _Replacements | None:
    """Each piece's gradient would be padded to the whole tensor, and all would then be added."""
    if (own := _piece(node)) is None or (x := required_inputs(node, 1)[0]).dtype != ir.DataType.FLOAT:
        return None
    axis, takers = own[0], collections.defaultdict(list)
    for reader, place in x.uses():
        if not place and reader.graph is node.graph and (piece := _piece(reader)) and piece[0] == axis:
            takers[piece[1:]].append(reader)
    spans = sorted(takers)
    is_whole = (spans[0][0], spans[-1][1]) == (0, b.size(x, axis))
    if len(spans) < 2 or not is_whole or any(a[1] != c[0] for a, c in itertools.pairwise(spans)):
        return None
    parts = b.multi("Split", x, [end - start for start, end in spans], outputs=len(spans), axis=axis)
    found: _Replacements = {}
    for span, part in zip(spans, parts, strict=True):
        for reader in takers[span]:
            if reader.op_type == "Gather":
                found[reader.outputs[0]] = b.Squeeze(part, [axis])
            else:
                found[reader.outputs[0]] = b.Identity(part) if part in found.values() else part
    return found


def _before_transpose(b: Builder, node: ir.Node) -> _Replacements | None:
    """Queries, keys and values that are unpacked from one tensor: attention can read them untransposed."""
    x = optional_input(node, 0)
    if x is None or node.op_type not in ("Split", "Squeeze") or not (found := transposition(x)):
        return None
    if readers(x) != [node]:
        return None
    source, order = found
    if node.op_type == "Split":
        if b.size(x, axis := attributes(node).get("axis", 0)) != len(node.outputs):
            return None
        parts = b.copy(node, source, *node.inputs[1:], axis=order[axis])
        return {y: b.Transpose(part, perm=order) for y, part in zip(node.outputs, parts, strict=True)}
    if not (axes := constant_list(optional_input(node, 1))):
        return None
    gone = [order[axis] for axis in axes]
    left = [axis for axis in order if axis not in gone]
    return {node.outputs[0]: b.transpose(b.Squeeze(source, gone), [sorted(left).index(a) for a in left])}
