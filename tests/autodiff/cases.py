"""Small graphs, at least one for each rule. They are written in ONNX's text syntax and end in `y`."""

import dataclasses
import zlib

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT


@dataclasses.dataclass
class Case:
    """`inputs` maps a name to a shape, or to the array itself; a list becomes an int64 constant."""

    text: str
    inputs: dict
    opset: int = 21
    low: float = -2.0
    high: float = 2.0
    twin: str = ""
    """The same function in other ops, where the reference evaluator lacks the node or works in float32."""

    def __str__(self):
        shapes = " ".join("x".join(map(str, v)) for v in self.inputs.values() if isinstance(v, tuple))
        return f"{' '.join(self.text.split())} [{shapes}]"

    @property
    def wrt(self):
        return [name for name, given in self.inputs.items() if isinstance(given, tuple)]

    def feeds(self, dtype=np.float64):
        rng = np.random.default_rng(zlib.crc32(str(self).encode()))
        drawn = {name: rng.uniform(self.low, self.high, self.inputs[name]) for name in self.wrt}
        given = {name: array for name, array in self.inputs.items() if isinstance(array, np.ndarray)}
        # Through float32, so that all types see the same numbers.
        return {
            name: array.astype(np.float32).astype(dtype) if array.dtype == np.float64 else array
            for name, array in (drawn | given).items()
        }

    def model(self, dtype=np.float32, symbolic=False, text=None):
        """Symbolic: every size of a float input has a symbol of its own, even those that are 1."""
        # A convolution's filters are the exception, as in real models.
        varying = set(self.wrt) - ({"w"} if "Conv" in self.text else set())
        nodes = parse_nodes(text or self.text)
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [f"{name}{axis}" for axis in range(x.ndim)] if symbolic and name in varying else x.shape,
            )
            for name, x in self.feeds(dtype).items()
        ]
        constants = [
            numpy_helper.from_array(np.array(given, np.int64), name)
            for name, given in self.inputs.items()
            if isinstance(given, list | int)
        ]
        return make_model(nodes, inputs, constants, self.opset)


def parse_nodes(text):
    return onnx.parser.parse_graph(f"case () => () {{ {text} }}").node


def make_model(nodes, inputs, constants, opset):
    """Its outputs are the values named y, y1, y2..."""
    names = [name for node in nodes for name in node.output if name.rstrip("0123456789") == "y"]
    outputs = [helper.make_empty_tensor_value_info(name) for name in names]
    imports = {"": opset} | {node.domain: 1 for node in nodes if node.domain}
    return helper.make_model(
        helper.make_graph(nodes, "case", inputs, outputs, constants),
        opset_imports=[helper.make_opsetid(*item) for item in imports.items()],
        ir_version=10,
    )


def case(text, opset=21, low=-2.0, high=2.0, twin="", **inputs):
    return Case(text, inputs, opset, low, high, twin)


def floats(name, *values):
    return f"{name} = Constant<value = float[{len(values)}] {{{', '.join(map(str, values))}}}>()\n"


def like_x(name, value):
    """A scalar constant of x's type."""
    return f"{name}_ = Constant<value = double {{{value}}}>() {name} = CastLike({name}_, x)\n"


IMAGE, MATRIX, CUBE = (2, 2, 4, 5), (3, 4), (2, 3, 4)
BROADCASTS = [(CUBE, CUBE), (CUBE, (4,)), ((2, 1, 4), (3, 1)), ((), MATRIX), ((1, 1), (2, 1, 3))]

