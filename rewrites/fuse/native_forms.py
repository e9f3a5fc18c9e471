"""Our native operators for the float32 layers of ONNX and of onnxruntime-training."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnx_poolgrad.autodiff.shared_sizes import doubtful_sizes
from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.facts import fact_of, listed_dims
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import (
    OpKey,
    attributes,
    op_key,
    optional_input,
    output_is_used,
    rank_of,
    required_inputs,
)
from onnx_poolgrad.graph.window import Window
from onnx_poolgrad.operators.convolution.geometry import Convolution, static, window_of
from onnx_poolgrad.operators.guards import shape_faults
from onnx_poolgrad.operators.stock_norms import Norm, like
from onnx_poolgrad.rewrites.fuse.layout import is_handed_on
from onnx_poolgrad.rewrites.fuse.long_sums import reduce_in_stages
from onnx_poolgrad.rewrites.read.lowering import LOWERINGS
from onnx_poolgrad.rewrites.read.lowering.normalization import layer_norm

# Their lowerings are our operators already, or what the layout pass knows.
_LOWERED_EARLY = (
    *("BatchNormInternal", "BatchNormalizationGrad", "BiasFastGeluGrad_dX", "BiasGelu", "BiasGeluGrad_dX"),
    *("ConcatTraining", "FastGelu", "FastGeluGrad", "Gelu", "GeluGrad", "LayerNormalizationGrad"),
    *("LeakyReluGrad", "QuickGelu", "QuickGeluGrad", "ReduceSumTraining", "ReluGrad", "SplitTraining"),
)


def native_form(node: ir.Node) -> Rule | None:
    if node.op_type == "BroadcastGradientArgs":
        return _known_broadcast
    if op_key(node) == (MICROSOFT, "GatherGrad"):
        return _embedding_gradient
    if (rule := _FORMS.get(op_key(node))) is None or (first := optional_input(node, 0)) is None:
        return None
    has_ranks = all(value is None or value.shape is not None for value in node.inputs)
    return rule if has_ranks and first.dtype == ir.DataType.FLOAT else None


def _window(node: ir.Node, w: ir.Value) -> dict[str, Any] | None:
    """None for the corners in which onnxruntime's own padding differs from ours."""
    try:
        window = window_of(node, w)
    except ModelError:
        return None
    skips_cells = any(
        stride > extent + 1 for stride, extent in zip(window.strides, window.extents, strict=True)
    )
    if window.is_same and skips_cells:
        return None
    return window.attributes() | {"group": attributes(node).get("group", 1)}


def _conv(b: Builder, node: ir.Node) -> Replacement | None:
    x, w = required_inputs(node, 2)
    if (window := _window(node, w)) is None:
        return None
    bias = optional_input(node, 2) or b.absent(x)
    return b.channels_first(b.op("Convolution", b.channels_last(x), w, bias, domain=DOMAIN, **window))


def _conv_grad(b: Builder, node: ir.Node) -> Replacement | None:
    dy, x, w = required_inputs(node, 3)
    if (window := _window(node, w)) is None:
        return None
    if dy.is_graph_input():  # Static sizes that do not fit are refused at once. The kernel checks the rest.
        conv = Convolution.of_conv(b, node, x, w)
        shape_faults(b, "dY", dy, [conv.batch, conv.narrow_channels, *conv.narrow])
    dy, x = b.channels_last(dy), b.channels_last(x)
    # The weights' gradient goes first: the input's may then take over dY's memory.
    with_bias = output_is_used(node, 2) or None
    dw, db = b.multi("ConvolutionWeightGrad", dy, x, outputs=2, domain=DOMAIN, with_bias=with_bias, **window)
    if with_bias and not output_is_used(node, 1):
        db = _bias_gradient(b, dy)
    dx = b.op("ConvolutionInputGrad", dy, w, b.shape(x), b.absent(x), domain=DOMAIN, **window)
    return b.channels_first(dx), dw, db if with_bias else None


