"""Exports the tiny language models with onnxruntime-genai's builder and with Optimum."""

from __future__ import annotations

import argparse
import json
import lzma
import tempfile
from pathlib import Path

import onnx
import tokenizers
import transformers
from nets import WORDS, make_net

EXACT, TABLE_TOO = "accuracy_level=1", "op_types_to_quantize=MatMul/Gather"
# The family, and then the builder's precision, provider and extra options.
BUILT = {
    "llama-builder": "llama fp32 cpu",
    "llama-builder-int4": f"llama int4 cpu {EXACT} {TABLE_TOO}",
    "qwen3-builder": "qwen3 fp32 cpu fuse_qkv=false",
    "qwen3-builder-int4-webgpu": f"qwen3 int4 webgpu {EXACT} use_webgpu_fp32=true {TABLE_TOO}",
    "gemma3_text-builder-int4": f"gemma3_text int4 cpu {EXACT}",
    "phi3-builder": "phi3 fp32 cpu",
}
MORE_BUILT = {
    "llama-builder-int8": f"llama int8 cpu {EXACT}",
    "llama-builder-qdq": f"llama int4 cpu {EXACT} use_qdq=true shared_embeddings=false",
    "llama-builder-rtn": f"llama int4 cpu {EXACT} block_size=16 algo_config=rtn is_symmetric=false",
    "llama-builder-k_quant": f"llama int4 cpu {EXACT} block_size=16 algo_config=k_quant {TABLE_TOO}",
    "llama-builder-pruned": "llama fp32 cpu prune_lm_head=true fuse_mlp_gate_up=true",
    "llama-builder-states": "llama fp32 cpu include_hidden_states=true",
    "llama-builder-mha": "llama fp16 cpu",
    "llama-builder-dml": f"llama int4 dml {EXACT}",
    "qwen3-builder-fp16": "qwen3 fp16 cuda",
    "qwen3-builder-packed": "qwen3 fp32 cpu",
    "qwen2-builder-int4": f"qwen2 int4 cpu {EXACT}",
    "gemma2-builder": "gemma2 fp32 cpu",
    "gemma3_text-builder-webgpu": "gemma3_text fp32 webgpu use_webgpu_fp32=true",
    "gemma3_text-builder-bf16": "gemma3_text bf16 cuda",
}
# The family, and Optimum's task.
TRACED = {
    "llama-optimum": "llama text-generation-with-past",
    "qwen3-optimum": "qwen3 text-generation",
    "gemma3_text-optimum": "gemma3_text text-generation-with-past",
    "gpt2-optimum-merged": "gpt2 merged",
}
MORE_TRACED = {
    "llama-optimum-plain": "llama text-generation",
    "qwen3-optimum-past": "qwen3 text-generation-with-past",
    "gemma3_text-optimum-plain": "gemma3_text text-generation",
    "llama-optimum-merged": "llama merged",
    "qwen3-optimum-merged": "qwen3 merged",
    "gpt2-optimum": "gpt2 text-generation-with-past",
    "gpt2-optimum-plain": "gpt2 text-generation",
    "phi3-optimum": "phi3 text-generation-with-past",
    "mistral-optimum": "mistral text-generation-with-past",
}


def save_net(family: str, folder: Path) -> None:
    make_net(family).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(WORDS)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="w2"
    )
    tokenizer.save_pretrained(folder)


def build(source: Path, folder: Path, precision: str, provider: str, *options: str) -> None:
    from onnxruntime_genai.models import builder

    given = None, str(source), str(folder), precision, provider, str(source / "cache")
    parsed = builder.parse_extra_options(*given, ["hf_token=false", *options])
    config = parsed["hf_details"]["hf_config"]
    if config.model_type == "gemma3_text":  # The builder reads its angles by the names of transformers 4.
        config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
        config.rope_parameters = config.rope_parameters["full_attention"]
    builder.create_model(*given, **parsed)


def trace(source: Path, folder: Path, task: str) -> None:
    from optimum.exporters.onnx import main_export
    from optimum.exporters.tasks import TasksManager
    from optimum.onnx import merge_decoders

    if task != "merged":
        main_export(str(source), folder, task, do_validation=False)
        return
    first, later = folder / "first", folder / "later"
    config = transformers.AutoConfig.from_pretrained(source)
    starting = TasksManager.get_exporter_config_constructor(
        "onnx", None, "text-generation", config.model_type, library_name="transformers"
    )
    main_export(
        str(source),
        first,
        "text-generation-with-past",
        do_validation=False,
        custom_onnx_configs={"model": starting(config, use_past=True)},
    )
    trace(source, later, "text-generation-with-past")
    merge_decoders(first / "model.onnx", later / "model.onnx", save_path=folder / "model.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exporter", choices=("builder", "optimum"))
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parent)
    parser.add_argument("--all", action="store_true", help="also the forms that only the slow check uses")
    arguments = parser.parse_args()
    usual, more, write = (
        (BUILT, MORE_BUILT, build) if arguments.exporter == "builder" else (TRACED, MORE_TRACED, trace)
    )
    for name, recipe in (usual | more if arguments.all else usual).items():
        family, *settings = recipe.split()
        with tempfile.TemporaryDirectory() as temporary:
            source, folder = Path(temporary, "source"), Path(temporary, "exported")
            save_net(family, source)
            write(source, folder, *settings)
            packed = lzma.compress(onnx.load(folder / "model.onnx").SerializeToString())
            if arguments.exporter == "builder":
                config = json.loads((folder / "genai_config.json").read_text())
                (arguments.output / f"{name}.json").write_text(json.dumps(config) + "\n")
        (arguments.output / f"{name}.onnx.xz").write_bytes(packed)


if __name__ == "__main__":
    main()
