"""What kind of thing each of ONNX's own operators does.

Code that needs another set derives it from these with a set operation, and says why. The sets hold names
only, so check the domain too wherever another domain's operator of that name would give a wrong result.
"""


def _operators(names: str) -> frozenset[str]:
    return frozenset(names.split())


UNARY = _operators(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu "
    "HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu "
    "Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
CASTS = _operators("Cast CastLike")
ARITHMETIC = _operators("Add Div Mul Sub")
COMPARISONS = _operators("Equal Greater GreaterOrEqual Less LessOrEqual")
LOGIC = _operators("And BitShift BitwiseAnd BitwiseOr BitwiseXor Or Xor")
BROADCASTING = ARITHMETIC | COMPARISONS | LOGIC | _operators("Max Mean Min Mod Pow PRelu Sum Where")
"""Element-wise, with inputs that are all broadcast to the result's shape."""
ELEMENTWISE = UNARY | CASTS | BROADCASTING | {"Clip"}
"""Each item of the result depends only on the items at its place. Dropout, which draws, is not among them."""

RESHAPING = _operators("Flatten Reshape Squeeze Unsqueeze")
VIEWS = RESHAPING | {"Identity"}
"""The result has the first input's items in their order, so it may share its memory."""
REARRANGING = VIEWS | _operators("DepthToSpace SpaceToDepth Transpose")
"""The result has each item of the first input once."""
REPEATING = _operators("Expand Tile")
SELECTING = _operators("Gather GatherElements GatherND Slice Split")
MOVING = REARRANGING | REPEATING | SELECTING
"""The results hold only items of the first input. Concat and Pad, which add others, are not among them."""

SHAPE_ONLY = _operators("Shape Size")
"""They read no item of their input."""
RANDOM = _operators("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
"""They always draw. Whether a Dropout does depends on its inputs: see `is_random`."""
REDUCTIONS = _operators(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare"
)

MATRIX_PRODUCTS = _operators("Gemm MatMul")
CONVOLUTIONS = _operators("Conv ConvTranspose")
PRODUCTS = MATRIX_PRODUCTS | CONVOLUTIONS
"""Linear in each of their first two inputs."""
RECURRENT = _operators("GRU LSTM RNN")
WINDOWED_POOLS = _operators("AveragePool LpPool MaxPool")
GLOBAL_POOLS = _operators("GlobalAveragePool GlobalLpPool GlobalMaxPool")
POOLS = WINDOWED_POOLS | GLOBAL_POOLS
CHANNEL_NORMS = _operators("BatchNormalization GroupNormalization InstanceNormalization")
"""Their second input scales axis 1."""
LAYER_NORMS = _operators("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
"""Their second input scales the last axes. onnxruntime keeps the last of them in ONNX's domain."""
NORMS = CHANNEL_NORMS | LAYER_NORMS
SOFTMAXES = _operators("LogSoftmax Softmax")
CLASS_LOSSES = _operators("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
