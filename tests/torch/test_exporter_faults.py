"""Nodes that PyTorch's exporters write and onnxruntime rejects train and ship as the module does."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.inference import forward_record
from tests.support.eval_mode import MASKS, Net, assert_is_eval, exported, slow, trained_alike


@pytest.mark.parametrize("exporter", ["module", "torchscript", slow("dynamo")])
def test_convolutions_and_their_kin(exporter):
    net = Net(
        lambda net, x: net.volume(x[..., None] * torch.arange(0.5, 2)),
        lambda net, x: net.same(x),
        lambda net, x: net.spread(x),
        lambda net, x: functional.conv2d(x, net.same.weight, None, [2], [1], [1]),
        lambda net, x: functional.conv_transpose2d(x, net.spread.weight, None, [2], [1], [1]),
        lambda net, x: functional.fold(functional.unfold(x, 2, padding=(1, 0)), (3, 2), 2, padding=(1, 0)),
        volume=nn.Conv3d(4, 3, 1, bias=False),
        same=nn.Conv2d(4, 2, 2, padding="same", dilation=(3, 2)),
        spread=nn.ConvTranspose2d(4, 2, 2, (1, 2), output_padding=(1, 2), dilation=3),
    )
    assert_is_eval(trained_alike(exported(net, exporter), net), net)


def attending(mask, rate=0.0):
    return lambda net, x: functional.scaled_dot_product_attention(
        x, x, x, mask(x[:, :1]), rate * net.training
    )


def padding(x):
    return x.amax(3)[:, :, None] > x.amax(3).amin(2)[..., None, None]


def test_attention_masks_broadcast_at_opset_23():
    net = Net(
        attending(padding),
        attending(padding, rate=1e-9),
        attending(lambda x: x[:1, 0, :, 0]),
        attending(lambda x: x[..., :1]),
    )
    assert_is_eval(trained_alike(exported(net, "dynamo", opset_version=23), net), net)


def test_a_record_of_the_first_release_loses_its_masks(monkeypatch):
    net = Net(MASKS[0])
    with monkeypatch.context() as patch:
        patch.setattr(forward_record, "set_inference_mode", lambda *arguments: None)
        step = pg.export_training_graph(exported(net, "torchscript"), "mse", "sgd")
    entry = next(entry for entry in step.metadata_props if entry.key == forward_record.FORWARD_KEY)
    entry.value = json.dumps({key: json.loads(entry.value)[key] for key in ("inputs", "outputs", "model")})
    assert_is_eval(pg.Trainer(step, threads=1), net)
