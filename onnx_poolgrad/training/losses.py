"""The losses, as forward nodes. All are means, as PyTorch's are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral

import onnx_ir as ir

from onnx_poolgrad.autodiff.shared_sizes import trusted
from onnx_poolgrad.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.choices import LOSSES
from onnx_poolgrad.errors import ModelError, UsageError, warn
from onnx_poolgrad.graph.facts import Dim, fact_of
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.operators.guards import checked, shape_faults
from onnx_poolgrad.training.interface import LABELS, TARGET, Interface, public_dims

_IGNORED_BY_DEFAULT = -100
_APPLIED_BY_LOSS = {"cross-entropy": "Softmax", "bce": "Sigmoid"}
_REARRANGING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class Loss:
    name: str = "cross-entropy"
    class_weights: Sequence[float] | None = None
    ignore_index: int | None = None
    class_axis: int | None = None

    def __post_init__(self) -> None:
        if self.name not in LOSSES:
            raise UsageError(f"unknown loss {self.name!r}; choose one of {', '.join(LOSSES)}")
        if self.name != "cross-entropy" and not (self.class_weights is None and self.ignore_index is None):
            raise UsageError(f"class weights and an ignored index need cross-entropy, not {self.name}")
        if self.class_axis is not None and (
            self.name != "cross-entropy" or not isinstance(self.class_axis, Integral)
        ):
            raise UsageError(f"the class axis is {self.class_axis!r}, expected an integer, and cross-entropy")
        if self.class_weights is not None and not all(0 <= w < math.inf for w in self.class_weights):
            raise UsageError("class weights must be finite and not negative")
        index = self.ignore_index
        if index is not None and not (isinstance(index, Integral) and abs(int(index)) < 2**63):
            raise UsageError(f"the ignored index is {index!r}, expected a 64-bit integer")


def add_loss(interface: Interface, loss: Loss, output: ir.Value) -> ir.Value:
    """Adds the loss and its data input."""
    _warn_if_applied_twice(loss, output)
    b = WeightKeepingBuilder(interface.opset, "loss")
    if (dims := matching_dims(interface, output)) is None:
        raise ModelError(f"the rank of the output {output.name!r} is unknown; declare its shape in the model")
    scores = b.cast(output, b.accumulator_type(output))
    if loss.name == "cross-entropy":
        axis = _class_axis(interface.graph, loss, output, dims)
        _check_classes(loss, output, dims[axis], axis)
        labels = interface.add_input(LABELS, ir.DataType.INT64, [*dims[:axis], *dims[axis + 1 :]])
        value = _cross_entropy(b, loss, scores, labels, axis)
    else:
        target = interface.add_input(TARGET, dtype_of(output), dims)
        # The reshape fails a target that is larger than the output, where broadcasting would hide it.
        shape, literal = b.shape(output), 1 if b.opset >= 14 else None
        fitted = b.Reshape(b.Expand(b.cast_like(target, scores), shape), shape, allowzero=literal)
        terms = _ELEMENTWISE[loss.name](b, scores, trusted(b.shaped_like(fitted, scores)))
        value = b.ReduceMean(terms, keepdims=0)
    interface.add_nodes(b)
    return value


def matching_dims(interface: Interface, output: ir.Value) -> list[Dim] | None:
    """The sizes of a new input that is shaped as `output`.

    Files often call the height of both image and result "height", even where the two differ.
    """
    if (dims := public_dims(output)) is None:
        return None
    taken = {dim for value in interface.graph.inputs for dim in fact_of(value).dims or ()}
    pairs = enumerate(zip(dims, fact_of(output).dims or (), strict=True))
    return [inferred if axis > 0 and named in taken else named for axis, (named, inferred) in pairs]


def _class_axis(graph: ir.Graph, loss: Loss, output: ir.Value, dims: Sequence[Dim]) -> int:
    """By default 1, as in PyTorch; but the last axis where the shapes show that 1 is time."""
    rank = len(dims)
    if rank < 2:
        raise ModelError(
            f"cross-entropy needs the shape [batch, classes, ...], but {output.name!r} has rank {rank}"
        )
    if loss.class_axis is not None:
        if not -rank <= loss.class_axis < rank:
            raise UsageError(f"the class axis is {loss.class_axis}, but {output.name!r} has rank {rank}")
        return loss.class_axis % rank
    inferred = fact_of(output).dims or ()
    if rank == 2 or (not isinstance(inferred[1], int) and isinstance(inferred[-1], int)):
        return rank - 1
    data = [value for value in graph.inputs if not value.is_initializer()]
    is_time = any(list(fact_of(value).dims or ())[:2] == list(inferred[:2]) for value in data)
    if is_time and _ends_in_a_dense_layer(output):
        warn(
            f"{output.name!r} looks like [batch, time, classes], but its sizes are fixed, so axis 1 is "
            "taken for "
            "the classes; say which it is with --class-axis"
        )
    return 1


def _ends_in_a_dense_layer(output: ir.Value) -> bool:
    node = output.producer()
    sources = (
        [value.producer() for value in node.inputs if value] if node and node.op_type == "Add" else [node]
    )
    return any(source is not None and source.op_type == "MatMul" for source in sources)


def _cross_entropy(b: Builder, loss: Loss, scores: ir.Value, labels: ir.Value, axis: int) -> ir.Value:
    if axis != 1:
        rank, classes = len(b.sizes(scores)), b.size(scores, axis)
        if axis != rank - 1:
            scores = b.Transpose(scores, perm=[*range(axis), *range(axis + 1, rank), axis])
        labels = checked(
            b, labels, shape_faults(b, LABELS, labels, b.sizes(scores)[:-1]), "labels_do_not_fit"
        )
        scores, labels = b.reshape(scores, [-1, classes]), b.Reshape(labels, [-1])
    weights = None if loss.class_weights is None else b.constant_like(loss.class_weights, scores)
    ignored = _IGNORED_BY_DEFAULT if loss.ignore_index is None else loss.ignore_index
    return b.SoftmaxCrossEntropyLoss(scores, labels, weights, reduction="mean", ignore_index=ignored)


def _squared_error(b: Builder, output: ir.Value, target: ir.Value) -> ir.Value:
    error = b.Sub(output, target)
    return b.Mul(error, error)


# Each gives the loss of every element.
_ELEMENTWISE: dict[str, Callable[[Builder, ir.Value, ir.Value], ir.Value]] = {
    "mse": _squared_error,
    "l1": lambda b, output, target: b.Abs(b.Sub(output, target)),
    "bce": lambda b, logits, target: b.Sub(b.Softplus(logits), b.Mul(logits, target)),
}


def _check_classes(loss: Loss, output: ir.Value, classes: Dim, axis: int) -> None:
    if classes == 1:
        warn(f"{output.name!r} has one class on axis {axis}, so its cross-entropy is always 0; try bce")
    if loss.class_weights is not None and isinstance(classes, int) and len(loss.class_weights) != classes:
        raise UsageError(f"{len(loss.class_weights)} class weights were given for {classes} classes")


def _warn_if_applied_twice(loss: Loss, output: ir.Value) -> None:
    node = output.producer()
    while node is not None and node.op_type in _REARRANGING and (source := node.inputs[0]) is not None:
        node = source.producer()
    if node is not None and node.op_type == _APPLIED_BY_LOSS.get(loss.name):
        warn(
            f"the model ends in {node.op_type}, which {loss.name} applies again, so it will learn poorly; "
            f"put the loss on its input, with --prediction {node.inputs[0] and node.inputs[0].name!r}"
        )
