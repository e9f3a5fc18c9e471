"""Keeps the channels last from one of our operators to the next.

Each of them hands its result on through a Transpose to channels first. A node that reads such a Transpose is
rebuilt to work before it, and ends in one itself. Those that nothing reads any more are then removed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import TO_CHANNELS_FIRST, Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals, Replacement, Rule, expand, first_of, forms_of
from onnx_poolgrad.graph.facts import Dim, Fact, dims_of, fact_of, is_float, listed_dims, reduced_axes
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.matching import Match, made_by, match, op
from onnx_poolgrad.graph.nodes import (
    attributes,
    is_absent,
    is_used,
    optional_input,
    output_is_used,
    rank_of,
    required_inputs,
    transposition,
)
from onnx_poolgrad.graph.shape_inference import assume
from onnx_poolgrad.graph.window import NO_POSITION
from onnx_poolgrad.operators.long_sums import is_long
from onnx_poolgrad.operators.pooling.pairs import window_of
from onnx_poolgrad.operators.registry import SCHEMAS
from onnx_poolgrad.operators.resampling import interpolated

_Moved = Callable[[Builder, ir.Node], Sequence[ir.Value] | None]
"""Builds a node's outputs with channels last, or gives None."""

_MOVED_ALREADY = "onnx_poolgrad.moved"
# CastLike's second input need not broadcast. A Dropout hands its mask on in the same layout.
_ELEMENTWISE = traits.ELEMENTWISE - {"CastLike"} | {"Activation", "ActivationGrad", "Dropout"}
_POOLS = {
    *("AdaptiveAveragePool", "AdaptiveAveragePoolGrad", "AveragePoolGrad", "MaxPoolGrad"),
    *("MaxPoolGradFromPositions", "MaxPoolWithPositions"),
}


class Layout:
    def __init__(self) -> None:
        self._shapes: set[tuple[Dim, ...]] = set()
        """Of the tensors that are kept with channels last, as they would be with channels first."""

    def form(self, node: ir.Node) -> Rule | None:
        op_type = node.op_type
        if node.domain not in ("", DOMAIN) or not node.inputs:
            return None
        if op_type == "Transpose":
            if is_handed_on(node.outputs[0]):
                self._shapes.add(tuple(dims_of(node.outputs[0])))
            return _merged_transposes
        if _MOVED_ALREADY in node.meta and op_type != "Shape":
            return None
        if op_type.startswith("Normalization") and node.domain == DOMAIN:
            is_first = (
                not attributes(node).get("channels_last", 1) and node.outputs[0].dtype == ir.DataType.FLOAT
            )
            return functools.partial(_handed_on, _flagged) if is_first else None
        if op_type == "Expand" and tuple(dims_of(node.outputs[0])) in self._shapes:
            return functools.partial(_handed_on, _expand)
        if op_type == "Reshape" and (found := match(_CHANNEL_SHUFFLE, node)):
            return functools.partial(_handed_on, lambda b, _: _shuffle(b, found))
        if op_type == "Resize":
            moving = functools.partial(_handed_on, _resize) if is_handed_on(node.inputs[0]) else None
            return first_of(moving, _fenced_resize)
        images = node.inputs if op_type in _ELEMENTWISE or op_type == "Concat" else node.inputs[:1]
        if not any(map(is_handed_on, images)):
            return None
        if op_type == "Shape" or op_type in traits.REDUCTIONS:
            return _shape if op_type == "Shape" else _reduction
        moved = _flagged if op_type in _POOLS and node.domain == DOMAIN else _MOVED.get(op_type)
        return None if moved is None else functools.partial(_handed_on, moved)


def simplify_transposes(graph: ir.Graph, opset: int, refusals: Refusals) -> None:
    """One that moves only axes of size 1, as after a global pool, is a Reshape, which copies nothing."""

    def as_reshape(b: Builder, node: ir.Node) -> Replacement | None:
        found, dims = transposition(node.outputs[0]), fact_of(node.inputs[0]).dims
        if found is None or dims is None:
            return None
        if (order := [axis for axis in found[1] if dims[axis] != 1]) != sorted(order):
            return None
        sizes = [b.size(found[0], axis) for axis in found[1]]
        known = [size if isinstance(size, int) else -1 for size in sizes]
        return b.reshape(found[0], known if known.count(-1) == 1 and 0 not in known else sizes)

    expand(graph, opset, forms_of(Transpose=as_reshape), refusals)


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _moved_shape(b: Builder, shape: ir.Value, rank: int) -> ir.Value:
    """A shape with the channels last. That of a tensor which is handed on was made from such a one."""
    if gather := made_by(shape, "Gather"):
        source, order = required_inputs(gather, 2)
        if dims_of(source) == [rank] and constant_list(order) == [0, rank - 1, *range(1, rank - 1)]:
            return source
    return b.Gather(shape, _to_last(rank))


def is_handed_on(value: ir.Value | None) -> bool:
    """With three axes the same Transpose also swaps time and features, so there it must be one of ours."""
    if value is None or (found := transposition(value)) is None:
        return False
    rank = len(found[1])
    return found[1] == [0, rank - 1, *range(1, rank - 1)] and (rank > 3 or TO_CHANNELS_FIRST in value.meta)


