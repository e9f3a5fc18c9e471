"""Moves a model to another opset, node by node.

onnx's converter gives up on a whole model at the first gradient node or local function, and loads every
weight. Here it sees one node at a time, and only those that need it.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx.version_converter
import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph import bodies, known_values, traits
from onnx_poolgrad.graph.attention import attention, changes_with_opset, rotary_embedding
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder, product
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Form, Refusals, Replacement, Rule, as_rule, expand, replace
from onnx_poolgrad.graph.experimental import EXPERIMENTAL
from onnx_poolgrad.graph.facts import Fact, listed_dims
from onnx_poolgrad.graph.loops import item_of
from onnx_poolgrad.graph.names import name_provisionally
from onnx_poolgrad.graph.nodes import (
    all_graphs,
    attributes,
    label,
    optional_input,
    output_is_used,
    rank_of,
    required_inputs,
    subgraphs,
)
from onnx_poolgrad.graph.shape_inference import (
    ONNX_FAULTS,
    declare,
    find_schema,
    node_proto,
    refresh,
    type_proto,
)

# Attribute values that came later than their attribute, with the opset that brought each.
_LATER_CHOICES = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{(op, "reduction", how): 18 for op in ("ScatterElements", "ScatterND") for how in ("max", "min")},
}


def convert_opset(model: ir.Model, target: int) -> None:
    """Converts an inferred model whose functions are inlined. `target` is at least 13."""
    source, refusals = model.opset_imports.get("", target), Refusals()
    for node in [node for graph in all_graphs(model.graph) for node in graph if node.domain == ""]:
        with refusals.about(node):
            if _must_change(node, source, target):
                builder = WeightKeepingBuilder(target, label(node))
                replace(node, builder, _convert(builder, node, source) or ())
    refusals.raise_any(f"cannot convert the model from opset {source} to {target}")
    model.opset_imports[""] = target


def has_early_batch_statistics(node: ir.Node, opset: int) -> bool:
    """Before opset 14 only its extra outputs say so, which the rules would miss."""
    return opset < 14 and node.domain == "" and node.op_type == "BatchNormalization" and len(node.outputs) > 1


def _must_change(node: ir.Node, source: int, target: int) -> bool:
    old, new = find_schema(node.op_type, source), find_schema(node.op_type, target)
    if old is None or source == target:
        return has_early_batch_statistics(node, source) or (old is None and node.op_type in EXPERIMENTAL)
    for name, value in attributes(node).items():
        if isinstance(value, str) and target < _LATER_CHOICES.get((node.op_type, name, value), 0) <= source:
            raise UnsupportedError(f"opset {target} does not have the {name} {value}")
    if new is None or _special_case(node, source, target):
        return True
    if old.since_version == new.since_version:
        return False
    if new.deprecated or not new.min_input <= len(node.inputs) <= new.max_input:
        return True
    for name in node.attributes.keys() - new.attributes.keys():
        if _changes_nothing(node.attributes[name], old):
            del node.attributes[name]
    # These keep their signature but change a default or a meaning.
    differs = node.op_type in ("DFT", "GridSample", "RoiAlign")
    return differs or not {*node.attributes} <= {*new.attributes}


def _changes_nothing(attribute: ir.Attr, schema: onnx.defs.OpSchema) -> bool:
    if attribute.name == "dilations":
        return set(attribute.as_ints()) <= {1}
    formal = schema.attributes.get(attribute.name)
    return formal is not None and ir.serde.serialize_attribute(attribute) == formal.default_value


def _convert(b: Builder, node: ir.Node, source: int) -> Replacement | None:
    if special := _special_case(node, source, b.opset):
        return as_rule(special)(b, node)
    if subgraphs(node):
        raise UnsupportedError("its older form is not supported")
    if find_schema(node.op_type, b.opset) is None:
        return spell_out(b, node, source)
    try:
        converted = onnx.version_converter.convert_version(_alone(node, source), b.opset).graph
    except (*ONNX_FAULTS, onnx.version_converter.ConvertError) as fault:
        raise UnsupportedError(str(fault).rpartition("failed: ")[2]) from fault
    known = {f"input{i}": value for i, value in enumerate(node.inputs)}
    results = _splice(b, ir.serde.deserialize_graph(converted), known, b.opset)
    return [results.get(f"output{i}") for i in range(len(node.outputs))]


def _alone(node: ir.Node, opset: int) -> onnx.ModelProto:
    graph = onnx.GraphProto(name="node", node=[node_proto(node)])
    for index, value in enumerate(node.inputs):
        if (known := known_values.constant(value)) is not None:
            graph.initializer.append(onnx.numpy_helper.from_array(known, f"input{index}"))
        elif value is not None:
            graph.input.add(name=f"input{index}", type=type_proto(value))
    for index, value in enumerate(node.outputs):
        if value.name:
            graph.output.add(name=f"output{index}", type=type_proto(value))
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])


def has_definition(op_type: str) -> bool:
    """Whether ONNX defines the op by simpler ones."""
    schema = find_schema(op_type, onnx.defs.onnx_opset_version())
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _standardised(b: Builder, node: ir.Node, opset: int) -> list[ir.Value]:
    """MeanVarianceNormalization. ONNX's older body subtracts two mean squares, which loses small spreads."""
    (x,), given = required_inputs(node, 1), attributes(node)
    wide, axes = b.widened(x), given.get("axes", (0, 2, 3)) or range(rank_of(x))
    centred = b.Sub(wide, b.reduce("ReduceMean", wide, axes, keepdims=True))
    cells = b.scalar(product([b.size(x, axis) for axis in axes]), wide)
    deviation = b.Div(b.reduce("ReduceL2", centred, axes, keepdims=True), b.Sqrt(cells))
    return [b.cast_like(b.Div(centred, b.Add(deviation, given.get("epsilon", 1e-9))), x)]


