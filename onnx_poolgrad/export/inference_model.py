"""The plain model inside a step graph."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, warn
from onnx_poolgrad.export.lora.merging import merge_adapters, take_adapters_as_inputs
from onnx_poolgrad.export.losses.trained_outputs import note_losses
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.signature import Signature
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.nodes import describe
from onnx_poolgrad.inference.forward_record import ORIGINAL_KEY, original_with_weights
from onnx_poolgrad.rewrites.backends.catalogue import choose_backend, for_users_net
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.rewrites.pipeline import rewrite_in_place
from onnx_poolgrad.rewrites.read.blockers import blockers


def inference_model(
    step: ir.Model,
    engine: str = "onnxruntime",
    opset: int | None = None,
    merge: bool = True,
    variables: Collection[str] = (),
) -> ir.Model:
    """The net with the step graph's stored weights, and none of our operators.

    Without `merge`, the adapters are inputs, which do nothing by default. Given `variables`, those
    stored tensors are inputs instead, so that nothing is worked out from their present values.
    """
    record = original_with_weights(step)
    if not record.outputs:
        raise ModelError("the net gives only its loss; export it with --prediction to name its result")
    if merge:
        merge_adapters(record.model, step)
    results = [name_of(value) for value in record.model.graph.outputs[: len(record.outputs)]]
    model = extract(record.model, results, kept=record.inputs)
    model.graph.inputs[:] = [x for x in model.graph.inputs if not x.is_initializer() or x.name in variables]
    for value, name in zip(model.graph.outputs, record.outputs, strict=True):
        value.name = name
    Signature.read(step).restore(model)
    model.graph.inputs[:] = dict.fromkeys(model.graph.inputs)
    if not (merge or variables):
        take_adapters_as_inputs(model.graph)
    stated = [value.shape for value in model.graph.outputs]
    rewrite_in_place(model, for_users_net(choose_backend("standard", engine)), RewriteOptions(opset=opset))
    if ORIGINAL_KEY in step.metadata_props:  # Inference cannot confirm the lengths of the caches.
        for value, shape in zip(model.graph.outputs, stated, strict=True):
            value.shape = shape
    model.doc_string = step.doc_string
    model.metadata_props.clear()
    model.metadata_props.update({k: v for k, v in step.metadata_props.items() if not k.startswith(DOMAIN)})
    note_losses(step, model)
    return model


def warn_if_unshippable(forward: ir.Model) -> None:
    """Tells at export of a node that training may do without, but the inference model cannot."""
    if unknown := [node for node, has_conversion in blockers(forward) if not has_conversion]:
        warn(f"onnxruntime does not know {describe(unknown[0])}, so it will not load the inference model")
