"""Every node runs on the GPU itself, as the profile shows, and our table of kernels says the same."""

import numpy as np
import pytest
import torch

import onnx_poolgrad as pg
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.io.models import load_model, to_proto
from onnx_poolgrad.rewrites.backends.catalogue import WEBGPU
from onnx_poolgrad.rewrites.backends.retargeting import retarget
from tests.autodiff.cases import CASES
from tests.autodiff.nets import NETS, build
from tests.autodiff.test_nets import FIXED_SIZE
from tests.engines.runners import WebGpu
from tests.support.device_graphs import GRAPHS, SEQUENCE_NETS, nodes_on_cpu, sequence_step
from tests.support.gradients import assert_gradients_match, backward_model, export_from_torch
from tests.support.pooling import assert_close, random_cases
from tests.support.sessions import run_model

pytestmark = pytest.mark.slow


def on_gpu(model, feeds):
    """The outputs of a model written for the CPU, and the operators that stayed there."""
    gpu, editable = WebGpu(), load_model(model)
    limits = retarget(editable, WEBGPU, {name: array.shape for name, array in feeds.items()})
    foreseen = {node.op_type for node in nodes_on_cpu(editable, "webgpu")}
    outputs = gpu.run(to_proto(editable), limits.fitted(feeds))
    seen = {kernel["op_name"] for kernel in gpu.on_cpu}
    assert bool(foreseen) == bool(seen), (foreseen, seen)
    return dict(zip((y.name for y in model.graph.output), outputs, strict=True)), seen


@pytest.mark.parametrize("op", ["AveragePoolGrad", "AdaptiveAveragePoolGrad", "MaxPoolGrad"])
def test_pooling_gradients(op):
    gpu = WebGpu()
    for case in random_cases(op, 16, seed=1, dtypes=(np.float32,), ranks=(2,)):
        feeds = case.feeds(ties=True)
        outputs = gpu.run(pg.rewrite(case.model(), "standard", engine="webgpu"), feeds)
        assert_close(outputs, case.expected(feeds), case)
        assert gpu.on_gpu and not gpu.on_cpu, (case, gpu.on_cpu)


def test_a_fallback_would_be_seen():
    gpu, case = WebGpu(), random_cases("MaxPoolGradFromIndices", 1)[0]
    gpu.run(pg.rewrite(case.model(), "standard", engine="webgpu"), case.feeds())
    assert "ReduceMin" in {kernel["op_name"] for kernel in gpu.on_cpu}
    assert "ScatterElements" in {kernel["op_name"] for kernel in gpu.on_gpu}


@pytest.mark.parametrize("name", GRAPHS)
def test_substitutes(name):
    model, feeds = GRAPHS[name]()
    got, on_cpu = on_gpu(model, feeds)
    assert not on_cpu
    for key, expected in run_model(model, feeds).items():
        np.testing.assert_allclose(got[key], expected, rtol=1e-4, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("target", ["custom", "standard"])
@pytest.mark.parametrize("name", NETS)
def test_a_step_for_the_cpu_and_for_any_size(name, target):
    shape = NETS[name][1]
    axes = (0,) if name in FIXED_SIZE else (0, *range(2, len(shape)))
    net, x = build(name, training=True), torch.randn(shape)
    forward = export_from_torch(net, x, False, axes, opset_version=17)
    step = pg.export_training_graph(forward, "mse", seed_input=True, target=target)
    wanted = torch.randn(net(x).shape).numpy()
    feeds = {"input": x.numpy(), "target": wanted, "random_seed": np.array(2**31 - 2)}
    got, on_cpu = on_gpu(step, feeds)
    assert not on_cpu
    assert_gradients_match(got, run_model(step, feeds), tolerance=1e-3)


@pytest.mark.parametrize("name", SEQUENCE_NETS)
def test_nets_on_tokens(name):
    step, feeds = sequence_step(name)
    got, on_cpu = on_gpu(step, feeds)
    assert not on_cpu
    assert_gradients_match(got, run_model(step, feeds))


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "ctc"},
        {"loss": "next-token"},
        {"label_smoothing": 0.1, "class_axis": 2, "optimizer": "adamw"},
    ],
    ids=str,
)
def test_losses_on_sequences(options):
    ids = torch.tensor([[3, 1, 3, 4, 1], [2, 3, 2, 0, 0]])
    net = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 1100))
    step = pg.export_training_graph(export_from_torch(net, ids, False, (0, 1)), **options)
    feeds = {"input": ids.numpy(), "labels": np.array([[1, 1, 4, -100, -100], [2, 3, -100, -100, -100]])}
    for lengths in [tensor for tensor in step.graph.initializer if tensor.name == "logit_lengths"]:
        step.graph.initializer.remove(lengths)  # The trainer always feeds them.
        feeds[lengths.name] = np.array([5, 3])
    got, on_cpu = on_gpu(step, feeds)
    assert not on_cpu
    assert_gradients_match(got, run_model(step, feeds))


@pytest.mark.parametrize("name", ["resnet", "text"])
def test_an_exported_file_needs_no_help_with_its_labels_and_ids(name):
    if name == "text":
        (step, feeds), (for_cpu, _) = sequence_step("lstm", engine="webgpu"), sequence_step("lstm")
    else:
        x = torch.randn(NETS[name][1])
        forward = export_from_torch(build(name, training=True), x, False, ())
        step, for_cpu = (pg.export_training_graph(forward, engine=e) for e in ("webgpu", "onnxruntime"))
        feeds = {"input": x.numpy(), "labels": np.array([1, -100])}
    gpu = WebGpu()
    got = dict(zip((y.name for y in step.graph.output), gpu.run(step, feeds), strict=True))
    assert not gpu.on_cpu
    assert_gradients_match(got, run_model(for_cpu, feeds))


@pytest.mark.parametrize("example", CASES, ids=str)
def test_each_gradient_rule_gives_the_cpus_results(example):
    feeds, rng = example.feeds(np.float32), np.random.default_rng(0)
    model = pg.rewrite(backward_model(example.model(), example.wrt))
    for name, y in run_model(pg.rewrite(example.model(), "standard"), feeds).items():
        if y.dtype.kind == "f":
            feeds[f"d/{name}"] = np.array(rng.standard_normal(y.shape), y.dtype)
    if "to = 11" in example.text:
        with pytest.raises(UnsupportedError, match="float64"):
            on_gpu(model, feeds)
        return
    got, _ = on_gpu(model, feeds)
    for name, expected in run_model(model, feeds).items():
        np.testing.assert_allclose(got[name], expected, rtol=1e-3, atol=1e-3, err_msg=name)
