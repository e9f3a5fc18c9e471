"""Language models as their exporters write them, against transformers and PEFT."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import onnx_poolgrad as pg
from models.decoders.nets import WINDOW, WORDS
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.probing.decoders import first_feeds
from tests.support.decoders import (
    FILES,
    LEFT,
    MASK,
    RIGHT,
    TOKENS,
    adapted,
    assert_trains_as_peft,
    generated,
    judge,
    left_padded,
    load,
    net_of,
    unpack,
)
from tests.support.gradients import assert_gradients_match
from tests.support.graphs import parse
from tests.support.sessions import run_model

FOLDER = Path(os.environ.get("DECODER_FILES", FILES))
"""The slow check makes more forms."""
HALVES = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
NAMES = sorted(path.name.removesuffix(".onnx.xz") for path in FOLDER.glob("*.onnx.xz"))


def logits_by_cache(model, prompt=6):
    """As `generated`, on plain onnxruntime."""
    feeds, rows = first_feeds(load_model(model), TOKENS[:1, :prompt]), []
    for seen in range(prompt, TOKENS.shape[1] + 1):
        results = run_model(model, feeds, library=False)
        rows.append(results["logits"][0, -1])
        later = {name.replace("present", "past_key_values"): array for name, array in results.items()}
        later |= {"input_ids": TOKENS[:1, seen : seen + 1], "attention_mask": MASK[:1, : seen + 1]}
        later |= {"position_ids": np.array([[seen]]), "use_cache_branch": np.array([True])}
        feeds = {name: later[name] for name in feeds}
    return np.stack(rows)


def attentions(step):
    """Each one's causal flag and window."""
    nodes = [node for node in step.graph.node if node.op_type == "FusedAttention"]
    given = [{attribute.name: attribute.i for attribute in node.attribute} for node in nodes]
    return [(each.get("causal"), each.get("left_window_size")) for each in given]


@pytest.mark.filterwarnings("error::onnx_poolgrad.PoolGradWarning")
@pytest.mark.parametrize("name", NAMES)
def test_adapters_get_the_gradients_of_peft_and_the_model_still_generates(name, tmp_path):
    original, trainer = load(name, FOLDER), adapted(unpack(name, tmp_path / "base", FOLDER))
    is_half = any(x.type.tensor_type.elem_type in HALVES for x in original.graph.input)
    tolerance = 0.05 if is_half else 1e-4
    logits = assert_trains_as_peft(trainer, net_of(name, original), tmp_path / "adapter", tolerance)

    is_real = left_padded(MASK) > 0
    predicted = trainer.predict(LEFT)["logits"]
    np.testing.assert_allclose(predicted[is_real], left_padded(logits)[is_real], atol=tolerance)
    shipped = trainer.inference_model()
    assert (shipped.graph.input, shipped.graph.output) == (original.graph.input, original.graph.output)
    if len(original.graph.input) > 2:
        windows = [
            WINDOW - 1 if x else None for x in (name.startswith(("gemma", "mistral")), "mistral" in name)
        ]
        assert attentions(trainer.step_graph()) == [(1, window) for window in windows] or "mha" in name
    if "optimum" in name and len(original.graph.output) > 1:
        np.testing.assert_allclose(logits_by_cache(shipped), logits[0, 5:], atol=tolerance)
    elif "builder" in name and "webgpu" not in name and not is_half:
        trainer.save(tmp_path / "tuned", inference=True, tokenizer=tmp_path / "base")
        # onnxruntime rounds the inputs of a product with dequantised weights to 8 bits.
        np.testing.assert_allclose(
            generated(tmp_path / "tuned"), logits[0, 5:], atol=0.05 if "qdq" in name else tolerance
        )


def in_4_bits(source, target):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, is_symmetric=False)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def by_code_book(source, target):
    quantizer = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, 16)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


