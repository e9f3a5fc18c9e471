"""Where only a head trains, runs the frozen part before it once for each sample.

A sample's features are computed in the batch that it has in the first epoch. So they have the same bits
however often the training is resumed, even if a kernel rounds differently at each place in a batch.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.data.batches import Arrays, DataFormat
from onnx_poolgrad.format.interface import is_answer, name_of
from onnx_poolgrad.format.position import Position, epoch_batches
from onnx_poolgrad.format.roles import Roles
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.facts import static_shape
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.graph.samplewise import BATCH, samplewise_values
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.walking import all_inputs, item_inputs, upstream
from onnx_poolgrad.runtime.placement import Placement
from onnx_poolgrad.runtime.sessions import Session

MOST_BYTES = 2**29
LEAST_WORK = 2**15
"""A frozen part whose products read and write fewer items for a sample takes less time than a look-up."""

_PRODUCTS = traits.PRODUCTS | {"Convolution", "MatrixProduct", "QuantizedProduct"}

Read = Callable[[Array], Arrays]
"""Gives the batch of these samples."""


class _Cut(NamedTuple):
    frozen: Session
    head: ir.Model
    """The step graph with the features as further data."""
    blanks: Arrays
    """One sample's features."""


class Features:
    """Keeps those of the last data that `fit` saw. A sample that has changed has them computed again."""

    def __init__(self, step: ir.Model, layout: DataFormat, placement: Placement) -> None:
        self._step, self._layout, self._placement = step, layout, placement
        self._may_cut = bool(Roles(step.graph).frozen) and layout.fixed_batch_size is None
        self._shapes: dict[str, tuple[int, ...]] | None = None
        self._cut: _Cut | None = None
        self._order: tuple[int, ...] = ()

    def prepare(self, batch: Arrays, seed: int, count: int, size: int) -> ir.Model | None:
        """For `count` samples like these, in batches of `size`. Gives the head's step graph, if any."""
        if not self._may_cut or self._layout.axes.doubt(batch):
            return None
        axes = self._layout.axes.of(batch)
        shapes = {name: batch[name].shape[1:] for name in axes if not axes[name] and not is_answer(name)}
        if shapes != self._shapes:
            self._cut, self._shapes, self._order = _cut(self._step, shapes, self._placement), shapes, ()
        if (cut := self._cut) is None or count * sum(x.nbytes for x in cut.blanks.values()) > MOST_BYTES:
            return None
        if self._order != (seed, count, size):
            self._arrays = {name: np.empty([count, *x.shape], x.dtype) for name, x in cut.blanks.items()}
            self._batches = [indices for indices, _ in epoch_batches(Position(seed), count, size, False)]
            self._batch_of = np.argsort(np.concatenate(self._batches)) // size
            self._sums, self._order = np.full(count, -1), (seed, count, size)
        return cut.head

    def added_to(self, batch: Arrays, indices: Array, read: Read) -> Arrays:
        assert self._cut is not None
        stale = indices[self._sums[indices] != self._checksums(batch, len(indices))]
        for members in (self._batches[number] for number in set(self._batch_of[stale].tolist())):
            data = batch if np.array_equal(members, indices) else read(members)
            self._sums[members] = -1
            for name, result in self._cut.frozen.fetch({}, data).items():
                self._arrays[name][members] = result.reshape(len(members), *self._cut.blanks[name].shape)
            self._sums[members] = self._checksums(data, len(members))
        return batch | {name: x[indices].reshape(-1, *x.shape[2:]) for name, x in self._arrays.items()}

    def _checksums(self, batch: Arrays, count: int) -> list[int]:
        sums = [0] * count
        for name in self._shapes or ():
            rows = np.ascontiguousarray(batch[name]).reshape(count, -1).view(np.uint8)
            sums = [zlib.crc32(row.data, earlier) for row, earlier in zip(rows, sums, strict=True)]
        return sums


def _cut(step: ir.Model, shapes: Mapping[str, tuple[int, ...]], placement: Placement) -> _Cut | None:
    """`shapes` are one sample's. None unless most of the frozen layers come before all that trains."""
    graph, roles = step.graph, Roles(step.graph)
    forward = extract(step, [roles.loss])
    data = [x for x in forward.graph.inputs if x.name in shapes]
    for value in data:
        value.shape = ir.Shape([BATCH, *shapes[name_of(value)]])
    infer_model(forward)
    frozen, stored = set(roles.frozen), forward.graph.initializers
    constants = {x for name, x in stored.items() if name in frozen or not x.is_graph_input()}
    found = {name_of(x): x for x in samplewise_values(forward.graph, data, constants) - set(data)}
    later = (x for node in graph if node.outputs[0].name not in found for x in item_inputs(node))
    edge = {name_of(x): x for x in later if x.name in found and not x.is_graph_output()}
    left = upstream(graph.outputs, lambda node: [x for x in all_inputs(node) if x.name not in edge])
    work, computed = {True: 0, False: 0}, set(map(name_of, left))
    for node in forward.graph:
        result = node.outputs[0]
        if node.op_type in _PRODUCTS and (result.name in found or node.inputs[1] in constants):
            weights, results = (math.prod(static_shape(x) or ()) for x in (node.inputs[1], result))
            work[result.name in computed] += weights + results // BATCH
    if work[False] < max(work[True], LEAST_WORK):
        return None
    before = extract(step, list(edge))
    head = extract(step, list(map(name_of, graph.outputs)), list(edge), list(map(name_of, graph.inputs)))
    blanks = {}
    for value in (*before.graph.outputs, *head.graph.inputs):
        if (name := name_of(value)) in edge:
            first, *others = static_shape(found[name]) or ()
            value.type, value.shape = found[name].type, ir.Shape([None, *others])
            blanks[name] = np.zeros([first // BATCH, *others], dtype_of(value).numpy())
    return _Cut(Session(before, shapes, placement), head, blanks)
