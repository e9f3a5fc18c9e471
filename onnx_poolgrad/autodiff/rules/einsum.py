"""Einsum. An operand's gradient is the same product, with that operand and the result swapped."""

from __future__ import annotations

import string

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.autodiff.rules.common import is_diagonal
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.einsum import einsum_terms
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.nodes import rank_of, required_inputs


@rule("Einsum", broadcasts=True)
def _einsum(b: Builder, n: Backward) -> Gradients:
    operands = required_inputs(n.node, len(n.inputs))
    terms, result = einsum_terms(n.attributes["equation"], [rank_of(x) for x in operands])

    def gradient(index: int) -> ir.Value:
        x, own, others = operands[index], terms[index], [i for i in range(len(terms)) if i != index]
        sources, factors = [result, *(terms[i] for i in others)], [n.dy, *(operands[i] for i in others)]
        spare = (letter for letter in string.ascii_letters if letter not in "".join(terms))
        for axis, letter in enumerate(terms[index]):
            if letter in own[:axis]:  # A diagonal: an identity matrix ties the axis to its twin.
                own = own[:axis] + next(spare) + own[axis + 1 :]
                sources.append(letter + own[axis])
                factors.append(b.cast_like(is_diagonal(b, b.size(x, axis)), x))
        shared = "".join(letter for letter in own if letter in "".join(sources))
        dx = b.Einsum(*factors, equation=f"{','.join(sources)}->{shared}")
        if summed := [axis for axis, letter in enumerate(own) if letter not in shared]:
            dx = b.Unsqueeze(dx, summed)
        return dx if fact_of(dx).dims == fact_of(x).dims else b.Expand(dx, b.shape(x))

    return [gradient(index) if n.wants(index) else None for index in range(len(operands))]