def _handed_on(moved: _Moved, b: Builder, node: ir.Node) -> Replacement | None:
    if any(x is not None and x.shape is None for x in node.inputs) or (results := moved(b, node)) is None:
        return None
    _mark_as_moved(b)
    outputs = []
    for old, new in zip(node.outputs, results, strict=False):
        dims = fact_of(old).dims
        if dims is not None and len(dims) > 2:
            assume(new, Fact(old.dtype, [dims[axis] for axis in _to_last(len(dims))]))
        if new.shape is None and is_used(old):
            return None  # Without its rank it could not be turned back. An older onnx infers fewer.
        outputs.append(b.channels_first(new) if new.shape is not None and len(new.shape) > 2 else new)
    return outputs


def _mark_as_moved(b: Builder) -> None:
    for made in b.nodes:
        made.meta[_MOVED_ALREADY] = True


def _moved_axis(axis: int, rank: int) -> int:
    return _to_last(rank).index(axis % rank)


def _merged_transposes(b: Builder, node: ir.Node) -> Replacement | None:
    found = transposition(node.outputs[0])
    return b.transpose(*found) if found and transposition(found[0]) else None


def _shape(b: Builder, node: ir.Node) -> Replacement:
    given, whole = attributes(node), b.shape(*required_inputs(node, 1))
    return b.Slice(whole, [given.get("start", 0)], [given.get("end", 2**62)]) if given else whole


