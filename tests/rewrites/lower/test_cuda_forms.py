"""The forms for what the CUDA provider lacks or gets wrong, run on the CPU provider."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnx_poolgrad as pg
from tests.support.convolutions import random_convolutions
from tests.support.forward_pools import random_forward_cases
from tests.support.graphs import parse
from tests.support.pooling import assert_close, random_cases
from tests.support.sessions import run_model

pytestmark = pytest.mark.filterwarnings("ignore:.*now pools as ONNX describes")


def for_cuda(model):
    """Also checks that cuDNN can take each window as it is."""
    result = pg.rewrite(model, engine="cuda")
    for node in result.graph.node:
        if node.op_type in ("AveragePool", "ConvTranspose"):
            given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            pads = given.get("pads", [])
            assert pads[: len(pads) // 2] == pads[len(pads) // 2 :], node
            assert "output_shape" not in given, node
            if node.op_type == "AveragePool":
                assert set(given.get("dilations", [1])) == {1}, node
            else:
                assert not given.get("auto_pad", b"").startswith(b"SAME"), node
    return result


def test_convolutions():
    for model, feeds in random_convolutions(40):
        assert_close(
            run_model(for_cuda(model), feeds)["y"], run_model(model, feeds)["y"], model.graph.node[0]
        )


@pytest.mark.parametrize("size", ["4, 5", "h, w"])
@pytest.mark.parametrize(
    "padding",
    [
        'auto_pad = "SAME_UPPER"',
        'auto_pad = "SAME_LOWER"',
        'auto_pad = "SAME_LOWER", dilations = [2, 2]',
        'auto_pad = "VALID"',
        "output_shape = [8, 13]",
        'output_shape = [6, 14], auto_pad = "SAME_UPPER"',
        "output_shape = [9, 15]",
        "output_shape = [9, 12], output_padding = [1, 0]",
    ],
)
def test_a_transposed_convolution_that_works_out_its_pads(padding, size):
    model = parse(
        f"""g (float[1, 2, {size}] x, float[2, 3, 3, 2] k, float[3] bias) => (float[1, 3, ?, ?] y)
        {{ y = ConvTranspose <strides = [2, 3], {padding}> (x, k, bias) }}"""
    )
    rng, shapes = np.random.default_rng(0), {"x": (1, 2, 4, 5), "k": (2, 3, 3, 2), "bias": 3}
    feeds = {name: rng.integers(-3, 4, shape).astype(np.float32) for name, shape in shapes.items()}
    np.testing.assert_array_equal(run_model(for_cuda(model), feeds)["y"], run_model(model, feeds)["y"])


def test_the_gradient_of_a_strided_convolution_needs_no_crop():
    net = parse(
        """g (float[n, 1, 8, 8] x, float[1, 1, 3, 3] w) => (float[n, 1, 4, 4] y)
        { y = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, w) }"""
    )
    step = for_cuda(pg.export_training_graph(net, loss="none", wrt="x", engine="cuda"))
    kinds = {node.op_type for node in step.graph.node}
    assert "ConvTranspose" in kinds and not kinds & {"Pad", "Slice"}


def test_pools():
    for case in random_forward_cases(60):
        assert_close(list(run_model(for_cuda(case.model), case.feeds).values()), case.expected(), case)
    for case in random_cases("AveragePoolGrad", 20, dtypes=(np.float32,)):
        feeds = case.feeds()
        assert_close(list(run_model(for_cuda(case.model()), feeds).values()), case.expected(feeds), case)


def test_an_average_whose_last_window_overhangs_is_spelled_out():
    for size, is_kept in ((6, True), (7, False), ("n", False)):
        text = f"""g (float[1, 1, {size}] x) => (float[1, 1, ?] y)
        {{ y = AveragePool <kernel_shape = [2], strides = [2], ceil_mode = 1> (x) }}"""
        assert ("AveragePool" in {node.op_type for node in for_cuda(parse(text)).graph.node}) == is_kept


def scatter(op, reduction, dtype, shapes):
    """Its inputs and its output are of a type that NumPy and the CPU provider both have."""
    outer = {ml_dtypes.bfloat16: np.float32}.get(dtype, dtype)
    inner, name = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), np.dtype(outer).name
    code, name = (
        helper.np_dtype_to_tensor_dtype(np.dtype(outer)),
        {"float32": "float", "float64": "double"}.get(name, name),
    )
    x, at, u = (list(shape) for shape in shapes)
    text = f"""g ({name}{x} x, int64{at} at, {name}{u} u) => ({name}{x} y) {{
        a = Cast <to = {inner}> (x)  b = Cast <to = {inner}> (u)
        c = {op} <reduction = "{reduction}"> (a, at, b)  y = Cast <to = {code}> (c)
    }}"""
    return parse(text, opset=18), outer


@pytest.mark.parametrize("op", ["ScatterElements", "ScatterND"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64, np.int8, np.int32, np.int64])
def test_scatters(op, dtype):
    rng, is_nd = np.random.default_rng(0), op == "ScatterND"
    shapes = [(3, 3, 2), (2, 4, 2), (2, 4, 2)] if is_nd else [(3, 4), (6, 4), (6, 4)]
    for reduction, combine in {
        "add": np.add,
        "max": np.maximum,
        "min": np.minimum,
        "mul": np.multiply,
    }.items():
        model, outer = scatter(op, reduction, dtype, shapes)
        x, at, u = (rng.integers(-3, 3, shape) for shape in shapes)
        if dtype == np.int64:
            if reduction == "mul":
                with pytest.raises(pg.UnsupportedError, match="multiplies 64-bit integers"):
                    for_cuda(model)
                continue
            x, u = (array * 2**57 + rng.integers(-9, 9, array.shape) for array in (x, u))
        expected = x.copy()
        combine.at(expected, (at[..., 0], at[..., 1]) if is_nd else (at, np.arange(4)), u)

        graph = onnx.shape_inference.infer_shapes(result := for_cuda(model)).graph
        types = {
            x.name: x.type.tensor_type.elem_type for x in itertools.chain(graph.value_info, graph.output)
        }
        found = {(node.op_type, types[node.output[0]]) for node in graph.node if "Scatter" in node.op_type}
        assert found in ({(op, TensorProto.FLOAT)}, {("ScatterElements", TensorProto.DOUBLE)})
        got = run_model(result, {"x": x.astype(outer), "at": at, "u": u.astype(outer)})["y"]
        np.testing.assert_array_equal(got, expected.astype(outer), err_msg=reduction)
