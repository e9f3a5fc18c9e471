"""Sequences and optionals. Their lengths are known while tracing, but for a loop's turns.

A sequence is a Python list, or a `Stack` once XLA itself must pick from it or carry it.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_poolgrad.runtime.xla.ops.indexing import places
from onnx_poolgrad.runtime.xla.ops.table import (
    DependsOnData,
    Scope,
    Tensor,
    foreseen,
    is_known,
    known,
    register,
    where,
)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["items", "more"], meta_fields=["count"])
@dataclass(frozen=True)
class Stack:
    """A sequence of like tensors, along the first axis."""

    items: Tensor
    count: int
    more: Tensor = None
    """In a loop, what earlier turns added to `count`. Then `items` has room to spare."""

    @property
    def length(self) -> Tensor:
        return np.int64(self.count) if self.more is None else self.more + self.count

    def __len__(self) -> int:
        if self.more is not None:
            raise DependsOnData("the length of its sequence")
        return self.count


def stacked(sequence: Any) -> Stack:
    if isinstance(sequence, Stack):
        return sequence
    if len({item.shape for item in sequence}) != 1:
        raise DependsOnData
    return Stack(jnp.stack(sequence), len(sequence))


def unstacked(x: Any) -> Any:
    return [x.items[index] for index in range(len(x))] if isinstance(x, Stack) else x


def _is_last(position: Tensor) -> bool:
    return position is None or (is_known(position) and position == -1)


def _place(scope: Scope, sequence: Any, position: Tensor, spare: int = 0) -> Tensor:
    """From the front, and an int if it is known. With one to `spare`, the end is a place too."""
    count, position = len(sequence), foreseen(position.reshape(()) if position.ndim else position)
    if is_known(position):
        if not -count <= position < count + spare:
            raise IndexError(f"its position is {position}, in a sequence of {count}")
        return int(position) + count * bool(position < 0)
    scope.fail_if(
        (position < -count) | (position >= count + spare), f"has a position outside its {count} items"
    )
    return position + count * (position < 0)


def _last_of(scope: Scope, sequence: Stack) -> Tensor:
    return places(scope, sequence.length - 1, len(sequence.items))


def _at(sequence: Any, position: Tensor, *, scope: Scope) -> Tensor:
    is_end = isinstance(sequence, Stack) and _is_last(position)
    at = _last_of(scope, sequence) if is_end else _place(scope, sequence, position)
    if isinstance(sequence, list) and isinstance(at, int):
        return sequence[at]
    return lax.dynamic_index_in_dim(stacked(sequence).items, at, keepdims=False)


def _insert(sequence: Any, item: Tensor, position: Tensor = None, *, scope: Scope) -> list[Any]:
    is_alike = isinstance(sequence, Stack) and sequence.items.shape[1:] == item.shape
    if is_alike and sequence.more is not None and position is None:
        items = lax.dynamic_update_index_in_dim(
            sequence.items, item.astype(sequence.items.dtype), sequence.length, 0
        )
        return [Stack(items, sequence.count + 1, sequence.more)]
    count = len(sequence)
    at = count if position is None else _place(scope, sequence, position, spare=1)
    if isinstance(at, int) and not is_alike:
        items = unstacked(sequence)
        return [[*items[:at], item, *items[at:]]]
    items = (
        jnp.concatenate([sequence.items, item[None]])
        if is_alike
        else stacked([*unstacked(sequence), item]).items
    )
    numbers = jnp.arange(count + 1)
    return [
        Stack(
            jnp.take(items, where(numbers == at, count, numbers - (numbers > at)), 0, mode="clip"), count + 1
        )
    ]


def _erase(sequence: Any, position: Tensor = None, *, scope: Scope) -> list[Any]:
    if isinstance(sequence, Stack) and sequence.more is not None and _is_last(position):
        return [Stack(sequence.items, sequence.count - 1, sequence.more)]
    at = _place(scope, sequence, np.int64(-1) if position is None else position)
    if isinstance(sequence, list) and isinstance(at, int):
        return [sequence[:at] + sequence[at + 1 :]]
    numbers = jnp.arange(len(sequence) - 1)
    return [Stack(jnp.take(stacked(sequence).items, numbers + (numbers >= at), 0, mode="clip"), len(numbers))]


def _split(x: Tensor, lengths: Tensor = None, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    axis %= x.ndim
    size = x.shape[axis]
    if lengths is None or (not lengths.ndim and known(lengths) == [1]):
        return [Stack(jnp.moveaxis(jnp.expand_dims(x, axis + 1) if keepdims else x, axis, 0), size)]
    sizes = known(lengths)
    if not lengths.ndim:
        sizes = [min(sizes[0], size - start) for start in range(0, size, sizes[0])]
    return [list(lax.split(x, sizes, axis)) if sizes else []]


def _concat(sequence: Any, *, axis: int, new_axis: int = 0) -> Tensor:
    if isinstance(sequence, list) or not len(sequence):
        return (jnp.stack if new_axis else jnp.concatenate)(unstacked(sequence), axis)
    axis %= sequence.items.ndim - 1 + new_axis
    y = jnp.moveaxis(sequence.items, 0, axis)
    return y if new_axis else lax.collapse(y, axis, axis + 2)


def _content(optional: Any) -> list[Any]:
    if optional is None:
        raise ValueError("its optional is empty")
    return [optional]


register(
    takes_halves=True,
    ConcatFromSequence=_concat,
    Optional=lambda x=None, *, type=None: [x],
    OptionalGetElement=_content,
    OptionalHasElement=lambda x=None: np.array(x is not None),
    SequenceAt=_at,
    SequenceConstruct=lambda *items: [list(items)],
    SequenceEmpty=lambda *, dtype=0: [[]],
    SequenceErase=_erase,
    SequenceInsert=_insert,
    SequenceLength=lambda sequence: np.int64(len(sequence)),
    SplitToSequence=_split,
)
