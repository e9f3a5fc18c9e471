"""With no loss in the graph, its two runs draw the same masks."""

import numpy as np
import pytest

import onnx_poolgrad as pg
from tests.support.small_nets import net, normal

STORED = {"w": np.ones(500, np.float32), "ratio": np.float32(0.5), "on": True}
NOISES = {
    "dropout": "y = Dropout(a, ratio, on)",
    "normal": "e = RandomNormalLike(a) y = Mul(a, e)",
    "in a branch": """y = If(on) <then_branch = yes () => (float[n, 500] d) { d = Dropout(a, ratio, on) },
        else_branch = no () => (float[n, 500] e) { e = Identity(a) }>""",
    "multinomial": "k = Multinomial<sample_size = 500>(x) c = Cast<to = 1>(k) y = Mul(a, c)",
}


def session_of(noise, **options):
    forward = net("(float[n, 500] x) => (float[n, 500] y)", f"a = Mul(x, w) {noise}", **STORED)
    return pg.create_session(pg.export_training_graph(forward, "none", train="w", **options))


@pytest.mark.parametrize("target", ["custom", "standard"])
@pytest.mark.parametrize("noise", NOISES)
def test_two_runs_agree_and_two_steps_differ(noise, target):
    session, x = session_of(NOISES[noise], target=target), normal(1, 500)

    def factors(**feeds):
        feeds = {"x": x, "w": STORED["w"]} | feeds
        (y,) = session.run(["y"], feeds | {"y_grad": np.zeros_like(x)})
        (gradient,) = session.run(["w_grad"], feeds | {"y_grad": np.ones_like(x)})
        np.testing.assert_allclose(gradient * feeds["w"], y[0], rtol=1e-5)
        return np.round(gradient / feeds["x"][0], 2)

    seeds = [{"random_seed": np.array(seed)} for seed in (0, 1)]
    draws = [factors(), factors(x=x * 1.001), factors(w=STORED["w"] * 1.0001), *(factors(**s) for s in seeds)]
    assert all((one != other).mean() > 0.3 for index, one in enumerate(draws) for other in draws[:index])
    np.testing.assert_allclose(factors(w=STORED["w"] * 2, **seeds[1]), draws[-1], atol=0.011)


def test_multinomial_keeps_its_chances():
    chances = np.zeros((1, 500), np.float32)
    chances[0, [3, 7]] = 0.8, 0.2
    x = np.log(chances + 1e-30)
    (y,) = session_of(NOISES["multinomial"]).run(["y"], {"x": x, "y_grad": x})
    drawn = np.rint(y / x)
    assert set(drawn.ravel()) == {3, 7}
    assert (drawn == 3).mean() == pytest.approx(0.8, abs=0.08)


def test_a_trainer_still_seeds_the_masks_of_a_models_own_loss():
    body = "a = Mul(x, w) d = Dropout(a, ratio, on) loss = ReduceMean<keepdims = 0>(d)"
    step = pg.export_training_graph(
        net("(float[n, 500] x) => (float loss)", body, **STORED), "none", train="w"
    )
    trainers = [pg.Trainer(step, "sgd", learning_rate=0, seed=seed) for seed in (1, 1, 2)]
    first, same, other = ([trainer.step({"x": normal(1, 500)}) for _ in range(2)] for trainer in trainers)
    assert first == same != other
    assert first[0] != first[1]
