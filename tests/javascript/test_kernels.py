"""Our kernels as WebAssembly, against the native library. Run by `.ci/slow javascript-package`."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad import reference
from onnx_poolgrad.graph.domains import DOMAIN
from tests.autodiff.cases import CASES, case
from tests.autodiff.fused_cases import FUSED_CASES
from tests.autodiff.nets import NETS, build
from tests.javascript.support import OPEN, assert_close
from tests.support.corpus import gradient_errors
from tests.support.decoders import LEFT, RIGHT, UNMASKED, load
from tests.support.gradients import backward_model, export_from_torch
from tests.support.graphs import parse
from tests.support.sessions import run_model
from tests.support.small_nets import net, normal
from tests.support.training import classifier, forward_of, labelled

pytestmark = pytest.mark.slow

PREDICT = """const predictor = await Predictor.create(path);
    try { return await predictor.predict(feeds) } finally { await predictor.release() }"""
LAST_OPSET = 27
"""That onnxruntime-web opens."""
X, BIG = (2, 3, 4), (3, 40, 50)
MOVES = [
    case("y = Reshape(x, s)", x=X, s=[0, -1, 2]),
    case("e = Slice(x, z, z) y = Reshape<allowzero = 1>(e, s)", x=X, z=[0], s=[7, 0]),
    case("y = Squeeze(x) y1 = Squeeze(x, a) y2 = Unsqueeze(x, b)", x=(1, 3, 1), a=[-1], b=[-1, 1]),
    case("y = Flatten<axis = -1>(x) y1 = Flatten<axis = 0>(x) y2 = Flatten<axis = 3>(x)", x=X),
    case("y = Shape<start = -2>(x) y1 = Shape<start = 1, end = 9>(x) y2 = Shape<end = -9>(x)", x=X),
    case("y = Concat<axis = -2>(x, e, w)", x=X, e=(2, 0, 4), w=(2, 5, 4)),
    case("y, y1 = Split<axis = 1>(x, s) y2, y3 = Split<axis = -1, num_outputs = 2>(x)", x=X, s=[0, 3]),
    case("y, y1 = Split<axis = 1, num_outputs = 2>(x)", x=X),
    case("y, y1 = Split<axis = 1, split = [1, 2]>(x) y2 = Unsqueeze<axes = [0]>(x)", 11, x=X),
    case(
        "y = Slice(x, s, e, a) y1 = Slice(x, e, s, a) y2 = Slice(x, s, e)", x=X, s=[-2], e=[2**63 - 1], a=[-1]
    ),
    case("y = Slice(x, s, e, a, t)", x=X, s=[3], e=[0], a=[2], t=[-1]),
    case("y = Gather<axis = 1>(x, i) y1 = Gather(x, j)", x=X, i=[[-1, 0], [2, 2]], j=-2),
    case("y = Transpose(x) y1 = Transpose<perm = [0, 2, 1]>(x)", x=X),
    case("y = Where(c, x, w) y1 = Where(c, w, x)", c=np.array([True]), x=X, w=(4,)),
    case("y = Where(c, x, w)", c=np.array([[False]]), x=(4,), w=(4,)),
    case("y = Sub(w, x) y1 = Div(x, w) y2 = Add(v, w) y3 = Div(s, s)", x=X, w=(3, 1), v=(4,), s=()),
    case("y = Mul(x, one) y1 = Mul(s, one)", x=X, s=(), one=np.ones((1, 1))),
    case("y = ReduceL1(x) y1 = ReduceSumSquare<keepdims = 0>(x) y2 = ReduceSum(e)", x=X, e=(0, 2)),
    case("n = Cast<to = 16>(x) y = Cast<to = 1>(n) y1 = Cast<to = 1>(x)", x=X),
    case('s = Shape(w) y = Resize(x, "", "", s)', x=(1, 1, 2, 3), w=(1, 1, 4, 6)),
    # A buffer is written over only when nothing else will read it, through any view or in a waiting node.
    case("a = Neg(x) v = Flatten(a) y = Abs(a) y1 = Neg(v)", x=BIG),
    case("a = Neg(x) y = Sin(a) y1 = Abs(a) b = Abs(x) y2 = Sub(x, b) y3 = Mul(y2, y2)", x=BIG),
    case(
        """a = Neg(x) no = Not(c) y = If(c) <then_branch = t () => (r) { s = Sin(a) r = Neg(s) },
            else_branch = e () => (r) { s = Cos(a) r = Neg(s) }>
        y1 = If(no) <then_branch = t () => (r) { s = Sin(a) r = Neg(s) },
            else_branch = e () => (r) { s = Cos(a) r = Neg(s) }> y2 = Abs(a)""",
        x=BIG,
        c=np.array(True),
    ),
]


def on_kernels(node, model, feeds, tmp_path):
    """The outputs, with one node of ours added so that the module surely runs the graph."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, "f"), "spare"))
    model.graph.node.append(onnx.helper.make_node("L2Norm", ["spare"], ["spare_norm"], domain=DOMAIN))
    if DOMAIN not in [opset.domain for opset in model.opset_import]:
        model.opset_import.append(onnx.helper.make_opsetid(DOMAIN, 1))
    onnx.save(model, path := tmp_path / "model.onnx")
    outputs = node.run(PREDICT, path=path, feeds=feeds)
    assert not node.warnings
    return outputs


