"""What a model's outputs mean, and the nodes that bring them into one form."""

from __future__ import annotations

import argparse
import json
import math
from dataclasses import dataclass

import onnx_ir as ir

from onnx_poolgrad.data.classes import recorded_names
from onnx_poolgrad.data.images.folder import ImageFolder
from onnx_poolgrad.data.stored import StoredArrays, StoredData
from onnx_poolgrad.data.tables.columns import Columns
from onnx_poolgrad.errors import UnsupportedError, UsageError, some_names
from onnx_poolgrad.export.losses.axes import batch_axis, class_axis, label_axis
from onnx_poolgrad.export.losses.class_labels import Label, find_class_labels
from onnx_poolgrad.export.losses.embeddings import feature_axis, mean_pooled, preferred_embedding
from onnx_poolgrad.export.losses.predictions import scores_in
from onnx_poolgrad.export.losses.squashing import find_squashing
from onnx_poolgrad.export.losses.trained_outputs import NUMBERS, read_losses
from onnx_poolgrad.format.interface import LABELS, Interface, name_of
from onnx_poolgrad.format.keys import CLASS_NAMES_KEY
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import dims_of, is_float
from onnx_poolgrad.graph.nodes import describe
from onnx_poolgrad.io.arrays import outline_of

CHOICE, YES_OR_NO = "cross-entropy", "bce"


@dataclass(frozen=True)
class Head:
    """One result, with the batch first. For a classifier it holds probabilities, with the classes second."""

    output: str
    title: str
    loss: str
    """CHOICE, YES_OR_NO for each of several labels, or NUMBERS."""
    names: list[str]
    """Of the classes or the columns, as far as they are known."""
    own_labels: list[Label] | None = None
    """What stands for each class in arrays of labels, if not its place."""
    is_guess: bool = False
    columns: list[int] | None = None
    """Among several losses, the places of its own label columns."""

    def name(self, place: int) -> str:
        return self.names[place] if 0 <= place < len(self.names) else str(place)


def settle_heads(model: ir.Model, options: argparse.Namespace, data: StoredData) -> list[Head]:
    """Makes them the only outputs of an inferred model."""
    for node in model.graph:
        if node.op_type in ("SVMClassifier", "TreeEnsembleClassifier"):
            raise UnsupportedError(f"predict takes nets and linear models, not {describe(node)}")
    outputs = {name_of(y): scores for y in model.graph.outputs if (scores := scores_in(y)) is not None}
    if not outputs or options.prediction not in (None, *outputs):
        raise UsageError(f"--prediction must be among the model's float outputs: {some_names(list(outputs))}")
    metadata, columns = model.metadata_props, Columns.read(model.metadata_props)
    recorded = {name: loss for name, loss in read_losses(model).items() if name in outputs}
    names = [options.prediction] if options.prediction else list(recorded) or [_likeliest(outputs)]
    interface, heads = Interface(model), []
    shares = _label_places(outputs, recorded, len(columns.label)) if len(recorded) > 1 else {}
    b = Builder(interface.opset, "predict")
    for name in names:
        output = outputs[name]
        is_other = bool(recorded) and name not in recorded
        known = options.loss or recorded.get(name) or (NUMBERS if is_other else None)
        loss = known or _shown_loss(model, output, columns, data)
        result, loss, own = _result(b, model.graph, output, loss, options.class_axis)
        classes = list(map(str, own or ())) or recorded_names(metadata)
        title, titles = name, classes if loss != NUMBERS else [] if is_other else columns.label
        if len(recorded) > 1:
            labels = [columns.label[place] for place in shares.get(name, ())]
            title = labels[0] if len(labels) == 1 else name
            titles = columns.classes.get(title, list(map(str, own or ()))) if loss == CHOICE else labels
        elif own:
            metadata[CLASS_NAMES_KEY] = json.dumps(classes)
        is_guess = not known and loss == NUMBERS and not columns.task and len(dims_of(output)) == 2
        result = interface.add_output(interface.unused_name("answers"), result)
        heads.append(Head(name_of(result), title, loss, titles, own, is_guess, shares.get(name)))
    interface.add_nodes(b)
    model.graph.outputs[:] = model.graph.outputs[-len(heads) :]
    model.graph.sort()
    return heads


