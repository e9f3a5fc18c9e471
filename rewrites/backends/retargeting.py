"""Compiles a graph of any target again, for the engine that is about to run it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_poolgrad.engines import ENGINES, ONNXRUNTIME
from onnx_poolgrad.errors import DataError, PoolGradWarning
from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.graph.shape_inference import declare, infer_model
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.rewrites.lower.devices.inputs import LIMIT_KEY
from onnx_poolgrad.rewrites.lower.devices.placement import left_to_cpu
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


def engine_for(provider: str) -> str:
    """A provider of which we know nothing gets the standard operators that the CPU gets."""
    return next((name for name, engine in ENGINES.items() if engine.provider == provider), ONNXRUNTIME.name)


def retarget(model: ir.Model, engine: str, shapes: Mapping[str, Sequence[int]] | None = None) -> InputLimits:
    """Leaves the model in standard operators, with these shapes for its inputs. The result feeds it."""
    for value in model.graph.inputs:
        if (shape := (shapes or {}).get(value.name or "")) is not None:
            value.shape = ir.Shape(list(shape))
            declare(value, Fact(value.dtype, list(shape)))
    with warnings.catch_warnings(
        action="ignore", category=PoolGradWarning
    ):  # Its first compilation gave them.
        rewrite_in_place(
            model, RewriteOptions("standard", engine, is_users_net=True, has_checked_inputs=True)
        )
    limited = [value for value in model.graph.inputs if LIMIT_KEY in value.meta]
    return InputLimits(engine, {str(x.name): (dtype_of(x), x.meta[LIMIT_KEY]) for x in limited})


def nodes_on_cpu(model: ir.Model, engine: str) -> list[ir.Node]:
    """The nodes for which our table knows no kernel of the engine. None, for an engine without a table."""
    infer_model(model)
    nodes = left_to_cpu(model.graph, ENGINES[engine])
    tidy(model)
    return nodes
