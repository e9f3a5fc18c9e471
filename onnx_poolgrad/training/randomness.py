"""Makes a graph's random masks a function of an input, so that another run can draw the same ones.

onnxruntime keeps its generators inside a session, where they can be neither saved nor restored.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.builder import Builder
from onnx_poolgrad.errors import warn
from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.editing import builder_for, replace
from onnx_poolgrad.graph.nodes import describe
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.operators.draws import DRAWS
from onnx_poolgrad.operators.dropout import KEY_LENGTH, PRIME, hashed, hashed_uniform
from onnx_poolgrad.training.interface import Interface

SEED = "random_seed"


def take_seed_as_input(model: ir.Model, is_required: bool = False) -> None:
    """Adds the input SEED, if the model draws anything or if that `is_required`."""
    nodes = [node for node in model.graph if is_random(node) and node.op_type in DRAWS]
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
        replace(node, b, DRAWS[node.op_type](b, node, uniform))
    model.graph.sort()


def draw_seed(entropy: Sequence[int]) -> known_values.Array:
    return np.array(np.random.default_rng(list(entropy)).integers(PRIME), np.int64)


def warn_of_random_nodes(graph: ir.Graph) -> None:
    """For a graph that is run once for its outputs, and again for the gradients."""
    if (node := next(filter(is_random, graph.all_nodes()), None)) is not None:
        is_held = node.op_type in DRAWS and node.graph is graph
        warn(
            f"{describe(node)} draws anew at each run, so the gradients of a second run do not belong to the "
            "outputs of the first"
            + "; export with --seed-input, and give both runs the same random_seed"
            * is_held
        )
