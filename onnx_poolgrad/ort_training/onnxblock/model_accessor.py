"""The model under construction."""

from __future__ import annotations

import contextlib
import contextvars
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

import onnx

from onnx_poolgrad.ort_training.errors import ApiError

_OPSET, _IR_VERSION = 21, 10  # the newest that onnxruntime-training 1.19 knows


@dataclass(frozen=True)
class ModelAccessor:
    model: onnx.ModelProto


_accessor: contextvars.ContextVar[ModelAccessor | None] = contextvars.ContextVar("accessor", default=None)


def base(
    model: onnx.ModelProto, model_path: str | None = None
) -> contextlib.AbstractContextManager[ModelAccessor]:
    """Blocks that are called inside add to a copy of this model. Any size will do without `model_path`."""
    if not isinstance(model, onnx.ModelProto):
        raise ApiError(f"the base is {type(model).__name__}, expected an onnx.ModelProto")
    return building(copy.deepcopy(model))


@contextlib.contextmanager
def building(model: onnx.ModelProto) -> Iterator[ModelAccessor]:
    """`base`, on the model itself."""
    if _accessor.get() is not None:
        raise ApiError("another model is being built: onnxblock.base does not nest")
    token = _accessor.set(accessor := ModelAccessor(model))
    try:
        yield accessor
    finally:
        _accessor.reset(token)


def present_model() -> onnx.ModelProto:
    if (accessor := _accessor.get()) is None:
        raise ApiError("a block must be called inside `with onnxblock.base(model):`")
    return accessor.model


def empty_base(opset_version: int | None = None) -> contextlib.AbstractContextManager[ModelAccessor]:
    """`base`, on a model that has nothing yet."""
    opsets = [onnx.helper.make_opsetid("", opset_version or _OPSET)]
    graph = onnx.helper.make_graph([], "graph", [], [])
    return base(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION))


def custom_op_library(custom_op_library_path: object) -> NoReturn:
    raise ApiError(
        "custom_op_library is not supported: write the operator as a function in the model, "
        "and give it a rule with onnx_poolgrad.register_gradient if it needs one"
    )


def __getattr__(name: str) -> ModelAccessor | None:
    if name != "_GLOBAL_ACCESSOR":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _accessor.get()
