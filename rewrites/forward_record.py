"""The forward model that a step graph carries in its metadata, without its weights.

Lowering leaves no way back from a step graph's own nodes to the net that they train. So the net is noted
beforehand, in inference mode, and takes its weights from the step graph's inputs of the same names.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnx_poolgrad.builder import Builder
from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.editing import Refusals, Replacement, Rule, expand
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.nodes import attributes, model_nodes, op_key, output_is_used
from onnx_poolgrad.graph.tidying import import_used_domains, tidy
from onnx_poolgrad.schemas import GRAD_SUFFIX, MICROSOFT

FORWARD_KEY = "onnx_poolgrad.forward"

# How onnxruntime-training names the values inside its loss blocks.
_LOSS_BLOCK_VALUE = re.compile(r"onnx::.+::\d+")


@dataclass(frozen=True)
class ForwardRecord:
    model: ir.Model
    """Gives the net's outputs and then, if one was added, the loss."""
    inputs: list[str]
    """The net's data inputs."""
    outputs: list[str]
    """The names that the net's outputs had."""

    @property
    def loss(self) -> ir.Value:
        """The loss that was added, or else the net's own, which is its first output."""
        results = self.model.graph.outputs
        return results[-1 if len(results) > len(self.outputs) else 0]


def record_forward(
    model: ir.Model, inputs: Sequence[str], outputs: Mapping[str, ir.Value], loss: ir.Value | None
) -> None:
    """Notes the forward part of an inferred model whose weights are inputs with defaults."""
    results = [*outputs.values(), *([] if loss is None else [loss])]
    forward = extract(model, [value.name or "" for value in results], kept=inputs)
    expand(forward.graph, forward.opset_imports[""], _inference_rule, Refusals())
    tidy(forward)
    import_used_domains(forward)
    for value in forward.graph.inputs:
        forward.graph.initializers.pop(value.name or "", None)
    parts: list[ir.Model | ir.Graph | ir.Node] = [forward, forward.graph, *model_nodes(forward)]
    for described in parts:
        described.doc_string = None
        described.metadata_props.clear()
    encoded = base64.b64encode(ir.serde.serialize_model(forward).SerializeToString()).decode()
    record = {"inputs": list(inputs), "outputs": list(outputs), "model": encoded}
    model.metadata_props[FORWARD_KEY] = json.dumps(record)


def record_generated_forward(model: ir.Model) -> None:
    """Notes the net inside another tool's training graph, if the graph holds the weights that it trains."""
    graph = model.graph
    outputs = {value.name for value in graph.outputs}
    trained = [value for value in graph.inputs if f"{value.name}{GRAD_SUFFIX}" in outputs]
    if FORWARD_KEY in model.metadata_props or not any(value.is_initializer() for value in trained):
        return
    loss = graph.outputs[0]
    if predictions := _loss_operands(loss):
        net = extract(model, list(predictions)).graph
        inputs = [value.name or "" for value in net.inputs if not value.is_initializer()]
        record_forward(model, inputs, predictions, loss)


def forward_with_weights(step: ir.Model) -> ForwardRecord:
    """The recorded net, which shares the step graph's stored tensors."""
    if (text := step.metadata_props.get(FORWARD_KEY)) is None:
        raise ModelError(
            "the graph does not record its forward model; "
            "those from `onnx-poolgrad export` and `onnx-poolgrad rewrite --checkpoint` do"
        )
    try:
        fields = json.loads(text)
        forward = ir.serde.deserialize_model(onnx.ModelProto.FromString(base64.b64decode(fields["model"])))
        record = ForwardRecord(forward, list(fields["inputs"]), list(fields["outputs"]))
    except Exception as fault:  # the three decoders share no narrower base
        raise ModelError(f"the step graph's metadata entry {FORWARD_KEY} is damaged") from fault
    sources = {value.name: value for value in (*step.graph.inputs, *step.graph.initializers.values())}
    for value in forward.graph.inputs:
        if (source := sources.get(value.name)) is None:
            raise ModelError(
                f"the step graph has lost its input {value.name!r}, which its forward model needs"
            )
        if source.is_initializer():
            value.const_value = source.const_value
            forward.graph.register_initializer(value)
    return record


def _loss_operands(loss: ir.Value) -> dict[str, ir.Value]:
    """The computed values that enter the loss block, in the order in which the losses are written."""
    found: dict[str, ir.Value] = {}
    pending, seen = [loss], set()
    while pending:
        node = (value := pending.pop()).producer()
        if node is None or node.op_type == "Constant" or value in seen:
            continue
        seen.add(value)
        if node.op_type == "SoftmaxCrossEntropyLoss" or _LOSS_BLOCK_VALUE.fullmatch(value.name or ""):
            pending.extend(source for source in reversed(node.inputs) if source is not None)
        elif value is not loss:
            found[value.name or ""] = value
    return found


def _inference_rule(node: ir.Node) -> Rule | None:
    return _INFERENCE_RULES.get(op_key(node))


def _batch_norm(b: Builder, node: ir.Node) -> Replacement | None:
    given = attributes(node)
    uses_batch = given.get("training_mode", node.domain == MICROSOFT)
    is_stored = all(value is not None and value.is_initializer() for value in node.inputs[3:])
    if not uses_batch or not is_stored:
        return None
    y = b.BatchNormalization(*node.inputs, epsilon=given.get("epsilon"), momentum=given.get("momentum"))
    statistics = [value if output_is_used(node, i) else None for i, value in enumerate(node.inputs[3:], 1)]
    return [y, *statistics]


def _dropout(b: Builder, node: ir.Node) -> Replacement | None:
    if not output_is_used(node, 1):
        return [node.inputs[0]]
    return b.multi("Dropout", node.inputs[0], outputs=2) if len(node.inputs) > 1 else None


def _max_pool(b: Builder, node: ir.Node) -> Replacement | None:
    """Indices, even unused, put onnxruntime on a slower path."""
    if len(node.outputs) == 1 or output_is_used(node, 1):
        return None
    return b.MaxPool(node.inputs[0], **attributes(node))


_INFERENCE_RULES: dict[tuple[str, str], Rule] = {
    ("", "BatchNormalization"): _batch_norm,
    ("", "Dropout"): _dropout,
    ("", "MaxPool"): _max_pool,
    (MICROSOFT, "BatchNormInternal"): _batch_norm,
}
