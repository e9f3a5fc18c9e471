"""`export_module` tells a learnt filter from a fixed one, though both hold the same numbers."""

import torch
from torch import nn

from onnx_poolgrad.torch import export_module
from tests.support.weights import trained_by


def test_a_parameter_that_starts_as_a_blur_is_trained():
    module = nn.Sequential(nn.Conv1d(1, 1, 3, bias=False), nn.Conv1d(1, 1, 3, bias=False))
    for layer in module:
        layer.weight.data[:] = torch.tensor([0.25, 0.5, 0.25])
    module[1].requires_grad_(False)
    assert trained_by(export_module(module, torch.zeros(2, 1, 8))) == {"0.weight"}
