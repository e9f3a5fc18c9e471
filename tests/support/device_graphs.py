"""Graphs of operators and types that WebGPU has no kernel for, each with its feeds."""

import numpy as np
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.rewrites.backends.catalogue import choose_backend
from onnx_poolgrad.rewrites.lower.devices.placement import left_to_cpu
from tests.support.gradients import export_from_torch
from tests.support.graphs import parse

PRIME = 2**31 - 1


def _normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def _hash():
    edges = np.array([0, 1, 2**15, 2**16 - 1, 2**16, 2**30, PRIME - 2, PRIME - 1, PRIME, -1, -(2**31)])
    drawn = np.random.default_rng(0).integers(PRIME, size=(3, 2000))
    grid = np.concatenate([np.reshape(np.meshgrid(edges, edges, edges), (3, -1)), drawn], axis=1)
    n = grid.shape[1]
    model = parse(
        f"""g (int64[{n}] a, int64[{n}] b, int64[{n}] c) => (bool[{n}] same, bool[{n}] same_square)
        <int64 p = {{{PRIME}}}> {{
            x = Mod (a, p)  y = Mod (b, p)  z = Mod (c, p)
            xy = Mul (x, y)  sum = Add (xy, z)  h = Mod (sum, p)  same = Equal (h, wanted)
            xx = Mul (x, x)  sum2 = Add (xx, z)  h2 = Mod (sum2, p)  same_square = Equal (h2, wanted_square)
        }}"""
    )
    x, y, z = grid % PRIME
    for name, array in (("wanted", (x * y + z) % PRIME), ("wanted_square", (x * x + z) % PRIME)):
        model.graph.initializer.add(name=name, data_type=7, dims=[n], int64_data=array.tolist())
    return model, dict(zip("abc", grid, strict=True))


def _integers():
    model = parse(
        """g (int64[2, 4] ids, float[2, 4] x)
        => (int64[2, 3] y, float[2, 4, 9] hot, int64[2] best, bool[4, 2] flags)
        <int64 three = {3}, int64 minus = {-3}, int64 one = {1}, int64[1] start = {1}, int64[1] stop = {9},
         int64 depth = {9}, float[2] values = {-1, 2}> {
            up = Mod (ids, three)  down = Mod (ids, minus)  rest = Mod <fmod = 1> (ids, three)
            size = Abs (ids)  opposite = Neg (up)  sign = Sign (ids)
            a = Mul (size, down)  b = Add (a, opposite)  c = Sub (b, rest)  d = Max (c, sign)
            sums = CumSum (d, one)  y = Slice (sums, start, stop, start)
            hot = OneHot (ids, depth, values)
            first = ArgMax <axis = 1, keepdims = 0> (x)  best = Add (first, three)
            big = Greater (ids, one)  odd = Equal (up, one)  any = Or (big, odd)  differ = Xor (any, odd)
            flags = Transpose (differ)
        }"""
    )
    return model, {"ids": np.array([[0, -7, 8, 3], [-1, 5, -9, 1]]), "x": _normal(2, 4)}


def _large_integers():
    """Float32 cannot carry these."""
    model = parse(
        """g (int32[2, 3] x) => (bool[2, 2] y)
        <int64[1] start = {1}, int64[1] stop = {3}, int32 odd = {1073741825}> {
            part = Slice (x, start, stop, start)  y = Equal (part, odd)
        }"""
    )
    return model, {"x": np.array([[0, 1, 2], [1, 0, 1]], np.int32) + 2**30}


def _floats():
    model = parse(
        """g (float[12] x)
        => (float[12] rounded, float[12] sign, float[12] mean, bool[12] inf, bool[12] nan) {
            rounded = Round (x)  sign = Sign (x)  mean = Mean (x, sign, rounded)
            ratio = Div (x, rounded)  inf = IsInf <detect_negative = 0> (ratio)  nan = IsNaN (ratio)
        }"""
    )
    return model, {"x": np.array([-2.5, -1.5, -0.5, -0.3, 0, 0.4, 0.5, 0.6, 1.5, 2.5, 3.49, 2**23 + 1], "f")}


