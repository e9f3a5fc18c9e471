"""ONNX's random operators, from a given source of uniform numbers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.nodes import attributes, optional_input, required_inputs

Uniform = Callable[[ir.Value], ir.Value]
"""A shape -> float32 numbers in [0, 1)."""


def _dropout(b: Builder, node: ir.Node, uniform: Uniform) -> Replacement:
    x, ratio, is_training = node.inputs
    assert x is not None and is_training is not None
    ratio = b.constant(0.5) if ratio is None else b.cast(ratio, ir.DataType.FLOAT)
    ratio = b.Mul(ratio, b.cast(is_training, ir.DataType.FLOAT))
    mask = b.GreaterOrEqual(uniform(b.shape(x)), ratio)
    return b.Mul(b.Mul(x, b.cast_like(mask, x)), b.cast_like(b.Reciprocal(b.Sub(1, ratio)), x)), mask


def _random_uniform(b: Builder, node: ir.Node, uniform: Uniform) -> Replacement:
    given, like = attributes(node), optional_input(node, 0)
    low, high = given.get("low", 0.0), given.get("high", 1.0)
    shape = b.vector(given["shape"]) if like is None else b.shape(like)
    return b.cast_like(b.Add(b.Mul(uniform(shape), high - low), low), node.outputs[0])


def _random_normal(b: Builder, node: ir.Node, uniform: Uniform) -> Replacement:
    """By the Box-Muller transform."""
    given, like = attributes(node), optional_input(node, 0)
    pair = uniform(b.Concat([2], b.vector(given["shape"]) if like is None else b.shape(like), axis=0))
    radius = b.Sqrt(b.Mul(b.Log(b.Sub(1, b.Gather(pair, b.constant(0)))), -2))
    normal = b.Mul(radius, b.Cos(b.Mul(b.Gather(pair, b.constant(1)), 2 * np.pi)))
    return b.cast_like(b.Add(b.Mul(normal, given.get("scale", 1.0)), given.get("mean", 0.0)), node.outputs[0])


def _bernoulli(b: Builder, node: ir.Node, uniform: Uniform) -> Replacement:
    (chance,) = required_inputs(node, 1)
    return b.cast_like(b.Less(uniform(b.shape(chance)), b.cast(chance, ir.DataType.FLOAT)), node.outputs[0])


DRAWS: dict[str, Callable[[Builder, ir.Node, Uniform], Replacement]] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "RandomNormal": _random_normal,
    "RandomNormalLike": _random_normal,
    "RandomUniform": _random_uniform,
    "RandomUniformLike": _random_uniform,
}
