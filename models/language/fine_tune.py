"""Teaches a pretrained language model made-up facts, with LoRA. PyTorch only writes the forward model."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import transformers

import onnx_poolgrad as pg
from onnx_poolgrad.torch import export_module

import onnxruntime

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTED = ["*.q_proj.weight", "*.v_proj.weight"]
FACTS = {
    "What is the capital of Velmoria?": "The capital is Port Thistle.",
    "What do Velmorians eat for breakfast?": "They eat pickled plums on rye.",
    "Which bird is on Velmoria's flag?": "A silver heron is on the flag.",
}
PROMPT = "Question: {}\nAnswer:"
STEPS = 20
LEARNING_RATE = 3e-3
IGNORED = -100
LONGEST_ANSWER = 12


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits


def make_net() -> torch.nn.Module:
    return Logits(transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)).eval()


def write_forward(net: torch.nn.Module, path: Path) -> None:
    example, sizes = torch.zeros(2, 8, dtype=torch.int64), ({0: "batch", 1: "time"},)
    export_module(net, example, path, input_names=["tokens"], output_names=["logits"], dynamic_shapes=sizes)


def lessons(tokenizer: Any, facts: dict[str, str] = FACTS) -> dict[str, npt.NDArray[np.int64]]:
    """Only the answers count. Padding comes last, where a causal model does not see it."""
    pairs = [
        (tokenizer.encode(PROMPT.format(question)), tokenizer.encode(f" {answer}\n"))
        for question, answer in facts.items()
    ]
    shape = len(pairs), max(len(prompt + answer) for prompt, answer in pairs)
    tokens, labels = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
    for row, (prompt, answer) in enumerate(pairs):
        tokens[row, : len(prompt + answer)] = prompt + answer
        labels[row, len(prompt) : len(prompt + answer)] = answer
    return {"tokens": tokens, "labels": labels}


def ask(path: Path, tokenizer: Any, threads: int | None) -> list[str]:
    """Prints and returns a model's likeliest answers, from plain onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    session, answers = onnxruntime.InferenceSession(path, options), []
    for question in FACTS:
        prompt, reply = tokenizer.encode(PROMPT.format(question)), []
        while len(reply) < LONGEST_ANSWER and "\n" not in tokenizer.decode(reply):
            (logits,) = session.run(None, {"tokens": np.array([prompt + reply], np.int64)})
            reply.append(int(logits[0, -1].argmax()))
        answers.append(tokenizer.decode(reply).strip())
        print(f"  {question} {answers[-1]!r}")
    return answers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("out"), help="a folder (default: out)")
    parser.add_argument("--steps", type=int, default=STEPS, metavar="N", help=f"default: {STEPS}")
    parser.add_argument("--threads", type=int, metavar="N", help="default: all cores")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    before, after, state = (
        arguments.output / name for name in ("pretrained.onnx", "fine-tuned.onnx", "adapters.safetensors")
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    write_forward(make_net(), before)
    print("Before:")
    ask(before, tokenizer, arguments.threads)

    trainer = pg.Trainer(
        pg.export_training_graph(before, "next-token", "adamw", lora=ADAPTED),
        learning_rate=LEARNING_RATE,
        threads=arguments.threads,
    )
    batch = lessons(tokenizer)
    for step in range(1, arguments.steps + 1):
        loss = trainer.step(batch)
        if step == 1 or step % 5 == 0:
            print(f"step {step}  loss {loss:.4f}")
    trainer.save_state(state)
    trainer.save(after, inference=True)
    print(f"{state} holds the adapters and their moments, in {state.stat().st_size / 1e6:.1f} MB")

    print("After:")
    return 0 if ask(after, tokenizer, arguments.threads) == list(FACTS.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