@pytest.mark.parametrize("example", MOVES, ids=str)
def test_standard_nodes_in_the_module_give_what_onnxruntime_does(node, tmp_path, example):
    model, feeds = example.model(), example.feeds(np.float32)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in feeds.items())
    del model.graph.input[:]
    model.graph.input.append(onnx.helper.make_tensor_value_info("unread", onnx.TensorProto.FLOAT, [1]))
    feeds = {"unread": np.zeros(1, "f")}
    got, expected = on_kernels(node, model, feeds, tmp_path), run_model(model, feeds, library=False)
    assert [x.shape for x in got.values()] == [x.shape for x in expected.values()]
    assert_close(got, expected, 1e-6)


@pytest.mark.parametrize("example", [x for x in CASES + FUSED_CASES if x.opset <= LAST_OPSET], ids=str)
@pytest.mark.parametrize("symbolic", [False, True])
def test_each_gradient_rule(node, tmp_path, example, symbolic):
    forward, feeds = example.model(), example.feeds(np.float32)
    with warnings.catch_warnings(action="ignore", category=pg.PoolGradWarning):
        model = pg.rewrite(backward_model(example.model(symbolic=symbolic), example.wrt))
    is_ours = DOMAIN in example.text
    outputs = reference.evaluator(forward).run(None, feeds) if is_ours else run_model(forward, feeds).values()
    for value, y in zip(forward.graph.output, outputs, strict=True):
        feeds[f"d/{value.name}"] = np.asarray(normal(*y.shape))
    feeds = {value.name: feeds[value.name] for value in model.graph.input}
    assert_close(on_kernels(node, model, feeds, tmp_path), run_model(model, feeds), 1e-4)


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("name", NETS)
def test_the_gradients_of_each_architecture(node, tmp_path, name, precision):
    module, x = build(name, training=True), torch.randn(NETS[name][1])
    with warnings.catch_warnings(action="ignore", category=pg.PoolGradWarning):
        step = pg.export_training_graph(export_from_torch(module, x, False), "mse", precision=precision)
    feeds = {"input": x.numpy(), "target": normal(*module(x).shape)}
    errors = gradient_errors(on_kernels(node, step, feeds, tmp_path), run_model(step, feeds))
    assert max(errors.values()) < (1e-3 if precision == "float32" else 2e-2), errors


def test_the_layers_and_the_state_never_go_to_onnxruntime(node, exported):
    code = """const { run } = ort.InferenceSession.prototype, sizes = [];
        ort.InferenceSession.prototype.run = function (feeds, ...rest) {
            sizes.push(...Object.values(feeds).map((value) => value.size));
            return run.call(this, feeds, ...rest);
        };
        const losses = [await trainer.step(batch), await trainer.step(batch)];
        ort.InferenceSession.prototype.run = run;
        return [losses, sizes]"""
    layers = nn.Conv2d(2, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 36, 4)
    path, batch = exported(forward_of(nn.Sequential(*layers))), labelled(4)
    (losses, sizes), python = node.run(OPEN + code, path=path, batch=batch), pg.Trainer(path)
    assert losses == pytest.approx([python.step(batch), python.step(batch)], 1e-4)
    assert 0 < max(sizes) < 4096