def _bias_gradient(b: Builder, dy: ir.Value) -> ir.Value:
    cells = range(rank_of(dy) - 1)
    return b.Squeeze(reduce_in_stages(b, "ReduceSum", dy, cells), list(cells))


def _transposed_window(node: ir.Node, w: ir.Value) -> dict[str, Any] | None:
    """That of the convolution of which a ConvTranspose is the input gradient, if there is one."""
    window, given = _window(node, w), attributes(node)
    if window is None or "auto_pad" in window or given.get("output_shape"):
        return None
    extras = zip(given.get("output_padding") or (), window["strides"], strict=False)
    return window if all(extra < stride for extra, stride in extras) else None


def _conv_transpose(b: Builder, node: ir.Node) -> Replacement | None:
    x, w = required_inputs(node, 2)
    if (window := _transposed_window(node, w)) is None:
        return None
    sizes = Convolution.transposed_sizes(Window.from_attributes(window), b.sizes(x)[2:], attributes(node))
    y_shape = b.vector([b.size(x, 0), *sizes, b.size(w, 1) * window["group"]])
    bias = optional_input(node, 2) or b.absent(x)
    return b.channels_first(
        b.op("ConvolutionInputGrad", b.channels_last(x), w, y_shape, bias, domain=DOMAIN, **window)
    )


def _conv_transpose_grad(b: Builder, node: ir.Node) -> Replacement | None:
    dy, x, w = required_inputs(node, 3)
    if dy.is_graph_input() or (window := _transposed_window(node, w)) is None:
        return None  # The lowering checks a dY that the caller feeds.
    dy, x = b.channels_last(dy), b.channels_last(x)
    dw, _ = b.multi("ConvolutionWeightGrad", x, dy, outputs=2, domain=DOMAIN, **window)
    db = _bias_gradient(b, dy)
    return b.channels_first(b.op("Convolution", dy, w, b.absent(x), domain=DOMAIN, **window)), dw, db


def _average_pool(b: Builder, node: ir.Node) -> Replacement | None:
    """As a depthwise convolution, since onnxruntime has no pool for channels last."""
    (x,), given = required_inputs(node, 1), attributes(node)
    try:
        window, sizes = Window.from_attributes(given), b.sizes(x)
        axes = window.axes(spatial) if (spatial := static(sizes[2:])) else None
    except ModelError:
        return None
    overhangs = (
        any(axis.reach > axis.pad_begin + axis.size + axis.pad_end for axis in axes)
        if axes
        else window.ceil_mode
    )
    is_plain = not overhangs and not window.is_same and max(window.pads) < min(window.kernel_shape)
    if not is_plain or max(window.dilations) > 1 or not isinstance(sizes[1], int) or not is_handed_on(x):
        return None
    x = b.channels_last(x)
    if (
        axes
        and all(axis.size == axis.output * axis.kernel and axis.kernel == axis.stride for axis in axes)
        and not any(window.pads)
    ):
        tiles = [axis.output for axis in axes]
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


def _untransposed(w: ir.Value) -> tuple[ir.Value, bool]:
    node = w.producer()
    is_flipped = (
        node is not None
        and op_key(node) == ("", "Transpose")
        and tuple(attributes(node).get("perm", (1, 0))) == (1, 0)
    )
    return (required_inputs(node, 1)[0], True) if node and is_flipped else (w, False)


def _matrix_product(b: Builder, node: ir.Node) -> Replacement | None:
    (x, w), bias, given = required_inputs(node, 2), optional_input(node, 2), attributes(node)
    ranks = [len(fact_of(value).dims or ()) for value in (x, w)]
    is_scaled = given.get("alpha", 1) != 1 or given.get("beta", 1) != 1
    if ranks[0] < 2 or ranks[1] != 2 or is_scaled or given.get("transBatchA") or given.get("transBatchB"):
        return None
    if given.get("transA"):
        if bias is not None or given.get("transB") or ranks[0] != 2:
            return None
        return b.multi("MatrixProductWeightGrad", w, x, outputs=2, domain=DOMAIN)[0]
    w, is_flipped = _untransposed(w)
    is_flipped ^= bool(given.get("transB"))
    y = b.op("MatrixProduct", x, w, b.absent(x), domain=DOMAIN, transposed=is_flipped or None)
    return y if bias is None else b.Add(y, bias)


