"""What a saved state needs of its step graph, beyond the names and shapes of its tensors."""

from __future__ import annotations

import functools
import json
import math
import zlib
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.data.images.masks import MASKS_KEY
from onnx_poolgrad.data.images.preprocessing import PREPROCESSING_KEY
from onnx_poolgrad.data.tables.samples import TABLE_KEYS
from onnx_poolgrad.errors import DataError, FileError, some_names
from onnx_poolgrad.export.lora import A_SUFFIX, LORA_KEY
from onnx_poolgrad.export.optimizers import OPTIMIZER_KEY
from onnx_poolgrad.format.keys import CLASS_NAMES_KEY
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.format.roles import Roles
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.walking import uses_past
from onnx_poolgrad.io.models.mapping import MappedTensor

TRAINED_WITH_KEY = "onnx_poolgrad.trained_with"

_NOTES = (CLASS_NAMES_KEY, PREPROCESSING_KEY, MASKS_KEY, *TABLE_KEYS)
_ITEMS_READ = 64


class Compatibility:
    """`chosen` are the optimizer's settings that the trainer was given, and which win over a file's."""

    def __init__(self, step: ir.Model, forward: ir.Model, chosen: Collection[str]) -> None:
        self._step, self._forward, self._chosen = step, forward, chosen

    def write(self, metadata: MutableMapping[str, str]) -> None:
        metadata[TRAINED_WITH_KEY] = json.dumps(self._own)
        metadata.update(notes_in(self._step.metadata_props))

    def check(self, saved: Mapping[str, str]) -> None:
        """Raises if the tensors of a file with this metadata would mean something else here."""
        with json_entry(saved, TRAINED_WITH_KEY, error=FileError) as other:
            unlike = {
                kind: {name: old for name, old in other.get(kind, {}).items() if own.get(name, old) != old}
                for kind, own in (self._own.items() if other else ())
            }
        for name, alpha in unlike.get("lora_alpha", {}).items():
            raise DataError(
                f"the adapter of {name!r} was trained with an alpha of {alpha}, and this graph's is "
                f"{self._own['lora_alpha'][name]}; export it with --lora-alpha {alpha}"
            )
        if frozen := [name.rpartition(" ")[0] for name in unlike.get("frozen", ())]:
            raise DataError(
                f"the state was trained beside other values of the frozen {some_names(frozen)}; "
                "to take its tensors all the same, pass them as a mapping"
            )
        for name, old in unlike.get("optimizer", {}).items():
            if name not in self._chosen:
                new, keyword = self._own["optimizer"][name], "optimizer" if name == "name" else name
                raise DataError(
                    f"the state was trained with {keyword}={old!r}, and this optimizer has {new!r}; give it "
                    f"the same, or pass Trainer {keyword}={new!r} to change it"
                )
        names = [notes.get(CLASS_NAMES_KEY) for notes in (saved, self._step.metadata_props)]
        if all(names) and names[0] != names[1]:
            raise DataError(f"the state was trained on the classes {names[0]}, and this graph has {names[1]}")

    @functools.cached_property
    def _own(self) -> dict[str, dict[str, Any]]:
        stored = self._step.graph.initializers
        tensors = {name: stored[name].const_value for name in Roles(self._step.graph).frozen}
        return {
            "lora_alpha": dict(self._alphas()),
            "optimizer": json.loads(self._step.metadata_props.get(OPTIMIZER_KEY, "{}")),
            # Adapters may move to a copy of their base in another precision.
            "frozen": {
                f"{name} {tensor.dtype.short_name()}": _checksum(tensor)
                for name, tensor in tensors.items()
                if tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.dtype.bitwidth >= 8
            },
        }

    def _alphas(self) -> Iterator[tuple[str, float]]:
        noted = json.loads(self._step.metadata_props.get(LORA_KEY, "{}"))
        for name, value in self._forward.graph.initializers.items():
            if name.endswith(A_SUFFIX) and value.const_value is not None:
                weight = name.removesuffix(A_SUFFIX)
                scale = noted[weight]["scale"] if weight in noted else _scale_in_branch(value)
                yield weight, float(f"{scale * value.const_value.shape.numpy()[0]:.6g}")


def notes_in(metadata: Mapping[str, str]) -> dict[str, str]:
    """How the weights' data was prepared, and their classes numbered."""
    return {key: metadata[key] for key in _NOTES if key in metadata}


def _scale_in_branch(a: ir.Value) -> float:
    """The adapter of a quantised weight is never merged, so only its nodes hold its scale."""
    for node, _ in uses_past(a.uses(), lambda node, _: node.op_type not in ("Add", "Mul")):
        if node.op_type == "Mul":
            return math.prod(float(x[0]) for x in map(constant_list, node.inputs) if x and len(x) == 1)
    return 1.0


def _checksum(tensor: ir.TensorProtocol) -> int:
    """Of its shape and a few items, as the whole may be gigabytes on a disk."""
    flat = (tensor.view() if isinstance(tensor, MappedTensor) else tensor.numpy()).reshape(-1)
    starts = (0, flat.size // 2, max(0, flat.size - _ITEMS_READ))
    items = np.concatenate([flat[start : start + _ITEMS_READ] for start in starts])
    return zlib.crc32(repr(tensor.shape.numpy()).encode() + items.tobytes())
