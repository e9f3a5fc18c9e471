"""Where in the net a stored tensor is used."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import RULES
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.matching import Matcher, look_through, op
from onnx_poolgrad.graph.nodes import op_key, optional_input, subgraphs
from onnx_poolgrad.graph.walking import item_inputs, uses_past


class Place(enum.Enum):
    FILTER = enum.auto()
    """The weight of a dense, convolutional or recurrent layer."""
    TABLE = enum.auto()
    """An embedding."""
    BIAS = enum.auto()
    """Of a layer or a norm."""
    SCALE = enum.auto()
    """Of a norm, or a PRelu's slope."""
    SETTING = enum.auto()
    OTHER = enum.auto()


_F, _T, _B, _S = Place.FILTER, Place.TABLE, Place.BIAS, Place.SCALE
CONVOLUTIONS = traits.CONVOLUTIONS | {"FusedConv"}
NORMS = traits.NORMS | {"BatchNormInternal"}
_INPUTS: dict[str, dict[int, Place]] = {
    **{op_type: {1: _F, 2: _B} for op_type in CONVOLUTIONS},
    **{op_type: {0: _F, 1: _F, 2: _B} for op_type in ("FusedGemm", "Gemm")},
    **{op_type: {0: _F, 1: _F} for op_type in ("Einsum", "FusedMatMul", "MatMul", "TransposeMatMul")},
    **{op_type: {1: _F, 2: _F, 3: _B, 7: _F} for op_type in traits.RECURRENT},
    **{op_type: {1: _S, 2: _B} for op_type in NORMS},
    **{op_type: {1: _B} for op_type in ("BiasGelu", "FastGelu")},
    "DeformConv": {1: _F, 3: _B},
    "DynamicQuantizeMatMul": {4: _B},
    "EmbedLayerNormalization": {2: _T, 3: _T, 4: _T, 5: _S, 6: _B},
    "Gather": {0: _T},
    "GroupQueryAttention": {14: _S, 15: _S},
    "MatMulIntegerToFloat": {6: _B},
    "MatMulNBits": {5: _B},
    "MultiHeadAttention": {3: _B},
    "PRelu": {1: _S},
    "QAttention": {2: _B},
    "SkipLayerNormalization": {2: _S, 3: _B, 4: _B},
    "SkipSimplifiedLayerNormalization": {2: _S, 3: _B},
}
_FUSED_ATTENTION = {1: _F, 2: _B}
# Not DepthToSpace and its inverse, after which a number for each channel is no longer the layer's.
_RESHAPING = traits.VIEWS | traits.CASTS | {"Transpose"}
# What exporters and quantisers do to a weight on its way to its layer.
_VIEWS = _RESHAPING | {
    "Concat",
    "DequantizeLinear",
    "Gather",
    "Neg",
    "Pad",
    "QuantizeLinear",
    "Slice",
    "Split",
}


@dataclass(frozen=True)
class Use:
    node: ir.Node
    index: int
    place: Place
    layer: ir.Node | None = None
    """The layer or norm to which a bias or scale belongs."""

    @property
    def other(self) -> ir.Value | None:
        """The other operand of a binary node, or a layer's data."""
        return optional_input(self.node, int(self.index == 0))


