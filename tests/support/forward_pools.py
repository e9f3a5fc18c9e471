"""Seeded one-node models of the stock forward pools, corner cases included."""

import numpy as np
from onnx import helper

import onnx_poolgrad as pg
from tests.support.pooling import random_window


class ForwardCase:
    """A pool, and the shape of its Y as a second output: the optimiser folds that from shape inference."""

    def __init__(
        self, op_type, x_shape, attributes, opset=19, symbolic=False, dtype=np.float32, indices=False
    ):
        self._description = (op_type, x_shape, attributes, opset, symbolic, dtype, indices)
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        types = {"Y": element, "Indices": helper.TensorProto.INT64} if indices else {"Y": element}
        nodes = [
            helper.make_node(op_type, ["X"], list(types), "pool", **attributes),
            helper.make_node("Shape", ["Y"], ["y_shape"]),
        ]
        declared = ["N", x_shape[1], *"DHW"[: len(x_shape) - 2]] if symbolic else x_shape
        outputs = [
            helper.make_tensor_value_info(name, kind, [None] * len(x_shape)) for name, kind in types.items()
        ]
        outputs.append(helper.make_tensor_value_info("y_shape", helper.TensorProto.INT64, [len(x_shape)]))
        graph = helper.make_graph(
            nodes, "pool", [helper.make_tensor_value_info("X", element, declared)], outputs
        )
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
        self.feeds = {"X": (np.random.default_rng(0).integers(-8, 8, x_shape) / 2).astype(dtype)}

    def __repr__(self):
        return f"ForwardCase{self._description}"

    def expected(self):
        return pg.reference.evaluator(self.model).run(None, self.feeds)


def random_forward_cases(count, seed=0, opsets=(17, 19, 22), dtypes=(np.float32,)):
    rng = np.random.default_rng(seed)
    cases = []
    while len(cases) < count:
        op_type = str(rng.choice(["AveragePool", "AveragePool", "LpPool", "MaxPool", "MaxPool"]))
        opset, dtype = int(rng.choice(opsets)), dtypes[rng.integers(len(dtypes))]
        sizes, attributes = random_window(rng, int(rng.choice([1, 2, 2, 3])))
        if op_type != "MaxPool" and opset < 19 and "dilations" in attributes:
            continue
        if op_type == "LpPool" and opset < 18 and "ceil_mode" in attributes:
            continue
        indices = op_type == "MaxPool" and bool(rng.integers(2))
        own = {"AveragePool": "count_include_pad", "LpPool": "p", "MaxPool": "storage_order"}[op_type]
        if rng.integers(2) and (indices or op_type != "MaxPool"):
            attributes[own] = int(rng.choice([1, 3])) if own == "p" else 1
        # With 16 channels onnxruntime takes its blocked-layout kernels.
        x_shape = (2, int(rng.choice([3, 16])), *sizes)
        cases.append(ForwardCase(op_type, x_shape, attributes, opset, bool(rng.integers(2)), dtype, indices))
    return cases
