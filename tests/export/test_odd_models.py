"""Valid models and data that are easy to get wrong without a word."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.errors import DataError, PoolGradWarning
from tests.support.gradients import export_from_torch
from tests.support.graphs import parse
from tests.support.heads import net
from tests.support.sessions import open_session, run_model
from tests.support.training import assert_gradients_match

pytestmark = pytest.mark.filterwarnings("error::onnx_poolgrad.errors.PoolGradWarning")

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


@pytest.mark.parametrize("guard", ["attention", "is_nan"])
def test_a_wholly_masked_row_gets_no_gradient(guard):
    text = {
        "attention": "y = Attention<scale = 1.0>(q, k, v, mask)",
        "is_nan": """t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t)
            zero = Constant<value_float = 0.0>()
            never = Log(zero) bias = Where(mask, zero, never) b = Add(s, bias) p = Softmax(b) bad = IsNaN(p)
            safe = Where(bad, zero, p) y = MatMul(safe, v)""",
    }[guard]
    head = "g (float[1,1,2,4] q, float[1,1,2,4] k, float[1,1,2,4] v, bool[2,2] mask) => (float[1,1,2,4] y)"
    step = pg.export_training_graph(parse(f"{head} {{ {text} }}", 23, ()), "none", wrt=["q", "k", "v"])
    tensors = {name: torch.tensor(normal(1, 1, 2, 4), requires_grad=True) for name in "qkv"}
    mask, dy = torch.tensor([[False, False], [True, True]]), normal(1, 1, 2, 4)
    nn.functional.scaled_dot_product_attention(*tensors.values(), mask, scale=1).backward(torch.tensor(dy))
    got = run_model(
        step, {name: x.detach().numpy() for name, x in tensors.items()} | {"mask": mask.numpy(), "y_grad": dy}
    )
    for name, x in tensors.items():
        np.testing.assert_allclose(got[f"{name}_grad"], x.grad, atol=1e-5)


def test_attention_with_a_symbolic_width():
    forward = parse(
        "g (float[n, t, d] q) => (float[n, t, d] y) "
        "{ y = Attention<q_num_heads = 2, kv_num_heads = 2>(q, q, q) }",
        23,
        (),
    )
    q, dy = torch.tensor(normal(2, 3, 8), requires_grad=True), normal(2, 3, 8)
    heads = q.view(2, 3, 2, 4).transpose(1, 2)
    nn.functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2).backward(
        torch.tensor(dy)
    )
    got = run_model(
        pg.export_training_graph(forward, "none", wrt="q"), {"q": q.detach().numpy(), "y_grad": dy}
    )
    np.testing.assert_allclose(got["q_grad"], q.grad, atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("dynamic", "axis", "judged"), [((0, 1), None, 2), ((0,), -1, 2), ((0,), 1, 1), ((0,), 0, 0)]
)
def test_the_class_axis(dynamic, axis, judged):
    net, x, labels = nn.Linear(3, 4), torch.tensor(normal(4, 4, 3)), random.integers(4, size=(4, 4))
    labels[0, 1] = -100
    step = pg.export_training_graph(export_from_torch(net, x, False, dynamic), class_axis=axis)
    batch, scores = {"input": x.numpy(), "labels": labels}, net(x).movedim(judged, 1)
    assert_gradients_match(
        run_model(step, batch), net, nn.functional.cross_entropy(scores, torch.tensor(labels))
    )
    if judged:
        assert pg.Trainer(step).evaluate(batch, 3).accuracy == (scores.argmax(1).numpy() == labels).sum() / 15
        with pytest.raises(DataError, match="holds -1"):
            pg.Trainer(step).step(batch | {"labels": labels * 0 - 1})


@pytest.mark.parametrize("step", ["c = Round(h)", "c = Sign(h)", "b = Greater(h, x) c = Cast<to = 1>(b)"])
def test_weights_that_no_gradient_reaches_are_named(step):
    forward = parse(
        f"g (float[n] x) => (float[n] y) <float[1] early = {{1}}, float[1] late = {{2}}> "
        f"{{ h = Mul(x, early) {step} y = Mul(c, late) }}"
    )
    with pytest.warns(PoolGradWarning, match="no gradient reaches 'early':"):
        pg.export_training_graph(forward, "mse")
    pg.export_training_graph(forward, "mse", freeze="early")
    pg.export_training_graph(forward, "mse", train="late")


def test_the_constants_of_a_mask_are_not_named_as_weights():
    forward = parse(
        "g (float[n] x) => (float[n] y) <float[1] w = {2}> "
        "{ limit = Constant<value = float[1] {0}>() keeps = Greater(x, limit) y = Where(keeps, w, x) }"
    )
    pg.export_training_graph(forward, "mse")


@pytest.mark.parametrize(
    "window", ['auto_pad = "SAME_UPPER", dilations = [2]', 'auto_pad = "VALID", strides = [2], ceil_mode = 1']
)
def test_a_changed_forward_pool_is_named(window):
    forward = parse(
        f"g (float[n, 1, 5] x) => (float[n, 1, w] y) {{ y = MaxPool<kernel_shape = [2], {window}>(x) }}"
    )
    with pytest.warns(PoolGradWarning, match="MaxPool node 'y' has (SAME|VALID)"):
        pg.rewrite(forward)


@pytest.mark.parametrize(
    ("noise", "mean", "deviation"),
    [
        ("y = Dropout(x, ratio, on)", 1, 1),
        ("e = RandomNormalLike<mean = 2.0, scale = 3.0>(x) y = Mul(x, e)", 2, 3),
    ],
)
def test_a_seed_holds_the_masks(noise, mean, deviation):
    forward = parse(f"g (float[n] x) => (float[n] y) <float ratio = {{0.5}}, bool on = {{1}}> {{ {noise} }}")
    session, ones = (
        open_session(pg.export_training_graph(forward, "none", wrt="x", seed_input=True)),
        np.ones(20_000, "f"),
    )
    (y, _), (_, dx), (other, _) = (
        session.run(None, {"x": ones, "y_grad": ones, "random_seed": np.array(seed)}) for seed in (7, 7, 8)
    )
    np.testing.assert_array_equal(dx, y)
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), rel=0.04)
    assert abs(np.corrcoef(y, other)[0, 1]) < 0.03


def test_a_size_of_one_under_a_shared_name_is_summed():
    forward = parse(
        "g (float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { s = ReduceSum(a) h = Mul(b, s) y = Add(a, h) }"
    )
    a, b = np.ones((4, 3), "f"), np.ones((1, 3), "f")
    assert run_model(pg.export_training_graph(forward, "none", wrt="b"), {"a": a, "b": b, "y_grad": a})[
        "b_grad"
    ].tolist() == [[48] * 3]


def test_nan_is_never_a_right_answer():
    forward = parse("g (float[n, 1] x) => (float[n, 2] y) <float[1, 2] w = {1, 0}> { y = MatMul(x, w) }")
    with pytest.warns(PoolGradWarning, match="'x' holds NaN"):
        scores = pg.Trainer(pg.export_training_graph(forward)).evaluate(
            {"x": [[np.nan], [1]], "labels": [0, 0]}
        )
    assert scores.accuracy == 0.5


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifier_as_skl2onnx_writes_it_trains_and_ships(classes):
    last = "p = Softmax(z)" if classes == 3 else "s = Sigmoid(z) t = Sub(one, s) p = Concat<axis = 1>(t, s)"
    forward = parse(
        f"""g (float[n, 2] X) => (int64[n] label, float[n] probability) <float one = {{1}}> {{
            scaled = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(X) z = MatMul(scaled, w) {last}
            label = ArgMax<axis = 1, keepdims = 0>(p)
            probability = ai.onnx.ml.ZipMap<classlabels_int64s = {list(range(classes))}>(p)
        }}""",
        domains=["ai.onnx.ml"],
    )
    forward.graph.initializer.append(
        onnx.numpy_helper.from_array(np.zeros((2, 3 if classes == 3 else 1), "f"), "w")
    )
    maps = helper.make_map_type_proto(
        onnx.TensorProto.INT64, helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    )
    forward.graph.output[1].type.CopyFrom(helper.make_sequence_type_proto(maps))
    data = {"X": np.float32([[3, 1], [1, 3], [-1, -1]])[:classes], "labels": np.arange(classes)}
    trainer = pg.Trainer(pg.export_training_graph(forward), learning_rate=0.1)
    trainer.fit(data, epochs=10)

    shipped = trainer.inference_model()
    assert [y.type for y in shipped.graph.output] == [y.type for y in forward.graph.output]
    labels, probabilities = run_model(shipped, {"X": data["X"]}, library=False).values()
    assert labels.tolist() == list(range(classes))
    assert trainer.evaluate(data).loss == pytest.approx(
        -np.mean([np.log(p[i]) for i, p in enumerate(probabilities)]), abs=1e-5
    )


def test_an_output_that_cannot_be_shipped_is_told_at_export():
    forward = parse(
        "g (float[n] x) => (float[n] y, int64[n] z) <float[1] w = {1}> { y = Mul(x, w) z = mine.Decode(y) }",
        domains=["mine"],
    )
    with pytest.warns(PoolGradWarning, match="does not know Decode node 'z'"):
        pg.export_training_graph(forward, "mse")


@pytest.mark.parametrize("versions", [(11, 14), (14, 11)])
def test_a_domain_that_is_imported_twice_means_what_it_does_on_onnxruntime(versions):
    forward = parse("g (float[1, 2, 2] x) => (float[1, 2, 2] y) { y = Softmax(x) }", versions[0], ())
    forward.opset_import.add(domain="", version=versions[1])
    x = normal(1, 2, 2)
    got = run_model(pg.export_training_graph(forward, "none", wrt="x"), {"x": x, "y_grad": x})
    np.testing.assert_allclose(got["y"], run_model(forward, {"x": x})["y"], 1e-6)


def test_inputs_of_unrelated_lengths_step_but_cannot_be_cut_into_batches():
    forward = parse(
        "g (float[images, 2] x, int64[boxes] at) => (float[boxes, 2] y) <float[2] w = {0, 0}> "
        "{ h = Mul(x, w) y = Gather(h, at) }"
    )
    trainer = pg.Trainer(pg.export_training_graph(forward))
    batch = {"x": normal(4, 2), "at": [0, 0, 1, 2, 3, 3], "labels": [0, 1] * 3}
    assert trainer.step(batch) == pytest.approx(np.log(2))
    for call, data in ((trainer.fit, batch), (trainer.step, batch | {"labels": [0] * 4})):
        with pytest.raises(DataError, match="numbers of samples differ"):
            call(data)


def test_a_squeeze_without_axes_keeps_a_batch_of_one():
    forward = parse(
        "g (float[n, 2, 1] x) => (float[n, 2] y) <float[2] w = {1, 1}> { s = Squeeze(x) y = Mul(s, w) }"
    )
    trainer, batch = pg.Trainer(pg.export_training_graph(forward)), {"x": [[[0], [np.log(3)]]], "labels": [0]}
    assert (trainer.evaluate(batch).loss, trainer.step(batch)) == pytest.approx([np.log(4)] * 2)


def test_a_session_with_the_users_options_is_quiet(capfd):
    import onnxruntime

    forward = parse("g (float[n] x) => (float[n] y) <float[1] w = {1}> { y = Mul(x, w) }")
    options = onnxruntime.SessionOptions()
    pg.create_session(pg.export_training_graph(forward, "mse"), options)
    assert (capfd.readouterr().err, options.log_severity_level) == (
        "",
        onnxruntime.SessionOptions().log_severity_level,
    )


def test_dropout_ahead_of_all_weights_still_drops():
    forward = parse("""g (float[n] x) => (float[n] y) <float ratio = {0.5}, bool on = {1}, float[1] w = {1}> {
        h = Neg(x) d = Dropout(h, ratio, on) y = Mul(d, w) }""")
    ones = np.ones(4000, "f")
    loss = run_model(pg.export_training_graph(forward, "mse"), {"x": ones, "target": -ones})["loss"]
    assert loss == 1  # Each result is 0 or -2.


@pytest.mark.parametrize("optimizer", [None, "sgd"])
@pytest.mark.parametrize("name", ["recipe/seed", "recipe/steps", "learning_rate"])
def test_a_weight_with_a_name_of_the_recipe_is_refused(name, optimizer):
    model = net("y = Relu(z)")
    model.graph.node[0].input[1] = model.graph.initializer[0].name = name
    with pytest.raises(pg.PoolGradError, match=f"{name}.*rename that weight"):
        pg.export_training_graph(model, "mse", optimizer, train=name)
