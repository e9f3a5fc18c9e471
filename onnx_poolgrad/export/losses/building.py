"""The losses, as forward nodes. All are means, as PyTorch's are."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.reach import find_dependents
from onnx_poolgrad.autodiff.shared_sizes import trusted
from onnx_poolgrad.autodiff.training_modes import smoothed_cross_entropy
from onnx_poolgrad.errors import ModelError, UsageError
from onnx_poolgrad.export.losses.averaging import label_shares
from onnx_poolgrad.export.losses.axes import batch_axis, class_axis, label_axis
from onnx_poolgrad.export.losses.class_labels import IGNORED_PLACE, ClassLabels, Label, find_class_labels
from onnx_poolgrad.export.losses.class_weights import label_weights, positive_weights
from onnx_poolgrad.export.losses.contrastive import contrastive_loss
from onnx_poolgrad.export.losses.ctc import ALL_FRAMES, add_lengths, ctc_loss, note_labels, shifted
from onnx_poolgrad.export.losses.options import CROSS_ENTROPIES, WITH_LOGITS, Loss, LossFunction, LossOptions
from onnx_poolgrad.export.losses.predictions import is_float
from onnx_poolgrad.export.losses.squashing import find_squashing
from onnx_poolgrad.format.interface import LABELS, TARGET, Interface, name_of, public_dims
from onnx_poolgrad.format.loss_notes import UNPADDED, NextTokens, Probabilities, UnreadTarget, add_note
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.facts import Dim, dims_of, fact_of, shown_dims
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.graph.walking import downstream, upstream
from onnx_poolgrad.operators.guards import checked, shape_faults

_LENGTHS = "logit_lengths"
_LENGTHS_NAME = re.compile(r"(?<![a-z])len(gth)?s?$", re.IGNORECASE)
_MISFIT = "labels_do_not_fit"
_ALMOST_NOTHING = 1e-20


def add_loss(
    interface: Interface,
    options: LossOptions,
    predictions: Sequence[ir.Value],
    outputs: Sequence[ir.Value] = (),
) -> ir.Value:
    """Adds the losses and their data inputs, and returns their weighted sum. `outputs` are the net's."""
    b, given = WeightKeepingBuilder(interface.opset, "loss"), set(interface.graph.inputs)
    if options.loss_output is not None:
        total = _scalar(b, predictions[0], f"--loss-output {options.loss_output!r}")
    else:
        writer = _LossWriter(b, interface, options, outputs)
        parts = [writer.write(*pair) for pair in zip(options.losses, predictions, strict=True)]
        widest = max(parts, key=lambda part: dtype_of(part).bitwidth)
        parts = [b.cast_like(part, widest) for part in parts]
        for index, weight in enumerate(options.loss_weights or ()):
            parts[index] = parts[index] if weight == 1 else b.Mul(parts[index], float(weight))
        total = functools.reduce(b.Add, parts)
    interface.add_nodes(b)
    _drop_unread_targets(interface.model, total, given)
    return total


def _drop_unread_targets(model: ir.Model, loss: ir.Value, given: set[ir.Value]) -> None:
    graph, kept = model.graph, {*given, *upstream([loss])}
    for target in [x for x in graph.inputs if x not in kept and name_of(x).endswith(TARGET)]:
        readers = downstream(graph, [target])
        graph.remove([node for node in graph if node.outputs[0] in readers], safe=True)
        graph.inputs.remove(target)
        add_note(model, UnreadTarget(name_of(target)))


