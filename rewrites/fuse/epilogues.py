"""Moves a sum or an activation into the operator that gives its input, which saves a pass over memory."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.shared_sizes import doubtful_sizes, have_one_shape
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals, Replacement, expand, take_over
from onnx_poolgrad.graph.facts import Fact, fact_of
from onnx_poolgrad.graph.nodes import attributes, detach, is_absent, op_key, required_inputs, sort
from onnx_poolgrad.graph.shape_inference import assume
from onnx_poolgrad.operators.activations import (
    ACTIVATION_ATTRIBUTES,
    BY_PRODUCT,
    JUDGED_BY_RESULT,
    activation_gradient,
)
from onnx_poolgrad.operators.registry import SCHEMAS

_TAKING_A_BIAS = ("Convolution", "ConvolutionInputGrad", "MatrixProduct")
_TAKING_A_SUM = (*_TAKING_A_BIAS, "NormalizationGrad", "SeededDropout")


def fuse_epilogues(graph: ir.Graph) -> None:
    """An operand moves only into a node that comes after its producer, so that no cycle can arise."""
    for fuse, key in ((_fuse_activation, (DOMAIN, "Activation")), (_fuse_sum, ("", "Add"))):
        places = {node: place for place, node in enumerate(graph)}
        fused = [dead for node in list(graph) if op_key(node) == key for dead in fuse(node, places)]
        for node in fused:
            detach(node)
        graph.remove(fused)
        sort(graph)


def part_residual_masks(graph: ir.Graph, opset: int) -> None:
    """Takes the activation's gradient out of a norm's again where it also serves a residual sum.

    That costs a pass over memory, but the node no longer holds five tensors of the layer's size at once.
    """

    def parted(b: Builder, node: ir.Node) -> Replacement:
        dy, x, scale, bias, y, *rest = required_inputs(node, len(node.inputs))
        kept = attributes(node) | {"with_sum": None}
        masking = {name: kept.pop(name, None) for name in (*ACTIVATION_ATTRIBUTES, BY_PRODUCT)}
        masked = activation_gradient(b, dy, y, **masking)
        inputs = masked, x, scale, bias, b.absent(x), *rest
        return *b.multi(node.op_type, *inputs, outputs=4, domain=DOMAIN, **kept)[:3], masked

    def is_fused(node: ir.Node) -> bool:
        return _is_native(node, "NormalizationGrad") and bool(attributes(node).get("with_sum"))

    expand(graph, opset, lambda node: parted if is_fused(node) else None, Refusals())


def _fuse_sum(add: ir.Node, places: dict[ir.Node, int]) -> list[ir.Node]:
    found = _later_operand(add, places)
    if found is None or found[0].op_type not in (*_TAKING_A_SUM, "Normalization"):
        return []
    maker, addend = found
    is_bias = (
        maker.op_type in _TAKING_A_BIAS
        and fact_of(addend).dims == list(fact_of(maker.outputs[0]).dims or ())[-1:]
        and not doubtful_sizes(addend)
    )
    if "activation" in attributes(maker) and maker.op_type == "Normalization":
        return []
    if not (is_bias or have_one_shape(maker.outputs[0], addend)):
        return []
    _set_input(maker, "Addend", addend)
    take_over(add.outputs[0], maker.outputs[0])
    detach(add)
    return [add]


def _fuse_activation(activation: ir.Node, places: dict[ir.Node, int]) -> list[ir.Node]:
    """Normalization, perhaps a sum, and an activation become one node, and so do their gradients."""
    (argument, gate), (y,) = required_inputs(activation, 2), activation.outputs
    settings = {
        name: value for name, value in attributes(activation).items() if name in ACTIVATION_ATTRIBUTES
    }
    norm, add, addend = argument.producer(), None, None
    if norm is not None and op_key(norm) == ("", "Add") and settings.get("activation") in JUDGED_BY_RESULT:
        add, (norm, addend) = norm, _later_operand(norm, places) or (None, None)
    if (
        norm is None
        or not _is_native(norm, "Normalization")
        or "activation" in attributes(norm)
        or not is_absent(gate)
    ):
        return []
    if (add is None and argument is not norm.outputs[0]) or (
        addend and not have_one_shape(norm.outputs[0], addend)
    ):
        return []
    masks = [node for value in (argument, y) for node in _readers(value) if _undoes(node, value, settings)]
    backward = _gradient_of(norm, masks[0]) if len(masks) == 1 else None
    if backward is not None and add is None and _readers(masks[0].outputs[0]) != [backward]:
        backward = None
    may_read = {activation, *(masks if backward else ())}
    if argument.is_graph_output() or not may_read.issuperset(_readers(argument)):
        return []

    norm.attributes.update({name: activation.attributes[name] for name in settings})
    take_over(y, norm.outputs[0])
    if addend is not None:
        _set_input(norm, "Addend", addend)
        argument.replace_all_uses_with(norm.outputs[0])
    if backward is None:
        return [activation, *filter(None, [add])]
    mask = masks[0]
    backward.attributes.update(mask.attributes)
    _set_input(backward, "dY", *required_inputs(mask, 1))
    _set_input(backward, "bias", required_inputs(norm, 3)[2])
    if addend is not None:
        _set_input(backward, "Y", norm.outputs[0])
        backward.attributes.add(ir.AttrInt64("with_sum", 1))
        backward.outputs[3].shape = None
        assume(backward.outputs[3], Fact(y.dtype, fact_of(y).dims))
        take_over(mask.outputs[0], backward.outputs[3])
    return [activation, mask, *filter(None, [add])]


def _later_operand(add: ir.Node, places: dict[ir.Node, int]) -> tuple[ir.Node, ir.Value] | None:
    """The node that gives the later of a sum's operands, if it can take in the other one, and that other."""
    earlier, later = sorted(required_inputs(add, 2), key=lambda x: places.get(x.producer(), -1))  # type: ignore[arg-type]
    if _is_a_weight(later):
        earlier, later = later, earlier
    maker = later.producer()
    if maker is None or not _is_native(maker, maker.op_type) or "Addend" not in SCHEMAS[maker.op_type].inputs:
        return None
    is_free = is_absent(
        required_inputs(maker, len(maker.inputs))[SCHEMAS[maker.op_type].inputs.index("Addend")]
    )
    is_alone = later is maker.outputs[0] and _readers(later) == [add] and not later.is_graph_output()
    return (maker, earlier) if is_free and is_alone and earlier.producer() is not maker else None


