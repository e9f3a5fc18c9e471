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

# onnxruntime may drop such a node, or give its result its input's buffer.
_VIEWS = traits.VIEWS | traits.CASTS | {"Dropout", "Expand"}
_ITEM_BY_ITEM = {("", "Add"), ("", "Mul"), ("", "Sub"), (DOMAIN, "AdamWUpdate"), (DOMAIN, "SgdUpdate")}


def overwritable(graph: ir.Graph, writer_may_read: bool) -> set[str]:
    """The inputs of which every reader must have run before `<name>_next` can be computed.

    A GPU may refuse a kernel that has one buffer twice, so there the writer itself must not be a reader.
    """
    results = {name_of(value): value for value in graph.outputs}
    return {
        name_of(value)
        for value in graph.inputs
        if (following := results.get(name_of(value) + NEXT_SUFFIX)) is not None
        and _is_read_first(value, following, writer_may_read)
    }


def _is_read_first(old: ir.Value, new: ir.Value, writer_may_read: bool) -> bool:
    writer = look_through(new, _VIEWS).producer()
    if writer is None or op_key(writer) not in _ITEM_BY_ITEM:
        return False
    views, readers = [old], set()
    for view in views:
        for reader in view.consumers():
            if reader.op_type in _VIEWS and reader.inputs[0] is view:
                views.append(reader.outputs[0])
            elif reader.op_type not in ("CastLike", "Shape"):
                readers.add(reader)
    if writer_may_read:
        readers.discard(writer)
    return not any(view.is_graph_output() for view in views) and readers <= _ancestors(writer, readers)


def _ancestors(node: ir.Node, wanted: set[ir.Node]) -> set[ir.Node]:
    """Stops once it has found the `wanted` ones."""
    found: set[ir.Node] = set()
    pending = [node]
    for current in pending:
        if wanted <= found:
            break
        pending += (new := set(current.predecessors()) - found)
        found |= new
    return found
