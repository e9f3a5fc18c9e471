"""RNN, GRU and LSTM, by way of Recurrence."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.fused_nodes import as_recurrences
from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.autodiff.rules.composite import defines
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.nodes import is_absent
from onnx_poolgrad.operators.recurrent.layers import LAYERS

defines(*LAYERS)(as_recurrences)


@rule("Recurrence", domain=DOMAIN, all_outputs=True)
def _recurrence(b: Builder, n: Backward) -> Gradients:
    if len(n.outputs) < 6 or any(n.output_gradients[3:]):
        raise UnsupportedError("it must have all its outputs, and only Y and the last states pass a gradient")
    r, v, (previous, kept) = n.input(1), n.input(2), n.outputs[4:]
    arriving = [gradient or b.absent(n.x) for gradient in n.output_gradients[:3]]
    inputs = *arriving, r, v, n.input(3), *n.outputs[3:]
    dx, terms, dh, dc = b.multi("RecurrenceGrad", *inputs, outputs=4, domain=DOMAIN, **n.attributes)

    def rows(steps: ir.Value) -> ir.Value:
        return b.Flatten(steps, axis=2)

    if n.attributes.get("cell") != "gru":
        dr = b.Gemm(rows(dx), rows(previous), transA=1)
    elif not is_absent(v):
        dr = b.Gemm(rows(terms), rows(previous), transA=1)
    else:
        hidden = b.size(r, 1)
        gates, candidate = b.multi("Split", rows(dx), [2 * hidden, hidden], outputs=2, axis=1)
        blocks = b.Gemm(gates, rows(previous), transA=1), b.Gemm(candidate, rows(kept), transA=1)
        dr = b.Concat(*blocks, axis=0)
    return dx, dr, v if is_absent(v) else b.reduce("ReduceSum", rows(terms), [0]), None, dh, dc
