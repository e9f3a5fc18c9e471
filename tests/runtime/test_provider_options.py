"""What a trainer asks of the CUDA provider. The sessions themselves run on the CPU's."""

import contextlib

import onnxruntime as ort
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.runtime import placement
from tests.support.training import classifier, forward_of, labelled

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"

pytestmark = pytest.mark.filterwarnings("error:.*mixed precision", "ignore:.*nodes to the CPU")


@pytest.fixture
def asked(monkeypatch):
    """The options of each session that is opened for CUDA."""
    found = []

    class Recording(ort.InferenceSession):
        def __init__(self, model, options, providers, **named):
            found.extend(provider[1] for provider in providers if provider[0] == CUDA)
            super().__init__(model, options, [CPU], **named)

        def get_providers(self):
            return [CUDA, CPU]

    monkeypatch.setattr(ort, "InferenceSession", Recording)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.delitem(placement._DEVICES, "CUDA")
    return found


@pytest.mark.parametrize(
    ("exported", "trained", "given", "expected"),
    [
        (None, None, {}, "0"),
        (None, "mixed", {}, "1"),
        ("mixed", None, {}, "1"),
        ("mixed", "float32", {}, "0"),
        (None, None, {"use_tf32": 1}, 1),
    ],
)
def test_tf32_follows_the_precision(asked, exported, trained, given, expected):
    step = pg.export_training_graph(forward_of(classifier()), precision=exported)
    trainer = pg.Trainer(step, providers=[("cuda", given)], precision=trained)
    asked.clear()
    trainer.step(labelled(4))
    assert asked and all(options == {"use_tf32": expected} for options in asked)


@pytest.mark.parametrize("given", [{}, {"enable_cuda_graph": True}])
def test_cuda_captures_only_if_asked_and_only_on_buffers_that_stay(asked, given, monkeypatch):
    monkeypatch.setattr(ort.InferenceSession, "get_provider_graph_assignment_info", lambda _: [])
    step, batch = pg.export_training_graph(forward_of(classifier())), labelled(4)
    cpu, gpu = (pg.Trainer(step, providers=[provider]) for provider in ("cpu", ("cuda", given)))
    losses = [gpu.step(batch), gpu.step(batch)]
    assert not any("enable_cuda_graph" in options for options in asked)
    with pytest.warns(match="cannot replay it: .* on the host") if given else contextlib.nullcontext():
        losses += [gpu.step(batch), gpu.step(batch)]
    assert any("enable_cuda_graph" in options for options in asked) == bool(given)
    assert losses == pytest.approx([cpu.step(batch) for _ in losses], rel=1e-4)


def test_tensorrts_own_capture_is_refused(asked):
    with pytest.raises(pg.PoolGradError, match="trt_cuda_graph_enable"):
        placement.Placement(1, [("cuda", {"trt_cuda_graph_enable": "True"})])
