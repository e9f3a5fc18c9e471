"""Spectrograms, deformable convolutions, determinants and GridSample, against PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.autodiff.cases import IMAGE, case
from tests.support.gradients import assert_gradients_match, export_from_torch, gradients, torch_gradients


def assert_matches(example, function, tolerance=5e-5):
    feeds = example.feeds(np.float32)
    tensors = {
        name: torch.tensor(feeds[name], dtype=torch.float64, requires_grad=True) for name in example.wrt
    }
    y = function(**tensors)
    y.backward(dy := torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).double())
    for symbolic in (False, True):
        got = gradients(example.model(symbolic=symbolic), feeds, {"y": dy.float().numpy()}, example.wrt)
        assert_gradients_match(got, {name: x.grad.numpy() for name, x in tensors.items()}, tolerance)


class SpectrogramNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter, self.conv = nn.Conv1d(1, 1, 5), nn.Conv1d(9, 3, 3)
        self.register_buffer("window", torch.hann_window(12))

    def forward(self, x):
        bins = torch.stft(
            self.filter(x).flatten(1), 16, 5, 12, self.window, center=False, return_complex=False
        )
        return self.conv((bins.square().sum(-1) + 0.1).log()).mean(-1)


@pytest.mark.filterwarnings("ignore:stft with return_complex")
@pytest.mark.parametrize("dynamic", [(), (0, 2)])
def test_a_net_over_a_spectrogram(dynamic):
    torch.manual_seed(0)
    net, x = SpectrogramNet(), torch.randn(2, 1, 67)
    dy, expected = torch_gradients(net, x)
    model = export_from_torch(net, x, False, dynamic, opset_version=17)
    assert_gradients_match(gradients(model, {"input": x.numpy()}, {"output": dy}, list(expected)), expected)


def as_complex(x):
    return torch.view_as_complex(x) if x.shape[-1] == 2 else x[..., 0]


@pytest.mark.parametrize(
    ("settings", "parts", "length", "function"),
    [
        ("onesided = 1", 1, 7, torch.fft.rfft),
        ("onesided = 0", 2, 4, torch.fft.fft),
        ("inverse = 1", 2, 8, torch.fft.ifft),
        ("inverse = 1, onesided = 1", 2, 8, torch.fft.irfft),
        ("inverse = 1, onesided = 1", 2, 9, torch.fft.irfft),
    ],
)
def test_a_transform_of_another_length(settings, parts, length, function):
    def transform(x):
        y = function(as_complex(x), length, 1)
        return torch.view_as_real(y) if y.is_complex() else y[..., None]

    assert_matches(case(f"y = DFT<{settings}>(x, n, axis)", x=(2, 5, 3, parts), n=length, axis=1), transform)


def test_a_learnt_window():
    def transform(x, window):
        return torch.view_as_real(torch.fft.fft(as_complex(x).unfold(1, 6, 4) * window))

    assert_matches(
        case("y = STFT<onesided = 0>(x, hop, window)", x=(2, 17, 1), hop=4, window=(6,)), transform
    )


def deformed(x, w, offset, c, mask):
    """Two groups of each kind, a 2 x 3 kernel, strides (2, 1), dilations (1, 2) and padding (1, 0)."""
    rows, columns = torch.meshgrid(torch.arange(3.0) * 2 - 1, torch.arange(2.0), indexing="ij")
    y = c[:, None, None]
    for tap, (i, j) in enumerate(np.ndindex(2, 3)):
        down, right = offset.reshape(4, 6, 2, 3, 2)[:, tap].unbind(1)
        grid = torch.stack([(columns + 2 * j + right) / 5, (rows + i + down) / 4], -1) * 2 - 1
        read = functional.grid_sample(x.reshape(4, 2, 5, 6), grid, align_corners=True)
        read = read * mask.reshape(4, 6, 1, 3, 2)[:, tap]
        y = y + functional.conv2d(read.reshape(2, 4, 3, 2), w[..., i : i + 1, j : j + 1], groups=2)
    return y


def test_a_deformable_convolution():
    settings = "group = 2, offset_group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 1, 0]"
    shapes = {"x": (2, 4, 5, 6), "w": (6, 2, 2, 3), "offset": (2, 24, 3, 2), "c": (6,), "mask": (2, 12, 3, 2)}
    assert_matches(case(f"y = DeformConv<{settings}>(x, w, offset, c, mask)", **shapes), deformed)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "corners"), [("linear", 0), ("nearest", 1), ("cubic", 0), ("cubic", 1)])
def test_grid_sample(mode, corners, padding):
    text = f'y = GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}>(x, grid)'
    name = mode if mode == "nearest" else f"bi{mode}"
    example = case(text, low=-3.3, high=3.3, x=IMAGE, grid=(2, 5, 6, 2))
    feeds = example.feeds(np.float32)
    x, grid = (torch.tensor(array, requires_grad=True) for array in feeds.values())
    y = functional.grid_sample(x, grid, name, padding, bool(corners))
    y.backward(dy := y.detach().cos())
    got = gradients(example.model(), feeds, {"y": dy.numpy()}, example.wrt)
    assert_gradients_match(got, {"x": x.grad.numpy(), "grid": grid.grad.numpy()}, 5e-5)


def test_a_sample_on_the_border_itself_does_not_move():
    text = 'y = GridSample<padding_mode = "border", align_corners = 1>(x, grid)'
    example = case(text, x=IMAGE, grid=(2, 1, 3, 2))
    feeds = example.feeds(np.float32)
    feeds["grid"][:] = [[-1, 1], [1, 0.3], [0.3, -1]]
    x, grid = (torch.tensor(array, requires_grad=True) for array in feeds.values())
    y = functional.grid_sample(x, grid, padding_mode="border", align_corners=True)
    y.backward(dy := y.detach().cos())
    got = gradients(example.model(), feeds, {"y": dy.numpy()}, example.wrt)
    assert_gradients_match(got, {"x": x.grad.numpy(), "grid": grid.grad.numpy()}, 5e-5)


def test_the_determinant_of_a_large_matrix():
    example = case("y = Det(x)", low=-0.5, high=0.5, x=(2, 34, 34))
    feeds = example.feeds(np.float32)
    expected = np.linalg.det(x := np.float64(feeds["x"]))[:, None, None] * np.linalg.inv(x).swapaxes(1, 2)
    assert_gradients_match(
        gradients(example.model(), feeds, {"y": np.ones(2, "f")}, ["x"]), {"x": expected}, 1e-3
    )
