"""Writes the nodes that the package splices into a step graph of format 1, from those of Python."""

import base64
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.export.recipe.decisions import Decisions, first_values
from onnx_poolgrad.format import recipe as names
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.operators.dropout import KEY_LENGTH, PRIME, hashed, hashed_uniform

OUTPUT = Path(__file__).parent / "package" / "src" / "format-1" / "graphs.ts"
OPSET = 16
FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
LARGEST_SCALE = 2.0**24
"""Stands in for recipe/largest_scale while the nodes are built."""


def recipe_nodes():
    """The package runs them only on batches that have a loss, and never accumulates."""
    stored = [
        ir.val(name, FLOAT if x.dtype.kind == "f" else ir.DataType.INT32, [], const_value=ir.tensor(x))
        for name, x in first_values(FLOAT, 1, LARGEST_SCALE).items()
    ]
    rate, loss, largest = (
        ir.val(x, FLOAT, []) for x in (names.LEARNING_RATE, "recipe/loss", "recipe/largest_scale")
    )
    squares, sums = (ir.val(name, FLOAT, [None]) for name in ("recipe/gradient_squares", "recipe/state_sums"))
    b, inputs = Builder(OPSET, "recipe"), {value.name: value for value in (*stored, rate)}
    decisions = Decisions(b, inputs, b.constant(np.float32([1])), True, LARGEST_SCALE)
    norm = b.Mul(b.Sqrt(b.ReduceSum(squares, keepdims=0)), decisions.new_factor)
    size = b.ReduceSum(sums, keepdims=0)
    verdict = decisions.verdict(loss, norm, size, size)
    results = {
        names.RATE: decisions.rate(),
        "recipe/gradient_factor": b.Mul(decisions.new_factor, decisions.clipping_factor(norm)),
        names.STATUS: verdict.status,
        **{name + NEXT_SUFFIX: value for name, value in verdict.counters.items()},
    }
    for node in b.nodes:
        if constant_list(node.outputs[0]) == [LARGEST_SCALE]:
            node.outputs[0].replace_all_uses_with(largest)
    return encoded(b, stored, results)


def uniform_nodes():
    b, seed, shape = Builder(OPSET, "uniform"), ir.val("seed", INT64, []), ir.val("shape", INT64, [None])
    salts = np.random.RandomState(0).randint(1, PRIME, (KEY_LENGTH, KEY_LENGTH), np.int64)
    key = hashed(b, b.Mod(seed, PRIME), [b.constant(salt) for salt in salts])
    return encoded(b, [], {"uniform": hashed_uniform(b, key, shape)})


def encoded(b, stored, results):
    """A model that is no whole graph: the package supplies the other values that its nodes read."""
    for index, node in enumerate(b.nodes):
        node.outputs[0].name = f"recipe/{index}"
    for name, value in results.items():
        value.name = name
    graph = ir.Graph(
        stored, list(results.values()), nodes=b.nodes, initializers=stored, opset_imports={"": OPSET}
    )
    model = ir.serde.serialize_model(ir.Model(graph, ir_version=8))
    del model.graph.value_info[:]
    for node in model.graph.node:
        node.ClearField("name")
    return base64.b64encode(model.SerializeToString()).decode()


def module_text():
    graphs = {"RECIPE": recipe_nodes(), "UNIFORM": uniform_nodes()}
    constants = (f'export const {name}: string =\n  "{text}";\n' for name, text in graphs.items())
    return "// Written by make_migration.py. Do not edit.\n" + "".join(constants)


if __name__ == "__main__":
    OUTPUT.write_text(module_text())
