"""Lists what is trained, and what is not and why. A step graph keeps the reasons in its metadata."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnx_poolgrad.checking.inspection import TensorGroup
from onnx_poolgrad.export.weights.judging import Reason
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.roles import Roles

UNTRAINED_KEY = "onnx_poolgrad.untrained"


def record_reasons(model: ir.Model, reasons: Mapping[ir.Value, Reason]) -> None:
    noted = {group.reason: group.tensors for group in _frozen(reasons)}
    model.metadata_props[UNTRAINED_KEY] = json.dumps(noted, separators=(",", ":"))


def list_forward(trained: Sequence[ir.Value], reasons: Mapping[ir.Value, Reason]) -> list[TensorGroup]:
    return [TensorGroup("trained", None, _sizes(trained)), *_frozen(reasons)]


def list_step(step: ir.Model) -> list[TensorGroup]:
    """A graph that another tool made, or that has lost its metadata, gives no reasons."""
    roles, stored = Roles(step.graph), step.graph.initializers
    noted: dict[str | None, dict[str, int]] = {}
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        noted = {
            reason: {name: int(size) for name, size in sizes.items() if name not in roles.state}
            for reason, sizes in json.loads(step.metadata_props.get(UNTRAINED_KEY, "{}")).items()
        }
    explained = {name for sizes in noted.values() for name in sizes}
    noted[None] = _sizes(stored[name] for name in roles.frozen if name not in explained)
    groups = [TensorGroup("frozen", reason, sizes) for reason, sizes in noted.items()]
    groups.append(TensorGroup("statistics", "kept up to date", _sizes(stored[n] for n in roles.statistics)))
    trained = TensorGroup("trained", None, _sizes(stored[name] for name in roles.trained))
    return [trained, *(group for group in groups if group.tensors)]


def _frozen(reasons: Mapping[ir.Value, Reason]) -> list[TensorGroup]:
    sizes = {reason: _sizes(value for value in reasons if reasons[value] is reason) for reason in Reason}
    return [TensorGroup("frozen", reason.value, tensors) for reason, tensors in sizes.items() if tensors]


def _sizes(values: Iterable[ir.Value]) -> dict[str, int]:
    return {name_of(value): value.const_value.size for value in values if value.const_value is not None}
