"""The outermost blocks, which finish a model."""

from __future__ import annotations

from typing import Any, TypeVar

import onnx

from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.ort_training.graphs import Graphs, Parameters, make_graphs
from onnx_poolgrad.ort_training.onnxblock.core import Block, description, names_of

Built = TypeVar("Built")


class ForwardBlock(Block):
    """What its `build` returns becomes the model's outputs."""

    _forward: onnx.ModelProto | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = super().__call__(*args, **kwargs)
        outputs = [description(self.base, name) for name in names_of(results)]
        del self.base.graph.output[:]
        self.base.graph.output.extend(outputs)
        self._forward = self.infer_shapes_on_base()
        return results

    def to_model_proto(self) -> onnx.ModelProto:
        return _built(self._forward)


class TrainingBlock(Block):
    """Its `build` returns the loss, and perhaps more outputs after it."""

    def __init__(self) -> None:
        super().__init__()
        self._is_trained: dict[str, bool] = {}
        self._graphs: Graphs | None = None

    def requires_grad(self, argument_name: str, value: bool = True) -> None:
        """Makes an initializer a parameter, trained or frozen. Those that are never named stay constants."""
        self._is_trained[argument_name] = bool(value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = super().__call__(*args, **kwargs)
        if not (outputs := names_of(results)):
            raise ApiError("the block returned no loss")
        trained = {name for name, is_trained in self._is_trained.items() if is_trained}
        self._graphs = make_graphs(self.base, outputs, trained, self._is_trained.keys() - trained)
        self.base.CopyFrom(self._graphs.training)
        return results

    def parameters(self) -> Parameters:
        """The trained tensors, and the frozen ones."""
        return _built(self._graphs).parameters

    def to_model_proto(self) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """The training model and the eval model."""
        graphs = _built(self._graphs)
        return graphs.training, graphs.evaluation


def _built(result: Built | None) -> Built:
    if result is None:
        raise ApiError("the block has built nothing yet; call it inside `with onnxblock.base(model):`")
    return result
