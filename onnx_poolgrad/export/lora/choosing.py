"""Picks the weights that get adapters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_poolgrad.export.layers import Layer, layers_of
from onnx_poolgrad.export.lora.parts import Part, parts_of
from onnx_poolgrad.export.lora.source_modules import SourceModules
from onnx_poolgrad.export.patterns import Finder
from onnx_poolgrad.export.weights.aliases import Aliases
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.facts import is_float
from onnx_poolgrad.graph.nodes import tensor_of


@dataclass(eq=False)
class Target:
    """A weight that may get adapters."""

    layers: list[Layer]
    names: list[str]
    parts: list[Part] = field(default_factory=list)
    chosen: set[Part] = field(default_factory=set)

    @property
    def whole(self) -> Part:
        return Part("", 0, self.layers[0].sizes[self.layers[0].axis])

    @property
    def adapted(self) -> list[Part]:
        """Each of these gets an adapter."""
        return [self.whole] if self.whole in self.chosen else [x for x in self.parts if x in self.chosen]

    def names_of(self, part: Part) -> list[str]:
        """The first opens the names of the adapter's tensors."""
        return list(map(part.renamed, self.names)) if part.name else self.names


def choose_targets(model: ir.Model, patterns: Sequence[str], modules: SourceModules) -> list[Target]:
    """A fused layer stays whole if a glob matches all its parts, unless PyTorch has those apart."""
    targets = _targets(model, patterns, modules)
    names = {(x, part): x.names_of(part) for x in targets for part in (x.whole, *x.parts)}
    finder = Finder(names)
    for pattern in patterns:
        # As in PEFT, the end of a module's path will do.
        found = finder.find(pattern) or finder.find(f"*.{pattern}")
        found = found or finder.matching([pattern], "--lora", "MatMul, Gemm or Conv, nor the weight of one")
        matched = set(found)
        for target in dict(found):
            parts = [part for part in target.parts if (target, part) in matched]
            is_apart = parts and (parts != target.parts or modules.has_parts_apart)
            target.chosen.update(parts if is_apart else [target.whole])
    return [target for target in targets if target.chosen]


def _targets(model: ir.Model, patterns: Sequence[str], modules: SourceModules) -> list[Target]:
    """A weight that some layer reads in floats is adapted before any quantisation."""
    graph, aliases, targets = model.graph, Aliases(model), dict[ir.Value, Target]()
    layers = list(layers_of(graph))
    plain = {layer.weight for layer in layers if layer.floats is layer.weight}
    for layer in (x for x in layers if x.floats is x.weight or x.weight not in plain):
        if layer.weight not in targets:
            own = [] if layer.floats is layer.weight else aliases.of_layer(layer.node)
            names = list(dict.fromkeys([*aliases.of(layer.weight), *own, *modules.other_names(layer)]))
            targets[layer.weight] = Target([], names, parts_of(layer, names))
        targets[layer.weight].layers.append(layer)
    # A name in full may be any stored matrix, such as an embedding.
    for weight in filter(None, map(graph.initializers.get, patterns)):
        sizes, readers = tensor_of(weight).shape.numpy(), weight.consumers()
        if weight not in targets and is_float(weight) and len(sizes) >= 2 and readers:
            axis = int(any(node.op_type == "Gather" for node in readers))
            targets[weight] = Target([Layer(readers[0], weight, sizes, axis, weight)], [name_of(weight)])
    return list(targets.values())
