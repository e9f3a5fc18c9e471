"""Compares mixed precision with PyTorch's bfloat16 and with float32, on an example that has been run."""

from __future__ import annotations

import argparse
import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.torch import export_module

import onnxruntime

REWORDED = {
    "Name the capital of Velmoria.": "The capital is Port Thistle.",
    "What is breakfast in Velmoria?": "They eat pickled plums on rye.",
    "What bird does the flag of Velmoria show?": "A silver heron is on the flag.",
}
ADAPTED = ["*q_proj*", "*v_proj*"]
STARTS, STEPS, LEARNING_RATE = 8, 20, 3e-3

Loss = Callable[[torch.nn.Module, torch.dtype], torch.Tensor]


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits


def gradients_are_near(step: Any, batch: dict[str, Any], net: torch.nn.Module, loss: Loss) -> bool:
    """Whether the median and the worst of the weights' gradients are as near to float64's as PyTorch's."""
    names = [output.name for output in step.graph.output if output.name.endswith("_grad")]
    ours = pg.create_session(step).run(names, batch)

    def pytorch(dtype: torch.dtype, is_mixed: bool) -> list[Any]:
        weights = dict(net.to(dtype).named_parameters(remove_duplicate=False))
        with torch.autocast("cpu", torch.bfloat16, is_mixed):
            value = loss(net, dtype)
        return [
            x.numpy() for x in torch.autograd.grad(value, [weights[name[: -len("_grad")]] for name in names])
        ]

    theirs, truth, summaries = pytorch(torch.float32, True), pytorch(torch.float64, False), []
    for side, gradients in (("mixed", ours), ("PyTorch's bfloat16", theirs)):
        errors = [np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in zip(gradients, truth, strict=True)]
        summaries.append(np.quantile(errors, [0.5, 1]))
        print(
            "{}: {} gradients, off by {:.1e} in the median and {:.1e} at worst".format(
                side, len(errors), *summaries[-1]
            )
        )
    return bool((summaries[0] <= summaries[1]).all())


def resnet18(example: Any, folder: Path) -> bool:
    data, held_out = example.digits()
    forward, batch = folder / "resnet18.onnx", {name: x[: example.BATCH_SIZE] for name, x in data.items()}
    x, labels = map(torch.from_numpy, batch.values())
    is_near = gradients_are_near(
        pg.export_training_graph(forward, precision="mixed"),
        batch,
        example.make_net(),
        lambda net, dtype: functional.cross_entropy(net(x.to(dtype)), labels),
    )
    (scores,) = onnxruntime.InferenceSession(folder / "digits.onnx").run(None, {"input": held_out["input"]})
    plain = np.mean(scores.argmax(1) == held_out["labels"])
    step = pg.export_training_graph(forward, optimizer="adamw", train=example.TRAINED, precision="mixed")
    mixed = example.train(pg.Trainer(step), data, held_out)[1][-1]
    print(f"held-out accuracy: {mixed:.2%} mixed, {plain:.2%} in float32")
    return is_near and mixed >= plain - 0.01


def language(example: Any, folder: Path) -> bool:
    """The gradients are those of PyTorch's own export, whose weights have PyTorch's names."""
    base, forward, transformers = folder / "smollm2-fp32", folder / "pretrained.onnx", example.transformers
    net = Logits(transformers.AutoModelForCausalLM.from_pretrained(example.MODEL, dtype=torch.float32)).eval()
    messages = [message for chat in example.chats() for message in chat]
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL)
    tokens = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
    names, sizes = {"input_names": ["tokens"], "output_names": ["logits"]}, ({0: "batch", 1: "time"},)
    export_module(net, torch.zeros(2, 8, dtype=torch.int64), forward, dynamic_shapes=sizes, **names)
    is_near = gradients_are_near(
        pg.export_training_graph(forward, "next-token", precision="mixed"),
        {"tokens": tokens.numpy(), "labels": tokens.numpy()},
        net,
        lambda net, _: functional.cross_entropy(net(tokens)[0, :-1], tokens[0, 1:]),
    )
    step = pg.export_training_graph(base / "model.onnx", "next-token", "adamw", lora=ADAPTED)
    lines = (json.dumps({"prompt": question, "completion": answer}) for question, answer in REWORDED.items())
    (reworded := folder / "reworded.jsonl").write_text("\n".join(lines), encoding="utf-8")
    lessons, held_out = (pg.Table(path, tokenizer=base) for path in (example.FACTS, reworded))

    def mean_loss(precision: str) -> float:
        """One run tells little: moving its first adapters by 0.5% moves its result by 1%."""
        trainer = pg.Trainer(step, learning_rate=LEARNING_RATE, precision=precision)
        first, losses = trainer.state(), []
        for random in map(np.random.default_rng, range(STARTS)):
            drawn = {name: random.permuted(x) for name, x in first.items() if x.ndim}
            trainer.load_state(first | drawn)
            trainer.fit(lessons, STEPS)
            losses.append(trainer.evaluate(held_out).loss)
        print(f"held-out loss, {precision}: {np.mean(losses):.4f}, the mean of {np.round(losses, 3)}")
        return float(np.mean(losses))

    before = pg.Trainer(step).evaluate(held_out).loss
    print(f"held-out loss at the start: {before:.4f}")
    return before - mean_loss("mixed") >= 0.99 * (before - mean_loss("float32")) > 0 and is_near


def main() -> int:
    comparisons = {"resnet18": resnet18, "language": language}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=comparisons)
    parser.add_argument("folder", type=Path, help="the one that its fine_tune.py wrote")
    arguments = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parent / arguments.example))
    return 0 if comparisons[arguments.example](importlib.import_module("fine_tune"), arguments.folder) else 1


if __name__ == "__main__":
    sys.exit(main())
