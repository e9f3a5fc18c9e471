"""Between checkpoints and TensorProtos."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnx_poolgrad.io.checkpoints.reading import read_checkpoint
from onnx_poolgrad.io.checkpoints.schema import Checkpoint
from onnx_poolgrad.io.checkpoints.writing import write_checkpoint
from onnx_poolgrad.io.files import AnyPath
from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.ort_training.graphs import Parameters


def save_checkpoint(
    parameters: Parameters, path_to_checkpoint: AnyPath, nominal_checkpoint: bool = False
) -> None:
    """`parameters` are the trained tensors and the frozen ones. A nominal checkpoint has only their names."""
    if parameters is None:
        raise ApiError("there are no parameters to save")
    trained, frozen = ({tensor.name: ir.tensor(tensor) for tensor in part} for part in parameters)
    write_checkpoint(Checkpoint(trained, frozen, is_nominal=nominal_checkpoint), path_to_checkpoint)


def load_checkpoint_to_model(path_to_checkpoint: AnyPath, model: onnx.ModelProto) -> None:
    """Gives the model's initializers the values of the parameters with their names."""
    checkpoint = read_checkpoint(path_to_checkpoint)
    values = checkpoint.trained | checkpoint.frozen
    pairs = [(old, values[old.name]) for old in model.graph.initializer if old.name in values]
    if not pairs:
        raise ApiError(f"the checkpoint {path_to_checkpoint} and the model share no weight")
    for old, new in pairs:
        if (old.data_type, tuple(old.dims)) != (new.dtype, new.shape.numpy()):
            raise ApiError(f"{old.name!r} has another type or shape in the checkpoint than in the model")
    for old, new in pairs:
        old.CopyFrom(onnx.numpy_helper.from_array(new.numpy(), old.name))
