"""Whole models on XLA against the CPU: losses, quantised weights, stored files and plain inference models."""

import csv
import itertools
import re

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from onnx_poolgrad.cli.predict.generation import _Decoder
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.io.preparation import prepare
from onnx_poolgrad.runtime.providers import place
from onnx_poolgrad.runtime.xla.runner import XlaRunner
from tests.support import decoders
from tests.support.corpus import ROOT
from tests.support.quantized import DEPTH, PRODUCTS, WIDTH, stored_as_weights
from tests.support.small_nets import dense, net, normal, step_of
from tests.support.xla import assert_fit_for_a_gpu, assert_same
from tests.test_stored_files import DATA

slow = pytest.mark.slow


@pytest.fixture
def programs(monkeypatch):
    """The StableHLO of each program that is compiled."""
    texts, compile_ = [], XlaRunner._compile

    def noting(runner, arguments):
        texts.append(runner.lowered(arguments, "cuda")[0].as_text())
        return compile_(runner, arguments)

    monkeypatch.setattr(XlaRunner, "_compile", noting)
    return texts


def assert_trains_alike(step, batch, tolerance=1e-4, **settings):
    cpu, xla = pg.Trainer(step, threads=1, seed=1), pg.Trainer(step, providers=["xla"], seed=1, **settings)
    for _ in range(3):
        assert xla.step(batch) == pytest.approx(cpu.step(batch), rel=tolerance)
    assert xla.evaluate(batch).loss == pytest.approx(cpu.evaluate(batch).loss, rel=tolerance)
    assert_same(xla.predict(batch), cpu.predict(batch), 10 * tolerance)


_LABELS = np.array([[1, 2, 2, -100, -100], [3, 1, -100, -100, -100], [2, 2, 1, 3, 0]])
LOSSES = {
    "cross-entropy": (
        {"class_axis": 2, "class_weights": [1, 2, 0.5, 3], "label_smoothing": 0.1},
        {"labels": _LABELS},
    ),
    "next-token": ({}, {"labels": _LABELS}),
    "ctc": ({}, {"labels": _LABELS[:, :3], "logit_lengths": np.array([5, 2, 5])}),
    **{name: ({}, {"target": normal(3, 5, 4)}) for name in ("mse", "l1", "huber")},
    "bce": ({}, {"target": np.float32(normal(3, 5, 4) > 0)}),
    "contrastive": ({"prediction": "mean"}, {"paired_x": normal(3, 5, 6, seed=1)}),
}


@slow
@pytest.mark.parametrize(
    ("target", "precision"), [("standard", "float32"), ("custom", "float32"), ("custom", "mixed")]
)
@pytest.mark.parametrize("loss", LOSSES)
def test_losses(loss, target, precision):
    forward = net(
        "(float[n, t, 6] x) => (float[n, t, 4] y, float[n, 4] mean)",
        'h = MatMul(x, v) r = Tanh(h) y = MatMul(r, w) mean = Einsum<equation = "ntc->nc">(y)',
        v=(6, 40),
        w=normal(40, 4) / 8,
    )
    (options, answers), tolerance = LOSSES[loss], 5e-2 if precision == "mixed" else 1e-4
    step = step_of(forward, loss, target=target, learning_rate=0.01, **{"prediction": "y"} | options)
    assert_trains_alike(step, {"x": normal(3, 5, 6), **answers}, tolerance, precision=precision)


@slow
@pytest.mark.parametrize(
    ("precision", "recompute"), [("float32", False), ("float32", True), ("mixed", False)]
)
@pytest.mark.parametrize(
    "tail",
    [
        "t = GridSample(h, grid)",
        "t = InstanceNormalization(h, s, c)",
        "a = Mul(h, h) e = Sin(h) m = Mul(e, h) t = Add(a, m)",
    ],
)
def test_a_maximum_finds_its_item_among_fused_arithmetic(tail, precision, recompute):
    forward = net(
        "(float[3, 3, 6, 6] x) => (float[3, 240] y)",
        f"""k = Conv(x, v) r = Tanh(k) l = Conv(r, w) q = Tanh(l) h = Conv(q, u) {tail}
            top = ReduceMax<axes = [3], keepdims = 0>(t) y = Flatten(top)""",
        **dict.fromkeys("wu", (40, 40, 1, 1)) | dict.fromkeys("sc", (40,)),
        v=(40, 3, 1, 1),
        grid=(3, 6, 7, 2),
    )
    step = step_of(forward, "mse", learning_rate=1e-6, recompute=recompute, check=False)
    batch = {"x": normal(3, 3, 6, 6), "target": normal(3, 240)}
    assert_trains_alike(step, batch, 3e-2 if precision == "mixed" else 1e-4, precision=precision)


@slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_lora_on_quantized_weights(name, programs):
    step = step_of(stored_as_weights(PRODUCTS[name]), "mse", lora="w", learning_rate=0.01)
    assert_trains_alike(step, {"x": normal(2, 3, DEPTH), "target": normal(2, 3, WIDTH)}, 1e-3)
    for text in programs if name != "2 bits" else ():  # That weight is small enough to be a constant.
        assert re.search(r"@main\(.*xu?i8>", text), "the levels are no argument"
    assert_fit_for_a_gpu(programs[0], step)


@slow
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("mixed", 3e-2)])
@pytest.mark.parametrize(
    "name", ["llama-builder-int4", "qwen3-builder-int4-webgpu", "gemma3_text-optimum", "gpt2-optimum-merged"]
)
def test_lora_on_a_decoder(name, precision, tolerance, programs):
    step = step_of(decoders.load(name), "next-token", lora="*", learning_rate=0.05, check=False)
    assert_trains_alike(step, decoders.RIGHT, tolerance, precision=precision)
    for text in programs:
        assert "int4" not in name or re.search(r"@main\(.*xui8>", text), "the levels are no argument"


@slow
@pytest.mark.parametrize(
    "name", ["llama-builder", "qwen3-builder-int4-webgpu", "gemma3_text-optimum", "gpt2-optimum-merged"]
)
def test_a_decoder_answers_with_one_program(name, programs):
    def answer(provider):
        prepare(model := load_model(decoders.load(name)))
        tokens = _Decoder(model, place(1, [provider])).after(decoders.TOKENS[0, :4].tolist(), 16)
        return list(itertools.islice(tokens, 8))

    assert answer("xla") == answer("cpu")
    assert len(programs) == 1


STORED = [
    path
    for path in sorted((ROOT / "tests/stored").glob("*/**/*.onnx"))
    if re.match("exported|trained|rewritten|recipe|lora", path.stem)
]


@slow
@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_stored_files(path):
    assert_trains_alike(path, DATA, 2e-3)


def answers(tmp_path, model, x, provider):
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=x)
    files = [str(tmp_path / name) for name in ("model.onnx", "data.npz", f"{provider}.csv")]
    assert (
        main(
            ["predict", files[0], "--data", files[1], "-o", files[2], "--provider", provider, "--loss", "mse"]
        )
        == 0
    )
    with (tmp_path / f"{provider}.csv").open() as file:
        return np.array(list(csv.reader(file))[1:], float)


PLAIN = {
    "a local function": """<ir_version: 8, opset_import: ["": 17, "my": 1]>
        g (float[n, 2, 3, 3] x) => (float[n, 18] y) { h = my.Curve<slope = 0.3>(x) y = Flatten(h) }
        <domain: "my", opset_import: ["": 17]>
        Curve <slope> (a) => (b) { t = LeakyRelu<alpha: float = @slope>(a) s = Selu(t) b = Softsign(s) }""",
    "opset 7": """<ir_version: 4, opset_import: ["": 7]>
        g (float[n, 2, 3, 3] x) => (float[n, 8] y) {
            u = Upsample<scales = [1.0, 1.0, 2.0, 2.0], mode = "linear">(x) c = Clip<min = -0.5>(u)
            p = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 1], mode = "edge">(c) s = Softmax(p)
            l = Slice<starts = [1, 5], ends = [3, 7], axes = [2, 3]>(s) y = Flatten(l) }""",
}


@pytest.mark.parametrize("name", PLAIN)
def test_the_command_predicts_with_a_plain_model(name, tmp_path):
    model, x = onnx.parser.parse_model(PLAIN[name]), normal(4, 2, 3, 3)
    np.testing.assert_allclose(*(answers(tmp_path, model, x, each) for each in ("xla", "cpu")), rtol=1e-4)


def test_a_classifier_names_its_classes():
    forward = net(
        "(float[n, 4] x) => (float[n, 3] y, string[n] label)",
        "y = MatMul(x, w) i = ArgMax<axis = 1, keepdims = 0>(y) label = Gather(table, i)",
        w=(4, 3),
        table=np.array(list("abc"), object),
    )
    cpu, xla = (
        pg.Trainer(step_of(forward), providers=[x]).predict({"x": normal(9, 4)}) for x in ("cpu", "xla")
    )
    assert_same(xla, cpu)


@slow
@pytest.mark.parametrize("opset", [13, 15])
def test_a_step_graph_of_an_old_opset(opset):
    step = step_of(dense(tail="s = Softsign(h) y = Selu(s)"), opset=opset, target="standard")
    assert_trains_alike(step, {"x": normal(5, 4), "labels": np.arange(5) % 3})
