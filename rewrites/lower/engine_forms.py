"""Other forms of the standard operators that an engine takes only in part, or gets wrong."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.engines import Engine
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals, Replacement, forms_of
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import (
    attributes,
    op_key,
    optional_input,
    output_is_used,
    rank_of,
    required_inputs,
)
from onnx_poolgrad.graph.shape_rules import misjudged_sizes
from onnx_poolgrad.operators.convolution.geometry import Convolution, skips_cells
from onnx_poolgrad.operators.convolution.inputs import convolve
from onnx_poolgrad.operators.convolution.substitutes import conv_as_matmul, conv_transpose_as_conv
from onnx_poolgrad.operators.draws import DRAWS
from onnx_poolgrad.rewrites.lower.devices.hashes import by_estimate
from onnx_poolgrad.rewrites.lower.devices.placement import is_static, reads_data


def refuse_lacking_types(root: ir.Graph, engine: Engine, refusals: Refusals) -> None:
    for node in root.all_nodes() if engine.lacking_types else ():
        lacking = engine.lacking_types.intersection(value.dtype for value in node.inputs if value is not None)
        if lacking and node.op_type not in traits.CASTS and reads_data(node):
            refusals.add(node, f"{engine.name} does not compute in {min(lacking).numpy().name}")


def _conv_with_same_padding(b: Builder, node: ir.Node) -> ir.Value | None:
    """onnxruntime refuses it with dilations, and shifts windows that skip cells."""
    if not node.attributes.get_string("auto_pad", "").startswith("SAME"):
        return None
    x, w = required_inputs(node, 2)
    readers = {op_key(reader) for value in (x, w) for reader in value.consumers()}
    if readers.isdisjoint([(DOMAIN, "ConvolutionInputGrad"), (DOMAIN, "ConvolutionWeightGrad")]):
        return None
    conv = Convolution.of_conv(b, node, x, w)
    is_affected = max(conv.window.dilations) > 1 or skips_cells(conv.window)
    return convolve(b, conv, x, *node.inputs[1:]) if is_affected else None


def _resize_with_misjudged_size(b: Builder, node: ir.Node) -> ir.Value | None:
    """onnxruntime folds Shape nodes by the size that onnx infers, so a wrong one is given outright."""
    if not (true := misjudged_sizes(node)):
        return None
    (x,), settings, scales = required_inputs(node, 1), attributes(node), constant_list(node.inputs[2]) or []
    if settings.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    settings.pop("keep_aspect_ratio_policy", None)
    rank = rank_of(x)
    listed = {
        axis % rank: scale for axis, scale in zip(settings.pop("axes", range(rank)), scales, strict=False)
    }
    others = [1.0 if axis in true else listed.get(axis, 1.0) for axis in range(rank)]
    if set(others) != {1}:
        scaled = b.Resize(x, None, others, **settings)
        if scaled.shape == x.shape:
            raise UnsupportedError("its scales give other sizes than onnx infers; give it sizes instead")
        x = scaled
    return b.Resize(x, None, None, [true.get(axis, b.size(x, axis)) for axis in range(rank)], **settings)


def _openvino_conv(b: Builder, node: ir.Node) -> Replacement | None:
    """OpenVINO needs the weights' shape to be static."""
    if is_static(required_inputs(node, 2)[1]):
        return None
    return conv_as_matmul(b, node) if node.op_type == "Conv" else conv_transpose_as_conv(b, node)


def _dropout(b: Builder, node: ir.Node) -> Replacement | None:
    """OpenVINO has Dropout for inference only."""
    (x,), ratio, is_training = required_inputs(node, 1), optional_input(node, 1), optional_input(node, 2)
    if is_training is None or constant_list(is_training) == [False]:
        return None
    if constant_list(ratio) == [0] and not output_is_used(node, 1):
        return x
    seed = attributes(node).get("seed")
    noise = b.RandomUniformLike(x, dtype=int(ir.DataType.FLOAT), seed=None if seed is None else float(seed))
    return DRAWS["Dropout"](b, node, lambda shape: noise)


def _dropout_with_unused_mask(b: Builder, node: ir.Node) -> Replacement | None:
    """onnxruntime's optimiser removes such a node, even in training mode."""
    return None if output_is_used(node, 1) else _dropout(b, node)


def _double_softplus(b: Builder, x: ir.Value) -> ir.Value | None:
    """onnxruntime has no kernel for it."""
    if x.dtype != ir.DataType.DOUBLE:
        return None
    return b.Add(b.Relu(x), b.Log(b.Add(b.Exp(b.Neg(b.Abs(x))), 1)))


def _reduce_sum(b: Builder, x: ir.Value, axes: ir.Value | None = None, **given: int) -> ir.Value | None:
    """Axis by axis, if even the number of axes is known only at run time, as after a symbolic broadcast."""
    if axes is None or is_static(axes):
        return None
    if not given.get("keepdims", 1) or not given.get("noop_with_empty_axes"):
        raise UnsupportedError("OpenVINO needs the number of its axes to be static")
    rank = rank_of(x)
    # The filler, which names no axis, keeps the list from being empty.
    listed = b.Concat(axes, [rank], axis=0)
    for axis, size in enumerate(b.sizes(x)):
        if size == 1:
            continue
        is_named = b.cast(b.Or(b.Equal(listed, axis), b.Equal(listed, axis - rank)), ir.DataType.INT64)
        start = b.ReduceMax(is_named, keepdims=1)
        # The axis' items are followed by their sum, and the slice takes the ones or the other.
        both = b.Concat(x, b.reduce("ReduceSum", x, [axis], keepdims=True), axis=axis)
        x = b.Slice(both, b.Mul(start, size), b.Add(start, size), [axis])
    return x


# On these nodes' sizes onnxruntime and their gradients would disagree.
stock_form = forms_of(Conv=_conv_with_same_padding, Resize=_resize_with_misjudged_size)
dropout_form = forms_of(Dropout=_dropout_with_unused_mask)
cpu_form = forms_of(Dropout=_dropout_with_unused_mask, Softplus=_double_softplus)
openvino_form = forms_of(
    Conv=_openvino_conv,
    ConvTranspose=_openvino_conv,
    Dropout=_dropout,
    Mod=by_estimate,
    ReduceSum=_reduce_sum,
)
