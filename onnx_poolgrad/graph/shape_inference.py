"""Types and shapes, worked out node by node from the graph's inputs.

Annotations in files are often stale or wrong, and a gradient built on one would be wrong too. So they are
set aside (see `declared`) and lend only a type or a rank where nothing else tells. A size that cannot be
known gets a symbol of its own, so that two sizes with the same symbol are equal.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph import known_values, traits
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import OWN_SYMBOL, Dim, Fact, dims_of, fact_of, listed_dims
from onnx_poolgrad.graph.loops import COUNT_AND_CONDITION, Loop, common, fact_of_items, is_loop
from onnx_poolgrad.graph.node_signatures import inferred_once
from onnx_poolgrad.graph.nodes import attributes, op_key, optional_input, subgraphs
from onnx_poolgrad.graph.shape_rules import (
    SHAPE_RULES,
    misjudged_sizes,
    only_waits,
    symbolic_count,
    takes_all,
)
from onnx_poolgrad.graph.size_products import quotient
from onnx_poolgrad.graph.window import Window

ONNX_FAULTS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)

_DECLARED = "onnx_poolgrad.declared"
_PLACEHOLDERS = (OWN_SYMBOL, "None", "-1")  # Exporters write these for sizes that need not be equal.
_ML_DOMAIN = "ai.onnx.ml"
_symbols = itertools.count()


def infer_model(model: ir.Model) -> None:
    """Sets `dtype` and `shape` on every value of the sorted main graph and its subgraphs."""
    _infer_graph(model.graph, model)


def refresh(node: ir.Node, model: ir.Model) -> None:
    """Infers one node of a model, subgraphs included, from what is now known of its inputs."""
    types = [output.type for output in node.outputs]
    for output in node.outputs:
        declare(output, declared(output))
        output.type = output.shape = None
    if (bodies := subgraphs(node)) and is_loop(node):
        _infer_loop(Loop(node), model)
    elif bodies:
        _infer_control_flow(node, bodies, model)
    else:
        _infer_leniently(node, model)
    for output, annotated_type in zip(node.outputs, types, strict=True):
        output.type = output.type or annotated_type
        if output.shape is None and (annotated := declared(output).dims) is not None:
            output.shape = _shape([None] * len(annotated))


def declared(value: ir.Value) -> Fact:
    """The value's annotation as the file had it."""
    stored: Fact | None = value.meta.get(_DECLARED)
    return fact_of(value) if stored is None else stored


def declare(value: ir.Value, fact: Fact) -> None:
    value.meta[_DECLARED] = fact


def is_own_symbol(dim: Dim) -> bool:
    """Whether inference made this symbol up. No file ever holds one."""
    return isinstance(dim, str) and dim.startswith(OWN_SYMBOL)


def assume(value: ir.Value, fact: Fact) -> None:
    """Adds to what is known of a value. Known sizes stay."""
    if value.dtype is None and fact.dtype is not None:
        value.dtype = fact.dtype
    known = None if value.shape is None else known_values.dims(value.shape)
    if fact.dims is None or (known is not None and (len(known) != len(fact.dims) or is_settled(known))):
        return
    pairs = zip(known or fact.dims, fact.dims, strict=True)
    value.shape = _shape([old if isinstance(old, int) or new is None else new for old, new in pairs])


def infer_node(node: ir.Node, opset: int) -> None:
    """Infers one node without subgraphs. Raises one of ONNX_FAULTS if onnx finds it invalid."""
    for output in node.outputs:
        output.type = output.shape = None
    stored = node.attributes.get("value") if op_key(node) == ("", "Constant") else None
    if stored is not None and stored.type == ir.AttributeType.TENSOR and (tensor := stored.value) is not None:
        for output in node.outputs:
            output.type, output.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    elif rule := SHAPE_RULES[op_key(node)] if node.domain == DOMAIN else SHAPE_RULES.get(op_key(node)):
        _assume_all(node, rule(node))
    elif node.domain == "" and (schema := find_schema(node.op_type, opset)):
        if any(value is not None and value.type is None for value in node.inputs):
            _assume_all(node, _types_only(node, schema))
        else:
            _assume_all(node, inferred_once(node, opset, lambda: _ask_onnx(node, schema, opset)) or ())
        _refine(node)
    elif node.domain == _ML_DOMAIN:
        _infer_classical(node)
    known_values.track(node)
    if node.inputs and node.outputs and (known := known_values.contents(node.outputs[0])) is not None:
        assume(node.outputs[0], Fact(None, known.shape))


