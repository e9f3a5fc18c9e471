"""Tells which of the PyTorch model's modules each layer was, so that PEFT can put the adapters there."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.export.layers import Layer, layers_of, output_axis, readers_past_views
from onnx_poolgrad.export.lora.parts import FUSED, Part
from onnx_poolgrad.export.model_folder import GENAI_CONFIG
from onnx_poolgrad.export.weights.names import Modules, has_pytorch_names
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.nodes import describe
from onnx_poolgrad.io.files import read_config
from onnx_poolgrad.io.models.reading import path_of

# onnxruntime-genai's builder gives every family the same names. These are the ones whose own we know.
_AS_LLAMA = (
    *("ernie4_5", "gemma", "gemma2", "gemma3_text", "granite", "hunyuandensev1", "llama", "mistral"),
    *("nemotron", "olmo", "phi", "qwen2", "qwen3", "smollm3"),
)
_PHI3 = "phi3"
_ATTENTION_LAYERS = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj"}
_GATED_LAYERS = {"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"}
_BUILDERS_ATTENTION = re.compile(r"^(model\.layers\.\d+)\.attn\.")
_PARAMETER = re.compile(r"(.+?)(\.MatMul)?\.weight(_[A-Za-z0-9_]+)?")
_PLAIN_READERS = ("Conv", "Gather", "Gemm", "MatMul")


class Slot(NamedTuple):
    """Where the rows from `start` to `stop` of an adapter's B lie among a module's `outputs`."""

    module: str
    start: int
    stop: int
    offset: int
    outputs: int
    kind: str = "Linear"
    """Or "Embedding", or transformers' "Conv1D"."""
    is_transposed: bool = False
    """The module's inputs are the adapter's outputs, as for an embedding that is tied to the head."""


