"""The graphs that a trainer makes of a step graph, which it cuts in two at the gradients."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.export.optimizers import accumulator_name
from onnx_poolgrad.export.randomness import take_seed_as_input
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX, NEXT_SUFFIX
from onnx_poolgrad.format.roles import SEED, Roles
from onnx_poolgrad.graph.domains import DOMAIN, DOMAIN_VERSION
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.runtime.library import find_library

_PREFIX = "onnx_poolgrad/"
GRADIENT_SQUARES, STATISTIC_SQUARES = _PREFIX + "gradient_squares", _PREFIX + "statistic_squares"
NEW_FACTOR, OLD_FACTOR = _PREFIX + "new_factor", _PREFIX + "old_factor"
"""The inputs that scale a step's gradients, and those that earlier steps have accumulated."""
SIZES = _PREFIX + "sizes"
SIZE_UNIT = 2.0**32
"""A sum of finite numbers, counted in these, is finite."""

_HALF, _FLOAT, _DOUBLE = ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE
_HALF_TO_FLOAT_RANGE = 2.0**112 * 65536 / 65520
"""Times this, what would round to infinity in float16 does so in float32."""


class StepParts:
    def __init__(self, step: ir.Model, roles: Roles, is_on_cpu: bool) -> None:
        self._step, self._roles = step, roles
        self._is_native = is_on_cpu and DOMAIN in step.opset_imports and find_library() is not None
        self.gradients = [name + GRAD_SUFFIX for name in roles.trained]
        self.statistics = [name + NEXT_SUFFIX for name in roles.statistics]
        self.updated = roles.trained + roles.moments

    def backward(self) -> ir.Model:
        """The loss, the gradients, the next statistics, and the sums of squares of those two.

        There is no sum of float16 values: onnxruntime may hand them on unrounded, which hides an overflow.
        """
        part = extract(self._step, [self._roles.loss, *self.gradients, *self.statistics])
        if SEED not in self._roles.data:
            take_seed_as_input(part)
            tidy(part)
        editor, results = _Editor(part, self._is_native), list(part.graph.outputs)
        groups = {
            GRADIENT_SQUARES: results[1 : 1 + len(self.gradients)],
            STATISTIC_SQUARES: results[1 + len(self.gradients) :],
        }
        for name, values in groups.items():
            if values and all(value.dtype != _HALF for value in values):
                editor.give(name, editor.sum_of_squares(values))
        return part

    def update(self, is_scaled: bool, has_accumulated: bool) -> ir.Model:
        """The next weights and moments."""
        return self._update(is_scaled, has_accumulated).model

    def trial(self, is_scaled: bool, has_accumulated: bool) -> ir.Model:
        """The sum of the magnitudes in each of the update's results, of which it keeps none."""
        editor = self._update(is_scaled, has_accumulated)
        results = list(editor.graph.outputs)
        editor.graph.outputs.clear()
        dtype, sizes = _wide_type(results), []
        for result in results:
            flat = editor.after("Reshape", result, editor.constant([-1], ir.DataType.INT64))
            if result.dtype == _HALF:
                stretch = editor.constant(_HALF_TO_FLOAT_RANGE, _FLOAT)
                flat = editor.after("Div", editor.after("Mul", editor.cast(flat, _FLOAT), stretch), stretch)
            small = editor.after("Mul", editor.cast(flat, dtype), editor.constant(1 / SIZE_UNIT, dtype))
            sizes.append(editor.after("ReduceL1", small))
        editor.give(SIZES, editor.last("Concat", *sizes, axis=0))
        return editor.model

    def norm(self, has_accumulated: bool) -> ir.Model:
        """The sum of squares of the gradients as the update would get them."""
        editor, gradients = self._on_gradients(has_accumulated)
        editor.give(GRADIENT_SQUARES, editor.sum_of_squares(gradients))
        return editor.model

    def accumulation(self) -> ir.Model:
        editor, gradients = self._on_gradients(has_accumulated=True)
        for name, gradient in zip(self._roles.trained, gradients, strict=True):
            editor.give(
                accumulator_name(name) + NEXT_SUFFIX, gradient, self._step.graph.initializers[name].shape
            )
        return editor.model

    def _update(self, is_scaled: bool, has_accumulated: bool) -> _Editor:
        part = extract(self._step, [name + NEXT_SUFFIX for name in self.updated], self.gradients)
        if any(value.name in self._roles.data for value in part.graph.inputs):
            raise ModelError(
                "the graph's optimizer reads more of a batch than its gradients; export it again"
            )
        editor, names = _Editor(part, self._is_native), set(self.gradients)
        for gradient in [value for value in part.graph.inputs if is_scaled and value.name in names]:
            uses = list(gradient.uses())
            first = min((use.node for use in uses), key=editor.order.__getitem__)
            scaled = editor.scaled(gradient, has_accumulated, before=first)
            for node, index in uses:
                # Narrowing it again would lose what loss scaling has saved.
                is_widened = node.op_type == "Cast"
                node.replace_input_with(
                    index, scaled if is_widened else editor.cast(scaled, dtype_of(gradient))
                )
        return editor

    def _on_gradients(self, has_accumulated: bool) -> tuple[_Editor, list[ir.Value]]:
        graph = ir.Graph([], [], nodes=[], opset_imports={"": self._step.opset_imports[""]}, name="gradients")
        editor = _Editor(ir.Model(graph, ir_version=self._step.ir_version), self._is_native)
        weights = [self._step.graph.initializers[name] for name in self._roles.trained]
        gradients = [editor.take(name_of(x) + GRAD_SUFFIX, dtype_of(x), x.shape) for x in weights]
        return editor, [editor.scaled(gradient, has_accumulated) for gradient in gradients]


