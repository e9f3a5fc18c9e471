"""Small nets in ONNX's text form, with random weights."""

import numpy as np
import onnx

import onnx_poolgrad as pg
from tests.support.graphs import parse


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def net(signature, body, **stored):
    """A tuple among the `stored` is the shape of a random weight."""
    model = parse(f"g {signature} {{ {body} }}", domains=())
    for seed, (name, value) in enumerate(stored.items()):
        array = normal(*value, seed=seed) / 2 if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def dense(size="n", tail="y = Identity(h)", **stored):
    return net(
        f"(float[{size}, 4] x) => (float[{size}, 3] y)", f"h = MatMul(x, w) {tail}", w=(4, 3), **stored
    )


def step_of(forward, loss="cross-entropy", **options):
    return pg.export_training_graph(forward, loss, **{"optimizer": "sgd", "learning_rate": 0.5} | options)


def assert_same_state(one, other):
    expected = other.state()
    for name, value in one.state().items():
        np.testing.assert_allclose(value, expected[name], atol=2e-5, err_msg=name)
