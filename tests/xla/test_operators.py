"""ONNX's and onnxruntime's operators on XLA, in the corners that no gradient rule's case has."""

import ml_dtypes
import numpy as np
import pytest

from onnx_poolgrad.errors import DataError, UnsupportedError
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.runtime.providers import place
from onnx_poolgrad.runtime.sessions import Session
from onnx_poolgrad.runtime.xla import runner
from onnx_poolgrad.runtime.xla.program import new_scope
from tests.support.sessions import run_model
from tests.support.single_node import node_model
from tests.support.small_nets import net, normal
from tests.support.xla import assert_fit_for_a_gpu, assert_same, run_and_lower, run_on_xla, with_constants

slow = pytest.mark.slow


def check(op, inputs, outputs=1, stored=(), tolerance=2e-5, **given):
    """The inputs at the `stored` places are initializers."""
    model, feeds = node_model(op, inputs, outputs, **given)
    model = with_constants(model, {name: feeds.pop(name) for i in stored if (name := f"in{i}") in feeds})
    results, text = run_and_lower(model, feeds)
    assert_same(results, run_model(model, feeds), tolerance)
    assert_fit_for_a_gpu(text, model)


MAPPINGS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
)


@slow
@pytest.mark.parametrize("seed", range(216))
def test_resize(seed):
    rng = np.random.default_rng(seed)
    mode, mapping = ("nearest", "linear", "cubic")[seed % 3], MAPPINGS[seed // 3 % 6]
    given = {"mode": mode, "coordinate_transformation_mode": mapping, "extrapolation_value": 7.0}
    given["nearest_mode"] = str(rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]))
    crops, x = mapping == "tf_crop_and_resize", normal(2, 2, *rng.integers(3, 15, 2))
    if mode != "nearest" and not crops:
        given["antialias"] = int(rng.integers(2))
        given["exclude_outside"] = int(rng.integers(2)) if mode == "cubic" else 0
        given["cubic_coeff_a"] = float(rng.choice([-0.5, -0.75]))
    roi = np.float32([0, 0, *rng.uniform(-0.2, 0.4, 2), 1, 1, *rng.uniform(0.6, 1.2, 2)]) if crops else None
    if rng.integers(2):
        target = [np.float32([1, 1, *rng.choice([0.4, 0.5, 0.75, 1, 1.05, 1.3, 2, 3], 2)])]
    else:
        target = [None, np.int64([2, 2, *rng.integers(1, 25, 2)])]
    print(x.shape, target, given)
    check("Resize", [x, roi, *target], stored=(2, 3), tolerance=1e-4, **given)


@slow
@pytest.mark.parametrize("seed", range(40))
def test_transposed_convolutions(seed):
    rng, x = np.random.default_rng(seed), normal(2, 4, 3, 5)
    strides, kernel = rng.integers(1, 4, (2, 2))
    given = {"strides": strides.tolist(), "dilations": rng.integers(1, 3, 2).tolist(), "group": 2}
    given["auto_pad"] = ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")[seed % 4]
    if rng.integers(2):
        given["output_padding"] = rng.integers(strides).tolist()
    if seed % 3 == 0:
        whole = (np.array(x.shape[2:]) - 1) * strides + (kernel - 1) * given["dilations"] + 1
        given["output_shape"] = np.maximum(whole + rng.integers(-2, strides), x.shape[2:]).tolist()
    check("ConvTranspose", [x, normal(4, 3, *kernel), normal(6)], **given)


