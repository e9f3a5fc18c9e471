"""How an operator is written in JAX.

A function takes the node's inputs in order, and its attributes by name. One with the parameter `scope` also
gets the trace that it is part of. What is known while tracing, such as a shape, is a NumPy array.
What follows from that alone is traced like the rest, and worked out beforehand only if a shape needs it.
"""

from __future__ import annotations

import abc
import inspect
import weakref
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import lax

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.nodes import describe

Tensor = Any
NARROW = np.dtype(jnp.bfloat16)
"""In mixed precision a float32 value may be held in this type."""
ABSENT = np.zeros(0, np.float32)
_HALVES = (NARROW, np.dtype(np.float16))


class DependsOnData(UnsupportedError):
    def __init__(self, what: str = "the shape of its result") -> None:
        super().__init__(f"{what} depends on the data, and XLA must know it beforehand")


@dataclass
class Scope(abc.ABC):
    """What an operator sees of the tracing of its graph."""

    is_mixed: bool
    platform: str
    opset: int
    values: MutableMapping[ir.Value, Tensor] = field(default_factory=dict)
    fault: Tensor = field(default_factory=lambda: np.int32(0))
    """0, or the number of the first complaint that applies, from 1. A program cannot raise."""
    complaints: list[str] = field(default_factory=list)
    node: ir.Node = field(default_factory=lambda: ir.Node("", "", []))
    counter: tuple[ir.Value, int] | None = None
    """That of the nearest Loop whose turns are counted, with their number."""
    _notes: dict[int, tuple[Any, ...]] = field(default_factory=dict)

    def fail_if(self, is_wrong: Tensor, complaint: str, is_whole: bool = False) -> None:
        """The complaint follows the node's name, unless it `is_whole`."""
        if not is_known(is_wrong) or is_wrong:
            self.complaints.append(complaint if is_whole else f"{describe(self.node)} {complaint}")
            self.fault = where((self.fault == 0) & is_wrong, np.int32(len(self.complaints)), self.fault)

    def note(self, x: Tensor, *note: Any) -> None:
        """Leaves something for the node that reads X."""
        self._notes[id(x)] = x, *note

    def noted(self, x: Tensor) -> tuple[Any, ...] | None:
        return self._notes[id(x)][1:] if id(x) in self._notes else None

    @abc.abstractmethod
    def as_declared(self, values: Iterable[ir.Value], tensors: Iterable[Tensor]) -> list[Tensor]:
        """The tensors in the types of these values."""

    @abc.abstractmethod
    def run_body(
        self, body: ir.Graph, inputs: Sequence[Tensor], fault: Tensor, wanted: Sequence[ir.Value] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Gives all its outputs, unless only some are `wanted`."""

    @abc.abstractmethod
    def in_each_turn(self, wanted: Sequence[ir.Value | None]) -> tuple[Tensor, list[list[Tensor]]]:
        """For values that follow from a Loop's counter: that, and what they hold in each of its turns."""


class Op(NamedTuple):
    function: Callable[..., Any]
    takes_halves: bool
    """If not, it gets them as float32."""
    parameters: frozenset[str]
    takes_any_attribute: bool


TABLE: dict[tuple[str, str], Op] = {}
_FORETOLD: dict[int, Callable[[], Tensor]] = {}


def register(domain: str = "", /, takes_halves: Any = False, **functions: Callable[..., Any]) -> None:
    for name, function in functions.items():
        parameters = inspect.signature(function).parameters
        is_open = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        TABLE[domain, name] = Op(function, takes_halves, frozenset(parameters), is_open)


def is_known(x: Tensor) -> bool:
    return isinstance(x, np.ndarray | np.generic)


def foretell(x: Tensor, contents: Callable[[], Tensor]) -> None:
    """Says how to work out a traced tensor that does not depend on the data."""
    if isinstance(x, jax.core.Tracer) and id(x) not in _FORETOLD:
        _FORETOLD[id(x)] = contents
        weakref.finalize(x, _FORETOLD.pop, id(x))


def forecast(x: Tensor | None) -> Callable[[], Tensor] | None:
    """What gives X's contents, unless they depend on the data."""
    if x is None or is_known(x):
        return lambda: x
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return (lambda: np.asarray(x)) if is_concrete else _FORETOLD.get(id(x))


def foreseen(x: Tensor) -> Tensor:
    """X, known if it can be."""
    return x if (contents := forecast(x)) is None else contents()


def known(x: Tensor | Sequence[int]) -> list[Any]:
    """The items of an input that must be known while tracing, or of the attribute that older opsets have."""
    if not (isinstance(x, Sequence | int) or is_known(x := foreseen(x))):
        raise DependsOnData
    return list(np.ravel(x).tolist())


def is_given(x: Tensor | None) -> bool:
    return x is not None and x.shape != (0,)


def wide_type(dtype: Any) -> Any:
    return np.dtype(np.float32) if dtype in _HALVES else dtype


def wide(x: Tensor) -> Tensor:
    return x.astype(np.float32) if getattr(x, "dtype", None) is not None and x.dtype in _HALVES else x


def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """One of them may be a number, which `jnp.where` would bring into the program as a float64."""
    dtype = jnp.result_type(x, y)
    x, y = (z.astype(dtype) if hasattr(z, "astype") else np.array(z, dtype) for z in (x, y))
    shape = np.broadcast_shapes(np.shape(condition), x.shape, y.shape)
    return lax.select(*(jnp.broadcast_to(z, shape) for z in (condition, x, y)))


def plus(y: Tensor, addend: Tensor) -> Tensor:
    """The sum is wide only if Y or a whole addend is, such as a residual stream. A bias is not."""
    if not is_given(addend):
        return y
    dtype = jnp.promote_types(y.dtype, addend.dtype) if addend.shape == y.shape else y.dtype
    return jnp.add(wide(y), wide(addend)).astype(dtype)


def apart(*tensors: Tensor) -> list[Tensor]:
    """The same values, once all are there. XLA shares nothing that follows with what went before."""
    held = iter(lax.optimization_barrier([x for x in tensors if not is_known(x)]))
    return [x if is_known(x) else next(held) for x in tensors]


def leading(x: Tensor) -> tuple[int, ...]:
    """All axes but the last."""
    return tuple(range(x.ndim - 1))
