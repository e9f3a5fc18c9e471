"""Where onnxruntime will run a node: nowhere if it can fold it, on the device, or on the CPU."""

from __future__ import annotations

import enum

import onnx_ir as ir

from onnx_poolgrad.engines import Engine
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import all_graphs, attributes, op_name, subgraphs

_KEY = "onnx_poolgrad.origin"


class Origin(enum.IntEnum):
    """The most changeable thing that a value depends on."""

    CONSTANTS = 0
    SIZES = 1
    DATA = 2


def origin(value: ir.Value) -> Origin:
    if (value.is_initializer() and not value.is_graph_input()) or made_by(value, "Constant"):
        return Origin.CONSTANTS
    found: Origin = value.meta.get(_KEY, Origin.DATA)
    return found


def is_static(*values: ir.Value | None) -> bool:
    """Whether all that are given have static shapes."""
    return all(x is None or (x.shape is not None and x.shape.is_static()) for x in values)


def track(node: ir.Node) -> None:
    """Call it for the nodes in their order."""
    inputs = [value for value in node.inputs if value is not None]
    if node.domain or subgraphs(node) or node.op_type in traits.RANDOM or node.op_type == "Dropout":
        found = Origin.DATA
    elif node.op_type in traits.SHAPE_ONLY:
        found = Origin.CONSTANTS if is_static(*inputs) else Origin.SIZES
    else:
        found = max(map(origin, inputs), default=Origin.CONSTANTS)
    for output in node.outputs:
        output.meta[_KEY] = found


def is_folded(node: ir.Node) -> bool:
    """onnxruntime leaves DequantizeLinear alone, to save memory."""
    return node.op_type != "DequantizeLinear" and all(origin(y) == Origin.CONSTANTS for y in node.outputs)


def reads_data(node: ir.Node) -> bool:
    return any(origin(y) == Origin.DATA for y in node.outputs)


def data_index(node: ir.Node) -> int:
    """The input whose type chooses the kernel."""
    return int(node.op_type == "Where")


def data_type(node: ir.Node) -> ir.DataType | None:
    value = node.inputs[data_index(node)] if node.inputs else node.outputs[0]
    return None if value is None else value.dtype


def takes(engine: Engine, op: str, dtype: ir.DataType | None) -> bool:
    return engine.kernels is None or dtype in engine.kernels.get(op, ())


def has_kernel(node: ir.Node, engine: Engine) -> bool:
    if engine.kernels and node.op_type == "Resize" and attributes(node).get("antialias"):
        return False  # WebGPU's fails.
    if node.op_type == "Cast" and (to := attributes(node)["to"]) != ir.DataType.INT64:
        return takes(engine, "Cast", data_type(node)) and takes(engine, "Cast", ir.DataType(to))
    return takes(engine, op_name(node), data_type(node))


def left_to_cpu(root: ir.Graph, engine: Engine) -> list[ir.Node]:
    """Takes an inferred graph."""
    nodes = [node for graph in all_graphs(root) for node in graph]
    for node in nodes:
        track(node)
    return [node for node in nodes if not (is_folded(node) or _is_dropped(node) or has_kernel(node, engine))]


def _is_dropped(node: ir.Node) -> bool:
    return node.op_type == "Identity" and not node.outputs[0].is_graph_output()
