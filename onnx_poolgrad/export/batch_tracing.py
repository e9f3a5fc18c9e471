"""Follows a fixed batch through a net, and finds the nodes that have its size baked in.

The net is inferred twice, at its own batch size and at a multiple. The axis that differs holds the batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.export.weights.names import Naming, naming_of
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.signature import OPENING_SCOPE
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.facts import Dim, dims_of, fact_of, is_float, listed_dims, static_shape
from onnx_poolgrad.graph.nodes import attributes, describe, optional_input, required_inputs
from onnx_poolgrad.graph.pytorch_calls import is_from_pytorch
from onnx_poolgrad.graph.shape_inference import infer_model, refresh
from onnx_poolgrad.graph.walking import item_inputs

Axes = Mapping[str, int]
"""Where each batched input has its samples."""
Edit = Callable[[Builder, ir.Node, Size], None]
"""Fits a node to a batch size."""

_FACTOR = 7
_SIZES_AT = {"Expand": 1, "Reshape": 1, "Resize": 3}


class BatchAxis(NamedTuple):
    """The batch's axis in a tensor. If that merges it with others, a sample takes `run` indices in a row."""

    axis: int
    run: int = 1


def _resize(dims: Sequence[Dim], axis: int, b: Builder, node: ir.Node, batch: Size) -> None:
    """Makes a node's result have `dims`, with the size at `axis` multiplied by the batch size."""
    index = _SIZES_AT.get(node.op_type)
    sizes: list[Size] = [size if isinstance(size, int) else -1 for size in dims]
    own = sizes[axis]
    if index is None:
        node.op_type, index = "Reshape", 1
        node.attributes.clear()
        node.resize_inputs(2)
    else:
        given = optional_input(node, index)
        assert given is not None
        listed = attributes(node).get("axes") or range(len(sizes))
        length = (fact_of(given).dims or [None])[0]
        sizes = b.unpack(given, length if isinstance(length, int) else len(listed))
        axis = [each % len(dims) for each in listed][-len(sizes) :].index(axis)
    sizes[axis] = -1 if own == -1 else batch * own
    node.replace_input_with(index, b.vector(sizes))


def _repeat(index: int, axis: int, shape: Sequence[int], b: Builder, node: ir.Node, batch: Size) -> None:
    """Gives each sample the first row of an input that depends on none, such as a class token."""
    row = node.inputs[index]
    if shape[axis] > 1:
        (row,) = b.multi("Slice", row, [0], [1], [axis], outputs=1)
    sizes = [batch if each == axis else 1 for each in range(len(shape))]
    node.replace_input_with(index, b.multi("Expand", row, b.vector(sizes), outputs=1)[0])


