"""The nets of this folder. The order in which layers are made decides their random weights."""

from __future__ import annotations

import operator
from functools import partial

from layers import (
    CLASSES,
    Branches,
    Case,
    MakeLayer,
    classifier,
    concat,
    conv3,
    conv_norm,
    residual,
    spatial_mean,
)
from torch import nn
from torch.nn import Conv2d, Flatten, Identity, Linear, ReLU, Sequential, Tanh


def lenet() -> Sequential:
    return Sequential(
        *(Conv2d(1, 3, 5), Tanh(), nn.AvgPool2d(2)),
        *(Conv2d(3, 4, 3), Tanh(), nn.AvgPool2d(2)),
        *(Flatten(), Linear(16, 8), Tanh(), Linear(8, CLASSES)),
    )


def resnet() -> Sequential:
    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        body = Sequential(conv_norm(inputs, outputs, 3, stride), conv_norm(outputs, outputs, activation=None))
        shortcut = conv_norm(inputs, outputs, 1, stride, activation=None) if stride > 1 else None
        return Sequential(residual(body, shortcut), ReLU())

    return Sequential(
        conv_norm(3, 4, 7, 2), nn.MaxPool2d(3, 2, 1), block(4, 4, 1), block(4, 8, 2), classifier(8)
    )


def resnet_d() -> Sequential:
    stem = conv_norm(3, 4)
    body = Sequential(conv_norm(4, 8, 3, 2), conv_norm(8, 8, activation=None))
    pool = nn.AvgPool2d(2, 2, ceil_mode=True, count_include_pad=False)
    shortcut = Sequential(pool, conv_norm(4, 8, 1, activation=None))
    return Sequential(stem, residual(body, shortcut), ReLU(), classifier(8))


def squeezenet(dropout: float | None = None) -> Sequential:
    def fire() -> nn.Module:
        return Sequential(
            Conv2d(8, 4, 1),
            ReLU(),
            concat(Sequential(Conv2d(4, 4, 1), ReLU()), Sequential(conv3(4, 4), ReLU())),
        )

    return Sequential(
        *(Conv2d(3, 8, 3, 2), ReLU()),
        *(nn.MaxPool2d(3, 2, ceil_mode=True), fire()),
        *(nn.MaxPool2d(3, 2, ceil_mode=True), fire()),
        *([nn.Dropout(dropout)] if dropout else []),
        *(Conv2d(8, CLASSES, 1), ReLU(), nn.AdaptiveAvgPool2d(1), Flatten()),
    )


def inception(include_pad: bool) -> Sequential:
    stem = conv3(3, 4)
    branches = concat(
        Conv2d(4, 2, 1),
        Sequential(Conv2d(4, 2, 1), ReLU(), conv3(2, 2)),
        Sequential(nn.AvgPool2d(3, 1, 1, count_include_pad=include_pad), Conv2d(4, 2, 1)),
        Sequential(nn.MaxPool2d(3, 1, 1), Conv2d(4, 2, 1)),
    )
    return Sequential(stem, ReLU(), branches, ReLU(), classifier(8))


def densenet() -> Sequential:
    def dense(channels: int) -> nn.Module:
        grow = Sequential(nn.BatchNorm2d(channels), ReLU(), conv3(channels, 2, bias=False))
        return concat(Identity(), grow)

    return Sequential(
        *(conv3(3, 4, bias=False), dense(4), dense(6)),
        *(nn.BatchNorm2d(8), ReLU(), Conv2d(8, 4, 1, bias=False), nn.AvgPool2d(2, 2)),
        *(dense(4), classifier(6)),
    )


def plain_average() -> Sequential:
    return Sequential(
        conv3(3, 4), ReLU(), nn.AvgPool2d(2, 2), conv3(4, 4), ReLU(), spatial_mean(), Linear(4, CLASSES)
    )


def mobilenet(activation: MakeLayer, gate: MakeLayer) -> Sequential:
    def squeeze_excite() -> nn.Module:
        weights = Sequential(nn.AdaptiveAvgPool2d(1), Conv2d(8, 2, 1), ReLU(), Conv2d(2, 8, 1), gate())
        return Branches(operator.mul, Identity(), weights)

    stem = conv_norm(3, 4, 3, 2, activation=activation)
    body = Sequential(
        conv_norm(4, 8, 1, activation=activation),
        conv_norm(8, 8, groups=8, activation=activation),
        squeeze_excite(),
        conv_norm(8, 4, 1, activation=None),
    )
    return Sequential(stem, residual(body), conv_norm(4, 4, 3, 2, 4, activation), classifier(4))


