"""ONNX's Attention and RotaryEmbedding against PyTorch in float64, whichever releases are installed."""

import math

import numpy as np
import onnx
import pytest
import torch

import onnx_poolgrad as pg
from tests.autodiff.cases import case, parse_nodes
from tests.support.gradients import assert_gradients_match, gradients
from tests.support.sessions import run_model

HEADS = {"q": (2, 4, 3, 4), "k": (2, 2, 5, 4), "v": (2, 2, 5, 3)}
FLAT = {"q": (2, 3, 16), "k": (2, 5, 8), "v": (2, 5, 6)}
PAST = {"pk": (2, 2, 2, 4), "pv": (2, 2, 2, 3)}
COUNTS = "q_num_heads = 4, kv_num_heads = 2"
FLAGS = np.arange(30).reshape(2, 1, 3, 5) % 4 > 0
BLIND = FLAGS & (np.arange(3) != 1)[:, None]


def attention(settings="", opset=23, outputs="y", **inputs):
    names = [name if name in inputs else '""' for name in ("q", "k", "v", "m", "pk", "pv", "n")]
    listed = ", ".join(names).rstrip('", ')
    return case(f"{outputs} = Attention{f'<{settings}>' * bool(settings)}({listed})", opset, **inputs)


CASES = [
    attention(**HEADS),
    attention(f"{COUNTS}, is_causal = 1, scale = 0.8", **FLAT),
    attention("is_causal = 1", outputs="y, y1, y2", **HEADS, **PAST),
    attention(f"{COUNTS}, is_causal = 1", outputs="y, y1, y2", **FLAT, **PAST, m=(3, 7)),
    attention("is_causal = 1", **HEADS, m=FLAGS),
    attention(**HEADS, m=BLIND),
    attention("softcap = 1.5", **HEADS, m=np.where(BLIND, 0.5, -np.inf)),
    attention("softcap = 1.5", **HEADS, m=FLAGS[:, :, :1]),
    attention("softmax_precision = 11", **HEADS, m=(4, 3, 5)),
    attention(**HEADS, m=BLIND[..., 1:2]),
    attention(opset=24, **HEADS, m=(2, 1, 3, 4)),
    attention(opset=24, **HEADS, m=FLAGS[..., :3], n=np.array([3, 2])),
    attention("is_causal = 1", 24, **HEADS, n=np.array([5, 2])),
    attention("left_window_size = 0", 25, **HEADS),
    attention("right_window_size = 0", 25, **HEADS),
    attention("left_window_size = 1, right_window_size = 1", 25, outputs="y, y1, y2", **HEADS, **PAST),
    *(
        attention(f"softcap = 2.0, qk_matmul_output_mode = {mode}", outputs='y, "", "", y3', **HEADS, m=mask)
        for mode, mask in enumerate([(3, 5), (3, 5), (3, 5), BLIND])
    ),
    case("y = RotaryEmbedding(x, c, s)", 23, x=(2, 2, 3, 4), c=(2, 3, 2), s=(2, 3, 2)),
    case(
        "y = RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 4, interleaved = 1>(x, c, s, at)",
        23,
        x=(2, 3, 12),
        c=(5, 2),
        s=(5, 2),
        at=np.array([[0, 1, 2], [4, 2, 2]]),
    ),
    case("y = MeanVarianceNormalization<axes = [0, -1]>(x)", 18, low=100.0, high=101.0, x=(2, 3, 4)),
]
CASES = [example for example in CASES if example.opset <= onnx.defs.get_schema("Attention").since_version]


def split(x, heads):
    return x if x.ndim == 4 else x.unflatten(2, (heads, -1)).transpose(1, 2)


def torch_attention(given, opset, q, k, v, m=None, pk=None, pv=None, n=None):
    query, key, value = split(q, 4), split(k, 2), split(v, 2)
    if pk is not None:
        key, value = torch.cat([pk, key], 2), torch.cat([pv, value], 2)
    (batch, _, steps, size), length = query.shape, key.shape[2]
    bias = torch.zeros(batch, 4, steps, length, dtype=q.dtype)
    if m is not None:
        m = torch.where(m, 0.0, -math.inf) if m.dtype == torch.bool else m
        bias = bias + (
            torch.nn.functional.pad(m, (0, length - m.shape[-1]), value=-math.inf) if opset > 23 else m
        )
    seen = torch.ones(batch, 1, steps, length, dtype=torch.bool)
    for row, i, j in np.ndindex(batch, steps, length):
        place = i + (pk.shape[2] if pk is not None else 0 if n is None else n[row] - steps)
        seen[row, 0, i, j] = bool(
            (n is None or j < n[row])
            and j <= place + (0 if given.get("is_causal") else given.get("right_window_size", length))
            and j >= place - given.get("left_window_size", length)
        )
    bias = bias.masked_fill(~seen, -math.inf)
    scores = query @ key.repeat_interleave(2, 1).mT * given.get("scale", size**-0.5)
    capped = given["softcap"] * torch.tanh(scores / given["softcap"]) if "softcap" in given else scores

    def attend(values):
        extra = bias + capped - scores
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, values, extra, scale=given.get("scale"), enable_gqa=True
        )

    y, weights = attend(value), attend(torch.eye(length, dtype=q.dtype).expand(batch, 2, -1, -1))
    shown = [scores, capped, capped + bias, weights][given.get("qk_matmul_output_mode", 0)]
    return {"y": y if q.ndim == 4 else y.transpose(1, 2).flatten(2), "y1": key, "y2": value, "y3": shown}


