"""Finds the values in which each sample's part follows from that sample and from constants alone.

The graph is inferred for a batch of a prime size, so a size that this divides holds the batch. It must stay
in the first axis, and pass only through operators that are known not to work along it.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.facts import dims_of, static_shape
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, is_absent, optional_input, subgraphs

BATCH = 8191

# If these work along the first axis, they change its size or move it.
_SHOWN_BY_SHAPES = {
    "": {"Concat", "ConstantOfShape", "DepthToSpace", "SpaceToDepth", "Split", "Transpose"}
    | {"ArgMax", "GroupNormalization", "InstanceNormalization", "LRN"}
    | (
        traits.ELEMENTWISE
        | traits.POOLS
        | traits.PRODUCTS
        | traits.REDUCTIONS
        | traits.REPEATING
        | traits.VIEWS
    ),
    DOMAIN: {"Activation", "AdaptiveAveragePool", "AdaptiveMaxPool", "Convolution", "Elementwise"}
    | {"BiasedAttention", "FusedAttention", "MatrixProduct", "MaxPoolWithPositions", "Rotation"}
    | {"QuantizedProduct"},
}
_ALONG_AN_AXIS = traits.LAYER_NORMS | traits.SOFTMAXES | {"LpNormalization"}
_SIZES_AT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3}


def samplewise_values(
    graph: ir.Graph, data: Collection[ir.Value], constants: Collection[ir.Value]
) -> set[ir.Value]:
    """The graph is sorted, and inferred with BATCH samples in the first axis of the `data`."""
    found, fixed, sizes = set(filter(_is_batched, data)), set(constants), set[ir.Value]()
    for node in graph:
        if node.domain not in _SHOWN_BY_SHAPES or is_random(node) or subgraphs(node):
            continue
        varying = {place: x for place, x in enumerate(node.inputs) if x is not None and x not in fixed}
        if not varying or _picks_other_sizes(node, found):
            fixed.update(node.outputs)
            continue
        operands = [
            x for place, x in varying.items() if x not in sizes or place != _SIZES_AT.get(node.op_type)
        ]
        if node.op_type != "Shape" and found.issuperset(operands) and _keeps_apart(node, operands):
            # The other outputs of a pool count the samples before theirs.
            results = node.outputs if node.op_type in ("Elementwise", "Split") else node.outputs[:1]
            lengths = set() if node.op_type in traits.VIEWS else {dims_of(x)[0] for x in operands}
            found.update(y for y in results if _is_batched(y) and lengths <= {dims_of(y)[0]})
        if sizes.issuperset(varying.values()) or (node.op_type == "Shape" and node.inputs[0] in found):
            sizes.update(set(node.outputs) - found)
    return found


def _is_batched(value: ir.Value) -> bool:
    shape = static_shape(value) or (0,)
    return 0 not in shape and [axis for axis, size in enumerate(shape) if size % BATCH == 0] == [0]


def _picks_other_sizes(node: ir.Node, found: set[ir.Value]) -> bool:
    """Whether it takes from a shape only sizes that are not the batch's."""
    shape = made_by(node.inputs[0], "Shape") if node.op_type in ("Gather", "Slice") else node
    if not shape or shape.op_type != "Shape" or shape.inputs[0] not in found:
        return False
    has_fixed_places = all(x is None or made_by(x, "Constant") or x.is_initializer() for x in node.inputs[1:])
    return has_fixed_places and all(size % BATCH for size in constant_list(node.outputs[0]) or [0])


def _keeps_apart(node: ir.Node, operands: list[ir.Value]) -> bool:
    given, kind = attributes(node), node.op_type
    if node.domain == DOMAIN and kind == "Normalization":
        mean = optional_input(node, 4)
        return given.get("over", "batch") != "batch" or not (mean is None or is_absent(mean))
    if node.domain == DOMAIN and kind == "Rearrange":
        return not any(given.get("pads", ())[:: len(given["perm"])])
    if node.domain or kind in _SHOWN_BY_SHAPES[""]:
        return kind in _SHOWN_BY_SHAPES[node.domain]
    if kind in ("Pad", "Slice"):  # Negative pads would shift the samples, and negative steps turn them round.
        listed = optional_input(node, 1 if kind == "Pad" else 4)
        return listed is None or min(constant_list(listed) or [-1]) >= 0
    if kind in _ALONG_AN_AXIS:
        return bool(given.get("axis", -1) % max(len(dims_of(node.inputs[0])), 1))
    return (
        (kind == "BatchNormalization" and len(node.outputs) == 1 and not given.get("training_mode"))
        or (kind == "Gather" and len(operands) == 1)
        or (kind == "Resize" and given.get("coordinate_transformation_mode") != "tf_crop_and_resize")
    )
