"""The nets whose training steps are timed, with random weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

CLASSES = 10


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class Dense(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.body(x)], 1)


class PoolMixer(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False) - x


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(conv(inputs, outputs, kernel, stride, groups), nn.BatchNorm2d(outputs))


def norm_conv(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), conv(inputs, outputs, kernel))


def stem() -> list[nn.Module]:
    return [conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]


def head(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)]


def resnet18() -> nn.Module:
    layers, inputs = stem(), 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // inputs
        body = nn.Sequential(conv_norm(inputs, outputs, 3, stride), nn.ReLU(), conv_norm(outputs, outputs, 3))
        layers += [Residual(body, conv_norm(inputs, outputs, 1, stride) if stride > 1 else None), nn.ReLU()]
        inputs = outputs
    return nn.Sequential(*layers, *head(512))


def densenet121() -> nn.Module:
    layers, channels = stem(), 64
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            layers += [norm_conv(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
        for _ in range(depth):
            layers.append(Dense(norm_conv(channels, 128, 1), norm_conv(128, 32, 3)))
            channels += 32
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), nn.ReLU(), *head(channels))


def mobilenet_v2() -> nn.Module:
    def inverted(inputs: int, expansion: int, outputs: int, stride: int) -> nn.Module:
        width = expansion * inputs
        widen = [conv_norm(inputs, width, 1), nn.ReLU6()] if expansion > 1 else []
        depthwise = conv_norm(width, width, 3, stride, groups=width)
        body = nn.Sequential(*widen, depthwise, nn.ReLU6(), conv_norm(width, outputs, 1))
        return Residual(body) if inputs == outputs else body

    layers, inputs = [conv_norm(3, 32, 3, 2), nn.ReLU6(), inverted(32, 1, 16, 1)], 16
    for outputs, depth, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        layers.append(inverted(inputs, 6, outputs, stride))
        layers += [inverted(outputs, 6, outputs, 1) for _ in range(depth - 1)]
        inputs = outputs
    return nn.Sequential(*layers, conv_norm(320, 1280, 1), nn.ReLU6(), *head(1280))


def poolformer(norm: Callable[[int], nn.Module]) -> nn.Module:
    """PoolFormer-S12's stages, without its layer scales."""
    layers: list[nn.Module] = []
    for inputs, width, depth in ((3, 64, 2), (64, 128, 2), (128, 320, 6), (320, 512, 2)):
        layers.append(nn.Conv2d(3, width, 7, 4, 2) if inputs == 3 else nn.Conv2d(inputs, width, 3, 2, 1))
        for _ in range(depth):
            mlp = [nn.Conv2d(width, 4 * width, 1), nn.GELU(), nn.Conv2d(4 * width, width, 1)]
            layers += [
                Residual(nn.Sequential(norm(width), PoolMixer())),
                Residual(nn.Sequential(norm(width), *mlp)),
            ]
    return nn.Sequential(*layers, norm(512), *head(512))


def lenet() -> nn.Module:
    features = [
        nn.Conv2d(1, 6, 5),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.Tanh(),
        nn.AvgPool2d(2),
    ]
    dense = [nn.Linear(400, 120), nn.Tanh(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, CLASSES)]
    return nn.Sequential(*features, nn.Flatten(), *dense)


@dataclass(frozen=True)
class Net:
    make: Callable[[], nn.Module]
    batch_shape: tuple[int, ...]

    def seeded(self) -> nn.Module:
        torch.manual_seed(0)
        net = self.make()
        # The exporter would merge equal tensors, such as fresh norms' scales, into one weight.
        with torch.no_grad():
            for tensor in net.state_dict().values():
                if tensor.is_floating_point():
                    tensor.add_(1e-3 * torch.rand_like(tensor))
        return net.train()


NETS = {
    "resnet18": Net(resnet18, (4, 3, 128, 128)),
    "densenet121": Net(densenet121, (4, 3, 128, 128)),
    "mobilenet-v2": Net(mobilenet_v2, (4, 3, 128, 128)),
    "poolformer": Net(lambda: poolformer(lambda width: nn.GroupNorm(1, width)), (4, 3, 128, 128)),
    # onnxruntime-training has no gradient for GroupNorm.
    "poolformer-bn": Net(lambda: poolformer(nn.BatchNorm2d), (4, 3, 128, 128)),
    "lenet": Net(lenet, (64, 1, 32, 32)),
}
