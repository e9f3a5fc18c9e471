import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from onnx_poolgrad.rewrites.read.training_nodes import CONVERSIONS
from tests.support.corpus import TRAINING_CASES, Case
from tests.support.graphs import MICROSOFT, parse
from tests.support.sessions import run_model


def run(*arguments):
    return main([str(argument) for argument in arguments])


def saved(tmp_path, text, **options):
    onnx.save(parse(text, **options), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_the_main_job(tmp_path, capsys):
    case, step = Case("resnet_bn"), tmp_path / "step.onnx"
    assert (
        run("rewrite", case.training, "--checkpoint", case.folder / "checkpoint", "-o", step, "--check") == 0
    )
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["MaxPoolGrad", "1", "0"] in rows
    assert ["onnx_poolgrad::MaxPoolGradFromPositions", "0", "1"] in rows
    case.assert_matches(run_model(onnx.load(step), {name: case.inputs[name] for name in ("input", "labels")}))
    assert run("check", step) == 0


@pytest.mark.parametrize("name", TRAINING_CASES)
def test_check_makes_up_inputs_for_any_training_graph(name, capsys):
    assert run("check", Case(name).training) == 0
    assert all(
        f"{parameter}_grad " in capsys.readouterr().out for parameter in list(Case(name).gradients)[:1]
    )


@pytest.mark.parametrize("name", ["lenet_avg", "resnet_bn"])
@pytest.mark.parametrize("file", ["optimizer_model.onnx", "eval_model.onnx", "forward.onnx"])
def test_check_takes_the_other_models(name, file):
    assert run("check", Case(name).folder / file) == 0


@pytest.mark.parametrize(
    "text",
    [
        "(float[n, 3, 4] dy, int64[3] s) => (float[n, 3, w] dx) { dx = P.AveragePoolGrad<WINDOW>(dy, s) }",
        "(float[n, c, o] dy, float[n, c, w] x) => (float[n, c, w] dx) { dx = P.MaxPoolGrad<WINDOW>(dy, x) }",
        """(float[2, 3, 4] dy, uint8[2, 3, 4] p, int64[3] s) => (float[2, 3, 7] dx)
            { dx = P.MaxPoolGradFromPositions<WINDOW>(dy, p, s) }""",
        """(float[2, 3, o] dy, int64[2, 3, o] i, int64[3] s) => (float[2, 3, w] dx)
            { dx = P.MaxPoolGradFromIndices(dy, i, s) }""",
        "(double[2, 3, 4] dy, int64[3] s) => (double[2, 3, w] dx) { dx = P.AdaptiveAveragePoolGrad(dy, s) }",
    ],
)
def test_check_makes_up_shapes_indices_and_positions(text, tmp_path):
    text = text.replace("P.", "onnx_poolgrad.").replace(
        "WINDOW", "kernel_shape = [3], strides = [2], pads = [1, 1]"
    )
    assert run("check", saved(tmp_path, f"g {text}", domains=["onnx_poolgrad"])) == 0


def test_check_finds_where_onnxruntime_departs_from_onnx(tmp_path, capsys):
    model = saved(
        tmp_path,
        """g (float[1, 1, 3] x) => (float[1, 1, w] y) {
            y = AveragePool<kernel_shape = [2], strides = [2], auto_pad = "VALID", ceil_mode = 1>(x) }""",
    )
    assert run("check", model) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_a_wrong_conversion_fails_the_check_and_writes_nothing(tmp_path, monkeypatch, capsys):
    right = CONVERSIONS[MICROSOFT, "TanhGrad"]
    monkeypatch.setitem(CONVERSIONS, (MICROSOFT, "TanhGrad"), lambda b, node: b.Mul(right(b, node), 1.01))
    assert run("rewrite", Case("lenet_avg").training, "-o", tmp_path / "step.onnx", "--check") == 1
    assert "m0.weight_grad" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_rounding_at_a_kink_is_no_mismatch(tmp_path):
    # Adding and taking away the same sum leaves only rounding, whose sign differs between the two runs.
    model = saved(
        tmp_path,
        """g (float[64, 300] x, float[300, 64] w, float[1, 64] large) => (float[65, 64] dx) {
            product = MatMul(x, w)
            wide_x = Cast<to = 11>(x)
            wide_w = Cast<to = 11>(w)
            wide = MatMul(wide_x, wide_w)
            exact = Cast<to = 1>(wide)
            rounding = Sub(product, exact)
            z = Concat<axis = 0>(rounding, large)
            y = Relu(z)
            dy = Cos(z)
            dx = com.microsoft.ReluGrad(dy, y)
        }""",
    )
    feeds = {
        "x": np.random.default_rng(0).standard_normal((64, 300), np.float32),
        "large": np.ones((1, 64), np.float32),
    }
    feeds["w"] = feeds["x"].T[:, ::-1].copy()
    assert (
        np.abs(
            pg.create_session(model).run(None, feeds)[0] - pg.reference.evaluator(model).run(None, feeds)[0]
        ).max()
        > 0.9
    )
    np.savez(tmp_path / "inputs.npz", **feeds)
    assert run("check", model, "--inputs", tmp_path / "inputs.npz") == 0


def test_check_compares_graphs_with_dropout(tmp_path):
    model = saved(
        tmp_path,
        """g (float[n, 9] x) => (float[n, 9] y, float[n, 9] dx) <float ratio = {0.5}, bool on = {1}> {
            y, mask = Dropout(x, ratio, on)
            dx = com.microsoft.DropoutGrad(x, mask, ratio, on)
        }""",
    )
    assert run("check", model) == 0


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": np.zeros(3)}, "none of the arrays 'image' is an input"),
        ({"labels": np.zeros(2)}, "'labels' is float64, expected int64"),
        ({"input": np.zeros((2, 1, 16, 9))}, "input"),
    ],
)
def test_inputs_that_do_not_fit(arrays, message, tmp_path, capsys):
    np.savez(tmp_path / "inputs.npz", **arrays)
    assert run("check", Case("lenet_avg").training, "--inputs", tmp_path / "inputs.npz") == 2
    assert message in capsys.readouterr().err


