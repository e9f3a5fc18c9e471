"""Writes new nodes, with their types and shapes, for any opset from 13 on."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_poolgrad.engines import ONNXRUNTIME, Engine
from onnx_poolgrad.errors import GeometryError, ModelError, UnsupportedError
from onnx_poolgrad.graph import known_values, traits
from onnx_poolgrad.graph.facts import Fact, fact_of, is_float, listed_dims
from onnx_poolgrad.graph.names import name_provisionally
from onnx_poolgrad.graph.nodes import attributes, detach, dtype_of, rank_of, transposition
from onnx_poolgrad.graph.shape_inference import ONNX_FAULTS, assume, declare, find_schema, infer_node

Operand = Any
"""A value, None for an absent input, a NumPy array, a Python number, a Size, or a list of the last two."""

TO_CHANNELS_FIRST = "onnx_poolgrad.to_channels_first"
_CONSTANTS = "onnx_poolgrad.constants"

# On known integers these are worked out without making a node, as most of what rules write is that.
_SIZE_ARITHMETIC = {"Add", "Concat", "Gather", "Max", "Min", "Mul", "Range", "Reshape", "Sub", "Unsqueeze"}


class Builder:
    """Collects nodes: `b.Mul(x, 0.5)`, `b.Reshape(x, [n * c, -1])`, `b.op("Convolution", ..., domain=...)`.

    A Python number takes the type of the inputs that the operator ties it to. Arithmetic on small constants
    and known sizes is done at once, so code written for run-time sizes gives constants for static ones.
    Attributes that are None are left out.
    """

    def __init__(
        self, opset: int, scope: str = "", engine: Engine = ONNXRUNTIME, graph: ir.Graph | None = None
    ) -> None:
        """Given the `graph` that will get the nodes, it uses the constants that are already there."""
        self.opset = opset
        self.engine = engine
        self._graph = graph
        self.scope = scope
        self.nodes: list[ir.Node] = []
        self._constants: dict[tuple[Any, ...], ir.Value] = {}
        self._shapes: dict[ir.Value, ir.Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[:1].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.op, op_type)

    def op(self, op_type: str, *inputs: Operand, domain: str = "", **attributes: Any) -> ir.Value:
        """Adds a node with one output."""
        if op_type in _SIZE_ARITHMETIC and not domain and (arrays := _known_integers(inputs)):
            given = {name: value for name, value in attributes.items() if value is not None}
            if (folded := known_values.evaluate(op_type, given, arrays)) is not None:
                return self.constant(folded)
        (output,) = self.multi(op_type, *inputs, outputs=1, domain=domain, **attributes)
        known = known_values.constant(output)
        if known is None or op_type == "Constant":
            return output
        detach(self.nodes.pop())
        return self.constant(known)

    def multi(
        self, op_type: str, *inputs: Operand, outputs: int, domain: str = "", **attributes: Any
    ) -> tuple[ir.Value, ...]:
        """Adds a node with several outputs."""
        schema = None if domain else find_schema(op_type, self.opset)
        if schema is None and not domain:
            raise UnsupportedError(f"it needs {op_type}, which opset {self.opset} does not have")
        given = [_attribute(name, value) for name, value in attributes.items() if value is not None]
        for attribute in given:
            if schema is not None and attribute.name not in _signature(schema)[1]:
                raise UnsupportedError(
                    f"it needs {op_type} with {attribute.name}, which opset {self.opset} does not have"
                )
        node = ir.Node(domain, op_type, self._operands(inputs, schema), given, num_outputs=outputs)
        name_provisionally(node, self.scope)
        for output in node.outputs:
            declare(output, Fact())
        try:
            infer_node(node, self.opset)
        except GeometryError:
            raise
        except ONNX_FAULTS as fault:
            raise ModelError(f"its inputs do not fit {op_type} at opset {self.opset}: {fault}") from fault
        self.nodes.append(node)
        return tuple(node.outputs)

    def copy(self, node: ir.Node, *inputs: Operand, **changes: Any) -> tuple[ir.Value, ...]:
        """Adds a node like this one, with other inputs and perhaps some other attributes."""
        settings = attributes(node) | changes
        return self.multi(node.op_type, *inputs, outputs=len(node.outputs), domain=node.domain, **settings)

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        """A constant. Without a type, Python ints give int64 and floats float32."""
        array = np.asarray(data)
        if dtype is not None:
            array = array.astype(dtype.numpy())
        elif not isinstance(data, np.ndarray | np.generic) and array.dtype.kind != "b":
            array = array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            pool = {} if self._graph is None else self._graph.meta.setdefault(_CONSTANTS, {})
            if key not in pool or pool[key].graph is not self._graph:
                pool[key] = self.op("Constant", value=ir.Tensor(array))
            self._constants[key] = pool[key]
        return self._constants[key]

    def constant_like(self, data: Any, like: ir.Value) -> ir.Value:
        """A constant of another value's type."""
        if like.dtype is not None:
            return self.constant(data, like.dtype)
        return self.CastLike(self.constant(data, ir.DataType.DOUBLE), like)

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return x if x.dtype == dtype else self.Cast(x, to=int(dtype))

    def cast_like(self, x: ir.Value, like: ir.Value) -> ir.Value:
        return self.CastLike(x, like) if like.dtype is None else self.cast(x, like.dtype)

    def zeros(self, shape: Operand, like: ir.Value) -> ir.Value:
        return self.Expand(self.constant_like(0, like), shape)

    def shape(self, x: ir.Value) -> ir.Value:
        """X's whole shape as a vector."""
        if x not in self._shapes:
            # Asking the source leaves a Transpose that serves nothing else unread.
            found = transposition(x)
            self._shapes[x] = self.Shape(x) if found is None else self.Gather(self.shape(found[0]), found[1])
        return self._shapes[x]

    def size(self, x: ir.Value, axis: int) -> Size:
        if x.shape is not None and isinstance(known := x.shape[axis], int):
            return known
        return RunTimeSize(self, self.Gather(self.shape(x), [axis]))

    def sizes(self, x: ir.Value, rank: int | None = None) -> list[Size]:
        """X's sizes: ints where they are static. Give `rank` if X's may be unknown."""
        return [self.size(x, axis) for axis in range(rank_of(x) if rank is None else rank)]

    def unpack(self, vector: ir.Value, length: int) -> list[Size]:
        """The items of an int64 vector, such as an x_shape."""
        known = listed_dims(vector) or [None] * length
        if len(known) != length:
            raise GeometryError(f"{vector.name!r} holds {len(known)} sizes, expected {length}")
        return [
            item if isinstance(item, int) else RunTimeSize(self, self.Gather(vector, [index]))
            for index, item in enumerate(known)
        ]

    def as_size(self, item: ir.Value) -> Size:
        return self.unpack(self.Reshape(self.cast(item, ir.DataType.INT64), [1]), 1)[0]

    def vector(self, sizes: Sequence[Size]) -> ir.Value:
        if not any(isinstance(size, RunTimeSize) for size in sizes):
            return self.constant(list(sizes), ir.DataType.INT64)
        parts = [size.value if isinstance(size, RunTimeSize) else self.vector([size]) for size in sizes]
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=0)

    def scalar(self, size: Size, like: ir.Value | None = None) -> ir.Value:
        """A size as a tensor of rank 0, in another value's type if one is given."""
        value = self.Squeeze(size.value, [0]) if isinstance(size, RunTimeSize) else self.constant(size)
        return value if like is None else self.cast_like(value, like)

    def arange(self, stop: Size) -> ir.Value:
        return self.Range(0, self.scalar(stop), 1)

    def maximum(self, a: Size, b: Size) -> Size:
        return _size_of(self, self.Max(self.vector([a]), self.vector([b])))

    def minimum(self, a: Size, b: Size) -> Size:
        return _size_of(self, self.Min(self.vector([a]), self.vector([b])))

    def reshape(self, x: ir.Value, shape: Sequence[Size] | ir.Value) -> ir.Value:
        """Reshape, in which 0 means an empty axis unless the shape also has a -1."""
        literal = self.opset >= 14 and (isinstance(shape, ir.Value) or -1 not in shape)
        target = shape if isinstance(shape, ir.Value) else self.vector(shape)
        known = known_values.contents(target)
        if known is not None and None not in known and known.tolist() == fact_of(x).dims:
            return x
        may_be_empty = known is None or not all(isinstance(size, int) and size for size in known.tolist())
        return self.Reshape(x, target, allowzero=1 if literal and may_be_empty else None)

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        """Transpose, merged with one before it."""
        if (found := transposition(x)) is not None:
            x, order = found[0], [found[1][axis] for axis in order]
        return x if list(order) == sorted(order) else self.Transpose(x, perm=list(order))

    def channels_last(self, x: ir.Value) -> ir.Value:
        return self.transpose(x, [0, *range(2, rank_of(x)), 1])

    def channels_first(self, x: ir.Value) -> ir.Value:
        first = self.transpose(x, [0, rank_of(x) - 1, *range(1, rank_of(x) - 1)])
        first.meta[TO_CHANNELS_FIRST] = True
        return first

    def absent(self, like: ir.Value) -> ir.Value:
        """What one of our operators takes for an input that it is not given."""
        return self.constant_like([], like)

    def reduce(self, op_type: str, x: ir.Value, axes: Sequence[int], keepdims: bool = False) -> ir.Value:
        """ReduceSum and its kin, whose axes became an input at different opsets. No axes, no change."""
        if not axes:
            return x
        if op_type == "ReduceSum" or self.opset >= 18:
            return self.op(op_type, x, list(axes), keepdims=int(keepdims))
        return self.op(op_type, x, axes=list(axes), keepdims=int(keepdims))

    def shaped_like(self, value: ir.Value, like: ir.Value) -> ir.Value:
        """Records that `value` has the type and shape of `like`, where inference cannot see it."""
        assume(value, fact_of(like))
        return value

    def accumulator_type(self, x: ir.Value) -> ir.DataType:
        """The type in which to sum X: float32 for the half types."""
        return ir.DataType.DOUBLE if dtype_of(x) == ir.DataType.DOUBLE else ir.DataType.FLOAT

    def widened(self, x: ir.Value) -> ir.Value:
        return self.cast(x, self.accumulator_type(x))

    def _operands(
        self, inputs: Sequence[Operand], schema: onnx.defs.OpSchema | None
    ) -> list[ir.Value | None]:
        formals = _signature(schema)[0] if schema else []
        ties = [formals[min(index, len(formals) - 1)] if formals else None for index in range(len(inputs))]
        models = {tie: x for tie, x in zip(ties, inputs, strict=True) if tie and isinstance(x, ir.Value)}
        values = [self._operand(x, models.get(tie or "")) for tie, x in zip(ties, inputs, strict=True)]
        while values and values[-1] is None:
            values.pop()
        return values

    def _operand(self, operand: Operand, like: ir.Value | None) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, RunTimeSize):
            return self.scalar(operand, like)
        if isinstance(operand, list | tuple) and any(isinstance(item, RunTimeSize) for item in operand):
            return self.vector(operand) if like is None else self.cast_like(self.vector(operand), like)
        return self.constant(operand) if like is None else self.constant_like(operand, like)


