"""The kernels with threads, with a proxy, and where they do not load."""

import contextlib
import shutil

import numpy as np
import onnx
import pytest
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.graph.domains import DOMAIN
from tests.javascript.hosts import Host, JavaScriptError, opened_page
from tests.javascript.support import OPEN, assert_close
from tests.support.graphs import parse
from tests.support.training import classifier, forward_of, labelled

pytestmark = pytest.mark.slow

DATA = labelled(64)
SETUP = "Object.assign((await loadOrt()).env.wasm, settings);"
FIT = "return [await trainer.fit(data, { epochs: 2, batchSize: 32 }), await trainer.state()]"


@pytest.fixture(scope="module")
def paths(site):
    """A net that is wide enough for several tasks, for each target."""
    layers = nn.Conv2d(2, 64, 3), nn.Tanh(), nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(64 * 16, 4)
    forward, paths = forward_of(nn.Sequential(*layers)), {}
    for target in ("custom", "standard"):
        paths[target] = site / f"{target}.onnx"
        onnx.save(pg.export_training_graph(forward, optimizer="sgd", target=target), paths[target])
    return paths


def assert_follows_python(results, path):
    (losses, state), python = results, pg.Trainer(path)
    assert losses == pytest.approx(python.fit(DATA, 2, 32), 1e-4)
    assert_close(state, python.state())


@pytest.mark.parametrize("is_isolated", [False, True])
def test_a_page_has_threads_if_it_is_isolated(site, paths, is_isolated):
    code = f"""const started = [];
        window.Worker = class extends Worker {{
            constructor(url, options) {{
                super(url, options);
                const note = ({{ data }}) => started.push(data.cmd);
                if (/kernels/.test(url)) this.addEventListener("message", note);
            }}
        }};
        {SETUP} {OPEN}
        for (let tries = 0; crossOriginIsolated && started.length < 2 && tries < 600; tries++)
            await new Promise((resolve) => setTimeout(resolve, 50));
        return [started, await (async () => {{ {FIT} }})()]"""
    with opened_page(site, is_isolated) as page:
        started, results = page.run(code, path="custom.onnx", data=DATA, settings={"numThreads": 3})
        assert not [warning for warning in page.warnings if "onnx-poolgrad" in warning]
    assert started == ["loaded"] * 2 * is_isolated
    assert_follows_python(results, paths["custom"])


def test_threads_under_node_change_no_bit(project, node, paths):
    with contextlib.closing(Host(project / "in_node.mjs", folder=project)) as threaded:
        start = (
            f"ort.env.wasm.numThreads = 3; {OPEN} await new Promise((resolve) => setTimeout(resolve, 500));"
        )
        losses, state = threaded.run(start + FIT, path=paths["custom"], data=DATA)
    expected = node.run(OPEN + FIT, path=paths["custom"], data=DATA)
    assert losses == expected[0]
    assert_close(state, expected[1], 0)


@pytest.mark.parametrize("target", ["custom", "standard"])
def test_a_proxy_takes_neither_the_state_nor_the_callers_data(site, paths, target):
    code = f"""{SETUP} {OPEN}
        const input = Float32Array.from(data.input.data), batch = {{ ...data, input }};
        const first = await trainer.predict(batch), scores = await trainer.evaluate(batch);
        const fault = await trainer.step({{ ...batch, input: input.with(0, NaN) }}).catch(String);
        await trainer.loadState(await trainer.saveState());
        const predictor = await Predictor.create(await trainer.inferenceModel());
        const again = [await predictor.predict({{ input }}), await predictor.predict({{ input }})];
        data = batch;
        const results = await (async () => {{ {FIT} }})();
        return [fault, first, again, scores, results, await trainer.step(batch), input.length]"""
    with opened_page(site) as page:
        fault, first, again, scores, results, loss, length = page.run(
            code, path=f"{target}.onnx", data=DATA, settings={"proxy": True}
        )
        assert not page.warnings
    python = pg.Trainer(paths[target])
    assert fault.startswith("DivergenceError") and length == DATA["input"].size and np.isfinite(loss)
    assert scores["loss"] == pytest.approx(python.evaluate(DATA).loss, 1e-4)
    for outputs in (first, *again):
        assert_close(outputs, python.predict(DATA))
    assert_follows_python(results, paths[target])


def test_without_the_module_it_warns_and_trains_and_tries_again(site, paths, tmp_path):
    copy = shutil.copytree(site, tmp_path / "site")
    (module,) = copy.glob("assets/kernels*.wasm")
    module.unlink()
    with opened_page(copy) as page:
        assert_follows_python(page.run(OPEN + FIT, path="custom.onnx", data=DATA), paths["custom"])
        assert len(page.warnings) == 1 and "the kernels did not load" in page.warnings[0]
        shutil.copy(site / "assets" / module.name, module)
        page.run(OPEN, path="custom.onnx")
        assert not page.warnings


def test_a_kernel_names_its_fault_in_a_page(page):
    pooling = "y = onnx_poolgrad.AveragePoolGrad<kernel_shape = [2], strides = [2]>(x, shape)"
    model = parse(
        f"g (float[1, 1, n] x, int64[3] shape) => (float[1, 1, m] y) {{ {pooling} }}", domains=[DOMAIN]
    )
    code = (
        "return (await Predictor.create(Uint8Array.from(model))).predict({ x: [[[1, 2]]], shape: [1, 1, 9] })"
    )
    with pytest.raises(JavaScriptError, match=r"DataError: .*AveragePoolGrad.*expected"):
        page.run(code, model=list(model.SerializeToString()))


def test_a_proxy_on_webgpu(site):
    step = pg.export_training_graph(forward_of(classifier()), optimizer="sgd", engine="webgpu")
    onnx.save(step, site / "webgpu.onnx")
    code = f"""(await loadOrt("webgpu")).env.wasm.proxy = true;
        const trainer = await Trainer.create("webgpu.onnx", {{ backend: "webgpu" }}); {FIT}"""
    with opened_page(site) as page:
        assert_follows_python(page.run(code, data=DATA), site / "webgpu.onnx")
