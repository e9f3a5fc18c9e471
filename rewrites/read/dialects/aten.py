"""ORTModule's ATen nodes, which call a PyTorch pooling function with its arguments as inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError, UnsupportedError
from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Replacement, Rule, listed
from onnx_poolgrad.graph.matching import look_through
from onnx_poolgrad.graph.nodes import (
    attributes,
    describe,
    op_key,
    optional_input,
    output_is_used,
    required_inputs,
)
from onnx_poolgrad.graph.window import Window
from onnx_poolgrad.operators.pooling.sweeps import window_sweeps
from onnx_poolgrad.rewrites.read.dialects import common
from onnx_poolgrad.rewrites.read.training_nodes.aten import ATEN

_WINNERS_OF = "onnx_poolgrad.winners_of"


def rule_for(node: ir.Node) -> Rule | None:
    operator = attributes(node).get("operator") if op_key(node) == ATEN else None
    return _RULES.get(operator) if isinstance(operator, str) else None


class _Call:
    """One node's arguments. PyTorch lets a tensor lack the batch axis; here it is given one."""

    def __init__(self, b: Builder, node: ir.Node, rank: int) -> None:
        self.b, self.node, self.rank = b, node, rank
        (first,) = required_inputs(node, 1)
        self.is_unbatched = first.shape is not None and len(first.shape) == rank + 1

    def tensor(self, index: int) -> ir.Value:
        if (value := optional_input(self.node, index)) is None:
            raise GeometryError(f"input {index} is missing")
        expected = self.rank + 2 - self.is_unbatched
        if value.shape is not None and len(value.shape) != expected:
            raise GeometryError(f"{value.name!r} has rank {len(value.shape)}, expected {expected}")
        return self.b.Unsqueeze(value, [0]) if self.is_unbatched else value

    def sizes(self, index: int, name: str) -> list[int]:
        """One number serves all axes. An absent or empty list stays empty."""
        items = common.constant_input(self.node, index, name)
        if len(items) not in (0, 1, self.rank):
            raise GeometryError(f"{name} is {items}, expected 1 or {self.rank} values")
        return items * self.rank if len(items) == 1 else items

    def number(self, index: int, name: str) -> int | None:
        items = common.constant_input(self.node, index, name)
        if len(items) > 1:
            raise GeometryError(f"{name} is {items}, expected one value")
        return items[0] if items else None

    def window(self, first: int, is_dilated: bool) -> Window:
        kernel = self.sizes(first, "kernel_size")
        given = {
            "kernel_shape": kernel,
            "strides": self.sizes(first + 1, "stride") or kernel,
            "pads": self.sizes(first + 2, "padding") * 2,
            "dilations": self.sizes(first + 3, "dilation") if is_dilated else None,
            "ceil_mode": self.number(first + 3 + is_dilated, "ceil_mode"),
        }
        return Window.from_attributes(given, describe(self.node))

    def divisors(self, first: int) -> tuple[int, int]:
        """count_include_pad and divisor_override, as our attributes."""
        divisor = self.number(first + 1, "divisor_override")
        if divisor is not None and divisor < 1:
            raise UnsupportedError(f"its divisor_override is {divisor}, expected at least 1")
        return int(self.number(first, "count_include_pad") != 0), divisor or 0

    def plane(self, x: ir.Value) -> Size:
        return product(self.b.sizes(x, self.rank + 2)[2:])


def _max(call: _Call) -> Replacement:
    b, x, window = call.b, call.tensor(0), call.window(1, is_dilated=True)
    if not output_is_used(call.node, 1):
        return b.MaxPool(x, **window.attributes())
    y, flat = b.multi("MaxPool", x, outputs=2, **window.attributes())
    indices = b.Mod(flat, call.plane(x))
    indices.meta[_WINNERS_OF] = (common.origin(required_inputs(call.node, 1)[0]), window)
    return y, indices


def _max_backward(call: _Call) -> Replacement:
    window, indices = call.window(2, is_dilated=True), optional_input(call.node, 7)
    winners_of = indices and look_through(indices, ["Identity", "Squeeze"]).meta.get(_WINNERS_OF)
    if winners_of == (common.origin(required_inputs(call.node, 2)[1]), window):
        return common.max_gradient(call.b, call.tensor(0), call.tensor(1), window)
    return _from_indices(call, 7)


