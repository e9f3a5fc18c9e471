"""Resize, Pad, Slice and Transpose after a layer, against onnxruntime's own nodes."""

import numpy as np
import onnx
import pytest

from onnx_poolgrad.reference import evaluator
from tests.support.fusing import fused, work
from tests.support.sessions import run_model

SIZES = "s = Shape<end=2>(a); n = Constant<value_ints=[13, 31]>(); z = Concat<axis=0>(s, n)"
HALF_PIXEL, CORNERS = (f'coordinate_transformation_mode="{name}"' for name in ("half_pixel", "align_corners"))


def scaled(scales, settings):
    return f"s = Constant<value_floats=[1.0, 1.0, {scales}]>(); y = Resize<{settings}>(a, , s)"


def listed(node, **lists):
    return (
        "".join(f"{name} = Constant<value_ints={items}>();" for name, items in lists.items()) + f"y = {node}"
    )


MOVES = {
    "bilinear": (scaled("2.0, 2.0", 'mode="linear"'), "BandedProduct"),
    "bicubic": (scaled("1.5, 0.5", f'mode="cubic", {CORNERS}'), "BandedProduct"),
    "smoothed": (scaled("0.5, 0.25", 'mode="linear", antialias=1'), "BandedProduct"),
    "a scale that keeps a size": (scaled("1.05, 2.0", 'mode="linear"'), "BandedProduct"),
    "scales that keep all sizes": (scaled("1.05, 1.05", 'mode="linear"'), "Resize"),
    "sizes": (
        SIZES + '; y = Resize<mode="linear", keep_aspect_ratio_policy="stretch">(a, , , z)',
        "BandedProduct",
    ),
    "repeats": (scaled("2.0, 3.0", HALF_PIXEL), "Expand"),
    "uneven repeats": (scaled("2.0, 1.5", HALF_PIXEL), "Resize"),
    "shifted repeats": (scaled("2.0, 2.0", 'nearest_mode="ceil"'), "Resize"),
    "zeros": (listed("Pad(a, p)", p=[0, 1, 2, -3, 1, 0, -1, 2]), "Rearrange"),
    "zeros on listed axes": (listed("Pad(a, p, , q)", p=[1, 2], q=[-1]), "Rearrange"),
    "ones": ("v = Constant<value_float=1.0>();" + listed("Pad(a, p, v)", p=[0, 0, 1, 1] * 2), "Pad"),
    "a crop": (listed("Slice(a, p, q, r)", p=[-5, 2], q=[2**62, -1], r=[3, 1]), "Rearrange"),
    "a crop of the batch": (listed("Slice(a, p, q, r)", p=[1], q=[9], r=[0]), "Slice"),
    "steps": (listed("Slice(a, p, q, r, r)", p=[1], q=[9], r=[2]), "Slice"),
    "a turn": ("y = Transpose<perm=[3, 1, 0, 2]>(a)", "Rearrange"),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_move(name):
    body, expected = MOVES[name]
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 19]>
        g (float[n, 3, 12, 16] x, float[10, 3, 1, 1] w) => (float[?, ?, ?, ?] out)
        {{ a = Conv(x, w) {body.replace(";", " ")} out = Softsign(y) }}"""
    )
    compiled, random = fused(model), np.random.default_rng(0)
    assert expected in work(compiled)[2:-1]  # The net's own input and output are turned too.
    feeds = {
        "x": np.float32(random.normal(size=(2, 3, 12, 16))),
        "w": np.float32(random.normal(size=(10, 3, 1, 1))),
    }
    wanted = run_model(model, feeds, library=False)["out"]
    for library in (True, False):
        np.testing.assert_allclose(run_model(compiled, feeds, library)["out"], wanted, atol=1e-5, strict=True)
    if expected != "Resize":  # Where no size changes, onnxruntime copies, against ONNX's rule.
        np.testing.assert_allclose(evaluator(compiled).run(None, feeds)[0], wanted, atol=1e-5, strict=True)
