"""What a model's pooling gradients are, and what stands between it and a stock runtime."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.checking.training_faults import training_faults
from onnx_poolgrad.engines import ONNXRUNTIME
from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals
from onnx_poolgrad.graph.facts import Dim, fact_of
from onnx_poolgrad.graph.nodes import all_graphs, attributes, describe, label, op_name
from onnx_poolgrad.graph.shape_inference import infer_model, is_own_symbol
from onnx_poolgrad.io.models import ModelSource, load_model
from onnx_poolgrad.io.preparation import is_too_new, prepare
from onnx_poolgrad.rewrites.backends.catalogue import choose_backend
from onnx_poolgrad.rewrites.backends.retargeting import retarget
from onnx_poolgrad.rewrites.lower.devices.placement import data_type, left_to_cpu, reads_data
from onnx_poolgrad.rewrites.pipeline import read_in_place
from onnx_poolgrad.rewrites.read.blockers import blockers
from onnx_poolgrad.rewrites.read.dialects import is_foreign, read_dialects


@dataclass
class GradientNode:
    name: str
    op_type: str
    domain: str
    attributes: dict[str, Any]
    """In our operator's terms once the node is read, else as in the file."""
    onnxruntime_training_faults: list[str]
    read_as: str | None = None
    dy_shape: list[Dim] | None = None
    dx_shape: list[Dim] | None = None
    refusal: str | None = None


@dataclass(frozen=True)
class Blocker:
    """The nodes of one operator that stock onnxruntime cannot load."""

    operator: str
    count: int
    example: str
    has_conversion: bool


@dataclass(frozen=True)
class CpuNode:
    name: str
    op_type: str
    dtype: str


@dataclass
class Placement:
    engine: str
    on_cpu: list[CpuNode] = field(default_factory=list)
    size_nodes: int = 0
    """Those on the CPU too, which read no data."""
    problem: str | None = None


@dataclass(frozen=True)
class TensorGroup:
    """Stored tensors that training treats alike."""

    role: str
    reason: str | None
    tensors: dict[str, int]
    """The number of values in each, by name."""


@dataclass
class Inspection:
    producer: str
    ir_version: int
    opset: int | None
    node_count: int
    blockers: list[Blocker]
    gradient_nodes: list[GradientNode] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What is wrong with the model as a whole."""
    placement: Placement | None = None
    weights: list[TensorGroup] = field(default_factory=list)
    """What a step graph trains, or what export would by default."""


def inspect_model(source: ModelSource) -> Inspection:
    """Works on any model that can be read, whether or not it can be converted."""
    model = load_model(source)
    report = Inspection(
        producer=f"{model.producer_name or ''} {model.producer_version or ''}".strip(),
        ir_version=model.ir_version,
        opset=model.opset_imports.get(""),
        node_count=sum(map(len, all_graphs(model.graph))),
        blockers=_count_blockers(model),
    )
    if is_too_new(model):
        report.problems.append("its opset or IR version is newer than the installed onnxruntime loads")
    try:
        prepare(model)
    except ModelError as fault:
        report.problems.append(str(fault))
        report.gradient_nodes = [_as_written(node) for node in _gradient_nodes(model)]
    else:
        report.gradient_nodes = _as_read(model)
    return report


def inspect_placement(model: ir.Model, engine: str, edit: Callable[[ir.Model], None]) -> Placement:
    """Compiles the model for the engine. `edit` gets it once it has been read."""
    backend = choose_backend("standard", engine)
    if backend.engine.kernels is None and backend.engine is not ONNXRUNTIME:
        return Placement(engine, problem="there is no table of its kernels")
    try:
        read_in_place(model)
        edit(model)
        retarget(model, backend)
    except ModelError as fault:
        return Placement(engine, problem=" ".join(str(fault).split()))
    infer_model(model)
    nodes = left_to_cpu(model.graph, backend.engine)
    on_cpu = [CpuNode(label(node), op_name(node), _type_name(node)) for node in nodes if reads_data(node)]
    return Placement(engine, on_cpu, len(nodes) - len(on_cpu))


def _type_name(node: ir.Node) -> str:
    return "unknown" if (dtype := data_type(node)) is None else dtype.numpy().name


def _count_blockers(model: ir.Model) -> list[Blocker]:
    groups: dict[tuple[str, bool], list[ir.Node]] = collections.defaultdict(list)
    for node, has_conversion in blockers(model):
        groups[op_name(node), has_conversion].append(node)
    return [
        Blocker(operator, len(nodes), label(nodes[0]), has_conversion)
        for (operator, has_conversion), nodes in sorted(groups.items())
    ]


def _gradient_nodes(model: ir.Model) -> list[ir.Node]:
    return [
        node
        for node in model.graph.all_nodes()
        if ((node.domain == DOMAIN and "Pool" in node.op_type) or is_foreign(node))
        and ("Grad" in node.op_type or str(attributes(node).get("operator")).endswith("_backward"))
    ]


def _as_written(node: ir.Node) -> GradientNode:
    entry = GradientNode(label(node), node.op_type, node.domain, {}, training_faults(node))
    _fill_in(entry, node)
    return entry


def _as_read(model: ir.Model) -> list[GradientNode]:
    """Runs the dialects' readers, so that the report shows what a rewrite would use."""
    entries = {node: _as_written(node) for node in _gradient_nodes(model)}
    places = {node: (node.graph, node.outputs[0].name) for node in entries}
    log = _RefusalLog()
    read_dialects(model, {}, log)
    producers = {(node.graph, value.name): node for node in model.graph.all_nodes() for value in node.outputs}
    for old, entry in entries.items():
        entry.refusal = log.reasons.get(old)
        new = producers.get(places[old])
        if new is not None and new.op_type == "Squeeze" and new.inputs[0] is not None:
            new = new.inputs[0].producer()
        if new is not None and new.domain == DOMAIN:
            entry.read_as = new.op_type
            _fill_in(entry, new)
    return list(entries.values())


def _fill_in(entry: GradientNode, node: ir.Node) -> None:
    entry.attributes = _plain(attributes(node))
    # Unread, TensorFlow's nodes have dY elsewhere.
    has_dy_first = bool(node.inputs) and "padding" not in node.attributes
    entry.dy_shape = _shape(node.inputs[0]) if has_dy_first else None
    entry.dx_shape = _shape(node.outputs[0]) if node.outputs else None


def _shape(value: ir.Value | None) -> list[Dim] | None:
    dims = fact_of(value).dims
    return None if dims is None else [None if is_own_symbol(dim) else dim for dim in dims]


def _plain(given: Mapping[str, Any]) -> dict[str, Any]:
    """Integers, their lists and text, which is all that a valid pooling node has."""
    return {
        name: value if isinstance(value, int | str) else list(value)
        for name, value in given.items()
        if isinstance(value, int | str)
        or (isinstance(value, list | tuple) and all(isinstance(item, int) for item in value))
    }


class _RefusalLog(Refusals):
    """Keeps each node's own reason, and goes on past invalid nodes too."""

    def __init__(self) -> None:
        super().__init__()
        self.reasons: dict[ir.Node, str] = {}

    @contextlib.contextmanager
    def about(self, node: ir.Node) -> Iterator[None]:
        try:
            yield
        except ModelError as fault:
            self.reasons[node] = str(fault).removeprefix(f"{describe(node)}: ")
