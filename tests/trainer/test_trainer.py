from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from tests.support.graphs import parse
from tests.support.sessions import run_model
from tests.support.training import (
    assert_same_bits,
    classifier,
    forward_of,
    labelled,
    names,
    rows,
    segmenter,
    stored,
    torch_loss,
)


@pytest.fixture(scope="module")
def noisy_forward():
    return forward_of(classifier(nn.BatchNorm2d(4), nn.Dropout(0.3)))


@pytest.fixture(scope="module")
def plain_step():
    return pg.export_training_graph(forward_of(classifier()), optimizer="sgd", learning_rate=0.1)


@pytest.mark.parametrize("target", ["custom", "standard"])
@pytest.mark.parametrize("settings", [{"optimizer": "sgd", "momentum": 0.9}, {"optimizer": "adamw"}])
def test_ten_steps_a_save_and_ten_more_equal_twenty(noisy_forward, settings, target, tmp_path):
    step = pg.export_training_graph(noisy_forward, target=target, **settings)
    batches = [labelled(6, seed) for seed in range(20)]
    straight, first = (pg.Trainer(step, learning_rate=0.02, seed=5) for _ in range(2))

    expected = [straight.step(batch) for batch in batches]
    losses = [first.step(batch) for batch in batches[:10]]
    first.save(tmp_path / "step.onnx")
    second = pg.Trainer(tmp_path / "step.onnx")
    losses += [second.step(batch) for batch in batches[10:]]
    assert losses == expected
    assert_same_bits(second.state(), straight.state())
    assert second.step_graph() == straight.step_graph()


@pytest.mark.parametrize("stop_after", [2, 4, 5])
def test_fit_resumes_exactly_from_any_batch(noisy_forward, stop_after):
    step, data, seen = pg.export_training_graph(noisy_forward), labelled(22), []
    straight, first = pg.Trainer(step), pg.Trainer(step)
    straight.fit(data, epochs=3, batch_size=6)

    first.fit(data, 3, 6, on_step=lambda progress: seen.append(progress) or len(seen) == stop_after)
    second = pg.Trainer(first.step_graph())
    second.fit(data, 3 - stop_after // 4, on_step=seen.append)
    assert [(p.epoch, p.batch, p.batches) for p in seen] == [
        (e, b, 4) for e in (1, 2, 3) for b in (1, 2, 3, 4)
    ]
    assert_same_bits(second.state(), straight.state())


def visits(batch_dimension, count, **arguments):
    """The samples of each step of two epochs: with this model, a sample moves only its own weight."""
    kind = f"float[{batch_dimension}, {count}]"
    forward = parse(f"g ({kind} x) => ({kind} y) {{ y = Mul(x, w) }}", domains=())
    forward.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(count, np.float32), "w"))
    trainer = pg.Trainer(pg.export_training_graph(forward, "mse", "sgd"), seed=arguments.pop("seed", None))
    states = [trainer.state()["w"]]
    data = {"x": np.eye(count), "target": np.zeros((count, count))}
    trainer.fit(data, 2, on_step=lambda _: states.append(trainer.state()["w"]), **arguments)
    return [np.flatnonzero(change).tolist() for change in np.diff(states, axis=0)]


def test_each_epoch_is_a_new_order_of_all_samples():
    steps = visits("n", 10, batch_size=4)
    assert [len(step) for step in steps] == [4, 4, 2] * 2
    assert sorted(np.concatenate(steps[:3])) == sorted(np.concatenate(steps[3:])) == list(range(10))
    assert steps[:3] != steps[3:]
    assert steps == visits("n", 10, batch_size=4, seed=0) != visits("n", 10, batch_size=4, seed=1)


def test_a_fixed_batch_takes_the_samples_that_an_open_one_would():
    assert visits(4, 10, batch_size=3) == visits("n", 10, batch_size=3)
    assert [len(step) for step in visits(4, 40)] == [32, 8] * 2


@pytest.mark.parametrize("fixed", [None, 4])
def test_held_out_scores_are_those_of_one_batch_in_inference_mode(fixed):
    net, data, weights = segmenter().append(nn.BatchNorm2d(4)), labelled(10, per_pixel=True), [1, 5, 0.1, 2]
    data["labels"][4:8] = data["labels"][9, :5] = 255
    step = pg.export_training_graph(forward_of(net, fixed), class_weights=weights, ignore_index=255)
    scores = pg.Trainer(step).evaluate(data, batch_size=4)

    expected = torch_loss(net.eval(), data, weight=torch.tensor(weights), ignore_index=255)
    is_right = net(torch.tensor(data["input"])).argmax(1).numpy() == data["labels"]
    assert scores.loss == pytest.approx(expected.item(), rel=1e-5)
    assert scores.accuracy == is_right[data["labels"] != 255].mean()


