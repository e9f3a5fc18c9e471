"""Seeded nets with near misses of each fusion, through both exporters and both targets."""

import pytest

from tests.random_nets.drawing import draw_case
from tests.random_nets.judging import check_case


def seeds(exporter, start, quick, count):
    return [
        pytest.param(exporter, seed, marks=[pytest.mark.slow] * (seed >= start + quick))
        for seed in range(start, start + count)
    ]


@pytest.mark.parametrize(
    ("exporter", "seed"),
    [
        *seeds("torchscript", 0, 4, 222),
        *seeds("dynamo", 1000, 1, 40),
        *seeds("optimised dynamo", 2000, 0, 20),
    ],
)
def test_a_random_net(exporter, seed, tmp_path):
    check_case(draw_case(seed, exporter), tmp_path)