def _from_indices(call: _Call, index: int = 2) -> Replacement:
    """PyTorch counts indices from each plane's start, and ONNX from the tensor's."""
    b, dy, x = call.b, call.tensor(0), call.tensor(1)
    indices = b.cast(call.tensor(index), ir.DataType.INT64)
    (batch, channels, *_), plane = b.sizes(x, call.rank + 2), call.plane(x)
    planes = b.Range(0, batch * channels, 1)
    starts = b.reshape(b.Mul(planes, plane), [batch, channels, *[1] * call.rank])
    # An index outside its plane must stay an error, and not land in a neighbour.
    is_valid = b.And(b.GreaterOrEqual(indices, 0), b.Less(indices, plane))
    flat = b.Where(is_valid, b.Add(indices, starts), batch * channels * plane)
    return b.op("MaxPoolGradFromIndices", dy, flat, b.shape(x), domain=DOMAIN)


def _average(call: _Call) -> Replacement:
    b, x, window = call.b, call.tensor(0), call.window(1, is_dilated=False)
    include_pad, divisor = call.divisors(5)
    if not divisor:
        return b.AveragePool(x, count_include_pad=include_pad, **window.attributes())
    # ONNX has no fixed divisor, so make every window whole and rescale the mean.
    if window.ceil_mode:
        sweeps = window_sweeps(b, window, b.sizes(x, window.rank + 2)[2:])
        ends = [b.maximum((s.output - 1) * s.stride + s.kernel - s.begin - s.size, 0) for s in sweeps]
        x = b.Pad(x, [0, 0, *window.pads[: window.rank], 0, 0, *ends])
        window = Window.from_attributes({"kernel_shape": window.kernel_shape, "strides": window.strides})
    mean = b.AveragePool(x, count_include_pad=1, **window.attributes())
    return b.Mul(mean, window.taps / divisor)


def _average_backward(call: _Call) -> Replacement:
    b, window = call.b, call.window(2, is_dilated=False)
    include_pad, divisor = call.divisors(6)
    dy, x_shape = call.tensor(0), b.shape(call.tensor(1))
    flags = {"count_include_pad": include_pad, "divisor_override": divisor}
    return common.average_gradient(b, dy, x_shape, window, False, **flags)


def _adaptive_average(call: _Call) -> Replacement:
    return call.b.AdaptiveAveragePool(call.tensor(0), domain=DOMAIN, output_size=call.sizes(1, "output_size"))


def _adaptive_average_backward(call: _Call) -> Replacement:
    return call.b.AdaptiveAveragePoolGrad(call.tensor(0), call.b.shape(call.tensor(1)), domain=DOMAIN)


def _adaptive_max(call: _Call) -> Replacement:
    b, x, size = call.b, call.tensor(0), call.sizes(1, "output_size")
    y, flat = b.multi("AdaptiveMaxPool", x, outputs=2, domain=DOMAIN, output_size=size)
    return y, b.Mod(flat, call.plane(x))


def _read(read: Callable[[_Call], Replacement], rank: int, b: Builder, node: ir.Node) -> Replacement:
    results = listed(read(call := _Call(b, node, rank)))
    return [b.Squeeze(y, [0]) for y in results] if call.is_unbatched else results


_OPERATORS: dict[str, Callable[[_Call], Replacement]] = {
    "max_pool{}d_with_indices": _max,
    "max_pool{}d_with_indices_backward": _max_backward,
    "avg_pool{}d": _average,
    "avg_pool{}d_backward": _average_backward,
    "_adaptive_avg_pool{}d": _adaptive_average,
    "_adaptive_avg_pool{}d_backward": _adaptive_average_backward,
    "adaptive_max_pool{}d": _adaptive_max,
    "adaptive_max_pool{}d_backward": _from_indices,
}
_RULES: dict[str, Rule] = {
    name.format(rank): functools.partial(_read, read, rank)
    for name, read in _OPERATORS.items()
    for rank in (2, 3)
}
