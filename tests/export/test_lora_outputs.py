"""LoRA as people ask for it, and the files in which other tools take it."""

import json

import numpy as np
import onnx
import peft
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.probing.decoders import first_feeds
from tests.support.decoders import (
    RIGHT,
    TOKENS,
    adapted,
    assert_trains_as_peft,
    generated,
    judge,
    load,
    net_of,
    unpack,
)
from tests.support.graphs import parse
from tests.support.sessions import run_model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def llama():
    return adapted(load("llama-builder-int4"))


@pytest.mark.parametrize(
    ("name", "globs", "modules"),
    [
        ("llama-builder", ["*q_proj*", "self_attn.v_proj"], {"q_proj", "v_proj"}),
        ("llama-builder-int4", "*.self_attn.k_proj.weight", {"k_proj"}),
        ("phi3-builder", ["v_proj", "*up_proj*"], {"qkv_proj", "gate_up_proj"}),
    ],
)
def test_globs_choose_parts_of_a_fused_layer(name, globs, modules, tmp_path):
    trainer = adapted(unpack(name, tmp_path), globs)
    logits = assert_trains_as_peft(trainer, net_of(name, load(name)), tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert {module.rpartition(".")[2] for module in config["target_modules"]} == modules
    trainer.save(tmp_path / "tuned", inference=True, tokenizer=tmp_path)
    np.testing.assert_allclose(generated(tmp_path / "tuned"), logits[0, 5:], atol=1e-4)
    assert "int4" in name or b"lora" not in (tmp_path / "tuned" / "model.onnx").read_bytes()


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys", "ignore:.*_pattern keys did not match")
@pytest.mark.parametrize("name", ["llama-builder-int4", "phi3-builder"])
def test_without_the_builders_config_the_adapter_fits_either_family(name, tmp_path):
    trainer = adapted(model := load(name), check=False)
    trainer.save_adapter(tmp_path)
    logits = judge(peft.PeftModel.from_pretrained(net_of(name, model), tmp_path)).logits
    np.testing.assert_allclose(trainer.predict(RIGHT)["logits"][0], logits[0].detach(), atol=1e-4)


def test_without_the_builders_config_other_layers_get_no_guessed_names(tmp_path):
    model = load("llama-builder")
    for node in model.graph.node:
        node.name = node.name.replace("mlp/up_proj", "conv/in_proj")
    with pytest.raises(pg.PoolGradError, match="without its genai_config"):
        adapted(model, check=False).save_adapter(tmp_path)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_an_adapter_on_a_tied_head_goes_to_the_embedding_too(tmp_path):
    trainer = adapted(unpack("llama-builder", tmp_path), ["*qkv_proj*", "lm_head"])
    trainer.save_adapter(tmp_path)
    logits = judge(peft.PeftModel.from_pretrained(net_of("llama", load("llama-builder")), tmp_path)).logits
    np.testing.assert_allclose(trainer.predict(RIGHT)["logits"][0], logits[0].detach(), atol=1e-4)


def test_genai_switches_the_adapter_on_and_off(llama, tmp_path):
    unpack("llama-builder-int4", tmp_path / "base")
    llama.save(tmp_path / "tuned", inference=True, merge=False, tokenizer=tmp_path / "base")
    llama.save_adapter(path := tmp_path / "tuned.onnx_adapter")
    base, tuned = generated(tmp_path / "base"), llama.predict(RIGHT)["logits"][0, 5:]
    assert np.abs(base - tuned).max() > 0.1
    np.testing.assert_allclose(generated(tmp_path / "tuned"), base, atol=1e-5)
    np.testing.assert_allclose(generated(tmp_path / "tuned", path), tuned, atol=1e-4)


@pytest.mark.parametrize("merge", [True, False])
def test_a_tuned_4_bit_model_is_tuned_again(llama, merge):
    tuned = llama.inference_model(merge)
    again, feeds = adapted(tuned, "*o_proj*", check=False), first_feeds(load_model(tuned), TOKENS)
    before, off, on = (
        run_model(model, feeds)["logits"] for model in (tuned, *map(again.inference_model, (False, True)))
    )
    assert sum("lora" in x.name for x in again.inference_model(False).graph.input) == 4
    np.testing.assert_allclose(off, before, atol=1e-5)
    np.testing.assert_allclose(on, again.predict({"input_ids": TOKENS})["logits"], atol=1e-4)


def test_genai_opens_a_folder_from_optimum(tmp_path):
    trainer = adapted(unpack("llama-optimum", tmp_path))
    net_of("llama", load("llama-optimum")).config.save_pretrained(tmp_path)
    trainer.save(tmp_path / "tuned", inference=True, tokenizer=tmp_path / "config.json")
    np.testing.assert_allclose(
        generated(tmp_path / "tuned"), trainer.predict(RIGHT)["logits"][0, 5:], atol=1e-4
    )


def test_the_folder_is_written_whole_and_spares_its_source(llama, tmp_path, monkeypatch):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    unpack("llama-builder-int4", base).rename(base / "decoder.onnx")
    config = (base / "genai_config.json").read_text().replace("model.onnx", "decoder.onnx")
    for name, text in {
        "genai_config.json": config,
        "tokenizer.json": "{}",
        "chats.jsonl": "",
        "decoder.onnx.data": "",
    }.items():
        (base / name).write_text(text)
    before = contents(base)
    llama.save(tuned, inference=True, tokenizer=base)
    assert contents(tuned).keys() == {"genai_config.json", "model.onnx", "tokenizer.json"}
    assert "decoder.onnx" not in (tuned / "genai_config.json").read_text()

    (tuned / "notes.txt").write_text("mine")
    llama.save(tuned, inference=True, tokenizer=base)
    written = contents(tuned)
    assert written["notes.txt"] == b"mine"

    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "model.onnx").symlink_to(base / "decoder.onnx")
    for path, complaint in (
        (base, "original"),
        (tmp_path / "linked", "original"),
        (tuned / "notes.txt", "is a file"),
    ):
        with pytest.raises(pg.PoolGradError, match=complaint):
            llama.save(path, inference=True, tokenizer=base)

    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fill_the_disk)
    for path in (tuned, tmp_path / "new"):
        with pytest.raises(pg.PoolGradError, match="No space"):
            llama.save(path, inference=True, merge=False, tokenizer=base)
    assert (contents(base), contents(tuned)) == (before, written)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "linked", "tuned"]


