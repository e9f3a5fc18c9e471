"""Whole nets train on WebGPU as on the CPU, and only the batch and a few numbers cross between the two."""

import io
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

import onnx_poolgrad as pg

pytestmark = pytest.mark.slow

STEPS = 20
SCALARS = 256
"""Bytes for the labels, the seed, the rates, the loss and the norms."""


class Logits(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, *inputs):
        return self.net(*inputs).logits


def image_net(name):
    import transformers

    if name == "resnet18":
        sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
        config = transformers.ResNetConfig(num_labels=4, **sizes)
    else:
        config = transformers.MobileNetV2Config(num_labels=4, tf_padding=False, classifier_dropout_prob=0.2)
    net = transformers.AutoModelForImageClassification.from_config(config)
    # With their usual first weights, or at 32 pixels, these nets blow rounding errors up within a few steps.
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(module.bias)
        elif isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight, mode="fan_out")
        elif getattr(module, "use_residual", False):
            torch.nn.init.constant_(module.reduce_1x1.normalization.weight, 0.1)
    return Logits(net), [{"input": torch.randn(2, 3, 64, 64)} for _ in range(2)]


def bert(_):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=100, num_labels=4, **sizes)
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    batches = [{"input_ids": torch.randint(1, 100, (2, 12)) * mask, "attention_mask": mask} for _ in range(2)]
    return Logits(transformers.BertForSequenceClassification(config)), batches


NETS = {
    "resnet18": (image_net, {"optimizer": "sgd", "momentum": 0.9, "learning_rate": 2e-5}),
    "mobilenet_v2": (image_net, {"optimizer": "sgd", "momentum": 0.9, "learning_rate": 3e-5}),
    "bert": (bert, {"optimizer": "adamw", "learning_rate": 3e-3, "max_grad_norm": 1.0}),
}


def exported(net, batch):
    """For the CPU, in training mode, and for any batch size."""
    options = {"input_names": list(batch), "dynamic_axes": {name: {0: "batch"} for name in batch}}
    options |= {"training": torch.onnx.TrainingMode.PRESERVE, "do_constant_folding": False, "dynamo": False}
    torch.onnx.export(net.train(), tuple(batch.values()), file := io.BytesIO(), opset_version=17, **options)
    return pg.export_training_graph(onnx.load_from_string(file.getvalue()))


class Watch:
    """Profiles each new session. A profile leaves out the copies of bound tensors, so it counts those too."""

    def __init__(self, monkeypatch, folder):
        self.sessions, self.crossed = [], 0
        opened = ort.InferenceSession.__init__

        def open_profiled(session, model, options, *rest, **named):
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/{len(self.sessions)}"
            opened(session, model, options, *rest, **named)
            self.sessions.append(session)

        monkeypatch.setattr(ort.InferenceSession, "__init__", open_profiled)
        for owner, name, crossing in (
            (ort.IOBinding, "bind_ortvalue_input", lambda given, _: on_host(given[-1])),
            (ort.IOBinding, "bind_ortvalue_output", lambda given, _: on_host(given[-1])),
            (ort.IOBinding, "get_outputs", lambda _, result: sum(map(on_host, result))),
            (ort.IOBinding, "copy_outputs_to_cpu", lambda _, result: sum(array.nbytes for array in result)),
            (ort.OrtValue, "update_inplace", lambda given, _: given[1].nbytes),
            (ort.OrtValue, "numpy", lambda given, result: result.nbytes - on_host(given[0])),
            (ort.OrtValue, "ortvalue_from_numpy", lambda given, result: given[0].nbytes - on_host(result)),
        ):
            monkeypatch.setattr(owner, name, self._counted(getattr(owner, name), crossing))

    def _counted(self, function, crossing):
        def call(*given):
            result = function(*given)
            self.crossed += crossing(given, result)
            return result

        return call

    def kernels(self):
        profiles = (json.loads(Path(session.end_profiling()).read_text()) for session in self.sessions)
        return [
            event["args"] for events in profiles for event in events if "provider" in event.get("args", {})
        ]


def on_host(value):
    return value.tensor_size_in_bytes() if value.device_name() == "cpu" else 0


@pytest.mark.parametrize("name", NETS)
def test_a_net_follows_the_cpus_losses(name, monkeypatch, tmp_path):
    torch.manual_seed(0)
    make, settings = NETS[name]
    net, tensors = make(name)
    step = exported(net, tensors[0])
    batches = [
        {key: tensor.numpy() for key, tensor in batch.items()} | {"labels": np.array([index, index + 2])}
        for index, batch in enumerate(tensors)
    ] * (STEPS // 2)
    expected = list(map(pg.Trainer(step, threads=1, **settings).step, batches))

    watch = Watch(monkeypatch, tmp_path)
    trainer = pg.Trainer(step, providers=["WebGpuExecutionProvider"], **settings)
    losses, extra_bytes = [], []
    for batch in batches:
        watch.crossed, opened = 0, len(watch.sessions)
        losses.append(trainer.step(batch))
        if len(watch.sessions) == opened:  # A step that captures a run reads its results, to check them.
            extra_bytes.append(watch.crossed - sum(array.nbytes for array in batch.values()))
    assert len(extra_bytes) >= STEPS - 4 and max(map(abs, extra_bytes)) <= SCALARS

    error = np.abs(np.divide(losses, expected) - 1).max()
    print(
        f"\n{name}: the loss goes from {losses[0]:.3f} to {losses[-1]:.3f}, within {error:.1e} of the CPU's"
    )
    np.testing.assert_allclose(losses, expected, rtol=2e-3)
    assert np.mean(losses[-4:]) < 0.9 * np.mean(losses[:4])
    # The host decides on the step from a few numbers. All tensors stay on the GPU.
    (deciding,) = (session for session in watch.sessions if len(session.get_providers()) == 1)
    assert all(port.shape in ([], [1]) for port in (*deciding.get_inputs(), *deciding.get_outputs()))
    watch.sessions.remove(deciding)
    kernels = watch.kernels()
    assert len(kernels) > 100 * STEPS
    assert not {kernel["op_name"] for kernel in kernels if kernel["provider"] != "WebGpuExecutionProvider"}
    assert not [kernel for kernel in kernels if kernel["op_name"].startswith("Memcpy")]