@pytest.mark.parametrize("target", ["custom", "standard"])
def test_the_inference_model_is_the_trained_net_in_inference_mode(target):
    net, data = classifier(nn.BatchNorm2d(4), nn.Dropout(0.3)), labelled(64)
    forward = forward_of(net)
    onnx.helper.set_model_props(forward, {"classes": "a,b,c,d"})
    trainer = pg.Trainer(pg.export_training_graph(forward, freeze="0.*", target=target), learning_rate=0.05)
    losses = trainer.fit(data, epochs=5, batch_size=16)
    model = pg.Trainer(trainer.step_graph()).inference_model()

    assert losses[-1] < 0.7 * losses[0]
    onnx.checker.check_model(model, full_check=True)
    assert (model.graph.input, model.graph.output) == (forward.graph.input, forward.graph.output)
    assert model.metadata_props == forward.metadata_props
    assert set(names(model.graph.initializer)) == set(names(forward.graph.initializer))
    kept = [node.op_type for node in forward.graph.node if node.op_type not in ("Constant", "Dropout")]
    assert [node.op_type for node in model.graph.node if node.op_type != "Identity"] == kept
    net.load_state_dict({name: torch.tensor(value) for name, value in trainer.state().items()}, strict=False)
    got = run_model(model, {"input": data["input"]}, library=False)["output"]
    np.testing.assert_allclose(got, net.eval()(torch.tensor(data["input"])).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("y = Dropout(a, ratio, on)", 0.75),
        ("u = RandomUniformLike(a) m = Less(u, ratio) k = Cast<to = 1>(m) y = Mul(a, k)", 0.25),
        ("s = Shape(a) p = Expand(ratio, s) k = Bernoulli(p) y = Mul(a, k)", 0.25),
    ],
)
def test_masks_are_random_and_new_at_each_step(body, kept):
    size = 40_000
    forward = parse(
        f"g (float[1, {size}] x) => (float[1, {size}] y) <float ratio = {{0.25}}, bool on = {{1}}>"
        f"{{ a = Mul(x, w) {body} }}",
        domains=(),
    )
    forward.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(size, np.float32), "w"))
    trainer = pg.Trainer(pg.export_training_graph(forward, "l1", "sgd", learning_rate=size / 8))
    states = [trainer.state()["w"]]
    for _ in range(2):
        trainer.step({"x": np.ones((1, size)), "target": np.zeros((1, size))})
        states.append(trainer.state()["w"])
    changes = np.diff(states, axis=0)

    first, second = changes != 0
    np.testing.assert_allclose(changes[changes != 0], -1 / 8 / (0.75 if "Dropout" in body else 1), rtol=1e-5)
    assert first.mean() == pytest.approx(kept, abs=0.01)
    for other in (second, *(np.roll(first, shift) for shift in (1, 2, 200))):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.02


def test_a_loss_that_is_not_finite_leaves_the_state(noisy_forward):
    trainer, batch = pg.Trainer(pg.export_training_graph(noisy_forward)), labelled(6)
    trainer.step(batch)
    before = trainer.step_graph()
    batch["input"][0, 0, 0, 0] = np.nan
    with pytest.raises(pg.PoolGradError, match=r"the loss is nan.*'input' holds NaN"):
        trainer.step(batch)
    assert trainer.step_graph() == before


def test_fit_goes_back_to_the_last_weights_whose_loss_was_finite():
    forward = parse("g (float[n] x) => (float[n] y) <float[1] w = {1}> { y = Mul(x, w) }", domains=())
    trainer = pg.Trainer(pg.export_training_graph(forward, "mse", "sgd", learning_rate=5e11))
    with pytest.raises(pg.PoolGradError, match=r"the loss is inf.*lower learning rate"):
        trainer.fit({"x": [1], "target": [0]}, epochs=5)
    # The weights were 1, -1e12 and 1e24, whose square is too large.
    assert trainer.state()["w"] == pytest.approx(-1e12)


def test_a_gradient_that_is_not_finite_leaves_the_state():
    forward = parse(
        "g (float[n] x) => (float[n] y) <float[1] w = {0}> { r = Sqrt(w) y = Add(x, r) }", domains=()
    )
    trainer = pg.Trainer(pg.export_training_graph(forward, "mse", "sgd"))
    with pytest.raises(pg.PoolGradError, match="'w' would no longer be finite"):
        trainer.step({"x": [1], "target": [0]})
    assert trainer.state()["w"] == 0


