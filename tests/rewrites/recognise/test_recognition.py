"""Layers become native operators however they are written, and their gradients stay PyTorch's."""

import copy
import math

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import onnx_poolgrad as pg
from onnx_poolgrad import reference
from onnx_poolgrad.cli import main
from tests.support.gradients import assert_gradients_match, export_from_torch, torch_gradients
from tests.support.graphs import operators
from tests.support.sessions import run_model

TIME, WIDTH, HEADS = 6, 16, 4
LOWEST = torch.finfo(torch.float32).min
SEEN = torch.ones(TIME, TIME).tril().bool()
SEEN_BY_SOME = SEEN.tril(-2)  # The first two queries see nothing.


def three_ways(step, feeds):
    evaluator = reference.evaluator(step)
    judged = dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))
    return run_model(step, feeds), run_model(step, feeds, library=False), judged


def checked_step(net, shape, dynamo=False, **options):
    """Its gradients are right on the kernels, on their fallbacks and in the reference evaluator."""
    forward = export_from_torch(net, torch.randn(shape), dynamo, **options)
    step = pg.export_training_graph(forward, "none", wrt="input")
    x = torch.randn(shape[0] + 1, *shape[1:])
    dy, expected = torch_gradients(copy.deepcopy(net).double(), x.double())
    feeds = {"input": x.numpy(), "output_grad": np.float32(dy)}
    for got in three_ways(step, feeds):
        assert_gradients_match({name: got[f"{name}_grad"] for name in expected}, expected)
    return operators(step)


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.dense = function, nn.Linear(WIDTH, WIDTH)
        self.scale = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return self.function(self.dense(x), self.scale) + self.scale


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def standardised(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5)


@pytest.mark.parametrize(
    ("function", "native"),
    [
        (lambda x, w: x * torch.sigmoid(x), "Activation"),
        (lambda x, w: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))), "Activation"),
        (lambda x, w: x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2, "Activation"),
        (lambda x, w: x * F.relu6(x + 3) / 6, "Activation"),
        (lambda x, w: x * torch.tanh(F.softplus(x)), "Activation"),
        (lambda x, w: F.silu(x) * x.flip(1), "Activation"),
        (lambda x, w: w * rms(x), "Normalization"),
        (lambda x, w: standardised(x) * w + w.flip(0), "Normalization"),
        (lambda x, w: F.group_norm(x, 2), "Normalization"),
        (lambda x, w: x * torch.sigmoid(1.1 * x), None),
        (lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt(), None),
    ],
)
def test_spelt_out_layers(function, native):
    found = checked_step(Layer(function), (2, TIME, WIDTH), opset_version=17)
    assert {"Activation", "Normalization"} & found.keys() == {native} - {None}


class Attention(nn.Module):
    def __init__(self, attend, groups=HEADS):
        super().__init__()
        torch.manual_seed(0)
        self.attend, self.heads = attend, (HEADS, groups, groups)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, 4 * heads, bias=False) for heads in self.heads)
        self.table = nn.Parameter(torch.randn(TIME, TIME))

    def forward(self, x):
        pairs = zip(self.layers, self.heads, strict=True)
        q, k, v = (layer(x).view(-1, TIME, heads, 4).transpose(1, 2) for layer, heads in pairs)
        y = self.attend(q, k, v, self.table)
        return y.transpose(1, 2).reshape(-1, TIME, WIDTH) + self.table.sum()


def by_hand(change):
    return lambda q, k, v, table: change(q @ k.transpose(-1, -2), table).softmax(-1) @ v


def fused(**options):
    def attend(q, k, v, table):
        mask = options.get("attn_mask")
        given = {"attn_mask": mask.to(q.dtype)} if mask is not None and mask.is_floating_point() else {}
        return F.scaled_dot_product_attention(q, k, v, **options | given)

    return attend


def repeated(x):
    return x[:, :, None].expand(-1, 2, 2, TIME, 4).reshape(-1, HEADS, TIME, 4)


def stacked(q, k, v, table):
    q, k, v = (x.reshape(-1, TIME, 4) for x in (q, k, v))
    return torch.bmm(torch.bmm(q * 0.5, k.transpose(1, 2)).softmax(-1), v).view(-1, HEADS, TIME, 4)


def in_windows(q, k, v, table):
    """As Swin: each sample has two windows, with a mask for each."""
    q, k, v = (x.reshape(-1, 2, TIME, 4) for x in (q, k, v))
    scores = q @ k.transpose(-1, -2) + torch.stack([table, table.T])
    scores = scores.view(-1, 2, 2, TIME, TIME) - 3.0 * torch.stack([SEEN, ~SEEN])[None, :, None]
    return (scores.view(-1, 2, TIME, TIME).softmax(-1) @ v).view(-1, HEADS, TIME, 4)


