"""LoRA on weights that are quantised, or that one of onnxruntime's fused nodes reads."""

import types

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import onnx_poolgrad as pg
from tests.autodiff.cases import case
from tests.support.quantized import DEPTH, PRODUCTS, WIDTH, stored_as_weights
from tests.support.sessions import run_model

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 3, DEPTH), np.float32)
LEVELS = RANDOM.integers(-60, 60, (DEPTH, 24), np.int8)


def trainer_with_adapter(model):
    """Also A and B, of which the second is no longer zero."""
    step = pg.export_training_graph(
        model, "mse", "sgd", learning_rate=1.0, lora="w", lora_rank=2, lora_alpha=6
    )
    trainer = pg.Trainer(step, threads=1)
    a, b = (trainer.state()[f"w.lora_{name}"] for name in "AB")
    b = RANDOM.standard_normal(b.shape, np.float32) / 4
    trainer.load_state({"w.lora_B": b})
    return trainer, np.array(a), b


@pytest.mark.parametrize(
    "name", ["int8", "transposed", "dynamic", "to float", "dynamic, fused", "4 bits", "NF4"]
)
def test_the_adapter_trains_and_ships_beside_the_quantized_weight(name):
    model = stored_as_weights(PRODUCTS[name])
    trainer, a, b = trainer_with_adapter(model)
    assert (a.shape, b.shape) == ((2, DEPTH), (WIDTH, 2))
    expected, inference = run_model(model, {"x": X})["y"] + 3 * X @ a.T @ b.T, trainer.inference_model()
    np.testing.assert_allclose(run_model(inference, {"x": X}, library=False)["y"], expected, atol=1e-4)
    before, after = ({t.name: t for t in m.graph.initializer}["w"] for m in (model, inference))
    assert (after.data_type, after.raw_data) == (before.data_type, before.raw_data)

    target = 30 * RANDOM.standard_normal(expected.shape, np.float32)
    trainer.step({"x": X, "target": target})
    rows, dy = X.reshape(-1, DEPTH), (2 * (expected - target) / target.size).reshape(-1, WIDTH)
    for letter, old, gradient in (("A", a, 3 * b.T @ dy.T @ rows), ("B", b, 3 * dy.T @ rows @ a.T)):
        moved = old - trainer.state()[f"w.lora_{letter}"]
        assert np.linalg.norm(moved - gradient) < 0.01 * np.linalg.norm(gradient)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_the_projection_inside_a_fused_attention_takes_an_adapter(is_quantized):
    x, bias = np.round(RANDOM.uniform(0, 255, X.shape)) / 255, RANDOM.standard_normal(24)
    x.flat[:2] = 0, 1

    def plain(w):
        return case("y = com.microsoft.Attention<num_heads = 2>(x, w, c)", x=X.shape, w=w, c=bias)

    text = (
        'q, s, z = DynamicQuantizeLinear(x) y = com.microsoft.QAttention<num_heads=2>(q, w, c, s, t, "", z)'
    )
    quantized = case(text, x=X.shape, w=LEVELS, c=bias, t=np.array(0.002))
    trainer, a, b = trainer_with_adapter(
        stored_as_weights(quantized if is_quantized else plain(LEVELS * 0.002))
    )
    feeds, inference = {"x": np.float32(x)}, trainer.inference_model()
    expected = run_model(stored_as_weights(plain(LEVELS * 0.002 + 3 * a.T @ b.T)), feeds)["y"]
    np.testing.assert_allclose(run_model(inference, feeds, library=False)["y"], expected, atol=1e-4)
    assert is_quantized or [node.op_type for node in inference.graph.node] == ["Attention"]


def test_a_dynamically_quantized_convolution_takes_an_adapter():
    text = """q, s, z = DynamicQuantizeLinear(x) p = ConvInteger<strides = [2]>(q, w, z) f = Cast<to = 1>(p)
        m = Mul(s, t) y = Mul(f, m)"""
    w = RANDOM.integers(0, 9, (4, 3, 2), np.uint8)
    model = stored_as_weights(case(text, x=X.shape, w=w, t=np.array(0.1)))
    trainer, a, b = trainer_with_adapter(model)
    change = 3 * np.einsum("nctk,rck,or->not", X.reshape(2, 3, -1, 2), a, b[..., 0])
    got, base = (run_model(m, {"x": X})["y"] for m in (trainer.inference_model(), model))
    np.testing.assert_allclose(got, base + change, atol=1e-4)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_cnn_from_onnxruntimes_static_quantizer_learns(form, tmp_path):
    text = "c = Conv(x, w, bias) r = Relu(c) p = MaxPool<kernel_shape = [2, 2]>(r)"
    text += " f = Flatten(p) y = MatMul(f, head)"
    plain = stored_as_weights(
        case(text, 17, -0.5, 0.5, x=(8, 8, 5, 5), w=(8, 8, 3, 3), bias=(8,), head=(32, 3))
    )
    plain.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", 3])
    )
    batch = {
        "x": np.random.default_rng(1).standard_normal((8, 8, 5, 5), np.float32),
        "labels": np.arange(8) % 3,
    }
    reader = types.SimpleNamespace(get_next=iter([{"x": batch["x"]}, None]).__next__)
    onnx.save(plain, tmp_path / "plain.onnx")
    quantization.quantize_static(
        tmp_path / "plain.onnx", tmp_path / "q.onnx", reader, quantization.QuantFormat[form], per_channel=True
    )
    options = {"lora": "w"} if form == "QDQ" else {"wrt": "x"}
    step = pg.export_training_graph(tmp_path / "q.onnx", **options)
    got = run_model(step, batch)
    float_step = run_model(pg.export_training_graph(plain, **options), batch)
    assert got["loss"] == pytest.approx(float_step["loss"], rel=0.05)
    if form == "QOperator":
        a, b = got["x_grad"].ravel(), float_step["x_grad"].ravel()
        assert a @ b > 0.9 * np.linalg.norm(a) * np.linalg.norm(b)
        return
    trainer = pg.Trainer(
        pg.export_training_graph(tmp_path / "q.onnx", optimizer="adamw", **options), threads=1
    )
    losses = [trainer.step(batch, 0.01) for _ in range(20)]
    assert losses[-1] < 0.5 * losses[0]