OWN_DEFINITIONS = {
    "Attention": attention,
    "MeanVarianceNormalization": _standardised,
    "RotaryEmbedding": rotary_embedding,
}


def spell_out(b: Builder, node: ir.Node, source: int) -> Sequence[ir.Value | None]:
    """A node of opset `source`, as the simpler ops by which ONNX defines it."""
    if own := OWN_DEFINITIONS.get(node.op_type):
        return own(b, node, source)
    proto, schema = node_proto(node), find_schema(node.op_type, source)
    assert schema is not None
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]
    if not (versions := [version for version in versions if version <= source]):
        raise UnsupportedError(f"opset {b.opset} does not have it")
    if schema.has_function:  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(min(versions))  # type: ignore[attr-defined]
    else:
        types = [type_proto(value).SerializeToString() for value in node.inputs]
        text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            min(versions), proto.SerializeToString(), types
        )
    function = onnx.FunctionProto.FromString(text)
    formals, made = function.output[: len(node.outputs)], {y for part in function.node for y in part.output}
    function.output[:] = [name for name in formals if name in made]
    body = ir.serde.deserialize_function(function).graph
    defaults = [formal.default_value for formal in schema.attributes.values() if formal.default_value.type]
    given = {a.name: ir.serde.deserialize_attribute(a).value for a in defaults} | attributes(node)
    for inner in body.all_nodes():
        for name, reference in list(inner.attributes.items()):
            if reference.ref_attr_name in given:
                inner.attributes.add(ir.Attr(name, reference.type, given[reference.ref_attr_name]))
            elif reference.is_ref():
                del inner.attributes[name]
    results = _splice(b, body, dict(itertools.zip_longest(function.input, node.inputs)), min(versions))
    return list(map(results.get, formals))


def _splice(b: Builder, graph: ir.Graph, known: Mapping[Any, Any], opset: int) -> dict[Any, ir.Value]:
    """Builds a graph of `opset` on the values that are `known` by name, and converts its nodes in turn."""
    graph.inputs[:] = [x for x in (*graph.inputs, *graph.initializers.values()) if x.name in known]
    inner = Builder(opset)
    copy = bodies.as_body(inner, [], bodies.replay(inner, graph, [known[x.name] for x in graph.inputs]))
    alone, copy.opset_imports[""] = ir.Model(copy, ir_version=onnx.IR_VERSION), opset

    def rule_for(node: ir.Node) -> Rule | None:
        name_provisionally(node, b.scope)
        for output in node.outputs:
            declare(output, Fact())
        refresh(node, alone)
        return bodies.taken_branch if node.op_type == "If" else None

    expand(copy, opset, rule_for, Refusals())
    convert_opset(alone, b.opset)
    nodes, outputs = list(copy), list(copy.outputs)
    copy.outputs.clear()
    copy.remove(nodes)
    b.nodes += nodes
    return {formal.name: output for formal, output in zip(graph.outputs, outputs, strict=True)}


