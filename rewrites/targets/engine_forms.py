"""Other forms of the standard operators that an engine takes only in part, or gets wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.builder import Builder
from onnx_poolgrad.engines import Engine
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.editing import Refusals, Replacement, Rule
from onnx_poolgrad.graph.einsum import einsum_terms
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.nodes import (
    attributes,
    is_absent,
    optional_input,
    output_is_used,
    rank_of,
    required_inputs,
)
from onnx_poolgrad.operators.convolution.substitutes import conv_as_matmul, conv_transpose_as_conv
from onnx_poolgrad.rewrites.targets.devices.placement import reads_data


def engine_form(engine: Engine) -> Callable[[ir.Node], Rule | None]:
    return lambda node: None if node.domain else _RULES[engine.name].get(node.op_type)


def refuse_lacking_types(root: ir.Graph, engine: Engine, refusals: Refusals) -> None:
    for node in root.all_nodes() if engine.lacking_types else ():
        lacking = engine.lacking_types.intersection(value.dtype for value in node.inputs if value is not None)
        if lacking and node.op_type not in ("Cast", "CastLike") and reads_data(node):
            refusals.add(node, f"{engine.name} does not compute in {min(lacking).numpy().name}")


def _has_static_shape(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def _openvino_conv(b: Builder, node: ir.Node) -> Replacement | None:
    """OpenVINO needs the weights' shape to be static."""
    if _has_static_shape(required_inputs(node, 2)[1]):
        return None
    return conv_as_matmul(b, node) if node.op_type == "Conv" else conv_transpose_as_conv(b, node)


def _webgpu_conv(b: Builder, node: ir.Node) -> Replacement | None:
    weights, given = required_inputs(node, 2)[1], attributes(node)
    kernel, pads = b.sizes(weights)[2:], given.get("pads", ())
    if len(kernel) == 3:
        return conv_as_matmul(b, node) if given.get("group", 1) > 1 else None
    # It takes a pointwise convolution with no padding at the start for one with none at all.
    may_be_pointwise = not any(isinstance(size, int) and size > 1 for size in kernel)
    if may_be_pointwise and any(pads) and not any(pads[: len(kernel)]):
        return conv_as_matmul(b, node)
    return None


def _webgpu_conv_transpose(b: Builder, node: ir.Node) -> Replacement | None:
    """It has none for three axes, and a wrong one for groups that turn several channels into one."""
    channels, filters, *kernel = b.sizes(required_inputs(node, 2)[1])
    groups = attributes(node).get("group", 1)
    is_wrong = groups > 1 and channels != groups and not (isinstance(filters, int) and filters > 1)
    return conv_transpose_as_conv(b, node) if is_wrong or len(kernel) == 3 else None


def _webgpu_einsum(b: Builder, node: ir.Node) -> Replacement | None:
    """It broadcasts nothing, so an operand loses the axes along which it would be repeated."""
    inputs, equation = required_inputs(node, len(node.inputs)), attributes(node)["equation"]
    terms, result = einsum_terms(equation, list(map(rank_of, inputs)))
    sizes = [
        list(zip(term, fact_of(x).dims or (), strict=True)) for term, x in zip(terms, inputs, strict=True)
    ]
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


def _webgpu_power(b: Builder, node: ir.Node) -> Replacement | None:
    """It takes no int64 exponent, and fails if it has to repeat an operand along the last axis."""
    x, exponent = required_inputs(node, 2)
    if exponent.dtype != x.dtype and x.dtype is not None and x.dtype.is_floating_point():
        return b.Pow(x, b.cast_like(exponent, x))
    shapes = [list(fact_of(value).dims or ()) for value in (x, exponent)]
    if any(set(dims) <= {1} for dims in shapes) or (shapes[0][-1] == 1) == (shapes[1][-1] == 1):
        return None
    if shapes[0][-1] == 1:
        return b.Pow(b.Expand(x, [b.size(exponent, -1)]), exponent)
    return b.Pow(x, b.Expand(exponent, [b.size(x, -1)]))