@functools.cache
def find_schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, "")
    except onnx.defs.SchemaError:
        return None


def node_proto(node: ir.Node) -> onnx.NodeProto:
    """The node alone, with its values named by position."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if value is None else f"input{i}" for i, value in enumerate(node.inputs))
    proto.output.extend("" if value.name == "" else f"output{i}" for i, value in enumerate(node.outputs))
    proto.attribute.extend(ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values())
    return proto


def type_proto(value: ir.Value | None) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    if value is not None and value.type is not None:
        ir.serde.serialize_type_into(proto, value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(proto, value.shape)
    return proto


def is_settled(dims: Sequence[Dim]) -> bool:
    return all(isinstance(dim, int) and dim >= 0 for dim in dims)


def _assume_all(node: ir.Node, facts: Sequence[Fact]) -> None:
    for output, fact in zip(node.outputs, facts, strict=False):
        assume(output, fact)


def _shape(dims: Sequence[Dim]) -> ir.Shape:
    def is_known(dim: Dim) -> bool:
        return dim >= 0 if isinstance(dim, int) else bool(dim) and dim not in _PLACEHOLDERS

    return ir.Shape([dim if is_known(dim) else f"{OWN_SYMBOL}{next(_symbols)}" for dim in dims])


def _infer_graph(graph: ir.Graph, model: ir.Model) -> None:
    for value in graph.initializers.values():
        declare(value, declared(value))
        if value.const_value is not None and not value.is_graph_input():
            value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())
    for value in graph.inputs:
        declare(value, declared(value))
        assume(value, fact_of(value))
    for node in graph:
        refresh(node, model)


def _infer_leniently(node: ir.Node, model: ir.Model) -> None:
    try:
        if node.domain != DOMAIN and (function := model.functions.get(node.op_identifier())) is not None:
            _infer_call(node, function)
        else:
            infer_node(node, model.opset_imports.get("", 1))
    except ONNX_FAULTS as fault:
        # Other nodes are not ours to judge; what they give stays unknown.
        if isinstance(fault, GeometryError) and node.domain == DOMAIN:
            raise


def _ask_onnx(node: ir.Node, schema: onnx.defs.OpSchema, opset: int) -> None:
    present = {f"input{i}": value for i, value in enumerate(node.inputs) if value is not None}
    data = {
        name: onnx.numpy_helper.from_array(known, name)
        for name, value in present.items()
        if (known := known_values.constant(value)) is not None
    }
    types = {name: type_proto(value) for name, value in present.items()}
    # Many operators took bfloat16 up only at opset 22, but exporters write it earlier, and we widen it.
    borrowed = [kind for kind in types.values() if kind.tensor_type.elem_type == ir.DataType.BFLOAT16]
    if borrowed and any("tensor(bfloat16)" in tie.allowed_type_strs for tie in schema.type_constraints):
        borrowed = []
    for kind in borrowed:
        kind.tensor_type.elem_type = ir.DataType.FLOAT16
    inferred = onnx.shape_inference.infer_node_outputs(
        schema, node_proto(node), types, data, opset_imports=[onnx.helper.make_opsetid("", opset)]
    )
    for index, output in enumerate(node.outputs):
        if (proto := inferred.get(f"output{index}")) is not None:
            _set_type(output, proto)
        if borrowed and output.dtype == ir.DataType.FLOAT16:
            output.dtype = ir.DataType.BFLOAT16


def _infer_classical(node: ir.Node) -> None:
    """The steps that skl2onnx puts before a net, for most of which onnx infers nothing."""
    if node.op_type in ("Binarizer", "Imputer", "Normalizer", "Scaler"):
        x = fact_of(optional_input(node, 0))
        keeps_type = node.op_type in ("Binarizer", "Imputer")
        assume(node.outputs[0], Fact(x.dtype if keeps_type else ir.DataType.FLOAT, x.dims))
    elif node.op_type == "ArrayFeatureExtractor":
        x, picks = (fact_of(optional_input(node, index)) for index in (0, 1))
        sizes = [size for size in picks.dims or () if size != 1] or [1]
        count = sizes[0] if picks.dims is not None and len(sizes) == 1 else None
        assume(node.outputs[0], Fact(x.dtype, [*(x.dims[:-1] or [1]), count] if x.dims else None))
    elif node.op_type != "ZipMap" and onnx.defs.has(node.op_type, _ML_DOMAIN):
        _ask_onnx(node, onnx.defs.get_schema(node.op_type, _ML_DOMAIN), 1)


def _types_only(node: ir.Node, schema: onnx.defs.OpSchema) -> list[Fact]:
    """What the signature alone tells, where an input's type is unknown."""
    bound = {
        formal.type_str: value.dtype
        for formal, value in zip(schema.inputs, node.inputs, strict=False)
        if value is not None and isinstance(value.type, ir.TensorType)
    }
    if node.op_type in traits.SHAPE_ONLY:
        bound[schema.outputs[0].type_str] = ir.DataType.INT64
    return [Fact(bound.get(formal.type_str)) for formal in schema.outputs]


