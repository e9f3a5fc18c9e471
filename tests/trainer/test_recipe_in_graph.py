"""A bare session that feeds each `_next` back trains as Trainer does."""

import copy
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.format.recipe import Status
from onnx_poolgrad.io.state_files import StateFile, write_state
from tests.support.graphs import parse
from tests.support.recipe import NAN_AT, RECIPE, BareLoop, half_batches, half_step_graph
from tests.support.training import assert_same_bits, classifier, forward_of, labelled, stored, torch_loss


def assert_same_state(bare, trainer):
    """The counters too."""
    expected = stored(trainer.step_graph())
    is_between_updates = expected["recipe/accumulated_share"]
    for name, value in bare.state.items():
        if is_between_updates or not name.endswith("/accumulated"):
            np.testing.assert_allclose(
                np.float64(value), np.float64(expected[name]), 1e-5, 1e-7, err_msg=name
            )


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("target", ["custom", "standard"])
def test_the_whole_recipe_at_once(target, optimizer):
    trainer = pg.Trainer(half_step_graph(target, optimizer), seed=5, **RECIPE)
    step, norms = trainer.step_graph(), []
    onnx.checker.check_model(step, full_check=True)
    plain = onnxruntime.InferenceSession(step.SerializeToString()) if target == "standard" else None
    bare = BareLoop(step, plain)
    for index, batch in enumerate(half_batches()):
        before, outputs = bare.state, bare.step(batch)
        if index == NAN_AT:
            assert outputs["recipe/status"] == Status.NOT_FINITE
            assert_same_bits(bare.state, before)
            with pytest.raises(pg.PoolGradError, match="holds NaN"):
                trainer.step(batch)
        else:
            assert trainer.step(batch) == pytest.approx(outputs["loss"], rel=1e-5)
            norms.append(outputs["recipe/gradient_norm"])
        assert_same_state(bare, trainer)
    assert bare.overflows
    assert bare.state["recipe/updates"] == 6
    assert max(norms) > RECIPE["max_grad_norm"]


def test_a_bare_session_follows_pytorch():
    net, weights = classifier(), [0.2, 1, 3, 1]
    step = pg.export_training_graph(
        forward_of(net), optimizer="sgd", learning_rate=0.1, class_weights=weights
    )
    settings = {"accumulate": 2, "schedule": 2, "total_updates": 4}
    feeds = {f"recipe/{name}": np.array(value, np.int32) for name, value in settings.items()}
    bare, optimizer = BareLoop(step), torch.optim.SGD(net.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    for seed in range(4):
        whole = labelled(9, seed)
        for part in (slice(2), slice(2, 9)):
            bare.step(
                {name: x[part] for name, x in whole.items()}
                | feeds
                | {"recipe/max_grad_norm": np.array(0.8, "f")}
            )
        optimizer.zero_grad()
        torch_loss(net, whole, weight=torch.tensor(weights)).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.8)
        optimizer.step()
        scheduler.step()
    for name, weight in net.named_parameters():
        np.testing.assert_allclose(bare.state[name], weight.detach(), atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def step():
    return pg.export_training_graph(
        forward_of(classifier(nn.BatchNorm2d(4), nn.Dropout(0.3))), optimizer="adamw"
    )


@pytest.mark.parametrize("target", ["custom", "standard", "extensions"])
def test_a_run_goes_on_from_between_two_updates_on_any_target(step, target):
    trainer, batches = pg.Trainer(step, **RECIPE), [labelled(4 + seed % 3, seed) for seed in range(7)]
    for batch in batches[:3]:
        trainer.step(batch)
    saved = pg.rewrite(trainer.step_graph(), target)
    bare, resumed = BareLoop(saved), pg.Trainer(saved)
    for batch in batches[3:]:
        loss = trainer.step(batch)
        assert [bare.step(batch)["loss"], resumed.step(batch)] == pytest.approx([loss, loss], rel=1e-4)
    assert_same_state(bare, resumed)


@pytest.mark.parametrize("empty", [(0,), (1,), (0, 1), (1, 2)])
def test_a_batch_without_a_label_keeps_its_place(step, empty):
    trainer = pg.Trainer(step, accumulate=2)
    bare = BareLoop(trainer.step_graph())
    for index in range(4):
        batch = labelled(5, index) | ({"labels": np.full(5, -100)} if index in empty else {})
        assert np.isnan(trainer.step(batch)) == (index in empty)
        assert bare.step(batch)["recipe/status"] == (Status.NO_LOSS if index in empty else Status.TAKEN)
        assert_same_state(bare, trainer)


@pytest.mark.parametrize(
    ("settings", "change", "status"),
    [
        ({}, {"input": np.full((5, 2, 8, 8), np.nan, "f")}, Status.NOT_FINITE),
        ({}, {"input": np.full((5, 2, 8, 8), np.inf, "f")}, Status.NOT_FINITE),
        ({}, {"input": labelled(5)["input"] * 1e30}, Status.NOT_FINITE),  # in the running variance alone
        ({}, {"learning_rate": np.array(np.inf, "f")}, Status.NOT_FINITE),
        ({}, {"labels": np.full(5, -100)}, Status.NO_LOSS),
        ({"schedule": "cosine"}, {}, Status.NO_RATE),
        ({"schedule": lambda updates: 0.1}, {}, Status.NO_RATE),
    ],
)
def test_a_step_that_cannot_be_taken_returns_its_state(step, settings, change, status):
    bare = BareLoop(pg.Trainer(step, **settings).step_graph())
    before = bare.state
    assert bare.step(labelled(5) | change)["recipe/status"] == status
    assert_same_bits(bare.state, before)


def test_the_accumulators_take_no_room_until_they_are_needed(step):
    bare = BareLoop(step)
    bare.step(labelled(5))
    assert {value.size for name, value in bare.state.items() if name.endswith("/accumulated")} == {1}


def test_each_step_and_each_seed_has_its_own_masks(step):
    losses = []
    for seed in (0, 1, 0):
        bare = BareLoop(pg.Trainer(step, seed=seed, learning_rate=0).step_graph())
        losses += [bare.step(labelled(5))["loss"].item() for _ in range(3)]
    assert len(set(losses[:6])) == 6
    assert losses[6:] == losses[:3]


def test_the_gradients_of_a_float16_graph_come_out_unscaled():
    forward = parse("g (float16[n] x) => (float16[n] y) { y = Mul(x, w) }", domains=())
    forward.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1, np.float16), "w"))
    bare = BareLoop(pg.export_training_graph(forward, "l1", "sgd", wrt="x"))
    outputs = bare.step({"x": np.float16([0.5]), "target": np.float16([0])})
    assert bare.state["recipe/loss_scale"] > 1000
    assert (outputs["w_grad"].item(), outputs["x_grad"].item()) == (0.5, 1)


