"""Export's comparison with the user's file, shown faults that are planted in export."""

import onnx_ir as ir
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.export import pipeline as export
from onnx_poolgrad.export import self_check
from tests.support.graphs import operators, parse
from tests.support.training import classifier, forward_of


def spoil(model, op_type="Tanh", into="Sin"):
    for node in model.graph:
        node.op_type = into if node.op_type == op_type else node.op_type
    return model


@pytest.fixture
def wrong_step(monkeypatch):
    monkeypatch.setattr(export, "recognise_layers", lambda model, *_, **__: spoil(model))


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        ((), {}),
        ((), {"loss": "none", "target": "standard"}),
        ((), {"classes": 7}),
        ((), {"optimizer": "sgd"}),
        ((nn.BatchNorm2d(4),), {}),
        ((nn.Dropout(),), {}),
    ],
    ids=["plain", "no loss", "new head", "optimizer", "batch statistics", "dropout"],
)
@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_wrong_forward_pass_is_refused(wrong_step, layers, options, batch_size):
    with pytest.raises(pg.UnsupportedError, match=r"in the training step, .* off .* --no-check"):
        pg.export_training_graph(forward_of(classifier(*layers), batch_size), **options)


def test_the_check_can_be_left_out(wrong_step):
    step = pg.export_training_graph(forward_of(classifier()), check=False)
    assert "Sin" in {node.op_type for node in step.graph.node}


@pytest.mark.parametrize(
    ("into", "cause"), [("Sin", "'output' is .* off"), ("Not", "onnxruntime cannot load")]
)
def test_a_wrong_or_broken_inference_model_is_refused(monkeypatch, into, cause):
    made = self_check.inference_model
    monkeypatch.setattr(self_check, "inference_model", lambda step: spoil(made(step), into=into))
    with pytest.raises(pg.UnsupportedError, match=f"in the inference model, {cause}"):
        pg.export_training_graph(forward_of(classifier()))


def test_a_result_that_is_only_rounding_noise_is_no_fault():
    class Cancelling(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 4, 3)

        def forward(self, x):
            y = self.conv(x)
            return (y - y.mean((2, 3), keepdim=True)).sum((2, 3))

    torch.manual_seed(0)
    step = ir.from_proto(pg.export_training_graph(forward_of(Cancelling())))
    assert [value.name for value in step.graph.outputs] == ["loss", "conv.weight_grad", "conv.bias_grad"]


def test_a_saturated_activation_is_no_fault():
    layer = nn.Linear(8, 4)
    nn.init.constant_(layer.weight, 0.01), nn.init.constant_(layer.bias, -5.0)
    step = pg.export_training_graph(forward_of(nn.Sequential(layer, nn.GELU())), "mse")
    assert "Activation" in operators(step)


def test_a_product_that_takes_in_a_fused_nodes_bias_is_not_compared_under_its_old_name():
    forward = parse(
        """g (float[n, 2, 3] x) => (float[n, 2, 3] y)
        <float[3, 3] w = {1, 2, 3, 4, -5, 6, 7, 8, -9}, float[3] scale = {1, 2, 3},
         float[3] shift = {1, 0, 2}, float[3] bias = {5, -7, 9}> {
            product = MatMul(x, w)
            y = com.microsoft.SkipLayerNormalization(product, x, scale, shift, bias)
        }""",
        domains=("com.microsoft",),
    )
    step = pg.export_training_graph(forward, "mse")
    assert "product" not in {name for node in step.graph.node for name in node.output}
