"""Spells out the sizes on which onnxruntime and a node's gradient would disagree."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import forms_of
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import attributes, op_key, rank_of, required_inputs
from onnx_poolgrad.graph.shape_rules import misjudged_sizes
from onnx_poolgrad.operators.convolution.geometry import Convolution, skips_cells
from onnx_poolgrad.operators.convolution.inputs import convolve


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


stock_form = forms_of(Conv=_conv_with_same_padding, Resize=_resize_with_misjudged_size)