@pytest.mark.parametrize("quantize", [pytest.param(in_4_bits, marks=pytest.mark.slow), by_code_book])
def test_a_file_that_onnxruntime_has_quantised(quantize, tmp_path):
    quantize(unpack("qwen3-optimum", tmp_path), path := tmp_path / "quantised.onnx")
    assert_trains_as_peft(adapted(path), net_of("qwen3", onnx.load(path)), tmp_path / "adapter")


@pytest.mark.slow
def test_a_merged_decoder_in_8_bits(tmp_path):
    source, path = unpack("gpt2-optimum-merged", tmp_path), tmp_path / "quantised.onnx"
    quantization.quantize_dynamic(
        source, path, per_channel=True, reduce_range=True, extra_options={"EnableSubgraph": True}
    )
    assert b"MatMulInteger" in path.read_bytes()
    trainer = adapted(path)
    logits = assert_trains_as_peft(trainer, net_of("gpt2", onnx.load(path)), tmp_path / "adapter", 0.05)
    np.testing.assert_allclose(logits_by_cache(trainer.inference_model()), logits[0, 5:], atol=0.1)


@pytest.mark.parametrize(
    "name",
    [
        "llama-optimum",
        "qwen3-builder-int4-webgpu",
        pytest.param("gpt2-optimum-merged", marks=pytest.mark.slow),
    ],
)
def test_without_adapters_the_float_parameters_train_and_nothing_else(name):
    model = load(name)
    net = net_of(name, model)
    judge(net).loss.backward()
    step = pg.export_training_graph(model, "next-token")
    results = run_model(step, LEFT)
    # Exporters rename and transpose the parameters, so each is found by its values.
    by_values = {np.sort(x.detach().numpy(), None).tobytes(): x for x in net.parameters()}
    got, truth = {}, {}
    for tensor in (x for x in step.graph.initializer if f"{x.name}_grad" in results):
        parameter = by_values.pop(np.sort(stored := onnx.numpy_helper.to_array(tensor), None).tobytes())
        gradient = parameter.grad.numpy()
        truth[tensor.name] = gradient if np.array_equal(stored, parameter.detach()) else gradient.T
        got[tensor.name] = results[f"{tensor.name}_grad"]
    assert_gradients_match(got, truth)
    assert all(x.ndim == 2 for x in by_values.values()) if "int4" in name else not by_values


def test_a_4_bit_file_in_float16_takes_the_float_kernels():
    net = parse("""g (int64[B, T] input_ids) => (float16[B, T, 2048] logits) {
        e = Gather(table, input_ids)
        n = SimplifiedLayerNormalization<axis = -1, epsilon = 1e-5>(e, gain)
        logits = com.microsoft.MatMulNBits<K = 32, N = 2048, bits = 4, block_size = 32>(n, head, scales) }""")
    net.opset_import.add(domain="com.microsoft", version=1)
    random = np.random.default_rng(0)
    for name, array in {
        "table": random.normal(size=(48, 32)).astype(np.float16),
        "gain": np.ones(32, np.float16),
        "head": random.integers(256, size=(2048, 1, 16), dtype=np.uint8),
        "scales": np.full(2048, 0.05, np.float16),
    }.items():
        net.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    step = pg.export_training_graph(net, "next-token", lora="head", precision="float32")
    assert "LinearCrossEntropy" in {node.op_type for node in step.graph.node}
    logits = torch.tensor(run_model(net, {"input_ids": TOKENS}, library=False)["logits"]).float()
    wanted = torch.nn.functional.cross_entropy(logits[:, :-1].mT, torch.tensor(TOKENS[:, 1:])).item()
    assert run_model(step, {"input_ids": TOKENS, "labels": TOKENS})["loss"] == pytest.approx(wanted, 2e-3)