def _offset(run: int, shape: Sequence[int], b: Builder, node: ir.Node, batch: Size) -> None:
    """Repeats indices of this shape into the only sample for each sample, `run` rows further on each time."""
    x, indices = required_inputs(node, 2)
    samples = b.arange(batch)
    rows = b.size(x, 0)  # If it is open, a sample's share may differ from the traced one.
    later_axes = 0 if node.op_type == "Gather" else shape[-1] - 1
    step = b.vector([run if isinstance(rows, int) else rows // batch, *[0] * later_axes])
    offsets = b.Mul(b.Unsqueeze(samples, list(range(1, len(shape)))), step)
    node.replace_input_with(1, b.Add(indices, b.cast_like(offsets, indices)))


def apply_edits(model: ir.Model, axes: Axes, edits: Mapping[ir.Node, Sequence[Edit]]) -> None:
    """Takes an inferred model whose batch axes have their new size."""
    if not edits:
        return
    source = next(value for value in model.graph.inputs if value.name in axes)
    b = Builder(model.opset_imports[""], OPENING_SCOPE)
    batch = b.size(source, axes[name_of(source)])
    for node, listed in edits.items():
        for edit in listed:
            edit(b, node, batch)
        model.graph.insert_before(node, [made for made in b.nodes if made.graph is None])


def resize_inputs(model: ir.Model, axes: Axes, size: Dim) -> None:
    for value in model.graph.inputs:
        if value.name in axes:
            dims = dims_of(value)
            dims[axes[name_of(value)]] = size
            value.shape = ir.Shape(dims)


def find_edits(
    model: ir.Model, shapes: Mapping[str, Sequence[int]], axes: Axes, size: int
) -> dict[ir.Node, list[Edit]]:
    """What lets an inferred model take any batch. Raises UnsupportedError at a node that mixes samples.

    `shapes` are inputs' shapes at which the model runs, with `size` samples.
    """
    traced = model.clone()
    for value in traced.graph.inputs:
        value.shape = ir.Shape(shapes.get(name_of(value), ()))
    if any(fact_of(value).dims != list(shapes.get(name_of(value), ())) for value in model.graph.inputs):
        infer_model(traced)
    tracer, found = _Tracer(traced, axes, size), {}
    for node, copy in zip(list(model.graph), list(traced.graph), strict=True):
        if edits := tracer.follow(copy, fact_of(node.outputs[0]).dims if node.outputs else None):
            found[node] = edits
    return found


class _Tracer:
    def __init__(self, model: ir.Model, axes: Axes, size: int) -> None:
        self._model, self._axes, self._size = model, axes, size
        graph = model.graph
        values = (*graph.inputs, *graph.initializers.values(), *(y for node in graph for y in node.outputs))
        self._fixed = {value: shape for value in values if (shape := static_shape(value)) is not None}
        self._batch_axes = {x: BatchAxis(axes[name_of(x)]) for x in graph.inputs if x.name in axes}
        self._from_samples = set(self._batch_axes)
        resize_inputs(model, axes, size * _FACTOR)

    def follow(self, node: ir.Node, dims: Sequence[Dim] | None) -> list[Edit]:
        """Edits the node if it needs that. `dims` are its first output's, with the net's other open sizes."""
        refresh(node, self._model)
        has_samples = not self._from_samples.isdisjoint(item_inputs(node))
        wanted = self._axis_in_view(node)
        edits: list[Edit] = []
        if wanted is not None:
            if self._grown_axis(node.outputs[0]) != wanted.axis:
                edits = [self._resizing(node, wanted.axis, dims)]
        elif (offsetting := self._offsetting(node)) is not None:
            edits = [offsetting]
        elif node.op_type == "Expand" and not has_samples:
            edits = self._spread_constant(node)
        elif node.op_type in traits.RECURRENT or (has_samples and not self._keeps_batch(node)):
            edits = self._repairs(node, dims)
        if edits:
            apply_edits(self._model, self._axes, {node: edits})
            refresh(node, self._model)
        # A draw of a fixed shape would be shared by all samples.
        if (has_samples or (is_random(node) and node.op_type != "Dropout")) and not self._keeps_batch(node):
            raise UnsupportedError(f"{describe(node)} does not keep the samples apart")
        for output in node.outputs:
            if (axis := self._grown_axis(output)) is not None:
                self._batch_axes[output] = wanted or self._inherited(node, output, axis)
        self._from_samples.update(node.outputs if has_samples else ())
        return edits

    def _repetition(self, node: ir.Node, index: int, axis: int, shape: Sequence[int]) -> Edit:
        """Rows that an exporter folded are copies. Those of a named tensor may differ once it is trained."""
        pending, is_pytorch = [node.inputs[index]] * (shape[axis] > 1), is_from_pytorch(self._model)
        for current in pending:
            if current is None or self._size not in self._fixed.get(current, ()):
                continue
            if (maker := current.producer()) is None:
                is_folded = naming_of(name_of(current), is_pytorch) in (Naming.LITERAL, Naming.MADE_UP)
                if not is_folded and is_float(current):
                    raise UnsupportedError(f"{current.name!r} has a row for each place in the batch")
            elif maker.op_type not in traits.REPEATING or self._has_rows(maker.inputs[0], axis - len(shape)):
                pending.extend(x for x in maker.inputs if x not in pending)
        return partial(_repeat, index, axis, shape)

    def _has_rows(self, value: ir.Value | None, from_end: int) -> bool:
        shape = () if value is None else self._fixed.get(value, ())
        return len(shape) >= -from_end and shape[from_end] > 1

    def _grown_axis(self, value: ir.Value) -> int | None:
        before, now = self._fixed.get(value), static_shape(value)
        if before is None or now is None or len(before) != len(now):
            return None
        changed = [axis for axis in range(len(now)) if now[axis] != before[axis]]
        return changed[0] if len(changed) == 1 and now[changed[0]] == before[changed[0]] * _FACTOR else None

    def _keeps_batch(self, node: ir.Node) -> bool:
        """What inference cannot see is left to the trial. A BatchNorm's statistics are meant to mix."""
        outputs = node.outputs[:1] if "BatchNorm" in node.op_type else node.outputs
        seen = [y for y in outputs if y.name and 0 not in self._fixed.get(y, [0])]
        is_untraced = any(x in self._from_samples and x not in self._batch_axes for x in node.inputs)
        return is_untraced or all(self._grown_axis(y) is not None for y in seen)

    def _inherited(self, node: ir.Node, output: ir.Value, axis: int) -> BatchAxis:
        sources = [
            (self._fixed[x], self._batch_axes[x])
            for x in node.inputs
            if x is not None and x in self._batch_axes
        ]
        runs = (place.run for shape, place in sources if shape[place.axis] == self._fixed[output][axis])
        return BatchAxis(axis, next(runs, 1))

    def _axis_in_view(self, node: ir.Node) -> BatchAxis | None:
        """Where a node that only regroups its input's items is to put the batch."""
        x = optional_input(node, 0)
        if node.domain or x is None or x not in self._batch_axes or node.outputs[0] not in self._fixed:
            return None
        place, before, after = self._batch_axes[x], self._fixed[x], self._fixed[node.outputs[0]]
        takes_the_only_sample = (
            node.op_type == "Gather"
            and attributes(node).get("axis", 0) % len(before) == place.axis
            and before[place.axis] == 1
            and math.prod(after) == math.prod(before)
        )
        if (node.op_type not in traits.RESHAPING and not takes_the_only_sample) or 0 in after:
            return None
        stride, places = place.run * math.prod(before[place.axis + 1 :]), []
        for axis, length in enumerate(after):
            run, rest = divmod(stride, math.prod(after[axis + 1 :]))
            if not rest and length % (run * self._size) == 0:
                places.append(BatchAxis(axis, run))
        own = [place for place in places if after[place.axis] == self._size]
        native = [place for place in own or places if place.axis == self._grown_axis(node.outputs[0])]
        # Between two axes it joins the later, as in [time, batch * heads, size], unless that is the last.
        inner = [place for place in places if place.axis < len(after) - 1]
        return next(iter([*native, *own, *inner[::-1], *places]), None)

    def _resizing(self, node: ir.Node, axis: int, dims: Sequence[Dim] | None) -> Edit:
        fixed = self._fixed[node.outputs[0]]
        sizes = list(dims if dims is not None and len(dims) == len(fixed) else [None] * len(fixed))
        if isinstance(sizes[axis], int) or fixed[axis] == self._size:
            sizes[axis] = fixed[axis] // self._size
        return partial(_resize, sizes, axis)

    def _offsetting(self, node: ir.Node) -> Edit | None:
        """Exports of `x[:, :2] = y`, and of a look-up in an attention mask, index the batch too."""
        if node.op_type not in ("Gather", "GatherND", "ScatterND") or node.domain or self._size > 1:
            return None
        x, indices = required_inputs(node, 2)
        shape, place = self._fixed.get(indices, ()), self._batch_axes.get(x)
        if place is None or place != BatchAxis(0, self._fixed[x][0]) or indices in self._batch_axes:
            return None
        is_by_rows = not any(attributes(node).get(key) for key in ("axis", "batch_dims"))
        return partial(_offset, place.run, shape) if is_by_rows and len(shape) > 1 and shape[0] == 1 else None

    def _spread_constant(self, node: ir.Node) -> list[Edit]:
        """An exporter may have folded a state to the old batch's size, before it is expanded to the new."""
        x, target = required_inputs(node, 2)
        shape, sizes = self._fixed.get(x, ()), listed_dims(target) or []
        if x in self._batch_axes or self._size == 1 or len(shape) != len(sizes):
            return []
        grown = [i for i, size in enumerate(shape) if size == self._size and sizes[i] == size * _FACTOR]
        return [self._repetition(node, 0, axis, shape) for axis in grown]

    def _repairs(self, node: ir.Node, dims: Sequence[Dim] | None) -> list[Edit]:
        batched = [value for value in node.inputs if value is not None and value in self._batch_axes]
        if node.domain or not batched or node.outputs[0] not in self._fixed:
            return []
        from_end = self._batch_axes[batched[0]].axis - len(self._fixed[batched[0]])
        if node.op_type in _SIZES_AT:
            has_sizes = optional_input(node, _SIZES_AT[node.op_type]) is not None
            axis = from_end + len(self._fixed[node.outputs[0]])
            is_resized = has_sizes and node.op_type != "Reshape" and batched[0] is required_inputs(node, 1)[0]
            return [self._resizing(node, axis, dims)] if is_resized else []
        edits: list[Edit] = []
        for index, value in enumerate(node.inputs):
            if value is None or value in self._batch_axes or (shape := self._fixed.get(value)) is None:
                continue
            axis = len(shape) + from_end
            if node.op_type in traits.RECURRENT:
                axis = 0 if index == 4 else axis if index in (5, 6) else -1
            if axis >= 0 and shape[axis] == self._size:
                edits.append(self._repetition(node, index, axis, shape))
        return edits
