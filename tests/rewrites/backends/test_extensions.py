"""The Python kernels' ways to fail, none of which may end the process."""

import sys

import numpy as np
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad import reference
from onnx_poolgrad.errors import UsageError
from tests.support.corpus import Case as CorpusCase
from tests.support.pooling import Case, assert_close
from tests.support.sessions import run_model

POOL = Case("AdaptiveMaxPool", (1, 2, 5), {"output_size": [3]})


def test_the_reason_for_a_refusal_is_logged(caplog):
    case = Case("AveragePoolGrad", (1, 1, 4), {"kernel_shape": [2]})
    session = pg.create_session(pg.rewrite(case.model(symbolic=True), "extensions"))
    with pytest.raises(Exception, match="Python_kernel_failed"):
        session.run(None, {**case.feeds(symbolic=True), "dY": np.ones((1, 1, 2), np.float32)})
    assert "dY has shape [1, 1, 2], expected [1, 1, 3]" in caplog.text


@pytest.mark.parametrize("fault", [MemoryError, KeyboardInterrupt, SystemExit])
def test_any_exception_fails_only_the_run(fault, monkeypatch):
    def broken(*inputs, **attributes):
        raise fault

    session, feeds = pg.create_session(pg.rewrite(POOL.model(), "extensions")), POOL.feeds()
    with monkeypatch.context() as patch:
        patch.setitem(reference.FUNCTIONS, "AdaptiveMaxPool", broken)
        for output in ("Y", "Indices"):
            with pytest.raises(Exception, match="Python_kernel_failed"):
                session.run([output], feeds)
    assert_close(session.run(None, feeds), POOL.expected(feeds))


def test_without_the_package_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_extensions", None)
    model = pg.rewrite(POOL.model(), "extensions")
    with pytest.raises(UsageError, match=r"onnx-poolgrad\[extensions\]"):
        pg.create_session(model)


def test_a_training_step_runs_and_turns_back_into_the_custom_one():
    case = CorpusCase("squeezenet_ceil")
    model = pg.rewrite(case.training, "extensions")
    outputs = pg.create_session(model).run(None, case.feeds(model))
    case.assert_matches(dict(zip((output.name for output in model.graph.output), outputs, strict=True)))

    back = pg.rewrite(model)
    pools = [[node.op_type for node in each.graph.node if node.domain] for each in (back, model)]
    assert pools[0] == pools[1] != []
    case.assert_matches(run_model(back, case.feeds(back)))
    assert {entry.domain for entry in back.opset_import} == {"", "onnx_poolgrad"}
