"""Language models as their exporters write them, against transformers and PEFT."""

import os
from pathlib import Path

import numpy as np
import onnx
import peft
import pytest
import safetensors.numpy

from models.decoders.nets import WINDOW
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.probing.decoders import first_feeds
from tests.support.decoders import (
    FILES,
    LEFT,
    MASK,
    RATE,
    RIGHT,
    TOKENS,
    UNMASKED,
    adapted,
    generated,
    judge,
    left_padded,
    load,
    net_of,
    unpack,
)
from tests.support.gradients import assert_gradients_match
from tests.support.sessions import run_model

FOLDER = Path(os.environ.get("DECODER_FILES", FILES))
"""The slow check makes more forms."""
HALVES = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
NAMES = sorted(path.name.removesuffix(".onnx.xz") for path in FOLDER.glob("*.onnx.xz"))


def saved(trainer, folder):
    trainer.save_adapter(folder)
    return safetensors.numpy.load_file(folder / "adapter_model.safetensors")


def assert_trains_as_peft(trainer, net, folder, tolerance=1e-4):
    """Returns PEFT's logits."""
    state, before = trainer.state(), saved(trainer, folder)
    net = peft.PeftModel.from_pretrained(net, folder, is_trainable=True)
    result = judge(net)
    result.loss.backward()
    truth = {n.replace(".default", ""): x.grad.numpy() for n, x in net.named_parameters() if x.requires_grad}
    assert truth.keys() == before.keys()
    # Where several adapters share a module, the zeros between their blocks are no weights of ours.
    truth = {name: gradient * (before[name] != 0) for name, gradient in truth.items()}
    for batch in (RIGHT, LEFT, UNMASKED):
        assert trainer.step(batch) == pytest.approx(result.loss.item(), rel=tolerance)
        moved = {name: (before[name] - array) / RATE for name, array in saved(trainer, folder).items()}
        assert_gradients_match(moved, truth, tolerance * 3)
        trainer.load_state(state)
    return result.logits.detach().numpy()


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
