"""What onnxruntime runs, though ONNX does not define it. onnxruntime on the user's file is the judge."""

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_poolgrad as pg
from tests.support.graphs import operators, parse
from tests.support.sessions import run_model

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 3, 5, 6)).astype(np.float32)


def with_weight(text, opset, shape):
    model = parse(text, opset, domains=())
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(RANDOM.normal(size=shape)), "w"))
    return model


def assert_trains_as_it_runs(model, x):
    """The gradient is compared with a central difference along one direction."""
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "w")
    w, y = onnx.numpy_helper.to_array(weight), run_model(model, {"x": x}, library=False)["y"]
    target, direction = (np.float32(np.random.default_rng(1).normal(size=like.shape)) for like in (y, w))
    step = pg.export_training_graph(model, "mse")
    results = run_model(step, {"x": x, "target": target})
    np.testing.assert_allclose(run_model(pg.Trainer(step).inference_model(), {"x": x})["y"], y, atol=1e-5)

    def loss(shift):
        weight.CopyFrom(onnx.numpy_helper.from_array(w + shift * direction, "w"))
        return np.mean((run_model(model, {"x": x}, library=False)["y"] - np.float64(target)) ** 2)

    assert results["loss"] == pytest.approx(loss(0), rel=1e-5)
    slope = (loss(1e-3) - loss(-1e-3)) / 2e-3
    assert (results["w_grad"] * direction).sum() == pytest.approx(slope, rel=5e-3, abs=2e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "node",
    [
        "Affine<alpha = 2.0, beta = -1.0>(z)",
        "Crop<border = [1, 0, 0, 2]>(z)",
        "Crop<border = [2, 1, 0, 0], scale = [2, 3]>(z)",
        "DynamicSlice(z, one, four, two)",
        "ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0]>(z)",
        "MeanVarianceNormalization(z)",
        "MeanVarianceNormalization<across_channels = 1>(z)",
        "MeanVarianceNormalization<normalize_variance = 0>(z)",
        "ParametricSoftplus<alpha = 0.5, beta = 3.0>(z)",
        "Scale<scale = 3.0>(z)",
        "ScaledTanh<alpha = 2.0, beta = 0.5>(z)",
        "ThresholdedRelu<alpha = 0.01>(z)",
    ],
)
def test_an_experimental_operator_trains(node):
    text = f"""g (float[n, 3, 5, 6] x) => (float[n, 3, ?, ?] y) <int64[1] one = {{1}}, int64[1] four = {{4}},
        int64[1] two = {{2}}> {{ z = Conv(x, w) old = {node}
        y = Upsample<scales = [1.0, 1.0, 2.0, 1.0]>(old) }}"""
    assert_trains_as_it_runs(with_weight(text, 8, (3, 3, 1, 1)), X)


@pytest.mark.parametrize(
    ("activation", "opset"),
    [
        *((name, 17) for name in ("Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        *((f"{name}<alpha = 0.05>", 17) for name in ("Elu", "HardSigmoid", "LeakyRelu", "ThresholdedRelu")),
        ("Selu<alpha = 0.5, gamma = 3.0>", 17),
        *((f"{name}<alpha = 0.5, beta = 2.0>", 9) for name in ("ParametricSoftplus", "ScaledTanh")),
    ],
)
def test_a_gemm_that_onnxruntime_has_fused_with_its_activation_trains(activation, opset, tmp_path):
    text = f"""g (float[n, 6] x) => (float[n, 2] y) <float[2] b = {{0, 1}}> {{
        z = Gemm(x, w, b) y = {activation}(z) }}"""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(with_weight(text, opset, (6, 2)).SerializeToString(), options)
    fused = onnx.load(tmp_path / "fused.onnx")
    assert operators(fused)["FusedGemm"] == 1
    assert_trains_as_it_runs(fused, X[0, 0])
