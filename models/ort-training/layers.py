"""What a case is, and the parts that its net is built from."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

CLASSES = 4

MakeLayer = Callable[[], nn.Module]


@dataclass(frozen=True)
class Case:
    net: MakeLayer
    input_shape: tuple[int, ...]
    opset: int = 17
    loss: Literal["cross-entropy", "mse", "l1", "bce"] = "cross-entropy"
    reduction: Literal["mean", "sum"] = "mean"
    class_weights: tuple[float, ...] | None = None
    ignore_index: int | None = None
    symbolic: tuple[str, ...] = ("batch",)
    """Any of batch, height and width."""
    frozen: tuple[str, ...] = ()
    """Prefixes of the parameters that are not trained."""
    frozen_batch_norm: bool = False
    optimizer: Literal["AdamW", "SGD"] | None = None
    """If given, the optimizer model, the eval model and the checkpoint are kept as well."""
    repair_labels: bool = True
    has_gradient_rules: bool = True
    """False where onnxruntime-training cannot differentiate the net; only the forward model is written."""


class Branches(nn.Module):
    """Feeds one input to several branches and joins their results."""

    def __init__(self, join: Callable[..., Tensor], *branches: nn.Module) -> None:
        super().__init__()
        self.join = join
        self.b = nn.ModuleList(branches)  # "b" is part of the stored parameter names

    def forward(self, x: Tensor) -> Tensor:
        return self.join(*(branch(x) for branch in self.b))


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def concat(*branches: nn.Module) -> nn.Module:
    return Branches(lambda *results: torch.cat(results, 1), *branches)


def residual(body: nn.Module, shortcut: nn.Module | None = None) -> nn.Module:
    return Branches(operator.add, shortcut or nn.Identity(), body)


def conv3(inputs: int, outputs: int, bias: bool = True) -> nn.Module:
    """A 3x3 convolution that keeps the size."""
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)


def conv_norm(
    inputs: int,
    outputs: int,
    kernel: int = 3,
    stride: int = 1,
    groups: int = 1,
    activation: MakeLayer | None = nn.ReLU,
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *([activation()] if activation else []))


def classifier(channels: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES))


def spatial_mean() -> nn.Module:
    return Apply(lambda x: x.mean((2, 3)))