def disentangled(q, k, v, table):
    """As DeBERTa: the heads are a stack but for the mask, and the bias comes from the queries and keys."""
    q, k, v = (x.reshape(-1, TIME, 4) for x in (q, k, v))
    distances = (torch.arange(TIME) - torch.arange(TIME)[:, None]).abs().expand(q.shape[0], -1, -1)
    by_query, by_key = (
        torch.gather(x @ table[:4].repeat(q.shape[0], 1, 1), -1, distances) / 3 for x in (q, k)
    )
    scores = torch.bmm(q, k.transpose(1, 2) / 3) + (by_query + by_key.transpose(1, 2))
    weights = scores.view(-1, HEADS, TIME, TIME).masked_fill(~SEEN_BY_SOME, LOWEST).softmax(-1)
    return torch.bmm(weights.view(-1, TIME, TIME), v).view(-1, HEADS, TIME, 4)


@pytest.mark.parametrize(
    ("attend", "is_fused"),
    [
        (by_hand(lambda s, _: s / 2), True),
        (by_hand(lambda s, _: (s + SEEN * 3) * 0.3), True),
        (by_hand(lambda s, _: s.masked_fill(~SEEN, -math.inf) * 0.5), True),
        (by_hand(lambda s, _: s.masked_fill(~SEEN_BY_SOME, -1e9)), True),
        (by_hand(lambda s, _: torch.where(SEEN_BY_SOME, s, LOWEST)), True),
        (stacked, True),
        (fused(), True),
        (fused(is_causal=True, scale=0.7), True),
        (fused(attn_mask=SEEN.T), True),
        (by_hand(lambda s, table: s + table), True),
        (by_hand(lambda s, table: (table[0] + s) / 3 + table.T), True),
        (by_hand(lambda s, table: s + (table + ~SEEN * LOWEST)), True),
        (by_hand(lambda s, table: s + torch.where(SEEN, table, LOWEST)), True),
        (by_hand(lambda s, table: s + table.masked_fill(~SEEN, -math.inf) + table[0]), True),
        (by_hand(lambda s, table: (s + table).masked_fill(~SEEN_BY_SOME, -1e9)), True),
        (by_hand(lambda s, table: s.masked_fill(~SEEN, -math.inf) + table), True),
        (by_hand(lambda s, table: 3 * (s / 2).tanh() + table), True),
        (by_hand(lambda s, _: s.tanh().masked_fill(~SEEN, LOWEST)), True),
        (in_windows, True),
        (disentangled, True),
        (
            lambda q, k, v, table: by_hand(torch.add)(
                *(x.view(-1, 2, 2, TIME, 4) for x in (q, k, v)), table
            ).flatten(1, 2),
            True,
        ),
        (lambda q, k, v, table: F.scaled_dot_product_attention(q, k, v, table), True),
        (by_hand(lambda s, table: (s + table).tanh()), False),
        (by_hand(lambda s, _: s.tanh().tanh()), False),
        (by_hand(lambda s, _: -2 * s.tanh()), False),
        (by_hand(lambda s, table: s.tanh() * table[0, 0]), False),
        (by_hand(lambda s, table: s * table[0]), False),
        (by_hand(lambda s, table: s.masked_fill(~SEEN, -1e4) + table), False),
        (by_hand(lambda s, table: (s.view(-1, TIME, HEADS, TIME) + table[:HEADS]).view(s.shape)), False),
        (
            by_hand(
                lambda s, table: (s.view(-1, 2, TIME, TIME) + table.expand(2, -1, -1).cumsum(0)).view(s.shape)
            ),
            False,
        ),
        (by_hand(lambda s, table: s * table[0, 0]), True),
        (by_hand(lambda s, _: s.masked_fill(~SEEN, -3)), False),
        (by_hand(lambda s, _: s.masked_fill(~SEEN, LOWEST).masked_fill(~SEEN_BY_SOME.T, LOWEST)), True),
        (by_hand(lambda s, _: s.masked_fill(~SEEN, -1e9).masked_fill(~SEEN_BY_SOME.T, LOWEST)), False),
        (lambda q, k, v, _: (q @ k.transpose(-1, -2)).softmax(-2) @ v, False),
        (lambda q, k, v, _: (q[:1] @ k.transpose(-1, -2)).softmax(-1) @ v, None),
    ],
)
def test_attention(attend, is_fused):
    found = checked_step(Attention(attend), (2, TIME, WIDTH), opset_version=17)
    assert is_fused is None or found["FusedAttentionGrad"] + found["BiasedAttentionGrad"] == is_fused


