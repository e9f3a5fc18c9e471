"""The losses, as forward nodes. All are means, as PyTorch's are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.reach import find_dependents
from onnx_poolgrad.autodiff.shared_sizes import trusted
from onnx_poolgrad.autodiff.training_modes import smoothed_cross_entropy
from onnx_poolgrad.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.errors import ModelError, UsageError, warn
from onnx_poolgrad.graph.facts import Dim, fact_of
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.operators.guards import checked, shape_faults
from onnx_poolgrad.training.averaging import label_shares
from onnx_poolgrad.training.ctc import ctc_loss, note_labels
from onnx_poolgrad.training.interface import LABELS, TARGET, Interface, name_of, public_dims
from onnx_poolgrad.training.loss_options import WITH_LABELS, Loss, LossFunction, LossOptions

_APPLIED_BY_LOSS = dict.fromkeys(WITH_LABELS, "Softmax") | {"bce": "Sigmoid"}
_REARRANGING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_MISFIT = "labels_do_not_fit"
_ALMOST_NOTHING = 1e-20


def add_loss(interface: Interface, options: LossOptions, predictions: Sequence[ir.Value]) -> ir.Value:
    """Adds the losses and their data inputs, and returns their weighted sum."""
    b = WeightKeepingBuilder(interface.opset, "loss")
    if options.output is not None:
        total = _scalar(b, predictions[0], f"--loss-output {options.output!r}")
    else:
        writer = _LossWriter(b, interface, options)
        parts = [writer.write(*pair) for pair in zip(options.losses, predictions, strict=True)]
        widest = max(parts, key=lambda part: dtype_of(part).bitwidth)
        parts = [b.cast_like(part, widest) for part in parts]
        for index, weight in enumerate(() if options.weights is None else options.weights):
            parts[index] = parts[index] if weight == 1 else b.Mul(parts[index], float(weight))
        total = functools.reduce(b.Add, parts)
    interface.add_nodes(b)
    return total


class _LossWriter:
    def __init__(self, b: Builder, interface: Interface, options: LossOptions) -> None:
        self._b, self._interface, self._options = b, interface, options
        self._inputs: dict[str, ir.Value] = {}

    def write(self, loss: Loss, output: ir.Value) -> ir.Value:
        if (dims := matching_dims(self._interface, output)) is None:
            raise ModelError(
                f"the rank of the output {output.name!r} is unknown; declare its shape in the model"
            )
        b = self._b
        scores = b.cast(output, b.accumulator_type(output))
        if not isinstance(loss, str):
            return _users_loss(b, loss, scores, self._target(output, scores, dims))
        _warn_if_applied_twice(loss, output)
        if loss in _ELEMENTWISE:
            return b.ReduceMean(_ELEMENTWISE[loss](b, scores, self._target(output, scores, dims)), keepdims=0)
        if loss == "cross-entropy":
            return self._classes(output, scores, dims)
        if len(dims) != 3:
            raise ModelError(
                f"{loss} needs the shape [batch, time, classes], but {output.name!r} has rank {len(dims)}"
            )
        return (self._ctc if loss == "ctc" else self._next_token)(output, scores, dims)

    def _input(self, output: ir.Value, kind: str, dims: Sequence[Dim]) -> ir.Value:
        """Two losses on one prediction share it."""
        name = f"{name_of(output)}_{kind}" if self._options.is_list else kind
        if name not in self._inputs:
            dtype = ir.DataType.INT64 if kind == LABELS else dtype_of(output)
            self._inputs[name] = self._interface.add_input(name, dtype, dims)
        return self._inputs[name]

    def _target(self, output: ir.Value, scores: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        b, target = self._b, self._input(output, TARGET, dims)
        # The reshape fails a target that is larger than the output, where broadcasting would hide it.
        shape, literal = b.shape(output), 1 if b.opset >= 14 else None
        fitted = b.Reshape(b.Expand(b.cast_like(target, scores), shape), shape, allowzero=literal)
        return trusted(b.shaped_like(fitted, scores))

    def _classes(self, output: ir.Value, scores: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        b, rank = self._b, len(dims)
        axis = _class_axis(self._interface.graph, self._options, output, dims)
        _check_classes(self._options, output, dims[axis], axis)
        labels = self._input(output, LABELS, [*dims[:axis], *dims[axis + 1 :]])
        if axis == 1:
            return self._cross_entropy(scores, labels)
        if axis != rank - 1:
            scores = b.Transpose(scores, perm=[*range(axis), *range(axis + 1, rank), axis])
        return self._by_rows(scores, labels, labels)

    def _next_token(self, output: ir.Value, scores: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        """Moves the labels, since a slice of the logits would be a copy of the step's largest tensor."""
        b = self._b
        _check_classes(self._options, output, dims[2], 2)
        labels = self._input(output, LABELS, dims[:2])
        padded = b.Pad(labels, [0, 0, 0, 1], self._options.ignored)
        return self._by_rows(scores, labels, b.Slice(padded, [1], [2**31], [1]))

    def _ctc(self, output: ir.Value, scores: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        b, ignored, model = self._b, self._options.ignored, self._interface.model
        labels = self._input(output, LABELS, [dims[0], None])
        note_labels(model, name_of(labels), output, ignored)
        faults = shape_faults(b, name_of(labels), labels, [b.size(scores, 0), b.size(labels, 1)])
        return ctc_loss(b, scores, checked(b, labels, faults, _MISFIT), ignored)

    def _by_rows(self, scores: ir.Value, given: ir.Value, labels: ir.Value) -> ir.Value:
        b = self._b
        *others, classes = b.sizes(scores)
        faults = shape_faults(b, name_of(given), given, others)
        return self._cross_entropy(b.reshape(scores, [-1, classes]), b.Reshape(labels, [-1]), faults)

    def _cross_entropy(self, scores: ir.Value, labels: ir.Value, faults: Sequence[ir.Value] = ()) -> ir.Value:
        b, options = self._b, self._options
        weights = None if options.class_weights is None else b.constant_like(options.class_weights, scores)
        is_alone = len(options.losses) == 1
        settings = {"reduction": "mean" if is_alone else "sum", "ignore_index": options.ignored}
        fitting = checked(b, labels, faults, _MISFIT)
        if options.label_smoothing:
            value = smoothed_cross_entropy(
                b, scores, fitting, weights, float(options.label_smoothing), **settings
            )
        else:
            value = b.SoftmaxCrossEntropyLoss(scores, fitting, weights, **settings)
        if is_alone:
            return value
        # A head for which a batch has no labels adds 0, where a mean would make the whole loss NaN.
        count = b.ReduceSum(label_shares(b, labels, weights, options.ignored, dtype_of(scores)), keepdims=0)
        return b.Div(value, b.Max(count, _ALMOST_NOTHING))


def _users_loss(b: Builder, function: LossFunction, scores: ir.Value, target: ir.Value) -> ir.Value:
    name = f"the loss function {getattr(function, '__name__', type(function).__name__)}"
    try:
        value = function(b, scores, target)
    except (AttributeError, TypeError) as fault:  # as from one of PyTorch's losses
        raise UsageError(f"{name} failed on (builder, prediction, target): {fault}") from fault
    name = f"the result of {name}"
    if not isinstance(value, ir.Value):
        raise UsageError(
            f"{name} is a {type(value).__name__}; build it with the first argument, as in b.ReduceMean(x)"
        )
    if value not in find_dependents(b.nodes, [scores]):
        raise UsageError(f"{name} passes no gradient to the prediction")
    return _scalar(b, value, name)


def _scalar(b: Builder, value: ir.Value, name: str) -> ir.Value:
    dims = fact_of(value).dims
    if any(size != 1 for size in dims or ()):
        shown = ", ".join(str(size) if isinstance(size, int) else "?" for size in dims or ())
        raise UsageError(f"{name} has the shape [{shown}], but a loss is a scalar")
    value = b.cast(value, b.accumulator_type(value))
    return value if dims == [] else b.Reshape(value, b.vector([]))


def matching_dims(interface: Interface, output: ir.Value) -> list[Dim] | None:
    """The sizes of a new input that is shaped as `output`.

    Files often call the height of both image and result "height", even where the two differ.
    """
    if (dims := public_dims(output)) is None:
        return None
    taken = {dim for value in interface.graph.inputs for dim in fact_of(value).dims or ()}
    pairs = enumerate(zip(dims, fact_of(output).dims or (), strict=True))
    return [inferred if axis > 0 and named in taken else named for axis, (named, inferred) in pairs]


def _class_axis(graph: ir.Graph, options: LossOptions, output: ir.Value, dims: Sequence[Dim]) -> int:
    """By default 1, as in PyTorch; but the last axis where the shapes show that 1 is time."""
    rank = len(dims)
    if rank < 2:
        raise ModelError(
            f"cross-entropy needs the shape [batch, classes, ...], but {output.name!r} has rank {rank}"
        )
    if options.class_axis is not None:
        if not -rank <= options.class_axis < rank:
            raise UsageError(f"the class axis is {options.class_axis}, but {output.name!r} has rank {rank}")
        return options.class_axis % rank
    inferred = fact_of(output).dims or ()
    if rank == 2 or (not isinstance(inferred[1], int) and isinstance(inferred[-1], int)):
        return rank - 1
    data = [value for value in graph.inputs if not value.is_initializer()]
    is_time = any(list(fact_of(value).dims or ())[:2] == list(inferred[:2]) for value in data)
    if is_time and _ends_in_a_dense_layer(output):
        warn(
            f"{output.name!r} looks like [batch, time, classes], but its sizes are fixed, so axis 1 is "
            "taken for the classes; say which it is with --class-axis"
        )
    return 1


def _ends_in_a_dense_layer(output: ir.Value) -> bool:
    node = output.producer()
    sources = (
        [value.producer() for value in node.inputs if value] if node and node.op_type == "Add" else [node]
    )
    return any(source is not None and source.op_type == "MatMul" for source in sources)


def _squared_error(b: Builder, output: ir.Value, target: ir.Value) -> ir.Value:
    error = b.Sub(output, target)
    return b.Mul(error, error)


def _huber(b: Builder, output: ir.Value, target: ir.Value) -> ir.Value:
    error = b.Sub(output, target)
    slope = b.Min(b.Max(error, -1), 1)
    return b.Mul(slope, b.Sub(error, b.Mul(slope, 0.5)))


# Each gives the loss of every element.
_ELEMENTWISE: dict[str, Callable[[Builder, ir.Value, ir.Value], ir.Value]] = {
    "mse": _squared_error,
    "l1": lambda b, output, target: b.Abs(b.Sub(output, target)),
    "huber": _huber,
    "bce": lambda b, logits, target: b.Sub(b.Softplus(logits), b.Mul(logits, target)),
}


def _check_classes(options: LossOptions, output: ir.Value, classes: Dim, axis: int) -> None:
    if classes == 1:
        warn(f"{output.name!r} has one class on axis {axis}, so its cross-entropy is always 0; try bce")
    if (
        options.class_weights is not None
        and isinstance(classes, int)
        and len(options.class_weights) != classes
    ):
        raise UsageError(f"{len(options.class_weights)} class weights were given for {classes} classes")


def _warn_if_applied_twice(loss: str, output: ir.Value) -> None:
    node = output.producer()
    while node is not None and node.op_type in _REARRANGING and (source := node.inputs[0]) is not None:
        node = source.producer()
    if node is not None and node.op_type == _APPLIED_BY_LOSS.get(loss):
        warn(
            f"the model ends in {node.op_type}, which {loss} applies again, so it will learn poorly; "
            f"put the loss on its input, with --prediction {node.inputs[0] and node.inputs[0].name!r}"
        )
