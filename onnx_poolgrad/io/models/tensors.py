"""Finds and replaces a model's tensors, wherever they are stored."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph.nodes import all_graphs

Tensor = ir.TensorProtocol


def description_of(tensor: Tensor) -> dict[str, Any]:
    """All but its contents, as the keywords that onnx-ir's tensor classes take."""
    return {
        "dtype": tensor.dtype,
        "shape": ir.Shape(tensor.shape.numpy(), frozen=True),
        "name": tensor.name,
        "doc_string": tensor.doc_string,
        "metadata_props": dict(tensor.metadata_props),
    }


def in_memory(tensor: Tensor) -> Tensor:
    return ir.serde.deserialize_tensor(ir.serde.serialize_tensor(tensor))


def map_tensors(model: ir.Model, replace: Callable[[Tensor], Tensor]) -> None:
    """Visits initializers and tensor attributes, in subgraphs and functions too."""
    roots = (model.graph, *(function.graph for function in model.functions.values()))
    for graph in (graph for root in roots for graph in all_graphs(root)):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value)
        for node in graph:
            _map_attributes(node.attributes, replace)
    for function in model.functions.values():
        _map_attributes(function.attributes, replace)


def tensors(model: ir.Model) -> list[Tensor]:
    """Each tensor once for every place that holds it."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(model, note)
    return found


def _map_attributes(attributes: MutableMapping[str, ir.Attr], replace: Callable[[Tensor], Tensor]) -> None:
    for name, old in list(attributes.items()):
        if old.is_ref():
            continue
        if old.type == ir.AttributeType.TENSOR and (new := replace(old.value)) is not old.value:
            attributes[name] = ir.AttrTensor(name, new, old.doc_string)
        elif old.type == ir.AttributeType.TENSORS:
            attributes[name] = ir.AttrTensors(name, [replace(item) for item in old.value], old.doc_string)