def _special_case(node: ir.Node, source: int, target: int) -> Form | None:
    """Our own conversion, where onnx's is missing, slow or changes the result."""
    op = node.op_type
    if op in EXPERIMENTAL and find_schema(op, source) is None:
        return EXPERIMENTAL[op]
    if op in (*traits.SOFTMAXES, "Hardmax") and source < 13:
        return _flattening_softmax
    if op == "Upsample" or (op == "Resize" and source < 11):
        return _early_resize
    # onnx's converter makes Clip's bounds and Pad's value float32, whatever X is.
    if op == "Clip" and source < 11:
        return lambda b, x, *, min=None, max=None: b.Clip(x, min, max)
    if op == "Pad" and source < 11:
        return _early_pad
    if op == "Pad" and target < 18 and len(node.inputs) > 3:
        return _pad_of_all_axes
    if op == "Scan" and source < 9:
        return _batched_scan
    if op == "Dropout" and source < 12:
        return _early_dropout
    if op == "Reshape" and target < 14 and "allowzero" in node.attributes:
        return _reshape_without_allowzero
    if has_early_batch_statistics(node, source) or (
        op == "BatchNormalization" and target < 14 and attributes(node).get("training_mode")
    ):
        return _batch_norm
    if op == "GroupNormalization" and source < 21 <= target:
        return _per_group_norm
    if (op == "GroupNormalization" and target < 21 <= source) or (
        op == "Attention" and changes_with_opset(node) and min(source, target) < 25
    ):
        return lambda b, node: spell_out(b, node, source)
    if op == "Split" and (source < 18) != (target < 18) and optional_input(node, 1) is None:
        return None if "split" in node.attributes else _even_split
    if op == "Shape" and target < 15 and {"start", "end"} & node.attributes.keys():
        return lambda b, x, *, start=0, end=2**62: b.Slice(b.Shape(x), [start], [end])
    if op in ("Expm1", "Log1p") and find_schema(op, target) is None:
        return _near_zero
    if op == "CastLike" and target < 15:
        return Builder.cast_like
    return None


def _near_zero(b: Builder, node: ir.Node) -> ir.Value:
    """Expm1 or Log1p: the plain formula, plus what rounding to a number near 1 has lost."""
    (x,) = required_inputs(node, 1)
    small = b.Clip(x, -0.5, 0.5)
    if node.op_type == "Expm1":
        rounded = b.Exp(small)
        return b.Add(b.Sub(b.Exp(x), 1), b.Mul(rounded, b.Sub(small, b.Log(rounded))))
    rounded = b.Add(small, 1)
    return b.Add(b.Log(b.Add(x, 1)), b.Div(b.Sub(small, b.Sub(rounded, 1)), rounded))


def _flattening_softmax(b: Builder, node: ir.Node) -> ir.Value:
    (x,), axis = required_inputs(node, 1), attributes(node).get("axis", 1)
    if axis == -1 or (x.shape is not None and axis == len(x.shape) - 1):
        return b.op(node.op_type, x, axis=-1)
    return b.reshape(b.op(node.op_type, b.Flatten(x, axis=axis), axis=-1), b.shape(x))


def _early_resize(b: Builder, node: ir.Node) -> ir.Value:
    given = attributes(node)
    mode = given.get("mode", "nearest").replace("bilinear", "linear")
    scales = b.constant(given["scales"], ir.DataType.FLOAT) if "scales" in given else optional_input(node, 1)
    settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    (x,), factors = required_inputs(node, 1), known_values.constant_list(scales)
    if mode != "nearest" or node.op_type == "Upsample" or (factors and min(factors) >= 1):
        return b.Resize(x, None, scales, nearest_mode="floor", **settings)
    # onnxruntime rounds up where these shrink an axis, and down where they stretch one.
    shrunk = b.Resize(x, None, b.Min(scales, 1), nearest_mode="ceil", **settings)
    if factors and max(factors) <= 1:
        return shrunk
    return b.Resize(shrunk, None, b.Max(scales, 1), nearest_mode="floor", **settings)