def test_huge_made_up_inputs_are_refused(tmp_path, capsys):
    assert run("check", saved(tmp_path, "g (float[999999, 999999] x) => (float[a, b] y) { y = Neg(x) }")) == 2
    assert "over the limit of 536,870,912" in capsys.readouterr().err


def test_names_stay_text(tmp_path, capsys):
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "\x1b[31m[bold]y[/bold]\n:smile:"
    onnx.save(model, tmp_path / "model.onnx")
    assert run("check", tmp_path / "model.onnx") == 0
    assert r"\x1b[31m[bold]y[/bold]\n:smile:" in capsys.readouterr().out


def test_library_path(capsys):
    assert run("library-path") == 0
    assert capsys.readouterr().out == pg.get_library_path() + "\n"


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["train", "--help"]])
def test_help_loads_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "onnx_poolgrad", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "onnx-poolgrad" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "rich"}


def test_a_gradient_that_is_only_rounding_is_no_mismatch(tmp_path):
    model = saved(
        tmp_path,
        """g (float[600, 8] x, float[8] v) => (float[8] zero_grad, float[8] small_grad)
            <int64[1] rows = {0}, float factor = {0.5}> {
            mean = ReduceMean<axes = [0]>(x)
            centred = Sub(x, mean)
            zero_grad = ReduceSum<keepdims = 0>(centred, rows)
            small_grad = Mul(v, factor)
        }""",
    )
    assert run("check", model) == 0


def test_check_says_when_it_compared_only_nan(tmp_path, capsys):
    model = saved(tmp_path, "g (float[3] x) => (float[3] y) { negative = Neg(x)\n y = Sqrt(negative) }")
    run("check", model)
    assert "'y' is NaN throughout" in capsys.readouterr().err
