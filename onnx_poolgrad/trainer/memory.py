"""Refuses what will not fit in memory. The system would grant it, and then end the process."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UsageError
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.format.precision import precision_in
from onnx_poolgrad.format.roles import Roles
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.facts import static_shape
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.walking import all_inputs
from onnx_poolgrad.runtime.free_memory import free_bytes, own_bytes

_Shapes = Mapping[str, tuple[int, ...]]

_WITH_GAPS = 1.1
"""What onnxruntime's arena takes, for each byte in use."""


class MemoryGuard:
    def __init__(self, model: ir.Model) -> None:
        """Takes the step graph before its state is loaded."""
        roles, stored = Roles(model.graph), model.graph.initializers
        self._is_mixed = precision_in(model.metadata_props) == "mixed"
        self._gradients = _bytes(stored[name] for name in roles.trained)
        self._state = _bytes(stored[name] for name in (*roles.state, *roles.averages))
        self._before = own_bytes()
        self._fitting: _Shapes = {}
        self._estimated: tuple[_Shapes, float] | None = None
        """The last shapes whose peak was worked out, and how many times that would fit."""
        self._refuse_beyond_room(self._gradients, "")

    def check(self, step: ir.Model, batch: Mapping[str, Array]) -> None:
        shapes = {name: array.shape for name, array in batch.items()}
        if shapes != self._fitting and not self._surely_fits(shapes):
            peak = peak_bytes(step, shapes) * _WITH_GAPS
            name = max(shapes, key=lambda name: batch[name].nbytes, default="")
            room = self._refuse_beyond_room(peak, f" on {name!r} of shape {list(shapes.get(name, ()))}")
            self._estimated = shapes, room / max(peak, 1)
        self._fitting = shapes

    def _surely_fits(self, shapes: _Shapes) -> bool:
        """Attention grows with the square of a size."""
        if self._estimated is None or _ranks(self._estimated[0]) != _ranks(shapes):
            return False
        old, times = self._estimated
        growths = (
            np.maximum(1, np.divide(shape, np.maximum(1, old[name]))) for name, shape in shapes.items()
        )
        return bool(max((growth.prod() for growth in growths), default=1) ** 2 <= times)

    def _refuse_beyond_room(self, peak: float, what: str) -> float:
        """Returns the room for activations and gradients."""
        room = free_bytes() + max(0, own_bytes() - self._before)
        if self._state + peak <= room:
            return room - self._state
        fixed = self._state + self._gradients
        cures = ["train fewer weights, with --lora or --freeze at export"] * (fixed > room / 4)
        if fixed < room:
            cures.insert(0, "use smaller batches with --accumulate, or shorter or smaller samples")
            cures.append("export with --recompute")
            cures += ["use --precision mixed"] * (not self._is_mixed)
        raise UsageError(
            f"training{what} needs about {_shown(self._state + peak)} of memory, and {_shown(room)} is free. "
            f"The weights that train take {_shown(fixed)} with their gradients and the optimizer's state. "
            f"To need less: {'; '.join(cures)}"
        )


def peak_bytes(step: ir.Model, shapes: _Shapes) -> int:
    """The most that activations and gradients take at once. A tensor of unknown size counts as 0."""
    results = [name for name in map(name_of, step.graph.outputs) if name.endswith(GRAD_SUFFIX)]
    part = extract(step, [name_of(step.graph.outputs[0]), *results])
    for value in part.graph.inputs:
        if value.name in shapes:
            value.shape = ir.Shape(shapes[name_of(value)])
    try:
        infer_model(part)
    except ModelError:  # The run will say what does not fit.
        return 0
    buffers: dict[ir.Value, ir.Value] = {}
    spans: dict[ir.Value, list[int]] = {}
    for place, node in enumerate(part.graph):
        for x in all_inputs(node):
            spans.get(buffers.get(x, x), [0, 0])[1] = place
        if node.op_type in traits.VIEWS and (source := node.inputs[0]) is not None:
            buffers[node.outputs[0]] = buffers.get(source, source)
        else:
            spans |= {y: [place, place] for y in node.outputs}
    ends = {buffers.get(y, y) for y in part.graph.outputs}
    changes = np.zeros(len(part.graph) + 1)
    for value, (born, last) in spans.items():
        changes[born] += (size := _bytes([value]))
        changes[-1 if value in ends else last + 1] -= size
    return int(changes.cumsum().max())


def _ranks(shapes: _Shapes) -> dict[str, int]:
    return {name: len(shape) for name, shape in shapes.items()}


def _bytes(values: Iterable[ir.Value]) -> int:
    sized = ((static_shape(x), x.dtype) for x in values if x.dtype != ir.DataType.STRING)
    return sum(
        math.prod(shape) * dtype.bitwidth // 8 for shape, dtype in sized if shape is not None and dtype
    )


def _shown(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