ARITHMETIC = [
    *(case(f"y = {op}(x, z)", x=x, z=z) for op in ("Add", "Sub", "Mul", "Max", "Min") for x, z in BROADCASTS),
    *(case(f"y = {op}(x, z)", low=0.5, x=x, z=z) for op in ("Div", "Pow") for x, z in BROADCASTS),
    *(case(f"y = {op}(x, z, w)", x=CUBE, z=(3, 1), w=(4,)) for op in ("Sum", "Max", "Min")),
    case("y = Mean(x, z, w)", x=CUBE, z=(3, 1), w=(4,)),
    case("t = Exp(x) u = Sub(t, x) v = Neg(x) y = Add(u, v)", x=MATRIX),
    *(case(f"y = {op}(x, x)", x=MATRIX) for op in ("Add", "Mul", "Max")),
    *(case(like_x("p", p) + "y = Pow(x, p)", x=MATRIX) for p in (1, 2, 3)),
    case(like_x("p", -0.75) + "y = Pow(x, p)", low=0.5, x=MATRIX),
    case("y = Pow(x, p)", x=MATRIX, p=[0, 1, 2, 3]),
    case("y = Mod<fmod = 1>(x, z)", low=0.3, x=MATRIX, z=(4,)),
    case("y = Where(c, x, z)", c=np.array([[True], [False], [True]]), x=(4,), z=(2, 1, 1)),
    case("t = Cast<to = 11>(x) u = Mul(t, t) y = CastLike(u, x)", x=MATRIX),
    case("t = Floor(x) u = Sign(x) v = Add(t, u) y = Mul(v, x)", x=MATRIX),
    *(
        case(f"y = {op}(x)", x=MATRIX)
        for op in ("Abs", "Asinh", "Atan", "Cos", "Cosh", "Erf", "Exp", "Neg", "Sin", "Sinh")
    ),
    *(case(f"y = {op}(x)", low=-0.9, high=0.9, x=MATRIX) for op in ("Acos", "Asin", "Atanh", "Tan")),
    *(case(f"y = {op}(x)", low=1.2, x=MATRIX) for op in ("Acosh", "Log", "Reciprocal", "Sqrt")),
]

