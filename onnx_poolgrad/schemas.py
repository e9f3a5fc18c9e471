"""The record that describes one of our operators, and the names that our files use."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError

if TYPE_CHECKING:
    from onnx_poolgrad.graph.editing import Rule
    from onnx_poolgrad.graph.facts import Fact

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


def in_any_type(node: ir.Node) -> bool:
    return True


@dataclass(frozen=True)
class Operator:
    """All that the Python side knows of an operator, but for its NumPy reference."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: tuple[str, ...]
    shapes: Callable[[ir.Node], Sequence[Fact]]
    """The outputs' types and shapes."""
    standard_form: Rule
    """The node in standard operators, which is also its fallback where the library is not registered."""
    check: Callable[[Mapping[str, Any], str], object] = lambda attributes, where: None
    """Raises GeometryError for attributes that are not valid."""
    integers: Mapping[str, ir.DataType] = field(default_factory=dict)
    """The types of the inputs and outputs that do not have the node's floating-point type."""
    has_kernel: Callable[[ir.Node], bool] = in_any_type
    """Whether the native library takes this node. If it is set, the extensions target decomposes it."""
    assumed: Callable[[ir.Node], Sequence[Fact]] | None = None
    """What the fallback may count on in each input; by default its type and rank, and whether it is absent.

    For an int64 `x_shape`, the fact is that of X.
    """


class _Operators(Mapping[str, Operator]):
    """Each module of `onnx_poolgrad.operators` lists its own in OPERATORS. They load at the first use."""

    def __init__(self) -> None:
        self._records: dict[str, Operator] = {}

    def _loaded(self) -> dict[str, Operator]:
        if not self._records:
            modules = import_all("onnx_poolgrad.operators")
            self._records = {op.name: op for module in modules for op in getattr(module, "OPERATORS", ())}
        return self._records

    def __getitem__(self, name: str) -> Operator:
        return self._loaded()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded())

    def __len__(self) -> int:
        return len(self._loaded())


SCHEMAS = _Operators()


def in_float32(node: ir.Node) -> bool:
    return node.inputs[0] is not None and node.inputs[0].dtype == ir.DataType.FLOAT


def import_all(package: str) -> list[Any]:
    """The modules under a package, so that adding one needs no change to any list."""
    found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    return [importlib.import_module(module.name) for module in found]


def check_attributes(op_type: str, attributes: Mapping[str, Any], where: str | None = None) -> None:
    """Raises GeometryError unless these are valid attributes of one of our operators."""
    op, known = where or op_type, SCHEMAS[op_type].attributes
    for name in attributes:
        if name not in known and name != BODY_ATTRIBUTE:
            raise GeometryError(f"{op}: unknown attribute {name!r}, expected one of {', '.join(known)}")
    SCHEMAS[op_type].check(attributes, op)
