"""A language model's folders and adapters, and its answers."""

import itertools
import shlex

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

import onnx_poolgrad as pg
from models.decoders.nets import make_net
from onnx_poolgrad.cli import main
from onnx_poolgrad.cli.predict.generation import _Decoder
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.io.preparation import prepare
from onnx_poolgrad.runtime.placement import Placement
from tests.support import decoders
from tests.support.chats import write_chat_examples

TRAIN = "train step.onnx --data chats.jsonl --tokenizer smollm2 --threads 1 -o trained.onnx"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_chat_examples(tmp_path)
    step = pg.export_training_graph("smollm2/model.onnx", "next-token", lora=["up_proj"], check=False)
    onnx.save(step, "step.onnx")
    return tmp_path


def run(command):
    return main(shlex.split(command))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_train_and_export_write_the_same_folder_and_adapter(folder):
    assert run(f"{TRAIN} --inference-output tuned/ --no-merge --adapter-output a.onnx_adapter") == 0
    export = "export trained.onnx --inference --tokenizer smollm2 --no-merge"
    assert run(f"{export} -o again --adapter-output b.onnx_adapter") == 0
    assert contents(folder / "tuned") == contents(folder / "again")
    assert contents(folder / "tuned").keys() == contents(folder / "smollm2").keys()
    assert (folder / "a.onnx_adapter").read_bytes() == (folder / "b.onnx_adapter").read_bytes()
    assert len(onnx.load("tuned/model.onnx").graph.input) == 3


def test_another_runs_model_and_adapter_are_kept_but_not_those_it_goes_on_from(folder):
    flags = "--inference-output tuned/ --adapter-output a.onnx_adapter"
    assert run(f"{TRAIN} {flags}") == run(f"{TRAIN.replace('step.onnx', 'trained.onnx')} {flags}") == 0
    assert not list(folder.rglob("*earlier*"))
    before = [(folder / name).read_bytes() for name in ("a.onnx_adapter", "tuned/model.onnx")]
    assert run(f"{TRAIN} {flags} -o other.onnx") == 0
    assert [path.read_bytes() for path in sorted(folder.rglob("*earlier*"))] == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--inference-output smollm2", "original model"),
        ("--inference-output chats.jsonl/", "it is a file"),
        ("--inference-output no/tuned/", "does not exist"),
        ("--inference-output tuned/ --adapter-output tuned", "the same file"),
        ("--adapter-output step.onnx", "it is a file"),
        ("--log smollm2/tokenizer.json", "it holds the data"),
        ("--no-merge", "--inference-output"),
        ("--patience 2", "needs --held-out"),
    ],
)
def test_a_bad_output_is_refused_before_training(folder, capsys, flags, cause):
    before = contents(folder)
    assert run(f"{TRAIN} {flags}") == 2
    out, err = capsys.readouterr()
    assert (out, cause in err, contents(folder)) == ("", True, before)


def test_a_peft_folder_from_a_model_with_caches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    decoders.unpack("llama-builder", tmp_path / "base")
    np.savez("data.npz", **decoders.RIGHT)
    export = "export base/model.onnx --loss next-token --lora *q_proj* --lora-dropout 0.1 --no-check"
    assert run(f"{export} -o step.onnx") == 0
    train = "train step.onnx --data data.npz --tokenizer base --threads 1 -o trained.onnx"
    assert run(f"{train} --inference-output tuned/ --adapter-output adapter") == 0
    assert '"lora_dropout": 0.1' in (tmp_path / "adapter/adapter_config.json").read_text()
    assert all(x.any() for x in safetensors.numpy.load_file("adapter/adapter_model.safetensors").values())
    assert (tmp_path / "tuned/genai_config.json").exists()


@pytest.mark.parametrize(
    "name", ["llama-builder", "qwen3-builder-int4-webgpu", "gemma3_text-optimum", "gpt2-optimum-merged"]
)
def test_answers_with_caches_are_pytorchs(name):
    prepare(model := load_model(decoders.load(name)))
    net, tokens = make_net(name.split("-")[0]), decoders.TOKENS[0, :4].tolist()
    found = list(itertools.islice(_Decoder(model, Placement(1)).after(tokens), 8))
    with torch.no_grad():
        logits = net(torch.tensor([tokens + found])).logits
    assert found == logits[0, 3:-1].argmax(1).tolist()


def test_no_answer_to_a_token_beyond_a_quantised_table():
    prepare(model := load_model(decoders.load("llama-builder-int4")))
    with pytest.raises(pg.PoolGradError, match="indices_do_not_fit"):
        next(_Decoder(model, Placement(1)).after([1, 10**6]))
