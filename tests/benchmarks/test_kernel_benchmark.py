"""The kernel benchmark times only right answers, and judges its ratios the right way round."""

import numpy as np
import pytest

pytest.importorskip("torch")

from benchmarks.kernels import names, report
from benchmarks.kernels.suites import Row, applies, measure
from benchmarks.kernels.timing import Contender, Timing, WrongResultError, check
from benchmarks.kernels.workloads import Workload

WORKLOADS = [
    Workload("max", "max", (2, 8, 9, 11), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
    Workload("average", "average", (2, 8, 20), {"kernel_shape": [5], "strides": [1], "pads": [0, 0]}),
    Workload("adaptive-average", "adaptive_average", (2, 8, 5, 6, 7), {"output_size": [2, 2, 3]}),
    Workload("adaptive-max", "adaptive_max", (2, 8, 9, 11), {"output_size": [3, 4]}),
]


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_every_contender_agrees_with_pytorch(workload):
    for suite in (names.BACKWARD, names.BOTH, names.FORWARD):
        if applies(suite, workload):
            row = measure(suite, workload, threads=1, rounds=1)
            assert {names.OURS, names.OURS_LAST, names.PYTORCH, names.PYTORCH_LAST} <= row.timings.keys()


@pytest.mark.parametrize("fault", [1.001, np.nan])
def test_a_wrong_result_is_not_timed(fault):
    expected = np.ones((3, 2, 4), np.float32)
    actual = expected.copy()
    actual[1, 1, 2] = fault
    with pytest.raises(WrongResultError, match="faulty"):
        check("faulty", Contender(lambda: None, lambda: actual), expected)


def test_a_loss_is_named():
    def row(workload, ours, peer):
        times = {names.OURS: ours, names.PYTORCH: 100, names.ONEDNN: peer}
        return Row(names.CAPPED, 1, workload, {name: Timing(time, 0) for name, time in times.items()})

    rows = [row("won", ours=1, peer=8), row("lost", ours=2, peer=1)]
    speedup = report.ratio(names.PEERS, names.OURS)
    assert report.Goal(names.CAPPED, "", speedup, 1.5).judge(rows) == "2.00"
    assert (
        report.Goal(names.CAPPED, "", speedup, 1, on_each=True).judge(rows)
        == "0.50 (lost) **missed** on lost"
    )
