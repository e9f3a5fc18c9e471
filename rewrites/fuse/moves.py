"""Faster forms of the nodes that only move items, most of which onnxruntime runs on one thread."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals, Replacement, expand, forms_of
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, optional_input, required_inputs, transposition
from onnx_poolgrad.operators.rearranging import MOST_AXES
from onnx_poolgrad.operators.resampling import nearest_by_repeating
from onnx_poolgrad.rewrites.fuse.elementwise import data_passes
from onnx_poolgrad.rewrites.fuse.members import usual_count

_FEWEST_ITEMS = 1 << 11
# onnxruntime takes a Transpose into these, or moves it past them to one that undoes it.
_ABSORBING = traits.MATRIX_PRODUCTS | traits.SOFTMAXES | {"Transpose"}


def speed_up_moves(graph: ir.Graph, opset: int) -> None:
    among = set().union(*data_passes(graph))
    forms = forms_of(Pad=_pad, Resize=nearest_by_repeating, Slice=_slice, Transpose=_transpose)

    def is_large(node: ir.Node) -> bool:
        y, dims = node.outputs[0], dims_of(node.outputs[0])
        is_known = y.dtype == ir.DataType.FLOAT and len(dims_of(node.inputs[0])) == len(dims) <= MOST_AXES
        return is_known and usual_count(dims) >= _FEWEST_ITEMS

    expand(
        graph,
        opset,
        lambda node: rule if node in among and (rule := forms(node)) and is_large(node) else None,
        Refusals(),
    )


def _transpose(b: Builder, node: ir.Node) -> Replacement | None:
    found = transposition(y := node.outputs[0])
    if found is None or any(reader.op_type in _ABSORBING for reader in y.consumers()):
        return None
    return (
        None
        if made_by(found[0], *traits.SOFTMAXES)
        else b.op("Rearrange", found[0], domain=DOMAIN, perm=found[1])
    )


def _with_margins(b: Builder, x: ir.Value, margins: dict[int, tuple[int, int]]) -> ir.Value | None:
    """Only a size that is known can be cut, since the stock nodes forgive a cut beyond the end."""
    dims = dims_of(x)
    pairs = [margins.get(axis, margins.get(axis - len(dims), (0, 0))) for axis in range(len(dims))]
    for size, pair in zip(dims, pairs, strict=True):
        if -sum(min(pad, 0) for pad in pair) > (size if isinstance(size, int) else 0):
            return None
    pads = [pair[side] for side in range(2) for pair in pairs]
    return b.op("Rearrange", x, domain=DOMAIN, perm=range(len(dims)), pads=pads) if any(pads) else x


def _listed_axes(node: ir.Node, count: int) -> list[int] | None:
    return constant_list(axes) if (axes := optional_input(node, 3)) else list(range(count))


def _pad(b: Builder, node: ir.Node) -> Replacement | None:
    (x, listed), filler = required_inputs(node, 2), optional_input(node, 2)
    if not (pads := constant_list(listed)) or not (axes := _listed_axes(node, len(pads) // 2)):
        return None
    is_zero = filler is None or repr(constant_list(filler)) == "[0.0]"  # and not -0.0
    if attributes(node).get("mode", "constant") != "constant" or not is_zero:
        return None
    return _with_margins(b, x, dict(zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=False)))


def _slice(b: Builder, node: ir.Node) -> Replacement | None:
    (x,), (starts, ends), steps = (
        required_inputs(node, 1),
        map(constant_list, node.inputs[1:3]),
        optional_input(node, 4),
    )
    if not starts or not ends or (steps and constant_list(steps) != [1] * len(starts)):
        return None
    margins = {}
    for axis, start, end in zip(_listed_axes(node, len(starts)) or (), starts, ends, strict=False):
        if not isinstance(size := dims_of(x)[axis], int):
            return None
        cells = range(size)[start:end]
        margins[axis] = -cells.start, cells.stop - size
    return _with_margins(b, x, margins) if margins else None