class WeightKeepingBuilder(Builder):
    """Folds nothing that reads a float tensor, since a gradient may yet have to reach it."""

    def op(self, op_type: str, *inputs: Operand, domain: str = "", **attributes: Any) -> ir.Value:
        if op_type in traits.SHAPE_ONLY or not any(isinstance(x, ir.Value) and is_float(x) for x in inputs):
            return super().op(op_type, *inputs, domain=domain, **attributes)
        return self.multi(op_type, *inputs, outputs=1, domain=domain, **attributes)[0]


class RunTimeSize:
    """An integer known only when the graph runs. Python's arithmetic on it adds nodes."""

    def __init__(self, builder: Builder, value: ir.Value) -> None:
        self._builder = builder
        self.value = value
        """An int64 vector of one item."""

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else self._apply("Add", self, other)

    def __sub__(self, other: Size) -> Size:
        return self if other == 0 else self._apply("Sub", self, other)

    def __rsub__(self, other: Size) -> Size:
        return self._apply("Sub", other, self)

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else self._apply("Mul", self, other)

    def __mod__(self, other: Size) -> Size:
        return 0 if other == 1 else self._apply("Mod", self, other)

    def __floordiv__(self, other: Size) -> Size:
        # ONNX's Div rounds towards zero, Python's // down.
        return self if other == 1 else self._apply("Div", self - self % other, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return self._apply("Div", other - self._apply("Mod", other, self), self)

    def __neg__(self) -> Size:
        return 0 - self

    def __bool__(self) -> bool:
        raise TypeError("a run-time size has no truth value while the graph is being built")

    __radd__ = __add__
    __rmul__ = __mul__

    def _apply(self, op_type: str, a: Size, b: Size) -> Size:
        builder = self._builder
        return _size_of(builder, builder.op(op_type, builder.vector([a]), builder.vector([b])))


Size = int | RunTimeSize


def product(sizes: Sequence[Size]) -> Size:
    return math.prod(sizes)


def _size_of(builder: Builder, value: ir.Value) -> Size:
    known = known_values.constant(value)
    return RunTimeSize(builder, value) if known is None else int(known.item())


@functools.cache
def _signature(schema: onnx.defs.OpSchema) -> tuple[list[str], set[str]]:
    """The inputs' type names and the attributes' names, which onnx copies out at every access."""
    return [formal.type_str for formal in schema.inputs], set(schema.attributes)


def _known_integers(operands: Sequence[Operand]) -> list[known_values.Array] | None:
    arrays = []
    for operand in operands:
        if isinstance(operand, ir.Value):
            array = known_values.constant(operand)
        else:
            items = operand if isinstance(operand, list) else [operand]
            array = np.array(operand, np.int64) if all(type(item) is int for item in items) else None
        if array is None or array.dtype != np.int64:
            return None
        arrays.append(array)
    return arrays


def _attribute(name: str, value: Any) -> ir.Attr:
    if type(value) is ir.Tensor:  # The general conversion tries many slow protocol checks first.
        return ir.AttrTensor(name, value)
    if isinstance(value, list | tuple | range) and all(isinstance(item, int | np.integer) for item in value):
        return ir.AttrInt64s(name, [int(item) for item in value])
    if isinstance(value, int | np.integer):
        return ir.AttrInt64(name, int(value))
    return ir.convenience.convert_attribute(name, value)