@pytest.mark.parametrize(
    ("family", "options", "complaint"),
    [
        ("chatglm", {"lora": "*q_proj*"}, "modules of a chatglm"),
        ("llama", {"lora": "*q_proj*", "train": "*norm*"}, "training also changes"),
        ("llama", {}, "no adapters"),
    ],
)
def test_an_adapter_that_peft_would_misread_is_refused(family, options, complaint, tmp_path):
    path = unpack("llama-builder", tmp_path)
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"type": family}}))
    trainer = pg.Trainer(pg.export_training_graph(path, "next-token", check=False, **options), threads=1)
    with pytest.raises(pg.PoolGradError, match=complaint):
        trainer.save_adapter(tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()


def test_dropout_acts_on_the_adapters_input_alone_and_only_in_training():
    net = parse("g (float[N, 1] x) => (float[N, 1] y) <float[1, 1] w = {3}> { y = MatMul(x, w) }")
    options = {"lora": "w", "lora_rank": 1, "lora_alpha": 1, "lora_dropout": 0.25}
    trainer = pg.Trainer(pg.export_training_graph(net, "mse", "sgd", **options), threads=1)
    trainer.load_state({"w.lora_A": np.float32([[1]]), "w.lora_B": np.float32([[1]])})
    batch = {"x": np.ones((20_000, 1)), "target": np.full((20_000, 1), 4)}
    # The error is -1 for a quarter of the rows, and 1/3 for the rest.
    assert trainer.step(batch, 0) == pytest.approx(1 / 3, rel=0.03)
    assert trainer.evaluate(batch).loss == 0
    for merge, expected in ((True, 4), (False, 3)):
        assert (
            run_model(trainer.inference_model(merge), {"x": np.ones((50, 1), "f")})["y"] == expected
        ).all()


@pytest.mark.parametrize(
    "name", ["llama-builder-int4", pytest.param("gpt2-optimum-merged", marks=pytest.mark.slow)]
)
def test_training_with_dropout_resumes_exactly(name):
    trainer = adapted(load(name), lora_dropout=0.3, check=False)
    trainer.step(RIGHT, 0.1)
    resumed = pg.Trainer(trainer.step_graph(), threads=1)
    losses = [[each.step(RIGHT, 0) for _ in range(2)] for each in (trainer, resumed)]
    assert losses[0] == losses[1] and losses[0][0] != losses[0][1]
    assert not any(
        node.op_type == "Dropout" for node in load_model(trainer.inference_model()).graph.all_nodes()
    )


def test_a_code_book_stays_frozen_beside_its_adapter():
    random = np.random.default_rng(0)
    codes, table, scale = (
        random.integers(16, size=(40, 30), dtype=np.uint8),
        random.normal(size=16),
        random.random(30),
    )
    net = parse("""g (float[N, 40] x) => (float[N, 30] y) {
        i = Cast<to = 7>(codes)  c = Gather(table, i)  w = Mul(c, scale)  y = MatMul(x, w) }""")
    for name, array in {"codes": codes, "table": np.float32(table), "scale": np.float32(scale)}.items():
        net.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    with pytest.raises(pg.PoolGradError, match="nothing to train"):
        pg.export_training_graph(net, "mse")
    trainer = pg.Trainer(pg.export_training_graph(net, "mse", "sgd", lora="codes"), threads=1)
    x = random.standard_normal((5, 40), np.float32)
    trainer.step({"x": x, "target": np.zeros((5, 30))}, 1)
    a, b = (trainer.state()[f"codes.lora_{letter}"] for letter in "AB")
    plain = x @ (table[codes] * scale)
    np.testing.assert_allclose(b, -2 * (2 * plain / plain.size).T @ x @ a.T, atol=1e-4)
    np.testing.assert_allclose(
        run_model(trainer.inference_model(), {"x": x})["y"], plain + 2 * x @ a.T @ b.T, atol=1e-3
    )
