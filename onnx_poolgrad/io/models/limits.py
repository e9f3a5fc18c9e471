"""The limits within which time, memory and stack depth stay in proportion to a model's size."""

from __future__ import annotations

import graphlib
from dataclasses import dataclass

import onnx

from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.io.models.protos import Body, nested_bodies

LARGEST_PROTOBUF = 2**31 - 1
DEEPEST_NESTING = 30
"""Of subgraphs. protobuf's parser, and so every runtime, stops one or two levels further."""
DEEPEST_CALLS = 64
MOST_INLINED_NODES = 1_000_000

_FunctionKey = tuple[str, str, str]


@dataclass
class _Extent:
    """Of a graph or function once all its calls are inlined."""

    nodes: int = 0
    nesting: int = 0
    calls: int = 0


def check_limits(model: onnx.ModelProto) -> None:
    functions = {
        (function.domain, function.name, function.overload): function for function in model.functions
    }
    if len(functions) < len(model.functions):
        raise ModelError("the model defines one function twice")
    uses = {key: _uses(function) for key, function in functions.items()}
    callees = {key: {used for used, _ in listed if used in functions} for key, listed in uses.items()}
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"the function {error.args[1][0][1]!r} calls itself, in a cycle") from error
    extents: dict[_FunctionKey, _Extent] = {}
    for key in order:
        extents[key] = _measure(uses[key], extents)
    _measure(_uses(model.graph), extents)


def _uses(root: Body) -> list[tuple[_FunctionKey, int]]:
    """Each node's operator, and the depth of the graph that holds it."""
    return [
        ((node.domain, node.op_type, node.overload), depth)
        for body, depth in nested_bodies(root)
        for node in body.node
    ]


def _measure(uses: list[tuple[_FunctionKey, int]], known: dict[_FunctionKey, _Extent]) -> _Extent:
    extent, plain = _Extent(), _Extent(calls=-1)
    for key, depth in uses:
        callee = known.get(key, plain)
        extent.nodes += 1 + callee.nodes
        extent.nesting = max(extent.nesting, depth + callee.nesting)
        extent.calls = max(extent.calls, 1 + callee.calls)
    if extent.nesting > DEEPEST_NESTING:
        raise UnsupportedError(f"subgraphs are nested {extent.nesting} deep; the limit is {DEEPEST_NESTING}")
    if extent.calls > DEEPEST_CALLS:
        raise UnsupportedError(f"function calls are nested deeper than the limit of {DEEPEST_CALLS}")
    if extent.nodes - len(uses) > MOST_INLINED_NODES:
        raise UnsupportedError(
            f"function calls expand to more than the limit of {MOST_INLINED_NODES:,} nodes"
        )
    return extent