def _label_places(outputs: dict[str, ir.Value], losses: dict[str, str], count: int) -> dict[str, list[int]]:
    """The losses take the label columns in turn."""
    shares, start = {}, 0
    for name, loss in losses.items():
        width = (
            1 if loss == CHOICE else math.prod(x for x in dims_of(outputs[name])[1:] if isinstance(x, int))
        )
        shares[name], start = list(range(start, start + width)), start + width
    return shares if start == count else {}


def _likeliest(outputs: dict[str, ir.Value]) -> str:
    scores = [name for name, y in outputs.items() if "logit" in name.lower() or find_squashing(y)]
    embedding = preferred_embedding(list(outputs.values()))
    return scores[0] if scores else next(name for name, y in outputs.items() if y is embedding)


def _shown_loss(model: ir.Model, output: ir.Value, columns: Columns, data: StoredData) -> str:
    """For a model that does not record its loss."""
    squashing, sizes = find_squashing(output), dims_of(output)[1:]
    is_single = all(size == 1 for size in sizes) or (len(sizes) == 3 and 1 in (sizes[0], sizes[2]))
    if columns.task in ("labels", "numbers"):
        return YES_OR_NO if columns.task == "labels" else NUMBERS
    if squashing and squashing.is_softmax:
        return CHOICE
    if isinstance(data, ImageFolder) and list(sizes) == [len(data.files)] and not is_single:
        model.metadata_props.setdefault(CLASS_NAMES_KEY, json.dumps(sorted(data.files)))
    if recorded_names(model.metadata_props):
        return YES_OR_NO if is_single else CHOICE
    if isinstance(data, StoredArrays) and LABELS in data.arrays and not is_single:
        labels = outline_of(data.arrays, LABELS)
        return CHOICE if labels.dtype.kind != "f" and labels.ndim == len(sizes) else NUMBERS
    return NUMBERS


def _result(
    b: Builder, graph: ir.Graph, output: ir.Value, loss: str, axis: int | None
) -> tuple[ir.Value, str, list[Label] | None]:
    """The tensor, its kind of head, and the model's own names for its classes."""
    data = [value for value in graph.inputs if not value.is_initializer()]
    rank, batch = len(dims_of(output)), batch_axis(data, output)
    if loss not in (CHOICE, YES_OR_NO):
        is_text = rank == 3 and not any(map(is_float, data)) and not isinstance(dims_of(output)[1], int)
        if loss == "contrastive" or is_text:
            return mean_pooled(b, output, feature_axis(graph, output)), NUMBERS, None
        return _leading(b, b.widened(output), [batch], rank), NUMBERS, None
    squashing = find_squashing(output)
    logits = b.shaped_like(squashing.build(b, loss == YES_OR_NO), output) if squashing else b.widened(output)
    if loss == CHOICE:
        axis = class_axis(graph, loss, output, squashing, batch, axis)
        own = find_class_labels([output, *(squashing.sources if squashing else ())], dims_of(output)[axis])
        return b.Softmax(_leading(b, logits, [batch, axis], rank), axis=1), loss, own
    is_mask = rank == 3 and axis is None and len(dims_of(data[0])) == 4
    axis = None if is_mask else label_axis(graph, output, batch, axis)
    if axis is not None and dims_of(output)[axis] != 1:
        return b.Sigmoid(_leading(b, logits, [batch, axis], rank)), loss, None
    # One output chooses between two classes.
    ones = [place for place, size in enumerate(dims_of(output)) if size == 1 and place != batch]
    logits = _leading(b, logits, [batch, ones[0]], rank) if ones else b.Unsqueeze(logits, [1])
    return b.Sigmoid(b.Concat(b.Neg(logits), logits, axis=1)), CHOICE, None


def _leading(b: Builder, x: ir.Value, axes: list[int], rank: int) -> ir.Value:
    return b.transpose(x, [*axes, *(axis for axis in range(rank) if axis not in axes)]) if rank else x
