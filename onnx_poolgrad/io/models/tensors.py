"""Finds and replaces a model's tensors, wherever they are stored."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping

import onnx_ir as ir

from onnx_poolgrad.graph.nodes import all_graphs

Tensor = ir.TensorProtocol


def lazy_like(like: Tensor, read: Callable[[], Tensor]) -> Tensor:
    """A tensor with the description of `like`, whose contents are read anew at each use."""
    return ir.LazyTensor(
        read,
        like.dtype,
        ir.Shape(like.shape.numpy(), frozen=True),
        name=like.name,
        doc_string=like.doc_string,
        metadata_props=dict(like.metadata_props),
    )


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
