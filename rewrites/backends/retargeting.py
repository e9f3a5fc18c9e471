"""Compiles a graph of any target again, for the engine that is about to run it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_poolgrad.errors import DataError, quietly
from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.graph.shape_inference import declare
from onnx_poolgrad.rewrites.backends.backend import Backend
from onnx_poolgrad.rewrites.backends.catalogue import for_users_net
from onnx_poolgrad.rewrites.lower.devices.inputs import LIMIT_KEY
from onnx_poolgrad.rewrites.lower.devices.ranges import Range
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.rewrites.pipeline import rewrite_in_place


@dataclass(frozen=True)
class InputLimits:
    """What a retargeted graph needs of its integer inputs."""

    engine: str
    inputs: Mapping[str, tuple[ir.DataType, Range]]

    def fitted(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The arrays in the types that the graph takes. Raises DataError for an item out of range."""
        fitted = dict(arrays)
        for name in self.inputs.keys() & fitted.keys():
            (dtype, (low, high)), array = self.inputs[name], fitted[name]
            if (wrong := array[(array < low) | (array > high)]).size:
                raise DataError(
                    f"{name!r} holds {wrong[0]}; on {self.engine} the graph takes {low} to {high} there"
                )
            fitted[name] = array.astype(dtype.numpy(), copy=False)
        return fitted


def retarget(
    model: ir.Model, backend: Backend, shapes: Mapping[str, Sequence[int]] | None = None
) -> InputLimits:
    """Compiles the model with these shapes for its inputs. The result fits arrays to it."""
    for value in model.graph.inputs:
        if (shape := (shapes or {}).get(value.name or "")) is not None:
            value.shape = ir.Shape(list(shape))
            declare(value, Fact(value.dtype, list(shape)))
    # Its first compilation gave the warnings.
    with quietly():
        rewrite_in_place(model, for_users_net(backend), RewriteOptions(has_checked_inputs=True))
    limited = [value for value in model.graph.inputs if LIMIT_KEY in value.meta]
    return InputLimits(backend.engine.name, {str(x.name): (dtype_of(x), x.meta[LIMIT_KEY]) for x in limited})
