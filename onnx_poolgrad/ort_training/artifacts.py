"""Writes the files that training starts from."""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence
from pathlib import Path

import onnx

from onnx_poolgrad.io.models import load_model, save_model, to_proto
from onnx_poolgrad.io.safe_writing import check_writable
from onnx_poolgrad.ort_training import onnxblock
from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.ort_training.onnxblock.core import names_of

__all__ = ["LossType", "OptimType", "generate_artifacts"]

_AnyPath = str | bytes | os.PathLike[str]


class LossType(enum.Enum):
    """The blocks of `onnxblock.loss`, with their defaults."""

    MSELoss = 1
    CrossEntropyLoss = 2
    BCEWithLogitsLoss = 3
    L1Loss = 4


class OptimType(enum.Enum):
    """The blocks of `onnxblock.optim`, with their defaults."""

    AdamW = 1
    SGD = 2


def generate_artifacts(
    model: onnx.ModelProto | str | os.PathLike[str],
    requires_grad: Sequence[str] | None = None,
    frozen_params: Sequence[str] | None = None,
    loss: LossType | onnxblock.Block | None = None,
    optimizer: OptimType | onnxblock.Block | None = None,
    artifact_directory: _AnyPath | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: _AnyPath | None = None,
    additional_output_names: Sequence[str] | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: Sequence[str] | None = None,
) -> None:
    """Writes `training_model.onnx`, `eval_model.onnx`, `checkpoint` and `optimizer_model.onnx`.

    The loss block gets `loss_input_names`, by default all the model's outputs. Without one, the first of
    them is the loss. Without an optimizer there is no optimizer model.
    """
    if ort_format:
        raise ApiError("ort_format is not supported: only onnxruntime-training could train from such files")
    if custom_op_library is not None:
        onnxblock.custom_op_library(custom_op_library)
    trained, frozen = names_of(requires_grad or ()), names_of(frozen_params or ())
    if both := sorted(set(trained) & set(frozen)):
        raise ApiError(f"{both[0]!r} is in both requires_grad and frozen_params")
    loss_block = _block("loss", loss, LossType, onnxblock.loss) or onnxblock.blocks.PassThrough()
    optimizer_block = _block("optimizer", optimizer, OptimType, onnxblock.optim)
    folder = Path(os.fsdecode(artifact_directory or "."))
    check_writable(folder / f"{prefix}training_model.onnx")

    forward = model if isinstance(model, onnx.ModelProto) else to_proto(load_model(model))
    block = _WithLoss(loss_block, names_of(additional_output_names or ()))
    for name in (*trained, *frozen):
        block.requires_grad(name, name not in frozen)
    with onnxblock.base(forward):
        block(*names_of(loss_input_names or [output.name for output in forward.graph.output]))
    models = dict(zip(("training", "eval"), block.to_model_proto(), strict=True))
    if optimizer_block is not None:
        opset = next(entry.version for entry in models["training"].opset_import if not entry.domain)
        with onnxblock.empty_base(opset) as built:
            optimizer_block(block.parameters())
        models["optimizer"] = built.model

    for kind, proto in models.items():
        save_model(load_model(proto), folder / f"{prefix}{kind}_model.onnx")
    onnxblock.save_checkpoint(block.parameters(), folder / f"{prefix}checkpoint")
    if nominal_checkpoint:
        onnxblock.save_checkpoint(block.parameters(), folder / f"{prefix}nominal_checkpoint", True)


class _WithLoss(onnxblock.TrainingBlock):
    def __init__(self, loss: onnxblock.Block, shown: Sequence[str]) -> None:
        super().__init__()
        self._loss = loss
        self._shown = shown

    def build(self, *predictions: str) -> tuple[str, ...]:
        return (*names_of(self._loss(*predictions)), *self._shown)


def _block(what: str, given: object, kinds: type[enum.Enum], home: object) -> onnxblock.Block | None:
    block = getattr(home, given.name)() if isinstance(given, kinds) else given
    if block is None or isinstance(block, onnxblock.Block):
        return block
    raise ApiError(f"the {what} is {given!r}, expected a {kinds.__name__} or a Block of this package")
