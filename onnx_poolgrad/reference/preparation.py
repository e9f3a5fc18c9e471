"""Turns a model into the plain form that the evaluator runs: no functions, and no gradient that lacks X."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.domains import DOMAIN, DOMAIN_VERSION, MICROSOFT, PYTHON_DOMAIN
from onnx_poolgrad.graph.matching import look_through, made_by
from onnx_poolgrad.graph.nodes import attributes, model_nodes, required_inputs, subgraphs
from onnx_poolgrad.graph.window import Window
from onnx_poolgrad.operators.registry import SCHEMAS

_INPUT_COUNTS = {"AveragePoolGrad": 1, "MaxPoolGrad": 2}


def prepare(model: ir.Model) -> None:
    # Our operators' functions are a fallback for other runtimes, and one of the things being judged.
    for domain, name, overload in list(model.functions):
        if domain == PYTHON_DOMAIN or (domain == DOMAIN and name in SCHEMAS):
            del model.functions[domain, name, overload]
    for node in model_nodes(model):
        if node.domain == PYTHON_DOMAIN:
            node.domain, node.overload = DOMAIN, ""
    _align_opsets(model)
    # Inlining changes the names that link a gradient to its forward node, so follow them first.
    for body in (model.graph, *model.functions.values()):
        for node, forward_nodes in _unbound_gradients(list(body)):
            _bind(node, _linked_inputs(node, forward_nodes))
    if model.functions:
        InlinePass()(model)
        model.functions.clear()  # onnx would load those that nothing calls, and without our operators.
    for node, forward_nodes in _unbound_gradients(list(model.graph)):
        _bind_by_any_means(node, forward_nodes)
    model.graph.sort()


def _align_opsets(model: ir.Model) -> None:
    """One version of each domain, under one name, for the model and all its functions."""
    bodies = [model.opset_imports, *(function.opset_imports for function in model.functions.values())]
    versions = {DOMAIN: DOMAIN_VERSION, MICROSOFT: 1}
    for imports in reversed(bodies):
        versions |= {"" if domain == "ai.onnx" else domain: version for domain, version in imports.items()}
    for imports in bodies:
        imports.clear()
        imports.update(versions)


def _unbound_gradients(
    nodes: Sequence[ir.Node], outer: Sequence[ir.Node] = ()
) -> Iterator[tuple[ir.Node, list[ir.Node]]]:
    """The pooling gradients that lack X, each with the AveragePool nodes in its scope."""
    pools = [*outer, *(node for node in nodes if (node.domain, node.op_type) == ("", "AveragePool"))]
    for node in nodes:
        if node.domain in ("", MICROSOFT) and len(node.inputs) == _INPUT_COUNTS.get(node.op_type):
            yield node, pools
        for body in subgraphs(node):
            yield from _unbound_gradients(list(body), pools)


def _linked_inputs(node: ir.Node, pools: Sequence[ir.Node]) -> list[ir.Value | None]:
    """The input of the forward node that made Indices, or that the gradient or its dY is named after."""
    if node.op_type == "MaxPoolGrad":
        source = made_by(look_through(required_inputs(node, 2)[1], ["Identity"]), "MaxPool")
        return [source.inputs[0]] if source else []
    dy_name = node.inputs[0] and node.inputs[0].name
    linked = [pool for pool in pools if pool.name and (node.name or "").startswith(f"{pool.name}_Grad/")]
    linked = linked or [pool for pool in pools if dy_name == f"{pool.outputs[0].name}_grad"]
    return [pool.inputs[0] for pool in linked]


def _bind_by_any_means(node: ir.Node, pools: Sequence[ir.Node]) -> None:
    declared = node.outputs[0].shape
    sizes = [size for size in declared[2:] if isinstance(size, int)] if declared else []
    if linked := _linked_inputs(node, pools):
        _bind(node, linked)
    elif declared and sizes and len(sizes) == len(declared) - 2:
        node.attributes.add(ir.AttrInt64s("x_sizes", sizes))
    elif node.op_type == "AveragePoolGrad":
        # At run time, only one shape among these may fit dY.
        alike = [pool.inputs[0] for pool in pools if _window(pool) == _window(node)]
        if not alike:
            raise UnsupportedError(
                f"AveragePoolGrad {node.name!r}: cannot tell dX's shape, since the forward node "
                "is not in the graph and the shape is not declared"
            )
        _bind(node, alike)


def _bind(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    count = len(node.inputs)
    node.resize_inputs(count + len(inputs))
    for index, value in enumerate(inputs, count):
        node.replace_input_with(index, value)


def _window(node: ir.Node) -> Window:
    return Window.from_attributes(attributes(node), node.op_type)