class Places:
    """Takes a sorted graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self.data = self.computed_from(value for value in graph.inputs if not value.is_initializer())

    def computed_from(self, roots: Iterable[ir.Value]) -> set[ir.Value]:
        """The values whose contents, not just sizes, depend on these. All that control flow gives counts."""
        found = set(roots)
        for node in self._graph.all_nodes():
            if bodies := subgraphs(node):
                found.update(node.outputs, *(body.inputs for body in bodies))
            elif not found.isdisjoint(item_inputs(node)):
                found.update(node.outputs)
        return found

    def uses(self, value: ir.Value) -> list[Use]:
        """Past the nodes that only rearrange the tensor."""
        return [use for node, index in value.uses() for use in self.uses_through(node, index)]

    def uses_through(self, node: ir.Node, index: int) -> list[Use]:
        return [self._use(*use) for use in uses_past([(node, index)], self._is_view)]

    def weight_of(self, layer: ir.Node | None) -> ir.Value | None:
        """The stored filter of a layer."""
        if layer is None or _inputs(layer).get(1) is not Place.FILTER:
            return None
        return next(filter(None, (self._stored(x) for x in layer.inputs[1::-1])), None)

    def bias_of(self, layer: ir.Node) -> ir.Value | None:
        own = [optional_input(layer, index) for index, place in _inputs(layer).items() if place is Place.BIAS]
        added = [node.inputs[1 - index] for node, index in readers(layer) if node.op_type == "Add"]
        return next(filter(None, map(self._stored, (*own, *added))), None)

    def _stored(self, value: ir.Value | None) -> ir.Value | None:
        while value is not None and (node := value.producer()) is not None and self._is_view(node, 0):
            value = node.inputs[0]
        return value if value is not None and value.is_initializer() else None

    def _is_view(self, node: ir.Node, index: int) -> bool:
        if node.op_type == "Expand":  # Of a scalar, it is how converters fill a tensor.
            source = node.inputs[0]
            return source is not None and source not in self.data and any(n != 1 for n in source.shape or ())
        if node.op_type not in _VIEWS or (index and node.op_type != "Concat"):
            return False
        return self.data.isdisjoint(item_inputs(node))

    def _use(self, node: ir.Node, index: int) -> Use:
        entry = RULES.get(op_key(node))
        if entry is not None and (index in entry.settings or index in entry.inert):
            return Use(node, index, Place.SETTING)
        if (place := _inputs(node).get(index)) is not None:
            return Use(node, index, place, node)
        maker = producer(node.inputs[1 - index]) if node.op_type in ("Add", "Mul") else None
        if maker is not None and node.op_type == "Mul" and self._normalizes(maker):
            return Use(node, index, Place.SCALE, node)
        is_bias = maker is not None and (maker.op_type == "Mul" or is_per_channel(node.inputs[index]))
        if maker is not None and node.op_type == "Add" and is_bias and self._is_layer(maker):
            return Use(node, index, Place.BIAS, maker)
        return Use(node, index, Place.OTHER)

    def _is_layer(self, node: ir.Node) -> bool:
        if node.op_type == "Mul":
            makers = [producer(x) for x in node.inputs]
            is_scaled = not self.data.issuperset(node.inputs)
            return is_scaled and any(maker is not None and self._normalizes(maker) for maker in makers)
        return self.weight_of(node) is not None

    def _normalizes(self, node: ir.Node) -> bool:
        """Whether it is a norm, or divides by a deviation that the data gave."""
        deviation = op.Sqrt(when=lambda root: root.outputs[0] in self.data)
        factor = deviation | op.Div("one", deviation) | op.Reciprocal(deviation)
        is_norm = node.op_type in NORMS or node.op_type == "MeanVarianceNormalization"
        return is_norm or bool(Matcher(producer).match(op.Div("x", deviation) | op.Mul("x", factor), node))


def is_per_channel(value: ir.Value | None) -> bool:
    return value is not None and sum(size != 1 for size in value.shape or ()) <= 1


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Past changes of shape and type. Given `op_types`, only one of those."""
    node = None if value is None else look_through(value, _RESHAPING).producer()
    return node if node is None or not op_types or node.op_type in op_types else None


def readers(node: ir.Node) -> list[tuple[ir.Node, int]]:
    """Of a node's result, past changes of shape and type."""
    return list(uses_past(node.outputs[0].uses(), lambda reader, at: reader.op_type in _RESHAPING and not at))


def _inputs(node: ir.Node) -> dict[int, Place]:
    return _FUSED_ATTENTION if node.op_type == "Attention" and node.domain else _INPUTS.get(node.op_type, {})
