"""Operators for which the WebGPU provider has a kernel that fails, or is wrong, in some cases."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.builder import Builder, Operand
from onnx_poolgrad.graph.editing import Replacement, forms_of
from onnx_poolgrad.graph.einsum import einsum_terms
from onnx_poolgrad.graph.facts import dims_of, is_float
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, is_absent, optional_input, rank_of, required_inputs
from onnx_poolgrad.operators.convolution.substitutes import conv_as_matmul, conv_transpose_as_conv


def _conv(b: Builder, node: ir.Node) -> Replacement | None:
    weights, given = required_inputs(node, 2)[1], attributes(node)
    kernel, pads = b.sizes(weights)[2:], given.get("pads", ())
    if len(kernel) == 3:
        return conv_as_matmul(b, node) if given.get("group", 1) > 1 else None
    # It takes a pointwise convolution with no padding at the start for one with none at all.
    may_be_pointwise = not any(isinstance(size, int) and size > 1 for size in kernel)
    if may_be_pointwise and any(pads) and not any(pads[: len(kernel)]):
        return conv_as_matmul(b, node)
    return None


def _conv_transpose(b: Builder, node: ir.Node) -> Replacement | None:
    """It has none for three axes, and a wrong one for groups that turn several channels into one."""
    channels, filters, *kernel = b.sizes(required_inputs(node, 2)[1])
    groups = attributes(node).get("group", 1)
    is_wrong = groups > 1 and channels != groups and not (isinstance(filters, int) and filters > 1)
    return conv_transpose_as_conv(b, node) if is_wrong or len(kernel) == 3 else None


def _einsum(b: Builder, *inputs: ir.Value, equation: str) -> Replacement | None:
    """It broadcasts nothing, so an operand loses the axes along which it would be repeated."""
    terms, result = einsum_terms(equation, list(map(rank_of, inputs)))
    sizes = [list(zip(term, dims_of(x), strict=True)) for term, x in zip(terms, inputs, strict=True)]
    wide = {letter for pairs in sizes for letter, size in pairs if size != 1}
    repeated = [
        [i for i, (letter, size) in enumerate(pairs) if size == 1 and letter in wide] for pairs in sizes
    ]
    if "..." not in equation and not any(repeated):
        return None
    kept = [
        "".join(c for i, c in enumerate(term) if i not in axes)
        for term, axes in zip(terms, repeated, strict=True)
    ]
    operands = [b.Squeeze(x, axes) if axes else x for x, axes in zip(inputs, repeated, strict=True)]
    return b.Einsum(*operands, equation=f"{','.join(kept)}->{result}")


def _power(b: Builder, x: ir.Value, exponent: ir.Value) -> Replacement | None:
    """It takes no int64 exponent, and fails if it has to repeat an operand along the last axis."""
    if exponent.dtype != x.dtype and is_float(x):
        return b.Pow(x, b.cast_like(exponent, x))
    shapes = [dims_of(value) for value in (x, exponent)]
    if any(set(dims) <= {1} for dims in shapes) or (shapes[0][-1] == 1) == (shapes[1][-1] == 1):
        return None
    if shapes[0][-1] == 1:
        return b.Pow(b.Expand(x, [b.size(exponent, -1)]), exponent)
    return b.Pow(x, b.Expand(exponent, [b.size(x, -1)]))


def _concat(b: Builder, *parts: ir.Value, axis: int) -> Replacement | None:
    """onnxruntime would turn four slices of an image into a SpaceToDepth, which runs on the CPU."""
    if len(parts) != 4 or not all(made_by(part, "Slice") for part in parts):
        return None
    return b.Concat(b.Concat(*parts[:2], axis=axis), *parts[2:], axis=axis)


def _resize(b: Builder, node: ir.Node) -> Replacement | None:
    """It interpolates along the last axes only, whichever are resized, and says nothing."""
    (x,), given = required_inputs(node, 1), attributes(node)
    if given.get("mode", "nearest") == "nearest":
        return None
    rank, before, after = rank_of(x), dims_of(x), dims_of(node.outputs[0])
    listed = [axis % rank for axis in given.get("axes", range(rank))]
    scales = dict(zip(listed, known_values.constant_list(optional_input(node, 2)) or (), strict=False))
    is_resized = [
        axis in listed and (scales[axis] != 1 if scales else not after or before[axis] != after[axis])
        for axis in range(rank)
    ]
    if is_resized[-1] or not any(is_resized):
        return None
    if given.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError("WebGPU keeps an aspect ratio only with the channels first")
    # Every axis is listed, as onnxruntime misreads `axes` when it moves a Transpose through the node.
    order, count = sorted(range(rank), key=is_resized.__getitem__), len(listed)
    picks = [listed.index(axis) if axis in listed else count + axis for axis in order]

    def per_axis(values: ir.Value | None, others: Operand) -> ir.Value | None:
        return (
            None if values is None or is_absent(values) else b.Gather(b.Concat(values, others, axis=0), picks)
        )

    roi = None
    if given.get("coordinate_transformation_mode") == "tf_crop_and_resize" and (box := node.inputs[1]):
        ends = (per_axis(b.Slice(box, [i * count], [(i + 1) * count]), [i] * rank) for i in (0, 1))
        roi = b.Concat(*ends, axis=0)
    settings = per_axis(optional_input(node, 2), [1] * rank), per_axis(optional_input(node, 3), b.shape(x))
    y = b.Resize(b.transpose(x, order), roi, *settings, **given | {"axes": None})
    return b.transpose(y, list(map(order.index, range(rank))))


form = forms_of(
    Concat=_concat, Conv=_conv, ConvTranspose=_conv_transpose, Einsum=_einsum, Pow=_power, Resize=_resize
)
