"""Mends the nodes that PyTorch's exporters write, and that are invalid or that onnxruntime rejects."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.sums import is_sequence
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import mend
from onnx_poolgrad.graph.facts import Fact, input_fact
from onnx_poolgrad.graph.fills import fill_of
from onnx_poolgrad.graph.known_values import constant
from onnx_poolgrad.graph.nodes import attributes, optional_input, required_inputs, subgraphs
from onnx_poolgrad.graph.pytorch_calls import call_of, is_from_pytorch
from onnx_poolgrad.graph.shape_inference import declare, infer_model
from onnx_poolgrad.graph.walking import downstream


def mend_exporter_faults(model: ir.Model) -> None:
    """Takes an inferred model, and leaves it inferred."""
    mends = _MENDS | (_MENDS_OF_MEANING if is_from_pytorch(model) else {})
    if mend(model, {("", op_type): function for op_type, function in mends.items()}):
        infer_model(model)


def _convolution(b: Builder, node: ir.Node) -> None:
    kernel, given = list(input_fact(node, 1).dims or ())[2:], attributes(node)
    if len(input_fact(node, 2).dims or ()) > 1 and fill_of(node.inputs[2]) == 0:
        node.resize_inputs(2)  # A conv3d without a bias gets zeros of shape [channels, 2].

    dilations, strides = (given.get(name, [1] * len(kernel)) for name in ("dilations", "strides"))
    sizes = [size for size in kernel if isinstance(size, int)]
    is_same = node.op_type == "Conv" and given.get("auto_pad") == "SAME_UPPER" and set(strides) == {1}
    if is_same and max(dilations) > 1 and len(sizes) == len(dilations):
        totals = [(size - 1) * dilation for size, dilation in zip(sizes, dilations, strict=True)]
        _set(node, "pads", [*(total // 2 for total in totals), *(total - total // 2 for total in totals)])
        del node.attributes["auto_pad"]

    # PyTorch allows an output padding up to the dilation. Each stride of it is one more input, of zeros.
    pairs = zip(given.get("output_padding", ()), strides, strict=False)
    extra = [divmod(padding, stride) for padding, stride in pairs if stride]
    is_explicit = "output_shape" not in given and given.get("auto_pad", "NOTSET") == "NOTSET"
    if is_explicit and any(whole > 0 for whole, _ in extra):
        ends = [whole for whole, _ in extra]
        node.replace_input_with(0, b.Pad(node.inputs[0], [*[0] * (len(ends) + 4), *ends]))
        _set(node, "output_padding", [rest for _, rest in extra])


def _short_convolution(b: Builder, node: ir.Node) -> None:
    """PyTorch lets a list of one number stand for all axes."""
    rank, given = len(input_fact(node, 1).dims or ()) - 2, attributes(node)
    for name in ("dilations", "output_padding", "pads", "strides"):
        if rank > 1 and len(given.get(name, ())) == 1 + (name == "pads"):
            _set(node, name, [item for item in given[name] for _ in range(rank)])
    _convolution(b, node)


def _fold(b: Builder, node: ir.Node) -> None:
    """TorchScript lists both ends of each axis in turn. PyTorch pads them alike."""
    pads = list(attributes(node).get("pads", ()))
    if pads and pads[::2] == pads[1::2]:
        _set(node, "pads", pads[::2] * 2)


def _range(b: Builder, node: ir.Node) -> None:
    """`arange(1.0, 4)` has bounds of two types."""
    bounds = required_inputs(node, 3)
    types = {bound.dtype for bound in bounds if bound.dtype is not None}
    floats = [dtype for dtype in types if dtype.is_floating_point()]
    for index, bound in enumerate(bounds) if len(types) > 1 and len(floats) == 1 else ():
        node.replace_input_with(index, b.cast(bound, floats[0]))


def _masking(b: Builder, node: ir.Node) -> None:
    """From opset 23, attention with dropout adds a boolean mask to its scores."""
    scores, mask = required_inputs(node, 2)
    if mask.dtype == ir.DataType.BOOL and scores.dtype and call_of(node).function.endswith("attention"):
        zero, least = (b.constant_like(number, scores) for number in (0, scores.dtype.min))
        node.replace_input_with(1, b.Where(mask, zero, least))


def _set(node: ir.Node, name: str, items: list[int]) -> None:
    node.attributes.add(ir.AttrInt64s(name, items))


def _unbind(b: Builder, node: ir.Node) -> None:
    """onnxruntime drops the axis, as PyTorch meant. By ONNX a given length would keep it."""
    length = constant(optional_input(node, 1))
    if length is not None and length.tolist() == 1 and not attributes(node).get("keepdims", 1):
        node.resize_inputs(1)
        # The exporter's own annotations count on the axis.
        later = downstream(node.graph.all_nodes() if node.graph else (), node.outputs)
        inner = [
            x for y in later if (maker := y.producer()) for body in subgraphs(maker) for x in body.inputs
        ]
        for value in (*later, *filter(is_sequence, inner)):
            declare(value, Fact(value.dtype))


_MENDS = {"Conv": _convolution, "ConvTranspose": _convolution, "SplitToSequence": _unbind}
# These count on what PyTorch meant.
_MENDS_OF_MEANING = {
    "Add": _masking,
    "Col2Im": _fold,
    "Conv": _short_convolution,
    "ConvTranspose": _short_convolution,
    "Range": _range,
}
