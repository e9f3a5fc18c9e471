"""Finds the symbolic sizes of a model's inputs that its weights leave no choice about."""

from __future__ import annotations

import bisect
from collections.abc import Iterator

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.facts import Dim, dims_of, fact_of, input_fact
from onnx_poolgrad.graph.nodes import attributes
from onnx_poolgrad.graph.shape_inference import infer_model

_LARGEST_SIZE = 4096
# Before opset 21 a GroupNormalization's scale has an item for each group.
_PER_CHANNEL = (traits.CHANNEL_NORMS - {"GroupNormalization"}) | {"BatchNormInternal", "ConvTranspose"}
_BY_LAST_AXES = traits.ARITHMETIC | traits.LAYER_NORMS | {"PRelu"}


def sizes_fixed_by_weights(model: ir.Model) -> dict[Dim, int]:
    """By the symbols that inference gives them. Takes an inferred model."""
    pairs = [(node, *pair) for node in model.graph for pair in _required_sizes(node)]
    open_sizes = {dim for value in model.graph.inputs for dim in dims_of(value)[1:] if isinstance(dim, str)}
    fixed: dict[Dim, int] = {dim: size for _, dim, size in reversed(pairs) if isinstance(dim, str)}
    flattened = next((node for node, dim, _ in pairs if isinstance(dim, str) and dim not in open_sizes), None)
    if (
        flattened is not None
        and flattened.op_type in traits.MATRIX_PRODUCTS
        and len(dims_of(flattened.inputs[0])) == 2
        and (free := open_sizes - fixed.keys())
    ):
        fixed |= dict.fromkeys(free, size) if (size := _image_size(model, flattened, fixed, free)) else {}
    return fixed


def _required_sizes(node: ir.Node) -> Iterator[tuple[Dim, int]]:
    """Sizes of the node's first input, each with what its second input needs it to be."""
    x, w = (input_fact(node, index).dims for index in (0, 1))
    given, pairs = attributes(node), []
    if not x or not w:
        return
    if node.op_type in (*traits.MATRIX_PRODUCTS, "FusedMatMul") and len(w) > 1:
        pairs = [(x[-2 if given.get("transA") and len(x) > 1 else -1], w[-1 if given.get("transB") else -2])]
    elif node.op_type == "Conv" and len(x) > 1 and isinstance(w[1], int):
        pairs = [(x[1], w[1] * given.get("group", 1))]
    elif node.op_type in _PER_CHANNEL and len(x) > 1:
        pairs = [(x[1], w[0])]
    elif node.op_type in _BY_LAST_AXES:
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
