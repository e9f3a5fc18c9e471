import json
import re

import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from tests.support.corpus import Case
from tests.support.dialects import DIALECTS
from tests.support.graphs import parse


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(model, as_json=True):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, tmp_path / "model.onnx")
            model = tmp_path / "model.onnx"
        assert main(["inspect", str(model), *(["--json"] if as_json else [])]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if as_json else text

    return run


def test_a_real_graph(inspect):
    report = inspect(Case("lenet_avg").training)
    first, second = report["gradient_nodes"]
    assert (first["dy_shape"], second["dx_shape"]) == (["batch", 4, 2, 2], ["batch", 3, 12, 12])
    assert (first["attributes"]["kernel_shape"], first["attributes"]["count_include_pad"]) == ([2, 2], 1)
    counts = {item["operator"]: item["count"] for item in report["blockers"] if item["has_conversion"]}
    assert (counts["AveragePoolGrad"], counts["com.microsoft::ConvGrad"]) == (2, 2)
    text = inspect(Case("lenet_avg").training, as_json=False)
    for part in (first["name"], "kernel 2x2, stride 2x2", "[batch,3,12,12]", "ConvGrad", "empty gradient"):
        assert part in text


@pytest.mark.parametrize("target", ["custom", "standard", "extensions"])
def test_nothing_is_wrong_with_a_rewritten_graph(inspect, target):
    nodes = inspect(pg.rewrite(Case("inception_exclude_pad").training, target))["gradient_nodes"]
    assert len(nodes) == (0 if target == "standard" else 2)
    assert not any(node["onnxruntime_training_faults"] or node["refusal"] for node in nodes)


def test_other_dialects_are_shown_in_our_terms(inspect):
    first = inspect(DIALECTS / "tensorflow_3d.onnx")["gradient_nodes"][0]
    assert (first["op_type"], first["read_as"]) == ("AvgPool3DGrad", "AveragePoolGrad")
    assert (first["attributes"]["kernel_shape"], first["attributes"]["channels_last"]) == ([2, 3, 2], 1)
    read_as = [node["read_as"] for node in inspect(DIALECTS / "ortmodule.onnx")["gradient_nodes"]]
    assert read_as == ["AdaptiveAveragePoolGrad", "AveragePoolGrad", "AveragePoolGrad", "MaxPoolGrad"]


def test_a_model_that_rewrite_refuses(inspect):
    model = parse("""g (float[1,1,3,3] dy) => (a, b, c) {
        [shapeless] a = AveragePoolGrad<kernel_shape=[2,2], strides=[2,2]>(dy)
        [invalid] b = AveragePoolGrad<kernel_shape=[2,0]>(dy)
        [unknown] c = com.microsoft.MysteryGrad(dy)
    }""")
    report = inspect(model)
    shapeless, invalid = report["gradient_nodes"]
    assert "--x-shape shapeless=" in shapeless["refusal"] and "kernel_shape" in invalid["refusal"]
    assert [item["example"] for item in report["blockers"] if not item["has_conversion"]] == ["unknown"]
    assert "Refused by rewrite: 2" in inspect(model, as_json=False)


def test_a_model_that_cannot_even_be_prepared(inspect):
    text = "g (float[1,1,2] dy, float[1,1,4] x) => (dx) { dx = onnx_poolgrad.MaxPoolGrad<kernel=[2]>(dy, x) }"
    report = inspect(parse(text, domains=["onnx_poolgrad"]))
    assert "unknown attribute 'kernel'" in report["problems"][0]
    assert report["gradient_nodes"][0]["attributes"] == {"kernel": [2]}


def test_names_stay_text(inspect):
    model = parse("g (float[1,1,3] dy) => (dx) { dx = AveragePoolGrad<kernel_shape=[2], strides=[2]>(dy) }")
    model.producer_name = model.graph.node[0].name = name = "[red]\x1b[2J\x9b\n:smile:"
    text = inspect(model, as_json=False)
    assert "\x1b" not in text and "\x9b" not in text and r"[red]\x1b[2J\x9b\n:smile:" in text
    assert inspect(model)["gradient_nodes"][0]["name"] == name


def test_the_nodes_that_an_engine_leaves_to_the_cpu(tmp_path, capsys):
    model = parse(
        """g (float[N, 3, 3] x, int64[N] labels) => (float loss) <int64[2] shape = {0, 1}> {
            [volume] v = Det (x)  row = Reshape (v, shape)  loss = SoftmaxCrossEntropyLoss (row, labels)
        }"""
    )
    onnx.save(model, path := tmp_path / "model.onnx")

    def printed(*flags):
        assert main(["inspect", str(path), *flags]) == 0
        return capsys.readouterr().out

    for engine in ("webgpu", "cuda"):
        placement = json.loads(printed("--engine", engine, "--json"))["placement"]
        assert placement["on_cpu"] == [{"name": "volume", "op_type": "Det", "dtype": "float32"}]
    assert re.search(r"webgpu leaves to the CPU: 1\n.*\n\s*volume +Det", printed("--engine", "webgpu"))
    assert "no table" in printed("--engine", "openvino")
    assert "CPU" not in printed()


def test_dropout_stays_on_the_gpu_whatever_the_batch(tmp_path, capsys):
    forward = parse(
        """g (float[N, 3] x) => (float[N, 3] y) <float[3] w = {1, 2, 3}, float ratio = {0.5}, bool on = {1}> {
            scaled = Mul (x, w)  y = Dropout (scaled, ratio, on)
        }"""
    )
    onnx.save(pg.export_training_graph(forward, optimizer="adamw"), path := tmp_path / "step.onnx")
    assert main(["inspect", str(path), "--engine", "webgpu", "--json"]) == 0
    placement = json.loads(capsys.readouterr().out)["placement"]
    assert (placement["problem"], placement["on_cpu"]) == (None, [])
    assert placement["size_nodes"] > 0
