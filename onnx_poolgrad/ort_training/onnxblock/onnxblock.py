"""The outermost blocks, which finish a model."""

from __future__ import annotations

from typing import Any, TypeVar

import onnx

from onnx_poolgrad.io.checkpoints.schema import Tensors
from onnx_poolgrad.io.models import load_model, to_proto
from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.ort_training.graphs import Parameters, make_graphs
from onnx_poolgrad.ort_training.onnxblock._graph_utils import names_of, register_graph_outputs
from onnx_poolgrad.ort_training.onnxblock.blocks import Block

Built = TypeVar("Built")


class ForwardBlock(Block):
    """What its `build` returns becomes the model's outputs."""

    _forward: onnx.ModelProto | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = super().__call__(*args, **kwargs)
        register_graph_outputs(self.base, results)
        self._forward = self.infer_shapes_on_base()
        return results

    def to_model_proto(self) -> onnx.ModelProto:
        return _built(self._forward)


class TrainingBlock(Block):
    """Its `build` returns the loss, and perhaps more outputs after it."""

    def __init__(self) -> None:
        super().__init__()
        self._is_trained: dict[str, bool] = {}
        self._models: tuple[onnx.ModelProto, onnx.ModelProto] | None = None
        self._parameters: Parameters | None = None

    def requires_grad(self, argument_name: str, value: bool = True) -> None:
        """Makes an initializer a parameter, trained or frozen. Those that are never named stay constants."""
        self._is_trained[argument_name] = bool(value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = super().__call__(*args, **kwargs)
        trained = {name for name, is_trained in self._is_trained.items() if is_trained}
        graphs = make_graphs(
            load_model(self.base), names_of(results), trained, self._is_trained.keys() - trained
        )
        self._models = to_proto(graphs.training), to_proto(graphs.evaluation)
        self._parameters = (_protos(graphs.checkpoint.trained), _protos(graphs.checkpoint.frozen))
        self.base.CopyFrom(self._models[0])
        return results

    def parameters(self) -> Parameters:
        """The trained tensors, and the frozen ones."""
        return _built(self._parameters)

    def to_model_proto(self) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """The training model and the eval model."""
        return _built(self._models)


def _protos(tensors: Tensors) -> list[onnx.TensorProto]:
    return [onnx.numpy_helper.from_array(tensor.numpy(), name) for name, tensor in tensors.items()]


def _built(result: Built | None) -> Built:
    if result is None:
        raise ApiError("the block has built nothing yet; call it inside `with onnxblock.base(model):`")
    return result
