"""The forward model that a step graph carries in its metadata, without its weights.

Lowering leaves no way back from a step graph's own nodes to the net that they train. So the net is noted
beforehand, in inference mode, and takes its weights from the step graph's inputs of the same names.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import DataError, ModelError
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.format.metadata import decode_model, encode_model, json_entry
from onnx_poolgrad.format.roles import shipped_tensor
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.nodes import model_nodes
from onnx_poolgrad.graph.tidying import import_used_domains, tidy
from onnx_poolgrad.inference.eval_patch import drop_eval_patch, read_by_eval_patch
from onnx_poolgrad.inference.mode import mend_early_record, set_inference_mode

FORWARD_KEY = "onnx_poolgrad.forward"
ORIGINAL_KEY = "onnx_poolgrad.original"
"""A language model with its own inputs and outputs, where the step graph trains a simpler net."""
_UNFED = "onnx_poolgrad.unfed"
_IS_SETTLED = "noise_is_settled"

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
    model: ir.Model,
    inputs: Sequence[str],
    outputs: Mapping[str, ir.Value],
    loss: ir.Value | None,
    noise: str | None = "keep",
    key: str = FORWARD_KEY,
    unfed: Sequence[str] = (),
) -> None:
    """Notes the forward part of an inferred model whose weights are inputs with defaults."""
    results = [*outputs.values(), *([] if loss is None else [loss])]
    forward = extract(
        model, [*(value.name or "" for value in results), *read_by_eval_patch(model)], kept=inputs
    )
    forward.graph.outputs[:] = forward.graph.outputs[: len(results)]
    set_inference_mode(forward, noise)
    if key == FORWARD_KEY:
        drop_eval_patch(model)
    tidy(forward)
    import_used_domains(forward)
    for value in forward.graph.inputs:
        forward.graph.initializers.pop(value.name or "", None)
    parts: list[ir.Model | ir.Graph | ir.Node] = [forward, forward.graph, *model_nodes(forward)]
    for described in parts:
        described.doc_string = None
        described.metadata_props.clear()
    encoded = encode_model(forward)
    record = {"inputs": list(inputs), "outputs": list(outputs), "model": encoded, _IS_SETTLED: True}
    model.metadata_props[key] = json.dumps(record | ({"unfed": list(unfed)} if unfed else {}))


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


def forward_with_weights(step: ir.Model, key: str = FORWARD_KEY) -> ForwardRecord:
    """The recorded net, which shares the step graph's stored tensors."""
    if key not in step.metadata_props:
        raise ModelError(
            "the graph does not record its forward model; "
            "those from `onnx-poolgrad export` and `onnx-poolgrad rewrite --checkpoint` do"
        )
    with json_entry(step.metadata_props, key) as fields:
        forward = decode_model(fields["model"])
        record = ForwardRecord(forward, list(fields["inputs"]), list(fields["outputs"]))
        forward.meta[_UNFED] = list(fields.get("unfed", ()))
    sources = {value.name: value for value in (*step.graph.inputs, *step.graph.initializers.values())}
    for value in forward.graph.inputs:
        if key == ORIGINAL_KEY and value.name in record.inputs:
            continue
        if (source := sources.get(value.name)) is None:
            raise ModelError(
                f"the step graph has lost its input {value.name!r}, which its forward model needs"
            )
        if source.is_initializer():
            value.const_value = shipped_tensor(step.graph, name_of(source))
            forward.graph.register_initializer(value)
    if not fields.get(_IS_SETTLED):
        mend_early_record(forward)
    return record


def original_with_weights(step: ir.Model) -> ForwardRecord:
    """The recorded net with the inputs and outputs of the user's file."""
    return forward_with_weights(step, ORIGINAL_KEY if ORIGINAL_KEY in step.metadata_props else FORWARD_KEY)


def idle_inputs(forward: ir.Model, data: Mapping[str, Any]) -> set[str]:
    """The empty caches and the like in a batch, which the user's file takes and its recorded net does not."""
    names = data.keys() & forward.meta.get(_UNFED, ())
    for name in (name for name in sorted(names) if np.any(data[name])):
        raise DataError(
            f"the step graph reads each text from its start, so it takes no {name!r}; leave that out"
        )
    return set(names)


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
