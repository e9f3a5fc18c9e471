"""A product of `x` with stored quantised weights `w`, in each form that quantisers write."""

import numpy as np
import onnx

from tests.autodiff.cases import case

_RNG = np.random.default_rng(0)
DEPTH, WIDTH = 72, 20


def _levels(*shape, dtype=np.uint8):
    return _RNG.integers(*((0, 256) if dtype == np.uint8 else (-60, 60)), shape, dtype)


def _scales(*shape):
    return _RNG.uniform(0.01, 0.03, shape)


def _product(text, **stored):
    return case(text.replace("@", "com.microsoft."), x=(2, 3, DEPTH), **stored)


def _packed(bits, arguments="", **stored):
    text = f"y = @MatMulNBits<K = {DEPTH}, N = {WIDTH}, bits = {bits}, block_size = 32>(x, w, s{arguments})"
    return _product(text, w=_levels(WIDTH, 3, 4 * bits), s=_scales(WIDTH * 3), **stored)


_COLUMNS = {
    "w": _levels(DEPTH, WIDTH, dtype=np.int8),
    "s": _scales(WIDTH),
    "z": _levels(WIDTH, dtype=np.int8),
}
_DYNAMIC = "q, t, u = DynamicQuantizeLinear(x) "

PRODUCTS = {
    "int8": _product("f = DequantizeLinear(w, s, z) y = MatMul(x, f)", **_COLUMNS),
    "transposed": _product(
        "f = DequantizeLinear<axis = 0>(w, s) t = Transpose<perm = [1, 0]>(f) y = MatMul(x, t)",
        w=_levels(WIDTH, DEPTH, dtype=np.int8),
        s=_scales(WIDTH),
    ),
    "dynamic": _product(
        _DYNAMIC + "p = MatMulInteger(q, w, u, z) f = Cast<to = 1>(p) m = Mul(t, s) y = Mul(f, m)", **_COLUMNS
    ),
    "to float": _product(
        _DYNAMIC + "y = @MatMulIntegerToFloat(q, w, t, s, u, z, bias)", **_COLUMNS, bias=_scales(WIDTH)
    ),
    "dynamic, fused": _product("y = @DynamicQuantizeMatMul(x, w, s, z)", **_COLUMNS),
    "4 bits": _packed(4),
    "4 bits, zeros": _packed(4, ', z, "", bias', z=_levels(WIDTH * 2), bias=_scales(WIDTH)),
    "4 bits, float zeros": _packed(4, ", z", z=300 * _scales(WIDTH * 3)),
    "2 bits": _packed(2, ", z", z=_levels(WIDTH)),
    "8 bits": _packed(8, ", z", z=_levels(WIDTH * 3)),
    **{
        name: _product(
            f"y = @MatMulBnb4<K = {DEPTH}, N = {WIDTH}, block_size = 64, quant_type = {kind}>(x, w, s)",
            w=_levels(DEPTH * WIDTH // 2),
            s=_scales(23),
        )
        for kind, name in enumerate(("FP4", "NF4"))
    },
}


def stored_as_weights(example):
    """The case's model with `x`, of any batch and length, as its only input."""
    model = example.model()
    del model.graph.input[1:]
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, ("batch", "time"), strict=False):
        dim.dim_param = name
    feeds = example.feeds(np.float32)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(feeds[k], k) for k in feeds if k != "x")
    return model
