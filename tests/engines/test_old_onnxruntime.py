"""onnxruntime 1.19.2, on which onnxruntime-training ended. Our library loads there, and our pools are right.

Its forward pools differ from today's, and it ignores the overloads of functions.
OLD_PYTHON names an interpreter that has it; `.ci/slow old-onnxruntime` makes one.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import onnx_poolgrad as pg
from tests.support import corpus
from tests.support.forward_pools import random_forward_cases
from tests.support.masked import masked_cases
from tests.support.pooling import OPS, Case, assert_close, random_cases
from tests.support.several_nodes import side_by_side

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


def test_the_library_serves_nodes_that_have_different_bodies(tmp_path):
    groups = [SAME_SHAPES, *(random_cases(op, 5, seed=1, dtypes=(np.float32,)) for op in OPS)]
    models = [side_by_side(cases, symbolic) for cases in groups for symbolic in (False, True)]
    jobs = [(pg.rewrite(model), feeds) for model, feeds, _ in models]
    results = run_all(jobs, tmp_path, pg.get_library_path())
    for (_, _, expected), (outputs, _) in zip(models, results, strict=True):
        assert_close(outputs, expected)


def test_without_the_library_such_nodes_fail(tmp_path, capfd):
    model, feeds, _ = side_by_side(SAME_SHAPES)
    with pytest.raises(subprocess.CalledProcessError):
        list(run_all([(pg.rewrite(model), feeds)], tmp_path))
    assert "register_the_library_or_upgrade" in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore:repaired input")
@pytest.mark.parametrize(("target", "library"), [("custom", True), ("standard", False)])
def test_corpus(target, library, tmp_path):
    cases = [corpus.Case(name) for name in corpus.SOUND_CASES]
    models = [pg.rewrite(case.training, target) for case in cases]
    jobs = [(model, case.feeds(model)) for model, case in zip(models, cases, strict=True)]
    results = run_all(jobs, tmp_path, pg.get_library_path() if library else None)
    for case, model, (outputs, _) in zip(cases, models, results, strict=True):
        case.assert_matches(dict(zip((output.name for output in model.graph.output), outputs, strict=True)))
