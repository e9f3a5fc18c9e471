"""If, Scan, Loop and sequences at run time, against finite differences of the model itself and PyTorch."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.errors import UnsupportedError
from tests.support.gradients import (
    assert_gradients_match,
    export_from_torch,
    finite_differences,
    torch_gradients,
)
from tests.support.sessions import open_session, run_model


def parse(body, y="?, ?", kind="double"):
    text = f"""<ir_version: 8, opset_import: ["": 17, "my": 1]>
        net (real[T, N, 2] x, real[N, 2] h, real[2, 2] w, real[2] v, int64 n) => (real[{y}] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 last = {{-1}}, bool yes = {{1}}> {{
        {body} }}"""
    return onnx.parser.parse_model(text.replace("real", kind))


def feeds_with(n, dtype=np.float64):
    random = np.random.default_rng(0)
    shapes = {"x": (3, 2, 2), "h": (2, 2), "w": (2, 2), "v": (2,)}
    return {name: random.uniform(-1, 1, shape).astype(dtype) for name, shape in shapes.items()} | {
        "n": np.array(n)
    }


BODIES = {
    "an If whose branches read different weights": """c = Greater(n, one)
        a, b = If<then_branch = t () => (real[] p, real[] q) {
                      m = MatMul(h, w) p = Tanh(m) q = Identity(h) },
                  else_branch = e () => (real[] p, real[] q) {
                      p = Mul(h, v) q = ReduceSum<keepdims = 0>(x) }>(c)
        y = Mul(a, b)""",
    "a Scan along other axes and directions": """
        s, u, o = Scan<num_scan_inputs = 2, scan_input_directions = [1, 0], scan_input_axes = [0, -3],
                       scan_output_axes = [1], scan_output_directions = [1],
            body = b (real[] p, real[] q, real[] a, real[] c) => (real[] p2, real[] q2, real[] z) {
                m = MatMul(p, w) t = Add(m, a) p2 = Tanh(t) q2 = Mul(q, v) z = Mul(p2, c) }>(h, h, x, x)
        axes = Constant<value_ints = [0]>() first = Gather<axis = 1>(o, zero) rest = ReduceSum(o, axes)
        total = ReduceMean<keepdims = 0>(rest) y = Sum(s, first, total)""",
    "a Loop whose states take turns to matter": """
        y, u, k, o = Loop<body = b (int64 i, bool c, real[] p, real[] q, int64 j)
            => (bool d, real[] p2, real[] q2, int64 j2, real[] z) {
                d = Identity(c) j2 = Add(j, one) a = Gather(x, j) m = MatMul(p, w)
                t = Add(m, a) q2 = Tanh(t) p2 = Identity(q) z = Exp(w) }>(n, yes, h, h, zero)""",
    "a while loop with stacked outputs": """c0 = Less(zero, n)
        s, o = Loop<body = b (int64 i, bool c, real[N, 2] p) => (bool d, real[N, 2] p2, real[N, 2] z) {
            next = Add(i, one) d = Less(next, n) t = Mul(p, h) p2 = Sin(t) z = Mul(p, v) }>("", c0, h)
        squares = Mul(o, o) total = ReduceSum<keepdims = 0>(squares) y = Add(s, total)""",
    "a state that grows": """
        y = Loop<body = b (int64 i, bool c, real[?, 2] p) => (bool d, real[?, 2] p2) {
            d = Identity(c) m = MatMul(p, w) t = Tanh(m) p2 = Concat<axis = 0>(t, h) }>(n, yes, h)""",
    "an If and a Scan in a Loop in a Loop": """
        y = Loop<body = outer (int64 i, bool c, real[] p) => (bool d, real[] p2) { d = Identity(c)
            p2 = Loop<body = inner (int64 j, bool e, real[] q) => (bool f, real[] q2) {
                f = LessOrEqual(j, i) odd = Equal(j, one)
                q2 = If<then_branch = t () => (real[] r) {
                            r = Scan<num_scan_inputs = 1,
                                body = s (real[?, 2] g, real[?, 2] a) => (real[?, 2] g2) {
                                m = Mul(g, a) g2 = Add(m, p) }>(q, x) },
                        else_branch = e () => (real[] r) { m = MatMul(q, w) r = Tanh(m) }>(odd)
            }>(n, yes, p) }>(n, yes, h)""",
    "a list that a Loop reads and one that it fills": """
        items = SplitToSequence<keepdims = 0>(x) start = SequenceConstruct(h)
        s, all = Loop<body = b (int64 i, bool c, real[] p, seq(real[]) l)
            => (bool d, real[] p2, seq(real[]) l2) {
            d = Identity(c) a = SequenceAt(items, i) m = MatMul(p, w) t = Add(m, a) p2 = Tanh(t)
            l2 = SequenceInsert(l, p2) }>(n, yes, h, start)
        end = SequenceAt(all, last) joined = ConcatFromSequence<axis = -2>(all)
        total = ReduceSum<keepdims = 0>(end) y = Mul(joined, total)""",
    "places in a list that are chosen at run time": """
        rows = SplitToSequence<axis = 0, keepdims = 0>(x) back = Sub(last, n) scaled = Mul(h, v)
        more = SequenceInsert(rows, scaled, n) most = SequenceInsert(more, h, back)
        fewer = SequenceErase(most, back)
        all = ConcatFromSequence<axis = 0, new_axis = 1>(fewer) y = Flatten(all)""",
}


@pytest.mark.parametrize("name", BODIES)
def test_against_finite_differences(name):
    model, wrt = parse(BODIES[name]), ["x", "h", "w", "v"]
    forward = open_session(model)
    wrt = [x for x in wrt if f"{x})" in BODIES[name] or f"{x}," in BODIES[name]]
    exact = open_session(pg.export_training_graph(model, "none", wrt=wrt, target="standard"))
    single = open_session(pg.export_training_graph(parse(BODIES[name], kind="float"), "none", wrt=wrt))
    for n in (0, 1, 3):
        feeds = feeds_with(n)
        (y,) = forward.run(None, feeds)
        dy = np.random.default_rng(1).standard_normal(y.shape)
        expected = {
            x: finite_differences(lambda at: {"y": forward.run(None, at)[0]}, feeds, {"y": dy}, x)
            for x in wrt
        }
        for session, dtype, tolerance in ((exact, np.float64, 1e-7), (single, np.float32, 1e-5)):
            got = session.run([f"{x}_grad" for x in wrt], feeds_with(n, dtype) | {"y_grad": dy.astype(dtype)})
            for x, gradient in zip(wrt, got, strict=True):
                assert gradient.shape == feeds[x].shape
                np.testing.assert_allclose(gradient, expected[x], rtol=tolerance, atol=tolerance, err_msg=x)


IN_A_LOOP = """empty = SequenceConstruct(h)
    y, all = Loop<body = b (int64 i, bool c, real[] p, seq(real[]) l)
        => (bool d, real[] p2, seq(real[]) l2) {{
        d = Identity(c) l2 = SequenceInsert(l, p) {} }}>(n, yes, h, empty)"""


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ("t = my.Thing(p) p2 = Add(t, p)", "Loop .*its body cannot be differentiated: my::Thing"),
        (
            "k = Multinomial(p) t = Cast<to = 1>(k) p2 = Mul(p, t)",
            "Multinomial node 'k' would draw other numbers",
        ),
        ("t = SequenceAt(l, zero) p2 = Mul(t, p)", "reads 'l', a sequence that it carries"),
    ],
)
def test_what_cannot_be_done_is_named(step, reason):
    with pytest.raises(UnsupportedError, match=reason):
        pg.export_training_graph(parse(IN_A_LOOP.format(step), kind="float"), "none", wrt="h")


def test_masks_differ_between_turns_and_are_the_same_in_the_gradient():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        net (float[2, 3, 400] x, int64 n) => (float[2, 3, 400] y) <float ratio = {0.25}, bool yes = {1}> {
        y = Loop<body = l (int64 i, bool c) => (bool d, float[3, 400] z) { d = Identity(c) rows = Gather(x, i)
            z = Scan<num_scan_inputs = 1, scan_input_axes = [0], body = s (float[400] a) => (float[400] o) {
                o = If<then_branch = t () => (float[400] p) {
                           q = Dropout(a, ratio, yes) p = Dropout(q, ratio, yes) },
                       else_branch = e () => (float[400] p) { p = Identity(a) }>(c) }>(rows) }>(n, yes) }""")
    session = open_session(pg.export_training_graph(model, "none", wrt="x", seed_input=True))
    ones, runs = np.ones((2, 3, 400), np.float32), []
    for seed in (1, 2, 1):
        feeds = {"x": ones, "n": np.array(2), "y_grad": ones, "random_seed": np.array(seed)}
        y, dx = session.run(["y", "x_grad"], feeds)
        np.testing.assert_allclose(dx, y, rtol=1e-6)
        runs.append(y.reshape(6, 400) != 0)
    np.testing.assert_array_equal(runs[0], runs[2])
    masks = np.concatenate(runs[:2])
    assert masks.mean() == pytest.approx(0.75**2, abs=0.03)
    assert np.abs(np.corrcoef(masks) - np.eye(12)).max() < 0.2