@pytest.mark.parametrize("attend", [in_windows, disentangled])
def test_regrouped_attention_as_dynamo_writes_it(attend):
    found = checked_step(Attention(attend), (2, TIME, WIDTH), dynamo=True, optimize=False)
    assert (found["BiasedAttentionGrad"], found["Softmax"]) == (1, 0)
    assert found["GatheredProductGrad"] == 2 * (attend is disentangled)


def rotated(turn):
    def attend(q, k, v, table):
        # With the batch size in them, the exporter cannot store a copy of the tables for each use.
        angles = (torch.arange(TIME) + q.shape[0])[:, None] * torch.tensor([1.0, 0.3, 0.7, 0.1])
        q, k = (turn(x, angles.cos(), angles.sin(), table[:, :4]) for x in (q, k))
        return F.scaled_dot_product_attention(q, k, v)

    return attend


def half_turn(x):
    return torch.cat([-x[..., 2:], x[..., :2]], -1)


def in_halves(x, cos, sin, _, sign=1):
    (first, second), cos, sin = x.split(2, -1), cos[:, :2], sin[:, 2:]
    other = second * cos + first * sin if sign > 0 else second * cos - first * sin
    return torch.cat([first * cos - second * sin, other], -1)


@pytest.mark.parametrize(
    ("turn", "is_fused"),
    [
        (lambda x, cos, sin, _: x * cos + half_turn(x) * sin, True),
        (lambda x, cos, sin, _: sin[0] * half_turn(x) + cos[1] * x, True),
        (in_halves, True),
        (lambda *operands: in_halves(*operands, sign=-1), False),
        (lambda x, cos, sin, table: x * cos + half_turn(x) * table, False),
        (lambda x, cos, sin, _: x.sin() * cos + half_turn(x) * sin, False),
        (lambda x, cos, sin, _: x * cos + torch.cat([-x[..., :2], x[..., 2:]], -1) * sin, False),
        (lambda x, cos, sin, _: x * cos + torch.cat([-x[..., 3:], x[..., :3]], -1) * sin, False),
        (lambda x, cos, sin, _: x * cos + torch.cat([-x[:, :, 3:], x[:, :, :3]], 2) * sin, False),
    ],
)
def test_rotary_embeddings(turn, is_fused):
    found = checked_step(Attention(rotated(turn)), (2, TIME, WIDTH), opset_version=17)
    assert found["Rotation"] == 4 * is_fused


@pytest.mark.parametrize(
    ("pick", "is_fused"),
    [
        (lambda s, at: s.gather(-1, at.expand(s.shape[0], -1, -1)), True),
        (lambda s, at: 2 * s.gather(2, at[None, :1].expand(s.shape[0], TIME, -1)).transpose(1, 2), True),
        (lambda s, at: s.gather(2, at.expand(s.shape[0], -1, -1)) + s, False),
        (lambda s, at: s.gather(2, at[:3].expand(s.shape[0] - 1, -1, -1)).sum((0, 1)).expand(TIME, -1), True),
        (lambda s, at: s.gather(1, at.expand(s.shape[0], -1, -1)), False),
    ],
)
def test_products_that_are_picked_by_distance(pick, is_fused):
    def attend(q, k, v, _):
        q, k, v = (x.reshape(-1, TIME, 4) for x in (q, k, v))
        distances = (torch.arange(TIME) - 2 * torch.arange(TIME)[:, None]).abs().clamp(max=TIME - 1)
        return (pick(q @ k.transpose(1, 2), distances) @ v).view(-1, HEADS, TIME, 4)

    found = checked_step(Attention(attend), (2, TIME, WIDTH), opset_version=17)
    assert found["GatheredProductGrad"] == is_fused


@pytest.mark.parametrize("opset", [20, 23])
def test_attention_with_shared_key_heads_as_dynamo_writes_it(opset):
    attend = fused(attn_mask=SEEN)
    net = Attention(lambda q, k, v, table: attend(q, repeated(k), repeated(v), table), groups=2)
    found = checked_step(net, (2, TIME, WIDTH), dynamo=True, optimize=False, opset_version=opset)
    assert (found["FusedAttentionGrad"], found["Transpose"], found["Softmax"]) == (1, 0, 0)


