"""What the trainer must know of a graph's loss."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import DataError, ModelError
from onnx_poolgrad.export.batch_axes import batch_of
from onnx_poolgrad.export.losses.averaging import Averaging, Kind
from onnx_poolgrad.export.losses.class_axes import last_layers_axis
from onnx_poolgrad.export.losses.class_labels import ClassLabels
from onnx_poolgrad.export.losses.ctc import CtcLabels
from onnx_poolgrad.export.recipe.shares import loss_model
from onnx_poolgrad.format.interface import LABELS, TARGET, name_of
from onnx_poolgrad.format.loss_notes import UNPADDED, Pairs, Probabilities, read_notes
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import dims_of, fact_of
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.matching import look_through, made_by
from onnx_poolgrad.graph.names import settle_names
from onnx_poolgrad.graph.nodes import attributes, optional_input, required_inputs
from onnx_poolgrad.graph.walking import item_inputs, upstream
from onnx_poolgrad.operators.guards import is_guard
from onnx_poolgrad.runtime.opening import to_array
from onnx_poolgrad.runtime.sessions import Buffers, Session

_KEEPING_VALUES = traits.VIEWS | {"Cast", "GatherElements", "Pad", "Slice", "Transpose"}


class Objective:
    def __init__(self, step: ir.Model, state: list[str]) -> None:
        self._state = state
        self.model, loss = loss_model(step)
        self.loss = name_of(loss)
        self.averaging = Averaging(self.model, loss, *batch_of(self.model))
        class_losses = [node for node in self.model.graph if node.op_type in traits.CLASS_LOSSES]
        node = _source(loss).producer()
        self.class_loss = _unsmoothed(self.model, node) if node and node in class_losses else None
        """The loss's node, if the loss is a cross-entropy and nothing more."""
        settle_names(self.model.graph)
        self.label_ranges = list(map(_label_range, class_losses))
        self._ctc_labels = read_notes(step.metadata_props, CtcLabels)
        self._class_labels = read_notes(step.metadata_props, ClassLabels)
        self._probabilities = read_notes(step.metadata_props, Probabilities)
        self.pairs = next(iter(read_notes(step.metadata_props, Pairs)), None)
        """If the loss is contrastive."""

    @functools.cached_property
    def is_per_pixel(self) -> bool:
        """Whether the loss is a cross-entropy whose labels are masks."""
        return self.class_loss is not None and any(
            name_of(x) == LABELS and len(dims_of(x)) > 2 for x in self.model.graph.inputs
        )

    @functools.cached_property
    def binary_logits(self) -> ir.Value | None:
        """If the loss is bce and nothing more."""
        if [note.name for note in self._probabilities] != [TARGET]:
            return None
        values = upstream([self.model.graph.outputs[-1]], item_inputs)
        (logits,) = required_inputs(next(filter(None, (made_by(y, "Softplus") for y in values))), 1)
        return look_through(logits, ["Neg"])

    @functools.cached_property
    def mask_logits(self) -> tuple[ir.Value, int] | None:
        """Those logits if they are masks, and the axis of their channels."""
        if (logits := self.binary_logits) is None or len(dims_of(logits)) < 4:
            return None
        return logits, last_layers_axis(self.model.graph, logits) or 1

    @property
    def is_mean(self) -> bool:
        """A loss of unknown kind is taken for a mean over the samples."""
        return self.averaging.kind != Kind.SUM

    def divisors(
        self, state: Buffers, batch: Mapping[str, Array], samples: int, is_needed: bool
    ) -> list[float]:
        """What the loss divided by; all are 0 for a batch that has no loss.

        The net runs for this only if that `is_needed`, and else the number of samples stands in.
        """
        is_counted = samples and self.averaging.kind == Kind.MEAN
        if not is_counted or (not is_needed and (self._has_a_label(batch) or self._weighing.reads_state)):
            return [float(samples if self.is_mean else samples > 0)] * max(len(self.averaging.divisors), 1)
        results = self._weighing.run(state, batch)
        return [to_array(results[name_of(value)]).item() for value in self.averaging.divisors]

    def encode_labels(self, data: Mapping[str, Array]) -> dict[str, Array]:
        """Turns the names of classes into their places."""
        named = (noted for noted in self._class_labels if noted.name in data)
        return {**data, **{noted.name: noted.encode(data[noted.name]) for noted in named}}

    def places(self, name: str, labels: Array) -> Array:
        """The places among the classes of those of a batch's labels that count."""
        for noted in self._class_labels:
            if noted.name == name and not noted.are_strings:
                return np.nonzero(labels.reshape(-1, 1) == noted.classes)[1]
        ignored = next(ignored for own, _, ignored in self.label_ranges if own == name)
        return np.extract(labels != ignored, labels)

    def check_labels(self, data: Mapping[str, Array]) -> None:
        """The graph itself would take -1 for the last class."""
        for noted in self._ctc_labels:
            noted.check(data)
        notes: list[ClassLabels | Probabilities] = [*self._class_labels, *self._probabilities]
        for note in notes:
            if note.name in data:
                note.check(data[note.name])
        for name, classes, ignored in self.label_ranges:
            if name not in data:
                continue
            if classes == 1:
                raise ModelError(
                    "the graph has one class, so its loss is always 0; export it with --loss bce"
                )
            given = data[name]
            wrong = given[(given != ignored) & ((given < 0) | (given >= (classes or np.inf)))]
            if wrong.size:
                expected = f"from 0 to {classes - 1}" if classes else "of at least 0"
                others = "" if ignored is None else f", or {ignored} to ignore one"
                raise DataError(f"{name!r} holds {wrong[0]}; the graph expects labels {expected}{others}")

    def _has_a_label(self, batch: Mapping[str, Array]) -> bool:
        """Tells the usual batch without a session: one label counts, and no class has a weight."""
        name, ignored = self._plain_labels
        return (
            name in batch
            and batch[name].size > 0
            and (batch[name].item(0) != ignored or bool((batch[name] != ignored).any()))
        )

    @functools.cached_property
    def _plain_labels(self) -> tuple[str, int | None]:
        if (node := self.class_loss) is None or optional_input(node, 2) is not None:
            return "", None
        return name_of(required_inputs(node, 2)[1]), attributes(node).get("ignore_index")

    @functools.cached_property
    def _weighing(self) -> Session:
        return Session.of_forward(self.model, list(map(name_of, self.averaging.divisors)), self._state, 1)