def test_other_number_types_and_layouts_are_converted(plain_step):
    batch = labelled(5)
    expected = pg.Trainer(plain_step).step(batch)
    for convert_input, convert_labels in [
        (lambda x: x.astype(np.float64), lambda y: y.astype(np.int32)),
        (np.asfortranarray, lambda y: y.astype(np.uint8)),
        (torch.tensor, lambda y: y.astype(float).tolist()),
    ]:
        converted = {"input": convert_input(batch["input"]), "labels": convert_labels(batch["labels"])}
        assert pg.Trainer(plain_step).step(converted) == expected


def test_answers_may_leave_out_last_axes_of_size_one():
    pooled, batch = segmenter().append(nn.AdaptiveAvgPool2d(1)), labelled(5)
    loss = pg.Trainer(pg.export_training_graph(forward_of(pooled))).step(batch)
    assert loss == pytest.approx(torch_loss(pooled.append(nn.Flatten()), batch).item(), rel=1e-5)


def test_a_step_graph_of_format_1_still_resumes():
    """The sample was saved by release 0.1.0, two batches of 6 into its second epoch on this data."""
    trainer, data, seen = (
        pg.Trainer(Path(__file__).with_name("samples") / "step-format-1.onnx"),
        labelled(22),
        [],
    )
    net = classifier(nn.BatchNorm2d(4), nn.Dropout(0.3)).eval()
    net.load_state_dict({name: torch.tensor(value) for name, value in trainer.state().items()}, strict=False)
    assert trainer.evaluate(data).loss == pytest.approx(torch_loss(net, data).item(), rel=1e-5)
    trainer.fit(data, on_step=seen.append)
    assert [(progress.epoch, progress.batch) for progress in seen] == [(2, 3), (2, 4)]


GOOD = labelled(3)
EXPECTS = r"; the graph expects 'input': float32 \[batch, 2, 8, 8\], 'labels': int64 \[batch\]"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": GOOD["input"], "labels": GOOD["labels"]}, "lacks 'input' and has 'x'" + EXPECTS),
        (GOOD["input"], "not a mapping"),
        (GOOD | {"input": GOOD["input"].transpose(0, 2, 3, 1)}, r"shape \[3, 8, 8, 2\]" + EXPECTS),
        (GOOD | {"labels": np.eye(4)[:3]}, r"'labels' has the shape \[3, 4\]"),
        (GOOD | {"labels": [0, 1]}, "3 in 'input', 2 in 'labels'"),
        (GOOD | {"labels": [0, 1, 4]}, "holds 4; the graph expects labels from 0 to 3"),
        (GOOD | {"labels": [0, -1, 3]}, "holds -1"),
        (GOOD | {"labels": [0, 1.5, 3]}, "holds 1.5"),
        (GOOD | {"labels": ["a", "b", "c"]}, "not numbers"),
        (GOOD | {"labels": [[0], [1, 2]]}, "no array"),
        (GOOD | {"labels": [-100] * 3}, "none of its labels counts"),
        (rows(GOOD, slice(0)), "empty|no samples"),
    ],
)
@pytest.mark.parametrize("method", ["step", "fit"])
def test_data_that_does_not_fit_is_explained(plain_step, method, data, message):
    trainer = pg.Trainer(plain_step)
    with pytest.raises(pg.PoolGradError, match=message):
        getattr(trainer, method)(data)
    assert all(np.array_equal(value, stored(plain_step)[name]) for name, value in trainer.state().items())


def test_fit_passes_over_a_batch_in_which_nothing_counts(plain_step):
    trainer, alone = pg.Trainer(plain_step), pg.Trainer(plain_step)
    losses = trainer.fit(GOOD | {"labels": [-100, 2, -100]}, batch_size=1)
    assert losses == [alone.step({"input": GOOD["input"][1:2], "labels": [2]})]
    assert_same_bits(trainer.state(), alone.state())


@pytest.mark.parametrize("key", ["onnx_poolgrad.forward", "onnx_poolgrad.position"])
def test_damaged_metadata_is_named(plain_step, key):
    step = pg.Trainer(plain_step).step_graph()
    entry = next(entry for entry in step.metadata_props if entry.key == key)
    entry.value = entry.value[:-9]
    with pytest.raises(pg.PoolGradError, match=f"{key} is damaged"):
        pg.Trainer(step)


def test_a_graph_without_metadata_trains_but_has_no_inference_model(plain_step):
    step = pg.Trainer(plain_step).step_graph()
    del step.metadata_props[:]
    trainer = pg.Trainer(step)
    assert trainer.step(GOOD) == pg.Trainer(plain_step).step(GOOD)
    with pytest.raises(pg.PoolGradError, match="does not record its forward model"):
        trainer.inference_model()
