"""`onnx-poolgrad inspect`"""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from onnx_poolgrad.checking.inspection import (
    Blocker,
    GradientNode,
    Inspection,
    Placement,
    TensorGroup,
    inspect_model,
    inspect_placement,
)
from onnx_poolgrad.cli.output import say, show_table
from onnx_poolgrad.cli.weight_list import show_weights
from onnx_poolgrad.errors import PoolGradError, quietly
from onnx_poolgrad.export.losses.options import LossOptions
from onnx_poolgrad.export.losses.predictions import find_predictions, judged_values
from onnx_poolgrad.export.pipeline import normalize
from onnx_poolgrad.export.randomness import take_seed_as_input
from onnx_poolgrad.export.storage import split_statistics
from onnx_poolgrad.export.weights.choosing import Weights
from onnx_poolgrad.export.weights.listing import UNTRAINED_KEY, list_forward, list_step
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.format.roles import Roles
from onnx_poolgrad.io.models import load_model

_SHORT_NAMES = {"kernel_shape": "kernel", "strides": "stride", "dilations": "dilation"}


def run(options: argparse.Namespace) -> int:
    report = inspect_model(options.model)
    report.weights = _weights(options.model, report)
    if options.engine:
        report.placement = _placement(options.model, options.engine)
    if options.json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
        return 0
    writer = f", written by {report.producer}" if report.producer else ""
    say(f"{options.model}: {report.node_count} nodes, opset {report.opset}, IR {report.ir_version}{writer}")
    for problem in report.problems:
        say("Problem: " + " ".join(problem.split()))
    if report.weights:
        say()
        say("Stored tensors:")
        show_weights(report.weights)
    _show_gradients(report.gradient_nodes)
    _show_blockers(report.blockers)
    _show_reasons(
        "Wrong on onnxruntime-training 1.19.2",
        [(node.name, fault) for node in report.gradient_nodes for fault in node.onnxruntime_training_faults],
    )
    _show_reasons(
        "Refused by rewrite", [(node.name, node.refusal) for node in report.gradient_nodes if node.refusal]
    )
    if report.placement:
        _show_placement(report.placement)
    return 0


def _weights(path: str, report: Inspection) -> list[TensorGroup]:
    """Of a step graph as it is, and of a forward model as export would treat it by default."""
    model = load_model(path)
    if UNTRAINED_KEY in model.metadata_props or Roles(model.graph).trained:
        return list_step(model)
    has_gradients = any(GRAD_SUFFIX in (value.name or "") for value in model.graph.outputs)
    if has_gradients or report.gradient_nodes or report.problems:
        return []
    try:
        with quietly():
            normalize(model, None)
            statistics = split_statistics(model)
            try:
                predictions = judged_values(LossOptions(), find_predictions(model, LossOptions()))
            except PoolGradError:  # The user will have to name them.
                predictions = list(model.graph.outputs)
            weights = Weights(model, predictions, statistics)
            trained = weights.choose((), ())
    except PoolGradError as fault:
        report.problems.append(f"export cannot tell its weights: {fault}")
        return []
    return list_forward(trained, weights.reasons(trained))


def _placement(path: str, engine: str) -> Placement:
    """Of the graph as the Trainer runs it, with masks that come from a seed."""
    return inspect_placement(load_model(path), engine, take_seed_as_input)


def _show_placement(placement: Placement) -> None:
    say()
    heading = f"Nodes that {placement.engine} leaves to the CPU"
    if placement.problem:
        say(f"{heading}: unknown, as {placement.problem}")
        return
    say(f"{heading}: {len(placement.on_cpu) or 'none'}")
    if placement.on_cpu:
        show_table(("node", "operator", "type"), list(map(dataclasses.astuple, placement.on_cpu)))
    if placement.size_nodes:
        say(
            f"Nodes that only work out sizes there, until the inputs' sizes are fixed: {placement.size_nodes}"
        )


def _show_gradients(nodes: Sequence[GradientNode]) -> None:
    say()
    say(f"Pooling gradients: {len(nodes) or 'none'}")
    if nodes:
        rows = [
            (
                node.name,
                _operator(node),
                _shape(node.dy_shape),
                _shape(node.dx_shape),
                _window(node.attributes),
            )
            for node in nodes
        ]
        show_table(("node", "operator", "dY", "dX", "window"), rows)


def _show_blockers(blockers: Sequence[Blocker]) -> None:
    say()
    say(f"Nodes that block stock onnxruntime: {sum(blocker.count for blocker in blockers) or 'none'}")
    if blockers:
        rows = [
            (item.operator, item.count, "yes" if item.has_conversion else "no", item.example)
            for item in blockers
        ]
        show_table(("operator", "nodes", "rewrite knows it", "example"), rows, numeric={"nodes"})


def _show_reasons(heading: str, rows: Sequence[tuple[str, str]]) -> None:
    if rows:
        say()
        say(f"{heading}: {len({name for name, _ in rows})}")
        show_table(("node", "reason"), rows)


def _operator(node: GradientNode) -> str:
    return node.op_type if node.read_as in (None, node.op_type) else f"{node.op_type} as {node.read_as}"


def _shape(dims: Sequence[object] | None) -> str:
    return "unknown" if dims is None else f"[{','.join('?' if dim is None else str(dim) for dim in dims)}]"


def _window(attributes: dict[str, Any]) -> str:
    """The attributes that are not at their defaults."""
    parts = []
    for name in sorted(attributes, key=lambda name: name not in _SHORT_NAMES):
        value = attributes[name]
        if isinstance(value, list) and any(value):
            separator = "x" if name in _SHORT_NAMES else ","
            parts.append(f"{_SHORT_NAMES.get(name, name)} {separator.join(map(str, value))}")
        elif not isinstance(value, list) and value not in (0, "NOTSET"):
            parts.append(name if value == 1 and name != "divisor_override" else f"{name} {value}")
    return ", ".join(parts)