def _losses():
    model = parse(
        """g (float[2, 3, 4] x, int64[2, 4] labels) => (float mean, float sum, float[2, 4] each)
        <float[3] weights = {0.5, 0, 2}> {
            mean = SoftmaxCrossEntropyLoss <ignore_index = 255> (x, labels, weights)
            sum = SoftmaxCrossEntropyLoss <ignore_index = 255, reduction = "sum"> (x, labels)
            each = NegativeLogLikelihoodLoss <ignore_index = 255, reduction = "none"> (x, labels, weights)
        }"""
    )
    return model, {"x": _normal(2, 3, 4), "labels": np.array([[0, 255, 2, 1], [2, 2, 255, 0]])}


def _sampling():
    model = parse(
        """g (float[2, 3, 4, 6] x, float[2, 5, 3, 2] grid) => (float[?, ?, ?, ?] a, float[?, ?, ?, ?] b,
            float[?, ?, ?, ?] c, float[?, ?, ?, ?] d) {
            a = GridSample (x, grid)  b = GridSample <padding_mode = "border", align_corners = 1> (x, grid)
            c = SpaceToDepth <blocksize = 2> (x)  d = LRN <size = 3, alpha = 0.5> (x)
        }"""
    )
    return model, {"x": _normal(2, 3, 4, 6), "grid": _normal(2, 5, 3, 2)}


def _resizing(shape, scales, given='mode = "linear"', opset=17):
    listed = ", ".join(map(str, scales))
    x, y = ", ".join(map(str, shape)), ", ".join("?" * len(shape))
    text = f"""g (float[{x}] x) => (float[{y}] y) <float[{len(scales)}] scales = {{{listed}}}> {{
        y = Resize <{given}> (x, "", scales)
    }}"""
    return lambda: (parse(text, opset), {"x": _normal(*shape)})


def _scan():
    model = parse(
        """g (float[3] first, float[3, 4] x, float[3] w) => (float[3] last, float[3, 4] y) {
            last, y = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1],
                body = turn (float[3] h, float[3] item) => (float[3] next, float[3] piece) {
                    scaled = Mul (h, w)  next = Add (scaled, item)  piece = Sign (next)
                }> (first, x)
        }"""
    )
    return model, {"first": _normal(3), "x": _normal(3, 4), "w": _normal(3) + 1}


GRAPHS = {
    make.__name__[1:]: make
    for make in (_hash, _integers, _large_integers, _floats, _losses, _sampling, _scan)
} | {
    "resize_channels_last": _resizing((2, 4, 5, 3), (1, 2, 1.5, 1)),
    "resize_cubic": _resizing((2, 4, 5, 3), (1, 2, 1.5, 1), 'mode = "cubic"'),
    "resize_listed_axes": _resizing((2, 4, 5, 3), (1.5, 2), 'mode = "linear", axes = [2, 1]', 18),
    "resize_rows": _resizing((2, 3, 4, 5), (1, 1, 2, 1)),
    "resize_signal": _resizing((2, 4, 3), (1, 2, 1)),
    "resize_volume": _resizing((2, 2, 3, 4, 5), (1, 1, 2, 1.5, 2)),
    "resize_antialiased": _resizing((2, 3, 8, 10), (1, 1, 0.5, 0.5), 'mode = "linear", antialias = 1', 18),
}


class _Tokens(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.embedding, self.mixer, self.head = nn.Embedding(20, 8, padding_idx=0), mixer, nn.Linear(8, 3)

    def forward(self, ids):
        x = self.embedding(ids)
        if isinstance(self.mixer, nn.RNNBase):
            return self.head(self.mixer(x)[0].mean(1))
        return self.head(self.mixer(x, src_key_padding_mask=ids == 0)[:, 0])


SEQUENCE_NETS = {
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True),
    "lstm": lambda: nn.LSTM(8, 4, batch_first=True, bidirectional=True),
    "gru": lambda: nn.GRU(8, 8, batch_first=True),
}


def sequence_step(name, **options):
    torch.manual_seed(0)
    ids = torch.tensor([[3, 19, 3, 7, 1], [5, 3, 2, 0, 0]])
    forward = export_from_torch(_Tokens(SEQUENCE_NETS[name]()), ids, False, (), opset_version=17)
    feeds = {"input": ids.numpy(), "labels": np.array([2, 0])}
    if name == "encoder":
        feeds["random_seed"] = np.array(123456789)
    return pg.export_training_graph(forward, seed_input=name == "encoder", **options), feeds


def nodes_on_cpu(model, engine):
    """Those for which our table knows no kernel of the engine."""
    infer_model(model)
    nodes = left_to_cpu(model.graph, choose_backend("standard", engine).engine)
    tidy(model)
    return nodes
