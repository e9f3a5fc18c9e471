"""What becomes of the adapters in the inference model."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UsageError
from onnx_poolgrad.export.layers import stored_source
from onnx_poolgrad.export.lora import A_SUFFIX, B_SUFFIX, LORA_KEY
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.graph.editing import take_over
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import required_inputs, tensor_of
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.graph.walking import uses_past

_Factors = tuple[int, ir.TensorProtocol, ir.TensorProtocol]
"""The first output that an adapter changes, and its A and B."""


def adapter_tensors(graph: ir.Graph) -> list[ir.Value]:
    """Raises if there are none."""
    if found := [x for name, x in graph.initializers.items() if name.endswith((A_SUFFIX, B_SUFFIX))]:
        return found
    raise UsageError("the graph has no adapters; export it with --lora")


def merge_adapters(forward: ir.Model, step: ir.Model) -> None:
    """Moves the adapters of a step graph's recorded net into its weights, each computed when it is read."""
    stored = forward.graph.initializers
    with json_entry(step.metadata_props, LORA_KEY) as noted:
        entries = [
            (name, float(entry["scale"]), int(entry["axis"]), dict(entry.get("parts", {name: 0})))
            for name, entry in noted.items()
        ]
    for name, scale, axis, parts in entries:
        if any(
            x not in stored for x in (name, *(part + end for part in parts for end in (A_SUFFIX, B_SUFFIX)))
        ):
            raise ModelError(f"the step graph has lost {name!r} or its adapter")
        for addition, _ in uses_past(
            stored[min(parts) + B_SUFFIX].uses(), lambda node, _: node.op_type != "Add"
        ):
            _pass_over(addition)
        weight = tensor_of(stored[name])
        factors = [
            (start, tensor_of(stored[part + A_SUFFIX]), tensor_of(stored[part + B_SUFFIX]))
            for part, start in parts.items()
        ]
        merged = functools.partial(_merged, weight, factors, scale, axis)
        stored[name].const_value = ir.LazyTensor(
            merged, weight.dtype, ir.Shape(weight.shape.numpy()), name=name
        )
    remove_unused(forward.graph)


def take_adapters_as_inputs(graph: ir.Graph) -> None:
    """Their defaults are zeros, so that a run without them is that of the model as it was."""
    for value in adapter_tensors(graph):
        zeros = np.zeros(tensor_of(value).shape.numpy(), tensor_of(value).dtype.numpy())
        value.const_value = ir.tensor(zeros, name=value.name)
        if not value.is_graph_input():  # The file may have had adapters as inputs already.
            graph.inputs.append(value)


def _pass_over(addition: ir.Node) -> None:
    plain, (total,) = required_inputs(addition, 1)[0], addition.outputs
    if stored_source(plain) is None:
        take_over(total, plain)
    else:
        total.replace_all_uses_with(plain)


def _merged(
    weight: ir.TensorProtocol, adapters: Sequence[_Factors], scale: float, axis: int
) -> ir.TensorProtocol:
    wide = np.float64 if weight.dtype == ir.DataType.DOUBLE else np.float32
    total: Array = weight.numpy().astype(wide)
    for start, a, b in adapters:
        second: Array = b.numpy().astype(wide)
        change = np.tensordot(scale * second.reshape(second.shape[:2]), a.numpy().astype(wide), 1)
        np.moveaxis(total, axis, 0)[start : start + len(change)] += change
    return ir.tensor(np.ascontiguousarray(total, weight.dtype.numpy()))
