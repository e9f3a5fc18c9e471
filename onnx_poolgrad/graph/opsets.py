"""Moves a model to another opset, node by node.

onnx's converter gives up on a whole model at the first gradient node or local function, and loads every
weight. Here it sees one node at a time, and only those that need it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx.version_converter
import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph import bodies, known_values, traits
from onnx_poolgrad.graph.attention import attention, changes_with_opset, rotary_embedding
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder, product
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.early_scans import batched_scan
from onnx_poolgrad.graph.editing import Refusals, Replacement, replace
from onnx_poolgrad.graph.facts import Fact, fact_of, listed_dims
from onnx_poolgrad.graph.loops import common, item_of, stack_of
from onnx_poolgrad.graph.nodes import (
    all_graphs,
    attributes,
    detach,
    label,
    optional_input,
    output_is_used,
    rank_of,
    required_inputs,
    subgraphs,
)
from onnx_poolgrad.graph.shape_inference import ONNX_FAULTS, find_schema, node_proto, type_proto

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
                replace(node, builder, _convert(builder, node, source))
    refusals.raise_any(f"cannot convert the model from opset {source} to {target}")
    model.opset_imports[""] = target


def has_early_batch_statistics(node: ir.Node, opset: int) -> bool:
    """Before opset 14 only its extra outputs say so, which the rules would miss."""
    return opset < 14 and node.domain == "" and node.op_type == "BatchNormalization" and len(node.outputs) > 1


def _must_change(node: ir.Node, source: int, target: int) -> bool:
    old, new = find_schema(node.op_type, source), find_schema(node.op_type, target)
    if old is None or source == target:
        return has_early_batch_statistics(node, source)
    for name, value in attributes(node).items():
        if isinstance(value, str) and target < _LATER_CHOICES.get((node.op_type, name, value), 0) <= source:
            raise UnsupportedError(f"opset {target} does not have the {name} {value}")
    if new is None or _special_case(node, source, target):
        return True
    if old.since_version == new.since_version:
        return False
    if new.deprecated or not new.min_input <= len(node.inputs) <= new.max_input:
        return True
    dropped = [name for name in node.attributes if name not in new.attributes]
    for name in dropped:
        if _changes_nothing(node.attributes[name], old):
            del node.attributes[name]
    # These keep their signature but change a default or a meaning.
    return node.op_type in ("DFT", "GridSample", "RoiAlign") or any(
        name in node.attributes for name in dropped
    )


def _changes_nothing(attribute: ir.Attr, schema: onnx.defs.OpSchema) -> bool:
    if attribute.name == "dilations":
        return set(attribute.as_ints()) <= {1}
    formal = schema.attributes.get(attribute.name)
    return formal is not None and ir.serde.serialize_attribute(attribute) == formal.default_value


def _convert(b: Builder, node: ir.Node, source: int) -> Replacement:
    if special := _special_case(node, source, b.opset):
        return special(b, node)
    if subgraphs(node):
        raise UnsupportedError("its older form is not supported")
    if find_schema(node.op_type, b.opset) is None:
        return spell_out(b, node, source)
    try:
        converted = onnx.version_converter.convert_version(_alone(node, source), b.opset).graph
    except (*ONNX_FAULTS, onnx.version_converter.ConvertError) as fault:
        raise UnsupportedError(str(fault).rpartition("failed: ")[2]) from fault
    known = {tensor.name: b.constant(onnx.numpy_helper.to_array(tensor)) for tensor in converted.initializer}
    known |= {f"input{i}": value for i, value in enumerate(node.inputs) if value is not None}
    return _splice(b, converted.node, known, [f"output{i}" for i in range(len(node.outputs))], b.opset, {})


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
    body = onnx.FunctionProto.FromString(text)
    given = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    given |= {attribute.name: attribute for attribute in proto.attribute}
    known = {name: value for name, value in zip(body.input, node.inputs, strict=False) if value is not None}
    return _splice(b, body.node, known, body.output[: len(node.outputs)], min(versions), given)


def _splice(
    b: Builder,
    nodes: Sequence[onnx.NodeProto],
    known: dict[str, ir.Value],
    outputs: Sequence[str],
    opset: int,
    given: dict[str, onnx.AttributeProto],
) -> list[ir.Value | None]:
    """Builds serialised nodes of `opset`, converting them in turn. `given` resolves reference attributes."""
    for proto in nodes:
        if any(attribute.type == onnx.AttributeProto.GRAPH for attribute in proto.attribute):
            known |= zip(proto.output, _splice_control_flow(b, proto, known, opset, given), strict=True)
            continue
        resolved = {a.name: given[a.ref_attr_name] if a.ref_attr_name else a for a in proto.attribute}
        values = {name: ir.serde.deserialize_attribute(a).value for name, a in resolved.items() if a.type}
        inputs = [known.get(name) for name in proto.input]
        scratch = Builder(opset, b.scope)
        results: Sequence[ir.Value | None] = scratch.multi(
            proto.op_type, *inputs, outputs=len(proto.output), **values
        )
        if _must_change(made := scratch.nodes[-1], opset, b.opset):
            converted = _convert(b, made, opset)
            results = [converted] if isinstance(converted, ir.Value) else converted
            detach(made)
        else:
            b.nodes.append(made)
        known |= {name: value for name, value in zip(proto.output, results, strict=False) if name and value}
    return [known.get(name) for name in outputs]


def _splice_control_flow(
    b: Builder,
    proto: onnx.NodeProto,
    known: dict[str, ir.Value],
    opset: int,
    given: dict[str, onnx.AttributeProto],
) -> Sequence[ir.Value]:
    """An If, or a Scan along the first axis, which is what definitions use."""
    settings = {a.name: onnx.helper.get_attribute_value(a) for a in proto.attribute}
    operands = [known[name] for name in proto.input if name]

    def results_of(
        builder: Builder, body: onnx.GraphProto, inputs: Sequence[ir.Value] = ()
    ) -> list[ir.Value]:
        visible = known | {formal.name: value for formal, value in zip(body.input, inputs, strict=True)}
        return list(
            filter(None, _splice(builder, body.node, visible, [y.name for y in body.output], opset, given))
        )

    def built(name: str, facts: Sequence[Fact] = ()) -> ir.Graph:
        inner = bodies.inner_builder(b)
        inputs = [bodies.body_input(inner, fact) for fact in facts]
        return bodies.as_body(inner, inputs, results_of(inner, settings[name], inputs))

    if proto.op_type == "If" and (condition := known_values.constant_list(operands[0])):
        return results_of(b, settings["then_branch" if condition[0] else "else_branch"])
    if proto.op_type == "If":
        branches = {name: built(name) for name in settings}
        pairs = zip(*(branch.outputs for branch in branches.values()), strict=True)
        return bodies.control_flow(
            b, "If", operands, [common(*map(fact_of, pair)) for pair in pairs], **branches
        )
    count = settings.get("num_scan_inputs")
    if not count or any(
        any(value) for name, value in settings.items() if name.endswith(("axes", "directions"))
    ):
        raise UnsupportedError(f"its definition has a kind of {proto.op_type} that cannot be spelt out")
    states, length = list(map(fact_of, operands[:-count])), (fact_of(operands[-1]).dims or [None])[0]
    body = built("body", [*states, *map(item_of, operands[-count:])])
    stacked = [stack_of(piece, length) for piece in body.outputs[len(states) :]]
    return bodies.control_flow(b, "Scan", operands, [*states, *stacked], body=body, num_scan_inputs=count)


def _special_case(
    node: ir.Node, source: int, target: int
) -> Callable[[Builder, ir.Node], Replacement] | None:
    """Our own conversion, where onnx's is missing or changes the result."""
    op = node.op_type
    if op in (*traits.SOFTMAXES, "Hardmax") and source < 13:
        return _flattening_softmax
    if op == "Upsample" or (op == "Resize" and source < 11):
        return _early_resize
    if op in ("Clip", "Pad") and source < 11:
        return _early_clip if op == "Clip" else _early_pad
    if op == "Pad" and target < 18 and len(node.inputs) > 3:
        return _pad_of_all_axes
    if op == "Scan" and source < 9:
        return batched_scan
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
        return _shape_slice
    if op in ("Expm1", "Log1p") and find_schema(op, target) is None:
        return _near_zero
    if op == "CastLike" and target < 15:
        return lambda b, node: b.cast_like(*required_inputs(node, 2))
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