def torch_rotary(given, opset, x, c, s, at=None):
    heads, turn = split(x, 2), (torch.complex(c, s) if at is None else torch.complex(c, s)[at])[:, None]
    if given.get("interleaved"):
        y = torch.view_as_real(torch.complex(heads[..., 0:4:2], heads[..., 1:4:2]) * turn).flatten(3)
    else:
        y = torch.view_as_real(torch.complex(heads[..., :2], heads[..., 2:4]) * turn).mT.flatten(3)
    y = torch.cat([y, heads[..., 4:]], 3)
    return {"y": y if x.ndim == 4 else y.transpose(1, 2).flatten(2)}


def torch_standardised(given, opset, x):
    deviation, mean = torch.std_mean(x, given["axes"], correction=0, keepdim=True)
    return {"y": (x - mean) / deviation}


JUDGES = {
    "Attention": torch_attention,
    "RotaryEmbedding": torch_rotary,
    "MeanVarianceNormalization": torch_standardised,
}


def truth(example):
    """The outputs, a random gradient for each, and the inputs' gradients."""
    (node,), rng = parse_nodes(example.text), np.random.default_rng(0)
    given = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    inputs = {name: torch.tensor(x, requires_grad=name in example.wrt) for name, x in example.feeds().items()}
    results = JUDGES[node.op_type](given, example.opset, **inputs)
    outputs = {name: results[name] for name in node.output if name}
    seeds = {name: rng.standard_normal(y.shape, np.float32) for name, y in outputs.items()}
    sum((y * torch.tensor(seeds[name])).sum() for name, y in outputs.items()).backward()
    expected = {name: y.detach().numpy() for name, y in outputs.items()}
    return expected, seeds, {name: inputs[name].grad.numpy() for name in example.wrt}


def inside_a_net(model):
    """Recognition spares a node that gives the graph's output."""
    model.graph.node[0].output[0] = "inner"
    model.graph.node.extend(parse_nodes("negated = Neg(inner) y = Neg(negated)"))
    return model


@pytest.mark.parametrize("example", CASES, ids=str)
@pytest.mark.parametrize(
    ("symbolic", "options"), [(False, {}), (True, {"target": "standard"}), (False, {"opset": 18})], ids=str
)
def test_both_passes_match_pytorch(example, symbolic, options):
    outputs, seeds, expected = truth(example)
    step = pg.export_training_graph(
        inside_a_net(example.model(symbolic=symbolic)), "none", wrt=example.wrt, **options
    )
    feeds = example.feeds(np.float32) | {f"{name}_grad": seed for name, seed in seeds.items()}
    results = run_model(step, feeds)
    assert_gradients_match({name: results[name] for name in outputs}, outputs)
    assert_gradients_match({name: results[f"{name}_grad"] for name in expected}, expected)


@pytest.mark.parametrize("example", [case for case in CASES if "y = Attention" in case.text], ids=str)
def test_attention_in_float32_gets_the_native_kernel(example):
    step = pg.export_training_graph(inside_a_net(example.model()), "none", wrt=example.wrt)
    assert sum(node.op_type.endswith("AttentionGrad") for node in step.graph.node) == (
        "softmax_precision" not in example.text
    )


def test_a_rotary_embedding_gets_the_native_kernel():
    example = next(case for case in CASES if "RotaryEmbedding(" in case.text)
    step = pg.export_training_graph(inside_a_net(example.model()), "none", wrt="x")
    assert [node.op_type for node in step.graph.node].count("Rotation") == 2


def test_attention_in_a_branch_is_ours_too():
    example = attention("is_causal = 1, softcap = 1.5", **HEADS, m=BLIND)
    _, seeds, expected = truth(example)
    inner = example.text.replace("y =", "z =")
    branches = [
        f"{side}_branch = {side} () => (float[2, 4, 3, 3] z) {{ {inner} }}" for side in ("then", "else")
    ]
    branched = case(f"y = If<{', '.join(branches)}>(c)", 23, c=np.array(True), **example.inputs)
    feeds = example.feeds(np.float32) | {"c": np.array(True)}
    assert_gradients_match(gradients(branched.model(), feeds, seeds, example.wrt), expected)
    step = pg.export_training_graph(branched.model(), "none", wrt=example.wrt)
    assert "= Attention" not in onnx.printer.to_text(step.graph)
