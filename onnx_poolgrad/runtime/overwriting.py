"""Finds the inputs whose next value may be written into their own buffer.

onnxruntime takes one buffer as input and output, but does nothing to make its readers run before its writer.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.matching import look_through
from onnx_poolgrad.graph.nodes import op_key
from onnx_poolgrad.operators.updates import JOINED

# onnxruntime may drop such a node, or give its result its input's buffer.
_VIEWS = traits.VIEWS | traits.CASTS | {"Dropout", "Expand"}
_ITEM_BY_ITEM = {("", name) for name in ("Add", "Mul", "Sub", "Where")} | {
    (DOMAIN, name) for one, others in JOINED.items() for name in (one, *others)
}


def overwritable(graph: ir.Graph, writer_may_read: bool) -> set[str]:
    """The inputs of a sorted graph of which every reader must have run before `<name>_next` can be computed.

    A GPU may refuse a kernel that has one buffer twice, so there the writer itself must not be a reader.
    """
    bits = {node: 1 << place for place, node in enumerate(graph)}
    ancestors: dict[ir.Node, int] = {}
    for node in graph:
        ancestors[node] = 0
        for maker in node.predecessors():
            ancestors[node] |= ancestors.get(maker, 0) | bits[maker]

    def is_read_first(old: ir.Value, writer: ir.Node | None) -> bool:
        if writer is None or op_key(writer) not in _ITEM_BY_ITEM:
            return False
        views, earlier = [old], ancestors[writer] | bits[writer] * writer_may_read
        for view in views:
            for reader in view.consumers():
                if reader.op_type in _VIEWS and reader.inputs[0] is view:
                    views.append(reader.outputs[0])
                elif reader.op_type not in ("CastLike", "Shape") and not earlier & bits.get(reader, 0):
                    return False
        return not any(view.is_graph_output() for view in views)

    writers = {name_of(value): look_through(value, _VIEWS).producer() for value in graph.outputs}
    return {name_of(x) for x in graph.inputs if is_read_first(x, writers.get(name_of(x) + NEXT_SUFFIX))}
