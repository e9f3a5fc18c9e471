"""Makes a graph's random masks a function of an input, so that resumed training draws the same ones.

onnxruntime keeps its generators inside a session, where they can be neither saved nor restored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.builder import Builder
from onnx_poolgrad.graph import contents
from onnx_poolgrad.graph.editing import Replacement, builder_for, replace
from onnx_poolgrad.graph.inference import infer_model
from onnx_poolgrad.graph.nodes import attributes, optional_input, required_inputs
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.training.interface import Interface

KEYS = "onnx_poolgrad/random_keys"

_PRIME = 2**31 - 1
_KEY_LENGTH = 4

Uniform = Callable[[ir.Value], ir.Value]
"""A shape -> float32 numbers in [0, 1)."""


def take_keys_as_input(model: ir.Model) -> int:
    """Returns the number of keys that the model now takes as the input KEYS."""
    nodes = [node for node in model.graph if not node.domain and node.op_type in _RULES and _draws(node)]
    if not nodes:
        return 0
    infer_model(model)
    interface = Interface(model)
    keys = interface.add_input(KEYS, ir.DataType.INT64, [len(nodes), _KEY_LENGTH])
    for index, node in enumerate(nodes):
        b = builder_for(node, interface.opset)
        replace(node, b, _RULES[node.op_type](b, node, _hashed_uniform(b, b.Gather(keys, b.constant(index)))))
    tidy(model)
    return len(nodes)


def draw_keys(count: int, entropy: Sequence[int]) -> contents.Array:
    return np.random.default_rng(list(entropy)).integers(1, _PRIME, (count, _KEY_LENGTH), np.int64)


def _draws(node: ir.Node) -> bool:
    return node.op_type != "Dropout" or optional_input(node, 2) is not None


def _hashed_uniform(b: Builder, key: ir.Value) -> Uniform:
    def uniform(shape: ir.Value) -> ir.Value:
        # A random polynomial of each element's index. No product outgrows an int64.
        factor, offset, *constants = (b.Gather(key, b.constant(index)) for index in range(_KEY_LENGTH))
        index = b.Range(b.constant(0), b.ReduceProd(shape, keepdims=0), b.constant(1))
        hashed = b.Mod(b.Add(b.Mul(index, factor), offset), _PRIME)
        for constant in constants:
            hashed = b.Mod(b.Add(b.Mul(hashed, hashed), constant), _PRIME)
        # 24 bits, so that none rounds up to 1.
        return b.reshape(b.Mul(b.cast(b.Div(hashed, 2**7), ir.DataType.FLOAT), 2.0**-24), shape)

    return uniform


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


def _bernoulli(b: Builder, node: ir.Node, uniform: Uniform) -> Replacement:
    (chance,) = required_inputs(node, 1)
    return b.cast_like(b.Less(uniform(b.shape(chance)), b.cast(chance, ir.DataType.FLOAT)), node.outputs[0])


_RULES: dict[str, Callable[[Builder, ir.Node, Uniform], Replacement]] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "RandomUniform": _random_uniform,
    "RandomUniformLike": _random_uniform,
}