def test_positions_and_empty_caches_may_still_be_fed():
    model = load("gpt2-optimum-merged")
    trainer, feeds = adapted(model), first_feeds(load_model(model), TOKENS)
    assert trainer.step(feeds | RIGHT, 0) == pytest.approx(trainer.step(RIGHT, 0))

    later = feeds | {"position_ids": feeds["position_ids"] + 20, "attention_mask": left_padded(MASK)}
    expected, is_real = run_model(trainer.inference_model(), later)["logits"], later["attention_mask"] > 0
    np.testing.assert_allclose(trainer.predict(later)["logits"][is_real], expected[is_real], atol=1e-4)

    with pytest.raises(pg.PoolGradError, match=r"takes no 'past_key_values\.0\.key'"):
        trainer.step(RIGHT | {"past_key_values.0.key": np.ones((3, 4, 2, 8), np.float32)})
    with pytest.raises(pg.PoolGradError, match="attention_mask"):
        trainer.step(RIGHT | {"attention_mask": np.ones((3, 11), int)})
    with pytest.raises(pg.PoolGradError, match="holds 48"):
        trainer.step(RIGHT | {"labels": np.full_like(TOKENS, 48)})


def test_accumulated_rows_give_the_update_of_their_batch():
    step = pg.export_training_graph(load("llama-builder"), "next-token", "sgd", lora="*_proj*")
    whole, by_rows = (pg.Trainer(step, threads=1, learning_rate=1, accumulate=count) for count in (1, 3))
    whole.step(LEFT)
    by_rows.fit(LEFT, batch_size=1)
    assert_gradients_match(by_rows.state(), whole.state())


@pytest.mark.parametrize("name", [name for name in NAMES if "int4" in name or "k_quant" in name][-2:])
def test_quantised_embeddings_in_standard_operators(name):
    model = load(name, FOLDER)
    losses = [
        run_model(pg.export_training_graph(model, "next-token", target=target, check=False), LEFT)["loss"]
        for target in ("standard", "custom")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("name", ["llama-builder-int4", "qwen3-builder-int4-webgpu"])
def test_a_token_beyond_a_quantised_table_is_refused(name):
    trainer = adapted(load(name), "*o_proj*", check=False)
    for call in (trainer.step, trainer.evaluate, trainer.predict):
        call(RIGHT | {"input_ids": np.full_like(TOKENS, WORDS - 1)})
        for token in (WORDS, 10**6, -WORDS - 1):
            with pytest.raises(pg.PoolGradError, match="indices_do_not_fit"):
                call(RIGHT | {"input_ids": np.full_like(TOKENS, token)})


def merged_with_copies(difference):
    def branch(name):
        return f"{name} () => (float[B, T, 48] {name}_y) {{ {name}_y = MatMul(e, {name}_weight) }}"

    net = parse(f"""g (int64[B, T] input_ids, float[B, T, 5] cached_features, bool[1] use_cache_branch)
        => (float[B, T, 48] logits) {{ rows = Gather(table, input_ids)  e = Add(rows, cached_features)
        logits = If(use_cache_branch)
            <then_branch = {branch("later")}, else_branch = {branch("first")}> }}""")
    table, head = np.random.default_rng(0).standard_normal((2, 48, 5), np.float32)
    for name, array in {"table": table, "first_weight": head.T, "later_weight": head.T + difference}.items():
        net.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return net


@pytest.mark.parametrize("options", [{}, {"lora": "*_weight"}])
def test_both_branches_of_a_merged_decoder_learn(options):
    data = {"input_ids": TOKENS, "cached_features": np.ones((*TOKENS.shape, 5), np.float32)}
    step = pg.export_training_graph(merged_with_copies(0), "next-token", "sgd", **options)
    trainer = pg.Trainer(step, threads=1)
    trainer.step(data | {"labels": TOKENS}, 1)
    for flag in (False, True):
        got = run_model(trainer.inference_model(), data | {"use_cache_branch": np.array([flag])})
        np.testing.assert_allclose(got["logits"], trainer.predict(data)["logits"], atol=1e-5)
    with pytest.raises(pg.PoolGradError, match="only when it has a cache"):
        pg.export_training_graph(merged_with_copies(1), "next-token", **options)
