"""The precision that a forward model asks for."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnx_poolgrad.format.precision import PRECISION_KEY, precision_in
from onnx_poolgrad.rewrites.options import RewriteOptions


def with_default_precision(options: RewriteOptions, forward: ir.Model) -> RewriteOptions:
    """Takes the model's note away, as the net that the step records is not mixed."""
    noted = precision_in(forward.metadata_props)
    forward.metadata_props.pop(PRECISION_KEY, None)
    return replace(options, precision=options.precision or noted)
