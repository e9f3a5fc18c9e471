"""How much a batch counts among the steps of one update: as much as its loss was divided by."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.export.batch_axes import batch_of, lead_of
from onnx_poolgrad.export.losses.averaging import Averaging, Kind
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.bodies import replay
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.extraction import extract, named_values
from onnx_poolgrad.graph.names import settle_names
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.inference.forward_record import FORWARD_KEY, forward_with_weights

_MIXING_KEY = "onnx_poolgrad.mixes_samples"
"""Tells a host which cannot infer shapes that the loss of some batches does not give that of all."""


def loss_model(step: ir.Model) -> tuple[ir.Model, ir.Value]:
    """The inferred net and its loss, as they were before compiling if the step graph records that."""
    if FORWARD_KEY in step.metadata_props:
        record = forward_with_weights(step)
        model, loss = record.model, record.loss
    else:
        model = extract(step, [name_of(step.graph.outputs[0])])
        loss = model.graph.outputs[0]
    infer_model(model)
    return model, loss


def add_divisors(b: Builder, step: ir.Model, real: ir.DataType) -> tuple[list[ir.Value], bool]:
    """A scalar for each of the loss's means, and whether it is a mean at all.

    A loss of unknown kind is taken for a mean over the samples. Each batch of a sum counts as 1.
    """
    model, loss = loss_model(step)
    averaging, sources = Averaging(model, loss, *batch_of(model), real), named_values(step.graph)
    if not averaging.has_all_terms:
        step.metadata_props[_MIXING_KEY] = "true"
    if averaging.kind == Kind.MEAN:
        # Where a divisor needs the size of the net's result, the step's own forward pass gives that.
        own = [
            name_of(y) for y in model.graph.outputs if y is not loss and _is_inner(sources.get(name_of(y)))
        ]
        settle_names(model.graph)
        part = extract(model, list(map(name_of, averaging.divisors)), own)
        for domain, version in model.opset_imports.items():
            step.opset_imports.setdefault(domain, version)
        return replay(b, part.graph, [sources[name_of(x)] for x in part.graph.inputs]), True
    lead = lead_of(model)
    samples = b.cast(b.scalar(1 if lead is None else b.size(sources[lead[0]], lead[1])), real)
    return ([b.Min(samples, 1)], False) if averaging.kind == Kind.SUM else ([samples], True)


def _is_inner(value: ir.Value | None) -> bool:
    """An input or output of the step may have taken the name from the net's result."""
    return value is not None and not value.is_graph_input() and not value.is_graph_output()