_RNG = np.random.default_rng(0)
_BYTES, _TABLE = _RNG.integers(0, 256, (2, 3, 6, 6), np.uint8), _RNG.integers(0, 16, (40, 64))
_FILTERS, _ROWS = (
    _RNG.integers(-60, 60, (4, 3, 3, 3), np.int8),
    np.float32([[1, np.nan, -3], [0, 0, 0], [2, 5, -7]]),
)
_STEP, _ZERO, _IDS = np.float32(0.03), np.uint8(120), np.int32([[3, 39, 0], [1, 1, 7]])
_ML, _MS = "ai.onnx.ml::", "com.microsoft::"
_EMBEDDED = [_RNG.integers(0, 256, shape, np.uint8) for shape in ((40, 8), (5, 8), (2, 8), 8, 8)]
CASES = [
    (_ML + "Scaler", [np.int64([[1, 2, 3]])], {"offset": [1.0, 2, 4], "scale": [2.0, 1, 3]}),
    (_ML + "Binarizer", [_ROWS[1:]], {"threshold": 1.5}),
    (_ML + "Imputer", [_ROWS], {"imputed_value_floats": [7.0, 8, 9], "replaced_value_float": np.nan}),
    (_ML + "Imputer", [np.int64([[0, 2]])], {"imputed_value_int64s": [7]}),
    *((_ML + "Normalizer", [_ROWS[1:]], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    (_ML + "OneHotEncoder", [np.int64([[3], [4], [9]])], {"cats_int64s": [9, 3]}),
    (_ML + "OneHotEncoder", [np.float32([3, 9])], {"cats_int64s": [9, 3], "zeros": 0}),
    (_ML + "FeatureVectorizer", [_ROWS, _ROWS], {"inputdimensions": [2, 4]}),
    (_ML + "ArrayFeatureExtractor", [np.int64([5, 6, 7]), np.int64([2, 0])], {}),
    (_MS + "FastGelu", [normal(2, 3), normal(3)], {}),
    (_MS + "QuickGelu", [normal(2, 3)], {"alpha": 1.5}),
    *(
        (
            _MS + "GatherBlockQuantized",
            [_TABLE.astype(kind), _IDS, normal(40, 4), _TABLE[:, :4].astype(kind)],
            {"block_size": 16, "gather_axis": axis, "stored": (0, 2, 3)},
        )
        for kind, axis in ((ml_dtypes.uint4, 0), (ml_dtypes.int4, 0), (ml_dtypes.int4, 1))
    ),
    (
        _MS + "GatherBlockQuantized",
        [_TABLE.astype(ml_dtypes.uint4), _IDS, normal(40, 4)],
        {"block_size": 16, "stored": (0, 2)},
    ),
    (_MS + "GatherBlockQuantized", [np.uint8(_TABLE * 13), _IDS, normal(40, 4)], {"block_size": 32}),
    (
        _MS + "QEmbedLayerNormalization",
        [_IDS, _IDS % 2, *_EMBEDDED, np.int32([[1, 1, 0], [1, 1, 1]]), *[_STEP] * 5, *[_ZERO] * 5],
        {"outputs": 2},
    ),
    (
        "QuantizeLinear",
        [np.arange(-300, 300, dtype="f") * np.float32(20.5), np.float32(41), _ZERO],
        {"stored": (1, 2)},
    ),
    ("DynamicQuantizeLinear", [np.zeros(3, "f")], {"outputs": 3}),
    ("ConvInteger", [_BYTES, np.uint8(_FILTERS), _ZERO], {"pads": [1] * 4}),
    (
        "QLinearConv",
        [
            _BYTES,
            _STEP,
            _ZERO,
            _FILTERS,
            abs(normal(4)) / 50,
            np.zeros(4, np.int8),
            9 * _STEP,
            _ZERO,
            np.int32([5, -900, 0, 70]),
        ],
        {"pads": [1] * 4},
    ),
    ("ScatterElements", [normal(3), np.int64([1, 1, -2, 0]), normal(4)], {}),
    ("Slice", [normal(5), *np.int64([[3], [2**63 - 1], [0], [-1]])], {"stored": range(1, 5)}),
    ("Compress", [normal(2, 2), np.array([False, True, True])], {"axis": 0, "stored": (1,)}),
    ("LpPool", [normal(1, 2, 7, 6)], {"kernel_shape": [3, 2], "strides": [2, 3], "p": 3, "ceil_mode": 1}),
    ("GlobalLpPool", [normal(2, 2, 7)], {"p": 3}),
    (
        "RoiAlign",
        [normal(2, 3, 9, 8), np.float32([[1, 2, 7, 8], [-4, 3, 2, 30]]), np.int64([1, 0])],
        {"opset": 13},
    ),
    ("TopK", [np.float32([[1, 3, 3, 1, 2]]), np.int64([4])], {"outputs": 2, "stored": (1,)}),
]


@pytest.mark.parametrize(
    ("op", "inputs", "given"),
    [
        pytest.param(*case, id=case[0], marks=() if index % 8 == 0 else slow)
        for index, case in enumerate(CASES)
    ],
)
def test_against_onnxruntime(op, inputs, given):
    check(op, inputs, **given)


def test_a_label_encoder_of_numbers():
    given = {"keys_floats": [5.0, np.nan, 1.0], "values_int64s": [1, 2, 3], "default_int64": -7}
    model, feeds = node_model(_ML + "LabelEncoder", [_ROWS], **given)
    model.opset_import[1].version = 4
    assert_same(run_on_xla(model, feeds), run_model(model, feeds))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_quotient_that_is_rounded_down_is_exact(platform, monkeypatch):
    monkeypatch.setattr(runner, "new_scope", lambda model, _, *rest: new_scope(model, platform, *rest))
    counts = np.arange(1, 200, dtype=np.float32)
    model = net("(float[199] x) => (float[199] y)", "q = Div(x, counts) y = Floor(q)", counts=counts)
    assert (run_on_xla(model, {"x": counts})["y"] == 1).all()


def test_a_chain_in_float16_does_not_overflow():
    model = net("(float16[2] x) => (float16[2] y)", "s = Mul(x, x) t = Add(s, s) y = Sqrt(t)")
    feeds = {"x": np.float16([300, 1])}
    assert_same(run_on_xla(model, feeds), run_model(model, feeds))


def test_a_shape_may_follow_from_a_large_constant():
    model = net(
        "(float[n, 600] x) => (float[n, ?] y)",
        "keep = Greater(scores, zero) at = NonZero(keep) flat = Squeeze(at) y = Gather<axis = 1>(x, flat)",
        scores=(600,),
        zero=np.float32(0),
    )
    assert_same(run_on_xla(model, feeds := {"x": normal(2, 600)}), run_model(model, feeds))


def test_each_run_draws_anew():
    model = net(
        "(float[n] x) => (float[n] y, float[n] z)",
        "y = RandomNormalLike<scale = 2.0>(x) z = RandomNormalLike(x)",
    )
    session = Session(load_model(model), (), place(1, ["xla"]))
    draws = np.stack([y for _ in "12" for y in session.fetch({}, {"x": normal(4000)}).values()])
    np.testing.assert_allclose(np.cov(draws), np.diag([4, 1, 4, 1]), atol=0.3)


_X, _BOX = normal(3, 4), np.float32([[0, 0, 1, 1]])


@pytest.mark.parametrize(
    ("op", "inputs", "given", "complaint"),
    [
        ("Gather", [_X, np.int32([3])], {}, "index outside -3 to 2"),
        ("GatherElements", [_X, np.int64([[2**32]])], {}, "index outside"),
        ("GatherElements", [_X[:, :1], np.int64([[0, 0]])], {}, "do not fit"),
        ("GatherND", [_X, np.int64([[0, -5]])], {}, "index outside -4 to 3"),
        ("ScatterND", [_X, np.int64([[3]]), _X[:1]], {}, "index outside"),
        ("ScatterElements", [_X, np.int64([[4]]), _X[:1, :1]], {"axis": 1}, "index outside"),
        ("SoftmaxCrossEntropyLoss", [_X, np.int64([0, 4, 1])], {}, "index outside"),
        (
            "MaxUnpool",
            [_X[None], np.full((1, 3, 4), 24)],
            {"kernel_shape": [2], "strides": [2]},
            "index outside",
        ),
        ("RoiAlign", [_X[None, None], _BOX, np.int64([1])], {}, "batch index outside"),
        ("Div", [np.int32([1]), np.int32([0])], {}, "by zero"),
        (
            _MS + "GatherBlockQuantized",
            [np.uint8(_TABLE), _IDS + 1, normal(40, 4)],
            {"block_size": 32},
            "index outside",
        ),
        (_ML + "OneHotEncoder", [np.int64([4])], {"cats_int64s": [9, 3], "zeros": 0}, "category is unknown"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_index_fails_the_run(op, inputs, given, complaint):
    with pytest.raises(DataError, match=complaint):
        run_on_xla(*node_model(op, inputs, **given))


@pytest.mark.parametrize(
    ("op", "inputs", "given", "reason"),
    [
        ("NonZero", [_X], {}, "NonZero node 'out0': the shape of its result depends on the data"),
        ("Unique", [_X], {}, "Unique .*depends on the data"),
        ("OneHot", [_IDS, np.int64(3), normal(2)], {}, "OneHot node 'out0': the shape of its result depends"),
        ("my::Thing", [_X], {}, "my::Thing .*no form"),
        ("AveragePool", [_X[None]], {"kernel_shape": [2], "novel": 1}, "attribute 'novel' is unknown"),
        ("Elu", [_X], {"novel": 1}, "attribute 'novel' is unknown"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_run_is_named(op, inputs, given, reason):
    with pytest.raises(UnsupportedError, match=reason):
        run_on_xla(*node_model(op, inputs, **given))