def _set_type(value: ir.Value, proto: onnx.TypeProto) -> None:
    if proto.WhichOneof("value") in ("tensor_type", "sequence_type", "optional_type"):
        value.type = ir.serde.deserialize_type_proto_for_type(proto)
        shape = ir.serde.deserialize_type_proto_for_shape(proto)
        # The items of a sequence may differ in shape, so no symbol can stand for all of them.
        if shape is not None and isinstance(value.type, ir.TensorType):
            value.shape = _shape(known_values.dims(shape))


def _refine(node: ir.Node) -> None:
    """Adds what onnx misses because a shape input is only partly known."""
    op, output = node.op_type, node.outputs[0]
    source = fact_of(optional_input(node, 0)).dims
    if op in ("Resize", "Upsample") and output.shape is not None and (true := misjudged_sizes(node)):
        output.shape = _shape([true.get(axis, dim) for axis, dim in enumerate(dims_of(output))])
    elif op == "Attention":
        # onnx takes a symbolic size for 0 here, also where it adds the past keys to the new ones.
        for part in node.outputs:
            part.shape = part.shape and _shape([dim or None for dim in dims_of(part)])
        lengths = [dims[-2] for keys in node.inputs[1:5:3] if len(dims := dims_of(keys)) > 1]
        if len(node.outputs) > 3 and not is_settled(lengths) and (scores := dims_of(node.outputs[3])):
            node.outputs[3].shape = _shape([*scores[:-1], None])
    elif op == "SequenceAt":
        assume(output, fact_of_items(node.inputs[0]))
    elif op == "ConcatFromSequence" and (items := fact_of_items(node.inputs[0]).dims) is not None:
        is_new = attributes(node).get("new_axis", 0)
        axis = attributes(node)["axis"] % max(1, len(items) + is_new)
        assume(output, Fact(None, [*items[:axis], None, *items[axis + 1 - is_new :]]))
    elif op == "ConstantOfShape":
        assume(output, Fact(None, listed_dims(node.inputs[0])))
    elif op == "Resize" and "axes" not in node.attributes and _stretches(node):
        sizes = listed_dims(optional_input(node, 3))
        if not sizes and source is not None:
            scales = known_values.constant_list(optional_input(node, 2)) or []
            sizes = [dim if scales[axis : axis + 1] == [1] else None for axis, dim in enumerate(source)]
        assume(output, Fact(None, sizes or None))
    elif op == "Reshape" and only_waits(node):
        assume(output, Fact(None, source))
    elif op == "Reshape" and (target := listed_dims(optional_input(node, 1))) is not None:
        copies = not attributes(node).get("allowzero")
        kept = [*(source or []), *[None] * len(target)]
        target = [kept[i] if dim == 0 and copies else dim for i, dim in enumerate(target)]
        rest = None if source is None else quotient(source, [dim for dim in target if dim != -1])
        assume(output, Fact(None, [rest if dim == -1 else dim for dim in target]))
    elif op == "Expand" and source is not None and (target := listed_dims(node.inputs[1])) is not None:
        pairs = itertools.zip_longest(reversed(source), reversed(target), fillvalue=1)
        assume(output, Fact(None, [b if a == 1 else a if b in (1, a) else None for a, b in pairs][::-1]))
    elif op == "ConvTranspose" and source and output.shape is not None and len(output.shape) < len(source):
        # onnx stops at the first axis on which output_shape is smaller than the input.
        output.shape = _shape([*dims_of(output)[:2], *attributes(node).get("output_shape", ())])
    elif op == "Range" and [known_values.constant_list(x) for x in node.inputs[::2]] == [[0], [1]]:
        if (end := known_values.contents(node.inputs[1])) is not None and isinstance(end.flat[0], str):
            assume(output, Fact(None, [end.flat[0]]))
    elif op == "Tile" and source and len(repeats := listed_dims(node.inputs[1]) or []) == len(source):
        assume(output, Fact(None, list(map(quotient, zip(source, repeats, strict=True)))))
    elif op == "Slice" and takes_all(node):
        assume(output, Fact(None, source))
    elif op in ("MaxUnpool", "Slice", "Pad", "Split", "Tile") and source is not None:
        for part in node.outputs:
            assume(part, Fact(None, [None] * len(source)))
    elif op == "Conv" and source is None and (weights := fact_of(optional_input(node, 1)).dims):
        assume(output, Fact(None, [None, weights[0], *[None] * (len(weights) - 2)]))
    elif op == "Conv" and source and 1 <= len(source) - 2 <= 3 and "kernel_shape" in node.attributes:
        window = Window.from_attributes(attributes(node))
        spatial = [symbolic_count(window, i, size) for i, size in enumerate(source[2 : 2 + window.rank])]
        assume(output, Fact(None, [None, None, *spatial]))


