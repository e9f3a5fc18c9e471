"""ONNX's operators that make tensors, and that move items to places which are known while tracing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import lax

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.known_values import reshaped
from onnx_poolgrad.runtime.xla.ops.table import (
    DependsOnData,
    Scope,
    Tensor,
    forecast,
    is_given,
    is_known,
    known,
    register,
    where,
    wide_type,
)


def _constant(**given: Any) -> Tensor:
    ((name, value),) = given.items()
    if name == "value" and value.dtype != ir.DataType.STRING:
        return value.numpy()
    if not name.startswith(("value_int", "value_float")):
        raise UnsupportedError("XLA has only dense tensors of numbers")
    return np.array(value, np.int64 if "int" in name else np.float32)


def _filled(shape: Tensor, *, value: ir.TensorProtocol | None = None) -> Tensor:
    return jnp.broadcast_to(np.float32(0) if value is None else value.numpy().reshape(()), known(shape))


def _range(start: Tensor, limit: Tensor, step: Tensor, *, stash_type: int = 1) -> Tensor:
    first, end, stride = (known(x)[0] for x in (start, limit, step))
    dtype = wide_type(start.dtype)
    if isinstance(first, int):
        count = len(range(first, end, stride))
    else:
        count = max(0, math.ceil(float(dtype.type(end) - dtype.type(first)) / stride))
    return lax.iota(dtype, count) * dtype.type(stride) + dtype.type(first)


def _uniform(shape: Tensor, run: Tensor, *, seed: int, number: int) -> Tensor:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), number), run)
    return jax.random.uniform(key, known(shape), np.float32, np.float32(0), np.float32(1))


def _unpacked(data: Tensor, *, to: int, shape: Sequence[int]) -> Tensor:
    dtype = ir.DataType(to)
    fields = data[:, None] >> np.arange(0, 8, dtype.bitwidth, dtype=np.uint8)
    bits = fields.reshape(-1)[: math.prod(shape)].reshape(shape).astype(f"uint{dtype.bitwidth}")
    return lax.bitcast_convert_type(bits, dtype.numpy())


def _eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    return jnp.eye(len(x), x.shape[1], k=k, dtype=x.dtype if dtype is None else ir.DataType(dtype).numpy())


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _cells(
    shape: Sequence[int], starts: Tensor, ends: Tensor, axes: Tensor = None, steps: Tensor = None
) -> list[range]:
    """What a Slice takes along each axis."""
    cells, count = list(map(range, shape)), len(known(starts))
    axes, steps = (
        range(count) if axes is None else known(axes),
        [1] * count if steps is None else known(steps),
    )
    for axis, start, end, step in zip(axes, known(starts), known(ends), steps, strict=True):
        is_endless = end in (2**31 - 1, 2**63 - 1)  # To onnxruntime even when it goes backwards.
        cells[axis] = cells[axis][max(start, -shape[axis]) : None if is_endless else end : step]
    return cells


def _slice(x: Tensor, *bounds: Tensor | None, scope: Scope) -> Tensor:
    if all(map(forecast, bounds)):
        taken = _cells(x.shape, *bounds)
        return x[
            tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in taken)
        ]
    number, turns = scope.in_each_turn(scope.node.inputs[1:])
    places = [_cells(x.shape, *each) for each in turns]
    sizes = list(map(len, places[0]))
    if any(list(map(len, each)) != sizes or {r.step for r in each} != {1} for each in places):
        raise DependsOnData
    return lax.dynamic_slice(x, jnp.array([[r.start for r in each] for each in places])[number], sizes)


def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, scope: Scope) -> Any:
    count, size = len(scope.node.outputs), x.shape[axis]
    if split is None:
        split = np.diff(np.minimum(np.arange(count + 1) * -(-size // count), size))
    return lax.split(x, known(split), axis % x.ndim)


def _pad(
    x: Tensor, pads: Tensor, value: Any = None, axes: Any = None, *, mode: str = "constant", scope: Scope
) -> Tensor:
    number, turns = (0, [[pads]]) if forecast(pads) else scope.in_each_turn(scope.node.inputs[1:2])
    table = np.zeros((len(turns), x.ndim, 2), int)
    table[:, slice(None) if axes is None else known(axes)] = [
        np.reshape(known(each), (2, -1)).T for (each,) in turns
    ]
    margins = table[0]
    filler = np.zeros((), x.dtype)
    if is_given(value) and not (is_known(value) and value == 0):  # It may need more than a narrow X has.
        dtype = jnp.promote_types(x.dtype, value.dtype)
        x, filler = x.astype(dtype), value.reshape(()).astype(dtype)
    if len(turns) > 1:
        if mode != "constant" or (table < 0).any() or np.ptp(table.sum(2), 0).any():
            raise DependsOnData
        whole = jnp.broadcast_to(filler, margins.sum(1) + x.shape)
        return lax.dynamic_update_slice(whole, x, jnp.asarray(table[..., 0])[number])
    first = margins if mode == "constant" else np.minimum(margins, 0)
    x = lax.pad(x, filler, [(begin, end, 0) for begin, end in first.tolist()])
    return x if mode == "constant" else jnp.pad(x, np.maximum(margins, 0), mode)


def _trilu(x: Tensor, k: Tensor = 0, *, upper: int = 1) -> Tensor:
    ahead = jnp.arange(x.shape[-1]) - jnp.arange(x.shape[-2])[:, None] - (0 if k is None else k)
    return where(ahead >= 0 if upper else ahead <= 0, x, np.zeros((), x.dtype))


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), block = x.shape, blocksize
    depth = channels // block**2
    parts, order = (
        ((depth, block, block), (1, 4, 2, 5, 3))
        if mode == "CRD"
        else ((block, block, depth), (3, 4, 1, 5, 2))
    )
    return (
        x.reshape(batch, *parts, height, width)
        .transpose(0, *order)
        .reshape(batch, depth, height * block, width * block)
    )


def _concat(*parts: Tensor, axis: int) -> Tensor:
    return (np if all(map(is_known, parts)) else jnp).concatenate(parts, axis)


register(
    takes_halves=True,
    Concat=_concat,
    Constant=_constant,
    ConstantOfShape=_filled,
    DepthToSpace=_depth_to_space,
    Expand=lambda x, shape: jnp.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(known(shape)))),
    EyeLike=_eye_like,
    Flatten=_flatten,
    Identity=lambda x: [x],
    Pad=_pad,
    Range=_range,
    Reshape=lambda x, shape, *, allowzero=0: reshaped(x, np.array(known(shape), int), allowzero),
    Shape=lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    Size=lambda x: np.array(x.size, np.int64),
    Slice=_slice,
    Split=_split,
    Squeeze=lambda x, axes=None: x.squeeze(None if axes is None else tuple(known(axes))),
    Tile=lambda x, repeats: jnp.tile(x, known(repeats)),
    Transpose=lambda x, *, perm=None: x.transpose(perm),
    Trilu=_trilu,
    Unsqueeze=lambda x, axes: x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), known(axes)).shape),
)
register(DOMAIN, Uniform=_uniform, Unpacked=_unpacked)