def _early_pad(
    b: Builder, x: ir.Value, *, value: float = 0, mode: str | None = None, **given: Any
) -> ir.Value:
    return b.Pad(x, given.get("pads", given.get("paddings")), value or None, mode=mode)


def _pad_of_all_axes(b: Builder, node: ir.Node) -> ir.Value:
    (x, pads), listed = required_inputs(node, 2), optional_input(node, 3)
    if listed is not None:
        if (axes := known_values.constant_list(listed)) is None:
            raise UnsupportedError("its axes must be constant")
        rank = rank_of(x)
        places = [axis % rank + half for half in (0, rank) for axis in axes]
        given = dict(zip(places, b.unpack(pads, len(places)), strict=True))
        pads = b.vector([given.get(place, 0) for place in range(2 * rank)])
    return b.Pad(x, pads, optional_input(node, 2), **attributes(node))


def _early_dropout(b: Builder, node: ir.Node) -> Replacement:
    """It had no training mode, and before opset 10 a mask of X's type."""
    y, mask = b.multi("Dropout", node.inputs[0], b.constant(attributes(node).get("ratio", 0.5)), outputs=2)
    if not output_is_used(node, 1):
        b.nodes[-1].resize_outputs(1)
        return y
    return y, b.cast_like(mask, node.outputs[1])


def _reshape_without_allowzero(b: Builder, x: ir.Value, shape: ir.Value, *, allowzero: int) -> ir.Value:
    """The two forms differ only for an empty result."""
    if allowzero and 0 in (listed_dims(shape) or ()):
        raise UnsupportedError("opset 13 cannot reshape to a size of 0")
    return b.Reshape(x, shape)


def _batch_norm(b: Builder, node: ir.Node) -> Replacement:
    """Before opset 14 the extra outputs were what asked for batch statistics."""
    given = {name: value for name, value in attributes(node).items() if name != "spatial"}
    if not given.pop("training_mode", 0) and not any(output.name for output in node.outputs[1:]):
        return b.BatchNormalization(*node.inputs, **given)
    if output_is_used(node, 3) or output_is_used(node, 4):
        raise UnsupportedError("later opsets have no saved mean and variance")
    return training_batch_norm(b, node.inputs, **given)


def training_batch_norm(b: Builder, inputs: Sequence[ir.Value | None], **settings: Any) -> Sequence[ir.Value]:
    if b.opset < 14:  # It has no training_mode, so the node takes the form that is spelt out later.
        return b.multi("BatchNormInternal", *inputs, outputs=3, domain=MICROSOFT, **settings)
    return b.multi("BatchNormalization", *inputs, outputs=3, training_mode=1, **settings)


def _per_group_norm(b: Builder, x: ir.Value, scale: ir.Value, bias: ir.Value, **given: Any) -> ir.Value:
    """Scale and bias had one item for each group, and from opset 21 have one for each channel."""
    channels = b.size(x, 1)
    spread = [given["num_groups"], channels // given["num_groups"]]
    scale, bias = (b.reshape(b.Expand(b.Unsqueeze(v, [1]), spread), [channels]) for v in (scale, bias))
    return b.GroupNormalization(x, scale, bias, **given)


def _even_split(b: Builder, node: ir.Node) -> Replacement:
    (x,), axis, parts = required_inputs(node, 1), attributes(node).get("axis", 0), len(node.outputs)
    size = b.size(x, axis)
    chunk = (size + parts - 1) // parts
    return b.multi("Split", x, [*[chunk] * (parts - 1), size - chunk * (parts - 1)], outputs=parts, axis=axis)


def _batched_scan(b: Builder, node: ir.Node) -> list[ir.Value]:
    """In opset 8 all its inputs and outputs began with a batch axis, which another Scan now goes through."""
    if optional_input(node, 0) is not None:
        raise UnsupportedError("later opsets have no Scan with sequence_lens")
    inner, given, operands = bodies.inner_builder(b), attributes(node), list(filter(None, node.inputs))
    given["scan_input_directions"] = given.pop("directions", None)
    entries, unknown = [bodies.body_input(inner, item_of(x)) for x in operands], [Fact()] * len(node.outputs)
    body = bodies.as_body(inner, entries, bodies.control_flow(inner, "Scan", entries, unknown, **given))
    return bodies.control_flow(b, "Scan", operands, unknown, body=body, num_scan_inputs=len(operands))
