"""The signatures of our operators, and the names that our files use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.window import NO_POSITION, WINDOW_ATTRIBUTES, Window, adaptive_output_size, flag

DOMAIN = "onnx_poolgrad"
DOMAIN_VERSION = 1
PYTHON_DOMAIN = "onnx_poolgrad.python"
"""Our operators again, as the extensions target writes them: calls to functions that run Python."""
MICROSOFT = "com.microsoft"

BODY_ATTRIBUTE = "fallback_body"
"""Numbers a node's function, where a model has several for one operator. Kernels ignore it."""

FORMAT_KEY = "onnx_poolgrad.format"
FORMAT_VERSION = 1

GRAD_SUFFIX = "_grad"
NEXT_SUFFIX = "_next"


@dataclass(frozen=True)
class Schema:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: tuple[str, ...]


_WINDOWED = (*WINDOW_ATTRIBUTES, "channels_last")
_ADAPTIVE = ("output_size", "channels_last")
_FLAGS = ("channels_last", "count_include_pad", "storage_order")

SCHEMAS = {
    "AveragePoolGrad": Schema(
        ("dY", "x_shape"), ("dX",), (*_WINDOWED, "count_include_pad", "divisor_override")
    ),
    "MaxPoolGrad": Schema(("dY", "X"), ("dX",), _WINDOWED),
    "MaxPoolGradFromIndices": Schema(
        ("dY", "Indices", "x_shape"), ("dX",), ("storage_order", "channels_last")
    ),
    "MaxPoolWithPositions": Schema(("X",), ("Y", "Positions"), _WINDOWED),
    "MaxPoolGradFromPositions": Schema(("dY", "Positions", "x_shape"), ("dX",), _WINDOWED),
    "AdaptiveAveragePool": Schema(("X",), ("Y",), _ADAPTIVE),
    "AdaptiveAveragePoolGrad": Schema(("dY", "x_shape"), ("dX",), ("channels_last",)),
    "AdaptiveMaxPool": Schema(("X",), ("Y", "Indices"), _ADAPTIVE),
}


def check_attributes(op_type: str, attributes: Mapping[str, Any], where: str | None = None) -> None:
    """Raises GeometryError unless these are valid attributes of one of our operators."""
    op, known = where or op_type, SCHEMAS[op_type].attributes
    for name in attributes:
        if name not in known and name != BODY_ATTRIBUTE:
            raise GeometryError(f"{op}: unknown attribute {name!r}, expected one of {', '.join(known)}")
    for name in _FLAGS:
        flag(op, name, attributes.get(name))
    divisor = attributes.get("divisor_override", 0)
    if not isinstance(divisor, Integral) or int(divisor) < 0:
        raise GeometryError(f"{op}: divisor_override is {divisor!r}, expected an integer of at least 0")
    if "output_size" in known:
        adaptive_output_size(attributes, op)
    if "kernel_shape" in known:
        taps = Window.from_attributes(attributes, op).taps
        if "Positions" in op_type and taps > NO_POSITION:
            raise GeometryError(f"{op}: the window has {taps} taps, expected at most {NO_POSITION}")