@pytest.mark.parametrize("loss", ["mse", "bce", "cross-entropy"])
def test_a_batch_counts_by_its_pixels_with_no_second_forward_pass(loss):
    forward = parse(
        """g (float[n, 1, h, w] x) => (float[n, 2, p, q] y) <float[2, 1, 2, 2] k = {1, 2, 3, 4, 4, 3, 2, 1}> {
            y = Conv<strides = [2, 2]>(x, k)
        }""",
        domains=(),
    )
    step = pg.export_training_graph(forward, loss, "sgd", target="standard")
    plain = pg.export_training_graph(forward, loss, target="standard")
    convolutions = [[node.op_type for node in x.graph.node].count("Conv") for x in (step, plain)]
    assert convolutions[0] == convolutions[1]
    trainer, random = pg.Trainer(step, accumulate=3), np.random.default_rng(0)
    bare = BareLoop(trainer.step_graph())
    for size in (2, 3, 1, 2):
        batch = {"x": np.float32(random.normal(size=(2, 1, 2 * size, 4)))}
        if loss == "cross-entropy":
            batch["labels"] = random.integers(2, size=(2, size, 2))
        else:
            batch["target"] = np.float32(random.random((2, 2, size, 2)))
        bare.step(batch)
        trainer.step(batch)
        assert_same_state(bare, trainer)


def test_means_that_are_out_of_proportion_are_refused():
    forward = parse(
        """g (float[n, 2] x) => (float[n, 2] a, float[n, 2] b) <float[2, 2] u = {1, 2, 3, 4}> {
            a = MatMul(x, u) b = Neg(a)
        }""",
        domains=(),
    )
    step = pg.export_training_graph(forward, ["cross-entropy"] * 2, "sgd", prediction=["a", "b"])
    trainer = pg.Trainer(step, accumulate=2)
    even = {"x": np.eye(2, dtype="f"), "a_labels": np.array([0, 1]), "b_labels": np.array([1, 1])}
    uneven = even | {"b_labels": np.array([1, -100])}
    trainer.step(even)
    bare, resumed = BareLoop(trainer.step_graph()), pg.Trainer(trainer.step_graph())
    before = copy.copy(bare.state)
    assert bare.step(uneven)["recipe/status"] == Status.OUT_OF_PROPORTION
    assert_same_bits(bare.state, before)
    with pytest.raises(pg.PoolGradError, match="not in proportion"):
        resumed.step(uneven)
    bare.step(even)
    resumed.step(even)
    assert bare.state["recipe/updates"] == 1
    assert_same_state(bare, resumed)


