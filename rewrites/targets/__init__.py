"""Writes our operators in the form that a runtime can run."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.graph.editing import Refusals
from onnx_poolgrad.rewrites.targets.engines import ENGINES, ONNXRUNTIME
from onnx_poolgrad.rewrites.targets.extensions import read_python_calls, write_python_calls
from onnx_poolgrad.rewrites.targets.functions import add_fallbacks
from onnx_poolgrad.rewrites.targets.pairs import fuse_into_positions
from onnx_poolgrad.rewrites.targets.standard import decompose, make_pools_explicit
from onnx_poolgrad.rewrites.targets.standard.forward import warn_of_changed_pools
from onnx_poolgrad.rewrites.targets.workarounds import fit_to_engine


def read_own_targets(model: ir.Model) -> None:
    """Turns what an earlier rewrite wrote for one target back into our operators."""
    read_python_calls(model)


def write_target(model: ir.Model, target: str, engine: str, refusals: Refusals) -> None:
    """Gives our operators in an inferred model the target's form."""
    graph, opset, forms = model.graph, model.opset_imports[""], ENGINES[engine]
    warn_of_changed_pools(graph)
    if target == "standard":
        decompose(graph, opset, forms, refusals)
    elif forms == ONNXRUNTIME:
        fuse_into_positions(graph, opset)
    else:
        raise UsageError(f"{engine} cannot load the kernels of the {target} target; use the standard target")
    make_pools_explicit(graph, opset, forms, refusals)
    fit_to_engine(graph, opset, forms, refusals)
    if target == "custom":
        add_fallbacks(model)
    elif target == "extensions":
        write_python_calls(model, refusals)
