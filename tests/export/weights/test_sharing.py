"""Each parameter is one tensor, however often the file stores it, and globs find it by any of its names."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from tests.support.sessions import run_model
from tests.support.weights import net, normal, traced, trained_by, trained_in

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def assert_trains_as_pytorch(forward, module, x):
    """After two steps, the inference model on plain onnxruntime gives what the module does."""
    trainer = pg.Trainer(pg.export_training_graph(forward, "mse", "sgd", learning_rate=0.3), threads=1)
    optimizer, target = torch.optim.SGD(module.parameters(), 0.3), torch.randn_like(module(x))
    for _ in range(2):
        trainer.step({"x": x.numpy(), "target": target.numpy()})
        optimizer.zero_grad()
        nn.functional.mse_loss(module(x), target).backward()
        optimizer.step()
    (got,) = run_model(trainer.inference_model(), {"x": x.numpy()}, library=False).values()
    np.testing.assert_allclose(got, module(x).detach(), atol=2e-5)


class Sharing(nn.Module):
    """Has equal tensors of each kind: tied, used twice, copied and new."""

    def __init__(self):
        super().__init__()
        self.embedding, self.out = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.out.weight = self.embedding.weight
        self.token = nn.Parameter(torch.randn(1, 1, 4))
        self.twice, self.twin = nn.Linear(4, 4), nn.Linear(4, 4)
        self.twin.weight = self.twice.weight
        block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh())
        self.blocks = nn.Sequential(block, copy.deepcopy(block))
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.norm, self.bare = nn.LayerNorm(4), nn.LayerNorm(4, elementwise_affine=False)

    def forward(self, x):
        h = torch.cat([self.token.expand(x.shape[0], -1, -1), self.embedding(x)], 1)
        h = self.twice(nn.functional.gelu(self.norm(self.twice(h * self.gain))))
        return self.out(self.bare(self.norm(self.blocks(self.twin(h))).tanh()))


@pytest.mark.parametrize("exporter", ["older", "dynamo"])
def test_tied_copied_and_new_parameters_train_as_in_pytorch(exporter):
    torch.manual_seed(0)
    module, x = Sharing().eval(), torch.randint(7, (3, 5))
    if exporter == "older":
        forward = traced(module, x)
    else:
        forward = torch.onnx.export(module, (x,), input_names=["x"], verbose=False).model_proto
    assert_trains_as_pytorch(forward, module, x)


@pytest.mark.parametrize("producer", ["tf2onnx", ""])
def test_zeros_and_ones_that_were_stored_once_are_parted(producer):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Tanh(), nn.Conv1d(2, 2, 1)).eval()
    nn.init.zeros_(module[0].bias), nn.init.zeros_(module[3].bias)
    text = """g (float[n, 2, 5] x) => (float[n, 2, 5] y) {
        a = Conv(x, first, zeros) b = BatchNormalization(a, ones, zeros, zeros, ones) c = Tanh(b)
        y = Conv(c, second, zeros)
    }"""
    filters = {"first": module[0].weight.detach().numpy(), "second": module[3].weight.detach().numpy()}
    forward = net(text, filters | {"zeros": [0, 0], "ones": [1, 1]}, producer)
    assert_trains_as_pytorch(forward, module, torch.randn(3, 2, 5))
    assert trained_by(forward, freeze="zeros") == {"first", "second", "ones"}


def test_a_learnt_scalar_is_parted_from_a_constant_that_it_equals():
    text = """g (float[n, 2] x) => (y) {
        h = MatMul(x, w) e = Erf(h) ["gelu/add"] s = Add(e, t) ["scale/mul"] y = Mul(s, t)
    }"""
    name, x = "scale/mul/ReadVariableOp:0", normal(3, 2)
    step = pg.export_training_graph(net(text, {"w": normal(2, 2), "t": 1}, "tf2onnx", {"t": name}), "none")
    assert trained_in(step) == {"w", name}
    outputs = run_model(step, {"x": x, "y_grad": np.ones_like(x)})
    np.testing.assert_allclose(outputs[f"{name}_grad"], outputs["y"].sum(), rtol=1e-5)


def test_a_layer_that_runs_twice_keeps_its_one_zero_bias():
    text = "g (float[n, 2] x) => (y) { a = Gemm(x, w, b) h = Tanh(a) y = Gemm(h, w, b) }"
    assert trained_by(net(text, {"w": normal(2, 2), "b": [0, 0]}, "tf2onnx")) == {"w", "b"}


def test_equal_weights_with_names_of_their_own_are_tied_only_if_transposed():
    text, w = "g (float[n, 3] x) => (y) { a = MatMul(x, u) h = Tanh(a) y = MatMul(h, v) }", normal(3, 3)
    assert trained_by(net(text, {"u": w, "v": w})) == {"u", "v"}
    assert trained_by(net(text, {"u": w, "v": w.T})) == {"u"}
    assert trained_by(net(text, {"u": w, "v": w.T}), train="v") == {"u"}


@pytest.fixture(scope="module")
def blocks():
    """Its file calls each dense weight `onnx::MatMul_...`. Their sizes tell them apart."""
    torch.manual_seed(0)
    parts = (nn.Sequential(nn.Linear(size, size + 1), nn.Tanh()) for size in (2, 3))
    forward = traced(nn.Sequential(*parts), torch.zeros(2, 5, 2))
    weights = {t.dims[0]: t.name for t in forward.graph.initializer if t.name.startswith("onnx::")}
    return forward, weights[2], weights[3]


@pytest.mark.parametrize("glob", ["0.*", "0", "0.0", "/0/*"])
def test_all_options_find_a_layer_alike(blocks, glob):
    forward, first, second = blocks
    assert trained_by(forward, train=glob) == {first, "0.0.bias"}
    assert trained_by(forward, freeze=glob) == {second, "1.0.bias"}
    assert trained_by(forward, lora=glob) == {f"{first}.lora_A", f"{first}.lora_B"}
    assert trained_by(forward, lora="*", freeze=glob) == {f"{second}.lora_A", f"{second}.lora_B"}
    noted = {p.key: p.value for p in pg.export_training_graph(forward, "mse", no_decay=glob).metadata_props}
    assert set(json.loads(noted["onnx_poolgrad.no_decay"])) == {first, "0.0.bias"}


def test_globs_know_a_weight_by_its_name_in_pytorch(blocks):
    forward, first, second = blocks
    assert trained_by(forward, train="*.weight") == {first, second}
    assert trained_by(forward, train="1.0.weight") == {second}
    assert trained_by(forward, freeze="*.bias") == {first, second}


def test_wrt_takes_a_node_for_its_result(blocks):
    step = pg.export_training_graph(blocks[0], "mse", freeze="*", wrt="/0/0.1/Tanh")
    assert trained_in(step) == {"/0/0.1/Tanh_output_0"}
    step = pg.export_training_graph(blocks[0], "mse", freeze="*", wrt="0")
    assert trained_in(step) == {"/0/0.1/Tanh_output_0"}


def test_a_large_tied_embedding_is_found_in_a_file(tmp_path):
    text, table = "g (int64[n] x) => (y) { h = Gather(table, x) y = MatMul(h, out) }", normal(3000, 96)
    onnx.save(net(text, {"table": table, "out": table.T}), tmp_path / "tied.onnx", save_as_external_data=True)
    assert trained_by(tmp_path / "tied.onnx") == {"table"}
    out = table.T.copy()
    out[-1, -1] += 1
    onnx.save(net(text, {"table": table, "out": out}), tmp_path / "apart.onnx")
    assert trained_by(tmp_path / "apart.onnx") == {"table", "out"}
