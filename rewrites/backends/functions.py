"""Gives each of our nodes a model-local function, which onnxruntime runs when it has no kernel for it.

A body serves all nodes with the same attributes, and the same facts among those that its operator assumes.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx import helper

from onnx_poolgrad.errors import UnsupportedError, warn
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals
from onnx_poolgrad.graph.facts import Fact, listed_dims
from onnx_poolgrad.graph.nodes import all_graphs, attributes, dtype_of, is_absent, required_inputs
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.operators.registry import SCHEMAS

_IR_WITH_OVERLOADS = 10
_COMPLAINT = "this_runtime_ignores_overloads__register_the_library_or_upgrade"

BodyWriter = Callable[[ir.Model, Refusals], None]
"""Rewrites an inferred model of one of our nodes."""


class _Signature(NamedTuple):
    op_type: str
    attributes: tuple[tuple[str, Any], ...]
    inputs: tuple[Fact, ...]
    outputs: int


def add_fallbacks(model: ir.Model, write_body: BodyWriter) -> None:
    """Lets our nodes run in standard operators where the library is not registered."""
    refusals = Refusals()
    add_functions(model, DOMAIN, write_body, refusals)
    try:
        refusals.raise_any("the model will not load without the native library")
    except UnsupportedError as refusal:
        warn(" ".join(str(refusal).split()))


def add_functions(model: ir.Model, domain: str, write_body: BodyWriter, refusals: Refusals) -> None:
    """Makes each of our nodes a call to a function of the same name in `domain`."""
    written: dict[_Signature, onnx.FunctionProto] = {}
    for node in [node for graph in all_graphs(model.graph) for node in graph if node.domain == DOMAIN]:
        with refusals.about(node):
            signature = _signature(node)
            if signature not in written:
                written[signature] = _function(signature, domain, write_body, model.opset_imports[""])
            node.domain, node.overload = domain, written[signature].overload

    ordered = sorted(written.values(), key=lambda proto: (proto.name, proto.overload))
    for _, group in itertools.groupby(ordered, key=lambda proto: proto.name):
        protos = list(group)
        protos += [_refusal(protos)] if len(protos) > 1 else []
        for function in map(ir.serde.deserialize_function, protos):
            model.functions[function.identifier()] = function
            model.opset_imports.update({name: 1 for name in (domain, *function.opset_imports) if name})
        model.ir_version = max(model.ir_version, _IR_WITH_OVERLOADS)


def _refusal(overloads: list[onnx.FunctionProto]) -> onnx.FunctionProto:
    """onnxruntime before 1.27 gives every node the last function of its name, so that one must fail."""
    first, outputs = overloads[0], max((function.output for function in overloads), key=len)
    nodes = [helper.make_node("Constant", [], ["no_shape"], value_ints=[-1, -1])]
    nodes += [
        helper.make_node("Reshape", [first.input[0], "no_shape"], [y], f"{_COMPLAINT}/{y}") for y in outputs
    ]
    declared = sorted({name for function in overloads for name in function.attribute})
    return helper.make_function(
        first.domain, first.name, first.input, outputs, nodes, first.opset_import, declared
    )


def _signature(node: ir.Node) -> _Signature:
    given = {name: tuple(item) if isinstance(item, list) else item for name, item in attributes(node).items()}
    listed = tuple(sorted(given.items()))
    facts = (SCHEMAS[node.op_type].assumed or _ranks)(node)
    inputs = tuple(
        Fact(dtype, None if dims is None else tuple(n if isinstance(n, int) else None for n in dims))
        for dtype, dims in facts
    )
    return _Signature(node.op_type, listed, inputs, len(node.outputs))


def _ranks(node: ir.Node) -> list[Fact]:
    facts = []
    for name, x in zip(SCHEMAS[node.op_type].inputs, required_inputs(node, len(node.inputs)), strict=True):
        dims = listed_dims(x) if name == "x_shape" else x.shape
        facts.append(Fact(dtype_of(x), None if dims is None else [0] if is_absent(x) else [None] * len(dims)))
    return facts


@functools.lru_cache(maxsize=1024)
def _function(signature: _Signature, domain: str, write_body: BodyWriter, opset: int) -> onnx.FunctionProto:
    schema, given, b = SCHEMAS[signature.op_type], dict(signature.attributes), Builder(opset)
    inputs, operands = [], []
    for name, (dtype, dims) in zip(schema.inputs, signature.inputs, strict=True):
        shape = None if dims is None else [len(dims)] if name == "x_shape" else list(dims)
        inputs.append(operand := ir.val(name, dtype, shape))
        if name == "x_shape" and dims and any(dims):
            pairs = zip(dims, b.unpack(operand, len(dims)), strict=True)
            operand = b.vector([size if isinstance(size, int) else fed for size, fed in pairs])
        operands.append(operand)
    outputs = b.multi(signature.op_type, *operands, outputs=signature.outputs, domain=DOMAIN, **given)
    for output, name in zip(outputs, schema.outputs, strict=False):
        output.name = name
    body = ir.Graph(inputs, outputs, nodes=b.nodes, opset_imports={"": opset})
    alone = ir.Model(body, ir_version=_IR_WITH_OVERLOADS)
    infer_model(alone)
    refusals = Refusals()
    write_body(alone, refusals)
    refusals.raise_any("its function cannot be written")
    tidy(alone)

    described = repr((signature.attributes, signature.inputs, signature.outputs))
    overload = f"{dtype_of(inputs[0]).short_name()}_{hashlib.sha256(described.encode()).hexdigest()[:16]}"
    for value in (*body.inputs, *body.outputs):
        value.type = value.shape = None
    body.opset_imports.update({node.domain: 1 for node in body if node.domain})
    # The body has the attributes' values built in, but onnxruntime wants their names declared.
    declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in given]
    function = ir.Function(domain, signature.op_type, overload, graph=body, attributes=declared)
    return ir.serde.serialize_function(function)
