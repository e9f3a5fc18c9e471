"""Finds the symbolic sizes of a model's inputs that its weights leave no choice about."""

from __future__ import annotations

import bisect
from collections.abc import Iterator

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.facts import Dim, fact_of
from onnx_poolgrad.graph.nodes import attributes
from onnx_poolgrad.graph.shape_inference import infer_model

_LARGEST_SIZE = 4096
_BROADCASTING = ("Add", "Div", "LayerNormalization", "Mul", "PRelu", "RMSNormalization", "Sub")
_PER_CHANNEL = ("BatchNormInternal", "BatchNormalization", "InstanceNormalization")


def sizes_fixed_by_weights(model: ir.Model) -> dict[Dim, int]:
    """By the symbols that inference gives them. Takes an inferred model."""
    pairs = [(node, *pair) for node in model.graph for pair in _required_sizes(node)]
    open_sizes = {
        dim for value in model.graph.inputs for dim in (fact_of(value).dims or ())[1:] if isinstance(dim, str)
    }
    fixed: dict[Dim, int] = {dim: size for _, dim, size in reversed(pairs) if isinstance(dim, str)}
    flattened = next((node for node, dim, _ in pairs if isinstance(dim, str) and dim not in open_sizes), None)
    if (
        flattened is not None
        and flattened.op_type in ("Gemm", "MatMul")
        and len(fact_of(flattened.inputs[0]).dims or ()) == 2
        and (free := open_sizes - fixed.keys())
    ):
        fixed |= dict.fromkeys(free, size) if (size := _image_size(model, flattened, fixed, free)) else {}
    return fixed


def _required_sizes(node: ir.Node) -> Iterator[tuple[Dim, int]]:
    """Sizes of the node's first input, each with what its second input needs it to be."""
    x, w = (fact_of(node.inputs[index]).dims if index < len(node.inputs) else None for index in (0, 1))
    given, pairs = attributes(node), []
    if not x or not w:
        return
    if node.op_type in ("Gemm", "FusedMatMul", "MatMul") and len(w) > 1:
        pairs = [(x[-2 if given.get("transA") and len(x) > 1 else -1], w[-1 if given.get("transB") else -2])]
    elif node.op_type == "Conv" and len(x) > 1 and isinstance(w[1], int):
        pairs = [(x[1], w[1] * given.get("group", 1))]
    elif node.op_type in ("ConvTranspose", *_PER_CHANNEL) and len(x) > 1:
        pairs = [(x[1], w[0])]
    elif node.op_type in _BROADCASTING:
        pairs = [pair for pair in zip(reversed(x), reversed(w), strict=False) if pair[1] != 1]
    yield from ((dim, size) for dim, size in pairs if isinstance(size, int))


def _image_size(model: ir.Model, dense: ir.Node, fixed: dict[Dim, int], free: set[str]) -> int | None:
    """The size at which an image, once flattened, has as many features as the dense layer takes."""
    shapes = {value: dims for value in model.graph.inputs if (dims := fact_of(value).dims)}

    def excess(size: int) -> int:
        for value, dims in shapes.items():
            chosen = [fixed.get(dim, size if dim in free else dim) for dim in dims]
            value.shape = ir.Shape([dim if isinstance(dim, int) else 2 for dim in chosen])
        try:
            infer_model(model)
        except GeometryError:
            return -1
        return next((have - need for have, need in _required_sizes(dense) if isinstance(have, int)), -1)

    size = 1 + bisect.bisect_left(range(1, _LARGEST_SIZE), 0, key=excess)
    fits = excess(size) == 0
    for value, dims in shapes.items():
        value.shape = ir.Shape(dims)
    infer_model(model)
    return size if fits else None
