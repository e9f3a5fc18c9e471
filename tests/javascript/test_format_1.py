"""Files of format 1 in JavaScript. Run, but for the first test, by `.ci/slow javascript-package`.

The last version of that format stopped each run after 2 batches of 4 of a `fit` of 3 epochs, and saved it.
Then it went on to the state in `<name>-end.safetensors`.
"""

import numpy as np
import onnx
import pytest
import safetensors.numpy

import onnx_poolgrad as pg
from models.browser import make_migration
from tests.javascript.hosts import JavaScriptError
from tests.javascript.support import OPEN, assert_close
from tests.support.corpus import ROOT
from tests.support.training import stored

FOLDER = ROOT / "tests/stored/format-1/javascript"
DATA = dict(np.load(FOLDER / "data.npz"))
TOLERANCES = {"cosine": 2e-5, "seed-input": 2e-5, "half": 2e-3}


def end_of(name):
    return safetensors.numpy.load_file(FOLDER / f"{name}-end.safetensors")


def test_the_spliced_nodes_are_those_that_python_writes():
    assert make_migration.OUTPUT.read_text() == make_migration.module_text(), "run make_migration.py"


@pytest.mark.slow
@pytest.mark.parametrize("name", TOLERANCES)
def test_a_checkpoint_goes_on_as_it_would_have(node, tmp_path, name):
    code = """await trainer.fit(data);
        await trainer.save(saved); await trainer.saveState(state);
        const resumed = await Trainer.create(saved);
        await resumed.fit(data, { epochs: 2 });
        return resumed.state()"""
    path, saved, state = FOLDER / f"{name}.onnx", tmp_path / "step.onnx", tmp_path / "state"
    assert_close(
        node.run(OPEN + code, path=path, data=DATA, saved=saved, state=state), end_of(name), TOLERANCES[name]
    )
    assert not node.warnings
    by_graph, by_state = pg.Trainer(saved), pg.Trainer(path)
    by_state.load_state(state)
    for python in (by_graph, by_state):
        python.fit(DATA, 2)
        assert_close(python.state(), end_of(name), TOLERANCES[name])


@pytest.mark.slow
def test_a_checkpoint_goes_on_on_webgpu(page):
    code = """const trainer = await Trainer.create(Uint8Array.from(step), { backend: "webgpu" });
        await trainer.fit(data, { epochs: 3 }); return trainer.state()"""
    state = page.run(code, step=list((FOLDER / "cosine.onnx").read_bytes()), data=DATA)
    assert_close(state, end_of("cosine"), 1e-3)


@pytest.mark.slow
def test_an_overflow_lowers_the_loss_scale(node):
    path, batch = FOLDER / "half.onnx", {"x": DATA["x"][:1], "labels": [0]}
    weights = {"u": np.full((4, 5), 0.01), "w": np.tile([-9.0, 9.0, 0.0], (5, 1))}
    code = """await trainer.loadState(weights);
        await trainer.step(batch); return [await trainer.state(), [...await trainer.stepGraph()]]"""
    state, saved = node.run(OPEN + code, path=path, batch=batch, weights=weights)
    python = pg.Trainer(path)
    python.load_state(weights)
    python.step(batch)
    assert_close(state, python.state(), 2e-3)
    scales = [
        stored(x.step_graph())["recipe/loss_scale"]
        for x in (pg.Trainer(onnx.load_from_string(bytes(saved))), python)
    ]
    assert scales[0] == scales[1] < 2**16


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), [("custom", "wasm"), ("webgpu", "wasm"), ("webgpu", "webgpu")])
def test_dropout_follows_the_seed_and_keeps_its_ratio(page, name, backend):
    """With one path through the net, a sample's loss shows whether both masks kept its cell."""
    code = """const runs = [];
        for (const seed of [1, 2, 1]) {
            const trainer = await Trainer.create(Uint8Array.from(step), { backend, seed, learningRate: 0 });
            await trainer.loadState({ u, w });
            runs.push([await trainer.step(batch), await trainer.step(batch)]);
        }
        return runs"""
    u, w, count = np.zeros((4, 5), "f"), np.zeros((5, 3), "f"), 4000
    u[0, 0] = w[0, 0] = 1
    batch = {"x": np.ones((count, 4), "f"), "labels": np.zeros(count, int)}
    step = list((FOLDER / f"dropout-{name}.onnx").read_bytes())
    first, other, again = page.run(code, step=step, backend=backend, batch=batch, u=u, w=w)
    assert first == again and len({*first, *other}) == 4 and not page.warnings
    kept, dropped = np.log1p(2 * np.exp(-np.tanh(1 / 0.75) / 0.75)), np.log(3)
    assert first + other == pytest.approx([0.75**2 * kept + (1 - 0.75**2) * dropped] * 4, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cosine", "accumulated"])
def test_a_state_file_goes_on_in_a_graph_of_the_present_format(node, tmp_path, name):
    python = pg.Trainer(FOLDER / f"{name}.onnx", schedule="constant", learning_rate=1, accumulate=5, seed=9)
    python.fit(DATA)
    python.save(path := tmp_path / "step.onnx")
    code = "await trainer.loadState(state); await trainer.fit(data, { epochs: 3 }); return trainer.state()"
    assert_close(
        node.run(OPEN + code, path=path, state=FOLDER / f"{name}.safetensors", data=DATA), end_of(name)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("accumulated", {}), ("cosine", {"accumulate": 2})])
def test_accumulation_is_refused_with_the_way_out(node, name, options):
    with pytest.raises(JavaScriptError, match=r"ModelError: .*Trainer\(old\)\.save\(new\)"):
        node.run("await Trainer.create(path, options)", path=FOLDER / f"{name}.onnx", options=options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ({"x": DATA["x"] * np.nan}, 'DivergenceError: .*"x" holds NaN'),
        ({"labels": np.full(14, -100)}, "none of its labels counts"),
    ],
)
def test_a_step_that_fails_changes_nothing(node, batch, cause):
    with pytest.raises(JavaScriptError, match=cause):
        code = "globalThis.last = trainer; await trainer.step(batch)"
        node.run(OPEN + code, path=FOLDER / "cosine.onnx", batch=DATA | batch)
    assert_close(
        node.run("await last.fit(data, { epochs: 3 }); return last.state()", data=DATA), end_of("cosine")
    )