ACTIVATIONS = [
    *(
        case(f"y = {op}(x)", low=-4, high=4, x=CUBE)
        for op in (
            *("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "Mish", "HardSwish", "HardSigmoid", "Selu"),
            *("Gelu", 'Gelu<approximate = "tanh">', "HardSigmoid<alpha = -0.3, beta = 0.4>", "LeakyRelu"),
            *("LeakyRelu<alpha = -0.5>", "Elu", "Elu<alpha = 0.7>", "Celu<alpha = 1.5>", "ThresholdedRelu"),
            *("Selu<alpha = 2.0, gamma = 3.0>", "Shrink<bias = 0.3, lambd = 1.5>", "Dropout"),
            *("Softmax", "Softmax<axis = 1>", "LogSoftmax", "LogSoftmax<axis = 0>"),
        )
    ),
    case("y = Swish<alpha = 0.6>(x)", opset=24, x=CUBE),
    case("y = PRelu(x, slope)", x=CUBE, slope=(3, 1)),
    case(like_x("a", 0) + like_x("b", 6) + "y = Clip(x, a, b)", high=8, x=CUBE),
    case(like_x("a", 0.5) + 'y = Clip(x, "", a)', x=CUBE),
    case("y = Clip(x, a)", x=CUBE, a=()),
    case("y = Clip(x, a, b) y1 = Clip(x, b, a)", x=CUBE, a=(), b=()),
    case(f"y = {MICROSOFT}.Gelu(x)", twin="y = Gelu(x)", x=CUBE),
    case(f"y = {MICROSOFT}.BiasGelu(x, z)", twin="t = Add(x, z) y = Gelu(t)", x=CUBE, z=(4,)),
    case(
        f"y = {MICROSOFT}.FastGelu(x, z)",
        twin='t = Add(x, z) y = Gelu<approximate = "tanh">(t)',
        x=CUBE,
        z=(4,),
    ),
    case(f"y = {MICROSOFT}.QuickGelu(x)", twin="y = Swish<alpha = 1.702>(x)", opset=24, x=CUBE),
]

_UNEVEN = "kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 2, 1]"
POOLING = [
    *(
        case(f"y = {op}<{window}>(x)", x=x)
        for op in ("AveragePool", "MaxPool", "LpPool")
        for window, x in (
            (_UNEVEN, IMAGE),
            ("kernel_shape = [2], strides = [2], dilations = [2], ceil_mode = 1", (2, 2, 8)),
            ('kernel_shape = [2, 1, 3], strides = [1, 1, 2], auto_pad = "SAME_LOWER"', (1, 2, 3, 2, 4)),
        )
    ),
    case(f"y = AveragePool<{_UNEVEN}, count_include_pad = 1, ceil_mode = 1>(x)", x=IMAGE),
    *(case(f"y = LpPool<{_UNEVEN}, p = {p}>(x)", x=IMAGE) for p in (1, 3)),
    *(case(f"y = Global{op}Pool(x)", x=x) for op in ("Average", "Max", "Lp") for x in (CUBE, IMAGE)),
    case("y = GlobalLpPool<p = 3>(x)", x=(1, 2, 2, 3, 2)),
    *(
        case(f"t, i = MaxPool<{window}>(x) u = Mul(t, z) y = MaxUnpool<{window}>(u, i)", x=(2, 2, 4, 6), z=z)
        for window, z in (
            ("kernel_shape = [2, 2], strides = [2, 2]", (2, 3)),
            ("kernel_shape = [2, 4], strides = [1, 2]", (3, 2)),
        )
    ),
    *(
        case(f"{outputs} = {DOMAIN}.{op}, channels_last = {layout}>(x)", x=IMAGE)
        for outputs, op in (
            ("y", "AdaptiveAveragePool<output_size = [3, 3]"),
            ("y, i", "AdaptiveMaxPool<output_size = [3, 3]"),
            ("y", "AdaptiveMaxPool<output_size = [1, 2]"),
            ("y, p", f"MaxPoolWithPositions<{_UNEVEN}"),
        )
        for layout in (0, 1)
    ),
]

LINEAR = [
    case("y = Conv<strides = [2, 1], pads = [1, 0, 0, 2]>(x, w, b)", x=IMAGE, w=(3, 2, 2, 3), b=(3,)),
    case("y = Conv<group = 2, dilations = [2]>(x, w)", x=(2, 4, 6), w=(6, 2, 2)),
    case('y = Conv<group = 2, strides = [2, 2], auto_pad = "SAME_UPPER">(x, w)', x=IMAGE, w=(2, 1, 3, 3)),
    case("y = Conv<pads = [1, 0, 0, 0, 1, 0]>(x, w)", x=(1, 2, 2, 3, 3), w=(2, 2, 2, 2, 2)),
    case(
        "y = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 2]>(x, w, b)",
        x=(2, 2, 2, 3),
        w=(2, 3, 3, 2),
        b=(3,),
    ),
    case("y = ConvTranspose<dilations = [2]>(x, w)", x=CUBE, w=(3, 2, 2)),
    case("y = Gemm(x, w)", x=MATRIX, w=(4, 2)),
    case("y = Gemm<transB = 1>(x, w, c)", x=MATRIX, w=(2, 4), c=(2,)),
    case("y = Gemm<transA = 1, alpha = 0.5>(x, w, c)", x=MATRIX, w=(3, 2), c=(4, 1)),
    case("y = Gemm<transA = 1, transB = 1, beta = 2.0>(x, w, c)", x=MATRIX, w=(2, 3), c=()),
    *(
        case("y = MatMul(x, w)", x=x, w=w)
        for x, w in (
            *((MATRIX, (4, 2)), (CUBE, (4, 2)), ((2, 3), CUBE), ((2, 1, 2, 3), (3, 3, 2))),
            *(((4,), (4,)), (CUBE, (4,)), ((3,), CUBE), ((3,), MATRIX)),
        )
    ),
    *(
        case(f'y = Einsum<equation = "{equation}">(x, w)', x=x, w=w)
        for equation, x, w in (
            ("bij,bjk->bki", CUBE, (2, 4, 2)),
            ("...ij, jk", CUBE, (4, 2)),
            ("ijk,l->il", CUBE, (2,)),
            ("...i,...i->...", (2, 1, 4), (1, 3, 4)),
        )
    ),
    case('y = Einsum<equation = "ijk->ki">(x)', x=CUBE),
    case(floats("s", 1, 1, 2, 1.5) + 'y = Resize(x, "", s)', x=(1, 2, 3, 4)),
    case(floats("s", 1, 1, 0.5, 2) + 'y = Resize<mode = "linear">(x, "", s)', x=(1, 2, 4, 3)),
    case(
        'y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, "", "", s)',
        x=(1, 2, 3, 4),
        s=[1, 2, 5, 3],
    ),
    case('y = Resize<mode = "cubic", axes = [2, 3]>(x, "", "", s)', x=(1, 1, 3, 4), s=[4, 5]),
]

_CHANNELS = {"scale": (3,), "bias": (3,)}
_FROZEN = "v = Exp(u) y = BatchNormalization<epsilon = 0.1>(x, scale, bias, mean, v)"
_RMS = (
    like_x("e", 1e-5)
    + "s = Mul(x, x) m = ReduceMean(s, a) v = Add(m, e) r = Sqrt(v) t = Div(x, r) y = Mul(t, scale)"
)
NORMALIZATION = [
    *(case(_FROZEN, x=x, **_CHANNELS, mean=(3,), u=(3,)) for x in ((4, 3), (2, 3, 2, 2))),
    *(
        case(
            "y, m, v = BatchNormalization<training_mode = 1>(x, scale, bias, mean, variance)",
            x=x,
            **_CHANNELS,
            mean=np.zeros(3),
            variance=np.ones(3),
        )
        for x in ((4, 3), (2, 3, 2, 2))
    ),
    *(
        case("y = InstanceNormalization<epsilon = 0.1>(x, scale, bias)", x=x, **_CHANNELS)
        for x in (CUBE, (1, 3, 2, 3))
    ),
    *(
        case(
            f"y = GroupNormalization<num_groups = {groups}>(x, scale, bias)",
            twin=f"y = GroupNormalization<num_groups = {groups}, stash_type = 11>(x, scale, bias)",
            x=(2, 4, 3, 2),
            scale=(4,),
            bias=(4,),
        )
        for groups in (1, 2, 4)
    ),
    case("y = LayerNormalization(x, scale, bias)", x=CUBE, scale=(4,), bias=(4,)),
    case("y = LayerNormalization<axis = 1, epsilon = 0.1>(x, scale)", x=CUBE, scale=MATRIX),
    case("y = LayerNormalization<axis = 1>(x, scale, bias)", x=CUBE, scale=(3, 1), bias=(3, 1)),
    case("y = RMSNormalization<axis = 1>(x, scale)", twin=_RMS, a=[1, 2], opset=23, x=CUBE, scale=MATRIX),
    case("y = RMSNormalization<axis = 1>(x, scale)", twin=_RMS, a=[1, 2], opset=23, x=CUBE, scale=(3, 1)),
    *(case(f"y = LpNormalization<p = {p}, axis = 1>(x)", x=CUBE) for p in (1, 2)),
    case("y = MeanVarianceNormalization(x)", x=IMAGE),
    case("y = LRN<size = 3, alpha = 0.9, beta = 0.6, bias = 1.5>(x)", x=(2, 5, 2, 2)),
    case("y = Attention(x, k, x)", opset=23, x=(1, 2, 3, 4), k=(1, 2, 3, 4)),
    case("y = Attention<is_causal = 1>(x, k, v)", opset=23, x=(1, 2, 3, 2), k=(1, 1, 3, 2), v=(1, 1, 3, 4)),
    case("y = RotaryEmbedding(x, c, s)", opset=23, x=(1, 2, 3, 4), c=(1, 3, 2), s=(1, 3, 2)),
]

_REDUCERS = ("Sum", "Mean", "Max", "Min", "Prod", "SumSquare", "L1", "L2", "LogSumExp")
REDUCTIONS = [
    *(case(f"y = Reduce{op}<keepdims = 0>(x, a)", x=CUBE, a=[-1, 0]) for op in _REDUCERS),
    *(case(f"y = Reduce{op}<axes = [1]>(x)", opset=17, x=CUBE) for op in _REDUCERS[1:]),
    *(case(f"y = Reduce{op}<keepdims = 0>(x)", x=MATRIX) for op in ("Sum", "Mean", "Max", "Prod")),
    *(case(f"y = Reduce{op}<keepdims = 0>(x, a)", x=CUBE, a=np.array([1])) for op in ("Mean", "Min", "Prod")),
    *(case(f"y = Reduce{op}<noop_with_empty_axes = 1>(x)", x=MATRIX) for op in ("Sum", "Mean", "Max")),
    case("y = ReduceLogSum(x, a)", low=0.5, x=CUBE, a=[1]),
    case("y = CumSum(x, a)", x=CUBE, a=1),
    case("y = CumSum<exclusive = 1, reverse = 1>(x, a)", x=CUBE, a=-1),
]

SHAPES = [
    case("y = Identity(x)", x=MATRIX),
    case("y = Reshape(x, s)", x=CUBE, s=[0, -1, 2]),
    case("y = Flatten<axis = 2>(x)", x=CUBE),
    case("t = Unsqueeze(x, a) y = Squeeze(t, b)", x=(3, 1), a=[0], b=[-1]),
    case("y = Transpose(x) y1 = Transpose<perm = [1, 2, 0]>(x)", x=CUBE),
    case("y = Expand(x, s)", x=(3, 1), s=[2, 1, 4]),
    case("s = Shape(z) y = Expand(x, s) y1 = Neg(z)", x=(1, 4), z=CUBE),
    case("y = Tile(x, r)", x=MATRIX, r=[2, 3]),
    case("y = Concat<axis = -2>(x, z, x)", x=CUBE, z=(2, 1, 4)),
    case("y, unused, y1 = Split<axis = 2>(x, s)", x=CUBE, s=[1, 2, 1]),
    case("unused, y = Split<axis = 1, num_outputs = 2>(x)", x=CUBE),
    case("y = Slice(x, s, e)", x=CUBE, s=[1, -2], e=[9, 3]),
    case("y = Slice(x, s, e, a, t)", x=CUBE, s=[-1, 0], e=[-9, 9], a=[-1, 1], t=[-2, 2]),
    case("y = Slice(x, s, e, a)", x=CUBE, s=np.array([-3]), e=np.array([3]), a=[2]),
    case("y = Trilu<upper = 0>(x, k)", x=CUBE, k=1),
    *(
        case(f'y = DepthToSpace<blocksize = 2, mode = "{mode}">(x)', x=(1, 8, 2, 3))
        for mode in ("DCR", "CRD")
    ),
    case("y = SpaceToDepth<blocksize = 2>(x)", x=(1, 2, 4, 2)),
    case("y = CenterCropPad(x, s)", x=MATRIX, s=[6, 1]),
    *(
        case(f'y = Pad<mode = "{mode}">{arguments}', x=CUBE, p=pads, a=[-1, 1])
        for mode in ("constant", "reflect", "edge", "wrap")
        for arguments, pads in (
            ("(x, p)", [0, 2, 0, 1, 1, 3]),
            ('(x, p, "", a)', [3, 0, 2, 2]),
            ("(x, p)", np.array([0, 1, 2, 0, 0, 1])),
        )
    ),
    case('y = Pad<mode = "wrap">(x, p)', x=MATRIX, p=[1, 0, 1, 6]),
    case("y = Pad(x, p, v)", x=MATRIX, p=[1, 0, 2, 1], v=()),
]

INDEXING = [
    case("y = Col2Im(x, size, block)", x=(2, 4, 3), size=[4], block=[2]),
    case(
        "y = Col2Im<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 1]>(x, size, block)",
        x=(1, 12, 6),
        size=[4, 4],
        block=[3, 2],
    ),
    case("y = Gather<axis = 1>(x, i)", x=CUBE, i=[[0, 2], [-1, 0]]),
    case("y = Gather<axis = -1>(x, i)", x=CUBE, i=-2),
    case("y = Gather(x, i)", x=MATRIX, i=np.array([2, 2, 0])),
    case("y = GatherElements<axis = 1>(x, i)", x=MATRIX, i=[[0, 0], [3, -1], [1, 2]]),
    case("y = GatherND(x, i)", x=CUBE, i=[[0, 1], [1, -1], [0, 1]]),
    case("y = GatherND<batch_dims = 1>(x, i)", x=CUBE, i=[[2], [0]]),
    case("y, i = TopK<axis = 1>(x, k)", x=CUBE, k=[2]),
    case("y = Compress<axis = 1>(x, c) y1 = Compress(x, c)", x=CUBE, c=np.array([True, False, True])),
    case("y = ScatterElements<axis = 1>(x, i, u)", x=MATRIX, i=[[0, 2], [3, 1]], u=(2, 2)),
    case('y = ScatterElements<reduction = "add">(x, i, u)', x=MATRIX, i=[[0, 2], [0, 1]], u=(2, 2)),
    case("y = ScatterND(x, i, u)", x=CUBE, i=[[0, 1], [1, 2]], u=(2, 4)),
    case('y = ScatterND<reduction = "add">(x, i, u)', x=MATRIX, i=[[1], [1]], u=(2, 4)),
    case(
        "s = SplitToSequence<axis = 2>(x, n) y = SequenceAt(s, i) y1 = SequenceAt(s, j)",
        x=CUBE,
        n=3,
        i=0,
        j=-1,
    ),
    case("s = SplitToSequence<axis = 1>(x, n) y = SequenceAt(s, i)", x=CUBE, n=[1, 2], i=-1),
    case("s = SplitToSequence<axis = 1, keepdims = 0>(x) y = SequenceAt(s, i)", x=CUBE, i=1),
    case(
        "s = SequenceConstruct(x) t = SequenceInsert(s, z) y1 = SequenceAt(t, i)"
        " y = ConcatFromSequence<axis = 1, new_axis = 1>(t)",
        x=MATRIX,
        z=MATRIX,
        i=1,
    ),
]

_LABELS = {"t": np.array([[0, 2, 1, 1], [2, 2, 0, 1]]), "w": np.array([0.5, 1.0, 2.0])}
LOSSES = [
    *(
        case(f"y = {op}<{settings}>{arguments}", x=CUBE, **_LABELS)
        for op in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
        for settings, arguments in (
            ('reduction = "mean", ignore_index = 1', "(x, t, w)"),
            ('reduction = "sum"', "(x, t)"),
            ('reduction = "none", ignore_index = 0', "(x, t)"),
        )
    ),
    case("y, y1 = SoftmaxCrossEntropyLoss(x, t)", x=MATRIX, t=np.array([3, 0, 1])),
]

_REPEATED = np.array([[0, 2, 0, 1], [0, 1, 0, 1]])
OTHERS = [
    case("y = Det(x)", x=(2, 3, 3)),
    case("y = Det(x)", x=(1, 1)),
    case('y = Einsum<equation = "iji,jj->ij">(x, z)', x=(3, 2, 3), z=(2, 2)),
    case("y = CumProd(x, a)", 26, x=MATRIX, a=0),
    case("y = CumProd<exclusive = 1, reverse = 1>(x, a)", 26, x=MATRIX, a=-1),
    case("y = ReverseSequence(x, n)", x=MATRIX, n=[3, 1, 2, 3]),
    case("y = Unique(x)", x=(2, 3)),
    case("y = OneHot(i, n, x)", x=(2,), i=[2, -1, 0], n=4),
    case("y = Expm1(x) y1 = Log1p(x)", 29, low=-0.9, x=MATRIX),
    case("y = GeGLU(x, z)", 29, x=MATRIX, z=MATRIX),
    case("y = LogCumSumExp<axis = 1>(x)", 29, x=CUBE),
    case('y = TensorScatter<mode = "circular">(x, z, i)', 24, x=CUBE, z=(2, 2, 4), i=[2, 0]),
    case(
        "y2, y, y1 = LayerNormalization<axis = 1>(x, s)",
        x=CUBE,
        s=(3, 4),
        twin=(
            "y = ReduceMean(x, a) c = Sub(x, y) q = Mul(c, c) v = ReduceMean(q, a)"
            + like_x("e", 1e-5)
            + "w = Add(v, e) r = Sqrt(w) y1 = Reciprocal(r) n = Mul(c, y1) y2 = Mul(n, s)"
        ),
        a=[1, 2],
    ),
    *(
        case(f'y = ScatterElements<reduction = "{how}">(x, i, u)', x=MATRIX, i=_REPEATED, u=(2, 4))
        for how in ("mul", "max")
    ),
    case('y = ScatterND<reduction = "min">(x, i, u)', x=MATRIX, i=[[1], [1]], u=(2, 4)),
]

CASES = [
    *ARITHMETIC,
    *ACTIVATIONS,
    *POOLING,
    *LINEAR,
    *NORMALIZATION,
    *REDUCTIONS,
    *SHAPES,
    *INDEXING,
    *LOSSES,
    *OTHERS,
]