def test_a_size_that_two_inputs_name_alike_may_be_broadcast_in_a_body():
    model = parse("""y = Scan<num_scan_inputs = 1,
        body = b (real[?, 2] p, real[?, 2] a) => (real[?, 2] q) { q = Add(p, a) }>(h, x)""")
    feeds = feeds_with(0) | {"x": np.ones((3, 1, 2)), "y_grad": np.ones((2, 2))}
    got = run_model(pg.export_training_graph(model, "none", wrt="x"), feeds)
    np.testing.assert_array_equal(got["x_grad"], np.full((3, 1, 2), 2.0), strict=True)


def test_the_batched_scan_of_opset_8():
    model = onnx.parser.parse_model("""<ir_version: 4, opset_import: ["": 8]>
        net (double[2, 2] h, double[2, 3, 2] x) => (double[2, 2] last, double[2, 3, 2] y) {
        last, y = Scan<num_scan_inputs = 1, directions = [1],
            body = b (double[2] p, double[2] a) => (double[2] q, double[2] z) {
                q = Mul(p, a) z = Add(q, a) }>("", h, x) }""")
    random = np.random.default_rng(0)
    feeds, seeds = (
        dict(zip(names, (random.random((2, 2)), random.random((2, 3, 2))), strict=True))
        for names in (("h", "x"), ("last", "y"))
    )
    step, forward = pg.export_training_graph(model, "none", wrt=list(feeds)), open_session(model)
    got = run_model(step, feeds | {f"{name}_grad": seed for name, seed in seeds.items()})
    for x in feeds:
        expected = finite_differences(
            lambda at: dict(zip(seeds, forward.run(None, at), strict=True)), feeds, seeds, x
        )
        np.testing.assert_allclose(got[f"{x}_grad"], expected, rtol=1e-6)


