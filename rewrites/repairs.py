"""Mends declarations that onnxruntime-training's generator gets wrong."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import PoolGradWarning
from onnx_poolgrad.graph.inference import declare, declared, is_own_symbol
from onnx_poolgrad.graph.shape_rules import Dim, Fact, fact_of


def repair_label_shapes(model: ir.Model) -> None:
    """For scores [N, C, H, W] it declares labels [N, C, H], dropping the wrong axis."""
    for node in model.graph:
        if node.op_type != "SoftmaxCrossEntropyLoss" or len(node.inputs) < 2:
            continue
        scores, labels = node.inputs[:2]
        if scores is None or labels is None or not labels.is_graph_input():
            continue
        stated, actual = declared(labels).dims, fact_of(scores).dims
        if stated is None or actual is None or len(actual) < 3 or len(stated) != len(actual) - 1:
            continue
        needed = [None if is_own_symbol(dim) else dim for dim in (actual[0], *actual[2:])]
        follows_fault = stated[1] == actual[1] and stated[1:] != needed[1:]
        if follows_fault and (stated == (declared(scores).dims or actual)[:-1] or _clash(stated, needed)):
            labels.shape = ir.Shape(needed)
            declare(labels, Fact(labels.dtype, needed))
            warnings.warn(
                f"repaired input {labels.name!r}: it was declared {_text(stated)}, "
                f"and the loss needs {_text(needed)}",
                PoolGradWarning,
                stacklevel=2,
            )


def _clash(first: Sequence[Dim], second: Sequence[Dim]) -> bool:
    return any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(first, second, strict=True)
    )


def _text(dims: Sequence[Dim]) -> str:
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in dims) + "]"
