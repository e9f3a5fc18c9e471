"""Writes an inference model into a folder that onnxruntime-genai opens, beside its tokenizer."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import FileError, UsageError, warn
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.io import safe_writing
from onnx_poolgrad.io.files import AnyPath, as_path, is_same_file, read_config, reading, visible_entries
from onnx_poolgrad.io.models import save_model

GENAI_CONFIG = "genai_config.json"
MODEL_FILE = "model.onnx"

_LARGEST_COPIED = 2**26
_WEIGHTS = (".bin", ".data", ".gguf", ".h5", ".msgpack", ".onnx", ".ort", ".pt", ".pth", ".safetensors")
_TRAINING_DATA = (".csv", ".jsonl", ".npz", ".parquet", ".tsv")
_FIRST_KEY = "past_key_values.0.key"


def check_folder(folder: AnyPath, tokenizer: AnyPath) -> None:
    """Fails now if `save_folder` is sure to fail later. `tokenizer` is a folder, or a file in it."""
    source = _folder_of(tokenizer)
    if is_same_file(folder, source):
        raise UsageError(
            f"cannot write into {folder}: it holds the original model's files; name another folder"
        )
    target = safe_writing.check_folder_writable(folder, [MODEL_FILE, *(x.name for x in _small_files(source))])
    for original in visible_entries(source):
        safe_writing.refuse_overwriting([target / MODEL_FILE], original, "the original model")
    config = read_config(source / GENAI_CONFIG)
    if config and not isinstance(_entry(_entry(config, "model"), "decoder"), dict):
        raise FileError(f"{source / GENAI_CONFIG} describes no decoder")


def save_folder(model: ir.Model, folder: AnyPath, tokenizer: AnyPath) -> None:
    """The model, and the small files that lie beside the tokenizer. Other files in `folder` stay."""
    check_folder(folder, tokenizer)
    source, target = _folder_of(tokenizer), as_path(folder)
    config = read_config(source / GENAI_CONFIG) or _new_config(model, source)
    with safe_writing.staged_folder(folder) as staging:
        for original in _small_files(source):
            with reading(original) as file:
                data = file.read()
            (staging / original.name).write_bytes(data)
        if config:
            config["model"]["decoder"]["filename"] = MODEL_FILE
            (staging / GENAI_CONFIG).write_text(json.dumps(config, indent=4), "utf-8")
        # An older model and its data give way in one step only where they lie.
        save_model(model, (target if target.is_dir() else staging) / MODEL_FILE)


def _entry(config: Any, key: str) -> Any:
    return config.get(key) if isinstance(config, dict) else None


def _folder_of(tokenizer: AnyPath) -> Path:
    path = as_path(tokenizer)
    return path.parent if path.is_file() else path


def _small_files(source: Path) -> list[Path]:
    def is_wanted(path: Path) -> bool:
        is_weights = (
            path.suffix.lower() in _WEIGHTS or ".onnx" in path.name.lower() or "adapter_" in path.name
        )
        is_other = is_weights or path.suffix.lower() in _TRAINING_DATA
        return path.is_file() and not is_other and path.stat().st_size <= _LARGEST_COPIED

    return list(filter(is_wanted, visible_entries(source)))


def _new_config(model: ir.Model, source: Path) -> dict[str, Any]:
    """For a folder from Optimum or transformers, which has a config.json instead."""
    inputs = {name_of(value): value for value in model.graph.inputs if not value.is_initializer()}
    given = read_config(source / "config.json") | read_config(source / "generation_config.json")
    caches = [name for name in inputs if name.startswith("past_key_values.")]
    others = [name for name in inputs if name not in caches]
    length = given.get("max_position_embeddings", given.get("n_positions"))
    if _FIRST_KEY not in inputs or not set(others) <= {"input_ids", "attention_mask", "position_ids"}:
        warn(
            "onnxruntime-genai will not open the folder: it needs a decoder that has caches and is not merged"
        )
        return {}
    _, heads, _, size = dims_of(inputs[_FIRST_KEY])
    if not isinstance(size, int):
        size = given.get("head_dim") or given.get("hidden_size", 0) // given.get("num_attention_heads", 1)
    if not length or not size or (ends := given.get("eos_token_id")) is None:
        warn(
            f"onnxruntime-genai will not open the folder: {source} has no {GENAI_CONFIG} or whole config.json"
        )
        return {}
    end = ends[0] if isinstance(ends, list) else ends
    decoder = {
        "head_size": size,
        "num_hidden_layers": len(caches) // 2,
        "num_key_value_heads": heads,
        "inputs": {name: name for name in others}
        | {f"past_{x}_names": f"past_key_values.%d.{x}" for x in ("key", "value")},
        "outputs": {"logits": "logits"} | {f"present_{x}_names": f"present.%d.{x}" for x in ("key", "value")},
    }
    tokens = {
        f"{x}_token_id": end if (found := given.get(f"{x}_token_id")) is None else found
        for x in ("bos", "eos", "pad")
    }
    sizes = {"context_length": length, "vocab_size": given.get("vocab_size", 0)}
    return {
        "model": {"type": "decoder", **tokens, **sizes, "decoder": decoder},
        "search": {"max_length": length, "past_present_share_buffer": False},
    }
