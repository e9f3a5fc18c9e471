"""Makes a graph's random masks a function of an input, so that another run can draw the same ones.

onnxruntime keeps its generators inside a session, where they can be neither saved nor restored.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.format.interface import Interface
from onnx_poolgrad.format.recipe import RUN_SEED
from onnx_poolgrad.format.roles import SEED
from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.editing import Replacement, builder_for, replace
from onnx_poolgrad.graph.nodes import attributes, describe, dtype_of, required_inputs
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.operators.draws import DRAWS, Uniform
from onnx_poolgrad.operators.dropout import KEY_LENGTH, PRIME, hashed, hashed_uniform

_FROM_THE_DATA = -1
_SEEDS_APART = 1_327_217_885
"""PRIME over the golden ratio, so that runs with near seeds meet in no step."""
_WEIGHTS_READ = 4


def take_seed_as_input(model: ir.Model, is_required: bool = False) -> None:
    """Adds the input SEED, if the model draws anything or if that `is_required`."""
    if is_required or any(map(is_random, model.graph)):
        infer_model(model)
        interface = Interface(model)
        _draw_from(
            interface, Builder(interface.opset, SEED), interface.add_input(SEED, ir.DataType.INT64, [])
        )


def draw_from_step_count(interface: Interface, steps: ir.Value) -> None:
    """If the model draws anything, adds the input RUN_SEED. Each step of a run then has a seed of its own."""
    if any(map(is_random, interface.graph)):
        infer_model(interface.model)
        b, seed = Builder(interface.opset, SEED), interface.add_stored_input(RUN_SEED, ir.tensor(np.int32(0)))
        count, start = (b.Mod(b.cast(x, ir.DataType.INT64), PRIME) for x in (steps, seed))
        _draw_from(interface, b, b.Add(b.Mul(count, _SEEDS_APART), start))


def repeat_draws(model: ir.Model, inputs: Collection[str], trained: Sequence[ir.Value]) -> None:
    """For a graph that is run once for its outputs, and again for the gradients.

    SEED gets a default, which stands for a hash of the net's `inputs` and of some `trained` weights. Those
    are the same in both runs and change from step to step, where a constant would freeze the masks.
    """
    graph = model.graph
    if any(map(is_random, graph)):
        infer_model(model)
        interface = Interface(model)
        b = Builder(interface.opset, SEED)
        given = interface.add_stored_input(SEED, ir.tensor(np.array(_FROM_THE_DATA, np.int64)))
        data = [x for x in graph.inputs if x.name in inputs and isinstance(x.type, ir.TensorType)]
        weights = sorted(trained, key=lambda x: x.const_value.size if x.const_value else 0)
        read = [*data, *weights[:_WEIGHTS_READ]]
        parts = [_digest(b, x) for x in read if dtype_of(x) != ir.DataType.STRING]
        derived = functools.reduce(b.Add, parts, b.constant(0))
        _draw_from(interface, b, b.Where(b.Equal(given, _FROM_THE_DATA), derived, given))
    if (node := next(filter(is_random, graph.all_nodes()), None)) is not None:
        raise UnsupportedError(
            f"{describe(node)} draws anew at each run, so with --loss none the gradients of a second run "
            "would not belong to the outputs of the first; put the loss into the graph, with --loss"
        )


def draw_seed(entropy: Sequence[int] | None) -> known_values.Array:
    return np.array(np.random.default_rng(entropy).integers(PRIME), np.int64)


def _digest(b: Builder, x: ir.Value) -> ir.Value:
    """An integer that a small change to any item moves."""
    total = b.ReduceL1(b.cast(x, ir.DataType.FLOAT), keepdims=0)
    return b.cast(b.Mul(b.Sin(b.Min(total, 1e30)), 2.0**30), ir.DataType.INT64)


def _draw_from(interface: Interface, b: Builder, given: ir.Value) -> None:
    """`b` has built the seed."""
    model = interface.model
    nodes = list(filter(is_random, model.graph))
    seed = b.Mod(given, PRIME)
    salts = np.random.RandomState(0).randint(1, PRIME, (KEY_LENGTH, len(nodes), KEY_LENGTH), np.int64)
    keys = hashed(b, seed, [b.constant(salt) for salt in salts])
    interface.add_nodes(b)
    for index, node in enumerate(nodes):
        b = builder_for(node, interface.opset)
        uniform = functools.partial(hashed_uniform, b, b.Gather(keys, b.constant(index)))
        replace(node, b, DRAWS.get(node.op_type, _multinomial)(b, node, uniform))
    model.graph.sort()


def _multinomial(b: Builder, node: ir.Node, uniform: Uniform) -> Replacement:
    """Counts the classes whose cumulative chance lies at or below a uniform number."""
    (scores,), count = required_inputs(node, 1), attributes(node).get("sample_size", 1)
    sums = b.CumSum(b.Softmax(b.cast(scores, ir.DataType.FLOAT), axis=1), b.constant(1))
    bounds = b.Unsqueeze(b.Div(sums, b.Gather(sums, [-1], axis=1)), [1])
    is_passed = b.LessOrEqual(bounds, uniform(b.vector([b.size(scores, 0), count, 1])))
    return b.cast_like(b.reduce("ReduceSum", b.cast(is_passed, ir.DataType.INT64), [2]), node.outputs[0])
