"""The gradients run on the GPU itself."""

import numpy as np
import pytest

import onnx_poolgrad as pg
from tests.engines.runners import WebGpu
from tests.support.pooling import assert_close, random_cases

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("op", ["AveragePoolGrad", "AdaptiveAveragePoolGrad", "MaxPoolGrad"])
def test_no_node_falls_back_to_the_cpu(op):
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
