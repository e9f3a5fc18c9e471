"""Writes crop.onnx, which scales a picture to its ink, in the page and in the downloaded model."""

from pathlib import Path

import onnx

# Where the ink starts and ends along one axis.
BOUNDS = """
    {a}_size = Shape <start = {axis}, end = {next}> (input)
    {a}_scalar = Squeeze ({a}_size)
    {a}_length = Cast <to = 1> ({a}_scalar)
    {a}_starts = Range (zero, {a}_length, one)
    {a}_ends = Add ({a}_starts, one)
    {a}_darkest = ReduceMax <axes = [{other}]> (dark)
    {a}_profile = Transpose <perm = [0, 1, {other}, {axis}]> ({a}_darkest)
    {a}_blank = Less ({a}_profile, faintest)
    {a}_inked_starts = Where ({a}_blank, {a}_length, {a}_starts)
    {a}_inked_ends = Where ({a}_blank, zero, {a}_ends)
    {a}_start = ReduceMin <axes = [3]> ({a}_inked_starts)
    {a}_end = ReduceMax <axes = [3]> ({a}_inked_ends)
    {a}_extent = Sub ({a}_end, {a}_start)
"""
# How much of each new pixel lies on each old one. Beyond the picture there is no ink.
WEIGHTS = """
    {a}_twice = Add ({a}_start, {a}_end)
    {a}_middle = Mul ({a}_twice, half)
    {a}_centres = Add ({a}_middle, offsets)
    {a}_low = Sub ({a}_centres, reach)
    {a}_high = Add ({a}_centres, reach)
    {a}_from = Max ({a}_low, {a}_starts)
    {a}_to = Min ({a}_high, {a}_ends)
    {a}_gap = Sub ({a}_to, {a}_from)
    {a}_overlap = Relu ({a}_gap)
    {a}_weights = Div ({a}_overlap, footprint)
"""
SIDE, INK_SIDE = 64, 56


def both_axes(text):
    return text.format(a="y", axis=2, next=3, other=3) + text.format(a="x", axis=3, next=4, other=2)


# Training turns and stretches the large picture. The net takes the small one.
CROP = f"""
<ir_version: 8, opset_import: ["": 17]>
crop (float[batch, 3, height, width] input)
    => (float[batch, 3, {SIDE}, {SIDE}] large, float[batch, 3, {SIDE // 2}, {SIDE // 2}] small)
<float zero = {{0}}, float quarter = {{0.25}}, float half = {{0.5}}, float one = {{1}},
 float ink_side = {{{INK_SIDE}}},
 float[{SIDE}, 1] cells = {{{", ".join(str(cell - (SIDE - 1) / 2) for cell in range(SIDE))}}}>
{{
    ink = Sub (one, input)
    dark = ReduceMax <axes = [1]> (ink)
    darkest = ReduceMax <axes = [2, 3]> (dark)
    faintest = Mul (darkest, quarter)
    {both_axes(BOUNDS)}
    extent = Max (y_extent, x_extent)
    stride = Div (extent, ink_side)
    offsets = Mul (cells, stride)
    footprint = Max (stride, one)
    reach = Mul (footprint, half)
    {both_axes(WEIGHTS)}
    rows = MatMul (y_weights, ink)
    across = Transpose <perm = [0, 1, 3, 2]> (x_weights)
    scaled = MatMul (rows, across)
    large = Sub (one, scaled)
    small = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (large)
}}
"""

if __name__ == "__main__":
    model = onnx.compose.add_prefix(onnx.parser.parse_model(CROP), "crop/", rename_inputs=False)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, Path(__file__).with_name("crop.onnx"))