def _early_clip(b: Builder, node: ir.Node) -> ir.Value:
    """onnx's converter makes the bounds float32, whatever X is. So it does with Pad's value."""
    return b.Clip(node.inputs[0], attributes(node).get("min"), attributes(node).get("max"))


def _early_pad(b: Builder, node: ir.Node) -> ir.Value:
    given = attributes(node)
    pads = given.get("pads", given.get("paddings"))
    return b.Pad(node.inputs[0], pads and list(pads), given.get("value") or None, mode=given.get("mode"))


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


def _reshape_without_allowzero(b: Builder, node: ir.Node) -> ir.Value:
    """The two forms differ only for an empty result."""
    if attributes(node)["allowzero"] and 0 in (listed_dims(optional_input(node, 1)) or ()):
        raise UnsupportedError("opset 13 cannot reshape to a size of 0")
    return b.Reshape(*node.inputs)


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


def _per_group_norm(b: Builder, node: ir.Node) -> ir.Value:
    """Scale and bias had one item for each group, and from opset 21 have one for each channel."""
    x, scale, bias = required_inputs(node, 3)
    given, channels = attributes(node), b.size(x, 1)
    spread = [given["num_groups"], channels // given["num_groups"]]
    scale, bias = (b.reshape(b.Expand(b.Unsqueeze(v, [1]), spread), [channels]) for v in (scale, bias))
    return b.GroupNormalization(x, scale, bias, **given)


def _even_split(b: Builder, node: ir.Node) -> Replacement:
    (x,), axis, parts = required_inputs(node, 1), attributes(node).get("axis", 0), len(node.outputs)
    size = b.size(x, axis)
    chunk = (size + parts - 1) // parts
    return b.multi("Split", x, [*[chunk] * (parts - 1), size - chunk * (parts - 1)], outputs=parts, axis=axis)


def _shape_slice(b: Builder, node: ir.Node) -> ir.Value:
    given = attributes(node)
    return b.Slice(b.Shape(node.inputs[0]), [given.get("start", 0)], [given.get("end", 2**62)])