def test_a_kernels_refusal_changes_nothing(node, exported):
    body = "rows = Gather(table, x) y = ReduceMean<axes = [1], keepdims = 0>(rows)"
    path = exported(net("(int64[n, 2] x) => (float[n, 3] y)", body, table=(5, 3)))
    good = {"x": np.array([[0, 4]]), "labels": np.array([1])}
    code = """await trainer.step(good);
        const fault = await trainer.step(bad).catch(String);
        await trainer.step(good);
        return [fault, await trainer.state()]"""
    fault, state = node.run(OPEN + code, path=path, good=good, bad=good | {"x": np.array([[0, 5]])})
    python = pg.Trainer(path)
    python.step(good), python.step(good)
    assert fault.startswith("DataError") and not node.warnings
    assert_close(state, python.state())


def test_a_net_in_float16(node, exported):
    path = exported(forward_of(classifier(nn.BatchNorm2d(4)).half(), dtype=torch.float16))
    data, python = labelled(8), pg.Trainer(path)
    losses = node.run(OPEN + "return trainer.fit(data, { epochs: 2, batchSize: 4 })", path=path, data=data)
    assert losses == pytest.approx(python.fit(data, 2, 4), 2e-2)
    assert not node.warnings


def test_a_graph_that_cannot_be_divided_runs_on_onnxruntime_alone(node, tmp_path):
    model = pg.rewrite(
        parse(
            """g (float[1, 1, 4] x) => (float[1, 1, 2] y) <int64 first = {0}> {
                list = SequenceConstruct(x, x) sine = Sin(x)
                pooled = onnx_poolgrad.AdaptiveAveragePool<output_size = [2]>(sine)
                place = ArgMax<keepdims = 0>(pooled) lowest = ReduceMin<keepdims = 0>(place)
                item = SequenceAt(list, lowest) total = ReduceSum(item) y = Add(pooled, total)
            }""",
            domains=[DOMAIN],
        )
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    feeds = {"x": normal(1, 1, 4)}
    assert_close(node.run(PREDICT, path=path, feeds=feeds), run_model(model, feeds))
    assert len(node.warnings) == 1 and "keeps a sequence" in node.warnings[0]


def test_steps_and_released_trainers_leave_no_memory_behind(node, exported):
    code = """const { Memory } = await import(new URL("dist/kernels/memory.js", folder));
        const { module } = await Memory.load(1), sizes = [];
        for (let round = 0; round < 12; round++) {
            const trainer = await Trainer.create(path, { accumulate: 2 });
            await trainer.fit(data, { epochs: 3, batchSize: 2 });
            await trainer.step({ ...data, input: data.input.data.with(0, NaN) }).catch(String);
            await trainer.step(data);
            await trainer.evaluate(data);
            if (round % 2) await trainer.loadState(await trainer.saveState());
            await trainer.release();
            sizes.push(module.wasmMemory.buffer.byteLength);
        }
        return sizes"""
    layers = nn.Flatten(), nn.Linear(128, 8192), nn.Tanh(), nn.Linear(8192, 4)
    path, folder = exported(forward_of(nn.Sequential(*layers))), node.folder / "node_modules/onnx-poolgrad"
    sizes = node.run(code, path=path, data=labelled(4), folder=folder.as_uri() + "/")
    assert sizes[-1] == sizes[2]


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("name", ["qwen3-builder-int4-webgpu", "gemma3_text-builder-int4", "llama-optimum"])
def test_lora_on_batches_of_changing_shapes(node, exported, name, precision):
    path = exported(load(name), loss="next-token", lora=["*_proj*"], precision=precision)
    batches = [LEFT, {key: x[:2, :5] for key, x in RIGHT.items()}, UNMASKED, LEFT]
    code = """const losses = [];
        for (const batch of batches) losses.push(await trainer.step(batch));
        await trainer.save(saved);
        return losses"""
    losses = node.run(OPEN + code, path=path, batches=batches, saved=(saved := path.with_name("saved.onnx")))
    python, tolerance = pg.Trainer(path), 1e-4 if precision == "float32" else 5e-3
    assert losses == pytest.approx([python.step(batch) for batch in batches], tolerance) and not node.warnings
    assert pg.Trainer(saved).step(RIGHT) == pytest.approx(python.step(RIGHT), tolerance)
