"""Moves a sum or an activation into the operator that gives its input, which saves a pass over memory."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.shared_sizes import doubtful_sizes, have_one_shape
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals, Replacement, expand, take_over
from onnx_poolgrad.graph.facts import Fact, dims_of, fact_of
from onnx_poolgrad.graph.matching import (
    ABSENT,
    ANY,
    Match,
    look_through,
    made_by,
    match,
    op,
    readers,
)
from onnx_poolgrad.graph.names import give_provisional_name, stem
from onnx_poolgrad.graph.nodes import attributes, detach, is_absent, op_key, required_inputs, sort
from onnx_poolgrad.graph.shape_inference import assume
from onnx_poolgrad.operators.activations import (
    ACTIVATION_ATTRIBUTES,
    BY_PRODUCT,
    JUDGED_BY_RESULT,
    activation_gradient,
)
from onnx_poolgrad.operators.registry import SCHEMAS

_TAKING_A_BIAS = ("Convolution", "ConvolutionInputGrad", "MatrixProduct", "QuantizedProduct")
_TAKING_A_SUM = (*_TAKING_A_BIAS, "Normalization", "NormalizationGrad", "SeededDropout")


def _has_kernel(node: ir.Node) -> bool:
    return SCHEMAS[node.op_type].has_kernel(node)


def _is_plain(node: ir.Node) -> bool:
    return "activation" not in node.attributes and _has_kernel(node)


_NORM = op.Normalization("x", "scale", "bias", ANY, "mean", "inverse", domain=DOMAIN, when=_is_plain)
_NORM_GRADIENT = op.NormalizationGrad("dy", "x", "scale", ANY, ANY, "mean", domain=DOMAIN, when=_is_plain)
_UNGATED_GRADIENT = op.ActivationGrad(ANY, ANY, ABSENT, domain=DOMAIN, when=_has_kernel)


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
        is_gradient = op_key(node) == (DOMAIN, "NormalizationGrad")
        return is_gradient and bool(attributes(node).get("with_sum")) and _has_kernel(node)

    expand(graph, opset, lambda node: parted if is_fused(node) else None, Refusals())


def _fuse_sum(add: ir.Node, places: dict[ir.Node, int]) -> list[ir.Node]:
    if (found := _later_operand(add, places)) is None:
        return []
    maker, addend = found
    y = maker.outputs[0]
    may_be_bias = maker.op_type in _TAKING_A_BIAS and fact_of(addend).dims == dims_of(y)[-1:]
    fits = (may_be_bias and not doubtful_sizes(addend)) or have_one_shape(y, addend)
    if not fits or (maker.op_type == "Normalization" and "activation" in maker.attributes):
        return []
    _set_input(maker, "Addend", addend)
    _become(add.outputs[0], y)
    detach(add)
    return [add]


def _fuse_activation(activation: ir.Node, places: dict[ir.Node, int]) -> list[ir.Node]:
    """Normalization, perhaps a sum, and an activation become one node, and so do their gradients."""
    (argument, gate), (y,) = required_inputs(activation, 2), activation.outputs
    settings = {
        name: value for name, value in attributes(activation).items() if name in ACTIVATION_ATTRIBUTES
    }
    may_judge_by_result = settings.get("activation") in JUDGED_BY_RESULT
    add, normed, addend = made_by(argument, "Add"), argument, None
    if add and may_judge_by_result and (summed := _later_operand(add, places)):
        normed, addend = summed[0].outputs[0], summed[1]
    found = match(_NORM.named("y"), normed)
    if not found or not is_absent(gate) or (addend and not have_one_shape(normed, addend)):
        return []
    norm, judged = found.node("y"), [*argument.uses(), *(y.uses() if may_judge_by_result else ())]
    masks = [node for node, index in judged if index == 1 and _undoes(node, settings)]
    backward = _gradient_of(found, masks[0].outputs[0]) if len(masks) == 1 else None
    if backward is not None and add is None and readers(masks[0].outputs[0]) != [backward]:
        backward = None
    may_read = {activation, *(masks if backward else ())}
    if argument.is_graph_output() or not may_read.issuperset(readers(argument)):
        return []

    norm.attributes.update({name: activation.attributes[name] for name in settings})
    _become(y, norm.outputs[0])
    if addend is not None:
        _set_input(norm, "Addend", addend)
        argument.replace_all_uses_with(norm.outputs[0])
    if backward is None:
        return [activation, *filter(None, [add])]
    mask = masks[0]
    backward.attributes.update(mask.attributes)
    _set_input(backward, "dY", *required_inputs(mask, 1))
    _set_input(backward, "bias", found["bias"])
    if addend is not None:
        _set_input(backward, "Y", norm.outputs[0])
        backward.attributes.add(ir.AttrInt64("with_sum", 1))
        backward.outputs[3].shape = None
        assume(backward.outputs[3], Fact(y.dtype, fact_of(y).dims))
        take_over(mask.outputs[0], backward.outputs[3])
    return [activation, mask, *filter(None, [add])]


def _become(result: ir.Value, fused: ir.Value) -> None:
    """The fused node's output now holds another tensor, so it must not keep the name that the user knows."""
    give_provisional_name(fused, stem(result))
    take_over(result, fused)


def _later_operand(add: ir.Node, places: dict[ir.Node, int]) -> tuple[ir.Node, ir.Value] | None:
    """The node that gives the later of a sum's operands, if it can take in the other one, and that other."""
    earlier, later = sorted(required_inputs(add, 2), key=lambda x: places.get(x.producer(), -1))  # type: ignore[arg-type]
    if _is_a_weight(later):
        earlier, later = later, earlier
    maker = made_by(later, *_TAKING_A_SUM, domain=DOMAIN)
    if maker is None or not _has_kernel(maker) or earlier in maker.outputs:
        return None
    is_free = is_absent(required_inputs(maker, len(maker.inputs))[_place(maker, "Addend")])
    is_alone = later is maker.outputs[0] and readers(later) == [add] and not later.is_graph_output()
    return (maker, earlier) if is_free and is_alone else None


def _is_a_weight(value: ir.Value) -> bool:
    """Also one that is widened, or reshaped to broadcast, which may happen late in the graph's order."""
    if maker := made_by(value, "Cast", "Reshape", "Transpose", "Unsqueeze"):
        return all(_is_a_weight(x) for x in maker.inputs if x is not None)
    return value.is_initializer() or made_by(value, "Constant") is not None


def _gradient_of(norm: Match, dy: ir.Value) -> ir.Node | None:
    """The norm's own gradient node, if it takes this gradient."""
    mean = norm.node("y").outputs[1] if is_absent(norm["inverse"]) else norm["mean"]
    own = dy, norm["x"], norm["scale"], look_through(mean, ["Reshape"])
    for node in () if dy.is_graph_output() else readers(dy):
        m = match(_NORM_GRADIENT, node)
        if m and (m["dy"], m["x"], m["scale"], look_through(m["mean"], ["Reshape"])) == own:
            return node
    return None


def _undoes(node: ir.Node, settings: dict[str, object]) -> bool:
    """Whether the node is the gradient of an activation with these settings."""
    given, own = {"alpha": 1.0, **attributes(node)}, {"alpha": 1.0, **settings}
    agrees = all(given.get(name) == own.get(name) for name in ACTIVATION_ATTRIBUTES)
    return agrees and match(_UNGATED_GRADIENT, node) is not None


def _place(node: ir.Node, name: str) -> int:
    return SCHEMAS[node.op_type].inputs.index(name)


def _set_input(node: ir.Node, name: str, value: ir.Value) -> None:
    node.replace_input_with(_place(node, name), value)