class _Editor:
    """Adds nodes right beside those that they serve, so that no large value waits for its reader."""

    def __init__(self, model: ir.Model, is_native: bool) -> None:
        self.model, self.graph, self._is_native = model, model.graph, is_native
        self.order = {node: index for index, node in enumerate(model.graph)}
        self._numbers = itertools.count()
        self._shared: dict[object, ir.Value] = {}

    def take(self, name: str, dtype: ir.DataType, shape: ir.Shape | None) -> ir.Value:
        self.graph.inputs.append(value := ir.Value(name=name, type=ir.TensorType(dtype), shape=shape))
        return value

    def give(self, name: str, value: ir.Value, shape: ir.Shape | None = None) -> None:
        value.name, value.shape = name, shape
        self.graph.outputs.append(value)

    def constant(self, data: Any, dtype: ir.DataType) -> ir.Value:
        if (key := (repr(data), dtype)) not in self._shared:
            tensor = ir.Tensor(np.array(data, dtype.numpy()))
            value = ir.Value(
                name=self._name(), type=ir.TensorType(dtype), shape=tensor.shape, const_value=tensor
            )
            self.graph.register_initializer(self._shared.setdefault(key, value))
        return self._shared[key]

    def last(self, op_type: str, *inputs: ir.Value, before: ir.Node | None = None, **given: Any) -> ir.Value:
        node = self._node(op_type, inputs, given)
        self.graph.append(node) if before is None else self.graph.insert_before(before, node)
        return node.outputs[0]

    def after(self, op_type: str, *inputs: ir.Value, **given: Any) -> ir.Value:
        """A node just after the one that gives its first input."""
        node, source = self._node(op_type, inputs, given), inputs[0].producer()
        self.graph.append(node) if source is None else self.graph.insert_after(source, node)
        return node.outputs[0]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.after("Cast", value, to=int(dtype))

    def scaled(self, gradient: ir.Value, has_accumulated: bool, before: ir.Node | None = None) -> ir.Value:
        dtype, weight = _wide_type([gradient]), name_of(gradient).removesuffix(GRAD_SUFFIX)
        wide = (
            gradient if gradient.dtype == dtype else self.last("Cast", gradient, before=before, to=int(dtype))
        )
        new = self.last("Mul", wide, self._factor(NEW_FACTOR, dtype), before=before)
        if not has_accumulated:
            return new
        sums = self.take(accumulator_name(weight), dtype, gradient.shape)
        old = self.last("Mul", sums, self._factor(OLD_FACTOR, dtype), before=before)
        return self.last("Add", old, new, before=before)

    def sum_of_squares(self, values: Sequence[ir.Value]) -> ir.Value:
        dtype = _DOUBLE if self._is_native else _wide_type(values)
        total, *others = (self.cast(self._squares(value), dtype) for value in values)
        for other in others:
            total = self.last("Add", total, other)
        return total

    def _squares(self, value: ir.Value) -> ir.Value:
        if not self._is_native or value.dtype != _FLOAT:
            return self.after("ReduceSumSquare", self.cast(value, _wide_type([value])), keepdims=0)
        self.model.opset_imports.setdefault(DOMAIN, DOMAIN_VERSION)
        result = self.after("SumOfSquares", value)
        result.type, result.shape = ir.TensorType(_DOUBLE), ir.Shape([])
        return result

    def _factor(self, name: str, dtype: ir.DataType) -> ir.Value:
        """Each is fed in both types, as a GPU may have no float64 to cast from."""
        if (typed := factor_name(name, dtype)) not in self._shared:
            self._shared[typed] = self.take(typed, dtype, ir.Shape([]))
        return self._shared[typed]

    def _node(self, op_type: str, inputs: Sequence[ir.Value], given: dict[str, Any]) -> ir.Node:
        name, dtype = self._name(), ir.DataType(given.get("to") or dtype_of(inputs[0]))
        result = ir.Value(name=name, type=ir.TensorType(dtype))
        domain = DOMAIN if op_type == "SumOfSquares" else ""
        return ir.node(op_type, inputs, given, domain=domain, outputs=[result], name=name)

    def _name(self) -> str:
        return f"{_PREFIX}{next(self._numbers)}"


def factor_name(name: str, dtype: ir.DataType) -> str:
    return f"{name}_{dtype.short_name()}"


def _wide_type(values: Iterable[ir.Value]) -> ir.DataType:
    return _DOUBLE if any(value.dtype == _DOUBLE for value in values) else _FLOAT
