import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from tests.support.corpus import Case
from tests.support.sessions import run_model

CASE = Case("resnet_bn")


def export(*arguments):
    return main(["export", *map(str, arguments)])


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("", {}),
        ("--loss none --wrt input --freeze *", {"loss": "none", "wrt": "input", "freeze": "*"}),
        (
            "--optimizer sgd --lr 0.5 --momentum 0.9 --weight-decay 0.1 --target standard --opset 18",
            {"optimizer": "sgd", "learning_rate": 0.5, "momentum": 0.9, "weight_decay": 0.1}
            | {"target": "standard", "opset": 18},
        ),
        (
            "--optimizer adamw --betas 0.5 0.6 --eps 0.1 --train m0.* --train m4.* --freeze *.bias",
            {"optimizer": "adamw", "betas": (0.5, 0.6), "eps": 0.1}
            | {"train": ["m0.*", "m4.*"], "freeze": "*.bias"},
        ),
        (
            "--class-weights 1,2,3,4 --ignore-index -1",
            {"class_weights": range(1, 5), "ignore_index": -1},
        ),
    ],
)
def test_flags_mean_what_the_arguments_do(flags, arguments, tmp_path):
    assert export(CASE.forward, "-o", tmp_path / "step.onnx", *flags.split()) == 0
    assert onnx.load(tmp_path / "step.onnx") == pg.export_training_graph(CASE.forward, **arguments)


def test_the_summary_tells_what_to_feed_and_what_is_trained(tmp_path, capsys):
    export(CASE.forward, "-o", tmp_path / "step.onnx", "--train", "m4.*")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    size = CASE.inputs["m4.2.weight"].size + CASE.inputs["m4.2.bias"].size
    assert lines[1:4] == [
        "takes input: float32 [batch, 3, 24, 24]",
        "takes labels: int64 [batch]",
        f"trained 2 tensors, {size} values",
    ]


def test_external_weights_go_into_another_folder_and_come_back(tmp_path):
    (tmp_path / "a").mkdir()
    forward, step, back = tmp_path / "a" / "forward.onnx", tmp_path / "step.onnx", tmp_path / "back.onnx"
    onnx.save(onnx.load(CASE.forward), forward, save_as_external_data=True, location="w", size_threshold=0)
    assert export(forward, "-o", step, "--optimizer", "adamw") == 0
    (tmp_path / "a" / "w").unlink()
    CASE.assert_matches(run_model(onnx.load(step), {name: CASE.inputs[name] for name in ("input", "labels")}))

    assert export(step, "--inference", "-o", back) == 0
    feeds, frozen = {"input": CASE.inputs["input"]}, onnx.load(Case("resnet_frozen_bn").forward)
    got = run_model(onnx.load(back), feeds, library=False)["output"]
    np.testing.assert_allclose(got, run_model(frozen, feeds)["output"], atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train m4.weight", "the nearest are m4.2.weight"),
        ("--lr 0.1", "needs an optimizer"),
        ("--inference", "does not record its forward model"),
    ],
)
def test_a_refusal_writes_nothing(flags, message, tmp_path, capsys):
    assert export(CASE.forward, "-o", tmp_path / "step.onnx", *flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
