"""What the tests of the float32 operators share. PyTorch in float64 is their judge."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.custom_ops import one_node
from tests.support import native

ABSENT = np.zeros(0, np.float32)

ACTIVATIONS = {
    "none": lambda x, alpha: x,
    "relu": lambda x, alpha: functional.relu(x),
    "relu6": lambda x, alpha: functional.relu6(x),
    "leaky_relu": functional.leaky_relu,
    "silu": lambda x, alpha: x * torch.sigmoid(alpha * x),
    "hard_swish": lambda x, alpha: functional.hardswish(x),
    "gelu": lambda x, alpha: functional.gelu(x),
    "gelu_tanh": lambda x, alpha: functional.gelu(x, approximate="tanh"),
    "mish": lambda x, alpha: functional.mish(x),
}


def normal(seed, *shape):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def leaf(array):
    return torch.tensor(array, dtype=torch.float64, requires_grad=True)


def assert_near(actual, expected, tolerance=2e-6):
    """Relative to the largest value."""
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


def assert_same_bits(actual, expected):
    assert [array.tobytes() for array in actual] == [array.tobytes() for array in expected]


def on_each_isa(op, feeds, outputs, **attributes):
    """Yields the outputs on each instruction set, once three threads have given the same bits as one."""
    for isa in native.ISAS:
        alone = one_node.run(op, feeds, outputs, 1, isa, **attributes)
        assert_same_bits(one_node.run(op, feeds, outputs, 3, isa, **attributes), alone)
        yield alone


def assert_refuses(op, feeds, outputs, changes, message, **attributes):
    with pytest.raises(Exception, match=f"{op} 'node': .*{message}"):
        one_node.run(op, {**feeds, **changes}, outputs, **attributes)


PRIME = 2**31 - 1
KEY = np.int64([1_234_567_891, 987_654_321, 2_000_000_011, 55_555])


def dropout_factors(shape, ratio, key=KEY):
    """What seeded dropout multiplies each element by."""
    a, b, c, d = key
    hashes = (np.arange(np.prod(shape, dtype=np.int64)) % PRIME * a + b) % PRIME
    for constant in (c, d):
        hashes = (hashes * hashes + constant) % PRIME
    kept = (hashes >> 7).astype(np.float32) * np.float32(2**-24) >= np.float32(ratio)
    return kept.reshape(shape) / (1 - np.float32(ratio))