def _flipped_weight_gradient(b: Builder, node: ir.Node) -> Replacement | None:
    source, is_flipped = _untransposed(node.outputs[0])
    maker = source.producer()
    if (
        not is_flipped
        or maker is None
        or op_key(maker) != (DOMAIN, "MatrixProductWeightGrad")
        or len(source.uses()) > 1
    ):
        return None
    flipped = not attributes(maker).get("transposed")
    return b.multi(
        "MatrixProductWeightGrad", *maker.inputs, outputs=2, domain=DOMAIN, transposed=flipped or None
    )[0]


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
        "Relu": ("relu", None),
        "Swish": ("silu", given.get("alpha")),
    }[node.op_type]
    return b.op("Activation", x, b.absent(x), domain=DOMAIN, activation=kind, alpha=alpha) if kind else None


def _embedding_gradient(b: Builder, node: ir.Node) -> Replacement | None:
    x_shape, indices, dy = required_inputs(node, 3)
    is_table = len(listed_dims(x_shape) or ()) == 2 and attributes(node).get("axis", 0) in (0, -2)
    if not is_table or dy.dtype != ir.DataType.FLOAT or dy.shape is None or indices.shape is None:
        return None
    return b.op("EmbeddingGrad", dy, b.cast(indices, ir.DataType.INT64), x_shape, domain=DOMAIN)


def _sum(b: Builder, node: ir.Node) -> Replacement:
    total, *others = required_inputs(node, len(node.inputs))
    for other in others:
        total = b.Add(total, other)
    return total


def _known_broadcast(b: Builder, node: ir.Node) -> Replacement | None:
    """onnxruntime-training asks at run time along which axes two tensors were broadcast."""
    makers = [shape.producer() for shape in required_inputs(node, 2)]
    tensors = [
        maker.inputs[0] for maker in makers if maker and maker.op_type == "Shape" and not maker.attributes
    ]
    shapes = [dims for x in tensors if x and (dims := fact_of(x).dims) is not None and not doubtful_sizes(x)]
    if len(shapes) < 2:
        return None
    rank = max(map(len, shapes))
    pairs = list(zip(*([*[1] * (rank - len(dims)), *dims] for dims in shapes), strict=True))
    if any(first != second and 1 not in (first, second) for first, second in pairs):
        return None
    return [
        b.constant([axis for axis, pair in enumerate(pairs) if pair[side] == 1 != pair[1 - side]])
        for side in (0, 1)
    ]


_FORMS: dict[OpKey, Rule] = {
    ("", "AveragePool"): _average_pool,
    ("", "Conv"): _conv,
    ("", "ConvTranspose"): _conv_transpose,
    ("", "Gemm"): _matrix_product,
    ("", "MatMul"): _matrix_product,
    ("", "Sum"): _sum,
    ("", "Transpose"): _flipped_weight_gradient,
    (MICROSOFT, "ConvGrad"): _conv_grad,
    (MICROSOFT, "ConvTransposeGrad"): _conv_transpose_grad,
    (MICROSOFT, "FusedMatMul"): _matrix_product,
    **{("", f"{kind}Normalization"): _norm for kind in ("Batch", "Group", "Instance", "RMS")},
    ("", "LayerNormalization"): layer_norm,
    **{("", op): _activation for op in ("Clip", "Gelu", "HardSwish", "LeakyRelu", "Relu", "Swish")},
    **{(MICROSOFT, op): LOWERINGS[MICROSOFT, op] for op in _LOWERED_EARLY},
}
