"""A maximum's gradient looks for the items that equal it, and on XLA it might find none.

XLA computes a value anew in each kernel that reads it, and the last bits may differ between them.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import is_float
from onnx_poolgrad.graph.matching import look_through, made_by
from onnx_poolgrad.graph.nodes import attributes, op_key, required_inputs
from onnx_poolgrad.graph.walking import uses_past
from onnx_poolgrad.rewrites.backends.backend import Compilation

_MOVES = (*traits.REARRANGING, "Cast")


def _moves(node: ir.Node, index: int) -> bool:
    return node.op_type in _MOVES


def find_winners_surely(job: Compilation) -> None:
    """For the gradients of ReduceMax and ReduceMin."""
    for node in [node for node in job.graph.all_nodes() if op_key(node) == ("", "Equal")]:
        best = look_through(required_inputs(node, 2)[1], _MOVES)
        pick = made_by(best, "ReduceMax", "ReduceMin")
        uses = uses_past(node.outputs[0].uses(), _moves)
        is_shared = any(x.op_type in ("CumSum", "Div") and not at for x, at in uses)
        if pick and is_shared and is_float(pick.outputs[0]):
            node.domain, node.op_type = DOMAIN, "Winners"
            node.attributes.add(ir.AttrInt64("largest", int(pick.op_type == "ReduceMax")))


def compute_rivals_once(job: Compilation) -> None:
    """For the gradient of a scatter that keeps the largest or the least, which scatters anew."""
    scatters = [x for x in job.graph.all_nodes() if attributes(x).get("reduction") in ("max", "min")]
    rivals = (x for node in scatters for x in required_inputs(node, 3)[::2])
    for x in dict.fromkeys(look_through(x, _MOVES) for x in rivals):
        maker, readers = x.producer(), x.uses()
        is_compared = any(y.op_type == "Equal" for y, _ in uses_past(readers, _moves))
        if maker is not None and maker.graph is not None and is_compared:
            maker.graph.insert_after(maker, once := ir.Node(DOMAIN, "Once", [x]))
            once.outputs[0].type = x.type
            for reader, index in readers:
                reader.replace_input_with(index, once.outputs[0])
