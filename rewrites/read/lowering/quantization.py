"""Fake quantisation, whose gradient passes straight through inside the range."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.nodes import OpKey, attributes, required_inputs


def fake_quant(b: Builder, node: ir.Node) -> Replacement:
    x, *settings = required_inputs(node, 3)
    scale, zero = (b.reshape(b.cast_like(value, x), []) for value in settings)
    low, high = attributes(node).get("quant_min", 0), attributes(node).get("quant_max", 255)
    level = b.Add(b.Round(b.Div(x, scale)), zero)
    clipped = b.Clip(level, low, high)
    return b.Mul(b.Sub(clipped, zero), scale), b.Equal(level, clipped)


def fake_quant_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, is_inside = required_inputs(node, 2)
    return b.Where(is_inside, dy, 0)


RULES: dict[OpKey, Rule] = {
    (MICROSOFT, "FakeQuant"): fake_quant,
    (MICROSOFT, "FakeQuantGrad"): fake_quant_grad,
}
