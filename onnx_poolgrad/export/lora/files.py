"""Writes the adapters alone: as PEFT saves them, or in onnxruntime's format."""

from __future__ import annotations

import collections
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import safetensors.numpy

from onnx_poolgrad.errors import FileError, ModelError, UnsupportedError, some_names
from onnx_poolgrad.export.lora import A_SUFFIX, B_SUFFIX, Lora
from onnx_poolgrad.export.lora.merging import adapter_tensors
from onnx_poolgrad.export.lora.source_modules import Slot
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.format.roles import Roles, shipped_tensor
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.inference.forward_record import ORIGINAL_KEY
from onnx_poolgrad.io import safe_writing
from onnx_poolgrad.io.files import AnyPath, as_path
from onnx_poolgrad.runtime.opening import to_buffer

_PEFT_KEY = "onnx_poolgrad.peft"
_RUNTIME_SUFFIX = ".onnx_adapter"
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def note_slots(model: ir.Model, lora: Lora, slots: Mapping[str, Sequence[Slot]] | str) -> None:
    """Where PEFT has each adapter, or why that is not known."""
    note = {"r": int(lora.rank), "lora_alpha": float(lora.alpha), "lora_dropout": float(lora.dropout)}
    model.metadata_props[_PEFT_KEY] = json.dumps({"config": note, "slots": slots}, separators=(",", ":"))


def adapter_paths(path: AnyPath) -> list[Path]:
    """The files that `save_adapter` writes."""
    given = as_path(path)
    return [given] if _is_for_onnxruntime(path) else [given / _WEIGHTS, given / _CONFIG]


def check_adapter(step: ir.Model, path: AnyPath) -> None:
    """Fails now if `save_adapter` is sure to fail later."""
    adapter_tensors(step.graph)
    if _is_for_onnxruntime(path):
        safe_writing.check_writable(path)
    else:
        _read_slots(step)
        safe_writing.check_folder_writable(path, (_CONFIG, _WEIGHTS))


def save_adapter(step: ir.Model, path: AnyPath) -> None:
    """A PEFT folder, or a file that ends in .onnx_adapter for the inference model with unmerged adapters."""
    check_adapter(step, path)
    names = map(name_of, adapter_tensors(step.graph))
    arrays = {
        name: np.ascontiguousarray(tensor.numpy())
        for name in names
        if (tensor := shipped_tensor(step.graph, name))
    }
    if _is_for_onnxruntime(path):
        _save_for_onnxruntime(arrays, path)
        return
    config, tensors = _as_peft(step, arrays)
    contents = {
        _CONFIG: json.dumps(config, indent=2).encode(),
        _WEIGHTS: safetensors.numpy.save(tensors, {"format": "pt"}),
    }
    with safe_writing.staged_folder(path) as staging:
        for name, data in contents.items():
            (staging / name).write_bytes(data)


def _is_for_onnxruntime(path: AnyPath) -> bool:
    return as_path(path).name.lower().endswith(_RUNTIME_SUFFIX)


def _save_for_onnxruntime(arrays: Mapping[str, Array], path: AnyPath) -> None:
    adapter, buffers = onnxruntime.AdapterFormat(), {name: to_buffer(array) for name, array in arrays.items()}
    adapter.set_parameters(buffers)
    with safe_writing.atomic_write(path) as file, tempfile.TemporaryDirectory() as folder:
        try:
            adapter.export_adapter(written := str(Path(folder, "adapter")))
        except RuntimeError as fault:
            raise FileError(f"cannot write {path}: {fault}") from fault
        file.write(Path(written).read_bytes())


def _read_slots(step: ir.Model) -> tuple[dict[str, Any], dict[str, list[Slot]]]:
    way_out = f"; save a file that ends in {_RUNTIME_SUFFIX}, or the inference model"
    if _PEFT_KEY not in step.metadata_props:
        raise ModelError(
            f"the step graph does not note its adapters' modules, so export it again for PEFT{way_out}"
        )
    roles = Roles(step.graph)
    if others := [
        name for name in (*roles.trained, *roles.statistics) if not name.endswith((A_SUFFIX, B_SUFFIX))
    ]:
        raise UnsupportedError(
            f"training also changes {some_names(others)}, which a PEFT adapter would lack{way_out}"
        )
    with json_entry(step.metadata_props, _PEFT_KEY) as note:
        if isinstance(note["slots"], str):
            raise UnsupportedError(f"cannot write a PEFT adapter, as {note['slots']}{way_out}")
        return dict(note["config"]), {
            name: [Slot(*x) for x in slots] for name, slots in note["slots"].items()
        }


def _as_peft(step: ir.Model, arrays: Mapping[str, Array]) -> tuple[dict[str, Any], dict[str, Array]]:
    """Several adapters in one module become one, whose rank is the sum of theirs."""
    config, slots = _read_slots(step)
    by_module = collections.defaultdict(list)
    for name, slot in ((name, slot) for name, own in slots.items() for slot in own):
        a, rows = (arrays[name + suffix].astype(np.float32, copy=False) for suffix in (A_SUFFIX, B_SUFFIX))
        b = np.zeros((slot.outputs, *rows.shape[1:]), np.float32)
        b[slot.offset : slot.offset + slot.stop - slot.start] = rows[slot.start : slot.stop]
        by_module[slot.module, slot.kind].append((b.T, a.T) if slot.is_transposed else (a, b))
    tensors, ranks = {}, dict[str, int]()
    for (module, kind), factors in by_module.items():
        for axis, letter in enumerate("AB"):
            key = f"lora_embedding_{letter}" if kind == "Embedding" else f"lora_{letter}.weight"
            joined = np.concatenate([pair[axis] for pair in factors], axis)
            tensors[f"base_model.model.{module}.{key}"] = np.ascontiguousarray(joined)
        ranks |= {module: len(factors)} if len(factors) > 1 else {}
    alpha = config["lora_alpha"] = int(x) if (x := config["lora_alpha"]) % 1 == 0 else x
    with json_entry(step.metadata_props, ORIGINAL_KEY) as original:
        inputs = original.get("inputs")
        is_causal = inputs and not any(name.startswith(("decoder_", "encoder_")) for name in inputs)
    return config | {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if is_causal else None,
        "target_modules": [module for module, _ in by_module],
        "rank_pattern": {module: count * config["r"] for module, count in ranks.items()},
        "alpha_pattern": {module: count * alpha for module, count in ranks.items()},
        "fan_in_fan_out": any(kind == "Conv1D" for _, kind in by_module),
        "inference_mode": True,
    }, tensors
