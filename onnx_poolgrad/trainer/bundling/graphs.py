"""Writes graphs into a bundle, and notes which of the C trainer's tensors each port takes.

A tensor's slot is its name after one of state:, data:, frozen:, number: and result:.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

import onnx_ir as ir

from onnx_poolgrad.data.batches import DataFormat
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.format.roles import Roles
from onnx_poolgrad.io.bundle_files import Entry, FrozenFile
from onnx_poolgrad.io.models import to_proto
from onnx_poolgrad.io.models.tensors import Tensor, map_tensors
from onnx_poolgrad.runtime.opening import shorten
from onnx_poolgrad.runtime.overwriting import overwritable
from onnx_poolgrad.runtime.sessions import settle_inputs
from onnx_poolgrad.trainer.bundling.scheduling import schedule

LOSS = "result:recipe/loss"

_SMALLEST_EXTERNAL = 4096
_WITH_ACTIVATIONS = ("step", "backward")


class GraphWriter:
    def __init__(self, folder: Path, frozen: FrozenFile, roles: Roles, layout: DataFormat) -> None:
        self._folder, self._file, self.roles = folder, frozen, roles
        self._state = {*roles.fed, *roles.accumulators, *roles.averages, *roles.scalars}
        self._data = set(layout.dims)
        self.graphs: dict[str, Entry] = {}
        self.frozen: dict[str, Entry] = {}

    def add(
        self,
        name: str,
        part: ir.Model,
        inputs: Mapping[str, str] | None = None,
        copies: Mapping[str, str] | None = None,
        constants: Collection[str] = (),
    ) -> None:
        """Takes `part` over. `inputs` has the slots of the ports that are neither state nor data.

        Once a run counts, each `_next` result replaces its state, and `copies` names other results that do.
        """
        graph, fed = part.graph, self._state.difference(constants)
        _, mapped = settle_inputs(graph, fed | self._data)
        slots = {x: f"state:{x}" for x in fed} | {x: f"data:{x}" for x in self._data} | dict(inputs or {})
        slots |= {name_of(value): f"frozen:{self.freeze(tensor)}" for value, tensor in mapped.items()}
        results = {x: LOSS if x == self.roles.loss else f"result:{x}" for x in map(name_of, graph.outputs)}
        moving = {x: x + NEXT_SUFFIX for x in sorted(fed) if x + NEXT_SUFFIX in results}
        for own in overwritable(graph, True).difference(self.roles.scalars) & moving.keys():
            results[moving.pop(own)] = f"state:{own}"
        self.graphs[name] = {
            "file": f"{name}.onnx",
            "inputs": {x: slots[x] for x in map(name_of, graph.inputs)},
            "outputs": [{"port": port, "to": slot} for port, slot in results.items()],
            "copies": {own: results[port] for own, port in (moving | dict(copies or {})).items()},
        }
        shorten(part)
        if name in _WITH_ACTIVATIONS:
            schedule(graph)
        self.write(f"{name}.onnx", part)

    def freeze(self, tensor: Tensor) -> str:
        """Returns the name of a tensor that the trainer maps."""
        entry = {
            "type": int(tensor.dtype),
            "dims": list(tensor.shape.numpy()),
            "offset": self._file.add(tensor),
        }
        return str(self.frozen.setdefault(str(entry), entry | {"name": str(len(self.frozen))})["name"])

    def write(self, file: str, model: ir.Model) -> None:
        def stored(tensor: Tensor) -> Tensor:
            is_large = tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _SMALLEST_EXTERNAL
            is_placed = isinstance(tensor, ir.ExternalTensor)
            return self._file.reference(tensor) if is_large and not is_placed else tensor

        map_tensors(model, stored)
        (self._folder / file).write_bytes(to_proto(model).SerializeToString())
