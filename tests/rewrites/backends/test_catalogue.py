"""Which back end a target, an engine or a provider names, and that a new one needs only its object."""

from dataclasses import replace

import pytest

from onnx_poolgrad.choices import ENGINES, TARGETS
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.rewrites.backends.catalogue import STANDARD, backend_for, choose_backend
from onnx_poolgrad.rewrites.pipeline import rewrite_in_place
from tests.support.corpus import Case


@pytest.mark.parametrize("only_pooling", [False, True])
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("target", [None, *TARGETS])
def test_only_the_cpu_has_more_than_the_standard_target(target, engine, only_pooling):
    if engine != "onnxruntime" and target in ("custom", "extensions"):
        with pytest.raises(UsageError, match=f"{engine} cannot load the kernels of the {target} target"):
            choose_backend(target, engine, only_pooling)
        return
    backend = choose_backend(target, engine, only_pooling)
    default = "custom" if engine == "onnxruntime" else "standard"
    assert (backend.target, backend.engine.name) == (target or default, engine)


@pytest.mark.parametrize(("target", "engine"), [("webgpu", "webgpu"), (None, "standard"), (None, None)])
def test_an_unknown_name_is_refused(target, engine):
    with pytest.raises(UsageError, match="choose one of"):
        choose_backend(target, engine)


def test_a_provider_that_we_do_not_know_gets_standard_operators_and_no_updates_in_place():
    backends = [
        backend_for(f"{name}ExecutionProvider") for name in ("CPU", "WebGpu", "CUDA", "OpenVINO", "CoreML")
    ]
    assert [backend.name for backend in backends] == ["custom", "webgpu", "cuda", "openvino", "standard"]
    assert [backend.keeps_node_order for backend in backends] == [True, True, True, False, False]


def test_a_new_back_end_keeps_the_nodes_that_it_runs_and_gets_its_pass():
    left = set()

    def note_our_nodes(job):
        left.update(node.op_type for node in job.graph if node.domain)

    backend = replace(
        STANDARD,
        runs=lambda node: node.op_type == "AveragePoolGrad",
        passes=(*STANDARD.passes, note_our_nodes),
    )
    rewrite_in_place(load_model(Case("lenet_avg").training), backend)
    assert left == {"AveragePoolGrad"}
