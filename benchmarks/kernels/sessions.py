"""The contenders that run in onnxruntime: our kernels, our standard target, and stock MaxPool."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import DTypeLike
from onnx import ModelProto, NodeProto, helper, numpy_helper

import onnx_poolgrad as pg
from benchmarks.kernels.timing import Contender
from benchmarks.kernels.workloads import Array, Workload, allocate, as_channels_first, stored, stored_shape
from onnx_poolgrad.graph.domains import DOMAIN, DOMAIN_VERSION

OPSET, IR_VERSION = 21, 10

# The forward op, its second output, and the backward op.
OPS = {
    "max": ("MaxPoolWithPositions", "Positions", "MaxPoolGradFromPositions"),
    "average": (None, None, "AveragePoolGrad"),
    "adaptive_max": ("AdaptiveMaxPool", "Indices", "MaxPoolGradFromIndices"),
    "adaptive_average": ("AdaptiveAveragePool", None, "AdaptiveAveragePoolGrad"),
}
WINNER_TYPES: dict[str, DTypeLike] = {"Positions": np.uint8, "Indices": np.int64}


class BoundSession:
    """A session whose inputs and outputs are the given arrays, so that a run copies and allocates none."""

    def __init__(
        self, model: ModelProto, inputs: Mapping[str, Array], outputs: Mapping[str, Array], threads: int
    ) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # Long enough to last from one call to the next, as PyTorch's threads do, and no longer.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "2000")
        options.add_session_config_entry("onnx_poolgrad.threads", str(threads))
        options.register_custom_ops_library(pg.get_library_path())
        self._arrays = (inputs, outputs)  # the binding holds only their addresses
        self._session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self._binding = self._session.io_binding()
        for bind, arrays in ((self._binding.bind_input, inputs), (self._binding.bind_output, outputs)):
            for name, array in arrays.items():
                bind(name, "cpu", 0, _element_type(array), array.shape, array.ctypes.data)

    def __call__(self) -> None:
        self._session.run_with_iobinding(self._binding)


@dataclass(frozen=True)
class Sessions:
    """Makes a workload's contenders in one layout and type, from channels-first float32 `x` and `dy`."""

    workload: Workload
    x: Array
    dy: Array
    threads: int
    channels_last: bool = False
    dtype: DTypeLike = np.float32

    def backward(self, target: str = "custom") -> Contender:
        """The backward op alone, on the winners that our forward op found."""
        inputs = {"dY": self._stored(self.dy), **self._winners()}
        return self._contender([self._backward_node()], inputs, self._outputs("dX"), target)

    def backward_from_indices(self, indices: Array) -> Contender:
        node = self._node("MaxPoolGradFromIndices", ["dY", "Indices", "x_shape"], ["dX"], {})
        return self._contender([node], {"dY": self._stored(self.dy), "Indices": indices}, self._outputs("dX"))

    def backward_from_x(self) -> Contender:
        node = self._node("MaxPoolGrad", ["dY", "X"], ["dX"], self.workload.attributes)
        return self._contender([node], self._x_and_dy(), self._outputs("dX"))

    def forward(self) -> Contender:
        node = self._forward_node()
        return self._contender([node], {"X": self._stored(self.x)}, self._outputs(*node.output))

    def both(self) -> Contender:
        nodes = [self._forward_node(), self._backward_node()]
        return self._contender(nodes, self._x_and_dy(), self._outputs("dX", "Y"))

    def stock_both(self) -> Contender:
        """What stock onnxruntime offers for max pooling: MaxPool's indices, and a scatter."""
        nodes = [
            helper.make_node("MaxPool", ["X"], ["Y", "Indices"], **self.workload.attributes),
            helper.make_node("Constant", [], ["flat"], value_ints=[-1]),
            helper.make_node("Constant", [], ["size"], value_ints=[math.prod(self.workload.x_shape)]),
            helper.make_node("ConstantOfShape", ["size"], ["zeros"]),
            helper.make_node("Reshape", ["Indices", "flat"], ["flat_indices"]),
            helper.make_node("Reshape", ["dY", "flat"], ["flat_dy"]),
            helper.make_node(
                "ScatterElements", ["zeros", "flat_indices", "flat_dy"], ["dX"], reduction="add"
            ),
        ]
        # dX stays flat, so that no Reshape has to copy it into the bound output.
        outputs = self._outputs("dX", "Y")
        bound = {**outputs, "dX": outputs["dX"].reshape(-1)}
        session = BoundSession(
            self._model(nodes, self._x_and_dy(), bound), self._x_and_dy(), bound, self.threads
        )
        return Contender(session, lambda: outputs["dX"])

    def _node(self, op: str, inputs: list[str], outputs: list[str], attributes: dict[str, Any]) -> NodeProto:
        return helper.make_node(
            op, inputs, outputs, domain=DOMAIN, channels_last=int(self.channels_last), **attributes
        )

    def _forward_node(self) -> NodeProto:
        op, winners, _ = OPS[self.workload.pool]
        assert op is not None
        return self._node(op, ["X"], ["Y", winners] if winners else ["Y"], self.workload.attributes)

    def _backward_node(self) -> NodeProto:
        _, winners, op = OPS[self.workload.pool]
        inputs = ["dY", winners, "x_shape"] if winners else ["dY", "x_shape"]
        return self._node(op, inputs, ["dX"], {} if self.workload.is_adaptive else self.workload.attributes)

    def _winners(self) -> dict[str, Array]:
        name = OPS[self.workload.pool][1]
        if name is None:
            return {}
        outputs = self._outputs("Y", name)
        self._run_once(self._forward_node(), {"X": self._stored(self.x)}, outputs)
        return {name: outputs[name]}

    def _run_once(self, node: NodeProto, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
        self._contender([node], inputs, outputs).call()

    def _stored(self, array: Array) -> Array:
        return stored(array, self.channels_last, self.dtype)

    def _x_and_dy(self) -> dict[str, Array]:
        return {"X": self._stored(self.x), "dY": self._stored(self.dy)}

    def _outputs(self, *names: str) -> dict[str, Array]:
        def shape(name: str) -> tuple[int, ...]:
            return stored_shape(
                self.workload.x_shape if name == "dX" else self.workload.y_shape, self.channels_last
            )

        return {name: allocate(shape(name), WINNER_TYPES.get(name, self.dtype)) for name in names}

    def _model(
        self, nodes: list[NodeProto], inputs: Mapping[str, Array], outputs: Mapping[str, Array]
    ) -> ModelProto:
        def declare(arrays: Mapping[str, Array]) -> list[Any]:
            return [
                helper.make_tensor_value_info(name, _element_type(a), a.shape) for name, a in arrays.items()
            ]

        x_shape = np.array(stored_shape(self.workload.x_shape, self.channels_last), np.int64)
        graph = helper.make_graph(nodes, self.workload.name, declare(inputs), declare(outputs))
        if any("x_shape" in node.input for node in nodes):
            graph.initializer.append(numpy_helper.from_array(x_shape, "x_shape"))
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, DOMAIN_VERSION)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)

    def _contender(
        self,
        nodes: list[NodeProto],
        inputs: dict[str, Array],
        outputs: dict[str, Array],
        target: str = "custom",
    ) -> Contender:
        """The first of `outputs` is the result."""
        model = self._model(nodes, inputs, outputs)
        if target != "custom":
            model = pg.rewrite(model, target=target)
        result = as_channels_first(next(iter(outputs.values())), self.channels_last)
        return Contender(BoundSession(model, inputs, outputs, self.threads), lambda: result)


def _element_type(array: Array) -> int:
    return int(helper.np_dtype_to_tensor_dtype(array.dtype))
