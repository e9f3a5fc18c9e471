"""The native convolutions and matrix products against PyTorch in float64, under each instruction set."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from tests.custom_ops import one_node
from tests.support import native

NOTHING = np.zeros(0, np.float32)
TOLERANCE = 2e-5  # of the largest value


@dataclass(frozen=True)
class Layer:
    x_shape: tuple
    channels: int
    kernel: tuple
    options: dict = field(default_factory=dict)

    @property
    def attributes(self):
        return {"kernel_shape": self.kernel, "pads": [k // 2 for k in self.kernel] * 2, **self.options}

    def forward(self, x, w):
        attributes, rank = self.attributes, len(self.kernel)
        pads = [attributes["pads"][axis + end] for axis in reversed(range(rank)) for end in (0, rank)]
        convolve = getattr(torch.nn.functional, f"conv{rank}d")
        settings = attributes.get("strides", 1), 0, attributes.get("dilations", 1), attributes.get("group", 1)
        return convolve(torch.nn.functional.pad(x.movedim(-1, 1), pads), w, None, *settings).movedim(1, -1)

    def draw(self):
        """X, W and dY, and the true Y, dX and dW."""
        rng = np.random.default_rng(0)
        w_shape = (self.channels, self.x_shape[-1] // self.options.get("group", 1), *self.kernel)
        x, w = (rng.standard_normal(shape, np.float32) for shape in (self.x_shape, w_shape))
        dy = rng.standard_normal(self.forward(torch.tensor(x), torch.tensor(w)).shape, np.float32)
        return (x, w, dy), self.true_results(x, w, dy)

    def true_results(self, x, w, dy):
        leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, w)]
        y = self.forward(*leaves)
        gradients = torch.autograd.grad(y, leaves, torch.tensor(dy, dtype=torch.float64))
        return [tensor.detach().numpy() for tensor in (y, *gradients)]

    def run(self, x, w, dy, y_addend=NOTHING, dx_addend=NOTHING, **session):
        """Y, dX, dW and dB."""
        given = {name: value for name, value in self.attributes.items() if value is not None} | session
        for_dx = {"dY": dy, "W": w, "x_shape": np.array(x.shape), "Addend": dx_addend}
        return [
            *one_node.run("Convolution", {"X": x, "W": w, "Addend": y_addend}, ["Y"], **given),
            *one_node.run("ConvolutionInputGrad", for_dx, ["dX"], **given),
            *one_node.run("ConvolutionWeightGrad", {"dY": dy, "X": x}, ["dW", "dB"], with_bias=1, **given),
        ]


LAYERS = {
    "1x1": Layer((3, 21, 20, 70), 136, (1, 1)),
    "1x1, deep": Layer((2, 5, 5, 1100), 40, (1, 1)),
    "1x1, stride 2": Layer((2, 15, 14, 32), 24, (1, 1), {"strides": [2, 2]}),
    "3x3": Layer((4, 28, 27, 48), 64, (3, 3)),
    "3x3, few cells": Layer((8, 7, 7, 264), 200, (3, 3)),
    "3x3, 5x5 planes": Layer((16, 5, 5, 256), 256, (3, 3)),
    "3x3, odd channels": Layer((2, 19, 22, 37), 43, (3, 3), {"pads": [0, 2, 3, 1]}),
    "3x3, dilated": Layer((2, 23, 20, 32), 32, (3, 3), {"dilations": [2, 3], "pads": [2, 3, 2, 3]}),
    "3x3, grouped": Layer((4, 20, 20, 168), 168, (3, 3), {"group": 7}),
    "3x3, groups of 4": Layer((2, 14, 14, 64), 64, (3, 3), {"group": 16}),
    "3x3, groups of 8, stride 2": Layer((3, 15, 14, 104), 104, (3, 3), {"group": 13, "strides": [2, 2]}),
    "3x3, stride 2": Layer((4, 29, 28, 40), 72, (3, 3), {"strides": [2, 2]}),
    "5x5": Layer((2, 17, 18, 32), 48, (5, 5)),
    "stem": Layer((2, 64, 61, 3), 64, (7, 7), {"strides": [2, 2]}),
    "patches": Layer((2, 33, 32, 3), 50, (8, 8), {"strides": [8, 8], "pads": [0] * 4}),
    "one output": Layer((2, 30, 30, 20), 1, (3, 3)),
    "pads beyond the kernel": Layer((2, 6, 5, 9), 11, (2, 3), {"strides": [3, 2], "pads": [4, 0, 5, 7]}),
    "stride and dilation": Layer((2, 31, 9), 17, (5,), {"strides": [4], "dilations": [6]}),
    "depthwise 3x3": Layer((3, 30, 29, 100), 100, (3, 3), {"group": 100}),
    "depthwise 5x5, stride 2": Layer((3, 29, 30, 72), 72, (5, 5), {"group": 72, "strides": [2, 2]}),
    "depthwise 7x7": Layer((5, 6, 9, 197), 197, (7, 7), {"group": 197}),
    "channel multiplier": Layer((2, 9, 9, 6), 18, (3, 3), {"group": 6}),
    "1-D": Layer((3, 700, 64), 96, (3,)),
    "1-D, 7 taps": Layer((3, 300, 128), 128, (7,)),
    "3-D": Layer((2, 8, 12, 11, 32), 48, (3, 3, 3)),
    "3-D, strided": Layer((2, 7, 9, 8, 5), 16, (3, 2, 3), {"strides": [1, 2, 2]}),
}


def assert_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=0, atol=TOLERANCE * np.abs(wanted).max(initial=0))


def column_sums(array):
    return array.sum(tuple(range(array.ndim - 1)), np.float64)


def bits(arrays):
    return [array.tobytes() for array in arrays]


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    layer = LAYERS[name]
    (x, w, dy), (y, dx, dw) = layer.draw()
    bias = dy.reshape(-1, layer.channels)[0]
    for isa in native.ISAS:
        alone = layer.run(x, w, dy, isa=isa)
        assert_close(alone, [y, dx, dw, column_sums(dy)])
        assert bits(layer.run(x, w, dy, isa=isa, threads=3)) == bits(alone)
    assert_close(layer.run(x, w, dy, bias, x)[:2], [y + bias, dx + x])
    assert_close(
        layer.run(x, w, dy, dy, x.reshape(-1, x.shape[-1])[0])[:2], [y + dy, dx + x[(0,) * (x.ndim - 1)]]
    )


@pytest.mark.parametrize("name", ["3x3", "3x3, stride 2", "3x3, groups of 4", "depthwise 7x7"])
@pytest.mark.parametrize("spoilt", range(3), ids=["X", "W", "dY"])
def test_without_winograd_an_inf_reaches_only_its_own_products(name, spoilt, monkeypatch):
    """In the first corner, where it would meet padding. Its reach is where a 1 among zeros shows."""
    monkeypatch.setenv("ONNX_POOLGRAD_WINOGRAD", "0")
    layer = LAYERS[name]
    given, _ = layer.draw()
    marks = [np.ones_like(array) for array in given]
    marks[spoilt][...] = 0
    marks[spoilt].flat[0], given[spoilt].flat[0] = 1, np.inf
    x, w, dy = (torch.tensor(mark, requires_grad=True) for mark in marks)
    y = layer.forward(x, w)
    reaches = [y, *torch.autograd.grad(y, (x, w), dy)]
    for isa in native.ISAS:
        for index, (result, reach) in enumerate(zip(layer.run(*given, isa=isa), reaches, strict=False)):
            reads_it = index != (spoilt + 1) % 3
            np.testing.assert_array_equal(~np.isfinite(result), reads_it & (reach.detach().numpy() > 0.5))


@pytest.mark.parametrize("name", ["1x1", "3x3", "3x3, few cells", "depthwise 3x3"])
def test_the_bits_stay_while_a_node_learns_of_more_threads(name):
    layer = LAYERS[name]
    (x, _, dy), _ = layer.draw()
    feeds = {"dY": dy, "X": x}
    session = one_node.session("ConvolutionWeightGrad", feeds, ["dW", "dB"], threads=9, **layer.attributes)
    assert len({session.run(None, feeds)[0].tobytes() for _ in range(8)}) == 1


def test_the_switch_turns_winograd_off(monkeypatch):
    layer = LAYERS["3x3"]
    given, _ = layer.draw()
    before = bits(layer.run(*given))
    monkeypatch.setenv("ONNX_POOLGRAD_WINOGRAD", "0")
    assert [a == b for a, b in zip(before, bits(layer.run(*given)), strict=True)] == [False] * 3 + [True]
    monkeypatch.setenv("ONNX_POOLGRAD_WINOGRAD", "off")
    with pytest.raises(Exception, match="ONNX_POOLGRAD_WINOGRAD is 'off', expected one of 0, 1"):
        layer.run(*given)


@pytest.mark.parametrize(
    ("mode", "pads"), [("SAME_UPPER", [1, 0, 2, 0]), ("SAME_LOWER", [2, 0, 1, 0]), ("VALID", [0] * 4)]
)
def test_automatic_padding(mode, pads):
    given, expected = Layer((2, 9, 8, 5), 6, (4, 1), {"strides": [2, 3], "pads": pads}).draw()
    layer = Layer((2, 9, 8, 5), 6, (4, 1), {"strides": [2, 3], "pads": None, "auto_pad": mode})
    assert_close(layer.run(*given)[:3], expected)


@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(0, 4, 6), (2, 0, 6), (2, 4, 0)])
def test_empty_tensors(batch, inputs, outputs):
    x, w, dy = (
        np.ones(shape, np.float32)
        for shape in [(batch, 5, inputs), (outputs, inputs, 3), (batch, 5, outputs)]
    )
    results = Layer(x.shape, outputs, (3,)).run(x, w, dy, dy, x)
    assert_close(results, [dy, x, 0 * w, column_sums(dy)])


@pytest.mark.parametrize("options", [{}, {"group": 4}, {"group": 16}, {"strides": [2]}], ids=str)
def test_a_long_sum_of_one_sign_keeps_its_digits(options):
    length, group = 400_000, options.get("group", 1)
    x = np.full((1, length + 2, 16), 1.1, np.float32)
    dy = np.full((1, length // options.get("strides", [1])[0], 16), 0.7, np.float32)
    results = one_node.run(
        "ConvolutionWeightGrad", {"dY": dy, "X": x}, ["dW", "dB"], kernel_shape=[3], with_bias=1, **options
    )
    assert_close(results, [np.full((16, 16 // group, 3), 1.1) * column_sums(dy)[0], column_sums(dy)])


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [((), 5, 3), ((2, 0), 4, 4), ((3, 67), 96, 200), ((16,), 2100, 77), ((3000,), 24, 8)],
    ids=str,
)
def test_matrix_product(rows, depth, columns, transposed):
    rng = np.random.default_rng(0)
    x, w, dy = (
        rng.standard_normal(shape, np.float32)
        for shape in [(*rows, depth), (depth, columns), (*rows, columns)]
    )
    y = x.astype(np.float64) @ w
    dw = x.reshape(math.prod(rows), depth).T.astype(np.float64) @ dy.reshape(-1, columns)
    bias, stored = w[0], w.T.copy() if transposed else w

    def run(**session):
        session["transposed"] = transposed
        return [
            *(
                one_node.run("MatrixProduct", {"X": x, "W": stored, "Addend": addend}, ["Y"], **session)[0]
                for addend in (NOTHING, bias, dy)
            ),
            *one_node.run(
                "MatrixProductWeightGrad", {"dY": dy, "X": x}, ["dW", "dB"], with_bias=1, **session
            ),
        ]

    for isa in native.ISAS:
        alone = run(isa=isa)
        assert_close(alone, [y, y + bias, y + dy, dw.T if transposed else dw, column_sums(dy)])
        assert bits(run(isa=isa, threads=3)) == bits(alone)


def zeros(*shape):
    return np.zeros(shape, np.float32)


WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2], "group": 2}
X, W, DY = zeros(2, 9, 7, 4), zeros(6, 2, 3, 3), zeros(2, 4, 3, 6)
SOUND = {
    "Convolution": ({"X": X, "W": W, "Addend": NOTHING}, ["Y"], WINDOW),
    "ConvolutionInputGrad": (
        {"dY": DY, "W": W, "x_shape": np.array(X.shape), "Addend": NOTHING},
        ["dX"],
        WINDOW,
    ),
    "ConvolutionWeightGrad": ({"dY": DY, "X": X}, ["dW", "dB"], WINDOW),
    "MatrixProduct": ({"X": zeros(2, 5, 4), "W": zeros(4, 6), "Addend": NOTHING}, ["Y"], {}),
    "MatrixProductWeightGrad": ({"dY": zeros(2, 5, 6), "X": zeros(2, 5, 4)}, ["dW", "dB"], {}),
}


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("Convolution", [["N", 4, 3, 6]]),
        ("ConvolutionInputGrad", [["N", None, None, 4]]),
        ("ConvolutionWeightGrad", [[6, 2, 3, 3], [0]]),
        ("MatrixProduct", [["N", 5, 6]]),
        ("MatrixProductWeightGrad", [[4, 6], [0]]),
    ],
)
def test_inferred_shapes(op, shapes):
    feeds, outputs, attributes = SOUND[op]
    declared = {name: ["N", *a.shape[1:]] if name in ("X", "dY") else a.shape for name, a in feeds.items()}
    inferred = [
        output.shape
        for output in one_node.session(op, feeds, outputs, shapes=declared, **attributes).get_outputs()
    ]
    assert [
        [None if str(size).startswith("poolgrad_") else size for size in shape] for shape in inferred
    ] == shapes


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("Convolution", {"X": zeros(9, 7, 4)}, r"X has rank 3, expected 4 for kernel_shape \[3, 3\]"),
        ("Convolution", {"X": zeros(2, 9, 7, 5)}, "X has 5 channels, expected a multiple of group=2"),
        ("Convolution", {"X": zeros(2, 9, 2, 4)}, "the window spans 3 cells on spatial axis 1"),
        ("Convolution", {"X": zeros(2, 0, 7, 4)}, "expected spatial sizes of at least 1"),
        ("Convolution", {"W": zeros(6, 4, 3, 3)}, r"W has shape \[6, 4, 3, 3\], expected \[6, 2, 3, 3\]"),
        ("Convolution", {"W": zeros(6, 2, 3, 2)}, r"W has shape \[6, 2, 3, 2\], expected \[6, 2, 3, 3\]"),
        ("Convolution", {"W": zeros(5, 2, 3, 3)}, "W has 5 output channels, expected a multiple of group=2"),
        ("Convolution", {"W": zeros()}, "W has rank 0"),
        (
            "Convolution",
            {"Addend": zeros(4)},
            r"Addend has shape \[4\], expected \[0\], \[6\] or the result's",
        ),
        ("ConvolutionInputGrad", {"x_shape": np.array([2, 9, 4])}, "x_shape has 3 values, expected 4"),
        ("ConvolutionInputGrad", {"x_shape": np.array([2, -9, 7, 4])}, "expected no negative size"),
        ("ConvolutionInputGrad", {"x_shape": np.array([2, 2**40, 2**40, 4])}, r"at most 2\^56 elements"),
        ("ConvolutionInputGrad", {"dY": zeros(2, 4, 4, 6)}, r"dY has shape .*, expected \[2, 4, 3, 6\]"),
        ("ConvolutionInputGrad", {"Addend": DY}, r"expected \[0\], \[4\] or the result's \[2, 9, 7, 4\]"),
        ("ConvolutionWeightGrad", {"dY": zeros(1, 4, 3, 6)}, r"dY has shape .*, expected \[2, 4, 3, 6\]"),
        ("ConvolutionWeightGrad", {"dY": zeros(2, 4, 3, 7)}, "dY has 7 output channels"),
        ("ConvolutionWeightGrad", {"dY": zeros()}, "dY has rank 0"),
        ("MatrixProduct", {"X": zeros()}, "X has rank 0, expected at least 1"),
        ("MatrixProduct", {"W": zeros(1, 4, 6)}, "W has rank 3, expected 2"),
        ("MatrixProduct", {"W": zeros(6, 4)}, r"W has shape \[6, 4\], expected \[4, 4\]"),
        ("MatrixProduct", {"Addend": zeros(5, 6)}, r"Addend has shape \[5, 6\]"),
        ("MatrixProductWeightGrad", {"X": zeros(10, 4)}, r"dY has shape \[2, 5, 6\], expected X's \[10, 4\]"),
    ],
)
def test_bad_tensor(op, changes, message):
    feeds, outputs, attributes = SOUND[op]
    session = one_node.session(op, feeds, outputs, **attributes)
    with pytest.raises(Exception, match=f"{op} 'node': .*{message}"):
        session.run(None, {**feeds, **changes})
    assert not session.run(None, feeds)[0].any()


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("Convolution", {}, "kernel_shape is required"),
        ("Convolution", {**WINDOW, "group": 0}, "group is 0, expected an integer of at least 1"),
        ("Convolution", {**WINDOW, "pads": [1, 1]}, r"pads is \[1, 1\], expected 4 values"),
        ("Convolution", {**WINDOW, "with_bias": 1}, "unknown attribute 'with_bias'"),
        ("ConvolutionWeightGrad", {**WINDOW, "with_bias": 2}, "with_bias is 2, expected 0 or 1"),
        (
            "Convolution",
            {**WINDOW, "precision": "half"},
            "precision is 'half', expected one of float32, mixed",
        ),
        ("MatrixProduct", {"precision": "half"}, "precision is 'half', expected one of float32, mixed"),
        ("MatrixProduct", {"transpose": 1}, "unknown attribute 'transpose'"),
    ],
)
def test_bad_attribute(op, attributes, message):
    with pytest.raises(Exception, match=f"{op} 'node': {message}"):
        one_node.session(op, *SOUND[op][:2], **attributes)