def unet(make_upsample: MakeLayer) -> Sequential:
    upsample, stem = make_upsample(), conv3(3, 4)
    inner = Sequential(nn.MaxPool2d(2), conv3(4, 4), ReLU(), upsample)
    return Sequential(stem, ReLU(), concat(Identity(), inner), conv3(8, 4), ReLU(), Conv2d(4, CLASSES, 1))


def segmenter() -> Sequential:
    return Sequential(conv3(3, 4), ReLU(), nn.MaxPool2d(2), Conv2d(4, CLASSES, 1))


def cnn1d() -> Sequential:
    return Sequential(
        *(nn.Conv1d(2, 4, 5, padding=2), nn.BatchNorm1d(4), ReLU(), nn.MaxPool1d(3, 2, 1)),
        *(nn.Conv1d(4, 4, 3), ReLU(), nn.AvgPool1d(3, 2)),
        *(Flatten(), Linear(24, CLASSES)),
    )


def cnn1d_global() -> Sequential:
    return Sequential(nn.Conv1d(2, 4, 3), ReLU(), nn.AdaptiveAvgPool1d(1), Flatten(), Linear(4, CLASSES))


def cnn3d() -> Sequential:
    return Sequential(
        *(nn.Conv3d(1, 3, 3, padding=1), ReLU(), nn.MaxPool3d((1, 2, 2))),
        *(nn.Conv3d(3, 4, 3, padding=1), ReLU(), nn.AvgPool3d(2)),
        *(Flatten(), Linear(32, CLASSES)),
    )


def cnn3d_padded() -> Sequential:
    pool = nn.AvgPool3d((2, 3, 3), (1, 2, 2), (0, 1, 1))
    return Sequential(nn.Conv3d(1, 3, 3, padding=1), Tanh(), pool, Flatten(), Linear(108, CLASSES))


def cnn3d_global() -> Sequential:
    pool = nn.AdaptiveAvgPool3d(1)
    return Sequential(nn.Conv3d(1, 3, 3, padding=1), ReLU(), pool, Flatten(), Linear(3, CLASSES))


def poolformer(norm: MakeLayer) -> Sequential:
    mixer = Branches(operator.sub, nn.AvgPool2d(3, 1, 1, count_include_pad=False), Identity())
    return Sequential(
        Conv2d(3, 8, 3, 2, 1),
        residual(Sequential(norm(), mixer)),
        residual(Sequential(norm(), Conv2d(8, 16, 1), nn.GELU(), Conv2d(16, 8, 1))),
        spatial_mean(),
        Linear(8, CLASSES),
    )


def pyramid_segmenter() -> Sequential:
    stem = conv3(3, 4)
    levels = [
        Sequential(nn.AdaptiveAvgPool2d(bins), Conv2d(4, 2, 1), nn.Upsample(size=(12, 12), mode="bilinear"))
        for bins in (1, 2, 3, 6)
    ]
    return Sequential(stem, ReLU(), concat(Identity(), *levels), Conv2d(12, CLASSES, 1))


def pyramid_classifier() -> Sequential:
    levels = [Sequential(nn.AdaptiveAvgPool2d(bins), Flatten()) for bins in (1, 2, 3)]
    return Sequential(conv3(3, 4), Tanh(), concat(*levels), Linear(4 * (1 + 4 + 9), CLASSES))


def sppf() -> Sequential:
    pools = Sequential(nn.MaxPool2d(5, 1, 2), concat(Identity(), nn.MaxPool2d(5, 1, 2)))
    return Sequential(Conv2d(3, 4, 1), nn.SiLU(), concat(Identity(), pools), Conv2d(12, CLASSES, 1))


def autoencoder() -> Sequential:
    return Sequential(
        conv3(3, 4), nn.LeakyReLU(0.1), nn.AvgPool2d(2), nn.ConvTranspose2d(4, 3, 2, 2), nn.Sigmoid()
    )


def around(pool: nn.Module, pooled_cells: int) -> MakeLayer:
    return lambda: Sequential(conv3(3, 4), Tanh(), pool, Flatten(), Linear(4 * pooled_cells, CLASSES))


