"""Builds into a graph the two session options that save Python a third of its memory, and that C lacks.

One runs the nodes in the file's order. The other frees each tensor after its last reader.
"""

from __future__ import annotations

import itertools

import onnx_ir as ir

from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.nodes import subgraphs
from onnx_poolgrad.graph.walking import all_inputs

_TRAINER_DOMAIN = f"{DOMAIN}.trainer"
_MOST_INPUTS = 63


def schedule(graph: ir.Graph) -> None:
    for node in [node for node in graph if node.op_type == "Shape"]:  # Or it would keep its input alive.
        if node.inputs[0] is not None and (maker := node.inputs[0].producer()) is not None:
            graph.insert_after(maker, node)
    _note_last_reads(graph)
    _pin_order(graph)


def _note_last_reads(graph: ir.Graph) -> None:
    """For custom_ops/host/own_shapes.h. A stated shape would win over the one that it gives."""
    last = {x: node for node in graph for x in all_inputs(node)}
    for node in graph:
        if node.domain == DOMAIN:
            dying = [i for i, x in enumerate(node.inputs[:_MOST_INPUTS]) if x and last[x] is node]
            node.attributes["last_reads"] = ir.AttrInt64("last_reads", sum(1 << i for i in dying))
        for value in node.outputs:
            value.shape = value.shape if value.is_graph_output() else None


def _pin_order(graph: ir.Graph) -> None:
    """onnxruntime runs what each node without a reader needs, from the last such node to the first."""
    has_halves = any(value.dtype == ir.DataType.FLOAT16 for value in graph.inputs)
    pinned = []
    for node, following in itertools.zip_longest(graph, list(graph)[1:]):
        readers = node.successors()
        if following in readers or not node.inputs or not node.outputs[0].name:
            continue
        # A further reader would change what onnxruntime fuses and rounds, and with that the bits.
        may_fuse = len(readers) == 1 and readers[0].domain != DOMAIN and node.op_type != "Shape"
        is_tensor = not (subgraphs(node) or "Sequence" in node.op_type or "Optional" in node.op_type)
        if node.domain == DOMAIN or (is_tensor and not (may_fuse or has_halves)):
            pinned.append(node.outputs[0])
    graph.extend(ir.Node(_TRAINER_DOMAIN, "Visit", [value], num_outputs=0) for value in reversed(pinned))
    graph.opset_imports[_TRAINER_DOMAIN] = 1