def _elementwise(b: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    rank = max(rank_of(x) for x in node.inputs if x is not None)
    if any(is_handed_on(x) and x is not None and rank_of(x) != rank for x in node.inputs):
        return None

    def aligned(x: ir.Value | None) -> ir.Value | None:
        if x is None or all(size == 1 for size in x.shape or ()) or (node.domain == DOMAIN and is_absent(x)):
            return x
        missing = list(range(rank - rank_of(x)))
        return b.channels_last(b.Unsqueeze(x, missing) if missing else x)

    return b.copy(node, *map(aligned, node.inputs))


def moved_inputs(b: Builder, node: ir.Node) -> list[ir.Value]:
    """Those of one of our operators that has both layouts, with the channels last."""
    inputs = list(required_inputs(node, len(node.inputs)))
    rank = rank_of(inputs[0])
    for index, (name, x) in enumerate(zip(SCHEMAS[node.op_type].inputs, inputs, strict=True)):
        if name == "x_shape":
            inputs[index] = _moved_shape(b, x, rank)
        elif name != "W" and rank_of(x) == rank > 2:
            inputs[index] = b.channels_last(x)
    return inputs


def _flagged(b: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    is_last = attributes(node).get("channels_last")
    return None if is_last else b.copy(node, *moved_inputs(b, node), channels_last=1)


def _max_pool(b: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    (x,), window = required_inputs(node, 1), window_of(node)
    if window is None or window.taps > NO_POSITION or output_is_used(node, 1) or x.dtype != ir.DataType.FLOAT:
        return None
    settings = window.attributes() | {"channels_last": 1}
    return b.multi("MaxPoolWithPositions", b.channels_last(x), outputs=2, domain=DOMAIN, **settings)[:1]


def _global_average(b: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    (x,) = required_inputs(node, 1)
    if rank_of(x) > 5:
        return None
    x, cells = b.channels_last(x), range(1, rank_of(x) - 1)
    if any(is_long(x, axis) for axis in cells):
        return [b.reduce("ReduceMean", x, cells, keepdims=True)]
    return [b.op("AdaptiveAveragePool", x, domain=DOMAIN, output_size=[1] * len(cells), channels_last=1)]


def _reduction(b: Builder, node: ir.Node) -> Replacement | None:
    (x,), given = required_inputs(node, 1), attributes(node)
    if (axes := reduced_axes(node)) is None:
        return None
    if not axes:
        return x if node.op_type in ("ReduceSum", "ReduceMean") else None
    rank = rank_of(x)
    moved = sorted({_moved_axis(axis, rank) for axis in axes})
    y = b.reduce(node.op_type, b.channels_last(x), moved, keepdims=True)
    _mark_as_moved(b)
    if given.get("keepdims", 1):
        return b.channels_first(y)
    y = b.Squeeze(y, moved)
    kept = [axis for place, axis in enumerate(_to_last(rank)) if place not in moved]
    return b.transpose(y, [kept.index(axis) for axis in sorted(kept)])


def _joined_or_split(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    inputs = list(filter(None, node.inputs))
    count = len(inputs) if node.op_type == "Concat" else 1
    axis = _moved_axis(attributes(node).get("axis", 0), rank_of(inputs[0]))
    return b.copy(node, *map(b.channels_last, inputs[:count]), *inputs[count:], axis=axis)


def _expand(b: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    (x, shape), rank = required_inputs(node, 2), rank_of(node.outputs[0])
    if len(listed_dims(shape) or ()) != rank or rank_of(x) not in (0, rank):
        return None
    return [b.Expand(b.channels_last(x) if x.shape else x, b.Gather(shape, _to_last(rank)))]


def _reshape(b: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    """One that changes only the spatial axes."""
    x, shape = required_inputs(node, 2)
    before, after = dims_of(x), dims_of(node.outputs[0])
    copies_sizes = not attributes(node).get("allowzero") and 0 in (listed_dims(shape) or ())
    if len(after) < 3 or before[:2] != after[:2] or copies_sizes:
        return None
    if before == after and not attributes(node).get("allowzero"):
        return [b.Identity(b.channels_last(x))]
    return b.copy(node, b.channels_last(x), b.Gather(shape, _to_last(len(after))))


def _interleaves_channels(m: Match) -> bool:
    inner, order = dims_of(m["grouped"]), attributes(m.node("swapped")).get("perm", ())
    if list(order) != [0, 2, 1, *range(3, len(inner))] or len(inner) < 3 or not is_handed_on(m["x"]):
        return False
    batch, first, second, *cells = inner
    if not isinstance(first, int) or not isinstance(second, int):
        return False
    return dims_of(m["x"]) == [batch, first * second, *cells] == dims_of(m["y"])


_SWAPPED_GROUPS = op.Transpose(op.Reshape("x").named("grouped")).named("swapped")
_CHANNEL_SHUFFLE = op.Reshape(_SWAPPED_GROUPS).named("y").where(_interleaves_channels)


def _shuffle(b: Builder, m: Match) -> Sequence[ir.Value]:
    x, groups = b.channels_last(m["x"]), [b.size(m["grouped"], axis) for axis in (1, 2)]
    return [b.reshape(b.Transpose(b.reshape(x, [-1, *groups]), perm=[0, 2, 1]), b.shape(x))]


def _slice(b: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    (x, starts, ends), listed = required_inputs(node, 3), optional_input(node, 3)
    if not (axes := constant_list(listed) if listed else range(len(listed_dims(starts) or ()))):
        return None
    moved = [_moved_axis(axis, rank_of(x)) for axis in axes]
    return b.copy(node, b.channels_last(x), starts, ends, moved, *node.inputs[4:])


def _gather(b: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    """One that picks whole cells, as the gradient of a Slice with steps does."""
    x, indices = required_inputs(node, 2)
    axis = attributes(node).get("axis", 0) % rank_of(x)
    if axis <= 1 or rank_of(indices) != 1:
        return None
    return b.copy(node, b.channels_last(x), indices, axis=axis - 1)


def _pad(b: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    x, pads = required_inputs(node, 2)
    if optional_input(node, 3) is not None:
        return None
    order = _to_last(rank_of(x))
    moved = b.Gather(pads, order + [axis + len(order) for axis in order])
    return b.copy(node, b.channels_last(x), moved, optional_input(node, 2))


def _resize(b: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    """By our kernel, or else in the modes that onnxruntime has for channels last."""
    (x,), given = required_inputs(node, 1), attributes(node)
    if x.dtype == ir.DataType.FLOAT and (y := interpolated(b, node, b.channels_last(x))) is not None:
        return [y]
    mode, order = given.get("mode", "nearest"), _to_last(rank_of(x))
    keeps_channels = dims_of(x)[1:2] == dims_of(node.outputs[0])[1:2]
    is_special = (
        "axes" in given
        or given.get("antialias")
        or given.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    )
    is_bilinear = mode == "linear" and len(order) == 4 and is_float(x)
    if is_special or not keeps_channels or not (mode == "nearest" or is_bilinear):
        return None
    factors = [
        value if value is None or is_absent(value) else b.Gather(value, order) for value in node.inputs[2:]
    ]
    return b.copy(node, b.channels_last(x), None, *factors)


def _resampling_gradient(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    dy, x_shape, *others = required_inputs(node, 4)
    axes = [_moved_axis(axis, rank_of(dy)) for axis in attributes(node)["axes"]]
    return b.copy(node, b.channels_last(dy), _moved_shape(b, x_shape, rank_of(dy)), *others, axes=axes)


def _fenced_resize(b: Builder, node: ir.Node) -> Replacement | None:
    """onnxruntime moves a Transpose past any Resize of an image, even into a form that it cannot run.

    It does not look through a Flatten, which copies nothing.
    """
    (x,) = required_inputs(node, 1)
    if x.producer() is None or len(dims_of(x)) != 4:
        return None
    fenced = b.shaped_like(b.reshape(b.Flatten(x, axis=2), b.shape(x)), x)
    outputs = b.copy(node, fenced, *node.inputs[1:])
    _mark_as_moved(b)
    return outputs


_MOVED: dict[str, _Moved] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    "Concat": _joined_or_split,
    "Gather": _gather,
    "GlobalAveragePool": _global_average,
    "MaxPool": _max_pool,
    "Pad": _pad,
    "Reshape": _reshape,
    "ResamplingGrad": _resampling_gradient,
    "Slice": _slice,
    "Split": _joined_or_split,
}
