"""Our native operators, with channels last, for a graph's float32 layers."""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import (
    OpKey,
    attributes,
    is_absent,
    op_key,
    optional_input,
    required_inputs,
)
from onnx_poolgrad.graph.window import Window
from onnx_poolgrad.operators.convolution.geometry import (
    Convolution,
    is_input_gradient,
    skips_cells,
    window_of,
)
from onnx_poolgrad.operators.pooling.sweeps import window_sweeps
from onnx_poolgrad.operators.registry import SCHEMAS, in_float32
from onnx_poolgrad.operators.resampling import resampling_form
from onnx_poolgrad.operators.stock_norms import Norm, layer_norm, like
from onnx_poolgrad.rewrites.fuse import products
from onnx_poolgrad.rewrites.fuse.layout import is_handed_on, moved_inputs


def native_form(node: ir.Node) -> Rule | None:
    if (rule := _FORMS.get(op_key(node))) is None or (first := optional_input(node, 0)) is None:
        return None
    has_ranks = all(value is None or value.shape is not None for value in node.inputs)
    return rule if has_ranks and first.dtype == ir.DataType.FLOAT else None


def native_resampling(b: Builder, node: ir.Node) -> Replacement | None:
    """For a ResamplingGrad, once its layout is settled."""
    return resampling_form(b, node, has_kernels=True) if in_float32(node) else None


def _window(node: ir.Node, w: ir.Value) -> Window | None:
    """None for the corners in which onnxruntime's own padding differs from ours."""
    try:
        window = window_of(node, w)
    except ModelError:
        return None
    return None if skips_cells(window) else window


def _conv(b: Builder, node: ir.Node) -> Replacement | None:
    (x, w), given = required_inputs(node, 2), attributes(node)
    if (window := _window(node, w)) is None:
        return None
    bias, groups = optional_input(node, 2) or b.absent(x), given.get("group", 1)
    settings = window.attributes() | {"group": groups, "domain": DOMAIN}
    if node.op_type == "Conv":
        return b.channels_first(b.op("Convolution", b.channels_last(x), w, bias, **settings))
    if not is_input_gradient(window, given):
        return None
    sizes = Convolution.transposed_sizes(window, b.sizes(x)[2:], given)
    y_shape = b.vector([b.size(x, 0), *sizes, b.size(w, 1) * groups])
    return b.channels_first(b.op("ConvolutionInputGrad", b.channels_last(x), w, y_shape, bias, **settings))


def _with_channels_last(b: Builder, node: ir.Node) -> Replacement | None:
    """One of our convolutions, as a gradient rule writes it."""
    given, inputs = attributes(node), required_inputs(node, len(node.inputs))
    has_addend = SCHEMAS[node.op_type].inputs[-1] == "Addend" and not is_absent(inputs[-1])
    if given.get("channels_last", 1) or skips_cells(Window.from_attributes(given)) or has_addend:
        return None
    results = b.copy(node, *moved_inputs(b, node), channels_last=None)
    return results if node.op_type == "ConvolutionWeightGrad" else b.channels_first(results[0])


def _average_pool(b: Builder, node: ir.Node) -> Replacement | None:
    """As a depthwise convolution, since onnxruntime has no pool for channels last."""
    (x,), given = required_inputs(node, 1), attributes(node)
    try:
        window, sizes = Window.from_attributes(given), b.sizes(x)
        if len(sizes) != window.rank + 2 or not isinstance(sizes[1], int) or not is_handed_on(x):
            return None
        sweeps = window_sweeps(b, window, sizes[2:])
    except ModelError:
        return None
    has_plain_pads = not window.is_same and max(window.pads) < min(window.kernel_shape)
    if not has_plain_pads or max(window.dilations) > 1 or any(sweep.may_overhang for sweep in sweeps):
        return None
    x, tiles = b.channels_last(x), [sweep.output for sweep in sweeps]
    is_divided = all(sweep.static and sweep.size == sweep.output * sweep.kernel for sweep in sweeps)
    if is_divided and window.strides == window.kernel_shape and not any(window.pads):
        return b.channels_first(
            b.op("AdaptiveAveragePool", x, domain=DOMAIN, output_size=tiles, channels_last=1)
        )

    def means(images: ir.Value, channels: int) -> ir.Value:
        weights = b.Expand(b.constant_like(1 / window.taps, x), [channels, 1, *window.kernel_shape])
        settings = window.attributes() | {"auto_pad": None, "ceil_mode": None, "group": channels}
        return b.op("Convolution", images, weights, b.absent(x), domain=DOMAIN, **settings)

    y = means(x, sizes[1])
    if any(window.pads) and not given.get("count_include_pad"):
        y = b.Div(y, means(b.Expand(b.constant_like(1, x), [1, *sizes[2:], 1]), 1))
    return b.channels_first(y)


def _norm(b: Builder, node: ir.Node) -> Replacement | None:
    is_batch_norm = node.op_type == "BatchNormalization"
    if is_batch_norm and (len(node.outputs) > 1 or attributes(node).get("training_mode")):
        return None
    (x,), norm = required_inputs(node, 1), Norm.of(b, node)
    if norm.scale is None:
        return None
    return like(b, norm.forward(b)[0], x)


def _activation(b: Builder, node: ir.Node) -> Replacement | None:
    (x,), given = required_inputs(node, 1), attributes(node)
    bounds = [constant_list(bound) for bound in node.inputs[1:]]
    kind, alpha = {
        "Clip": ("relu6" if bounds == [[0], [6]] else None, None),
        "Gelu": ("gelu_tanh" if given.get("approximate") == "tanh" else "gelu", None),
        "HardSwish": ("hard_swish", None),
        "LeakyRelu": ("leaky_relu" if given.get("alpha", 0) >= 0 else None, given.get("alpha", 0.01)),
        "Mish": ("mish", None),
        "Relu": ("relu", None),
        "Swish": ("silu", given.get("alpha")),
    }[node.op_type]
    return b.op("Activation", x, b.absent(x), domain=DOMAIN, activation=kind, alpha=alpha) if kind else None


def _empty_pad(b: Builder, node: ir.Node) -> Replacement | None:
    """Nets that take any size pad by the difference of two, which is mostly nothing."""
    return required_inputs(node, 1) if set(constant_list(optional_input(node, 1)) or [1]) == {0} else None


_FORMS: dict[OpKey, Rule] = {
    ("", "AveragePool"): _average_pool,
    **{("", name): _conv for name in traits.CONVOLUTIONS},
    **{("", name): products.matrix_product for name in traits.MATRIX_PRODUCTS},
    ("", "Einsum"): products.einsum,
    ("", "Pad"): _empty_pad,
    ("", "Sum"): lambda b, node: functools.reduce(b.Add, required_inputs(node, len(node.inputs))),
    ("", "Transpose"): products.flipped_weight_gradient,
    **{("", name): _norm for name in (*traits.CHANNEL_NORMS, "RMSNormalization")},
    ("", "LayerNormalization"): layer_norm,
    **{
        ("", name): _activation
        for name in ("Clip", "Gelu", "HardSwish", "LeakyRelu", "Mish", "Relu", "Swish")
    },
    **{(DOMAIN, f"Convolution{part}"): _with_channels_last for part in ("", "InputGrad", "WeightGrad")},
}
