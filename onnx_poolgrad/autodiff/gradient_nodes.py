"""Expands ONNX's own Gradient operator."""

from __future__ import annotations

import onnx_ir as ir


def expand_gradient_nodes(model: ir.Model) -> None:
    """Replaces each ai.onnx.preview.training Gradient node of a prepared model."""
