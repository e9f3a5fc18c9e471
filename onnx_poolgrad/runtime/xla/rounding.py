"""In mixed precision, rounds a gradient once for all its readers, if none needs more digits."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.walking import uses_past
from onnx_poolgrad.runtime.xla.ops.table import NARROW, register

_WEIGHT_GRADIENTS = ("ConvolutionWeightGrad", "MatrixProductWeightGrad")
_PRODUCTS = ("Convolution", "ConvolutionInputGrad", "MatrixProduct", *_WEIGHT_GRADIENTS)


def round_gradients(graph: ir.Graph) -> None:
    """For a bias's sum alone, XLA would store dY in float32 as well."""
    for node in [node for node in graph if node.domain == DOMAIN and node.op_type in _WEIGHT_GRADIENTS]:
        dy = node.inputs[0]
        if dy is None or dy.dtype != ir.DataType.FLOAT or (maker := dy.producer()) is None:
            continue
        uses = list(dy.uses())
        readers = uses_past(uses, lambda reader, _: reader.op_type in traits.VIEWS)
        if all(reader.op_type in (*_PRODUCTS, "ReduceSum") and not index for reader, index in readers):
            graph.insert_after(maker, rounding := ir.Node(DOMAIN, "Rounded", [dy]))
            for reader, index in uses:
                reader.replace_input_with(index, rounding.outputs[0])


register(DOMAIN, takes_halves=True, Rounded=lambda x: x.astype(NARROW))
