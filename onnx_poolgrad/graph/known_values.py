"""The contents of small tensors, as far as they are known before the graph runs.

A shape such as [batch, 3, 32, 32] is partly known. It is held as an array of objects: an int for a known
item, the name of a symbolic size, or None.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.nodes import attributes
from onnx_poolgrad.graph.size_products import Dim, quotient

Array = npt.NDArray[Any]

LARGEST_TRACKED = 512
_KEY = "onnx_poolgrad.contents"


def constant(value: ir.Value | None) -> Array | None:
    """The value's contents if it is small and they are wholly known, else None."""
    known = contents(value)
    return None if known is None or known.dtype == object else known


def constant_list(value: ir.Value | None) -> list[Any] | None:
    known = constant(value)
    return None if known is None else list(known.reshape(-1).tolist())


def contents(value: ir.Value | None) -> Array | None:
    # An initializer that is also an input is only a default.
    if value is None or value.is_graph_input():
        return None
    if value.is_initializer():
        return _small_array(value.const_value)
    known: Array | None = value.meta.get(_KEY)
    return known


def track(node: ir.Node) -> None:
    """Records what is known of the node's output, given what is known of its inputs."""
    if len(node.outputs) == 1:
        node.outputs[0].meta[_KEY] = _evaluate(node) if node.domain == "" else None


def dims(shape: ir.Shape) -> list[int | str | None]:
    return [dim if isinstance(dim, int) else dim.value for dim in shape]


def _small_array(tensor: ir.TensorProtocol | None) -> Array | None:
    if tensor is None or tensor.size > LARGEST_TRACKED or tensor.dtype == ir.DataType.STRING:
        return None
    return np.array(tensor.numpy())


def _evaluate(node: ir.Node) -> Array | None:
    op, inputs = node.op_type, node.inputs
    if op == "Constant":
        return _constant_node(node)
    if op in traits.SHAPE_ONLY:
        return _measure(node)
    given = attributes(node)
    if op == "CastLike" and len(inputs) == 2 and (like := inputs[1]) is not None and like.dtype is not None:
        op, inputs, given = "Cast", inputs[:1], {"to": like.dtype}
    arrays = [contents(value) for value in inputs]
    if not inputs or any(v is not None and a is None for v, a in zip(inputs, arrays, strict=True)):
        return None
    return evaluate(op, given, arrays)


def evaluate(op: str, given: dict[str, Any], arrays: Sequence[Array | None]) -> Array | None:
    """An operator's result for these attributes and inputs, if it is small and can be told."""
    partial = [array is not None and array.dtype == object for array in arrays]
    is_move = op in _MOVES and (op == "Concat" or not any(partial[1:]))
    rules = _MOVES if is_move else _PARTIAL if any(partial) else NUMPY_FORMS
    try:
        with np.errstate(all="raise"):
            result = rules[op](*arrays, **given) if op in rules else None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None  # A faulty node is the runtime's to report, if it is ever reached.
    is_open = any(partial) and op != "Equal"
    return None if result is None else _settled(np.asarray(result, object if is_open else None))


def _settled(array: Array) -> Array | None:
    if array.size > LARGEST_TRACKED:
        return None
    if array.dtype == object and all(isinstance(item, int | np.integer) for item in array.flat):
        return array.astype(np.int64)
    return array


def _constant_node(node: ir.Node) -> Array | None:
    for name, value in attributes(node).items():
        if name == "value":
            return _small_array(value)
        if name.startswith(("value_int", "value_float")) and value is not None:
            return _settled(np.array(value, np.int64 if "int" in name else np.float32))
    return None


def _measure(node: ir.Node) -> Array | None:
    source = node.inputs[0] if node.inputs else None
    if source is None or source.shape is None:
        return None
    if node.op_type == "Size":
        count = math.prod(source.shape.numpy()) if source.shape.is_static() else None
        return None if count is None or count >= 2**63 else np.array(count, np.int64)
    given = attributes(node)
    return _settled(np.array(dims(source.shape)[given.get("start") : given.get("end")], object))


