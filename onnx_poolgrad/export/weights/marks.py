"""What PyTorch's dynamo exporter notes of where its tensors came from."""

from __future__ import annotations

import re

import onnx_ir as ir

from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.pytorch_calls import FROZEN_KEY, SIGNATURE_KEY, Result, call_of, signature_targets

ABSENT = ""
"""The source of what PyTorch did not pass, such as the ones of a norm without a scale."""

_FOLDED_FROM = ".folded_from"
_READS = "onnx_poolgrad.source"

# For a kind of call, the argument that each input of its nodes stands for.
_WEIGHT_AND_BIAS = {op: {1: 1, 2: 2} for op in traits.PRODUCTS} | {"Add": {0: 2, 1: 2}}
_ARGUMENTS: dict[str, dict[str, dict[int, int]]] = {
    "linear": _WEIGHT_AND_BIAS,
    "conv": _WEIGHT_AND_BIAS,
    "layer_norm": {"LayerNormalization": {1: 2, 2: 3}},
    "rms_norm": {"RMSNormalization": {1: 2}},
    "group_norm": {"GroupNormalization": {1: 2, 2: 3}, "Mul": {1: 2}, "Add": {1: 3}},
    "batch_norm": {"BatchNormalization": {1: 1, 2: 2, 3: 3, 4: 4}},
    "instance_norm": {"InstanceNormalization": {1: 1, 2: 2}, "BatchNormalization": {1: 1, 2: 2, 3: 3, 4: 4}},
    "prelu": {"PRelu": {1: 1}},
    "embedding": {"Gather": {0: 0}},
}


class Marks:
    def __init__(self, graph: ir.Graph) -> None:
        self.are_present = SIGNATURE_KEY in graph.metadata_props
        self._targets = signature_targets(graph, "PARAMETER", "BUFFER", "CONSTANT_TENSOR")
        self._stored = set(self._targets.values())
        self._parameters = set(signature_targets(graph, "PARAMETER").values())

    def is_parameter(self, value: ir.Value) -> bool | None:
        """None if the exporter's notes do not say."""
        if not self.are_present:
            return None
        if self.parameters_of(value):
            return True
        is_known = _READS in value.meta or value.name in self._stored or folded_from(value) is not None
        return False if is_known or not self._parameters else None

    def parameters_of(self, value: ir.Value) -> list[str]:
        """Those that the tensor is, or was computed from."""
        sources = [value.meta[_READS]] if _READS in value.meta else folded_from(value) or [name_of(value)]
        return [name for name in sources if name in self._parameters]

    def source_at(self, node: ir.Node, index: int) -> str | None:
        """The tensor that PyTorch passed here, before the exporter merged equal ones."""
        call = call_of(node) if self.are_present else call_of(None)
        stored = [self._targets[name] for name in call.results_read() if name in self._targets]
        if len(stored) == 1 and node.op_type in traits.ARITHMETIC and node.op_type.lower() == call.function:
            has_two = all(value is not None and value.is_initializer() for value in node.inputs)
            return None if has_two else stored[0]
        # A call that takes only data, such as gelu(x), brings its own numbers.
        takes_only_data = len(call.results_read()) == 1 and not stored
        if (
            takes_only_data
            and node.op_type in (*traits.ARITHMETIC, "Clip", "Pow")
            and _is_lone_scalar(node, index)
        ):
            return ABSENT
        kind = next((kind for kind in _ARGUMENTS if kind in call.function), "")
        if (place := _ARGUMENTS.get(kind, {}).get(node.op_type, {}).get(index)) is None:
            return None
        given = call.argument(place, "weight" if index == 1 else "bias")
        if isinstance(given, Result):
            return self._targets.get(given.name)
        return ABSENT if given is None and kind.endswith("_norm") else None


def _is_lone_scalar(node: ir.Node, index: int) -> bool:
    value = node.inputs[index]
    is_scalar = value is not None and value.const_value is not None and value.const_value.size == 1
    return is_scalar and any(other is not None and not other.is_initializer() for other in node.inputs)


def note_source(value: ir.Value, source: str) -> None:
    value.meta[_READS] = source


def requires_gradient(value: ir.Value) -> bool | None:
    """Only `export_module` tells."""
    return {"0": True, "1": False}.get(value.metadata_props.get(FROZEN_KEY, ""))


def folded_from(value: ir.Value) -> list[str] | None:
    for key, sources in value.metadata_props.items():
        if key.endswith(_FOLDED_FROM):
            return re.findall(r"'([^']*)'", sources)
    return None
