"""Makes up valid inputs for a model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import DataError, GeometryError, some_names
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import Dim, dims_of, fact_of, is_float, static_shape
from onnx_poolgrad.graph.nodes import attributes, dtype_of, required_inputs
from onnx_poolgrad.graph.shape_inference import declared, infer_model
from onnx_poolgrad.graph.shape_rules import pooled_fact
from onnx_poolgrad.graph.walking import uses_past
from onnx_poolgrad.graph.window import Window
from onnx_poolgrad.io.arrays import outline_of
from onnx_poolgrad.operators.registry import SCHEMAS
from onnx_poolgrad.probing.fixed_sizes import sizes_fixed_by_weights
from onnx_poolgrad.reference.pooling import max_pool_with_positions

IMAGE_SIZES = (32, 64, 224)
MOST_ELEMENTS = 2**29
_BATCH, _CHANNELS = 2, 3
_SEQUENCE_SHAPES = ((3, 4), (5,), (2, 3, 2))
_KEEPING_VALUES = traits.CASTS | traits.REARRANGING
_KEEPING_SIGN = _KEEPING_VALUES | {"Add", "Concat", "Div", "Mul", "Pad", "Slice"}


def complete_inputs(
    model: ir.Model, given: Mapping[str, Any], image_size: int, most_elements: int = MOST_ELEMENTS
) -> dict[str, Any]:
    """The given arrays, and seeded ones for each other input that has no default.

    A symbolic size follows from what the input meets in the graph, or else is 2 for a batch and
    `image_size` for a spatial axis.
    """
    inputs = {value.name or "": value for value in model.graph.inputs}
    feeds = {name: _converted(given, name, inputs[name]) for name in given if name in inputs}
    if given and not feeds:
        raise DataError(
            f"none of the arrays {some_names([*given])} is an input; the model has {some_names([*inputs])}"
        )
    missing = [value for name, value in inputs.items() if name not in feeds and not value.is_initializer()]
    # Inference takes most of the time, and float inputs of fixed shapes need none.
    is_open = bool(feeds) or not all(map(_is_plain, missing))
    try:
        if is_open:
            infer_model(model)
            _choose_shapes(model, feeds, missing, image_size)
        tensors = [value.shape.numpy() for value in missing if value.shape is not None]
        if (count := sum(map(math.prod, tensors))) > most_elements:
            raise DataError(
                f"made-up inputs would have {count:,} elements, over the limit of {most_elements:,}; "
                "give inputs of your own"
            )
        random = np.random.default_rng(0)
        for value in sorted(missing, key=lambda value: _role(value)[1] != "x_shape"):
            feeds[value.name or ""] = _made_up(value, value is missing[0], feeds, random)
        return feeds
    finally:
        if is_open:
            for value in inputs.values():
                dims = declared(value).dims
                value.shape = None if dims is None else ir.Shape(dims)
            infer_model(model)


def other_samples(feeds: Mapping[str, Any], names: Iterable[str], seed: int) -> dict[str, Any]:
    """The feeds, with other values of the same kind in the named arrays. A mask gains some padding."""
    random, others = np.random.default_rng(seed), dict(feeds)
    for name in names:
        if not isinstance(array := feeds[name], np.ndarray):
            continue
        others[name] = other = random.permutation(array.ravel()).reshape(array.shape)
        if array.dtype.kind in "fV":
            other *= np.asarray(random.uniform(0.5, 1.5)).astype(array.dtype)
        elif is_mask(name) and array.ndim > 1:
            other[..., max(1, array.shape[-1] - seed) :] = 0
    return others


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _is_plain(value: ir.Value) -> bool:
    return (shape := static_shape(value)) is not None and min(shape, default=0) >= 0 and is_float(value)


def _converted(given: Mapping[str, Any], name: str, value: ir.Value) -> Any:
    wanted, outline, dims = dtype_of(value).numpy(), outline_of(given, name), declared(value).dims
    sizes = zip(dims or (), outline.shape, strict=False)
    if dims is not None and (
        len(dims) != outline.ndim or any(isinstance(a, int) and 0 <= a != b for a, b in sizes)
    ):
        raise DataError(f"input {name!r} has the shape {list(outline.shape)}, expected {value.shape}")
    if outline.dtype == np.dtype("V2") and value.dtype == ir.DataType.BFLOAT16:  # as numpy.savez stores it
        return given[name].view(wanted)
    if not np.can_cast(
        outline.dtype, np.float32 if value.dtype == ir.DataType.BFLOAT16 else wanted, "same_kind"
    ):
        raise DataError(f"input {name!r} is {outline.dtype}, expected {wanted}")
    return given[name].astype(wanted, copy=False)


def _choose_shapes(
    model: ir.Model, feeds: Mapping[str, Any], missing: list[ir.Value], image_size: int
) -> None:
    symbols = sizes_fixed_by_weights(model)

    def settle(value: ir.Value, shape: list[int]) -> None:
        symbols.update(zip(declared(value).dims or (), shape, strict=False))
        value.shape = ir.Shape(shape)

    for value in model.graph.inputs:
        if value.name in feeds:
            settle(value, list(feeds[value.name or ""].shape))
    # dY and its like follow from X, so they come last.
    for value in sorted(missing, key=lambda value: _role(value)[1] in ("dY", "Indices", "Positions")):
        if not isinstance(value.type, ir.TensorType) or (value.shape is not None and value.shape.is_static()):
            continue
        try:
            infer_model(model)
        except GeometryError as fault:
            raise DataError(f"made-up inputs do not fit: {fault}") from fault
        dims, implied = declared(value).dims, _implied_dims(model, value)
        if dims is None and implied is None:
            raise DataError(
                f"cannot make up input {value.name!r}, which has no shape; give inputs of your own"
            )
        dims = [None] * len(implied or ()) if dims is None else dims
        implied = implied if implied is not None and len(implied) == len(dims) else list(dims)
        defaults = [_BATCH, _CHANNELS if len(dims) > 2 else image_size, *[image_size] * len(dims)]
        inferred = fact_of(value).dims or dims
        choices = [
            (dim, symbols.get(dim or ""), symbols.get(inferred[i]), implied[i], defaults[i])
            for i, dim in enumerate(dims)
        ]
        settle(
            value, [next(size for size in sizes if isinstance(size, int) and size >= 0) for sizes in choices]
        )
    infer_model(model)


def _role(value: ir.Value) -> tuple[ir.Node | None, str]:
    """The first of our nodes that reads the value, and its name for it."""
    for node, index in value.uses():
        if node.domain == DOMAIN:
            return node, SCHEMAS[node.op_type].inputs[index]
    return None, ""


def _implied_dims(model: ir.Model, value: ir.Value) -> list[Dim] | None:
    node, role = _role(value)
    partners = [output for output in model.graph.outputs if f"{output.name}{GRAD_SUFFIX}" == value.name]
    if node is not None and role in ("Indices", "Positions"):
        partners.append(required_inputs(node, 1)[0])
    elif node is not None and role == "x_shape" and node.outputs[0].shape is not None:
        return [len(node.outputs[0].shape)]
    elif node is not None and role == "dY" and "kernel_shape" in node.attributes:
        return list(pooled_fact(node, fact_of(node.outputs[0])).dims or ())
    for reader, index in value.uses():
        scores = fact_of(reader.inputs[0]).dims
        if reader.op_type in traits.CLASS_LOSSES and index == 1 and scores:
            return [scores[0], *scores[2:]]
        if reader.op_type in traits.ARITHMETIC:
            partners.append(required_inputs(reader, 2)[1 - index])
    return next((list(dims) for partner in partners if (dims := fact_of(partner).dims)), None)


def _made_up(value: ir.Value, is_first: bool, feeds: Mapping[str, Any], random: np.random.Generator) -> Any:
    dtype = dtype_of(value).numpy()
    if isinstance(value.type, ir.SequenceType):
        return [random.uniform(0.1, 1, shape).astype(dtype) for shape in _SEQUENCE_SHAPES]
    if value.shape is None or dtype.kind in "OSU":
        raise DataError(f"cannot make up input {value.name!r} of type {value.type}; give inputs of your own")
    shape = value.shape.numpy()
    if dtype.kind == "b":
        return np.ones(shape, dtype)
    if dtype.kind in "iu":
        return np.asarray(_integers(value, shape, feeds, random)).astype(dtype)
    if len(shape) < 2 or _must_be_positive(value):  # Variances and rates are among the former.
        return np.asarray(random.uniform(0.5, 1.5, shape)).astype(dtype)
    is_weight = not is_first and declared(value).dims == list(shape)
    spread = 1 / math.sqrt(max(1, math.prod(shape[1:]))) if is_weight else 1
    return (random.standard_normal(shape, np.float32) * np.float32(spread)).astype(dtype, copy=False)


def _must_be_positive(value: ir.Value) -> bool:
    """Whether the net takes its logarithm or root, as of a spectrogram. Kernels differ in passing NaN on."""

    def keeps_sign(node: ir.Node, index: int) -> bool:
        is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
        return node.op_type in _KEEPING_SIGN and not is_square

    return any(node.op_type in ("Log", "Sqrt") for node, _ in uses_past(value.uses(), keeps_sign))


def _integers(
    value: ir.Value, shape: tuple[int, ...], feeds: Mapping[str, Any], random: np.random.Generator
) -> Any:
    node, role = _role(value)
    if node is not None and role == "x_shape":
        return _x_shape(node)
    if node is not None and role in ("Indices", "Positions"):
        x_shape = feeds.get(required_inputs(node, 3)[2].name or "")
        x_shape = _x_shape(node) if x_shape is None else x_shape.tolist()
        if role == "Indices":
            return random.integers(max(1, math.prod(x_shape)), size=shape)
        return max_pool_with_positions(np.broadcast_to(0.0, x_shape), **attributes(node))[1]
    for reader, index in value.uses():
        scores = fact_of(reader.inputs[0]).dims
        if reader.op_type in traits.CLASS_LOSSES and index == 1 and scores and isinstance(scores[1], int):
            return random.integers(max(1, scores[1]), size=shape)
    if value.dtype == ir.DataType.UINT8 and not is_mask(value.name or ""):
        return random.integers(256, size=shape)
    # Ones are valid as masks, lengths and divisors alike.
    return random.integers(rows, size=shape) if (rows := _rows_looked_up(value)) else np.ones(shape)


def _rows_looked_up(indices: ir.Value) -> int | None:
    """The length of the shortest table in which these are indices, as token ids are."""
    lengths = [
        table[attributes(node).get("axis", 0)]
        for node, index in uses_past(indices.uses(), lambda n, at: n.op_type in _KEEPING_VALUES and not at)
        if node.op_type == "Gather" and index == 1 and (table := dims_of(node.inputs[0]))
    ]
    return min((length for length in lengths if isinstance(length, int)), default=None)


def _x_shape(node: ir.Node) -> list[int]:
    """dX's declared shape where it is static; elsewhere the largest that fits dY."""
    dy, stated = required_inputs(node, 1)[0].shape, declared(node.outputs[0]).dims
    if dy is None or not dy.is_static():
        raise DataError("cannot make up an x_shape, as dY's shape is unknown; give inputs of your own")
    shape = list(dy.numpy())
    window = Window.from_attributes(attributes(node)) if "kernel_shape" in node.attributes else None
    spatial = range(1, len(shape) - 1) if attributes(node).get("channels_last") else range(2, len(shape))
    for index, axis in enumerate(spatial):
        fitting = window.input_sizes(index, shape[axis]) if window and index < window.rank else None
        shape[axis] = fitting[-1] if fitting else 2 * shape[axis] + 1
    known = stated if stated is not None and len(stated) == len(shape) else fact_of(node.outputs[0]).dims
    return [dim if isinstance(dim, int) else size for dim, size in zip(known or shape, shape, strict=False)]
