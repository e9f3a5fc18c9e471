"""Makes a graph's random masks a function of an input, so that another run can draw the same ones.

onnxruntime keeps its generators inside a session, where they can be neither saved nor restored.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.builder import Builder
from onnx_poolgrad.errors import warn
from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.editing import Replacement, builder_for, replace
from onnx_poolgrad.graph.nodes import attributes, describe, optional_input, required_inputs
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.operators.dropout import KEY_LENGTH, PRIME, hashed, hashed_uniform
from onnx_poolgrad.training.interface import Interface

SEED = "random_seed"


Uniform = Callable[[ir.Value], ir.Value]
"""A shape -> float32 numbers in [0, 1)."""


def take_seed_as_input(model: ir.Model, is_required: bool = False) -> None:
    """Adds the input SEED, if the model draws anything or if that `is_required`."""
    nodes = [node for node in model.graph if is_random(node) and node.op_type in _RULES]
    if not nodes and not is_required:
        return
    infer_model(model)
    interface = Interface(model)
    b = Builder(interface.opset, SEED)
    seed = b.Mod(interface.add_input(SEED, ir.DataType.INT64, []), PRIME)
    salts = np.random.RandomState(0).randint(1, PRIME, (KEY_LENGTH, len(nodes), KEY_LENGTH), np.int64)
    keys = hashed(b, seed, [b.constant(salt) for salt in salts])
    interface.add_nodes(b)
    for index, node in enumerate(nodes):
        b = builder_for(node, interface.opset)
        uniform = functools.partial(hashed_uniform, b, b.Gather(keys, b.constant(index)))
        replace(node, b, _RULES[node.op_type](b, node, uniform))
    model.graph.sort()


def draw_seed(entropy: Sequence[int]) -> known_values.Array:
    return np.array(np.random.default_rng(list(entropy)).integers(PRIME), np.int64)


def warn_of_random_nodes(graph: ir.Graph) -> None:
    """For a graph that is run once for its outputs, and again for the gradients."""
    if (node := next(filter(is_random, graph.all_nodes()), None)) is not None:
        is_held = node.op_type in _RULES and node.graph is graph
        warn(
            f"{describe(node)} draws anew at each run, so the gradients of a second run do not belong to the "
            "outputs of the first"
            + "; export with --seed-input, and give both runs the same random_seed"
            * is_held
        )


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


_RULES: dict[str, Callable[[Builder, ir.Node, Uniform], Replacement]] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "RandomNormal": _random_normal,
    "RandomNormalLike": _random_normal,
    "RandomUniform": _random_uniform,
    "RandomUniformLike": _random_uniform,
}
