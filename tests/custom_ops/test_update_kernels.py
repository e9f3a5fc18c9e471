"""AdamWUpdate and SgdUpdate, their forms for many weights, and L2Norm."""

import numpy as np
import onnxruntime as ort
import pytest
import torch

from tests.custom_ops import one_node
from tests.custom_ops.judging import (
    ABSENT,
    assert_near,
    assert_refuses,
    assert_same_bits,
    leaf,
    normal,
    on_each_isa,
)

SHAPES = [(), (0, 3), (151, 3, 67)]
ADAMW_OUTPUTS, SGD_OUTPUTS = ["next_W", "next_Mean", "next_Square"], ["next_W", "next_Velocity"]


def scalars(**values):
    return {name: np.array(value, np.float32) for name, value in values.items()}


def adamw_feeds(shape):
    """At a step so late that the bias corrections are 1."""
    tensors = {name: normal(seed, *shape) for seed, name in enumerate(["W", "dW", "Mean", "Square"])}
    np.abs(tensors["Square"], out=tensors["Square"])
    return tensors | scalars(
        mean_rate=0.1, square_rate=0.01, retained=1 - 0.05 * 0.2, step_size=0.05, eps=1e-3
    )


def sgd_feeds(shape, has_velocity=True):
    tensors = {
        "W": normal(0, *shape),
        "dW": normal(1, *shape),
        "Velocity": normal(2, *shape) if has_velocity else ABSENT,
    }
    return tensors | scalars(learning_rate=0.1, momentum=0.9, weight_decay=0.2)


def stepped(feeds, optimizer_type, state, **settings):
    weight = leaf(feeds["W"])
    weight.grad = leaf(feeds["dW"]).detach()
    optimizer = optimizer_type([weight], weight_decay=0.2, **settings)
    moments = {key: leaf(feeds[name]).detach() for key, name in state.items()}
    optimizer.state[weight] = {"step": torch.tensor(1e6), **moments}
    optimizer.step()
    return [weight, *moments.values()]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_adamw(shape):
    feeds, state = adamw_feeds(shape), {"exp_avg": "Mean", "exp_avg_sq": "Square"}
    expected = stepped(feeds, torch.optim.AdamW, state, lr=0.05, betas=(0.9, 0.99), eps=1e-3)
    for results in on_each_isa("AdamWUpdate", feeds, ADAMW_OUTPUTS):
        for result, judged in zip(results, expected, strict=True):
            assert_near(result, judged, 3e-7)


