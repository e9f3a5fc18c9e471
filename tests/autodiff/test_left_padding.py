"""A decoder as onnxruntime-genai's builder writes it gives the same results wherever its padding lies."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx_poolgrad as pg
from tests.support.gradients import assert_gradients_match
from tests.support.sessions import run_model

TOKENS = np.array([[3, 4, 5, 6, 0, 0], [7, 1, 2, 0, 0, 0], [9, 8, 7, 6, 5, 0]])
RIGHT = np.arange(6)[None].repeat(3, 0)
LEFT = np.array([np.roll(row, shift) for row, shift in zip(RIGHT, (2, 3, 1), strict=True)])
HOLES = np.array([[0, 4, 1, 2, 5, 3], [3, 0, 1, 4, 2, 5], [0, 1, 2, 3, 4, 5]])
BY_SHAPE = "shape = Shape(attention_mask) width = Gather(shape, axis) total = Cast<to = 6>(width)"
BY_MAXIMUM = "most = ReduceMax<keepdims = 0>(n) total = Cast<to = 6>(most)"
BIAS = 'rows = Gather(table, input_ids) product = Einsum<equation = "bih,bjh->bhij">(rows, rows)'
DECODERS = {
    "plain": {},
    "rotary": {"settings": ", do_rotary = 1", "more": ", cos, sin"},
    "window": {"settings": ", do_rotary = 1, local_window_size = 2", "more": ", cos, sin", "has_past": False},
    "bias": {"more": ', "", "", "", product', "lengths": f"{BY_SHAPE} {BIAS}"},
}


def decoder(settings="", more="", lengths=BY_SHAPE, has_past=True):
    past = ", float[B, 1, P, 16] pk, float[B, 1, P, 16] pv" * has_past
    net = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
    g (int64[B, T] input_ids, int64[B, W] attention_mask{past}) => (float[B, T, 11] logits)
    <int64[1] one = {{1}}, int64 axis = {{1}}> {{
        n = ReduceSum(attention_mask, one) last = Sub(n, one) seqlens = Cast<to = 6>(last) {lengths}
        e = Gather(embed, input_ids) qkv = MatMul(e, qkv_proj)
        a, nk, nv = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1{settings}>
            (qkv, "", "", {"pk, pv" if has_past else '"", ""'}, seqlens, total{more})
        logits = MatMul(a, lm_head)
    }}""")
    rng = np.random.default_rng(0)
    shapes = {"embed": (11, 8), "qkv_proj": (8, 64), "lm_head": (32, 11), "table": (11, 2)}
    angles = np.arange(8.0)[:, None] * rng.random(8)
    weights = {name: rng.normal(size=shape) / 2 for name, shape in shapes.items()}
    weights |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    read = {name for node in net.graph.node for name in node.input}
    net.graph.initializer.extend(
        numpy_helper.from_array(np.float32(w), k) for k, w in weights.items() if k in read
    )
    return net


def batch(net, order, stored=0):
    tokens = np.take_along_axis(TOKENS, order, 1)
    past = {x.name: np.ones((3, 1, stored, 16), np.float32) for x in net.graph.input[2:]}
    return {"input_ids": tokens, "attention_mask": np.int64(tokens > 0), **past}


@pytest.mark.parametrize("kind", [*DECODERS, "maximum"])
def test_padding_may_lie_anywhere(kind):
    net = decoder(**DECODERS.get(kind, {"lengths": BY_MAXIMUM}))
    original = decoder(**DECODERS.get(kind, {}))
    expected, is_real = run_model(original, batch(net, RIGHT))["logits"], TOKENS > 0
    seeds = np.random.default_rng(1).standard_normal(expected.shape, np.float32) * is_real[..., None]
    step, found = pg.export_training_graph(net, "none"), []
    for order, stored in ((RIGHT, 0), (LEFT, 0), (HOLES, 8)):
        moved = np.take_along_axis(seeds, order[..., None], 1)
        results = run_model(step, batch(net, order, stored) | {"logits_grad": moved})
        logits = np.take_along_axis(results.pop("logits"), order.argsort(1)[..., None], 1)
        np.testing.assert_allclose(logits[is_real], expected[is_real], atol=1e-5)
        found.append(results)
        assert_gradients_match(results, found[0])


def test_lengths_that_could_mean_two_things_fail():
    net = decoder()
    feeds = batch(net, RIGHT, stored=2)
    feeds["attention_mask"] = np.pad(feeds["attention_mask"], [(0, 0), (2, 0)], constant_values=1)
    with pytest.raises(Exception, match="lengths_do_not_fit_the_cache"):
        run_model(
            pg.export_training_graph(net, "none"), feeds | {"logits_grad": np.ones((3, 6, 11), np.float32)}
        )