def _label_range(loss: ir.Node) -> tuple[str, int | None, int | None]:
    """The labels' input, the number of classes if it is known, and the label that is ignored."""
    scores, labels = required_inputs(loss, 2)
    counts = [*(fact_of(scores).dims or ())[1:2], *(fact_of(optional_input(loss, 2)).dims or ())]
    classes = next((count for count in counts if isinstance(count, int)), None)
    return name_of(_source(labels)), classes, attributes(loss).get("ignore_index")


def _unsmoothed(model: ir.Model, loss: ir.Node) -> ir.Node:
    """A loss whose input ranks the classes as the net does, which smoothing with class weights may not."""
    scores, labels = required_inputs(loss, 2)
    for op_type in ("Add", "Mul", "LogSoftmax"):
        if (node := scores.producer()) is None or node.op_type != op_type:
            return loss
        (scores,) = required_inputs(node, 1)
    b = Builder(model.opset_imports[""], "unsmoothed")
    b.multi("SoftmaxCrossEntropyLoss", scores, labels, outputs=1, **attributes(loss))
    model.graph.extend(b.nodes)
    return b.nodes[-1]


def _source(value: ir.Value) -> ir.Value:
    while node := value.producer():
        is_masked = node.op_type == "Where" and UNPADDED in (node.name or "")
        if not (is_masked or node.op_type in _KEEPING_VALUES or is_guard(node)):
            break
        value = required_inputs(node, 1 + is_masked)[-1]
    return value