@pytest.mark.parametrize("has_velocity", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sgd(shape, has_velocity):
    feeds, state = sgd_feeds(shape, has_velocity), {"momentum_buffer": "Velocity"} if has_velocity else {}
    weight, *velocity = stepped(feeds, torch.optim.SGD, state, lr=0.1, momentum=0.9 * has_velocity)
    for results in on_each_isa("SgdUpdate", feeds, SGD_OUTPUTS):
        assert_near(results[0], weight, 3e-7)
        assert_near(results[1], velocity[0] if has_velocity else ABSENT, 3e-7)


@pytest.mark.parametrize(
    ("op", "make_feeds", "outputs"),
    [("AdamWUpdate", adamw_feeds, ADAMW_OUTPUTS), ("SgdUpdate", sgd_feeds, SGD_OUTPUTS)],
)
def test_outputs_bound_to_their_inputs(op, make_feeds, outputs):
    feeds = make_feeds(SHAPES[-1])
    session = one_node.session(op, feeds, outputs, threads=3)
    expected = session.run(None, feeds)
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in feeds.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in outputs:
        binding.bind_ortvalue_output(name, values[name.removeprefix("next_")])
    session.run_with_iobinding(binding)
    assert_same_bits([feeds[name.removeprefix("next_")] for name in outputs], expected)


def test_an_update_leaves_the_thread_its_denormal_numbers():
    tiny = np.float32(1e-40)
    one_node.run("AdamWUpdate", adamw_feeds((9,)), ADAMW_OUTPUTS)
    assert (tiny * np.float32(2)).view(np.int32) == 2 * tiny.view(np.int32) > 0


@pytest.mark.parametrize("size", [1e-30, 1, 5e35])
@pytest.mark.parametrize("shape", [*SHAPES, (300_001,)], ids=str)
def test_the_norm(shape, size):
    x = np.asarray(normal(0, *shape) * np.float32(size))
    for (total,) in on_each_isa("L2Norm", {"X": x}, ["Y"]):
        assert total.tolist() == [np.float32(leaf(x).square().sum().sqrt().item())]


@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_the_norm_shows_what_is_not_finite(value):
    x = normal(0, 99)
    x[50] = value
    for (total,) in on_each_isa("L2Norm", {"X": x}, ["Y"]):
        np.testing.assert_equal(total, [abs(value)])


def joined(weights, outputs, is_taken=True, factor=0.5):
    """The feeds and the outputs of one node for all these weights' feeds."""
    feeds = {"is_taken": np.array(is_taken), **scalars(factor=factor)}
    feeds |= {f"{name}{place}": x for place, each in enumerate(weights) for name, x in each.items()}
    return feeds, [f"{name}{place}" for place in range(len(weights)) for name in outputs]


MANY = [*SHAPES, (5,), (70_001,), (33, 2)]


@pytest.mark.parametrize("is_taken", [False, True])
@pytest.mark.parametrize(
    ("op", "weights", "outputs"),
    [
        ("AdamWUpdate", list(map(adamw_feeds, MANY)), ADAMW_OUTPUTS),
        ("SgdUpdate", [sgd_feeds(shape, place % 2) for place, shape in enumerate(MANY)], SGD_OUTPUTS),
    ],
)
def test_one_node_for_many_weights(op, weights, outputs, is_taken):
    expected = []
    for feeds in weights:
        halved = feeds | {"dW": np.asarray(feeds["dW"] * np.float32(0.5))}
        olds = [feeds[name.removeprefix("next_")] for name in outputs]
        expected += one_node.run(op, halved, outputs) if is_taken else olds
    for results in on_each_isa(op + "s", *joined(weights, outputs, is_taken)):
        assert_same_bits(results, expected)


def by_rows(feeds, rows):
    leading = {"is_taken": np.array(True), **scalars(factor=1), "rows": np.array(rows, np.int64)}
    return leading | feeds | {"dW": feeds["dW"][leading["rows"]]}


@pytest.mark.parametrize("rows", [[], [0, 1, 7, 7, 7], [*range(3, 900, 2), 899, 899]], ids=len)
@pytest.mark.parametrize(
    ("name", "feeds", "outputs"),
    [
        ("AdamW", adamw_feeds((900, 43)), ADAMW_OUTPUTS),
        ("Sgd", sgd_feeds((900, 43)), SGD_OUTPUTS),
        ("Sgd", sgd_feeds((900, 1), False), SGD_OUTPUTS),
    ],
)
def test_a_table_moves_as_by_its_dense_gradient(name, feeds, outputs, rows):
    dense = np.zeros_like(feeds["dW"])
    dense[rows] = feeds["dW"][rows]
    expected = one_node.run(f"{name}Update", feeds | {"dW": dense}, outputs)
    for results in on_each_isa(f"{name}TableUpdate", by_rows(feeds, rows), outputs):
        assert_same_bits(results, expected)


@pytest.mark.parametrize("rows", [[2, 1], [-1, 0], [0, 4]], ids=str)
def test_a_tables_rows_must_ascend_within_it(rows):
    feeds = by_rows(sgd_feeds((4, 3)), [0, 1])
    assert_refuses(
        "SgdTableUpdate", feeds, SGD_OUTPUTS, {"rows": np.int64(rows)}, "ascending numbers from 0 to 3"
    )


def test_the_norm_of_many_is_that_of_their_norms():
    feeds = {f"X{place}": np.asarray(normal(place, *shape)) for place, shape in enumerate(MANY)}
    norms = np.array([np.sqrt(np.square(x, dtype=float).sum()) for x in feeds.values()], np.float32)
    for (total,) in on_each_isa("L2Norm", feeds, ["Y"]):
        assert total.tolist() == [np.float32(np.sqrt(np.square(norms, dtype=float).sum()))]


def test_a_node_for_many_weights_needs_whole_groups_of_ports():
    feeds, outputs = joined([sgd_feeds((4,))] * 2, SGD_OUTPUTS)
    assert_refuses("SgdUpdates", feeds, outputs, {"dW1": ABSENT}, r"dW has shape \[0\], expected \[4\]")
    with pytest.raises(Exception, match="has 3 outputs, expected 4"):
        one_node.run("SgdUpdates", feeds, outputs[:-1])
    del feeds["weight_decay1"]
    with pytest.raises(Exception, match="has 13 inputs, expected 8 and then groups of 6"):
        one_node.run("SgdUpdates", feeds, outputs)


def test_bad_input():
    adamw, sgd = (
        ("AdamWUpdate", adamw_feeds((4,)), ADAMW_OUTPUTS),
        ("SgdUpdate", sgd_feeds((4,)), SGD_OUTPUTS),
    )
    assert_refuses(*adamw, {"Square": ABSENT}, r"Square has shape \[0\], expected \[4\]")
    assert_refuses(*adamw, {"eps": normal(0, 1)}, r"eps has shape \[1\], expected \[\]")
    assert_refuses(*sgd, {"Velocity": normal(0, 3)}, r"Velocity has shape \[3\], expected \[4\], or \[0\]")
