"""Times a LoRA step on all projections of a language model in 4 bits, beside PEFT at its best.

The first half of each row's tokens does not count for the loss. Memory is that of the whole process.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.environments import AVX2_CAP
from benchmarks.language.workers import RANK
from benchmarks.step import report
from benchmarks.step.racing import ROOT, Worker, best_of_pytorch, first_results, has_bfloat16
from benchmarks.step.workers import OURS, STEP, Contender

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL, LARGE = "SmolLM2-135M", "random-1.2B"
_LARGE_SIZES = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def write_models(folder: Path) -> None:
    """Kept from run to run."""
    source, built = folder / "source", folder / "int4"
    if (built / "genai_config.json").exists():
        return
    if folder.name == SMALL:
        net = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
    else:
        torch.manual_seed(0)
        settings = transformers.LlamaConfig(**_LARGE_SIZES)
        net = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
    net.save_pretrained(source)
    del net
    transformers.AutoTokenizer.from_pretrained(PRETRAINED).save_pretrained(source)
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    places = ["-i", source, "-o", built, "-c", folder / "cache", "--extra_options", "hf_token=false"]
    subprocess.run([*builder, *places], check=True, capture_output=True)


def write_step(folder: Path, options: argparse.Namespace) -> None:
    flags = ["--loss=next-token", "--lora=*_proj*", f"--lora-rank={RANK}", "--precision=mixed"]
    flags += ["--recompute"] if folder.name == LARGE else []
    command = [sys.executable, "-m", "onnx_poolgrad", "export", folder / "int4/model.onnx"]
    subprocess.run([*command, *flags, "-o", folder / "step.onnx"], check=True, stdout=subprocess.DEVNULL)
    tokens = np.random.default_rng(0).integers(40_000, size=(options.batch, options.tokens))
    labels = np.where(np.arange(options.tokens) < options.tokens // 2, -100, tokens)
    np.savez(folder / "batch.npz", input_ids=tokens, labels=labels)


def measure(folder: Path, threads: int, options: argparse.Namespace) -> report.Result:
    settings = AVX2_CAP if options.avx2 else {}
    ours = Contender(OURS, str(folder), STEP, options.batch, threads, module="benchmarks.language.workers")
    own = Worker(replace(ours, is_mixed=True), settings)
    first_results([own])
    # Where the CPU has bfloat16, PEFT is faster in it.
    peer = best_of_pytorch(replace(ours, is_mixed=has_bfloat16(options.avx2)), False, settings)
    # PEFT has the weights as they were before rounding.
    if not np.isclose(own.first_result, peer.first_result, rtol=0.05):
        sys.exit(f"{folder.name}: the first losses disagree: {own.first_result} and {peer.first_result}")
    for _ in range(options.rounds):
        own.take_turn()
        peer.take_turn()
    return report.Result(
        folder.name, "", threads, own.seconds(), peer.seconds(), 0, own.finish(), peer.finish()
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language", description=__doc__)
    parser.add_argument(
        "--nets", nargs="+", choices=[SMALL, LARGE], default=[SMALL], help=f"{LARGE} recomputes"
    )
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], metavar="N")
    parser.add_argument("--tokens", type=int, default=512, metavar="N", help="in each row (default: 512)")
    parser.add_argument("--batch", type=int, default=1, metavar="N", help="rows (default: 1)")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender (default: 5)")
    parser.add_argument("--avx2", action="store_true", help="cap both sides to AVX2")
    parser.add_argument(
        "--cache", type=Path, default=ROOT / ".cache/language", help="where the models are kept"
    )
    options = parser.parse_args()
    for name in options.nets:
        write_models(folder := options.cache.absolute() / name)
        write_step(folder, options)
        for threads in options.threads:
            result = measure(folder, threads, options)
            print(
                f"{name}, {threads} thread(s): {result.seconds:.2f} s in {result.megabytes:.0f} MB; "
                f"PEFT {result.peer_seconds:.2f} s in {result.peer_megabytes:.0f} MB; "
                f"{result.speed:.2f} times its speed in {result.memory:.2f} of its memory",
                flush=True,
            )


if __name__ == "__main__":
    main()
