"""Reads the PyTorch call that the dynamo exporter notes in each node's metadata."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

CALL_KEY = "pkg.torch.onnx.fx_node"
SIGNATURE_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
STACK_KEY = "pkg.torch.onnx.stack_trace"
FROZEN_KEY = "onnx_poolgrad.frozen"
"""Marks a parameter that does not require a gradient, of which the exporter says nothing."""

_CALL = re.compile(
    r"%(\w+) : .*?target=(?:torch\.ops\.)?([\w.]+)\]\(args = (.*), kwargs = (\{.*\})\)", re.DOTALL
)
_LONGEST_CALL = 100_000


@dataclass(frozen=True)
class Result:
    """An argument that is an earlier call's result, or an input."""

    name: str


@dataclass(frozen=True)
class Call:
    name: str = ""
    """Of its result. All nodes that stand for one call share it."""
    function: str = ""
    """Such as "hardtanh", or "max.dim" for an overload that is neither "default" nor "Tensor"."""
    arguments: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()

    def argument(self, index: int, keyword: str, default: Any = None) -> Any:
        return (
            self.arguments[index]
            if index < len(self.arguments)
            else dict(self.keywords).get(keyword, default)
        )

    def results_read(self) -> list[str]:
        given = (*self.arguments, *(value for _, value in self.keywords))
        items = (item for value in given for item in (value if isinstance(value, tuple) else [value]))
        return [item.name for item in items if isinstance(item, Result)]


def call_of(node: ir.Node | None) -> Call:
    """An empty call for a node that PyTorch did not write."""
    return _parse("" if node is None else node.metadata_props.get(CALL_KEY, ""))


def detach_note(name: str) -> dict[str, str]:
    """The metadata by which the exporter marks an Identity as `detach()`."""
    return {
        CALL_KEY: f"%{name} : [num_users=1] = call_function[target=aten.detach](args = (), kwargs = {{}})"
    }


@functools.lru_cache(maxsize=2**14)
def _parse(text: str) -> Call:
    if len(text) > _LONGEST_CALL or not (match := _CALL.fullmatch(text)):
        return Call()
    name, function = match[1], re.sub(r"^aten\.|\.(default|Tensor)$", "", match[2])
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        arguments, keywords = (
            ast.parse(part.replace("%", "_"), mode="eval").body for part in match.group(3, 4)
        )
        if isinstance(arguments, ast.Tuple) and isinstance(keywords, ast.Dict):
            named = zip(keywords.keys, map(_value, keywords.values), strict=True)
            pairs = tuple((key.id, value) for key, value in named if isinstance(key, ast.Name))
            return Call(name, function, _value(arguments), pairs)
    return Call(name, function)


def _value(expression: ast.expr) -> Any:
    if isinstance(expression, ast.Name) and expression.id.startswith("_"):
        return Result(expression.id[1:])
    if isinstance(expression, ast.Tuple | ast.List):
        return tuple(map(_value, expression.elts))
    try:
        return ast.literal_eval(expression)
    except ValueError:  # such as torch.float32
        return ast.unparse(expression)