def linear(nodes, signature="(float[n, 2] x) => (float[n, 2] y)", stored="", opset=17):
    return parse(f"g {signature} <float[2, 2] w = {{1, 2, 3, 4}} {stored}> {{ {nodes} }}", opset, ())


def test_a_batch_of_a_summed_loss_counts_by_its_weight():
    forward = linear("a = MatMul(x, w) y = ReduceSum<keepdims = 0>(a)", "(float[n, 2] x) => (float y)")
    bare = BareLoop(pg.export_training_graph(forward, optimizer="sgd", loss_output="y", learning_rate=1))
    for weight in (0.25, 0.5, 3):
        settings = {"recipe/batch_weight": np.array(weight, "f"), "recipe/accumulate": np.array(3, np.int32)}
        bare.step({"x": np.ones((1, 2), "f")} | settings)
    np.testing.assert_allclose(bare.state["w"], np.array([[1, 2], [3, 4]]) - 3.75)


def test_the_loss_scale_reaches_the_gradient_of_every_output():
    forward = parse(
        "g (float16[n] x) => (float16 y, float16[n] z) { z = Mul(x, w) y = ReduceSum<keepdims = 0>(z) }",
        domains=(),
    )
    forward.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1, np.float16), "w"))
    bare = BareLoop(pg.export_training_graph(forward, None, "sgd", learning_rate=1))
    outputs = bare.step({"x": np.float16([1]), "y_grad": np.array(0.25, "e"), "z_grad": np.float16([0.5])})
    assert (outputs["w_grad"].item(), bare.state["w"].item()) == (0.75, 0.25)


def test_an_output_of_unknown_rank_is_not_taken_for_a_loss():
    forward = linear("a = MatMul(x, w) y = Reshape(a, s)", "(float[n, 2] x, int64[k] s) => (float[] y)")
    bare = BareLoop(pg.export_training_graph(forward, None, "sgd", learning_rate=1))
    bare.step({"x": np.eye(2, dtype="f"), "s": np.array([4]), "y_grad": np.ones(4, "f")})
    np.testing.assert_array_equal(bare.state["w"], [[0, 1], [2, 3]])


def test_the_recipe_is_valid_at_the_lowest_opset():
    step = pg.export_training_graph(linear("y = MatMul(x, w)", opset=13), optimizer="sgd", opset=13)
    onnx.checker.check_model(step, full_check=True)


def test_a_net_may_use_names_like_the_step_graphs():
    forward = linear(
        """"recipe/rate" = MatMul(x, w)
        y, p, q = BatchNormalization<training_mode = 1, momentum = 0.5>("recipe/rate", s, b, m_next, v)""",
        stored="".join(f", float[2] {name} = {{1, 1}}" for name in ("s", "b", "m_next", "v")),
    )
    trainer = pg.Trainer(pg.export_training_graph(forward, optimizer="sgd"))
    trainer.step({"x": np.eye(2, dtype="f"), "labels": np.array([0, 1])})
    np.testing.assert_allclose(trainer.state()["m_next"], [1.5, 2])


@pytest.mark.parametrize(
    ("name", "default"),
    [
        ("recipe/accumulate", np.int32(0)),
        ("recipe/accumulate", np.int32([2, 2])),
        ("recipe/accumulate", np.float32(2.5)),
        ("recipe/schedule", np.int32(4)),
        ("recipe/loss_scale", np.float32(0)),
        ("recipe/accumulated_share", None),
        ("optimizer/w1/accumulated", np.zeros((1, 8), "f")),
    ],
)
def test_a_damaged_default_is_named(name, default):
    step = half_step_graph()
    (tensor,) = (tensor for tensor in step.graph.initializer if tensor.name == name)
    step.graph.initializer.remove(tensor)
    if default is not None:
        step.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(default), name))
    with pytest.raises(pg.PoolGradError, match=name):
        pg.Trainer(step)


def test_a_state_files_scalars_are_checked_and_kept_finite(tmp_path):
    trainer, path = pg.Trainer(half_step_graph(), max_grad_norm=1e300), tmp_path / "state.safetensors"
    trainer.save_state(path)
    metadata = StateFile(path).metadata

    def load(name, value):
        write_state(path, trainer.state(), {**metadata, "onnx_poolgrad.scalars": json.dumps({name: value})})
        trainer.load_state(path)

    for name, value in [("accumulate", 0), ("accumulate", 2.5), ("steps", 10**400), ("loss_scale", 10**400)]:
        with pytest.raises(pg.PoolGradError, match=name):
            load(f"recipe/{name}", value)
    load("recipe/loss_scale", 1e300)
    batch = half_batches()[0]
    assert pg.Trainer(trainer.step_graph()).step(batch) == trainer.step(batch)
