"""Several bodies for one operator, on runtimes that tell functions apart by name alone.

Older onnxruntime ignores `overload` and runs the last function of a name for every node. So each body gets
a name of its own, each node says in an attribute which is its body, and the last function reads that.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx import helper

from onnx_poolgrad.graph.domains import BODY_ATTRIBUTE, DOMAIN

_COMPLAINT = "this_runtime_ignores_overloads__register_the_library_or_upgrade"


def told_apart(bodies: Sequence[onnx.FunctionProto], with_chooser: bool) -> list[onnx.FunctionProto]:
    """The functions to write, in order, for one operator's overloads. Nodes number them as they are here."""
    functions = []
    for number, body in enumerate(bodies):
        named = onnx.FunctionProto()
        named.CopyFrom(body)
        named.name = _own_name(body)
        named.ClearField("overload")
        named.ClearField("attribute")
        functions += [named, _like(body, _checked_call(body, number), body.attribute, body.overload)]
    if with_chooser:
        # Even the branches not taken are inferred and folded, and would fail on another body's inputs.
        nodes = [node for name in bodies[0].input for node in _hidden(name)]
        nodes += _choice(bodies, range(len(bodies)), bodies[0].output)
        functions.append(
            _like(bodies[0], nodes, sorted({name for body in bodies for name in body.attribute}))
        )
    return functions


def renew_choosers(model: ir.Model) -> None:
    """Earlier releases hid values beside their Flatten, which fails for a scalar and hides no matrix."""
    for function in model.functions.values():
        for node in list(function) if function.domain == DOMAIN and not function.overload else ():
            if node.op_type == "Flatten" and (name := node.outputs[0].name or "").endswith("/matrix"):
                axis = ir.node("Constant", [], {"value_ints": [0]}, outputs=[ir.val(f"{name}/axis")])
                function.insert_before(node, axis)
                node.op_type = "Unsqueeze"
                node.resize_inputs(2)
                node.replace_input_with(1, axis.outputs[0])


def _own_name(body: onnx.FunctionProto) -> str:
    return f"{body.name}_{body.overload}"


def _like(
    body: onnx.FunctionProto,
    nodes: list[onnx.NodeProto],
    attributes: Sequence[str],
    overload: str | None = None,
) -> onnx.FunctionProto:
    """A function with the body's signature, whose nodes can read the caller's choice as `wanted`."""
    wanted = helper.make_node("Constant", [], ["wanted"])
    wanted.attribute.add(name="value_int", type=onnx.AttributeProto.INT, ref_attr_name=BODY_ATTRIBUTE)
    imports = [
        *(entry for entry in body.opset_import if not entry.domain),
        helper.make_opsetid(body.domain, 1),
    ]
    return helper.make_function(
        body.domain,
        body.name,
        body.input,
        body.output,
        [wanted, *nodes],
        imports,
        [*attributes, BODY_ATTRIBUTE],
        overload=overload,
    )


def _checked_call(body: onnx.FunctionProto, number: int) -> list[onnx.NodeProto]:
    """Fails for another body's node, which it meets only if a tool has removed the chooser."""
    first, *others = body.input
    return [
        helper.make_node("Constant", [], ["own"], value_int=number),
        helper.make_node("Sub", ["wanted", "own"], ["difference"]),
        helper.make_node("Abs", ["difference"], ["misfit"]),
        helper.make_node("Shape", [first], ["shape"]),
        helper.make_node("Add", ["shape", "misfit"], ["checked_shape"]),
        helper.make_node("Reshape", [first, "checked_shape"], ["checked"], _COMPLAINT),
        helper.make_node(_own_name(body), ["checked", *others], body.output, domain=body.domain),
    ]


def _hidden(name: str) -> list[onnx.NodeProto]:
    """The value again, out of a sequence of mixed ranks, through which nothing is inferred or folded."""
    return [
        helper.make_node("Constant", [], [f"{name}/axis"], value_ints=[0]),
        helper.make_node("Unsqueeze", [name, f"{name}/axis"], [f"{name}/deeper"]),
        helper.make_node("SequenceConstruct", [name, f"{name}/deeper"], [f"{name}/both"]),
        helper.make_node("Constant", [], [f"{name}/first"], value_int=0),
        helper.make_node("SequenceAt", [f"{name}/both", f"{name}/first"], [f"{name}/any"]),
    ]


def _choice(
    bodies: Sequence[onnx.FunctionProto], numbers: range, outputs: Sequence[str]
) -> list[onnx.NodeProto]:
    """A binary search, as protobuf limits how deep graphs may nest."""
    body, middle = bodies[numbers.start], len(numbers) // 2
    if len(numbers) == 1:
        inputs = [f"{name}/any" for name in body.input]
        return [helper.make_node(_own_name(body), inputs, outputs, domain=body.domain)]

    def branch(half: range) -> onnx.GraphProto:
        names = [f"{name}/{half.start}_to_{half.stop}" for name in body.output]
        results = [onnx.ValueInfoProto(name=name) for name in names]
        return helper.make_graph(_choice(bodies, half, names), names[0], [], results)

    limit = f"limit_{numbers[middle]}"
    lower, upper = branch(numbers[:middle]), branch(numbers[middle:])
    return [
        helper.make_node("Constant", [], [limit], value_int=numbers[middle]),
        helper.make_node("Less", ["wanted", limit], [f"below_{limit}"]),
        helper.make_node("If", [f"below_{limit}"], outputs, then_branch=lower, else_branch=upper),
    ]
