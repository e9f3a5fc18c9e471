import copy
import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from tests.support.corpus import TOLERANCE, gradient_errors
from tests.support.graphs import model_of, parse
from tests.support.sessions import run_model
from tests.support.training import classifier, forward_of, labelled, names, stored

RANK, ALPHA = 2, 6
WORDS = 11
node = onnx.helper.make_node


class Speaker(nn.Module):
    """A tied embedding, and attention whose three projections are slices of one weight."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(WORDS, 6)
        self.thirds = nn.Parameter(torch.randn(18, 6) / 3)
        self.out = nn.Linear(6, 6)

    def forward(self, ids):
        x = self.words(ids)
        q, k, v = (functional.linear(x, part) for part in self.thirds.split(6))
        return functional.linear(x + self.out((q @ k.transpose(1, 2)).softmax(-1) @ v), self.words.weight)


def traced(net, example, **options):
    file, axes = io.BytesIO(), {0: "batch", 1: "time"}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net, (example,), file, dynamo=False, input_names=["input"], output_names=["output"],
            dynamic_axes={"input": axes, "output": axes}, **options,
        )  # fmt: skip
    return onnx.load_from_string(file.getvalue())


def with_random_adapters(step):
    random = np.random.default_rng(1)
    for tensor in step.graph.initializer:
        if tensor.name.endswith(".lora_B"):
            array = onnx.numpy_helper.to_array(tensor)
            assert not array.any()
            drawn = (random.normal(size=array.shape) / 4).astype(array.dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(drawn, tensor.name))
    return step


def assert_acts_as_pytorch(forward, weights, axes, predict, judge, batch, **options):
    """`axes` are the adapted weights' axes of outputs. PyTorch adds the product to the weight itself."""
    step = with_random_adapters(
        pg.export_training_graph(forward, lora_rank=RANK, lora_alpha=ALPHA, **options)
    )
    leaves = {n: torch.tensor(a, requires_grad=True) for n, a in stored(step).items() if ".lora_" in n}
    merged = {name: torch.as_tensor(weight).detach() for name, weight in weights.items()}
    for name, axis in axes.items():
        product = torch.tensordot(leaves[f"{name}.lora_B"].flatten(1), leaves[f"{name}.lora_A"], 1)
        merged[name] = merged[name] + ALPHA / RANK * product.movedim(0, axis)
    output = predict(merged)
    (loss := judge(output)).backward()

    results = run_model(step, batch)
    np.testing.assert_allclose(results.pop("loss"), loss.item(), rtol=TOLERANCE)
    gradients = {name.removesuffix("_grad"): value for name, value in results.items()}
    assert gradients.keys() == leaves.keys()
    assert (
        max(gradient_errors(gradients, {n: x.grad.numpy() for n, x in leaves.items()}).values()) < TOLERANCE
    )

    trainer = pg.Trainer(step)
    np.testing.assert_allclose(trainer.evaluate(batch).loss, loss.item(), rtol=TOLERANCE)
    shipped = trainer.inference_model()
    onnx.checker.check_model(shipped, full_check=True)
    assert b"lora" not in shipped.SerializeToString()
    assert operators(shipped) == operators(forward)
    kept = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in shipped.graph.initializer}
    for name in axes:
        np.testing.assert_allclose(kept[name], merged[name].detach(), atol=1e-6)
    (given,) = run_model(shipped, {"input": batch["input"]}, library=False).values()
    np.testing.assert_allclose(given, output.detach(), atol=1e-4, rtol=1e-4)


def operators(model):
    return [each.op_type for each in model.graph.node if each.op_type != "Constant"]


def test_convolutions_and_a_dense_layer():
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), stride=2, padding=1, dilation=(1, 2)),
        nn.Conv2d(4, 6, 3, padding=1, groups=2),
        nn.ConvTranspose2d(6, 3, 2),
        nn.Flatten(),
        nn.Linear(75, 4),
    )
    batch = labelled(5)
    assert_acts_as_pytorch(
        forward_of(net),
        net.state_dict(),
        {"0.weight": 0, "1.weight": 0, "2.weight": 1, "4.weight": 0},
        lambda weights: functional_call(net, weights, torch.tensor(batch["input"])),
        lambda output: functional.cross_entropy(output, torch.tensor(batch["labels"])),
        batch,
        lora="*",
    )


def test_a_language_model_with_tied_and_sliced_weights():
    net, ids = Speaker(), torch.randint(WORDS, (3, 5))
    assert_acts_as_pytorch(
        traced(net, ids, do_constant_folding=False),
        net.state_dict(),
        {"words.weight": 0, "thirds": 0, "out.weight": 0},
        lambda weights: functional_call(net, weights, ids),
        lambda logits: functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:]),
        {"input": ids.numpy(), "labels": ids.numpy()},
        loss="next-token",
        lora=["*.weight", "thirds"],
    )


