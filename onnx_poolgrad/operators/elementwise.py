"""Elementwise, which runs a small program of element-wise steps on broadcast tensors, and may end in sums.

A program's values are numbered: first the inputs, and then each step's result. `steps` names the steps, and
`operands` lists in turn the values that each reads, followed by the bits of its number if it has one.
`results` are the outputs' values, of which the last `sums` are summed over `axes`. Truth is 1, falsehood 0.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.facts import Dim, Fact, fact_of
from onnx_poolgrad.graph.nodes import attributes, describe, required_inputs
from onnx_poolgrad.operators.activations import ACTIVATIONS, activated, before_activation
from onnx_poolgrad.operators.long_sums import sum_in_stages
from onnx_poolgrad.operators.registry import Operator

INPUTS, OUTPUTS, MOST_STEPS, MOST_AXES = 8, 4, 64, 8
UNARY = (
    "Identity",
    "Neg",
    "Abs",
    "Sign",
    "Floor",
    "Reciprocal",
    "Sqrt",
    "Exp",
    "Log",
    "Sigmoid",
    "Tanh",
    "Softplus",
    "Erf",
)
BINARY = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Equal", "Greater", "GreaterOrEqual")

_ARITY = dict.fromkeys(UNARY, 1) | dict.fromkeys(BINARY, 2) | {"Where": 3}
_ARITY_WITH_NUMBER = {"Constant": 0, "Activation": 1, "ActivationGrad": 2}


class Step(NamedTuple):
    name: str
    """An activation's has its function too, as in "Activation:relu"."""
    operands: tuple[int, ...]
    bits: int | None = None
    """Those of a Constant's number, or of an activation's alpha."""


def bits_of(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


def step_attributes(steps: Sequence[Step]) -> dict[str, Any]:
    operands = [number for step in steps for number in (*step.operands, step.bits) if number is not None]
    return {"steps": " ".join(step.name for step in steps), "operands": operands}


def steps_of(node: ir.Node) -> list[Step]:
    given, steps = attributes(node), list[Step]()
    numbers = iter(given.get("operands", ()))
    for word in str(given.get("steps", "")).split():
        name, _, function = word.partition(":")
        is_known = ACTIVATIONS.holds(function) if name.startswith("Activation") else word == name
        if (count := _ARITY.get(name, _ARITY_WITH_NUMBER.get(name))) is None or not is_known:
            raise GeometryError(f"{describe(node)}: {word!r} is no step")
        operands = tuple(next(numbers, -1) for _ in range(count))
        bits = next(numbers, -1) if name in _ARITY_WITH_NUMBER else None
        if not all(0 <= value < INPUTS + len(steps) for value in operands) or not 0 <= (bits or 0) < 2**32:
            raise GeometryError(f"{describe(node)}: operands does not fit the step {word!r}")
        steps.append(Step(word, operands, bits))
    results = given.get("results", ())
    if not 1 <= len(results) <= OUTPUTS or not all(0 <= value - INPUTS < len(steps) for value in results):
        raise GeometryError(f"{describe(node)}: results is {results}, expected 1 to {OUTPUTS} steps' values")
    return steps


def _first_sum(node: ir.Node) -> int:
    given = attributes(node)
    return len(given["results"]) - int(given.get("sums", 0))


def _broadcast(sizes: Sequence[Dim]) -> Dim:
    stretched = set(sizes) - {1} or {1}
    return (
        stretched.pop() if len(stretched) == 1 else next((n for n in stretched if isinstance(n, int)), None)
    )


def _shapes(node: ir.Node) -> list[Fact]:
    read, given = {value for step in steps_of(node) for value in step.operands}, attributes(node)
    shapes = [fact_of(x).dims for index, x in enumerate(node.inputs) if index in read]
    whole = summed = None
    if None not in shapes:
        backwards = itertools.zip_longest(*(reversed(dims or ()) for dims in shapes), fillvalue=1)
        whole = [_broadcast(sizes) for sizes in backwards][::-1]
        if not set(axes := given.get("axes", ())) <= set(range(len(whole))):
            raise GeometryError(f"{describe(node)}: axes is {axes}, expected some of {len(whole)} axes")
        summed = [1 if axis in axes else size for axis, size in enumerate(whole)]
    results = [whole if index < _first_sum(node) else summed for index in range(len(given["results"]))]
    return [Fact(ir.DataType.FLOAT, dims) for dims in (*results, *[[0]] * OUTPUTS)]


def _chain(b: Builder, node: ir.Node) -> Replacement:
    values, given = list(required_inputs(node, INPUTS)), attributes(node)
    real = functools.cache(lambda x: b.cast(x, ir.DataType.FLOAT))
    for word, operands, bits in steps_of(node):
        (name, _, function), read = word.partition(":"), [values[index] for index in operands]
        (number,) = struct.unpack("<f", (bits or 0).to_bytes(4, "little"))
        if name == "Constant":
            values.append(b.constant(number, ir.DataType.FLOAT))
        elif name == "Where":
            values.append(b.Where(b.cast(read[0], ir.DataType.BOOL), *map(real, read[1:])))
        elif function:
            settings, (*dy, x) = {"activation": function, "alpha": number}, map(real, read)
            values.append(before_activation(b, dy[0], x, settings) if dy else activated(b, x, settings))
        else:
            values.append(b.op(name, *map(real, read)))
    results = [real(values[index]) for index in given["results"]]
    first = _first_sum(node)
    results[first:] = [sum_in_stages(b, y, given.get("axes", ())) for y in results[first:]]
    return [*results, *[b.absent(results[0])] * (OUTPUTS - len(results))]


OPERATORS = [
    Operator(
        "Elementwise",
        tuple(f"X{index}" for index in range(INPUTS)),
        tuple(f"Y{index}" for index in range(OUTPUTS)),
        ("steps", "operands", "results", "sums", "axes"),
        _shapes,
        _chain,
    )
]