def _webgpu_concat(b: Builder, node: ir.Node) -> Replacement | None:
    """onnxruntime would turn four slices of an image into a SpaceToDepth, which runs on the CPU."""
    parts, axis = required_inputs(node, len(node.inputs)), attributes(node)["axis"]
    sources = [part.producer() for part in parts]
    if len(parts) != 4 or not all(source is not None and source.op_type == "Slice" for source in sources):
        return None
    return b.Concat(b.Concat(*parts[:2], axis=axis), *parts[2:], axis=axis)


def _webgpu_resize(b: Builder, node: ir.Node) -> Replacement | None:
    """It interpolates along the last axes only, whichever are resized, and says nothing."""
    (x,), given = required_inputs(node, 1), attributes(node)
    if given.get("mode", "nearest") == "nearest":
        return None
    rank, before, after = rank_of(x), fact_of(x).dims or (), fact_of(node.outputs[0]).dims or ()
    listed = [axis % rank for axis in given.get("axes", range(rank))]
    scales = dict(zip(listed, known_values.constant_list(optional_input(node, 2)) or (), strict=False))
    is_resized = [
        axis in listed and (scales[axis] != 1 if scales else not after or before[axis] != after[axis])
        for axis in range(rank)
    ]
    if is_resized[-1] or not any(is_resized):
        return None
    order, settings = sorted(range(rank), key=is_resized.__getitem__), list(node.inputs[1:])
    if "axes" in given:
        given["axes"] = list(map(order.index, listed))
    else:
        picks = ([*order, *(rank + axis for axis in order)], order, order)
        settings = [v if v is None or is_absent(v) else b.Gather(v, pick) for v, pick in zip(settings, picks, strict=False)]
    return b.transpose(b.Resize(b.transpose(x, order), *settings, **given), list(map(order.index, range(rank))))


def _dropout(b: Builder, node: ir.Node) -> Replacement | None:
    """OpenVINO has Dropout for inference only."""
    (x,), ratio, is_training = required_inputs(node, 1), optional_input(node, 1), optional_input(node, 2)
    if is_training is None or known_values.constant_list(is_training) == [False]:
        return None
    if known_values.constant_list(ratio) == [0] and not output_is_used(node, 1):
        return x
    single = ir.DataType.FLOAT
    share = b.Mul(b.constant(0.5) if ratio is None else b.cast(ratio, single), b.cast(is_training, single))
    seed: Any = attributes(node).get("seed")
    noise = b.RandomUniformLike(x, dtype=int(single), seed=None if seed is None else float(seed))
    mask = b.GreaterOrEqual(noise, share)
    return b.Where(mask, b.Div(x, b.cast_like(b.Sub(1, share), x)), 0), mask


def _dropout_with_unused_mask(b: Builder, node: ir.Node) -> Replacement | None:
    """onnxruntime's optimiser removes such a node, even in training mode."""
    return None if output_is_used(node, 1) else _dropout(b, node)


def _double_softplus(b: Builder, node: ir.Node) -> Replacement | None:
    """onnxruntime has no kernel for it."""
    (x,) = required_inputs(node, 1)
    return (
        b.Add(b.Relu(x), b.Log(b.Add(b.Exp(b.Neg(b.Abs(x))), 1))) if x.dtype == ir.DataType.DOUBLE else None
    )


def _reduce_sum(b: Builder, node: ir.Node) -> Replacement | None:
    """Axis by axis, if even the number of axes is known only at run time, as after a symbolic broadcast."""
    (x,), axes, given = required_inputs(node, 1), optional_input(node, 1), attributes(node)
    if axes is None or _has_static_shape(axes):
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


_RULES: dict[str, dict[str, Rule]] = {
    "onnxruntime": {"Dropout": _dropout_with_unused_mask, "Softplus": _double_softplus},
    "cuda": {"Dropout": _dropout_with_unused_mask},
    "openvino": {
        "Conv": _openvino_conv,
        "ConvTranspose": _openvino_conv,
        "Dropout": _dropout,
        "ReduceSum": _reduce_sum,
    },
    "webgpu": {
        "Dropout": _dropout_with_unused_mask,
        "Conv": _webgpu_conv,
        "ConvTranspose": _webgpu_conv_transpose,
        "Concat": _webgpu_concat,
        "Einsum": _webgpu_einsum,
        "Pow": _webgpu_power,
        "Resize": _webgpu_resize,
    },
}
