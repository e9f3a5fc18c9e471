"""Writes a checkpoint that onnxruntime-training 1.19 reads."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, BinaryIO

from onnx_poolgrad.io.checkpoints import flat, schema
from onnx_poolgrad.io.checkpoints.schema import Checkpoint, Tensors, data_file
from onnx_poolgrad.io.files import AnyPath, as_path
from onnx_poolgrad.io.models.external import write_tensor
from onnx_poolgrad.io.safe_writing import atomic_write

MOST_INLINE_BYTES = 1_800_000_000
"""Of tensors. A FlatBuffer ends at 2 GB."""

_ALIGNMENT = 16


def write_checkpoint(checkpoint: Checkpoint, path: AnyPath) -> None:
    moments = checkpoint.optimizer.moments.values() if checkpoint.optimizer else ()
    size = sum(t.nbytes for part in (checkpoint.trained, checkpoint.frozen, *moments) for t in part.values())
    is_large = size > MOST_INLINE_BYTES and not checkpoint.is_nominal
    with (
        atomic_write(path) as file,
        atomic_write(data_file(as_path(path))) if is_large else contextlib.nullcontext() as external,
    ):
        flat.write(schema.ROOT, _fields(checkpoint, external), schema.IDENTIFIER, file)


def _fields(checkpoint: Checkpoint, external: BinaryIO | None) -> dict[str, Any]:
    def tensors(part: Tensors) -> Iterator[dict[str, Any]]:
        for name, tensor in sorted(part.items()):
            dims, contents = tensor.shape.numpy(), dict[str, Any]()
            if checkpoint.is_nominal:
                dims, contents["raw"] = (), b""
            elif external is None:
                contents["raw"] = flat.Blob(tensor.nbytes, functools.partial(write_tensor, tensor))
            else:
                contents["external_offset"] = external.tell()
                write_tensor(tensor, external)
                external.write(bytes(-tensor.nbytes % _ALIGNMENT))
            yield {"name": name, "dims": dims, "type": int(tensor.dtype), **contents}

    module = {
        "trained": tensors(checkpoint.trained),
        "frozen": tensors(checkpoint.frozen),
        "is_nominal": checkpoint.is_nominal,
        "has_external_data": external is not None,
    }
    groups = []
    if state := checkpoint.optimizer:
        moments = [{"name": name, "value": tensors(each)} for name, each in state.moments.items()]
        groups = [
            {
                "name": schema.GROUP,
                "step": state.step,
                "rate": state.initial_learning_rate,
                "moments": moments,
            }
        ]
    properties = {
        field: [
            {"name": name, "value": x} for name, x in checkpoint.properties.items() if isinstance(x, kind)
        ]
        for field, kind in schema.PROPERTY_KINDS.items()
    }
    return {"version": schema.VERSION, "module": module, "optimizers": groups, "properties": properties}
