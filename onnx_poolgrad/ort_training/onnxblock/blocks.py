"""Small blocks to build a loss or a head from. Each takes and returns the names of tensors."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import onnx

from onnx_poolgrad.ort_training.onnxblock._graph_utils import (
    add_node,
    add_tensor,
    description,
    generate_graph_name,
)
from onnx_poolgrad.ort_training.onnxblock.model_accessor import present_model

__all__ = [
    *("Abs", "Add", "Block", "Cast", "Clip", "Constant", "Div", "InputLike", "LabelEncoder", "Linear", "Log"),
    *("Mul", "Neg", "PassThrough", "Pow", "ReduceAllL2", "ReduceMean", "ReduceSum", "SequenceConstruct"),
    *("Sigmoid", "Sub"),
]


class Block(abc.ABC):
    """A subclass's `build` adds to the model `self.base`, and returns the names of its results."""

    base: onnx.ModelProto

    def __init__(self, temp_file_name: str = "temp.onnx") -> None:  # noqa: B027
        """No such file is needed here."""

    @abc.abstractmethod
    def build(self, *args: Any, **kwargs: Any) -> Any: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.base = present_model()
        return self.build(*args, **kwargs)

    def infer_shapes_on_base(self) -> onnx.ModelProto:
        """A copy of the model, with the types and shapes of its inner tensors."""
        return onnx.shape_inference.infer_shapes(self.base)


class _Operator(Block):
    """One node of a standard operator."""

    _op_type: str

    def __init_subclass__(cls, op_type: str = "") -> None:
        if op_type:
            cls._op_type = op_type

    def __init__(self, **attributes: Any) -> None:
        self._attributes = attributes

    def build(self, *inputs: str) -> str:
        return add_node(self.base, self._op_type, *inputs, **self._attributes)


class _UnaryOp(_Operator):
    """Scripts make blocks for other operators from this."""

    def __init__(self, op_name: str, **attributes: Any) -> None:
        super().__init__(**attributes)
        self._op_type = op_name


_BinaryOp = _UnaryOp


class Add(_Operator, op_type="Add"): ...


class Sub(_Operator, op_type="Sub"): ...


class Mul(_Operator, op_type="Mul"): ...


class Div(_Operator, op_type="Div"): ...


class Abs(_Operator, op_type="Abs"): ...


class Log(_Operator, op_type="Log"): ...


class Neg(_Operator, op_type="Neg"): ...


class Sigmoid(_Operator, op_type="Sigmoid"): ...


class SequenceConstruct(_Operator, op_type="SequenceConstruct"): ...


class ReduceMean(_Operator, op_type="ReduceMean"):
    def __init__(self, keepdims: bool = True) -> None:
        super().__init__(keepdims=int(keepdims))


class ReduceSum(_Operator, op_type="ReduceSum"):
    def __init__(self, keepdims: bool = True) -> None:
        super().__init__(keepdims=int(keepdims))


class Cast(_Operator, op_type="Cast"):
    def __init__(self, to: int) -> None:
        super().__init__(to=to)


@dataclass(eq=False)
class LabelEncoder(Block):
    default_float: float = 0.0
    default_int64: int = -1
    default_string: str = "_Unused"
    keys_floats: Sequence[float] | None = None
    keys_int64s: Sequence[int] | None = None
    keys_strings: Sequence[str] | None = None
    values_floats: Sequence[float] | None = None
    values_int64s: Sequence[int] | None = None
    values_strings: Sequence[str] | None = None

    def build(self, *inputs: str) -> str:
        attributes = {field.name: getattr(self, field.name) for field in fields(LabelEncoder)}
        return add_node(self.base, "LabelEncoder", *inputs, domain="ai.onnx.ml", **attributes)


class Pow(Block):
    def __init__(self, exponent: float) -> None:
        self._exponent = exponent

    def build(self, pow_input_name: str) -> str:
        return add_node(self.base, "Pow", pow_input_name, add_tensor(self.base, "exponent", [self._exponent]))


class Clip(Block):
    def __init__(self, clip_min: float | None = None, clip_max: float | None = None) -> None:
        self._limits = clip_min, clip_max

    def build(self, clip_input_name: str) -> str:
        limits = ["" if limit is None else add_tensor(self.base, "limit", limit) for limit in self._limits]
        return add_node(self.base, "Clip", clip_input_name, *limits)


class Constant(Block):
    """A float32 tensor of shape [1]."""

    def __init__(self, value_float: float) -> None:
        self._value = value_float

    def build(self) -> str:
        return add_tensor(self.base, "initializer", [self._value])


class ReduceAllL2(Block):
    """The norm of all its inputs' elements together."""

    def build(self, *inputs: str) -> str:
        squares = [add_node(self.base, "ReduceSumSquare", name, keepdims=0) for name in inputs]
        return add_node(self.base, "Sqrt", add_node(self.base, "Sum", *squares))


class PassThrough(Block):
    def build(self, *inputs: str) -> tuple[str, ...]:
        return inputs


class InputLike(Block):
    """A new input, with the type and shape of the tensor called `like`."""

    def __init__(self, like: str) -> None:
        self._like = like

    def build(self, input_name: str | None = None) -> str:
        added = description(self.base, self._like)
        added.name = input_name or generate_graph_name("input")
        self.base.graph.input.append(added)
        return added.name


class Linear(Block):
    """A Gemm whose weights come from `np.random.randn`, so that `np.random.seed` decides them."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, alpha: float = 1.0, beta: float = 1.0
    ) -> None:
        self._shapes = {"weight": [in_features, out_features]} | ({"bias": [out_features]} if bias else {})
        self._alpha, self._beta = float(alpha), float(beta)

    def build(self, linear_input_name: str) -> str:
        weights = [
            add_tensor(self.base, f"linear.{role}", np.random.randn(*shape))
            for role, shape in self._shapes.items()
        ]
        return add_node(self.base, "Gemm", linear_input_name, *weights, alpha=self._alpha, beta=self._beta)