def sliced(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    index = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(map(int, starts), map(int, ends), strict=True)):
        axis, step = i if axes is None else int(axes[i]), 1 if steps is None else int(steps[i])
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def reshaped(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape([size if size or allowzero else x.shape[i] for i, size in enumerate(shape.tolist())])


def _fill(shape: Array, value: ir.TensorProtocol | None = None) -> Array | None:
    item = np.float32(0) if value is None else value.numpy().reshape(())
    return None if math.prod(shape.tolist()) > LARGEST_TRACKED else np.full(shape.tolist(), item)


def _range(start: Array, limit: Array, step: Array) -> Array | None:
    if start.dtype.kind != "i" or len(range(start.item(), limit.item(), step.item())) > LARGEST_TRACKED:
        return None
    return np.arange(start.item(), limit.item(), step.item(), dtype=start.dtype)


def _cast(x: Array, to: int, **_: Any) -> Array | None:
    to = ir.DataType(to)
    is_plain = to == ir.DataType.BOOL or (to.numpy().kind in "iuf" and to.bitwidth >= 16)
    return x.astype(to.numpy()) if is_plain else None


def _product(x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    is_reduced = x.ndim == 1 and (not noop_with_empty_axes or (axes is not None and len(axes)))
    return np.prod(x, keepdims=bool(keepdims), dtype=x.dtype) if is_reduced else None


def _on_known_items(
    function: Callable[[int, int], int | None],
    neutral: int,
    on_symbols: Callable[[Dim, Dim], Dim] = lambda a, b: None,
) -> Callable[..., Any]:
    def item(a: Any, b: Any) -> Any:
        if isinstance(a, int) and isinstance(b, int):
            return function(a, b)
        return a if b == neutral else on_symbols(a, b)

    return lambda a, b: np.frompyfunc(item, 2, 1)(a.astype(object), b.astype(object))


def _equal_sizes(a: Array, b: Array) -> Array | None:
    """PyTorch's `expand` looks for a -1 among its sizes, which no named size is."""
    if b.dtype == object or (b >= 0).any() or any(size is None for size in a.flat):
        return None
    return np.asarray(a == b, bool)


# These only move their first input's items, so they serve partly known shapes too.
_MOVES: dict[str, Callable[..., Any]] = {
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, indices, *, axis=0: np.take(x, indices, axis),
    "Identity": lambda x: x,
    "Reshape": reshaped,
    "Slice": sliced,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(np.ravel(axes))),
    "Transpose": lambda x, *, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
}

_PARTIAL: dict[str, Callable[..., Any]] = {
    "Add": _on_known_items(lambda a, b: a + b, 0, lambda a, b: b if a == 0 else None),
    "Cast": lambda x, *, to, **_: x if to == ir.DataType.INT64 else None,
    "Div": _on_known_items(
        lambda a, b: a // b if a >= 0 and b > 0 else None, 1, lambda a, b: quotient([a], [b])
    ),
    "Equal": _equal_sizes,
    "Mul": _on_known_items(lambda a, b: a * b, 1, lambda a, b: quotient([a, b])),
    "Sub": _on_known_items(lambda a, b: a - b, 0),
    "Where": lambda flags, a, b: None if flags.dtype == object else np.where(flags, a, b),
}

# Each takes the inputs, and the attributes by name. One that it does not know leaves the result unknown.
NUMPY_FORMS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Cast": _cast,
    "Ceil": np.ceil,
    "ConstantOfShape": _fill,
    "Div": lambda a, b: (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *arrays: functools.reduce(np.maximum, arrays),
    "Min": lambda *arrays: functools.reduce(np.minimum, arrays),
    "Mod": lambda a, b, *, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Range": _range,
    "ReduceProd": _product,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}
