"""Chooses the tensors that a loss judges."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnx_poolgrad.builder import Builder
from onnx_poolgrad.errors import ModelError, UsageError, some_names, warn
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.nodes import attributes, is_used, required_inputs, subgraphs
from onnx_poolgrad.model_io.map_types import holds_maps
from onnx_poolgrad.training.interface import name_of
from onnx_poolgrad.training.loss_options import WITH_LABELS, LossOptions
from onnx_poolgrad.training.patterns import near_names


def find_predictions(model: ir.Model, options: LossOptions) -> list[ir.Value]:
    """One for each loss. With the model's own loss it is that, and with none all that gets a gradient."""
    graph, count = model.graph, len(options.losses)
    if options.output is not None:
        return [_named(graph, options.output, "--loss-output")]
    if options.predictions:
        return [_named(graph, name, "--prediction") for name in options.predictions]
    candidates = [value for value in dict.fromkeys(graph.outputs) if is_float(value)]
    if not candidates:
        if options.losses == ["cross-entropy"] and (logits := _classifier_logits(model)) is not None:
            return [logits]
        raise ModelError("the model has no float output; name an inner tensor with --prediction")
    if not count:
        return list(dict.fromkeys(graph.outputs))
    if count > 1 and len(candidates) != count:
        raise UsageError(
            f"there are {count} losses, and the model's float outputs are "
            f"{some_names([value.name for value in candidates])}; give a --prediction for each loss"
        )
    if len(candidates) > count:
        warn(
            f"the model has {len(candidates)} float outputs, and the loss judges only the first, "
            f"{candidates[0].name!r}; choose one with --prediction"
        )
    return candidates[:count]


def plain_net(graph: ir.Graph, options: LossOptions) -> tuple[list[str], dict[str, ir.Value]]:
    """The inference model's inputs and outputs: the model's, without what serves only its own loss."""
    outputs = {name_of(value): value for value in graph.outputs}
    if options.output is None:
        return [name_of(value) for value in graph.inputs], outputs
    outputs |= {name: _named(graph, name, "--prediction") for name in options.predictions}
    outputs.pop(options.output, None)
    if not outputs:
        warn(
            "the model gives only its loss, so there will be no inference model; "
            "name its result with --prediction"
        )
    read = _read_for(graph, outputs.values())
    return [name_of(value) for value in graph.inputs if value in read or not is_used(value)], outputs


def class_predictions(
    options: LossOptions, predictions: list[ir.Value], outputs: Iterable[ir.Value]
) -> list[ir.Value]:
    """Those that have classes: all that are judged against labels, or else the first."""
    if options.output is not None:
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


def _read_for(graph: ir.Graph, results: Iterable[ir.Value]) -> set[ir.Value | None]:
    read: set[ir.Value | None] = set(results)
    for node in reversed(graph):
        if not read.isdisjoint(node.outputs):
            inner = (nested for body in subgraphs(node) for nested in body.all_nodes())
            read.update(value for reader in (node, *inner) for value in reader.inputs)
    return read


def _classifier_logits(model: ir.Model) -> ir.Value | None:
    """What a classifier from skl2onnx makes its probabilities from, which it gives only as maps."""
    zipping = next((node for node in model.graph if node.op_type == "ZipMap"), None)
    if zipping is None:
        return None
    given = attributes(zipping)
    classes = list(given.get("classlabels_int64s") or given.get("classlabels_strings") or ())
    if classes != list(range(len(classes))):
        warn(f"each label in the data must be the place of its class in {classes[:20]}, counted from 0")
    node = required_inputs(zipping, 1)[0].producer()
    while node is not None and node.op_type in ("Cast", "Identity"):
        node = required_inputs(node, 1)[0].producer()
    if node is not None and node.op_type == "Softmax":
        return node.inputs[0]
    # Two classes are [1 - sigmoid(x), sigmoid(x)], which is the softmax of [0, x].
    if node is not None and node.op_type == "Concat" and len(node.inputs) == 2:
        sigmoid = required_inputs(node, 2)[1].producer()
        if sigmoid is not None and sigmoid.op_type == "Sigmoid":
            b = Builder(model.opset_imports[""], "logits")
            logits = b.Pad(sigmoid.inputs[0], [0, 1, 0, 0])
            model.graph.extend(b.nodes)
            return logits
    return None