@pytest.mark.parametrize(
    "unpack", [torch.unbind, lambda x: (x[0], x[-2], x[2]), lambda x: [x[i : i + 1][0] for i in range(3)]]
)
def test_attention_reads_packed_operands_in_place(unpack):
    def attend(x, _):
        packed = torch.cat([x, x.sin(), x.cos()], 2).view(-1, TIME, 3, HEADS, 4).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*unpack(packed)).transpose(1, 2).flatten(2)

    found = checked_step(Layer(attend), (2, TIME, WIDTH), opset_version=17)
    assert found["FusedAttentionGrad"] == 1


def test_a_node_that_is_rewritten_twice_has_the_same_name_in_each_export():
    def unpack(x, _):
        packed = x.view(-1, TIME, 2, WIDTH // 2).permute(2, 0, 1, 3)
        return torch.cat([packed[0].sin(), packed[1].cos()], 2)

    forward = export_from_torch(Layer(unpack), torch.randn(2, TIME, WIDTH), False)
    first, second = (pg.export_training_graph(forward, "none") for _ in range(2))
    assert [node.name for node in first.graph.node] == [node.name for node in second.graph.node]


@pytest.mark.parametrize("shape", [(3, TIME, WIDTH), (3, 2, 5, 4)])
def test_both_passes_of_a_dropout_use_one_mask(shape):
    """Judged by finite differences, with the seed held."""
    torch.manual_seed(0)
    attention = Attention(lambda q, k, v, _: F.dropout((q @ k.transpose(-1, -2)).softmax(-1), 0.3) @ v)
    layers = (
        [attention, nn.Dropout(0.4), nn.Tanh()]
        if len(shape) == 3
        else [nn.Conv2d(2, 3, 1), nn.Dropout(0.4), nn.Conv2d(3, 2, 1)]
    )
    forward = export_from_torch(nn.Sequential(*layers), torch.randn(shape), False, opset_version=17)
    step = pg.export_training_graph(forward, "none", wrt="input", seed_input=True)
    assert operators(step)["SeededDropout"] >= 2
    assert not operators(step)["Dropout"]
    x, dy, direction = np.random.default_rng(0).standard_normal((3, *shape), np.float32)

    def run(x, seed=5, library=True):
        return run_model(step, {"input": x, "output_grad": dy, "random_seed": np.array(seed)}, library)

    slope = np.sum((run(x + 0.01 * direction)["output"] - run(x - 0.01 * direction)["output"]) * dy) / 0.02
    assert np.sum(run(x)["input_grad"] * direction) == pytest.approx(slope, rel=2e-3)
    assert_gradients_match(run(x, library=False), run(x))
    assert not np.allclose(run(x)["output"], run(x, seed=6)["output"])


def test_a_dropout_drops_its_share_and_draws_anew(tmp_path):
    net = nn.Sequential(nn.Linear(50, 50), nn.Dropout(0.25), nn.Dropout(0.25))
    forward = export_from_torch(net, torch.ones(2, 50), False)
    session = pg.create_session(pg.export_training_graph(forward, "none"))
    ones = np.ones((400, 50), np.float32)
    first, second = (
        session.run(["output"], {"input": x, "output_grad": x})[0] == 0 for x in (ones, 2 * ones)
    )
    assert first.mean() == pytest.approx(1 - 0.75**2, abs=0.02)
    assert (first & second).mean() == pytest.approx(first.mean() ** 2, abs=0.02)
    onnx.save(pg.export_training_graph(forward, "mse"), tmp_path / "step.onnx")
    assert main(["check", str(tmp_path / "step.onnx")]) == 0


@pytest.mark.parametrize("weights", [None, np.linspace(0, 2, 300).tolist()])
def test_embedding_and_cross_entropy_over_a_vocabulary(weights):
    torch.manual_seed(0)
    net, tokens = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 300)), torch.randint(40, (3, 5))
    labels = (
        torch.randint(300, (3, 5)).index_fill(1, torch.tensor([2]), -100).index_fill(1, torch.tensor([0]), 0)
    )
    forward = export_from_torch(net, tokens, False)
    step = pg.export_training_graph(forward, class_axis=-1, class_weights=weights)
    assert operators(step)["CrossEntropy"] == operators(step)["EmbeddingGrad"] == 1
    loss = F.cross_entropy(net(tokens).flatten(0, 1), labels.flatten(), weights and torch.tensor(weights))
    loss.backward()
    expected = {"loss": loss.detach().numpy()} | {
        f"{n}_grad": p.grad.numpy() for n, p in net.named_parameters()
    }
    feeds = {"input": tokens.numpy(), "labels": labels.numpy()}
    for got in three_ways(step, feeds):
        assert_gradients_match(got, expected)
    for library in (True, False):
        with pytest.raises(Exception, match=r"labels|out of data bounds"):
            run_model(step, feeds | {"labels": np.full((3, 5), 300)}, library)
