"""Writes our operators in the form that a runtime can run."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.editing import Refusals
from onnx_poolgrad.rewrites.targets.pairs import fuse_into_positions


def read_own_targets(model: ir.Model) -> None:
    """Turns what an earlier rewrite wrote for one target back into our operators."""


def write_target(model: ir.Model, target: str, engine: str, refusals: Refusals) -> None:
    """Gives our operators in an inferred model the target's form."""
    fuse_into_positions(model.graph, model.opset_imports[""])
