"""Where other implementations are known to go wrong, each of ours gives the right value."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import onnx_poolgrad as pg
from onnx_poolgrad.errors import GeometryError
from tests.support import native
from tests.support.known_faults import AVERAGE_FAULTS, MAX_FAULTS, NON_FINITE_MAX_FAULTS
from tests.support.pooling import assert_close
from tests.support.sessions import open_session
from tests.support.single_node import model_of


def on_reference(model, feeds):
    return pg.reference.evaluator(model).run(None, feeds)


def on_native(model, feeds):
    return native.run(native.session(model), feeds)


def on_standard(model, feeds):
    return open_session(pg.rewrite(model, target="standard"), library=False).run(None, feeds)


def each(faults):
    return pytest.mark.parametrize("fault", faults, ids=lambda fault: fault.name)


@pytest.mark.parametrize("run", [on_reference, on_native, on_standard])
@each(AVERAGE_FAULTS + MAX_FAULTS)
def test_gradient_is_right(fault, run):
    for symbolic in (False, True):
        assert_close(run(fault.case.model(symbolic), fault.feeds(symbolic)), [fault.dx])


@pytest.mark.parametrize("run", [on_reference, on_native])
@each(NON_FINITE_MAX_FAULTS)
def test_a_window_without_a_finite_maximum_has_a_winner(fault, run):
    assert_close(run(fault.case.model(), fault.feeds()), [fault.dx])


@each(AVERAGE_FAULTS)
def test_onnxruntime_trainings_node_is_right_with_symbolic_sizes(fault):
    nodes = [
        helper.make_node("AveragePool", ["X"], ["Y"], "pool", **fault.case.attributes),
        helper.make_node("AveragePoolGrad", ["dY"], ["dX"], "pool_Grad/0", **fault.case.attributes),
    ]
    feeds = {"X": np.zeros_like(fault.dx), **fault.inputs}
    dx = helper.make_tensor_value_info("dX", TensorProto.FLOAT, [f"size{i}" for i in range(fault.dx.ndim)])
    assert_close(on_reference(model_of(nodes, feeds, [dx]), feeds), [fault.dx])


@pytest.mark.parametrize("indices", [[-1, 3], [1, 4]])
def test_an_index_out_of_range_is_an_error(indices):
    feeds = {"dY": np.ones((1, 1, 2), np.float32), "Indices": np.array([[indices]])}
    node = helper.make_node("MaxPoolGrad", ["dY", "Indices"], ["dX"], kernel_shape=[2], strides=[2])
    model = model_of([node], feeds, [helper.make_tensor_value_info("dX", TensorProto.FLOAT, [1, 1, 4])])
    with pytest.raises(GeometryError, match=r"index (-1|4), expected 0 <= index < 4"):
        on_reference(model, feeds)
