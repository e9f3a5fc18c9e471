"""The nets of ../ort-training-extra: everything around the pools that ordinary CNNs also bring."""

from __future__ import annotations

import operator

import torch
from layers import CLASSES, Apply, Branches, Case, classifier, concat, conv3, conv_norm, residual
from nets import segmenter
from torch import Tensor, nn
from torch.nn import Conv2d, Flatten, Identity, Linear, ReLU, Sequential, Tanh, functional


class LayerScale(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.rand(channels) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.gamma * x


def convolutions() -> Sequential:
    """Groups, dilations, strides that leave a remainder, and output padding."""
    return Sequential(
        *(Conv2d(4, 6, (3, 2), (2, 3), (1, 0), groups=2), Tanh()),
        *(Conv2d(6, 12, 3, 1, 2, dilation=2, groups=6), Tanh()),
        *(nn.ConvTranspose2d(12, 4, (3, 2), (2, 3), (1, 0), (1, 2), groups=2, dilation=(1, 2)), Tanh()),
        *(Conv2d(4, 4, 2, padding="same"), Tanh(), nn.AvgPool2d(2), Flatten(), Linear(4 * 6 * 7, CLASSES)),
    )


def transposed_1d() -> Sequential:
    return Sequential(
        *(nn.Conv1d(2, 4, 4, 3, 1, dilation=2), Tanh(), nn.MaxPool1d(2)),
        nn.ConvTranspose1d(4, 2, 3, 2, 1, 1, groups=2),
    )


def transposed_3d() -> Sequential:
    return Sequential(
        *(nn.Conv3d(2, 4, (2, 3, 2), (1, 2, 2), (0, 1, 0), groups=2), nn.BatchNorm3d(4), Tanh()),
        nn.ConvTranspose3d(4, 2, (2, 2, 3), (1, 2, 2), (0, 0, 1), (0, 1, 0)),
    )


def convnext() -> Sequential:
    block = Sequential(
        Conv2d(8, 8, 5, padding=2, groups=8),
        Apply(lambda x: x.permute(0, 2, 3, 1)),
        *(nn.LayerNorm(8, eps=1e-6), Linear(8, 16), nn.GELU(), Linear(16, 8), LayerScale(8)),
        Apply(lambda x: x.permute(0, 3, 1, 2)),
    )
    return Sequential(
        *(Conv2d(3, 8, 2, 2), residual(block), nn.AvgPool2d(2), Flatten()),
        *(nn.LayerNorm(72), Linear(72, 8), nn.GELU("tanh"), Linear(8, CLASSES)),
    )


def shufflenet() -> Sequential:
    def shuffle(x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        halves = x.view(batch, 2, channels // 2, height, width)
        return halves.transpose(1, 2).reshape(batch, channels, height, width)

    unit = concat(
        Apply(lambda x: x.chunk(2, 1)[0]),
        Sequential(Apply(lambda x: x.chunk(2, 1)[1]), conv_norm(4, 4, groups=4), conv_norm(4, 4, 1)),
    )
    return Sequential(
        conv_norm(3, 8), nn.MaxPool2d(3, 2, 1), unit, Apply(shuffle), conv_norm(8, 4, groups=2), classifier(4)
    )


def slices() -> Sequential:
    """YOLO's Focus layer, an uneven split, a flip and a crop."""

    def focus(x: Tensor) -> Tensor:
        return torch.cat([x[..., row::2, column::2] for row in (0, 1) for column in (0, 1)], 1)

    def gate(x: Tensor) -> Tensor:
        values, shifts, gates = x.split([3, 2, 3], 1)
        return values * gates.sigmoid() + shifts.mean(1, keepdim=True)

    return Sequential(
        *(conv3(3, 2), Apply(focus), Apply(gate), Apply(lambda x: x.flip(3)[:, :, 1:-1])),
        *(nn.MaxPool2d(2), Flatten(), Linear(12, CLASSES)),
    )


def gathers() -> Sequential:
    picks = torch.tensor([[3, 0], [0, -1]])
    return Sequential(
        *(conv3(3, 4), Tanh(), nn.AvgPool2d(2)),
        concat(Apply(lambda x: x[:, picks].flatten(1)), Apply(lambda x: x[:, :, -1].flatten(1))),
        Linear(4 * 9 + 4 * 3, CLASSES),
    )


def attention() -> Sequential:
    """Softmax over space and over channels, batched MatMul, and a LogSoftmax head."""

    def attend(x: Tensor) -> Tensor:
        tokens = x.flatten(2)
        return tokens @ (tokens.transpose(1, 2) @ tokens / 2).softmax(-1)

    return Sequential(
        *(conv3(3, 4), nn.MaxPool2d(2), Branches(operator.mul, Identity(), nn.Softmax(1)), Apply(attend)),
        *(nn.LogSoftmax(1), Flatten(), Linear(36, CLASSES), nn.LogSoftmax(1)),
    )


def padded() -> Sequential:
    return Sequential(
        *(conv3(3, 4), Tanh(), nn.ZeroPad2d((0, 1, 2, 0)), Conv2d(4, 4, 3, 2), Tanh()),
        *(nn.ConstantPad2d((1, -1, 0, 1), 0.5), nn.MaxPool2d(2), Flatten(), Linear(16, CLASSES)),
    )


def resized() -> Sequential:
    return Sequential(
        *(conv3(3, 4), Tanh(), nn.AvgPool2d(2), nn.Upsample((7, 9), mode="bilinear", align_corners=True)),
        *(conv3(4, 4), Tanh(), nn.Upsample((5, 6), mode="bilinear")),
        *(conv3(4, 4), Tanh(), nn.Upsample(scale_factor=1.5), Conv2d(4, CLASSES, 1)),
    )


def super_resolution() -> Sequential:
    """The pixel shuffle is spelt out, because onnxruntime-training has no rule for DepthToSpace."""
    shuffle = Apply(lambda x: x.reshape(-1, 2, 2, 5, 6).permute(0, 3, 1, 4, 2).reshape(-1, 1, 10, 12))
    return Sequential(conv3(1, 4), nn.LeakyReLU(0.2), nn.AvgPool2d(3, 1, 1), conv3(4, 4), shuffle)


def vgg() -> Sequential:
    return Sequential(
        *(conv_norm(3, 4), nn.MaxPool2d(2), conv_norm(4, 4), nn.AvgPool2d(2), conv3(4, 4), ReLU(), Flatten()),
        *(Linear(16, 8, bias=False), nn.BatchNorm1d(8), ReLU()),
        *(Linear(8, 8), nn.Dropout(1e-9), Linear(8, CLASSES)),
    )


def generalised_mean() -> Sequential:
    """GeM pooling and a normalised embedding."""
    return Sequential(
        *(conv3(3, 6), Apply(lambda x: x.clamp(min=1e-3).pow(3)), nn.AdaptiveAvgPool2d(1)),
        *(Apply(lambda x: x.pow(1 / 3)), Flatten(), Apply(functional.normalize), Linear(6, CLASSES)),
    )


def other_activations() -> Sequential:
    return Sequential(
        *(conv3(3, 4), nn.PReLU(4), nn.ReflectionPad2d(1), Conv2d(4, 4, 3), nn.ELU(), nn.AvgPool2d(2)),
        *(conv3(4, 4, bias=False), nn.InstanceNorm2d(4, affine=True), nn.Softplus(), classifier(4)),
    )


WEIGHTS = (0.5, 2.0, 1.0, 0.25)

CASES = {
    "attention_opset12": Case(attention, (2, 3, 6, 6), opset=12),
    "attention_softmax": Case(attention, (2, 3, 6, 6)),
    "conv_groups_dilations": Case(convolutions, (2, 4, 12, 13)),
    "convnext_layernorm": Case(convnext, (2, 3, 12, 12)),
    "convnext_opset14": Case(convnext, (2, 3, 12, 12), opset=14),
    "gather_repeats": Case(gathers, (2, 3, 6, 6)),
    "gem_normalize": Case(generalised_mean, (2, 3, 6, 6)),
    "pad_constant": Case(padded, (2, 3, 8, 8)),
    "pixel_shuffle_l1": Case(super_resolution, (2, 1, 5, 6), loss="l1"),
    "prelu_elu_softplus": Case(other_activations, (2, 3, 8, 8), has_gradient_rules=False),
    "resize_sizes_corners": Case(resized, (2, 3, 8, 8)),
    "seg_weights_ignore": Case(segmenter, (2, 3, 6, 10), class_weights=WEIGHTS, ignore_index=255),
    "shufflenet_chunk": Case(shufflenet, (3, 3, 8, 8)),
    "slice_split_flip": Case(slices, (2, 3, 12, 8), reduction="sum", ignore_index=-100),
    "transposed_1d_bce": Case(transposed_1d, (2, 2, 24), loss="bce"),
    "transposed_3d_mse": Case(transposed_3d, (2, 2, 3, 6, 7), loss="mse"),
    "vgg_frozen_stem": Case(vgg, (6, 3, 8, 8), frozen=("m0.", "m4.weight"), class_weights=WEIGHTS),
}