ANY_SIZE = ("batch", "height", "width")

CASES = {
    "autoencoder_mse": Case(autoencoder, (2, 3, 8, 8), loss="mse"),
    "avg_ceil_include_pad": Case(around(nn.AvgPool2d(3, 2, 1, ceil_mode=True), 25), (2, 3, 8, 8)),
    "avg_dynamic_hw": Case(plain_average, (2, 3, 9, 8), symbolic=ANY_SIZE),
    "avg_rect": Case(around(nn.AvgPool2d((3, 2), (2, 1), (1, 0)), 20), (2, 3, 7, 6)),
    "cnn1d": Case(cnn1d, (3, 2, 32)),
    "cnn1d_global": Case(cnn1d_global, (2, 2, 12)),
    "cnn3d": Case(cnn3d, (2, 1, 4, 8, 8)),
    "cnn3d_global": Case(cnn3d_global, (2, 1, 4, 6, 6)),
    "cnn3d_padded": Case(cnn3d_padded, (2, 1, 4, 7, 6)),
    "densenet_transition": Case(densenet, (3, 3, 9, 9)),
    "efficientnet_silu_se": Case(partial(mobilenet, nn.SiLU, nn.Sigmoid), (3, 3, 12, 12)),
    "global_max": Case(around(nn.AdaptiveMaxPool2d(1), 1), (2, 3, 6, 6)),
    "inception_exclude_pad": Case(partial(inception, include_pad=False), (2, 3, 7, 7)),
    "inception_include_pad": Case(partial(inception, include_pad=True), (2, 3, 7, 7)),
    "lenet_avg": Case(lenet, (2, 1, 16, 16), optimizer="AdamW"),
    "lenet_avg_static": Case(lenet, (2, 1, 16, 16), symbolic=()),
    "lp_pool": Case(around(nn.LPPool2d(2, 2), 9), (2, 3, 6, 6), has_gradient_rules=False),
    "max_dilated": Case(around(nn.MaxPool2d(2, 1, dilation=2), 25), (2, 3, 7, 7)),
    "mobilenet_hardswish_se": Case(
        partial(mobilenet, nn.Hardswish, nn.Hardsigmoid), (3, 3, 12, 12), has_gradient_rules=False
    ),
    "mobilenet_relu6_se": Case(partial(mobilenet, nn.ReLU6, nn.Sigmoid), (3, 3, 12, 12)),
    "poolformer_bn": Case(partial(poolformer, lambda: nn.BatchNorm2d(8)), (3, 3, 12, 12)),
    "poolformer_gn": Case(
        partial(poolformer, lambda: nn.GroupNorm(1, 8)), (2, 3, 12, 12), has_gradient_rules=False
    ),
    "psp_divisible": Case(pyramid_segmenter, (2, 3, 12, 12)),
    "resnet_bn": Case(resnet, (3, 3, 24, 24), optimizer="SGD"),
    "resnet_d_ceil": Case(resnet_d, (3, 3, 9, 9)),
    "resnet_dynamic_hw": Case(resnet, (3, 3, 24, 20), symbolic=ANY_SIZE),
    "resnet_frozen_bn": Case(resnet, (3, 3, 24, 24), frozen_batch_norm=True),
    "seg_bad_labels": Case(segmenter, (2, 3, 6, 10), repair_labels=False),
    "spp_divisible": Case(pyramid_classifier, (2, 3, 6, 6)),
    "sppf_max": Case(sppf, (2, 3, 8, 8)),
    "squeezenet_ceil": Case(squeezenet, (2, 3, 25, 25)),
    # A ratio of 0 would be optimised away; this one keeps the node and drops nothing.
    "squeezenet_dropout_tiny": Case(partial(squeezenet, dropout=1e-9), (2, 3, 25, 25)),
    "unet_bilinear": Case(partial(unet, lambda: nn.Upsample(scale_factor=2, mode="bilinear")), (2, 3, 8, 8)),
    "unet_convtranspose": Case(partial(unet, lambda: nn.ConvTranspose2d(4, 4, 2, 2)), (2, 3, 8, 8)),
    "unet_nearest": Case(partial(unet, lambda: nn.Upsample(scale_factor=2)), (2, 3, 8, 8)),
}
