"""Runs a net on any kind of data: on the weights that a trainer holds, or on a plain model's own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.arguments import checked_count
from onnx_poolgrad.autodiff.fused_nodes import guard_quantized_tables
from onnx_poolgrad.data.batches import Arrays, DataFormat
from onnx_poolgrad.data.objective import Objective
from onnx_poolgrad.data.samples import Examples
from onnx_poolgrad.data.sources import Source, open_source
from onnx_poolgrad.data.streams import Stream
from onnx_poolgrad.errors import DataError, ModelError
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.format.roles import SEED, Roles
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.inference.forward_record import forward_with_weights
from onnx_poolgrad.runtime.placement import Placement
from onnx_poolgrad.runtime.sessions import Buffers, Session

_SORTED_BATCHES = 32
"""So many batches of text are sorted by length together."""


class Predicted(NamedTuple):
    examples: Examples
    outputs: dict[str, Any]
    places: Array
    """Of the samples in the data's order, from which text departs a little to need less padding."""


class Predictor:
    def __init__(
        self, session: Session, outputs: dict[str, str], layout: DataFormat, metadata: Mapping[str, str]
    ) -> None:
        """`outputs` has the session's name for each result."""
        self._session, self._outputs, self._layout, self._metadata = session, outputs, layout, metadata
        shapes = {name_of(value): fact_of(value).dims for value in layout.objective.model.graph.outputs}
        self._unsized = {
            name for name, dims in shapes.items() if not all(isinstance(x, int) for x in dims or ())
        }

    @classmethod
    def of_step(cls, step: ir.Model, objective: Objective, roles: Roles, placement: Placement) -> Predictor:
        record = forward_with_weights(step)
        if not record.outputs:
            raise ModelError("the net gives only its loss; export it with --prediction to name its result")
        graph = record.model.graph
        outputs = dict(zip(record.outputs, map(name_of, graph.outputs), strict=False))
        inputs = [value for value in graph.inputs if value.name in record.inputs]
        whole = [name for name in roles.data if name not in (roles.loss + GRAD_SUFFIX, SEED)]
        layout = DataFormat(inputs, objective, whole, [*roles.data, *roles.optional])
        layout.wants_few_shapes = placement.backend.compiles_graphs
        session = Session.of_forward(
            record.model, list(dict.fromkeys(outputs.values())), roles.fed, placement
        )
        return cls(session, outputs, layout, step.metadata_props)

    @classmethod
    def of_model(cls, model: ir.Model, placement: Placement) -> Predictor:
        """An inferred model, which onnxruntime runs as it is."""
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        layout = DataFormat(inputs, _NoLoss(model), list(map(name_of, inputs)))
        layout.wants_few_shapes = placement.backend.compiles_graphs
        names = list(map(name_of, model.graph.outputs))
        guard_quantized_tables(part := extract(model, names))
        session = Session(part, (), placement)
        return cls(session, {name: name for name in names}, layout, model.metadata_props)

    def predict(self, state: Buffers, data: Source, batch_size: int | None) -> dict[str, Any]:
        """Each result for all the data. Without a batch size, a mapping is one batch."""
        if isinstance(data, Mapping) and batch_size is None:
            return self._run(state, self._layout.convert(self._layout.check(data)))
        batches = [(x.outputs, x.places) for x in self.batches(state, data, batch_size)]
        counts, order = [len(x) for _, x in batches], np.argsort(np.concatenate([x for _, x in batches]))
        return {
            name: self._gathered(name, [x[name] for x, _ in batches], counts, order) for name in self._outputs
        }

    def batches(self, state: Buffers, data: Source, batch_size: int | None) -> Iterator[Predicted]:
        done = 0
        for examples, places in self._examples(data, batch_size):
            if count := self._layout.count(examples.inputs):
                places = np.arange(done, done + count) if places is None else places
                yield Predicted(examples, self._run(state, examples.inputs), places)
                done += count
        if not done:
            raise DataError("the data holds no samples")

    def _examples(self, data: Source, wanted: int | None) -> Iterator[tuple[Examples, Array | None]]:
        wanted = None if wanted is None else checked_count("the batch size", wanted, 1)
        source = open_source(data, self._layout, self._metadata, wanted, is_predicting=True)
        if isinstance(source, Stream):
            yield from ((Examples(batch, {}), None) for batch in source.whole_batches())
            return
        size, members = self._layout.batch_size(wanted, source.batch_size), source.members
        if source.lengths is None:
            selections = (members[at : at + size] for at in range(0, len(members), size))
            yield from ((examples, None) for examples in source.examples(selections))
            return
        order = np.lexsort((source.lengths[members], np.arange(len(members)) // (size * _SORTED_BATCHES)))
        starts = range(0, len(order), size)
        found = source.examples(members[order[at : at + size]] for at in starts)
        yield from zip(found, (order[at : at + size] for at in starts), strict=True)

    def _run(self, state: Buffers, arrays: Arrays) -> dict[str, Any]:
        count, size = self._layout.count(arrays), self._layout.fixed_batch_size
        if size is None or count in (0, size):
            results = self._session.fetch(state, arrays)
        else:
            parts = [
                self._session.fetch(state, self._layout.filled(piece)) for piece in self._layout.cut(arrays)
            ]
            results = {name: self._joined(name, [part[name] for part in parts], count) for name in parts[0]}
        return {name: results[inner] for name, inner in self._outputs.items()}

    def batch_axis(self, name: str, parts: list[Array], counts: list[int]) -> int | None:
        """Of a result, from what batches of so many samples gave."""
        sizes = list(zip(*(part.shape for part in parts), strict=False))
        axes = [axis for axis, found in enumerate(sizes) if list(found) == counts]
        return self._layout.axes.likeliest(self._outputs[name], axes)

    def _gathered(self, name: str, parts: list[Any], counts: list[int], order: Array) -> Any:
        """The batches' results as one. Zeros fill up those that are shorter, as for shorter texts."""
        if all(isinstance(part, list) for part in parts) and list(map(len, parts)) == counts:
            items = [item for part in parts for item in part]
            return [items[place] for place in order]
        are_arrays = all(isinstance(part, np.ndarray) for part in parts)
        if not are_arrays or (axis := self.batch_axis(name, parts, counts)) is None:
            if len(parts) == 1:
                return parts[0]
            raise DataError(f"the result {name!r} has no batch axis along which to join several batches")
        parts = [np.moveaxis(part, axis, 0) for part in parts]
        whole = np.zeros([len(order), *np.max([part.shape for part in parts], 0)[1:]], parts[0].dtype)
        for part, places in zip(parts, np.split(np.argsort(order), np.cumsum(counts)), strict=False):
            whole[(slice(None), *(slice(size) for size in part.shape[1:]))][places] = part
        return np.moveaxis(whole, 0, axis)

    def _joined(self, name: str, parts: list[Any], count: int) -> Any:
        """A result of the fixed batch size's runs, as one run on `count` samples would give it."""
        size = self._layout.fixed_batch_size
        if all(isinstance(part, list) and len(part) == size and isinstance(part[0], dict) for part in parts):
            return [item for part in parts for item in part][:count]  # A map for each sample.
        if all(isinstance(part, np.ndarray) and part.shape == parts[0].shape for part in parts):
            if (axis := self._layout.axes.of_output(name, parts[0].shape)) is not None:
                return np.concatenate(parts, axis).take(np.arange(count), axis)
            if size == 1 and name not in self._unsized:
                return np.stack(parts)
        shown = next(own for own, inner in self._outputs.items() if inner == name)
        raise DataError(
            f"the batch size is fixed at {size}, and the result {shown!r} has no batch axis along which to "
            f"join several runs; predict {size} at a time, not {count}"
        )


class _NoLoss(Objective):
    """That of a plain model, which takes no labels."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.class_loss = model, None

    def encode_labels(self, data: Mapping[str, Array]) -> dict[str, Array]:
        return dict(data)

    def check_labels(self, data: Mapping[str, Array]) -> None:
        pass
