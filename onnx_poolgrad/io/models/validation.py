"""Refuses the models that onnx-ir would read wrongly, or only in part.

onnx.checker cannot serve: it rejects the very operators that we are here to convert.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable

import onnx
import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.format.keys import FORMAT_KEY, FORMAT_VERSION
from onnx_poolgrad.graph.domains import DOMAIN, DOMAIN_VERSION
from onnx_poolgrad.io.models.protos import Body, describe_proto, subgraph_protos

_Scope = collections.ChainMap[str, None]


def validate(model: onnx.ModelProto) -> None:
    _check_text(model.producer_name, model.producer_version, model.domain)
    _check_text(*(entry.domain for entry in model.opset_import))
    _check_text(*(text for entry in model.metadata_props for text in (entry.key, entry.value)))
    _check_versions(model)
    if model.training_info:
        raise UnsupportedError(
            "the model has a training_info section, which no runtime runs and a conversion would lose;"
            " remove it with `del model.training_info[:]`"
        )
    roots: list[Body] = [model.graph, *model.functions]
    for root in roots:
        pending: list[tuple[Body, _Scope]] = [(root, collections.ChainMap())]
        for body, outer in pending:
            scope = outer.new_child(_definitions(body))
            for node in body.node:
                _check_node(node, scope, in_function=root is not roots[0])
                pending.extend((graph, scope) for graph in subgraph_protos(node))


def check_tensor(tensor: onnx.TensorProto) -> None:
    """Checks that a tensor's data fills its shape."""
    name, dims = tensor.name, list(tensor.dims)
    _check_text(name)
    try:
        dtype, field = ir.DataType(tensor.data_type), onnx.helper.tensor_dtype_to_field(tensor.data_type)
    except (KeyError, ValueError) as fault:
        raise ModelError(f"the tensor {name!r} has the unknown type {tensor.data_type}") from fault
    if len(dims) > 64 or min(dims, default=0) < 0 or math.prod(filter(None, dims)) >= 2**60:
        raise ModelError(f"the tensor {name!r} has the impossible shape {dims[:64]}")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        for entry in tensor.external_data:
            _check_text(entry.key, entry.value)
            if entry.key in ("offset", "length") and not (entry.value.isdecimal() and len(entry.value) < 20):
                raise ModelError(f"the external data of {name!r} has the {entry.key} {entry.value[:40]!r}")
        return
    count = math.prod(dims)
    if dtype == ir.DataType.STRING:
        is_filled = len(tensor.string_data) == count
    elif tensor.HasField("raw_data"):
        is_filled = len(tensor.raw_data) == (count * dtype.bitwidth + 7) // 8
    else:
        packed = (count * dtype.bitwidth + 7) // 8 if dtype.bitwidth in (2, 4) else count
        is_filled = len(getattr(tensor, field)) == (2 * count if "COMPLEX" in dtype.name else packed)
    if not is_filled:
        raise ModelError(f"the tensor {name!r} is damaged: its data does not match its shape {dims}")


def _check_versions(model: onnx.ModelProto) -> None:
    stamps = [
        (f"{FORMAT_KEY} version", entry.value, FORMAT_VERSION)
        for entry in model.metadata_props
        if entry.key == FORMAT_KEY
    ]
    stamps += [
        (f"{DOMAIN} opset", str(entry.version), DOMAIN_VERSION)
        for entry in model.opset_import
        if entry.domain == DOMAIN
    ]
    for what, found, newest in stamps:
        if found not in map(str, range(1, newest + 1)):
            raise UnsupportedError(
                f"the model has {what} {found[:40]}, and this release reads up to {newest};"
                " a newer one may have written it, so upgrade onnx-poolgrad"
            )


def _definitions(body: Body) -> dict[str, None]:
    """The names that a graph or function defines, each of which it may define once."""
    if isinstance(body, onnx.FunctionProto):
        inputs, outputs, stored = list(body.input), list(body.output), []
        annotations = list(body.value_info)
    else:
        inputs, outputs = [value.name for value in body.input], [value.name for value in body.output]
        stored = [tensor.name for tensor in body.initializer]
        annotations = [*body.input, *body.output, *body.value_info]
        for tensor in body.initializer:
            check_tensor(tensor)
    computed = [name for node in body.node for name in node.output if name]
    _check_text(body.name, *inputs, *stored, *computed, *outputs)
    for value in annotations:
        _check_text(*(dim.dim_param for dim in value.type.tensor_type.shape.dim))
    if not all((*inputs, *stored, *outputs)):
        raise ModelError(f"the graph {body.name!r} has an input, output or initializer without a name")
    # An initializer with an input's name is that input's default.
    for names in ((*inputs, *computed), (*stored, *computed)):
        if (name := _repeated(names)) is not None:
            raise ModelError(f"the value {name!r} is defined twice (a duplicate name)")
    defined = dict.fromkeys((*inputs, *stored, *computed))
    for name in outputs:
        if name not in defined:
            raise ModelError(f"the output {name!r} is undefined: no node of the graph {body.name!r} gives it")
    return defined


def _check_node(node: onnx.NodeProto, scope: _Scope, in_function: bool) -> None:
    names = [attribute.name for attribute in node.attribute]
    _check_text(node.name, node.op_type, node.domain, node.overload, *node.input, *names)
    if not any(node.output) and "Pool" in node.op_type:
        raise ModelError(f"{describe_proto(node)} has no output")
    if node.op_type.endswith("Pool") and not any(node.input[:1]):
        raise ModelError(f"{describe_proto(node)} has no input")
    for name in node.input:
        if name and name not in scope:
            raise ModelError(
                f"{describe_proto(node)} reads {name!r}, which is undefined: nothing produces it"
            )
    if (repeated := _repeated(names)) is not None:
        raise ModelError(f"{describe_proto(node)} has the attribute {repeated!r} twice")
    for attribute in node.attribute:
        kinds = _attribute_types(node.op_type).get(attribute.name) if not node.domain else None
        if kinds and attribute.type and attribute.type not in kinds:
            found, expected = (
                onnx.AttributeProto.AttributeType.Name(t) for t in (attribute.type, min(kinds))
            )
            raise ModelError(
                f"{describe_proto(node)}: {attribute.name} has the type {found}, expected {expected}"
            )
        if attribute.ref_attr_name and not in_function:
            raise ModelError(f"{describe_proto(node)} has a reference attribute outside any function")
        if attribute.type == onnx.AttributeProto.UNDEFINED and not attribute.ref_attr_name:
            raise ModelError(f"{describe_proto(node)} has the attribute {attribute.name!r} without a type")
        if attribute.type == onnx.AttributeProto.TENSOR and not attribute.ref_attr_name:
            check_tensor(attribute.t)
        for tensor in attribute.tensors:
            check_tensor(tensor)


@functools.cache
def _attribute_types(op_type: str) -> dict[str, set[int]]:
    """The types that each attribute of a standard operator has had."""
    types = collections.defaultdict(set)
    version = onnx.defs.onnx_opset_version()
    while onnx.defs.has(op_type, version):
        schema = onnx.defs.get_schema(op_type, version)
        for name, attribute in schema.attributes.items():
            types[name].add(int(attribute.type))  # type: ignore[call-overload]
        version = schema.since_version - 1
    return types


def _check_text(*names: str | bytes) -> None:
    """protobuf gives bytes in place of a string that is not UTF-8."""
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"the name {name[:80]!r} is not valid UTF-8")


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in collections.Counter(names).items() if count > 1), None)
