"""Leaves to the CPU the last nodes of a classifier that names its classes. XLA has no strings or maps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.graph.walking import all_inputs, upstream
from onnx_poolgrad.io.models.map_types import holds_maps
from onnx_poolgrad.runtime.opening import open_session

Ending = Callable[[dict[str, Any]], dict[str, Any]]


def _is_foreign(value: ir.Value) -> bool:
    maker = value.producer()
    return (
        value.dtype == ir.DataType.STRING
        or holds_maps(value)
        or (maker is not None and maker.op_type == "ZipMap")
    )


def take_ending(model: ir.Model) -> Ending:
    """The model then gives the numbers that those nodes read. Returns what makes its old outputs of them."""
    graph = model.graph
    if not (ends := list(filter(_is_foreign, graph.outputs))):
        return lambda results: results
    infer_model(model)
    found = upstream(ends, lambda node: all_inputs(node) if any(map(_is_foreign, node.outputs)) else ())
    cuts = [x for x in found if not _is_foreign(x) and not x.is_initializer()]
    names, wanted, read = (list(map(name_of, values)) for values in (ends, graph.outputs, cuts))
    session = open_session(extract(model, names, [name_of(x) for x in cuts if not x.is_graph_input()]))
    graph.outputs[:] = list(dict.fromkeys([*(y for y in graph.outputs if y not in ends), *cuts]))
    remove_unused(graph)

    def ending(results: dict[str, Any]) -> dict[str, Any]:
        results |= zip(names, session.run(names, {name: results[name] for name in read}), strict=True)
        return {name: results[name] for name in wanted}

    return ending
