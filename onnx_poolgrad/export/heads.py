"""Puts a fresh last layer, for another number of classes, on a trained net."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError, UsageError
from onnx_poolgrad.export.layers import before_views, output_axis, stored_source
from onnx_poolgrad.export.losses.class_axes import axis_after
from onnx_poolgrad.export.losses.class_labels import renumber_classes
from onnx_poolgrad.export.losses.squashing import find_squashing
from onnx_poolgrad.format.interface import Interface, name_of
from onnx_poolgrad.format.keys import CLASS_NAMES_KEY
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import WeightKeepingBuilder
from onnx_poolgrad.graph.facts import dims_of, listed_dims
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, describe, dtype_of, label, optional_input, required_inputs
from onnx_poolgrad.graph.shape_inference import refresh
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.graph.walking import item_inputs, upstream

_MOST_VALUES = 2**31
_SEED = 0
_QUANTIZED = ("DequantizeLinear",)
_AFTER_A_LAST_LAYER = {
    *(*traits.VIEWS, *traits.POOLS, *traits.SOFTMAXES, "Cast", "Clip", "Dropout", "ReduceMean"),
    *("Relu", "Resize", "Sigmoid", "Softplus", "Tanh", "Transpose"),
}
_ACTIVATIONS = ("Clip", "Relu", "Softplus", "Tanh")
_SUMS = ("Add", "Mean", "Sub", "Sum")
_IN_A_SQUASHING = ("Exp", "Log", "Neg", "Reciprocal")
_NOT_WIDENED = ("Concat", "Gather", "Slice", "Split")
_SHAPE_INPUTS = {"Reshape": 1, "Resize": 3}


def replace_heads(model: ir.Model, predictions: Sequence[ir.Value], classes: int) -> list[ir.Value]:
    """Takes an inferred model, and leaves it inferred. Returns the new tensors, the same on every run.

    Each takes the name and the layout of the one that it replaces, unless another layer still reads that.
    """
    random = np.random.default_rng(_SEED)
    replaced: dict[ir.Value, str] = {}
    for layers in dict.fromkeys(map(_required_layers, predictions)):
        if _width(layers[0]) != classes:
            model.metadata_props.pop(CLASS_NAMES_KEY, None)  # Those of an earlier training.
        replaced |= _Head(model, layers, int(classes), random).replace()
    remove_unused(model.graph)
    for new, old_name in replaced.items():
        if old_name not in model.graph.initializers:
            new.name = old_name
    return list(replaced)


def last_layers(prediction: ir.Value) -> tuple[ir.Node, ...]:
    """The layer that gives the prediction, or those whose results are added up for it. There may be none."""
    ends = dict.fromkeys(value.producer() for value in _ends(prediction))
    layers = [node for node in ends if node and _is_plain_layer(node)]
    if len(layers) < len(ends):
        return ()
    # A layer with one output may add to all classes alike.
    layers = [layer for layer in layers if _width(layer) > 1] or layers
    return () if is_residual(layers) or len(set(map(_width, layers))) > 1 else tuple(layers)


def is_residual(layers: Sequence[ir.Node]) -> bool:
    """Whether one of these layers feeds another."""
    read = set(upstream(x for layer in layers for x in item_inputs(layer)))
    return any(layer.outputs[0] in read for layer in layers)


def _required_layers(prediction: ir.Value) -> tuple[ir.Node, ...]:
    if layers := last_layers(prediction):
        return layers
    makers = (value.producer() for value in _ends(prediction))
    node = next((node for node in makers if not (node and _is_plain_layer(node))), prediction.producer())
    raise UnsupportedError(
        f"--classes finds no last layer: {prediction.name!r} comes from "
        f"{describe(node) if node else 'an input'}, not from a Gemm, MatMul or Conv with a stored weight; "
        "name the last layer's result with --prediction, or the features on which to put a new one"
    )


def _ends(prediction: ir.Value) -> list[ir.Value]:
    """Goes back through all that may follow a last layer."""
    ends, pending = [], [(prediction, False)]
    for value, is_activated in pending:
        node, earlier = value.producer(), []
        if node is not None and not node.domain and not _is_plain_layer(node):
            earlier = _before(node, is_activated)
            is_activated |= node.op_type in _ACTIVATIONS and not find_squashing(value)
        ends += [] if earlier else [value]
        pending += [step for x in earlier if (step := (x, is_activated)) not in pending]
    return ends


def _before(node: ir.Node, is_activated: bool) -> list[ir.Value]:
    """A sum that an activation follows is a residual block's, not a head's."""
    computed = [x for x in node.inputs if x is not None and not _is_constant(x)]
    found = None if node.op_type in _NOT_WIDENED else find_squashing(node.outputs[0])
    if found and len(found.sources) == 1 and found.sources[0] not in node.outputs:
        return list(found.sources)
    if node.op_type in (*_AFTER_A_LAST_LAYER, "Neg") or (found and node.op_type == "Div"):
        return list(required_inputs(node, 1))
    is_sum = node.op_type in _SUMS and not is_activated
    return computed if is_sum or (node.op_type in traits.ARITHMETIC and len(computed) == 1) else []


def _width(layer: ir.Node) -> int:
    return _static_sizes(required_inputs(layer, 2)[1])[output_axis(layer, 1)]


def _is_constant(value: ir.Value) -> bool:
    return bool(stored_source(value, _QUANTIZED) or made_by(value, "Constant"))


def _is_plain_layer(layer: ir.Node) -> bool:
    weight = None if layer.domain or layer.op_type not in traits.PRODUCTS else optional_input(layer, 1)
    if weight is None or stored_source(weight, _QUANTIZED) is None or layer.outputs[0].shape is None:
        return False
    if weight.shape is None or not weight.shape.is_static():
        return False
    return len(weight.shape) == 2 if layer.op_type == "MatMul" else attributes(layer).get("group", 1) == 1


class _Head:
    """The last layers and all that reads their results."""

    def __init__(
        self, model: ir.Model, layers: Sequence[ir.Node], classes: int, random: np.random.Generator
    ) -> None:
        self._model, self._layers, self._classes, self._random = model, layers, classes, random
        self._interface = Interface(model)
        self._old = _width(layers[0])
        # A sum of layers is one layer on all their inputs.
        items = sum(math.prod(_static_sizes(required_inputs(layer, 2)[1])) for layer in layers)
        self._fan_in = max(items // max(self._old, 1), 1)
        self._replaced: dict[ir.Value, str] = {}
        if self._fan_in * classes > _MOST_VALUES:
            raise UsageError(f"a last layer for {classes} classes would have over {_MOST_VALUES:,} values")

    def replace(self) -> dict[ir.Value, str]:
        """The new tensors, each with the name of the one that it stands for."""
        results = {layer.outputs[0]: layer for layer in self._layers}
        relabelled = renumber_classes(self._interface, list(results), self._old, self._classes)
        axes = self._class_axes(
            {y: 1 if "Conv" in layer.op_type else len(dims_of(y)) - 1 for y, layer in results.items()}
        )
        for layer in self._layers:
            self._renew(layer, 1, output_axis(layer, 1))
            if (bias := optional_input(layer, 2)) is not None and dims_of(bias)[-1:] == [self._old]:
                self._renew(layer, 2, len(dims_of(bias)) - 1)
        changed = set(self._layers)
        for node in list(self._model.graph):
            if node in changed or any(x is not None and x.producer() in changed for x in node.inputs):
                changed.add(node)
                if node not in relabelled:
                    self._refit(node, axes)
        return self._replaced

    def _class_axes(self, axes: dict[ir.Value, int]) -> dict[ir.Value, int]:
        """Where the classes lie in each tensor after the layer, as far as that can be told."""
        for node in self._model.graph:
            is_followed = node.op_type in (*_AFTER_A_LAST_LAYER, *traits.ARITHMETIC, *_SUMS, *_IN_A_SQUASHING)
            if is_followed and (axis := axis_after(node, node.outputs[0], axes)) is not None:
                axes[node.outputs[0]] = axis
        return axes

    def _refit(self, node: ir.Node, axes: dict[ir.Value, int]) -> None:
        """Renews a bias, corrects a shape that names the old number, and makes sure of the result."""
        output, axis = node.outputs[0], axes.get(node.outputs[0])
        before = dims_of(output)
        if axis is not None and node.op_type in _SUMS:
            for index, operand in enumerate(required_inputs(node, len(node.inputs))):
                place = axis - len(before) + len(dims_of(operand))
                if stored_source(operand, _QUANTIZED) and place >= 0 and dims_of(operand)[place] == self._old:
                    self._renew(node, index, place)
        elif axis is not None and node.op_type in _SHAPE_INPUTS:
            self._correct_shape(node, _SHAPE_INPUTS[node.op_type], axis)
        elif node.op_type in traits.REPEATING and node.inputs[0] not in axes:
            self._correct_repeats(node, axes)
        refresh(node, self._model)
        after = dims_of(output)
        is_lost = any(
            isinstance(a, int) and not isinstance(b, int) for a, b in zip(before, after, strict=False)
        )
        if axis is not None:
            is_wrong = after[axis : axis + 1] != [self._classes]
        else:
            is_reshaped = node.op_type == "Reshape" and node.inputs[0] in axes
            is_wrong = is_reshaped and -1 not in (listed_dims(node.inputs[1]) or [])[1:]
        if is_lost or is_wrong or node.domain == "ai.onnx.ml":
            raise UnsupportedError(
                f"--classes cannot replace {describe(self._layers[0])}: {describe(node)} counts on its "
                f"{self._old} outputs"
            )

    def _correct_repeats(self, node: ir.Node, axes: dict[ir.Value, int]) -> None:
        """A spelt-out softmax may repeat its sum or its maximum for each class."""
        readers = (reader.outputs[0] for reader in node.successors())
        from_end = next((axes[y] - len(dims_of(y)) for y in readers if y in axes), None)
        if from_end and (listed_dims(node.inputs[1]) or [])[from_end:][:1] == [self._old]:
            self._correct_shape(node, 1, from_end)

    def _correct_shape(self, node: ir.Node, index: int, axis: int) -> None:
        shape = optional_input(node, index)
        listed = listed_dims(shape)
        if shape is None or not listed or "axes" in node.attributes or listed[axis] in (-1, 0):
            return
        b = WeightKeepingBuilder(self._interface.opset, label(node))
        sizes = b.unpack(shape, len(listed))
        sizes[axis] = self._classes
        node.replace_input_with(index, b.vector(sizes))
        self._model.graph.insert_before(node, b.nodes)

    def _renew(self, node: ir.Node, index: int, axis: int) -> None:
        """Draws the node's input anew, as PyTorch does for a new layer."""
        operand = required_inputs(node, index + 1)[index]
        if (old := stored_source(operand, _QUANTIZED)) is None:
            raise UnsupportedError(f"--classes cannot replace {describe(node)}: its bias is not stored")
        sizes, (source, flipped) = _static_sizes(operand), before_views(operand)
        flipped = flipped and source is old
        sizes[axis] = self._classes
        bound, dtype = 1 / math.sqrt(self._fan_in), dtype_of(old if source is old else operand)
        array = self._random.uniform(-bound, bound, sizes[::-1] if flipped else sizes).astype(dtype.numpy())
        new = self._interface.add_initializer(self._interface.unused_name(name_of(old)), ir.tensor(array))
        self._replaced[new] = name_of(old)
        b = WeightKeepingBuilder(self._interface.opset, label(node))
        node.replace_input_with(index, b.cast_like(b.transpose(new, [1, 0]) if flipped else new, operand))
        self._model.graph.insert_before(node, b.nodes)


def _static_sizes(value: ir.Value) -> list[int]:
    return [size for size in dims_of(value) if isinstance(size, int)]
