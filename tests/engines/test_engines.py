"""The standard target on other engines. Run one with `.ci/slow openvino`, `web` or `webgpu`."""

import contextlib
import copy

import numpy as np
import pytest
from torch import nn

import onnx_poolgrad as pg
from tests.engines.runners import RUNNERS
from tests.support.convolutions import depthwise_weight_gradient, random_convolutions
from tests.support.corpus import SOUND_CASES, Case
from tests.support.forward_pools import random_forward_cases
from tests.support.masked import masked_cases
from tests.support.pooling import OPS, assert_close, random_cases
from tests.support.recipe import NAN_AT, RECIPE
from tests.support.sessions import run_model
from tests.support.training import classifier, forward_of, labelled, names, stored

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:repaired input")]


@pytest.fixture(scope="module", params=RUNNERS, ids=lambda name: f"on_{name}_")
def runner(request):
    with contextlib.closing(RUNNERS[request.param]()) as opened:
        yield opened


def converted(model, runner):
    return pg.rewrite(model, "standard", engine=runner.engine)


@pytest.mark.parametrize("name", SOUND_CASES)
def test_corpus(runner, name):
    case = Case(name)
    models = [converted(case.training, runner)]
    if runner.engine == "onnxruntime":
        models.append(pg.rewrite(case.training, "custom"))
    for model in models:
        outputs = runner.run(model, case.feeds(model))
        case.assert_matches(dict(zip((output.name for output in model.graph.output), outputs, strict=True)))


def test_the_recipe(runner):
    forward = forward_of(classifier(nn.BatchNorm2d(4), nn.Dropout(0.3)))
    step = pg.export_training_graph(
        forward, optimizer="sgd", learning_rate=0.1, momentum=0.9, target="standard"
    )
    trainer = pg.Trainer(step, **RECIPE)
    model = converted(trainer.step_graph(), runner)
    values, outputs = copy.deepcopy(stored(model)), names(model.graph.output)
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in values]:
        model.graph.initializer.remove(tensor)  # OpenVINO takes a default for a constant.
    for seed in range(7):
        batch = labelled(4 + seed % 3, seed)
        if seed == NAN_AT:
            batch["input"][0] = np.nan
        else:
            trainer.step(batch)
        results = dict(zip(outputs, runner.run(model, values | batch), strict=True))
        values |= {name: results[f"{name}_next"] for name in values if f"{name}_next" in results}
    for name, expected in trainer.state().items():
        np.testing.assert_allclose(values[name], expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("op", OPS)
def test_random_geometries(runner, op):
    for index, case in enumerate(random_cases(op, 12, dtypes=(np.float32,))):
        for symbolic in (False, True):
            feeds = case.feeds(symbolic, dy_specials=(np.inf,) if index % 5 == 4 else ())
            assert_close(
                runner.run(converted(case.model(symbolic), runner), feeds), case.expected(feeds), case
            )


@pytest.mark.parametrize("op", OPS)
def test_float16(runner, op):
    case = random_cases(op, 2, dtypes=(np.float16,))[1]
    feeds = case.feeds()
    assert_close(runner.run(converted(case.model(), runner), feeds), case.expected(feeds), case)


@pytest.mark.parametrize("op", ["MaxPoolGrad", "MaxPoolWithPositions"])
def test_the_first_cell_wins_a_masked_window(runner, op):
    for case, symbolic, feeds in masked_cases(op, 18):
        outputs = runner.run(converted(case.model(symbolic), runner), feeds)
        assert_close(outputs[-1], case.expected(feeds)[-1], case)


def test_forward_pools(runner):
    for case in random_forward_cases(100):
        assert_close(runner.run(converted(case.model, runner), case.feeds), case.expected(), case)


def test_convolutions(runner):
    for model, feeds in random_convolutions(60):
        expected = run_model(model, feeds)["y"]
        assert_close(runner.run(converted(model, runner), feeds), [expected], model.graph.node[0])


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("rank", "stride"), [(1, 2), (2, 1), (2, 2), (3, 1)])
def test_depthwise_weight_gradient(runner, rank, stride, symbolic):
    model, feeds, expected = depthwise_weight_gradient(2, rank, stride, symbolic)
    assert_close(runner.run(converted(model, runner), feeds), expected)


@pytest.mark.parametrize(
    ("op", "change"),
    [
        ("AveragePoolGrad", lambda feeds: {"x_shape": feeds["x_shape"] + [0, 0, 9, 0]}),
        ("MaxPoolGradFromIndices", lambda feeds: {"Indices": feeds["Indices"] - 10**6}),
    ],
    ids=["dY", "Indices"],
)
def test_bad_input_fails(runner, op, change):
    case = random_cases(op, 2)[1]
    model, feeds = converted(case.model(symbolic=True), runner), case.feeds(symbolic=True)
    with pytest.raises(Exception, match=r"dY_does_not_fit_X|index_out_of_range|cannot be reshaped"):
        runner.run(model, {**feeds, **change(feeds)})
