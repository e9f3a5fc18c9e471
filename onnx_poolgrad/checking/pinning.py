"""Removes the two causes of honest disagreement: random masks, and rounding next to a kink."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.editing import Refusals, Replacement, expand
from onnx_poolgrad.graph.nodes import attributes, op_key, required_inputs
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.tidying import find_unused, tidy
from onnx_poolgrad.operators.draws import DRAWS

_KINKED = {"Abs", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Max", "Min", "PRelu", "ReduceMax", "Relu"}


def fix_dropout_masks(model: ir.Model) -> None:
    """Makes each training-mode Dropout drop every third element, and fixes the keys of seeded masks."""
    if not any(_is_random(node) for node in model.graph.all_nodes()):
        return
    infer_model(model)
    spared, refusals = find_unused(model.graph), Refusals()
    expand(
        model.graph, model.opset_imports[""], lambda node: _patterned if _is_random(node) else None, refusals
    )
    refusals.raise_any("cannot check the model")
    tidy(model, spared)


def _is_random(node: ir.Node) -> bool:
    return op_key(node) in (("", "Dropout"), ("", "RandomUniform")) and is_random(node)


def _patterned(b: Builder, node: ir.Node) -> Replacement:
    if node.op_type == "RandomUniform":
        given = {"low": 0.0, "high": 1.0, **attributes(node)}
        drawn = np.random.default_rng(0).uniform(given["low"], given["high"], given["shape"])
        return b.constant_like(drawn, node.outputs[0])
    is_kept = b.Less(b.Mod(_coordinate_sums(b, *required_inputs(node, 1)), 3), 2)
    return DRAWS["Dropout"](b, node, lambda shape: b.reshape(b.cast(is_kept, ir.DataType.FLOAT), shape))


def _coordinate_sums(b: Builder, x: ir.Value) -> ir.Value:
    """For each item, a number that is the same in any layout."""
    sizes = b.Concat([1], b.shape(x), axis=0)
    axes = b.Range(0, b.Size(sizes), 1)
    later_sizes = b.Where(b.Greater(axes, b.Unsqueeze(axes, [1])), sizes, 1)
    strides = b.Max(b.reduce("ReduceProd", later_sizes, [1]), 1)
    coordinates = b.Mod(b.Div(b.Unsqueeze(b.Range(0, b.Size(x), 1), [1]), strides), b.Max(sizes, 1))
    return b.reduce("ReduceSum", coordinates, [1])


def sensitive_values(runnable: ir.Model, judged: ir.Model) -> dict[str, ir.Value]:
    """The runnable model's values that feed a kink, or an optimizer: AdamW is as steep."""
    wanted = {value.name for value in judged.graph.outputs if (value.name or "").endswith(GRAD_SUFFIX)}
    for node in judged.graph:
        if node.op_type in _KINKED or ("MaxPool" in node.op_type and "Grad" not in node.op_type):
            wanted.update(value.name for value in node.inputs[:1] if value is not None)
    computed = (output for node in runnable.graph for output in node.outputs)
    return {value.name: value for value in computed if value.name and value.name in wanted}


def pin(model: ir.Model, pinned: Mapping[str, tuple[Any, float]]) -> None:
    """Makes the readers of each named value see the given array, wherever that lies within the bound."""
    infer_model(model)
    for node in list(model.graph):
        for value in node.outputs:
            if value.name not in pinned:
                continue
            readers, (array, bound) = value.uses(), pinned[value.name or ""]
            b = Builder(model.opset_imports[""], f"{value.name}/pinned")
            other = b.constant(array)
            adopted = b.Where(
                b.LessOrEqual(b.Abs(b.Sub(other, value)), b.constant_like(bound, other)), other, value
            )
            for reader, index in readers:
                reader.replace_input_with(index, adopted)
            model.graph.insert_after(node, b.nodes)
