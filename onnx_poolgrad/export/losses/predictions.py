"""Chooses the tensors that a loss judges."""

from __future__ import annotations

import re
from collections.abc import Iterable

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UsageError, some_names, warn
from onnx_poolgrad.export.losses.class_axes import is_layer
from onnx_poolgrad.export.losses.embeddings import preferred_embedding
from onnx_poolgrad.export.losses.options import WITH_LABELS, WITH_LOGITS, Loss, LossOptions
from onnx_poolgrad.export.losses.spelt_out import bare, strip
from onnx_poolgrad.export.losses.squashing import find_squashing
from onnx_poolgrad.export.patterns import near_names
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.matching import look_through, made_by, op
from onnx_poolgrad.graph.nodes import is_used
from onnx_poolgrad.graph.walking import item_inputs, upstream
from onnx_poolgrad.io.models.map_types import holds_maps

_SCORES_NAME = re.compile(r"logit|(?<![a-z])prob(?!e|lem)", re.IGNORECASE)


def find_predictions(model: ir.Model, options: LossOptions) -> list[ir.Value]:
    """One for each loss. With the model's own loss it is that, and with none all that gets a gradient."""
    graph, count = model.graph, len(options.losses)
    if options.loss_output is not None:
        return [_named(graph, options.loss_output, "--loss-output")]
    if options.predictions:
        return [_named(graph, name, "--prediction") for name in options.predictions]
    scores = map(scores_in, graph.outputs) if count else filter(is_float, graph.outputs)
    candidates = [value for value in dict.fromkeys(scores) if value is not None]
    if not candidates:
        raise ModelError("the model has no float output; name an inner tensor with --prediction")
    if not count:
        return list(dict.fromkeys(graph.outputs))
    if count == 1:
        return [_choose(options.losses[0], candidates)]
    if len(candidates) != count:
        raise UsageError(
            f"there are {count} losses, and the model's float outputs are "
            f"{some_names([value.name for value in candidates])}; give a --prediction for each loss"
        )
    return candidates


def judged_values(options: LossOptions, predictions: list[ir.Value]) -> list[ir.Value]:
    """What the losses read of the net: for those that take logits, what lies before a final squashing."""
    if not options.losses:
        return predictions
    pairs = zip(options.losses, predictions, strict=True)
    found = [(value, find_squashing(value) if loss in WITH_LOGITS else None) for loss, value in pairs]
    return [x for value, squashing in found for x in (squashing.sources if squashing else [value])]


def plain_net(graph: ir.Graph, options: LossOptions) -> tuple[list[str], dict[str, ir.Value]]:
    """The inference model's inputs and outputs: the model's, without what serves only its own loss."""
    outputs = {name_of(value): value for value in graph.outputs}
    if options.loss_output is None:
        return [name_of(value) for value in graph.inputs], outputs
    outputs |= {name: _named(graph, name, "--prediction") for name in options.predictions}
    outputs.pop(options.loss_output, None)
    if not outputs:
        warn(
            "the model gives only its loss, so there will be no inference model; "
            "name its result with --prediction"
        )
    read = set(upstream(outputs.values()))
    return [name_of(value) for value in graph.inputs if value in read or not is_used(value)], outputs


def class_predictions(
    options: LossOptions, predictions: list[ir.Value], outputs: Iterable[ir.Value]
) -> list[ir.Value]:
    """Those that have classes: all that are judged against labels, or else the first."""
    if options.loss_output is not None:
        named = [
            value
            for value in outputs
            if value.name in options.predictions or (is_float(value) and not options.predictions)
        ]
        if not named:
            raise UsageError("--classes needs the last layer's result; name it with --prediction")
        return named[:1]
    pairs = zip(options.losses, predictions, strict=False)
    return [value for loss, value in pairs if loss in WITH_LABELS] or list(filter(is_float, predictions))[:1]


def float_values(graph: ir.Graph) -> dict[str, ir.Value]:
    return {name: value for name, value in named_values(graph).items() if is_float(value)}


def is_float(value: ir.Value) -> bool:
    if value.dtype is None:
        return not holds_maps(value)
    return isinstance(value.type, ir.TensorType) and value.dtype.is_floating_point()


def _named(graph: ir.Graph, name: str, option: str) -> ir.Value:
    values = float_values(graph)
    if name not in values:
        raise UsageError(
            f"{option} {name!r} is no float tensor of the model; {near_names(str(name), values)}"
        )
    return values[name]


def scores_in(output: ir.Value) -> ir.Value | None:
    """A float output itself, or the tensor whose rows a classifier from skl2onnx gives as maps."""
    if node := made_by(look_through(output, ["Identity"]), "ZipMap", domain="ai.onnx.ml"):
        return node.inputs[0]
    return output if is_float(output) else None


def _choose(loss: Loss, candidates: list[ir.Value]) -> ir.Value:
    """The first float output, unless the graph shows that it is not what the loss takes."""
    candidates = [value for value in candidates if value.shape != []] or candidates
    chosen = candidates[0]
    if len(candidates) == 1 or loss == "contrastive":
        return preferred_embedding(candidates)
    origins = {value: _origin(value) for value in candidates}
    inner = _feeding_layers(origins)
    if loss in WITH_LOGITS and not is_called_scores(chosen):
        last = [value for value in candidates if value not in inner and "aux" not in name_of(value).lower()]
        shown = [value for value in last if is_called_scores(value) or _is_squashed_for(loss, value)]
        if chosen in inner and not shown and not _comes_from_a_layer(origins[chosen]):
            shown = [value for value in last if _comes_from_a_layer(origins[value])]
        rivals = {origins[value] for value in shown}
        if chosen in inner and len(rivals) == 1 and not _is_squashed_for(loss, chosen):
            chosen = shown[0]
        elif chosen in inner or (rivals and origins[chosen] not in rivals):
            raise UsageError(
                f"the model's float outputs are {some_names([value.name for value in candidates])}, and the "
                f"first may not hold its logits; name the one for {loss} with --prediction"
            )
    if any(origins[value] is not origins[chosen] and value not in inner for value in candidates):
        which = "the first, " * (chosen is candidates[0]) + repr(chosen.name)
        warn(
            f"the model has {len(candidates)} float outputs, and the loss judges only {which}; "
            "choose another with --prediction"
        )
    return chosen


def _origin(value: ir.Value) -> ir.Value:
    """The same for logits, their probabilities, and any view of these."""
    value = found.sources[0] if (found := find_squashing(value)) else value
    return bare(strip(op({*traits.RESHAPING, "Transpose"}, "x"), value))


def _feeding_layers(origins: dict[ir.Value, ir.Value]) -> set[ir.Value]:
    """The outputs, such as embeddings or attention weights, from which a further layer makes another."""
    layers = [node for y in upstream(origins, item_inputs) if (node := y.producer()) and is_layer(node)]
    read = set(upstream([x for layer in layers for x in item_inputs(layer)], item_inputs))
    return {value for value, origin in origins.items() if origin in read}


def is_called_scores(value: ir.Value) -> bool:
    return bool(_SCORES_NAME.search(name_of(value)))


def _is_squashed_for(loss: Loss, value: ir.Value) -> bool:
    return (found := find_squashing(value)) is not None and found.is_softmax == (loss in WITH_LABELS)


def _comes_from_a_layer(value: ir.Value) -> bool:
    terms = add.inputs if (add := made_by(bare(value), "Add")) else ()
    return any((node := x.producer()) and is_layer(node) for x in filter(None, (value, *terms)))