def _is_a_weight(value: ir.Value) -> bool:
    """Also one that is reshaped to broadcast, which may happen late in the graph's order."""
    maker = value.producer()
    if maker is not None and maker.op_type in ("Reshape", "Transpose", "Unsqueeze"):
        return all(_is_a_weight(x) for x in maker.inputs if x is not None)
    return value.is_initializer() or (maker is not None and maker.op_type == "Constant")


def _gradient_of(norm: ir.Node, mask: ir.Node) -> ir.Node | None:
    """The norm's own gradient node, if it reads the activation's gradient."""
    own = (*norm.inputs[:2], norm.outputs[1] if is_absent(required_inputs(norm, 6)[5]) else norm.inputs[4])
    for node in _readers(mask.outputs[0]):
        if (
            not _is_native(node, "NormalizationGrad")
            or "activation" in attributes(node)
            or mask.outputs[0].is_graph_output()
        ):
            continue
        mean = node.inputs[5]
        while (
            mean is not None
            and mean is not own[2]
            and (maker := mean.producer())
            and maker.op_type == "Reshape"
        ):
            mean = maker.inputs[0]
        if node.inputs[0] is mask.outputs[0] and (*node.inputs[1:3], mean) == own:
            return node
    return None


def _undoes(node: ir.Node, value: ir.Value, settings: dict[str, object]) -> bool:
    if (
        not _is_native(node, "ActivationGrad")
        or node.inputs[1] is not value
        or not is_absent(required_inputs(node, 3)[2])
    ):
        return False
    given = {"alpha": 1.0, **attributes(node)}
    is_result = (maker := value.producer()) is not None and maker.op_type == "Activation"
    agrees = all(given.get(name) == {"alpha": 1.0, **settings}.get(name) for name in ACTIVATION_ATTRIBUTES)
    return agrees and (not is_result or given["activation"] in JUDGED_BY_RESULT)


def _is_native(node: ir.Node, op_type: str) -> bool:
    return op_key(node) == (DOMAIN, op_type) and SCHEMAS[op_type].has_kernel(node)


def _readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if node.op_type != "Shape"]


def _set_input(node: ir.Node, name: str, value: ir.Value) -> None:
    node.replace_input_with(SCHEMAS[node.op_type].inputs.index(name), value)
