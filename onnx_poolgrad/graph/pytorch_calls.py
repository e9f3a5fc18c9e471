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
SCOPES_KEY = "pkg.torch.onnx.name_scopes"
STACK_KEY = "pkg.torch.onnx.stack_trace"
FROZEN_KEY = "onnx_poolgrad.frozen"
"""On a parameter, "0" if it requires a gradient and else "1". The exporter says nothing of that."""
UNBIASED_KEY = "onnx_poolgrad.unbiased"
"""Marks a BatchNorm whose running variance divides by n - 1, as PyTorch's does."""
PER_INSTANCE_KEY = "onnx_poolgrad.per_instance"
"""Marks a BatchNorm that stands for an InstanceNorm with running statistics."""
TRAINING_ONLY_KEY = "onnx_poolgrad.training_only"
"""Marks an Identity that in `eval()` has another input."""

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
        if index < len(self.arguments):
            return self.arguments[index]
        return dict(self.keywords).get(keyword, default)

    def results_read(self) -> list[str]:
        given = (*self.arguments, *(value for _, value in self.keywords))
        items = (item for value in given for item in (value if isinstance(value, tuple) else [value]))
        return [item.name for item in items if isinstance(item, Result)]


def call_of(node: ir.Node | None) -> Call:
    """An empty call for a node that PyTorch did not write."""
    return _parse("" if node is None else node.metadata_props.get(CALL_KEY, ""))


def differs_in_eval(node: ir.Node) -> bool:
    """Whether inference computes otherwise here than the file's nodes do, though they are not random."""
    return PER_INSTANCE_KEY in node.metadata_props or TRAINING_ONLY_KEY in node.metadata_props


def is_from_pytorch(model: ir.Model) -> bool:
    return model.producer_name == "pytorch" or SIGNATURE_KEY in model.graph.metadata_props


def signature_targets(graph: ir.Graph, *kinds: str) -> dict[str, str]:
    """The module's name for each input or result of a kind, such as BUFFER, by the name that calls use."""
    lines = re.findall(r"^(\w+): (\w+) target='(.*?)'", graph.metadata_props.get(SIGNATURE_KEY, ""), re.M)
    return {name: target for name, kind, target in lines if kind in kinds}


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
