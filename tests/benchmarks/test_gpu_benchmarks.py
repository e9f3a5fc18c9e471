"""The benchmarks for a GPU, as far as a CPU can run them."""

import pytest

pytest.importorskip("torch")
pytest.importorskip("jax")

from benchmarks.kernels import gpu, names
from benchmarks.kernels.workloads import Workload
from benchmarks.step.gpu_report import BFLOAT16, MIXED, Record, tables


def test_both_sides_give_the_pooling_gradient_in_both_layouts(monkeypatch):
    monkeypatch.setattr(gpu, "COPIES", 2)
    workload = Workload("max", "max", (2, 4, 9), {"kernel_shape": [3], "strides": [2], "pads": [1, 1]})
    (row,) = gpu.measure([workload], rounds=1, device="cpu")
    assert row.timings.keys() == {names.OURS, names.OURS_LAST, names.PYTORCH, names.PYTORCH_LAST}


def test_a_peer_gets_its_faster_layout_and_a_failure_is_counted():
    records = [
        Record("ResNet-18", 32, MIXED, False, seconds=0.5),
        Record("ResNet-18", 32, BFLOAT16, False, seconds=9),
        Record("ResNet-18", 32, BFLOAT16, True, seconds=6),
        Record("ResNet-18", 32, MIXED, False, seconds=2),
        Record("ResNet-50", 32, MIXED, False, error="out of time"),
        Record("ResNet-50", 32, BFLOAT16, False, seconds=1),
    ]
    assert f"{MIXED} beside {BFLOAT16}, CNNs (1 of 2): 3.00 times its speed (least 3.00)" in tables(records)
