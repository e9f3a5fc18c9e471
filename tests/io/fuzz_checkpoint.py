"""Feeds the checkpoint reader mutated files, of which only a FileError may come. See .ci/checks/."""

import sys
import tempfile
from pathlib import Path

import atheris
import onnx_ir  # noqa: F401  (before instrumenting, as it is not what is fuzzed)

with atheris.instrument_imports(
    include=["onnx_poolgrad.io.files", "onnx_poolgrad.io.checkpoints", "flatbuffers"]
):
    from onnx_poolgrad.errors import FileError
    from onnx_poolgrad.io.checkpoints.reading import parse_checkpoint

EXTERNAL_BYTES = 4096


def try_one(data, external):
    try:
        checkpoint = parse_checkpoint(data, external)
    except FileError:
        return
    for tensor in (*checkpoint.trained.values(), *checkpoint.frozen.values()):
        assert len(tensor.tobytes()) == tensor.nbytes <= max(len(data), EXTERNAL_BYTES)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        external = Path(folder, "checkpoint.data")
        external.write_bytes(bytes(EXTERNAL_BYTES))
        atheris.Setup(sys.argv, lambda data: try_one(data, external))
        atheris.Fuzz()
