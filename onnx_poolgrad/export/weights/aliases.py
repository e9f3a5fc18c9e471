"""The names by which a glob finds a tensor."""

from __future__ import annotations

import re
from collections.abc import Iterable

import onnx_ir as ir

from onnx_poolgrad.export.weights.marks import Marks
from onnx_poolgrad.export.weights.names import Modules, Naming, has_pytorch_names, naming_of
from onnx_poolgrad.export.weights.places import Place, Places, Use
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.names import is_provisional

_OTHER_NAMES = "onnx_poolgrad.other_names"
_QUANTIZERS_SUFFIX = re.compile(r"_(quantized|Q[248]|DQ_Q[248]|Bnb4)$")
ATTRIBUTES = {Place.FILTER: "weight", Place.TABLE: "weight", Place.SCALE: "weight", Place.BIAS: "bias"}


def add_names(value: ir.Value, names: Iterable[str]) -> None:
    """Such as that of the tensor in the file for which this one stands."""
    value.meta[_OTHER_NAMES] = [*value.meta.get(_OTHER_NAMES, ()), *names]


class Aliases:
    """Exporters lose a weight's name when they transpose it, but leave it in a note or in a node's name."""

    def __init__(self, model: ir.Model) -> None:
        self._places, self._modules, self._marks = Places(model.graph), Modules(model), Marks(model.graph)
        self._is_pytorch = has_pytorch_names(model)

    def of(self, value: ir.Value, by_readers: bool = True) -> list[str]:
        """Its own name comes first. `by_readers` adds those of the nodes and modules that read a weight."""
        names = self._of_stored(value, by_readers) if value.is_initializer() else self._of_computed(value)
        return list(dict.fromkeys(filter(None, [name_of(value), *names])))

    def of_layer(self, node: ir.Node) -> list[str]:
        """For its weight, however that is decoded on the way."""
        module = self._modules.of(node)
        return list(filter(None, [module, _node_name(node), module and f"{module}.weight"]))

    def _of_stored(self, value: ir.Value, by_readers: bool) -> list[str]:
        name = _QUANTIZERS_SUFFIX.sub("", name_of(value))
        others = value.meta.get(_OTHER_NAMES, [])
        parameters = self._marks.parameters_of(value)
        is_unnamed = not parameters and any(
            "/" in each or naming_of(each, self._is_pytorch) is Naming.MADE_UP for each in (name, *others)
        )
        names = [name, *others, *parameters]
        for use in self._places.uses(value):
            module = self._modules.of(use.node)
            names += [module, _node_name(use.node)] * by_readers
            if module and is_unnamed and (attribute := _attribute(use, value)):
                names.append(f"{module}.{attribute}")
        return names

    def _of_computed(self, value: ir.Value) -> list[str]:
        """A module's path stands for the results that leave it."""
        if (node := value.producer()) is None:
            return []
        parts = self._modules.of(node).split(".")
        outside = [f"{self._modules.of(reader)}." for reader in value.consumers()]
        outside += [""] * value.is_graph_output()
        paths = (".".join(parts[: length + 1]) for length in range(len(parts)))
        return [_node_name(node), *(p for p in paths if not all(o.startswith(f"{p}.") for o in outside))]


def _node_name(node: ir.Node) -> str:
    return "" if is_provisional(node) else node.name or ""


def _attribute(use: Use, value: ir.Value) -> str | None:
    is_quantized = value.dtype is not None and not value.dtype.is_floating_point()
    return "weight" if is_quantized else ATTRIBUTES.get(use.place)
