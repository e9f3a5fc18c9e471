"""onnxruntime-training's LSTM and GRU. Their gradient nodes read gates that only their forward nodes give."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.driver import sweep
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Refusals, Replacement, Rule, discard, replace
from onnx_poolgrad.graph.nodes import attributes, label, op_key, optional_input, output_is_used
from onnx_poolgrad.operators.recurrent.layers import recurrent_layer

_LENGTHS = 4
# The forward node's count of standard outputs, and the gradient node's first input after the gates.
_PLACES = {"LSTM": (3, 9), "GRU": (2, 8)}


def convert_pairs(model: ir.Model, refusals: Refusals) -> bool:
    """Gives each layer our own forward and backward pass. Tells whether there was any."""
    found = False
    for node in list(model.graph.all_nodes()):
        kind = node.op_type.removesuffix("Training")
        if node.domain != MICROSOFT or kind not in _PLACES:
            continue
        gates = _PLACES[kind][1] - 1
        readers = {
            reader
            for reader, index in node.outputs[-1].uses()
            if op_key(reader) == (MICROSOFT, f"{kind}Grad") and index == gates
        }
        if readers:
            found = True
            with refusals.about(node):
                _convert_pair(model.opset_imports[""], kind, node, sorted(readers, key=label))
    return found


def _convert_pair(opset: int, kind: str, node: ir.Node, readers: list[ir.Node]) -> None:
    count, first_seed = _PLACES[kind]
    builders = [WeightKeepingBuilder(opset, label(each)) for each in (node, *readers)]
    try:
        # Copies keep apart a tensor that is given twice, as one of zeros for both initial states often is.
        inputs = [x and builders[0].multi("Identity", x, outputs=1)[0] for x in node.inputs]
        outputs = recurrent_layer(builders[0], kind, inputs, attributes(node))[:count]
        weights = [x for index, x in enumerate(inputs) if index != _LENGTHS]
        for reader, b in zip(readers, builders[1:], strict=True):
            seeds = {y: dy for at, y in enumerate(outputs) if (dy := optional_input(reader, first_seed + at))}
            wanted = {at: x for at, x in enumerate(weights) if x and output_is_used(reader, at)}
            failure = "the layer cannot be differentiated"
            gradients = sweep(b, builders[0].nodes, seeds, list(wanted.values()), failure)
            results: list[ir.Value | None] = [None] * len(weights)
            for (at, x), gradient in zip(wanted.items(), gradients, strict=True):
                results[at] = gradient or b.zeros(b.shape(x), x)
            replace(reader, b, results)
        replace(node, builders[0], outputs)
    finally:
        for b in builders:
            discard(b)


def _forward_only(b: Builder, node: ir.Node) -> Replacement:
    kind = node.op_type.removesuffix("Training")
    return b.multi(kind, *node.inputs, outputs=_PLACES[kind][0], **attributes(node))


def _unpaired(b: Builder, node: ir.Node) -> Replacement:
    raise UnsupportedError("it is converted only together with the forward node that gave its gates")


RULES: dict[str, Rule] = {
    **{f"{kind}Training": _forward_only for kind in _PLACES},
    **{f"{kind}Grad": _unpaired for kind in _PLACES},
}
