"""Tiny language models as onnxruntime-genai's builder and Optimum write them, and PyTorch as their judge."""

import lzma
import re
import shutil

import numpy as np
import onnx
import onnxruntime_genai
import peft
import pytest
import safetensors.numpy
import torch

import onnx_poolgrad as pg
from models.decoders.nets import WORDS, make_net
from tests.support.corpus import ROOT
from tests.support.gradients import assert_gradients_match
from tests.support.sessions import run_model

FILES = ROOT / "models" / "decoders"
RATE = 64
LENGTHS = (9, 5, 7)
TOKENS = np.random.default_rng(0).integers(WORDS, size=(len(LENGTHS), max(LENGTHS)))
MASK = np.int64(np.arange(max(LENGTHS)) < np.c_[list(LENGTHS)])
RIGHT = {"input_ids": TOKENS, "attention_mask": MASK, "labels": TOKENS}
UNMASKED = {"input_ids": TOKENS, "labels": np.where(MASK, TOKENS, -100)}


def left_padded(array):
    return np.stack([np.roll(row, max(LENGTHS) - n, 0) for row, n in zip(array, LENGTHS, strict=True)])


LEFT = {name: left_padded(array) for name, array in RIGHT.items()}


def load(name, folder=FILES):
    return onnx.load_from_string(lzma.decompress((folder / f"{name}.onnx.xz").read_bytes()))


def unpack(name, folder, source=FILES):
    """The model's folder, with the builder's config if it has one. Returns the model's path."""
    folder.mkdir(exist_ok=True)
    onnx.save(load(name, source), folder / "model.onnx")
    if (source / f"{name}.json").exists():
        shutil.copy(source / f"{name}.json", folder / "genai_config.json")
    return folder / "model.onnx"


def generated(folder, adapter=None, prompt=6):
    """onnxruntime-genai's logits for the first row, from the prompt's last token on."""
    config = onnxruntime_genai.Config(str(folder))
    config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}')
    model = onnxruntime_genai.Model(config)
    generator, rows = onnxruntime_genai.Generator(model, onnxruntime_genai.GeneratorParams(model)), []
    if adapter is not None:
        adapters = onnxruntime_genai.Adapters(model)
        adapters.load(str(adapter), "tuned")
        generator.set_active_adapter(adapters, "tuned")
    for tokens in (TOKENS[0, :prompt], *TOKENS[0, prompt:, None]):
        generator.append_tokens(tokens.astype(np.int32))
        rows.append(np.array(generator.get_logits()).ravel())
    return np.stack(rows)


def net_of(name, model):
    """With the weights that the file's quantised products hold, as onnxruntime reads them."""
    net = make_net(name.partition("-")[0])
    if name.startswith("gemma") and "builder" in name:  # It rounds this factor.
        net.model.embed_tokens.embed_scale.round_(decimals=2)
    is_tied = any(node.op_type == "GatherBlockQuantized" for node in model.graph.node)
    for node in (node for node in model.graph.node if node.op_type in ("MatMulBnb4", "MatMulNBits")):
        path = re.sub(
            r"\.attn\.(?=\w+_proj)", ".self_attn.", node.name.strip("/").rpartition("/")[0].replace("/", ".")
        )
        names = [path.replace("qkv", x) for x in "qkv"] if "qkv" in path else [path]
        layers = list(map(net.get_submodule, names))
        pieces = torch.tensor(_dequantised(node, model)).split([len(layer.weight) for layer in layers])
        for layer, piece in zip(layers, pieces, strict=True):
            if not is_tied:
                layer.weight = torch.nn.Parameter(piece)
            layer.weight.data = piece
    return net


def _dequantised(node, model):
    depth = next(attribute.i for attribute in node.attribute if attribute.name == "K")
    stored = [tensor for tensor in model.graph.initializer if tensor.name in node.input]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(
        kind := next(x for x in stored if x.name == node.input[2]).data_type
    )
    ends = (
        [onnx.helper.make_tensor_value_info(name, kind, None)] for name in (node.input[0], node.output[0])
    )
    graph = onnx.helper.make_graph([node], "product", *ends, stored)
    product = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    (weight,) = run_model(product, {node.input[0]: np.eye(depth, dtype=dtype)}, library=False).values()
    return np.float32(weight.T)


def judge(net):
    """transformers' logits and loss on the padded batch."""
    batch = {name: torch.tensor(array) for name, array in (RIGHT | UNMASKED).items()}
    return net(**batch, use_cache=False)


def adapted(model, lora="*_proj*", **options):
    """A trainer whose adapters change the net. Each step takes RATE times the gradients from them."""
    step = pg.export_training_graph(
        model, "next-token", "sgd", learning_rate=RATE, lora=lora, lora_rank=2, lora_alpha=3, **options
    )
    trainer, random = pg.Trainer(step, threads=1), np.random.default_rng(1)
    trainer.load_state(
        {
            name: (random.normal(size=array.shape) / 8).astype(array.dtype)
            for name, array in trainer.state().items()
            if name.endswith(".lora_B")
        }
    )
    return trainer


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
