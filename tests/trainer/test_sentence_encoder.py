"""A ready ONNX model from Hugging Face, in the forms in which people ship it."""

import collections
import functools

import numpy as np
import onnx
import pytest
import torch

import onnx_poolgrad as pg
from tests.support.sessions import run_model
from tests.support.torch_graphs import run_showing, torch_twin

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
MASK = (np.arange(12) < np.array([[12], [9], [5], [11]])).astype(np.int64)
TOKENS = {
    "input_ids": RANDOM.integers(2000, 9000, MASK.shape) * MASK,
    "attention_mask": MASK,
    "token_type_ids": 0 * MASK,
}
BATCH = {**TOKENS, "target": np.tile(RANDOM.standard_normal(384, np.float32) / 3, (*MASK.shape, 1))}
ADAPTERS = {"lora": ["*query*", "*value*"]}


def downloaded(name):
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


@functools.cache
def optimised():
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(downloaded("model"), "bert", num_heads=12, hidden_size=384, opt_level=0).model
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))  # Its other levels add this.
    return model


def optimised_and_quantised(folder):
    from onnxruntime.quantization import quantize_dynamic

    onnx.save(optimised(), folder / "float.onnx")
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", reduce_range=True, extra_options=options)
    return onnx.load(folder / "int8.onnx")


def in_four_bits(folder):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(downloaded("model"), block_size=32)
    quantizer.process()
    return quantizer.model.model


FORMS = {
    "as it is": (lambda folder: downloaded("model"), {}, "MatMul"),
    "optimised": (lambda folder: optimised(), {}, "Attention"),
    "8 bits": (lambda folder: downloaded("model_quantized"), ADAPTERS, "MatMulInteger"),
    "4 bits": (in_four_bits, ADAPTERS, "MatMulNBits"),
    "optimised, 8 bits": (optimised_and_quantised, {"lora": "*qkv*"}, "MatMulInteger"),
}


def loss_of(model):
    return np.mean((run_model(model, TOKENS, library=False)["last_hidden_state"] - BATCH["target"]) ** 2)


@pytest.mark.parametrize("form", FORMS)
def test_it_fine_tunes(form, tmp_path):
    make, options, op_type = FORMS[form]
    model = make(tmp_path)
    step = pg.export_training_graph(model, "mse", "adamw", learning_rate=5e-3 if options else 1e-4, **options)
    trainer = pg.Trainer(step, threads=1)
    losses = [trainer.step(BATCH) for _ in range(8)]
    tuned = trainer.inference_model()
    before, after = loss_of(model), loss_of(tuned)
    print(f"\n{form}: {before:.4f}, in the first step {losses[0]:.4f}, tuned {after:.4f}")
    assert losses[0] == pytest.approx(before, rel=1e-2 if "8" in form else 1e-4)
    assert after < 0.7 * before
    assert collections.Counter(node.op_type for node in tuned.graph.node)[op_type] >= 6
    if options:
        assert all(".lora_" in name for name, value in trainer.state().items() if value.size > 1)
        assert tuned.ByteSize() < model.ByteSize() + 1e6


@pytest.mark.parametrize(
    ("form", "source"), [("as it is", "model"), ("optimised", "model"), ("8 bits", "model_quantized")]
)
def test_a_gradient_through_all_layers_matches_pytorch(form, source, tmp_path):
    name = "embeddings.LayerNorm.weight"
    step = pg.export_training_graph(FORMS[form][0](tmp_path), "mse", train=name)
    got = run_showing(step, BATCH, "DynamicQuantizeLinear")
    weight, y = torch_twin(downloaded(source), TOKENS, name, got)
    torch.nn.functional.mse_loss(y, torch.tensor(BATCH["target"])).backward()
    error = np.linalg.norm(got[f"{name}_grad"] - weight.grad.numpy()) / weight.grad.norm().item()
    print(f"\n{form}: the gradient differs by {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize(("loss", "classes"), [("cross-entropy", 2), ("mse", 1), ("contrastive", None)])
def test_it_learns_from_its_pooled_tokens(loss, classes):
    model, other = downloaded("model"), {name: x[::-1, :9].copy() for name, x in TOKENS.items()}

    def pooled(tokens):
        mask = tokens["attention_mask"][..., None]
        return torch.tensor((run_model(model, tokens)["last_hidden_state"] * mask).sum(1) / mask.sum(1))

    step = pg.export_training_graph(model, loss, "adamw", classes=classes, learning_rate=1e-4)
    trainer, functional, answers = pg.Trainer(step, threads=1), torch.nn.functional, np.arange(4) % 2
    if classes is None:
        batch = TOKENS | {f"paired_{name}": x for name, x in other.items()}
        cosines = functional.cosine_similarity(pooled(TOKENS)[:, None], pooled(other), dim=2)
        expected = functional.cross_entropy(20 * cosines, torch.arange(4))
    else:
        batch, state = TOKENS | {"target" if loss == "mse" else "labels": answers}, trainer.state()
        y = torch.tensor(pooled(TOKENS).numpy() @ state["classifier.weight"].T + state["classifier.bias"])
        wanted = torch.tensor(answers)
        expected = (
            (y[:, 0] - wanted).square().mean() if loss == "mse" else functional.cross_entropy(y, wanted)
        )
    losses = [trainer.step(batch) for _ in range(8)]
    assert losses[0] == pytest.approx(expected.item(), rel=1e-4)
    assert losses[-1] < losses[0] / 2
