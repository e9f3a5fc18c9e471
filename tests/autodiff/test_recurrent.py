"""RNN, GRU and LSTM: every option against onnxruntime's own layers, and whole nets against PyTorch."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.reference import evaluator
from onnx_poolgrad.torch import export_module
from tests.support.gradients import assert_gradients_match, export_from_torch, torch_gradients
from tests.support.sessions import open_session, run_model

TIME, BATCH, WIDTH, HIDDEN = 4, 3, 2, 5
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
EVERYTHING = ("B", "lengths", "h", "c", "P")


def layer(op, optional=(), dtype=np.float32, opset=17, **attributes):
    """A model of one layer with symbolic time and batch, and its feeds."""
    ways, gates = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * HIDDEN
    shapes = {"X": (TIME, BATCH, WIDTH), "W": (ways, gates, WIDTH), "R": (ways, gates, HIDDEN)}
    shapes |= {"B": (ways, 2 * gates), "lengths": None, "h": (ways, BATCH, HIDDEN)}
    shapes |= {"c": (ways, BATCH, HIDDEN), "P": (ways, 3 * HIDDEN)} if op == "LSTM" else {}
    names = [name if name in ("X", "W", "R", *optional) else "" for name in shapes]
    random = np.random.default_rng(0)
    feeds = {
        name: np.int32([TIME, 0, 2])
        if name == "lengths"
        else random.uniform(-1, 1, shapes[name]).astype(dtype)
        for name in filter(None, names)
    }
    if attributes.get("layout"):
        feeds = {name: x.swapaxes(0, 1).copy() if name in "Xhc" else x for name, x in feeds.items()}
    symbols = {TIME: "time", BATCH: "batch"}
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [symbols.get(size, size) for size in x.shape]
        )
        for name, x in feeds.items()
    ]
    results = ["Y", "Y_h", "Y_c"][: 2 + (op == "LSTM")]
    outputs = [
        helper.make_tensor_value_info(
            name, inputs[0].type.tensor_type.elem_type, [None] * (3 + (name == "Y"))
        )
        for name in results
    ]
    node = helper.make_node(op, names, results, hidden_size=HIDDEN, **attributes)
    graph = helper.make_graph([node], "layer", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), feeds


def step_of(model, feeds, target="custom"):
    return pg.export_training_graph(
        model, "none", wrt=[name for name in feeds if name != "lengths"], target=target
    )


def seeds_for(outputs):
    random = np.random.default_rng(1)
    return {f"{name}_grad": random.standard_normal(y.shape).astype(y.dtype) for name, y in outputs.items()}


OPTIONS = [
    ("RNN", (), {}),
    ("GRU", (), {"direction": "reverse"}),
    ("GRU", (), {"linear_before_reset": 1}),
    ("LSTM", (), {}),
    ("RNN", EVERYTHING, {"direction": "bidirectional", "activations": ["Relu", "Softsign"], "clip": 0.9}),
    ("RNN", ("B",), {"activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
    ("GRU", EVERYTHING, {"direction": "bidirectional", "clip": 1.1}),
    ("GRU", EVERYTHING, {"direction": "bidirectional", "linear_before_reset": 1}),
    ("GRU", ("B",), {"activations": ["HardSigmoid", "Softplus"], "linear_before_reset": 1}),
    ("LSTM", EVERYTHING, {"direction": "bidirectional"}),
    ("LSTM", EVERYTHING, {"direction": "reverse", "input_forget": 1, "clip": 0.6}),
    (
        "LSTM",
        ("c", "P"),
        {
            "direction": "bidirectional",
            "activations": ["HardSigmoid", "Elu", "Affine", "Sigmoid", "ThresholdedRelu", "ScaledTanh"],
            "activation_alpha": [0.4, 0.7, 0.5, 0.1, 1.5],
            "activation_beta": [0.45, 0.2, 0.8],
        },
    ),
]


@pytest.mark.parametrize(("op", "optional", "attributes"), OPTIONS, ids=str)
def test_options(op, optional, attributes):
    model, feeds = layer(op, optional, **attributes)
    stock = run_model(model, feeds)
    seeds, step = seeds_for(stock), step_of(model, feeds)
    assert op not in {node.op_type for node in step.graph.node}
    got = run_model(step, feeds | seeds)
    for (name, y), judged in zip(stock.items(), evaluator(model).run(None, feeds), strict=True):
        np.testing.assert_allclose([got[name], judged], [y, y], atol=1e-5, rtol=1e-5)

    # The same layer in float64, whose forward pass is thus onnxruntime's, along a direction for each input.
    model, exact = layer(op, optional, np.float64, **attributes)
    wide_seeds = {name: seed.astype(np.float64) for name, seed in seeds.items()}
    session, random = open_session(step_of(model, exact, "standard")), np.random.default_rng(2)
    expected = dict(
        zip((y.name for y in session.get_outputs()), session.run(None, exact | wide_seeds), strict=True)
    )
    for name in exact.keys() - {"lengths"}:
        move = 1e-6 * random.standard_normal(exact[name].shape)
        above, below = (
            sum(map(np.vdot, session.run(list(stock), exact | wide_seeds | {name: x}), wide_seeds.values()))
            for x in (exact[name] + move, exact[name] - move)
        )
        assert np.vdot(expected[f"{name}_grad"], move) == pytest.approx(
            (above - below) / 2, rel=1e-5, abs=1e-13
        )
    assert_gradients_match(got, expected)
    assert_gradients_match(dict(zip(got, evaluator(step).run(None, feeds | seeds), strict=True)), expected)


@pytest.mark.parametrize("op", GATES)
def test_batch_first_is_the_same_layer_transposed(op):
    def turned(name, x):
        base = name.removesuffix("_grad")
        return (
            np.moveaxis(x, 2, 0)
            if base == "Y"
            else x.swapaxes(0, 1)
            if base in ("X", "h", "c", "Y_h", "Y_c")
            else x
        )

    model, feeds = layer(op, EVERYTHING, direction="bidirectional")
    seeds = seeds_for(run_model(model, feeds))
    expected = run_model(step_of(model, feeds), feeds | seeds)
    model, feeds = layer(op, EVERYTHING, direction="bidirectional", layout=1)
    got = run_model(
        step_of(model, feeds), feeds | {name: turned(name, x).copy() for name, x in seeds.items()}
    )
    assert_gradients_match(got, {name: turned(name, x) for name, x in expected.items()}, 1e-6)
    np.testing.assert_allclose(evaluator(model).run(None, feeds)[0], got["Y"], atol=1e-5)


def test_a_layer_inside_a_branch():
    model, feeds = layer("LSTM", EVERYTHING)
    seeds = seeds_for(run_model(model, feeds))
    expected = run_model(step_of(model, feeds), feeds | seeds)
    branch = helper.make_graph(model.graph.node, "branch", [], model.graph.output)
    for index, output in enumerate(branch.output):
        output.name = branch.node[0].output[index] = f"inner{index}"
    choice = helper.make_node(
        "If", ["which"], model.graph.node[0].output, then_branch=branch, else_branch=branch
    )
    model.graph.node[0].CopyFrom(choice)
    model.graph.input.append(helper.make_tensor_value_info("which", onnx.TensorProto.BOOL, []))
    assert_gradients_match(
        run_model(step_of(model, feeds), feeds | seeds | {"which": np.array(True)}), expected
    )


@pytest.mark.parametrize("target", ["custom", "standard"])
def test_padding_is_never_read_and_lengths_are_checked(target):
    model, feeds = layer("LSTM", EVERYTHING)
    step, seeds = step_of(model, feeds, target), seeds_for(run_model(model, feeds))
    expected = run_model(step, feeds | seeds)
    feeds["X"][2:, 2] = np.nan
    np.testing.assert_equal(run_model(step, feeds | seeds), expected)
    with pytest.raises(Exception, match="lengths"):
        run_model(step, feeds | seeds | {"lengths": np.int32([1, TIME + 1, 1])})


def test_float16_and_only_the_last_state():
    model, feeds = layer("GRU", ("B",), np.float16, opset=11)
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    seeds = {"Y_h_grad": np.ones((1, BATCH, HIDDEN), np.float16)}
    got = run_model(step_of(model, feeds), feeds | seeds)
    model, feeds = layer("GRU", ("B",))
    seeds = {
        "Y_h_grad": np.float32(seeds["Y_h_grad"]),
        "Y_grad": np.zeros((TIME, 1, BATCH, HIDDEN), np.float32),
    }
    expected = run_model(step_of(model, feeds), feeds | seeds)
    assert_gradients_match(got, {name: expected[name] for name in got}, 5e-3)


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({"activations": ["Sigmoid", "Swish"]}, UnsupportedError, "its activation 'Swish'"),
        ({"activations": ["Sigmoid", "ScaledTanh"]}, UnsupportedError, "unless activation_alpha"),
        ({"activations": ["Sigmoid"]}, ModelError, "1 activations, expected 2"),
        ({"direction": "up"}, ModelError, "direction is 'up'"),
    ],
)
def test_bad_attributes_are_named(attributes, error, message):
    with pytest.raises(error, match=message):
        step_of(*layer("GRU", **attributes))


class Crnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.ReLU(), nn.MaxPool2d((2, 1)))
        self.rnn, self.head = nn.LSTM(6, 5, bidirectional=True), nn.Linear(10, 4)

    def forward(self, x):
        return self.head(self.rnn(self.features(x).flatten(1, 2).permute(2, 0, 1))[0]).transpose(0, 1)


class TwoLayers(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.first = kind(4, 5, num_layers=2, batch_first=True), nn.Parameter(torch.randn(2, 1, 5))

    def forward(self, x):
        steps, last = self.rnn(x[:, 0].transpose(1, 2), self.first.expand(2, x.shape[0], 5).contiguous())
        return steps.mean(1) + last[0]


NETS = {"crnn": Crnn, "gru": lambda: TwoLayers(nn.GRU), "rnn": lambda: TwoLayers(nn.RNN)}


def assert_trains_as_in_pytorch(model, net, x):
    dy, expected = torch_gradients(net, x)
    step = pg.export_training_graph(model, "none", wrt=(name := model.graph.input[0].name))
    got = run_model(step, {name: x.numpy(), f"{model.graph.output[0].name}_grad": dy})
    expected[name] = expected.pop("input")
    assert_gradients_match({name: got[f"{name}_grad"] for name in expected}, expected)


@pytest.mark.parametrize("name", NETS)
def test_the_older_exporter_with_any_batch_and_length(name):
    torch.manual_seed(0)
    net = NETS[name]()
    model = export_from_torch(net, torch.randn(2, 1, 4, 6), dynamo=False, dynamic=(0, 3))
    assert_trains_as_in_pytorch(model, net, torch.randn(3, 1, 4, 9))


class AllKinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5)
        self.gru = nn.GRU(8, 3, bias=False)
        self.rnn = nn.RNN(3, 2, nonlinearity="relu", bidirectional=True)

    def forward(self, x):
        steps, (last_h, last_c) = self.lstm(x)
        steps, last = self.rnn(self.gru(steps.transpose(0, 1))[0])
        return steps.transpose(0, 1) + (last_h[1] + last_c[2] * last[1].sum(1, keepdim=True))[:, None]


def test_export_module_has_dropout_between_layers_in_training():
    model = export_module(nn.GRU(2, 2, num_layers=3, dropout=0.5), (torch.randn(4, 3, 2),))
    assert [node.op_type for node in model.graph.node].count("Dropout") == 2


def test_export_module_keeps_layers_whole_for_any_length():
    torch.manual_seed(0)
    net = AllKinds().eval()
    model = export_module(net, (torch.randn(2, 5, 3),), dynamic_shapes=({0: "batch", 1: "time"},))
    assert [node.op_type for node in model.graph.node if node.op_type in GATES] == [
        "LSTM",
        "LSTM",
        "GRU",
        "RNN",
    ]
    x = torch.randn(3, 7, 3)
    np.testing.assert_allclose(*run_model(model, {"x": x.numpy()}).values(), net(x).detach(), atol=1e-5)
    assert_trains_as_in_pytorch(model, net, x)


def test_the_dynamo_exporter():
    torch.manual_seed(0)
    net = Crnn()
    model = export_from_torch(net, torch.randn(2, 1, 4, 2), dynamo=True, optimize=False)
    assert_trains_as_in_pytorch(model, net, torch.randn(3, 1, 4, 2))


class Packed(nn.Module):
    """The first feature tells each entry's length."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, (x[:, :, 0] > 0).sum(1), True, enforce_sorted=False)
        steps, (_, last_c) = self.rnn(packed)
        return nn.utils.rnn.pad_packed_sequence(steps, True)[0].sum(1) + torch.cat([last_c[2], last_c[3]], 1)


def test_packed_sequences():
    torch.manual_seed(0)
    net, x = Packed(), torch.randn(4, 5, 3)
    x[:, :, 0] = torch.tensor([2, 5, 1, 3])[:, None] - torch.arange(5) - 0.5
    model = export_from_torch(net, x, dynamo=False, dynamic=(0, 1))
    onnx.checker.check_model(model)
    assert_trains_as_in_pytorch(model, net, x[1:])
