"""The forms that keep a graph on a GPU, run on the CPU provider. `.ci/slow webgpu` runs them on WebGPU."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.errors import DataError
from onnx_poolgrad.io.models import load_model, to_proto
from onnx_poolgrad.rewrites.backends.catalogue import choose_backend
from onnx_poolgrad.rewrites.backends.retargeting import retarget
from tests.support.corpus import Case
from tests.support.device_graphs import GRAPHS, nodes_on_cpu, sequence_step
from tests.support.gradients import assert_gradients_match
from tests.support.graphs import parse
from tests.support.sessions import run_model


def retargeted(model, feeds, engine="webgpu"):
    """The outputs, and the operators left to the CPU."""
    editable = load_model(model)
    limits = retarget(
        editable, choose_backend("standard", engine), {name: array.shape for name, array in feeds.items()}
    )
    on_cpu = {node.op_type for node in nodes_on_cpu(editable, engine)}
    return run_model(to_proto(editable), limits.fitted(feeds)), on_cpu


@pytest.mark.parametrize("engine", ["webgpu", "cuda"])
@pytest.mark.parametrize("name", GRAPHS)
def test_results_stay_the_same(name, engine):
    model, feeds = GRAPHS[name]()
    got, on_cpu = retargeted(model, feeds, engine)
    assert not on_cpu
    for key, expected in run_model(model, feeds).items():
        assert got[key].dtype == expected.dtype
        np.testing.assert_allclose(got[key], expected, rtol=1e-5, atol=1e-6, err_msg=key)


@pytest.mark.parametrize("engine", ["webgpu", "cuda"])
@pytest.mark.parametrize("name", ["encoder", "gru"])
def test_a_step_keeps_its_masks_and_gradients(name, engine):
    step, feeds = sequence_step(name)
    got, on_cpu = retargeted(step, feeds, engine)
    assert not on_cpu
    assert_gradients_match(got, run_model(step, feeds))


def test_a_step_that_computes_tensors_again_stays_on_the_device():
    step, feeds = sequence_step("encoder", recompute=True)
    got, on_cpu = retargeted(step, feeds)
    assert not on_cpu
    assert_gradients_match(got, run_model(step, feeds))


@pytest.mark.parametrize("engine", ["webgpu", "cuda"])
def test_a_max_pools_gradient_in_the_other_layout_reads_nothing_back(engine):
    model = parse(
        """g (float[2, 4, 6, 3] x, float[2, 3, 2, 3] dy) => (float[2, 2, 3, 3] y, float[2, 3, 4, 6] dx)
        <int64[4] shape = {2, 3, 4, 6}> {
            y, last = onnx_poolgrad.MaxPoolWithPositions
                <kernel_shape = [2, 2], strides = [2, 2], channels_last = 1> (x)
            first = Transpose <perm = [0, 3, 1, 2]> (last)
            dx = onnx_poolgrad.MaxPoolGradFromPositions
                <kernel_shape = [2, 2], strides = [2, 2]> (dy, first, shape)
        }"""
    )
    rng = np.random.default_rng(0)
    feeds = {"x": rng.random((2, 4, 6, 3), np.float32), "dy": rng.random((2, 3, 2, 3), np.float32)}
    result = pg.rewrite(model, engine=engine)
    assert not any("out_of_range" in node.name for node in result.graph.node)
    expected = pg.reference.evaluator(model).run(["dx"], feeds)[0]
    np.testing.assert_array_equal(run_model(result, feeds)["dx"], expected)


def test_a_product_that_may_outgrow_32_bits_stays_on_the_cpu():
    model = parse(
        """g (int64[3] x) => (int64[3] y) <int64 large = {2654435761}, int64 buckets = {1000}> {
            mixed = Mul (x, large)  y = Mod (mixed, buckets)
        }"""
    )
    x = np.array([1, 77, 1000000])
    got, on_cpu = retargeted(model, {"x": x})
    assert on_cpu == {"Mul", "Mod"}
    np.testing.assert_array_equal(got["y"], x * 2654435761 % 1000)


@pytest.mark.parametrize("engine", ["webgpu", "cuda"])
@pytest.mark.parametrize("written_for", ["onnxruntime", "webgpu"])
def test_an_id_beyond_its_table_is_refused(engine, written_for):
    step, feeds = sequence_step("encoder", engine=written_for)
    feeds["input"][1, 2] = 20
    with pytest.raises(DataError, match=rf"'input' holds 20; on {engine} the graph takes -20 to 19"):
        retargeted(step, feeds, engine)


def test_an_index_in_one_column_does_not_bound_the_others():
    model = parse(
        """g (int64[2, 2] x, float[3] table) => (float[2] y) <int64 first = {0}, int64 second = {1}> {
            kind = Gather <axis = 1> (x, first)  count = Gather <axis = 1> (x, second)
            price = Gather (table, kind)  amount = Cast <to = 1> (count)  y = Mul (price, amount)
        }"""
    )
    feeds = {"x": np.array([[2, 5000], [0, -70]]), "table": np.array([1, 2, 3], np.float32)}
    assert retargeted(model, feeds)[0]["y"].tolist() == [15000, -70]
    assert run_model(pg.rewrite(model, engine="webgpu"), feeds)["y"].tolist() == [15000, -70]
    with pytest.raises(DataError, match="'x' holds 4294967297"):
        retargeted(model, feeds | {"x": np.array([[2, 2**32 + 1], [0, 0]])})


def test_a_label_that_is_no_class_spoils_the_loss():
    model, feeds = GRAPHS["losses"]()
    feeds["labels"][0, 0] = 3
    got = run_model(pg.rewrite(model, engine="webgpu"), feeds)
    assert np.isnan(got["mean"]) and np.isnan(got["sum"]) and np.isnan(got["each"]).sum() == 1


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize(("padding", "expected"), [("zeros", [0, 0, 0, 0]), ("border", [3, 2, 3.5, 1])])
def test_an_infinite_place_samples_the_padding(padding, expected, corners):
    model = parse(
        f"""g (float[1, 1, 2, 2] x, float[1, 1, 4, 2] grid) => (float[1, 1, 1, 4] y) {{
            y = GridSample <padding_mode = "{padding}", align_corners = {corners}> (x, grid)
        }}"""
    )
    grid = np.array([[[[np.inf, 0], [-np.inf, 0], [0, 3e38], [-np.inf, -np.inf]]]], np.float32)
    got, on_cpu = retargeted(model, {"x": np.array([[[[1, 2], [3, 4]]]], np.float32), "grid": grid})
    assert not on_cpu and got["y"].ravel().tolist() == expected


@pytest.mark.parametrize("written_for", ["custom", "webgpu"])
def test_a_max_pool_finds_its_winners_once_and_its_gradient_only_gathers(written_for):
    case = Case("resnet_bn")
    forward = onnx.load(case.folder / "forward.onnx")
    step = pg.export_training_graph(forward, engine="webgpu" if written_for == "webgpu" else "onnxruntime")
    operators = [node.op_type for node in pg.rewrite(step, engine="webgpu").graph.node]
    pools = [node.op_type for node in forward.graph.node].count("MaxPool")
    assert pools and operators.count("ReduceMin") == 2 * pools
    assert not {"MaxPool", "ScatterElements"} & set(operators)


@pytest.mark.parametrize(("engine", "newest"), [("webgpu", 21), ("cuda", 18)])
def test_the_opset_is_one_that_the_kernels_serve(engine, newest):
    model = parse("g (float[3] x) => (float[3] y) { s = Sin (x)  y = Gelu (s) }", opset=22)
    feeds, result = {"x": np.arange(3, dtype=np.float32)}, pg.rewrite(model, engine=engine)
    assert [entry.version for entry in result.opset_import] == [newest]
    np.testing.assert_allclose(run_model(result, feeds)["y"], run_model(model, feeds)["y"], rtol=1e-5)
    assert pg.rewrite(model, engine=engine, opset=22).opset_import[0].version == 22


def test_a_node_that_needs_a_later_opset_keeps_it():
    text = 'g (float[3] x) => (float[5] y) <int64[2] p = {1, 1}> { y = Pad <mode = "wrap"> (x, p) }'
    assert pg.rewrite(parse(text, opset=19), engine="cuda").opset_import[0].version == 19