PRODUCTS = {
    "right": ([node("MatMul", ["input", "w"], ["y"])], 1, lambda x, w: x @ w),
    "left": ([node("MatMul", ["w", "input"], ["y"])], 0, lambda x, w: w @ x),
    "gemm": ([node("Gemm", ["input", "w"], ["y"], alpha=0.5, transA=1)], 1, lambda x, w: x.T @ w / 2),
    "gemm, left": ([node("Gemm", ["w", "input"], ["y"], transA=1, transB=1)], 1, lambda x, w: w.T @ x.T),
    "there and back": (
        [node("MatMul", ["input", "w"], ["h"]), node("Gemm", ["h", "w"], ["y"], transB=1)],
        1,
        lambda x, w: x @ w @ w.T,
    ),
    "squared": (
        [
            node("Transpose", ["w"], ["t"]),
            node("MatMul", ["w", "t"], ["s"]),
            node("Mul", ["input", "s"], ["y"]),
        ],
        0,
        lambda x, w: x * (w @ w.T),
    ),
    "in a loop": (
        parse("""g (float[4, 4] input, float[4, 4] w) => (float[4, 4] y) { n = Constant<value_int = 2>()
            y = Loop(n, , input) <body = b (int64 i, bool c, float[4, 4] h) => (bool d, float[4, 4] z) {
                d = Identity(c)  z = MatMul(h, w) }> }""").graph.node,
        1,
        lambda x, w: x @ w @ w,
    ),
    "also a bias": ([node("Gemm", ["input", "w", "w"], ["y"])], 1, lambda x, w: x @ w + w),
}


@pytest.mark.filterwarnings("ignore::onnx_poolgrad.PoolGradWarning")
@pytest.mark.parametrize("case", PRODUCTS)
def test_each_way_to_multiply(case):
    nodes, axis, predict = PRODUCTS[case]
    x, w, target = np.random.default_rng(0).normal(size=(3, 4, 4)).astype(np.float32)
    assert_acts_as_pytorch(
        model_of(nodes, {"input": x}, ["y"], {"w": w}),
        {"w": w},
        {"w": axis},
        lambda weights: predict(torch.tensor(x), weights["w"]),
        lambda y: functional.mse_loss(y, torch.tensor(target)),
        {"input": x, "target": target},
        loss="mse",
        lora="w",
    )


def test_the_step_makes_nothing_as_large_as_the_weight():
    x, w = np.ones((2, 40), np.float32), np.ones((40, 30), np.float32)
    forward = model_of([node("MatMul", ["x", "w"], ["y"])], {"x": x}, ["y"], {"w": w})
    step = onnx.shape_inference.infer_shapes(
        pg.export_training_graph(forward, "mse", lora="w", target="standard")
    )
    sizes = [np.prod([dim.dim_value for dim in v.type.tensor_type.shape.dim]) for v in step.graph.value_info]
    assert max(sizes) == 40 * 8


@pytest.mark.parametrize("pattern", ["/out/MatMul", "*out*", "out.weight"])
def test_a_weight_that_lost_its_name_is_found_by_its_node(pattern):
    step = pg.export_training_graph(
        traced(Speaker(), torch.zeros(2, 3, dtype=int)), "next-token", lora=pattern
    )
    first, second = names(step.graph.output)[1:]
    assert first.startswith("onnx::MatMul") and second == first.replace("lora_A", "lora_B")


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({"train": "*.bias"}, {"0.bias", "5.bias", "0.weight.lora_A", "0.weight.lora_B"}),
        ({"freeze": "*.lora_A"}, {"0.weight.lora_B"}),
        ({"classes": 3, "lora": "*"}, {"5.weight", "5.bias", "0.weight.lora_A", "0.weight.lora_B"}),
    ],
)
def test_what_else_trains(options, trained):
    step = pg.export_training_graph(forward_of(classifier()), **{"lora": "0.*"} | options)
    assert {name.removesuffix("_grad") for name in names(step.graph.output)[1:]} == trained


def test_float16():
    net, batch = classifier(), labelled(8)
    forward = forward_of(copy.deepcopy(net).half(), dtype=torch.float16)
    trainer = pg.Trainer(pg.export_training_graph(forward, lora="*"), learning_rate=0.02)
    losses = [trainer.step(batch) for _ in range(10)]
    scores = run_model(trainer.inference_model(), {"input": batch["input"].astype(np.float16)})["output"]
    merged = functional.cross_entropy(torch.tensor(scores).float(), torch.tensor(batch["labels"])).item()
    assert merged == pytest.approx(trainer.evaluate(batch).loss, rel=0.02)
    assert merged < 0.7 * losses[0]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"lora": "*.bias"}, "matches no MatMul, Gemm or Conv"),
        ({"lora": "*", "lora_rank": 0}, "rank is 0"),
        ({"lora": "*", "lora_rank": 10**9}, "from 1 to 4096"),
        ({"lora": "*", "lora_alpha": float("nan")}, "alpha is nan"),
        ({"lora_rank": 4}, "needs --lora"),
    ],
)
def test_wrong_options_are_refused(options, complaint):
    with pytest.raises(pg.PoolGradError, match=complaint):
        pg.export_training_graph(forward_of(classifier()), **options)


def test_from_the_command_line(tmp_path):
    net, step, shipped = (str(tmp_path / name) for name in ("net.onnx", "step.onnx", "shipped.onnx"))
    onnx.save(forward := forward_of(classifier()), net)
    assert main(["export", net, "-o", step, "--lora", "5.*", "--lora-rank", "3", "--lora-alpha", "1"]) == 0
    assert stored(onnx.load(step))["5.weight.lora_A"].shape == (3, 16)
    assert main(["export", step, "-o", shipped, "--inference"]) == 0
    assert list(onnx.load(shipped).graph.initializer) == list(forward.graph.initializer)
