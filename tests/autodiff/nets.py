"""Small nets with the layers and habits of the well-known ones. Each entry is a maker and an input shape."""

import torch
from torch import nn
from torch.nn import functional


class Apply(nn.Module):
    """`function(x, *modules)`, with the modules registered."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


class LayerScale(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(shape))

    def forward(self, x):
        return x * self.gamma


def unit(before, after, kernel=3, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), activation())


def residual(*layers, shortcut=None):
    return Apply(lambda x, body, skip: body(x) + skip(x), nn.Sequential(*layers), shortcut or nn.Identity())


def joined(*branches):
    return Apply(lambda x, *parts: torch.cat([part(x) for part in parts], 1), *branches)


def head(channels):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 3))


def excite(channels, activation, gate):
    layers = (
        nn.AdaptiveAvgPool2d(1),
        nn.Conv2d(channels, 2, 1),
        activation(),
        nn.Conv2d(2, channels, 1),
        gate(),
    )
    return Apply(lambda x, weigh: x * weigh(x), nn.Sequential(*layers))


def resnet():
    down = residual(unit(4, 6, stride=2), unit(6, 6, activation=nn.Identity), shortcut=unit(4, 6, 1, 2))
    return nn.Sequential(unit(3, 4, 7, 2), nn.MaxPool2d(3, 2, 1), down, nn.ReLU(), head(6))


def vgg():
    features = nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.LocalResponseNorm(3, 0.5), nn.MaxPool2d(2)
    flatten = Apply(lambda x: x.view(x.size(0), -1))
    return nn.Sequential(*features, nn.AvgPool2d(2), flatten, nn.Dropout(0.0), nn.Linear(64, 3))


def inception():
    def transform(x):
        return torch.cat([x[:, channel].unsqueeze(1) * 0.4 + 0.1 * channel for channel in range(3)], 1)

    factored = nn.Sequential(nn.Conv2d(3, 2, (1, 5), padding=(0, 2)), nn.Conv2d(2, 2, (5, 1), padding=(2, 0)))
    pools = nn.AvgPool2d(3, 1, 1), nn.MaxPool2d(3, 1, 1, ceil_mode=True)
    return nn.Sequential(
        Apply(transform), joined(unit(3, 2, 1), factored, *pools), nn.AvgPool2d(5, 3), head(10)
    )


def densenet():
    def layer(channels):
        return joined(
            nn.Identity(), nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(), nn.Conv2d(channels, 2, 3, 1, 1))
        )

    return nn.Sequential(layer(3), layer(5), unit(7, 4, 1), nn.AvgPool2d(2), head(4))


def squeezenet():
    fire = nn.Conv2d(4, 2, 1), nn.ReLU(), joined(nn.Conv2d(2, 3, 1), nn.Conv2d(2, 3, 3, padding=1)), nn.ReLU()
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True), *fire, head(6))


def shufflenet():
    def block(x, branch):
        kept, changed = x.chunk(2, dim=1)
        x = torch.cat([kept, branch(changed)], 1)
        batch, channels, height, width = x.size()
        return (
            x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, -1, height, width)
        )

    blocks = Apply(block, unit(4, 4, groups=4)), Apply(block, unit(4, 4, 1))
    return nn.Sequential(unit(3, 8), *blocks, Apply(lambda x: x.mean([2, 3])), nn.Linear(8, 3))


def mobilenet():
    inverted = unit(4, 8, 1, activation=nn.ReLU6), unit(8, 8, groups=8, activation=nn.Hardswish)
    block = residual(*inverted, excite(8, nn.ReLU, nn.Hardsigmoid), unit(8, 4, 1, activation=nn.Identity))
    return nn.Sequential(unit(3, 4, stride=2, activation=nn.Hardswish), block, head(4))


def efficientnet():
    def pad_as_tensorflow(x):
        height, width = (2 - (size + 1) % 2 for size in x.shape[2:])
        return functional.pad(x, [width // 2, width - width // 2, height // 2, height - height // 2])

    block = residual(unit(4, 4, 5, groups=4, activation=nn.SiLU), excite(4, nn.SiLU, nn.Sigmoid))
    return nn.Sequential(Apply(pad_as_tensorflow), nn.Conv2d(3, 4, 3, 2), nn.SiLU(), block, head(4))


def convnext():
    def channels_last(*layers):
        return Apply(lambda x, body: body(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.Sequential(*layers))

    def response_norm(x):
        norm = torch.norm(x, p=2, dim=(1, 2), keepdim=True)
        return x + x * norm / (norm.mean(-1, keepdim=True) + 1e-6)

    mlp = nn.LayerNorm(4), nn.Linear(4, 8), nn.GELU(), Apply(response_norm), nn.Linear(8, 4), LayerScale(4)
    block = residual(nn.Conv2d(4, 4, 7, padding=3, groups=4), channels_last(*mlp))
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), channels_last(nn.LayerNorm(4)), block, head(4))


def poolformer():
    mixer = Apply(lambda x, pool: pool(x) - x, nn.AvgPool2d(3, 1, 1, count_include_pad=False))
    mlp = nn.GroupNorm(2, 4), nn.Conv2d(4, 8, 1), nn.GELU("tanh"), nn.Conv2d(8, 4, 1)
    blocks = residual(nn.GroupNorm(1, 4), mixer, LayerScale(4, 1, 1)), residual(*mlp)
    return nn.Sequential(nn.Conv2d(3, 4, 7, 4, 2), *blocks, head(4))


def unet():
    def level(x, inner):
        deep = inner(x)
        rows, columns = x.size(2) - deep.size(2), x.size(3) - deep.size(3)
        return torch.cat([x, functional.pad(deep, [0, columns, 0, rows])], 1)

    def to_input_size(x, inner):
        return functional.interpolate(inner(x), x.shape[2:], mode="bilinear", align_corners=True) + x

    bottom = nn.Sequential(nn.MaxPool2d(2), nn.InstanceNorm2d(4, affine=True), nn.ConvTranspose2d(4, 2, 2, 2))
    first = nn.Conv2d(3, 4, 3, 2, 1, padding_mode="reflect")
    last = nn.Conv2d(6, 3, 3, padding=1, padding_mode="replicate")
    return Apply(to_input_size, nn.Sequential(first, nn.PReLU(4), Apply(level, bottom), last))


def yolo():
    def focus(x):
        return torch.cat([x[..., row::2, column::2] for row in (0, 1) for column in (0, 1)], 1)

    def pyramid(x, pool):
        return torch.cat([x, once := pool(x), pool(once)], 1)

    def decode(x):
        boxes, classes = x.flatten(2).split([8, 4], 1)
        distances = (boxes.view(x.size(0), 2, 4, -1).softmax(2) * torch.arange(4.0).view(4, 1)).sum(2)
        return torch.cat([(distances.sigmoid() * 2) ** 2, classes.sigmoid()], 1).transpose(1, 2)

    stem = Apply(focus), unit(12, 4, activation=nn.SiLU), unit(4, 4, 1, activation=nn.Mish)
    neck = Apply(pyramid, nn.MaxPool2d(5, 1, 2)), nn.Upsample(scale_factor=2), nn.LeakyReLU(0.1)
    return nn.Sequential(*stem, *neck, nn.Conv2d(12, 12, 1), Apply(decode))


def signal():
    front = nn.Conv1d(2, 4, 3, dilation=2, padding="same"), nn.BatchNorm1d(4), nn.ELU(), nn.MaxPool1d(2)
    middle = nn.ConvTranspose1d(4, 4, 3, 2, groups=2), nn.GLU(1), nn.LPPool1d(2, 2), nn.AdaptiveAvgPool1d(1)
    return nn.Sequential(*front, *middle, Apply(lambda x: x.squeeze(-1)), nn.Linear(2, 3), nn.LogSoftmax(1))


def volume():
    front = nn.Conv3d(2, 3, 3, padding=1), nn.BatchNorm3d(3), nn.Softplus(), nn.MaxPool3d((1, 2, 2))
    back = nn.Upsample(scale_factor=1.5, mode="trilinear"), nn.AvgPool3d(2, ceil_mode=True)
    return nn.Sequential(*front, *back, Apply(lambda x: x.amax((2, 3, 4))), nn.Linear(3, 3))


def attention():
    def attend(x, project):
        query, key, value = (
            project(x.flatten(2).transpose(1, 2)).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4).unbind()
        )
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return functional.normalize(torch.einsum("bhnc,bhnd->bcd", mixed, key).flatten(1))

    def in_place(x):
        x = x.clone()
        x[:, :2] = x[:, :2].tanh()
        return x.roll(1, 2).flip(3).repeat(1, 1, 2, 1)

    shuffles = nn.PixelUnshuffle(2), nn.Conv2d(12, 16, 1), nn.PixelShuffle(2), nn.AvgPool2d(4)
    return nn.Sequential(*shuffles, Apply(in_place), Apply(attend, nn.Linear(4, 12)))


IMAGE = (2, 3, 16, 16)
NETS = {
    **{
        make.__name__: (make, IMAGE)
        for make in (resnet, vgg, inception, densenet, squeezenet, shufflenet, mobilenet, efficientnet)
    },
    **{make.__name__: (make, IMAGE) for make in (convnext, poolformer, unet, yolo, attention)},
    "signal": (signal, (2, 2, 13)),
    "volume": (volume, (2, 2, 4, 6, 8)),
}


def build(name, training=False):
    """The net, with no two weights or statistics alike."""
    torch.manual_seed(0)
    net = NETS[name][0]().train(training)
    for key, tensor in net.state_dict().items():
        if tensor.is_floating_point():
            tensor += (
                torch.rand_like(tensor) if key.endswith("running_var") else 0.2 * torch.randn_like(tensor)
            )
    return net