def test_weights_in_a_branch_train_and_statistics_do_not():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        net (float[N, 2] x, bool c) => (float[N, 2] y)
        <float[2] s = {1, 2}, float[2] b = {0, 1}, float[2] m = {1, 1}, float[2] v = {4, 4},
         float[1] limit = {9}> {
        y = If<then_branch = t () => (float[N, 2] p) { p = BatchNormalization<epsilon = 0.0>(x, s, b, m, v) },
               else_branch = e () => (float[N, 2] p) <float[2] own = {3, 4}> {
                   small = Less(x, limit) q = Mul(x, own) p = Where(small, q, x) }>(c) }""")
    step, x = pg.export_training_graph(model, "none"), np.float32([[3, 5]])
    for c, expected in ((True, [[1, 2], [1, 1], [0, 0]]), (False, [[0, 0], [0, 0], [3, 5]])):
        got = run_model(step, {"x": x, "c": np.array(c), "y_grad": np.ones_like(x)})
        assert got.keys() == {"y", "s_grad", "b_grad", "own_grad"}
        np.testing.assert_allclose([got["s_grad"], got["b_grad"], got["own_grad"]], expected)


class Decoder(nn.Module):
    """A scripted loop over time, with a branch on the data."""

    def __init__(self):
        super().__init__()
        self.step, self.norm, self.head = nn.Linear(7, 4), nn.LayerNorm(4), nn.Linear(4, 2)

    def forward(self, x):
        h, steps = torch.zeros(x.size(0), 4), []
        for t in range(x.size(1)):
            h = self.step(torch.cat([x[:, t], h], 1))
            h = self.norm(h) if bool(x[:, t].sum() > 0) else torch.relu(h)
            steps.append(h)
        return self.head(torch.stack(steps, 1).mean(1))


class Unbinder(nn.Module):
    """The exporter's unbind gives a length of 1, and still means the axis to go."""

    def __init__(self):
        super().__init__()
        self.step = nn.Linear(3, 3)

    def forward(self, x):
        items, h, states = x.unbind(1), x[:, 0], []
        for t in range(len(items)):
            h = torch.tanh(self.step(h) + items[t])
            states.append(h)
        return torch.cat(states, 1)


