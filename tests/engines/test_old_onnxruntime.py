"""The oldest onnxruntime that we support, whose forward pools differ from today's.

OLD_PYTHON names an interpreter that has it; `.ci/slow old-onnxruntime` makes one.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from torch import nn

import onnx_poolgrad as pg
from tests.support import corpus
from tests.support.forward_pools import random_forward_cases
from tests.support.masked import masked_cases
from tests.support.pooling import OPS, Case, assert_close, random_cases
from tests.support.several_nodes import side_by_side
from tests.support.training import classifier, forward_of, labelled

pytestmark = pytest.mark.slow


def run_all(jobs, folder, library=None):
    """For each pair of a model and its feeds: the outputs, and the operators that ran."""
    for index, (model, feeds) in enumerate(jobs):
        (folder / f"{index}.onnx").write_bytes(model.SerializeToString())
        np.savez(folder / f"{index}.in.npz", **feeds)
    script = Path(__file__).with_name("run_folder.py")
    subprocess.run([os.environ["OLD_PYTHON"], "-I", script, folder, *filter(None, [library])], check=True)
    for index in range(len(jobs)):
        with np.load(folder / f"{index}.out.npz") as outputs:
            yield list(outputs.values()), set(json.loads((folder / f"{index}.ran.json").read_text()))


@pytest.mark.parametrize(("target", "library"), [("custom", True), ("custom", False), ("standard", False)])
def test_our_operators(target, library, tmp_path):
    dtypes = (np.float32, np.float64, np.float16)
    cases = [case for op in OPS for case in random_cases(op, 18, dtypes=dtypes)]
    jobs = [
        (pg.rewrite(case.model(i % 5 < 2), target), case.feeds(i % 5 < 2)) for i, case in enumerate(cases)
    ]
    results = run_all(jobs, tmp_path, pg.get_library_path() if library else None)
    for case, (_, feeds), (outputs, ran) in zip(cases, jobs, results, strict=True):
        assert_close(outputs, case.expected(feeds), case)
        assert (case.op_type in ran) == library, case


@pytest.mark.parametrize("target", ["custom", "standard"])
def test_the_first_cell_wins_a_masked_window(target, tmp_path):
    cases = [*masked_cases("MaxPoolGrad", 18), *masked_cases("MaxPoolWithPositions", 18)]
    jobs = [(pg.rewrite(case.model(symbolic), target), feeds) for case, symbolic, feeds in cases]
    for (case, _, feeds), (outputs, _) in zip(cases, run_all(jobs, tmp_path), strict=True):
        assert_close(outputs[-1], case.expected(feeds)[-1], case)


def test_forward_pools(tmp_path):
    cases = random_forward_cases(400, opsets=(17, 19))
    results = run_all([(pg.rewrite(case.model, only_pooling=True), case.feeds) for case in cases], tmp_path)
    for case, (outputs, _) in zip(cases, results, strict=True):
        assert_close(outputs, case.expected(), case)


SAME_SHAPES = [
    Case(
        "AveragePoolGrad",
        (2, 3, 6, 6),
        {"kernel_shape": [k, k], "pads": [k // 2] * 4, "count_include_pad": pad},
    )
    for k in (3, 5)
    for pad in (0, 1)
]


@pytest.mark.parametrize("library", [True, False])
def test_each_node_gets_its_own_body_though_overloads_are_ignored(library, tmp_path):
    groups = [SAME_SHAPES, *(random_cases(op, 5, seed=1, dtypes=(np.float32,)) for op in OPS)]
    models = [side_by_side(cases, symbolic) for cases in groups for symbolic in (False, True)]
    jobs = [(pg.rewrite(model), feeds) for model, feeds, _ in models]
    results = run_all(jobs, tmp_path, pg.get_library_path() if library else None)
    for (_, _, expected), (outputs, _) in zip(models, results, strict=True):
        assert_close(outputs, expected)


def test_without_the_choosing_function_the_run_fails(tmp_path, capfd):
    model, feeds, _ = side_by_side(SAME_SHAPES)
    model = pg.rewrite(model)
    del model.functions[-1]
    with pytest.raises(subprocess.CalledProcessError):
        list(run_all([(model, feeds)], tmp_path))
    assert "cannot be reshaped" in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore:repaired input")
@pytest.mark.parametrize(("target", "library"), [("custom", True), ("custom", False), ("standard", False)])
def test_corpus(target, library, tmp_path):
    cases = [corpus.Case(name) for name in corpus.SOUND_CASES]
    models = [pg.rewrite(case.training, target) for case in cases]
    jobs = [(model, case.feeds(model)) for model, case in zip(models, cases, strict=True)]
    results = run_all(jobs, tmp_path, pg.get_library_path() if library else None)
    for case, model, (outputs, _) in zip(cases, models, results, strict=True):
        case.assert_matches(dict(zip((output.name for output in model.graph.output), outputs, strict=True)))


TRAINING = """
import numpy as np, onnxruntime, onnx_poolgrad as pg
trainer = pg.Trainer("step.onnx", accumulate=2, max_grad_norm=0.5)
trainer.fit(np.load("data.npz"), 2, 4)
np.savez(f"{onnxruntime.__version__}.npz", loss=trainer.evaluate(np.load("data.npz")).loss, **trainer.state())
"""


def test_a_trainer_gives_the_same_state(tmp_path):
    ask = [os.environ["OLD_PYTHON"], "-c", "import onnxruntime; print(onnxruntime.__path__[0])"]
    (old := tmp_path / "old").mkdir()
    (old / "onnxruntime").symlink_to(subprocess.check_output(ask, text=True).strip())
    step = pg.export_training_graph(
        forward_of(classifier(nn.BatchNorm2d(4))), optimizer="sgd", learning_rate=0.1
    )
    onnx.save(step, tmp_path / "step.onnx")
    np.savez(tmp_path / "data.npz", **labelled(12))
    for first in ([], [str(old)]):
        paths = os.pathsep.join([*first, *sys.path])
        subprocess.run(
            [sys.executable, "-c", TRAINING], cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, check=True
        )
    before, now = (np.load(tmp_path / f"{version}.npz") for version in ("1.19.2", onnxruntime.__version__))
    for name, value in now.items():
        np.testing.assert_allclose(before[name], value, atol=1e-5)