class SourceModules:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._modules = model, Modules(model)
        paths = map(self._modules.call_of, model.graph.all_nodes())
        self._is_built = not has_pytorch_names(model) and any(map(_BUILDERS_ATTENTION.match, paths))
        self._weights = dict[str, ir.Value]()
        self._families = self._possible_families() if self._is_built else set()
        self.has_parts_apart = bool(self._families - {_PHI3})
        """Whether PyTorch has a module for each part of a layer that the file has fused."""

    def _possible_families(self) -> set[str]:
        """Without the builder's config, nothing tells a Phi-3 from a Llama."""
        path = path_of(self._model)
        config = read_config(path.parent / GENAI_CONFIG).get("model") if path else None
        if isinstance(config, dict) and "type" in config:
            return {str(config["type"])}
        if not self._model.producer_name:  # It was written by hand, so no builder has cut its layers up.
            return {"llama"}
        paths = (self._modules.call_of(layer.node) for layer in layers_of(self._model.graph))
        names = {path.rpartition(".")[2] for path in paths if ".layers." in path} - _ATTENTION_LAYERS
        if names == {"fc1", "fc2"}:
            return {"phi"}
        return {"llama", _PHI3} if names in _GATED_LAYERS else {"model without its " + GENAI_CONFIG}

    def other_names(self, layer: Layer) -> list[str]:
        module = self._module(layer.node, layer.weight) if self._is_built else ""
        return [module, f"{module}.weight"] if module else []

    def slots(self, layers: Sequence[Layer], parts: Sequence[Part], adapted: Part) -> list[Slot]:
        """For the adapter of one of a weight's `parts`, or of all. Raises if PEFT has no place for it.

        It gets a place in each family that is possible, as PEFT passes over modules that a model lacks.
        """
        for family in self._families - {*_AS_LLAMA, _PHI3}:
            raise UnsupportedError(f"the file does not show what the modules of a {family} are called")
        slots, count = dict[Slot, None](), adapted.stop - adapted.start
        for layer in layers:
            outputs = layer.sizes[layer.axis]
            for module, kind, is_transposed in self._readers(layer):
                if self._weights.setdefault(module, layer.weight) is not layer.weight:
                    raise UnsupportedError(f"the file does not tell the layers inside {module!r} apart")
                parent, _, own = module.rpartition(".")
                found = [whole := Slot(module, 0, count, adapted.start, outputs, kind, is_transposed)]
                if self.has_parts_apart and own in FUSED:
                    found = [
                        Slot(
                            f"{parent}.{x.name}",
                            x.start - adapted.start,
                            x.stop - adapted.start,
                            0,
                            x.stop - x.start,
                        )
                        for x in parts
                        if adapted in (x, Part("", 0, outputs))
                    ]
                if _PHI3 in self._families:
                    found = [*found * self.has_parts_apart, self._among_siblings(whole)]
                slots |= dict.fromkeys(found)
        if not slots or len({slot.module for slot in slots}) < len(slots):
            raise UnsupportedError(
                f"the file does not show which module {layers[0].weight.name!r} belongs to"
            )
        return list(slots)

    def _module(self, node: ir.Node, weight: ir.Value, is_shared: bool = False) -> str:
        named = _PARAMETER.fullmatch(name_of(weight))
        paths = (named[1] if named else "", self._full_path(node))
        module = next(filter(None, paths[::-1] if is_shared or "/" in paths[0] else paths), "")
        if not self._is_built:
            return module
        module = module.replace(".o_proj", ".dense") if "phi" in self._families else module
        return _BUILDERS_ATTENTION.sub(r"\1.self_attn.", module)

    def _full_path(self, node: ir.Node) -> str:
        parts = tuple(self._modules.of(node).split("."))
        known = next((n for n in range(len(parts), 0, -1) if parts[:n] in self._full_paths), 0)
        return ".".join((*self._full_paths.get(parts[:known], ()), *parts[known:]))

    @functools.cached_property
    def _full_paths(self) -> dict[tuple[str, ...], Sequence[str]]:
        """A node's name lacks the modules whose own `forward` did not run. A parameter's name has them."""
        found: dict[tuple[str, ...], Sequence[str]] = {}
        for name, value in self._model.graph.initializers.items():
            owner = name.split(".")[:-1]
            for path in (tuple(self._modules.of(node).split(".")) for node in value.consumers()):
                rest = enumerate(owner, 1)
                ends = [next((end for end, own in rest if own == part), 0) for part in path]
                if ends[-1] == len(owner) > 0:
                    found |= {path[:count]: owner[:end] for count, end in enumerate(ends, 1)}
        return found

    def _readers(self, layer: Layer) -> Iterator[tuple[str, str, bool]]:
        """The modules that read a weight: their paths and kinds, and whether they take it transposed."""
        readers = [(layer.node, 1, False)] if layer.end else list(readers_past_views(layer.floats))
        is_shared = len({self._modules.of(node) for node, _, _ in readers}) > 1
        for node, index, flipped in readers:
            module = self._module(node, layer.weight, is_shared)
            is_plain = layer.end is not None or node.op_type in _PLAIN_READERS
            if (
                not module
                or not is_plain
                or (node.op_type == "Conv" and node.attributes.get_int("group", 1) > 1)
            ):
                raise UnsupportedError(f"the file shows no module of PyTorch's for {describe(node)}")
            if layer.end is not None:
                yield module, "Linear", False
            elif node.op_type == "Gather":
                yield module, "Embedding", (1 ^ flipped) != layer.axis
            else:
                axis = output_axis(node, index) ^ flipped
                yield module, "Conv1D" if node.op_type == "Gemm" and axis else "Linear", axis != layer.axis

    def _among_siblings(self, slot: Slot) -> Slot:
        """For a layer that the builder has cut out of a fused module."""
        parent, _, own = slot.module.rpartition(".")
        for fused, members in FUSED.items():
            if own in members:
                widths = [self._outputs.get(f"{parent}.{member}", 0) for member in members]
                if not all(widths):
                    raise UnsupportedError(f"the file lacks a part of {parent}.{fused}")
                return slot._replace(
                    module=f"{parent}.{fused}", offset=sum(widths[: members.index(own)]), outputs=sum(widths)
                )
        return slot

    @functools.cached_property
    def _outputs(self) -> dict[str, int]:
        return {self._module(x.node, x.weight): x.sizes[x.axis] for x in layers_of(self._model.graph)}