class Chooser(nn.Module):
    """Layers with kernels of ours, in branches."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv1d(5, 5, 1), nn.Conv1d(5, 5, 3, padding=1)

    def forward(self, x):
        x = torch.relu(self.stem(x))
        if x.size(0) > 2:
            x = torch.max_pool1d(torch.relu(self.conv(x)), 3, 1, 1)
        else:
            x = x + torch.avg_pool1d(x, 3, 1, 1)
        return x * x


@pytest.mark.parametrize(
    ("kind", "shapes"), [(Decoder, [(3, 6, 3)]), (Unbinder, [(2, 4, 3)]), (Chooser, [(2, 5, 3), (3, 5, 3)])]
)
def test_scripted_modules(kind, shapes):
    torch.manual_seed(0)
    net = kind()
    model = export_from_torch(
        torch.jit.script(net), torch.randn(2, 5, 3), dynamo=False, dynamic=(0, 1), opset_version=17
    )
    assert {"If", "Loop"} & {node.op_type for node in model.graph.node}
    step = pg.export_training_graph(model, "none", wrt="input")
    for shape in shapes:
        dy, expected = torch_gradients(net, x := torch.randn(shape))
        for library in (True, False):
            got = run_model(step, {"input": x.numpy(), "output_grad": dy}, library=library)
            assert_gradients_match({name: got[f"{name}_grad"] for name in expected}, expected)


class Cond(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.exp() * x.detach(), lambda x: x * x, (x,))


def test_torch_cond_with_a_detach_that_the_exporter_drops():
    step = pg.export_training_graph(
        export_from_torch(Cond(), torch.ones(2), dynamo=True), "none", wrt="input"
    )
    for x, expected in (([1, 2], np.exp([1, 2]) * [1, 2]), ([-1, -2], [-2, -4])):
        got = run_model(step, {"input": np.float32(x), "output_grad": np.ones(2, np.float32)})
        np.testing.assert_allclose(got["input_grad"], expected, rtol=1e-6)


def test_a_trainer_learns_through_a_loop():
    torch.manual_seed(0)
    x = torch.randn(16, 5, 3)
    model = export_from_torch(torch.jit.script(Decoder()), x, dynamo=False, dynamic=(0, 1), opset_version=17)
    trainer = pg.Trainer(pg.export_training_graph(model, optimizer="adamw", learning_rate=0.05))
    batch = {"input": x.numpy(), "labels": (x[:, -1, 0] > 0).long().numpy()}
    losses = [trainer.step(batch) for _ in range(40)]
    assert losses[-1] < losses[0] / 2
