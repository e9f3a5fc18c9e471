"""Replaces the float32 nodes of a forward model, but for the values that its caller holds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from onnx_poolgrad.graph.builder import WeightKeepingBuilder
from onnx_poolgrad.graph.editing import Rule, discard, stand_in_for
from onnx_poolgrad.graph.nodes import label
from onnx_poolgrad.graph.tidying import remove_unused


class Rewriter:
    def __init__(self, model: ir.Model, kept: Collection[ir.Value]) -> None:
        """The values in `kept`, and the graph's outputs, stay as they are."""
        self.graph, self._opset = model.graph, model.opset_imports[""]
        self.kept = {*kept, *model.graph.outputs}

    def builder(self, node: ir.Node) -> WeightKeepingBuilder:
        return WeightKeepingBuilder(self._opset, label(node), graph=self.graph)

    def apply(
        self, rule: Rule, *op_types: str, order: Callable[[ir.Graph], Iterable[ir.Node]] = iter
    ) -> None:
        """Offers the rule each node of these types, and then removes what it has left unread."""
        has_changed = False
        for node in [node for node in order(self.graph) if node.op_type in op_types and not node.domain]:
            y = node.outputs[0]
            if y.dtype != ir.DataType.FLOAT or not y.uses() or not self.kept.isdisjoint(node.outputs):
                continue
            if (result := rule(b := self.builder(node), node)) is not None:
                stand_in_for(node, b, result)
                has_changed = True
            discard(b)
        if has_changed:
            self.remove_unused()

    def remove_unused(self) -> None:
        remove_unused(self.graph, spared={maker for value in self.kept if (maker := value.producer())})
