"""RoiAlign and MaxRoiPool through export, against onnxruntime's own forward pass."""

import numpy as np
import pytest

import onnx_poolgrad as pg
from tests.support.graphs import parse
from tests.support.sessions import run_model

ALIGN = (
    'RoiAlign<mode = "{}", coordinate_transformation_mode = "{}", sampling_ratio = {}, spatial_scale = 0.5, '
)
NODES = [
    ALIGN.format(mode, corners, ratio) + "output_height = 2, output_width = 3>(x, rois, images)"
    for mode in ("avg", "max")
    for corners in ("half_pixel", "output_half_pixel")
    for ratio in (0, 2)
] + ["MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, both)"]
BOXES = [
    [1, 2, 11.3, 9.7],
    [-6, -5, 4.1, 20],
    [3.2, 3.3, 3.9, 3.4],
    [9, 8, 5, 2],
    [30, 30, 40, 40],
    [0, 0, 13, 11],
]


def step_of(node, target="custom"):
    forward = parse(
        f"""g (float[n, c, h, w] x, float[r, 4] rois, int64[r] images) => (float[r, c, 2, 3] y)
        <int64[1] one = {{1}}> {{
            numbers = Cast<to = 1>(images) column = Unsqueeze(numbers, one) both = Concat<axis = 1>(column,
            rois) y = {node}
        }}""",
        domains=(),
    )
    return forward, pg.export_training_graph(forward, "none", wrt="x", target=target)


def feeds_of(count=6):
    random = np.random.default_rng(0)
    return {
        "x": random.standard_normal((2, 2, 6, 7), np.float32),
        "rois": np.float32(BOXES)[:count],
        "images": np.arange(count) % 2,
        "y_grad": random.standard_normal((count, 2, 2, 3), np.float32),
    }


@pytest.mark.parametrize("node", NODES)
def test_every_form_gives_the_gradient_of_onnxruntimes_forward_pass(node):
    (forward, step), feeds = step_of(node), feeds_of()
    session, dy, expected = pg.create_session(forward), feeds.pop("y_grad"), np.zeros((2, 2, 6, 7))
    for index in np.ndindex(expected.shape):
        for sign in (1, -1):
            moved = feeds["x"].copy()
            moved[index] += sign * 2**-11
            expected[index] += (
                sign * 2**10 * np.sum(session.run(None, feeds | {"x": moved})[0] * np.float64(dy))
            )

    feeds["y_grad"] = dy
    native = run_model(step, feeds)["x_grad"]
    np.testing.assert_allclose(native, expected, atol=2e-3)
    others = [
        run_model(step, feeds, library=False)["x_grad"],
        run_model(step_of(node, "standard")[1], feeds, library=False)["x_grad"],
        pg.create_session(pg.rewrite(step, "extensions")).run(["x_grad"], feeds)[0],
    ]
    for other in others:
        np.testing.assert_allclose(other, native, atol=1e-5)


def gradient_alone(node, target):
    step = step_of(node, target)[1]
    del step.graph.output[0]
    step.graph.node.remove(next(node for node in step.graph.node if node.output[0] == "y"))
    return step


@pytest.mark.parametrize("node", [NODES[0], NODES[4], NODES[-1]])
@pytest.mark.parametrize("target", ["custom", "standard"])
def test_no_boxes_give_zeros_and_bad_ones_a_named_error(node, target):
    step = gradient_alone(node, target)
    np.testing.assert_array_equal(run_model(step, feeds_of(0))["x_grad"], np.zeros((2, 2, 6, 7)))
    for name, value, cause in (("rois", np.nan, "box"), ("rois", 1e12, "box"), ("images", 2, "batch.index")):
        feeds = feeds_of()
        feeds[name].flat[3] = value
        with pytest.raises(Exception, match=cause):
            run_model(step, feeds)
        if target == "custom":
            with pytest.raises(pg.PoolGradError, match=cause):
                pg.reference.evaluator(step).run(None, feeds)


@pytest.mark.parametrize(
    "pool",
    [
        "RoiAlign<output_height = 2, output_width = 2>(f, rois, images)",
        "MaxRoiPool<pooled_shape = [2, 2]>(f, both)",
    ],
)
def test_a_detectors_backbone_and_head_train_through_the_boxes(pool):
    """Each box lies on stripes that run across or down, which only the convolution can tell apart."""
    forward = parse(
        f"""g (float[n, 1, 16, 16] x, float[r, 4] rois, int64[r] images) => (float[r, 2] y)
        <int64[1] one = {{1}}, float[2, 1, 2, 2] filters = {{0.1, 0.2, 0.3, 0.1, 0.2, 0.3, 0.1, 0.3}}> {{
            numbers = Cast<to = 1>(images) column = Unsqueeze(numbers, one) both = Concat<axis = 1>(column,
            rois) c = Conv(x, filters) f = Abs(c) p = {pool} m = GlobalAveragePool(p) y = Flatten(m)
        }}""",
        domains=(),
    )
    stripes = np.resize(np.float32([1, -1]), (16, 8))
    image = np.concatenate([stripes, np.resize(np.float32([1, -1]), (8, 16)).T], axis=1)
    batch = {
        "x": image[None, None],
        "rois": [[0, 2, 6, 9], [9, 3, 14, 12]],
        "images": [0, 0],
        "labels": [0, 1],
    }
    trainer = pg.Trainer(pg.export_training_graph(forward, optimizer="sgd", learning_rate=0.5))
    losses = [trainer.step(batch) for _ in range(40)]
    assert losses[-1] < 0.05 < 0.5 < losses[0]
