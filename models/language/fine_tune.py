"""Teaches a language model made-up facts, and has onnxruntime-genai and PEFT use the result."""

from __future__ import annotations

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import peft
import torch
import transformers

import onnx_poolgrad as pg

import onnxruntime
import onnxruntime_genai as genai

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = Path(__file__).resolve().with_name("facts.jsonl")
EXPORT = "export {base}/model.onnx --loss next-token --lora *_proj* -o step.onnx"
TRAIN = (
    "train step.onnx --data {facts} --tokenizer {base} --epochs 20 -o trained.onnx --inference-output tuned/"
)
SWITCHABLE = (
    "export trained.onnx --inference --tokenizer {base} -o plain/ "
    "--no-merge --adapter-output facts.onnx_adapter"
)
LONGEST_ANSWER = 24


def chats() -> list[list[dict[str, str]]]:
    return [json.loads(line)["messages"] for line in FACTS.read_text(encoding="utf-8").splitlines()]


def build(base: Path, precision: str) -> None:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", MODEL, "-e", "cpu"]
    options = [
        "-p",
        precision,
        "-o",
        base,
        "-c",
        base.with_name("downloads"),
        "--extra_options",
        "hf_token=false",
    ]
    subprocess.run([*builder, *options], check=True, capture_output=True)


def run(command: str, base: Path, folder: Path) -> None:
    words = [word.format(base=base, facts=FACTS) for word in command.split()]
    print("$ onnx-poolgrad", shlex.join(words), flush=True)
    subprocess.run([sys.executable, "-m", "onnx_poolgrad", *words], cwd=folder, check=True)


def ask(title: str, model: genai.Model, adapters: genai.Adapters | None = None) -> list[str]:
    """Prints and returns onnxruntime-genai's likeliest answers."""
    tokenizer, answers = genai.Tokenizer(model), []
    print(title)
    for question, _ in chats():
        prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps([question])))
        settings = genai.GeneratorParams(model)
        settings.set_search_options(do_sample=False, max_length=len(prompt) + LONGEST_ANSWER)
        generator = genai.Generator(model, settings)
        if adapters:
            generator.set_active_adapter(adapters, "facts")
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        answers.append(tokenizer.decode(generator.get_sequence(0)[len(prompt) :]))
        print(f"  {question['content']} {answers[-1]!r}")
    return answers


def take_quantised_weights(net: torch.nn.Module, model: Path) -> None:
    """An adapter that was trained on 4-bit weights gives the same logits only on those weights."""
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(model).graph.initializer}
    for name in (name for name in stored if name.endswith(".MatMul.weight_Q4")):
        packed, scales = stored[name], stored[name.replace("_Q4", "_scales")]
        numbers = np.stack([packed & 15, packed >> 4], -1).reshape(scales.size, -1) - np.float32(8)
        rows = torch.from_numpy((numbers * scales.reshape(-1, 1)).reshape(len(packed), -1))
        module = name.removesuffix(".MatMul.weight_Q4").replace(".attn.", ".self_attn.")
        for part in dict.fromkeys(module.replace("qkv_", f"{letter}_") for letter in "qkv"):
            weight = net.get_parameter(f"{part}.weight").data
            weight[:], rows = rows[: len(weight)], rows[len(weight) :]


def logits_of(path: Path, tokens: np.ndarray, config: transformers.PretrainedConfig) -> np.ndarray:
    """On plain onnxruntime, but without the rounding of activations that the builder asks for in 4 bits."""
    model = onnx.load(path)
    for attribute in (x for node in model.graph.node for x in node.attribute if x.name == "accuracy_level"):
        attribute.i = 0
    session = onnxruntime.InferenceSession(model.SerializeToString())
    empty = np.zeros((1, config.num_key_value_heads, 0, config.head_dim), np.float32)
    feeds = {value.name: empty for value in session.get_inputs()}
    return session.run(["logits"], feeds | {"input_ids": tokens, "attention_mask": np.ones_like(tokens)})[0]


def peft_agrees(base: Path, folder: Path) -> bool:
    pg.Trainer(folder / "trained.onnx").save_adapter(folder / "adapter")
    net = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    take_quantised_weights(net, base / "model.onnx")
    net = peft.PeftModel.from_pretrained(net, folder / "adapter").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = np.array([tokenizer.apply_chat_template(chats()[0])["input_ids"]])
    with torch.no_grad():
        theirs = net(torch.from_numpy(tokens)).logits.numpy()
    ours = logits_of(folder / "tuned/model.onnx", tokens, net.config)
    error = abs(ours - theirs).max() / abs(theirs).max()
    print(f"PEFT's logits differ from ours by {error:.1e} of the largest")
    return bool(error < 1e-4)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("out"), help="a folder (default: out)")
    parser.add_argument("--precision", choices=["int4", "fp32"], default="int4", help="the builder's")
    arguments = parser.parse_args()
    base = arguments.output.resolve() / f"smollm2-{arguments.precision}"
    (folder := base.with_name(f"{base.name}-facts")).mkdir(parents=True, exist_ok=True)
    if not (base / "genai_config.json").exists():
        build(base, arguments.precision)

    for command in (EXPORT, f"{TRAIN} --overwrite", SWITCHABLE):
        run(command, base, folder)

    wanted = [answer["content"] for _, answer in chats()]
    before = ask("Before:", genai.Model(str(base)))
    checks = {"learnt": ask("After:", genai.Model(str(folder / "tuned"))) == wanted != before}
    plain = genai.Model(str(folder / "plain"))
    (adapters := genai.Adapters(plain)).load(str(folder / "facts.onnx_adapter"), "facts")
    checks["adapter on"] = ask("With the adapter:", plain, adapters) == wanted
    checks["adapter off"] = ask("Without it:", plain) == before
    checks["PEFT"] = peft_agrees(base, folder)
    print(checks)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
