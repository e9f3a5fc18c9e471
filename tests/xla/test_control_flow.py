"""If, Scan, Loop and sequences on XLA, forward and backward, against the CPU."""

import numpy as np
import pytest
import torch

import onnx_poolgrad as pg
from onnx_poolgrad.errors import DataError, UnsupportedError
from tests.autodiff.test_control_flow import BODIES, Decoder, Unbinder, feeds_with, parse
from tests.support.gradients import export_from_torch
from tests.support.sessions import run_model
from tests.support.xla import assert_fit_for_a_gpu, assert_same, run_and_lower, run_on_xla, with_constants

slow = pytest.mark.slow

_UNTIL_LARGE = """bound = Constant<value = real {{9}}>() y = Loop<body = b (int64 i, bool c, real[] p)
    => (bool d, real[] p2) {{ m = MatMul(p, w) t = Tanh(m) u = Mul(t, v) a = Abs(u) s = Add(p, a)
        p2 = Add(s, a) size = ReduceL1<keepdims = 0>(p2) d = Less(size, bound) }}>({}, yes, h)"""
BY_THE_DATA = {
    "a while loop": _UNTIL_LARGE.format('""'),
    "a while loop with a bound": "most = Constant<value_int = 50>()" + _UNTIL_LARGE.format("most"),
    "a count that is fed": BODIES["a Loop whose states take turns to matter"],
    "nested counts that are fed": BODIES["an If and a Scan in a Loop in a Loop"],
    "places that are fed": BODIES["places in a list that are chosen at run time"],
}
BY_THE_TURN = {
    "slices that the counter picks": """axes = Constant<value_ints = [0]>()
        y = Loop<body = b (int64 i, bool c, real[] p) => (bool d, real[] p2) { d = Identity(c)
            from = Unsqueeze(i, axes) to = Add(from, two) s = Slice(x, from, to, axes)
            a = ReduceSum<keepdims = 0>(s, axes) m = MatMul(p, w) t = Add(m, a) p2 = Tanh(t) }>(n, yes, h)""",
    "a state that counts": """first = Less(zero, n)
        s, k, o = Loop<body = b (int64 i, bool c, real[] p, int64 j)
            => (bool d, real[] p2, int64 j2, real[] z) {
            j2 = Add(j, one) d = Less(j2, n) t = MatMul(p, w) p2 = Sin(t) z = Mul(p, v) }>("", first, h, zero)
        total = ReduceSumSquare<keepdims = 0>(o) y = Add(s, total)""",
}


def check(body, n, is_stored, kind="float"):
    model, feeds = parse(body, kind=kind), feeds_with(n, np.float32 if kind == "float" else np.float64)
    if is_stored:
        model = with_constants(model, {"n": feeds.pop("n")})
    wrt = [x for x in "xhwv" if f"{x})" in body or f"{x}," in body]
    step = pg.export_training_graph(model, "none", wrt=wrt, freeze="*", check=False)
    feeds["y_grad"] = np.cos(3 * run_model(model, feeds)["y"])
    feeds = {x.name: feeds[x.name] for x in step.graph.input if x.name in feeds}
    results, text = run_and_lower(step, feeds)
    assert_same(results, run_model(step, feeds))
    assert_fit_for_a_gpu(text, step)
    return text


@slow
@pytest.mark.parametrize("n", [0, 1, 3])
@pytest.mark.parametrize("name", BODIES | BY_THE_TURN)
def test_with_a_known_count(name, n):
    check((BODIES | BY_THE_TURN)[name], n, is_stored=True, kind="double" if n == 1 else "float")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow if "bound" not in name else ()) for name in BY_THE_DATA]
)
def test_where_the_data_decides(name):
    for n in (0, 3) if "fed" in name else (0,):
        text = check(BY_THE_DATA[name], n, is_stored=False)
        assert "stablehlo.while" in text or "Loop" not in BY_THE_DATA[name]


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("an If whose branches read different weights", "If node 'a': the shape of its result depends on"),
        ("a state that grows", "Loop node 'y': the shape of its result depends on"),
        ("a while loop with stacked outputs", "Mul node 'squares': the number of turns"),
    ],
)
def test_a_shape_that_depends_on_the_data_is_refused(name, refusal):
    with pytest.raises(UnsupportedError, match=refusal):
        run_on_xla(parse(BODIES[name]), feeds_with(2))


def test_an_index_that_a_late_turn_gets_wrong_fails_the_run():
    with pytest.raises(DataError, match="Gather node 'a' has an index outside -3 to 2"):
        run_on_xla(parse(BODIES["a Loop whose states take turns to matter"]), feeds_with(4))


class Chunker(Unbinder):
    def forward(self, x):
        h = x[:, 0]
        for t in range(x.size(1) // 2):
            h = torch.tanh(self.step(h) + x[:, 2 * t : 2 * t + 2].sum(1))
        return h


@slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", [Decoder, Unbinder, Chunker])
def test_a_scripted_loop_over_time_is_not_written_out(kind):
    torch.manual_seed(0)
    net, products = torch.jit.script(kind()), []
    model = export_from_torch(net, torch.randn(2, 6, 3), dynamo=False, dynamic=(0, 1), opset_version=17)
    step = pg.export_training_graph(model, "none", wrt="input")
    for length in (8, 40):
        feeds = {"input": torch.randn(2, length, 3).numpy()}
        feeds["output_grad"] = np.cos(run_model(model, feeds)["output"])
        results, text = run_and_lower(step, feeds)
        assert_same(results, run_model(step, feeds))
        products.append(text.count("dot_general"))
    assert products[0] == products[1]
