"""The whole recipe at once, on a bare session, in Python and in JavaScript.

`.ci/checks/javascript` runs the quick form, on the package as it was just built.
"""

import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.format.recipe import Status
from tests.javascript.hosts import JavaScriptError
from tests.javascript.support import OPEN, assert_close
from tests.support.recipe import NAN_AT, RECIPE, BareLoop, half_batches, half_step_graph
from tests.support.small_nets import dense, net, normal
from tests.support.training import stored

pytestmark = pytest.mark.slow

OPTIONS = {
    "accumulate": 2,
    "maxGradNorm": 0.5,
    "schedule": "cosine",
    "warmup": 2,
    "totalUpdates": 7,
    "seed": 5,
}
RUN = """const trainer = await Trainer.create(Uint8Array.from(step), options), losses = [];
    for (const batch of batches) losses.push(await trainer.step(batch).catch(String));
    return [losses, [...await trainer.stepGraph()]]"""
# The runtimes round float16 at different nodes.
HALF_TOLERANCE = 2e-3


def assert_all_three_agree(host, step, **options):
    batches, python = half_batches(), pg.Trainer(step, seed=5, **RECIPE)
    bare = BareLoop(python.step_graph())
    losses, saved = host.run(
        RUN, step=list(step.SerializeToString()), options=OPTIONS | options, batches=batches
    )
    for index, (batch, loss) in enumerate(zip(batches, losses, strict=True)):
        outputs = bare.step(batch)
        if index == NAN_AT:
            assert outputs["recipe/status"] == Status.NOT_FINITE
            assert loss.startswith("DivergenceError") and '"input" holds NaN' in loss
            with pytest.raises(pg.PoolGradError, match="holds NaN"):
                python.step(batch)
        else:
            assert [python.step(batch), outputs["loss"]] == pytest.approx([loss, loss], HALF_TOLERANCE)
    assert bare.overflows and bare.state["recipe/updates"] == 6 and not host.warnings
    reached = stored(onnx.load_from_string(bytes(saved)))
    assert_close(reached, stored(python.step_graph()), HALF_TOLERANCE)
    carried = {name: value for name, value in bare.state.items() if not name.endswith("/accumulated")}
    assert_close({name: reached[name] for name in carried}, carried, HALF_TOLERANCE)


def test_quick_form(built):
    assert_all_three_agree(built, half_step_graph())


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("target", ["custom", "standard"])
def test_under_node(node, target, optimizer):
    assert_all_three_agree(node, half_step_graph(target, optimizer))


def test_in_a_page(page):
    assert_all_three_agree(page, pg.rewrite(half_step_graph(), engine="webgpu"), backend="wasm")


@pytest.mark.parametrize("empty", [(0,), (1,), (0, 1)])
def test_a_batch_without_a_label_keeps_its_place(node, exported, empty):
    batches = [{"x": normal(3, 4, seed=n), "labels": [-100 if n in empty else n % 3] * 3} for n in range(4)]
    python = pg.Trainer(path := exported(dense()), accumulate=2)
    code = """const trainer = await Trainer.create(path, { accumulate: 2 }), lacks = [];
        for (const batch of batches) lacks.push(Number.isNaN(await trainer.step(batch)));
        return [lacks, await trainer.state()]"""
    lacks, state = node.run(code, path=path, batches=batches)
    for batch in batches:
        python.step(batch)
    assert lacks == [n in empty for n in range(4)]
    assert_close(state, python.state())


def test_means_that_are_out_of_proportion_are_refused(node, exported):
    forward = net(
        "(float[n, 4] x) => (float[n, 3] a, float[n, 3] b)", "a = MatMul(x, w) b = Neg(a)", w=(4, 3)
    )
    path = exported(forward, loss=["cross-entropy"] * 2, prediction=["a", "b"])
    even = {"x": normal(2, 4), "a_labels": [0, 1], "b_labels": [1, 1]}
    first = "const first = await Trainer.create(path, { accumulate: 2 }); await first.step(even);"
    code = f"{first} {OPEN} await trainer.loadState(await first.saveState()); await trainer.step(uneven)"
    with pytest.raises(JavaScriptError, match=r"DataError: .*several means"):
        node.run(code, path=path, even=even, uneven=even | {"b_labels": [1, -100]})
