"""Chooses the tensors that a loss judges."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.builder import Builder
from onnx_poolgrad.errors import ModelError, UsageError, warn
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.nodes import attributes, required_inputs
from onnx_poolgrad.model_io.map_types import holds_maps
from onnx_poolgrad.training.patterns import near_names


def find_predictions(model: ir.Model, loss: str, named: str | None) -> list[ir.Value]:
    graph = model.graph
    if named is not None:
        values = float_values(graph)
        if named not in values:
            raise UsageError(
                f"--prediction {named!r} is no float tensor of the model; {near_names(named, values)}"
            )
        return [values[named]]
    candidates = [value for value in dict.fromkeys(graph.outputs) if is_float(value)]
    if not candidates:
        if loss == "cross-entropy" and (logits := _classifier_logits(model)) is not None:
            return [logits]
        raise ModelError("the model has no float output; name an inner tensor with --prediction")
    if loss == "none":
        return list(dict.fromkeys(graph.outputs))
    if len(candidates) > 1:
        warn(
            f"the model has {len(candidates)} float outputs, and the loss judges only the first, "
            f"{candidates[0].name!r}; choose one with --prediction"
        )
    return candidates[:1]


def float_values(graph: ir.Graph) -> dict[str, ir.Value]:
    return {name: value for name, value in named_values(graph).items() if is_float(value)}


def is_float(value: ir.Value) -> bool:
    if value.dtype is None:
        return not holds_maps(value)
    return isinstance(value.type, ir.TensorType) and value.dtype.is_floating_point()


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
