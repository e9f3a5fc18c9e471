"""The model under construction, and what every block has."""

from __future__ import annotations

import abc
import contextlib
import contextvars
import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import onnx

from onnx_poolgrad.ort_training.errors import ApiError

_OPSET, _IR_VERSION = 21, 10  # the newest that onnxruntime-training 1.19 knows
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Draft:
    model: onnx.ModelProto


_draft: contextvars.ContextVar[Draft | None] = contextvars.ContextVar("draft", default=None)


@contextlib.contextmanager
def base(model: onnx.ModelProto, model_path: str | None = None) -> Iterator[Draft]:
    """Blocks that are called inside add to a copy of this model. Any size will do without `model_path`."""
    if not isinstance(model, onnx.ModelProto):
        raise ApiError(f"the base is {type(model).__name__}, expected an onnx.ModelProto")
    if _draft.get() is not None:
        raise ApiError("another model is being built: onnxblock.base does not nest")
    token = _draft.set(draft := Draft(copy.deepcopy(model)))
    try:
        yield draft
    finally:
        _draft.reset(token)


def empty_base(opset_version: int | None = None) -> contextlib.AbstractContextManager[Draft]:
    """`base`, on a model that has nothing yet."""
    opsets = [onnx.helper.make_opsetid("", opset_version or _OPSET)]
    graph = onnx.helper.make_graph([], "graph", [], [])
    return base(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION))


def custom_op_library(custom_op_library_path: object) -> NoReturn:
    raise ApiError(
        "custom_op_library is not supported: write the operator as a function in the model, "
        "and give it a rule with onnx_poolgrad.register_gradient if it needs one"
    )


class Block(abc.ABC):
    """A subclass's `build` adds to the model `self.base`, and returns the names of its results."""

    base: onnx.ModelProto

    def __init__(self, temp_file_name: str = "temp.onnx") -> None:  # noqa: B027
        """No such file is needed here."""

    @abc.abstractmethod
    def build(self, *args: Any, **kwargs: Any) -> Any: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (draft := _draft.get()) is None:
            raise ApiError("a block must be called inside `with onnxblock.base(model):`")
        self.base = draft.model
        return self.build(*args, **kwargs)

    def infer_shapes_on_base(self) -> onnx.ModelProto:
        """A copy of the model, with the types and shapes of its inner tensors."""
        return onnx.shape_inference.infer_shapes(self.base)


def names_of(given: str | Iterable[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise ApiError(f"expected the names of tensors, got {given!r}")
    return names


def fresh_name(stem: str) -> str:
    """Scripts find a block's weights by this pattern."""
    return f"onnx::{stem}::{next(_numbers)}"


def add_node(model: onnx.ModelProto, op_type: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
    output = fresh_name(f"{op_type.lower()}_output")
    model.graph.node.append(
        onnx.helper.make_node(op_type, inputs, [output], fresh_name(op_type), domain=domain, **attributes)
    )
    if domain and all(entry.domain != domain for entry in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid(domain, 2 if domain == "ai.onnx.ml" else 1))
    return output


def add_tensor(model: onnx.ModelProto, stem: str, data: Any) -> str:
    """A float32 initializer."""
    tensor = onnx.numpy_helper.from_array(np.asarray(data, np.float32), fresh_name(stem))
    model.graph.initializer.append(tensor)
    return tensor.name


def description(model: onnx.ModelProto, name: str) -> onnx.ValueInfoProto:
    """A copy of a tensor's type and shape."""

    def candidates() -> Iterator[onnx.ValueInfoProto]:
        yield from (*model.graph.input, *model.graph.output)
        yield from onnx.shape_inference.infer_shapes(model).graph.value_info

    if (found := next((value for value in candidates() if value.name == name), None)) is None:
        raise ApiError(f"the model has no tensor {name!r}, or does not tell its type")
    return copy.deepcopy(found)


def has_tensor(model: onnx.ModelProto, name: str) -> bool:
    given = {value.name for value in model.graph.input} | {tensor.name for tensor in model.graph.initializer}
    return name in given or any(name in node.output for node in model.graph.node)