def _stretches(resize: ir.Node) -> bool:
    return resize.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"


def _infer_call(node: ir.Node, function: ir.Function) -> None:
    inferred = onnx.shape_inference.infer_function_output_types(
        ir.serde.serialize_function(function),
        [type_proto(value) for value in node.inputs],
        list(node_proto(node).attribute),
    )
    for output, proto in zip(node.outputs, inferred, strict=False):
        _set_type(output, proto)


def _infer_control_flow(node: ir.Node, bodies: list[ir.Graph], model: ir.Model) -> None:
    for body in bodies:
        if len(body.inputs) == len(node.inputs):
            for inner, outer in zip(body.inputs, node.inputs, strict=True):
                declare(inner, declared(inner))
                assume(inner, Fact(fact_of(outer).dtype))
        _infer_graph(body, model)
    if op_key(node) != ("", "If"):
        return
    if condition := known_values.constant_list(optional_input(node, 0)):
        bodies = [node.attributes["then_branch" if condition[0] else "else_branch"].as_graph()]
    for output, *sources in zip(node.outputs, *(body.outputs for body in bodies), strict=False):
        output.type = sources[0].type
        assume(output, common(fact_of(sources[0]), fact_of(sources[-1])))


def _infer_loop(loop: Loop, model: ir.Model) -> None:
    """A Loop may change the shapes of its states, so it keeps only the sizes that a turn hands on."""
    for value in loop.body.inputs:
        declare(value, declared(value))
    for value, fact in zip(loop.body.inputs[: loop.first], COUNT_AND_CONDITION, strict=False):
        assume(value, fact)
    facts = loop.entering()
    while True:
        for inner, outer, fact in zip(
            (*loop.before, *loop.items), (*loop.initial, *loop.scanned), facts, strict=True
        ):
            inner.type, inner.shape, stated = inner.type or outer.type, None, declared(inner).dims
            if isinstance(inner.type, ir.TensorType):
                assume(inner, Fact(None, stated and [None] * len(stated)) if fact.dims is None else fact)
        _infer_graph(loop.body, model)
        stable = [*map(common, facts, map(fact_of, loop.after)), *facts[loop.states :]]
        if loop.is_scan or stable == facts:
            break
        facts = stable
    # A state of unknown rank at the start still has the one that a turn both takes and gives.
    ranks = [common(fact_of(x), fact_of(y)).dims for x, y in zip(loop.before, loop.after, strict=True)]
    states = [
        Fact(None, dims and [None] * len(dims)) if fact.dims is None else fact
        for fact, dims in zip(facts, ranks, strict=False)
    ]
    for output, result in zip(loop.node.outputs, (*loop.after, *loop.pieces), strict=True):
        output.type = result.type
    _assume_all(loop.node, loop.leaving(states))