class _LossWriter:
    def __init__(
        self, b: Builder, interface: Interface, options: LossOptions, outputs: Sequence[ir.Value]
    ) -> None:
        self._b, self._interface, self._options, self._outputs = b, interface, options, outputs
        self._inputs: dict[str, ir.Value] = {}
        self._data = [value for value in interface.graph.inputs if not value.is_initializer()]

    def write(self, loss: Loss, output: ir.Value) -> ir.Value:
        if (dims := matching_dims(self._interface, output)) is None:
            raise ModelError(
                f"the rank of the output {output.name!r} is unknown; declare its shape in the model"
            )
        b = self._b
        if loss == "contrastive":
            return contrastive_loss(b, self._interface, self._data, output)
        if (squashing := find_squashing(output) if loss in WITH_LOGITS else None) is None:
            scores = b.widened(output)
        else:
            scores = b.shaped_like(squashing.build(b, loss == "bce"), output)
        if not isinstance(loss, str):
            return _users_loss(b, loss, scores, self._target(output, scores, dims))
        if loss == "bce":
            return b.ReduceMean(self._bce(output, scores, dims), keepdims=0)
        if loss in _ELEMENTWISE:
            return b.ReduceMean(_ELEMENTWISE[loss](b, scores, self._target(output, scores, dims)), keepdims=0)
        if loss != "cross-entropy" and len(dims) != 3:
            raise ModelError(
                f"{loss} needs the shape [batch, time, classes], but {output.name!r} has rank {len(dims)}"
            )
        batch = batch_axis(self._data, output)
        axis = class_axis(self._interface.graph, loss, output, squashing, batch, self._options.class_axis)
        if loss == "cross-entropy":
            own = find_class_labels([output, *(squashing.sources if squashing else ())], dims[axis])
            return self._classes(output, scores, dims, axis, own)
        order = [*sorted({0, 1, 2} - {axis}, key=lambda other: (other != batch, other)), axis]
        scores, dims = b.transpose(scores, order), [dims[place] for place in order]
        return (self._ctc if loss == "ctc" else self._next_token)(output, scores, dims)

    def _name(self, output: ir.Value, kind: str) -> str:
        return f"{name_of(output)}_{kind}" if self._options.is_list else kind

    def _input(self, output: ir.Value, kind: str, dims: Sequence[Dim]) -> ir.Value:
        """Two losses on one prediction share it."""
        if (name := self._name(output, kind)) not in self._inputs:
            dtype = dtype_of(output) if kind == TARGET else ir.DataType.INT64
            self._inputs[name] = self._interface.add_input(name, dtype, dims)
        return self._inputs[name]

    def _target(self, output: ir.Value, scores: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        b, target = self._b, self._input(output, TARGET, dims)
        # Broadcasting would hide a target of another shape.
        faults = shape_faults(b, name_of(target), target, b.sizes(scores))
        fitting = checked(b, b.cast_like(target, scores), faults, "target_does_not_fit")
        fitted = b.Reshape(fitting, b.shape(scores), allowzero=1 if b.opset >= 14 else None)
        return trusted(b.shaped_like(fitted, scores))

    def _bce(self, output: ir.Value, logits: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        b, options, target = self._b, self._options, self._target(output, logits, dims)
        add_note(self._interface.model, Probabilities(self._name(output, TARGET)))
        # In a list of losses, numbers for the classes of a cross-entropy are not for these.
        is_shared = options.class_weights != "balanced" and any(x in CROSS_ENTROPIES for x in options.losses)
        if options.class_weights is None or is_shared:
            return b.Sub(b.Softplus(logits), b.Mul(logits, target))
        axis = label_axis(self._interface.graph, output, batch_axis(self._data, output), options.class_axis)
        sizes = [size if place == axis else 1 for place, size in enumerate(dims)]
        given = self._input(output, TARGET, dims)
        weights = positive_weights(b, self._interface, options.class_weights, given, sizes, logits)
        yes = b.Mul(b.Mul(target, weights), b.Softplus(b.Neg(logits)))
        return b.Add(b.Mul(b.Sub(1, target), b.Softplus(logits)), yes)

    def _weights(self, labels: ir.Value, classes: Dim, like: ir.Value) -> ir.Value | None:
        if (given := self._options.class_weights) is None:
            return None
        return label_weights(self._b, self._interface, given, labels, classes, like)

    def _classes(
        self, output: ir.Value, scores: ir.Value, dims: Sequence[Dim], axis: int, own: list[Label] | None
    ) -> ir.Value:
        b, rank, ignored = self._b, len(dims), self._options.ignored
        given = labels = self._input(output, LABELS, [*dims[:axis], *dims[axis + 1 :]])
        if own is not None:
            add_note(self._interface.model, note := ClassLabels(name_of(given), own, ignored))
            if not note.are_strings:
                labels, ignored = note.places(b, given), IGNORED_PLACE
        weights = self._weights(given, dims[axis], scores)
        if axis == 1:
            return self._cross_entropy(scores, labels, ignored, weights)
        scores = b.transpose(scores, [*range(axis), *range(axis + 1, rank), axis])
        return self._by_rows(scores, given, labels, ignored, weights)

    def _next_token(self, output: ir.Value, scores: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        """Moves the labels, since a slice of the logits would be a copy of the step's largest tensor."""
        b, ignored = self._b, self._options.ignored
        given = self._input(output, LABELS, dims[:2])
        add_note(self._interface.model, NextTokens(name_of(given), ignored))
        labels = shifted(b, given, 1, True, ignored)
        if (mask := _attention_mask(self._data)) is not None:
            labels = _without_padding(b, labels, mask, ignored)
        return self._by_rows(scores, given, labels, ignored, self._weights(given, dims[2], scores))

    def _ctc(self, output: ir.Value, scores: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        b, ignored, model = self._b, self._options.ignored, self._interface.model
        labels = self._input(output, LABELS, [dims[0], None])
        if (name := self._name(output, _LENGTHS)) not in self._inputs:
            self._inputs[name] = add_lengths(self._interface, name)
        frames = self._inputs[name]
        note_labels(model, name_of(labels), name, dims_of(scores), ignored)
        if (own := _own_lengths(self._outputs)) is not None:
            frames = b.Where(b.Equal(frames, ALL_FRAMES), b.cast(own, ir.DataType.INT64), frames)
        faults = shape_faults(b, name_of(labels), labels, [b.size(scores, 0), b.size(labels, 1)])
        return ctc_loss(b, scores, checked(b, labels, faults, _MISFIT), frames, ignored)

    def _by_rows(
        self, scores: ir.Value, given: ir.Value, labels: ir.Value, ignored: int, weights: ir.Value | None
    ) -> ir.Value:
        b = self._b
        *others, classes = b.sizes(scores)
        faults = shape_faults(b, name_of(given), given, others)
        return self._cross_entropy(
            b.reshape(scores, [-1, classes]), b.Reshape(labels, [-1]), ignored, weights, faults
        )

    def _cross_entropy(
        self,
        scores: ir.Value,
        labels: ir.Value,
        ignored: int,
        weights: ir.Value | None,
        faults: Sequence[ir.Value] = (),
    ) -> ir.Value:
        b, options = self._b, self._options
        is_alone = len(options.losses) == 1
        settings = {"reduction": "mean" if is_alone else "sum", "ignore_index": ignored}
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
        count = b.ReduceSum(label_shares(b, labels, weights, ignored, dtype_of(scores)), keepdims=0)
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
        raise UsageError(f"{name} has the shape {shown_dims(dims or ())}, but a loss is a scalar")
    value = b.widened(value)
    return value if dims == [] else b.Reshape(value, b.vector([]))


def matching_dims(interface: Interface, output: ir.Value) -> list[Dim] | None:
    """The sizes of a new input that is shaped as `output`.

    Files often call the height of both image and result "height", even where the two differ.
    """
    if (dims := public_dims(output)) is None:
        return None
    taken = {dim for value in interface.graph.inputs for dim in dims_of(value)}
    pairs = enumerate(zip(dims, dims_of(output), strict=True))
    return [inferred if axis > 0 and named in taken else named for axis, (named, inferred) in pairs]


def _without_padding(b: Builder, labels: ir.Value, mask: ir.Value, ignored: int) -> ir.Value:
    """Padding neither predicts nor is predicted, so its side does not matter."""
    time, scope = b.size(labels, 1), b.scope
    # The mask may cover the past too, or leave out tokens that the net puts in front.
    mask = b.Slice(b.Pad(b.cast(mask, ir.DataType.INT64), [0, time, 0, 0], 1), [-time], [2**31], [1])
    counts = b.Greater(b.Mul(mask, shifted(b, mask, 1, True, 0)), 0)
    b.scope = f"{scope}/{UNPADDED}"
    labels = b.Where(counts, labels, ignored)
    b.scope = scope
    return labels


def _attention_mask(data: Sequence[ir.Value]) -> ir.Value | None:
    """That of the tokens which are predicted, by the names that Hugging Face gives."""
    named = {name_of(value): value for value in data}
    has_encoder = any(name.startswith(("decoder_", "encoder_")) for name in named)
    mask = named.get("decoder_attention_mask" if has_encoder else "attention_mask")
    return mask if mask is not None and len(dims_of(mask)) == 2 and not is_float(mask) else None


def _own_lengths(outputs: Sequence[ir.Value]) -> ir.Value | None:
    """A speech model that shortens time often tells how many frames it gives for each row."""
    found = [
        y for y in outputs if _LENGTHS_NAME.search(name_of(y)) and len(dims_of(y)) == 1 and not is_float(y)
    ]
    return found[0] if len(found) == 1 else None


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
}
