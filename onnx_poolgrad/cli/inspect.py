"""`onnx-poolgrad inspect`"""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from onnx_poolgrad.checking import inspection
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
    report = inspection.inspect_model(options.model)
    report.weights = _weights(options.model, report)
    if options.engine:  # The graph as the Trainer runs it, with masks that come from a seed.
        report.placement = inspection.inspect_placement(
            load_model(options.model), options.engine, take_seed_as_input
        )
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
    nodes, blockers = report.gradient_nodes, report.blockers
    rows = [
        (x.name, _operator(x), _shape(x.dy_shape), _shape(x.dx_shape), _window(x.attributes)) for x in nodes
    ]
    _section("Pooling gradients", len(nodes), ("node", "operator", "dY", "dX", "window"), rows)
    _section(
        "Nodes that block stock onnxruntime",
        sum(x.count for x in blockers),
        ("operator", "nodes", "rewrite knows it", "example"),
        [(x.operator, x.count, "yes" if x.has_conversion else "no", x.example) for x in blockers],
    )
    faults = [(node.name, fault) for node in nodes for fault in node.onnxruntime_training_faults]
    refusals = [(node.name, node.refusal) for node in nodes if node.refusal]
    for heading, reasons in (
        ("Wrong on onnxruntime-training 1.19.2", faults),
        ("Refused by rewrite", refusals),
    ):
        if reasons:
            _section(heading, len(dict(reasons)), ("node", "reason"), reasons)
    if report.placement:
        _show_placement(report.placement)
    return 0


def _weights(path: str, report: inspection.Inspection) -> list[inspection.TensorGroup]:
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


def _show_placement(placement: inspection.Placement) -> None:
    rows = list(map(dataclasses.astuple, placement.on_cpu))
    count = f"unknown, as {placement.problem}" if placement.problem else len(rows)
    _section(f"Nodes that {placement.engine} leaves to the CPU", count, ("node", "operator", "type"), rows)
    if sizes := placement.size_nodes:
        say(f"Nodes that only work out sizes there, until the inputs' sizes are fixed: {sizes}")


def _section(heading: str, count: object, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    say()
    say(f"{heading}: {count or 'none'}")
    if rows:
        show_table(header, rows, numeric={"nodes"})


def _operator(node: inspection.GradientNode) -> str:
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
