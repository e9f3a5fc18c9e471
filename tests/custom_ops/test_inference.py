"""What onnxruntime infers of our operators' outputs when the model declares nothing."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnx_poolgrad.graph.domains import DOMAIN, DOMAIN_VERSION
from onnx_poolgrad.operators.registry import SCHEMAS
from tests.support import native
from tests.support.pooling import OPS, Case, assert_close, random_cases

TYPE_NAMES = {"float32": "float", "float64": "double"}


def undeclared(model):
    for output in model.graph.output:
        output.ClearField("type")
    return model


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("op", OPS)
def test_inferred_outputs(op, symbolic):
    for case in random_cases(op, 24, seed=6):
        session = native.session(undeclared(case.model(symbolic)))
        feeds = case.feeds(symbolic)
        expected = case.expected(feeds)
        assert_close(native.run(session, feeds), expected, case)

        channel_axis = -1 if case.channels_last else 1
        spatial = slice(1, -1) if case.channels_last else slice(2, None)
        knows_sizes = "output_size" in case.attributes or ("X" in SCHEMAS[op].inputs and not symbolic)
        for output, array in zip(session.get_outputs(), expected, strict=True):
            assert output.type == f"tensor({TYPE_NAMES.get(array.dtype.name, array.dtype.name)})"
            assert len(output.shape) == array.ndim
            planes = ("N", "C") if symbolic else (array.shape[0], array.shape[channel_axis])
            assert (output.shape[0], output.shape[channel_axis]) == planes
            if knows_sizes:
                assert tuple(output.shape[spatial]) == array.shape[spatial], case
            else:
                assert not any(isinstance(size, int) for size in output.shape[spatial]), case


@pytest.mark.parametrize("shape", [None, [None] * 4, [None, 3, 9, "W"]], ids=str)
def test_partly_known_input(shape):
    case = Case("MaxPoolWithPositions", (2, 3, 9, 8), {"kernel_shape": [3, 3], "strides": [2, 2]})
    model = undeclared(case.model())
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("X", TensorProto.FLOAT, shape))
    feeds = case.feeds()
    assert_close(native.run(native.session(model), feeds), case.expected(feeds))


def test_unknown_sizes_of_two_nodes_are_not_taken_for_equal():
    """onnxruntime would give both results one buffer, or fold their shapes together."""
    nodes, inputs = [], [helper.make_tensor_value_info("dY", TensorProto.FLOAT, [1, 1, 2])]
    for name, source in (("a", "dY"), ("b", "a_twice"), ("c", "b_twice")):
        inputs.append(helper.make_tensor_value_info(f"{name}_shape", TensorProto.INT64, [3]))
        nodes.append(
            helper.make_node("AdaptiveAveragePoolGrad", [source, f"{name}_shape"], [name], domain=DOMAIN)
        )
        nodes.append(helper.make_node("Add", [name, name], [f"{name}_twice"]))
    graph = helper.make_graph(nodes, "chain", inputs, [helper.make_empty_tensor_value_info("c_twice")])
    imports = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, DOMAIN_VERSION)]
    session = native.session(helper.make_model(graph, opset_imports=imports, ir_version=10))
    feeds = {f"{name}_shape": np.array([1, 1, size]) for name, size in (("a", 4), ("b", 8), ("c", 16))}
    (result,) = session.run(None, {"dY": np.ones((1, 1, 2), np.float32), **feeds})
    assert result.tolist() == [[[1.0] * 16]]
