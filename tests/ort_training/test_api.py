import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import onnx_poolgrad as pg
from onnx_poolgrad.ort_training import api, artifacts, onnxblock
from tests.ort_training.scripts import nets
from tests.support.corpus import Case
from tests.support.graphs import parse

TRAINED = ["w1", "b1", "w2", "b2"]
Loss, Optim = artifacts.LossType, artifacts.OptimType
X, LABELS, TARGET = next(nets.batches(1, 5))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(folder=".", checkpoint="checkpoint"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    state = api.CheckpointState.load_checkpoint(f"{folder}/{checkpoint}")
    module = api.Module(f"{folder}/training_model.onnx", state, f"{folder}/eval_model.onnx", "cpu", options)
    return state, module


def weights_of(model):
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}


def perceptron(w, x):
    return torch.tanh(torch.tensor(x) @ w["w1"] + w["b1"]) @ w["w2"] + w["b2"]


def close(got, want):
    np.testing.assert_allclose(got, want.detach() if hasattr(want, "detach") else want, rtol=1e-4, atol=1e-5)


CLASS_WEIGHTS = np.float32([1, 2, 3])
LOSSES = {
    "mse": (Loss.MSELoss, TARGET, F.mse_loss),
    "l1 summed": (onnxblock.loss.L1Loss("sum"), TARGET, torch.nn.L1Loss(reduction="sum")),
    "mse of each": (onnxblock.loss.MSELoss("none"), TARGET, torch.nn.MSELoss(reduction="none")),
    "bce": (
        onnxblock.loss.BCEWithLogitsLoss(CLASS_WEIGHTS[::-1], pos_weight=CLASS_WEIGHTS),
        TARGET,
        torch.nn.BCEWithLogitsLoss(torch.tensor([3.0, 2, 1]), pos_weight=torch.tensor(CLASS_WEIGHTS)),
    ),
    "cross-entropy": (
        onnxblock.loss.CrossEntropyLoss(CLASS_WEIGHTS, ignore_index=1),
        LABELS,
        torch.nn.CrossEntropyLoss(torch.tensor(CLASS_WEIGHTS), ignore_index=1),
    ),
}


@pytest.mark.parametrize(("block", "answers", "judge"), LOSSES.values(), ids=LOSSES)
def test_losses_and_gradients_are_pytorchs(block, answers, judge):
    net = nets.perceptron()
    artifacts.generate_artifacts(net, TRAINED, loss=block, additional_output_names=["hidden", "y"])
    (state, module), w = start(), weights_of(net)
    loss, hidden, y = module(X, answers)
    expected = judge(perceptron(w, X), torch.tensor(answers))
    expected.sum().backward()
    close(loss, expected)
    close(module.eval()(X, answers)[0], expected)
    close(y, perceptron(w, X))
    assert hidden.shape == (6, 8)
    for name, parameter in state.parameters:
        close(parameter.grad, w[name].grad)


def test_huge_logits_give_a_finite_bce():
    artifacts.generate_artifacts(nets.perceptron(), TRAINED, loss=Loss.BCEWithLogitsLoss)
    state, module = start()
    state.parameters["b2"] = np.float32([200, -200, 0])
    assert np.isfinite(module(X, TARGET))
    assert np.isfinite(state.parameters["w1"].grad).all()


def test_accumulation_clipping_and_a_schedule_follow_pytorch():
    net, sgd = nets.perceptron(), onnxblock.optim.SGD(onnxblock.optim.ClipGradNorm(0.5))
    artifacts.generate_artifacts(net, TRAINED[1:], ["w1"], Loss.CrossEntropyLoss, sgd)
    (state, module), w = start(), weights_of(net)
    optimizer = api.Optimizer("optimizer_model.onnx", module)
    with pytest.raises(RuntimeError, match="warmup_step_count is 6, expected 0 to total_step_count"):
        api.LinearLRScheduler(optimizer, 6, 2, 0.4)
    scheduler = api.LinearLRScheduler(optimizer, 2, 6, 0.4)
    trained, data = [w[name] for name in TRAINED[1:]], nets.batches(14, 5)
    for rate in (0, 0.2, 0.4, 0.3, 0.2, 0.1, 0):
        judge = torch.optim.SGD(trained, rate)
        judge.zero_grad()
        module.lazy_reset_grad()
        for x, labels, _ in (next(data), next(data)):
            (loss := F.cross_entropy(perceptron(w, x), torch.tensor(labels))).backward()
            close(module(x, labels), loss)
        torch.nn.utils.clip_grad_norm_(trained, 0.5)
        judge.step()
        optimizer.step()
        scheduler.step()
        close(state.parameters["w2"].grad, w["w2"].grad)
    for name, parameter in state.parameters:
        close(parameter.data, w[name])
    assert state.parameters["w1"].grad is None


def test_adamw_resumes_and_ships_its_statistics():
    net = nets.convolutional()
    w = weights_of(net)
    names = [name for name in w if name not in ("mean", "variance")]
    artifacts.generate_artifacts(
        net, names, ["mean", "variance", "count"], Loss.CrossEntropyLoss, Optim.AdamW
    )
    judge = torch.optim.Adam([w[name] for name in names])

    def forward(x, is_training):
        maps = F.conv2d(torch.tensor(x), w["filters"], padding=1)
        statistics = [None, None] if is_training else [w["mean"].detach(), w["variance"].detach()]
        normal = F.batch_norm(maps, *statistics, w["scale"], w["shift"], is_training)
        if is_training:
            w["mean"] = 0.9 * w["mean"] + 0.1 * maps.mean((0, 2, 3))
            w["variance"] = 0.9 * w["variance"] + 0.1 * maps.var((0, 2, 3), correction=0)
        return F.max_pool2d(normal.relu(), 2).flatten(1) @ w["w"] + w["b"]

    for step, (x, labels, _) in enumerate(nets.batches(3, 2, 6, 6), 1):
        state, module = start()
        optimizer = api.Optimizer("optimizer_model.onnx", module)
        judge.zero_grad()
        (loss := F.cross_entropy(forward(x, True), torch.tensor(labels))).backward()
        close(module(x, labels), loss)
        judge.param_groups[0]["eps"] = 1e-6 / (1 - 0.999**step) ** 0.5  # There it goes uncorrected.
        judge.step()
        optimizer.step()
        state.properties["step"] = np.int32(step)
        api.CheckpointState.save_checkpoint(state, "checkpoint", include_optimizer_state=True)
    assert list(start()[0].properties) == [("step", 3)]

    module.export_model_for_inferencing("net.onnx", ["y"])
    onnx.checker.check_model("net.onnx", full_check=True)
    session = onnxruntime.InferenceSession("net.onnx")
    assert [(value.name, value.shape) for value in session.get_inputs()] == [("x", ["N", 2, 6, 6])]
    close(session.run(["y"], {"x": x})[0], forward(x, False))
    onnxblock.load_checkpoint_to_model("checkpoint", net)
    for name, weight in weights_of(net).items():
        close(weight.detach(), w[name])


@pytest.mark.parametrize("name", ["lenet_avg", "resnet_bn"])
def test_onnxruntime_trainings_own_artifacts_give_the_right_gradients(name):
    case = Case(name)
    state, module = start(case.folder)
    batch = [case.inputs[name] for name in module.input_names()]
    before = module(*batch)
    for weight, gradient in case.gradients.items():
        np.testing.assert_allclose(state.parameters[weight].grad, gradient, atol=1e-5)
    api.Optimizer(case.folder / "optimizer_model.onnx", module).step()
    assert module(*batch) < before
    output = onnx.load(case.forward).graph.output[0].name
    module.export_model_for_inferencing("net.onnx", [output])
    (logits,) = onnxruntime.InferenceSession("net.onnx").run(None, {"input": batch[0]})
    close(module.eval()(*batch), F.cross_entropy(torch.tensor(logits), torch.tensor(batch[1])))


def test_contiguous_parameters_fill_a_nominal_checkpoint():
    net = nets.perceptron()
    artifacts.generate_artifacts(net, ["w2", "w1"], ["b2", "b1"], Loss.MSELoss, nominal_checkpoint=True)
    (_, server), (_, client), w = start(), start(checkpoint="nominal_checkpoint"), weights_of(net)
    close(server.get_contiguous_parameters().numpy(), torch.cat([w[name].ravel() for name in TRAINED]))
    assert (client.get_parameters_size(), client.get_parameters_size(False)) == (64, 75)
    with pytest.raises(RuntimeError, match="nominal"):
        client(X, TARGET)
    client.copy_buffer_to_parameters(server.get_contiguous_parameters(), trainable_only=False)
    assert client(*map(onnxruntime.OrtValue.ortvalue_from_numpy, (X, TARGET))).numpy() == server(X, TARGET)
    with pytest.raises(RuntimeError, match="75 float32 numbers, expected 64"):
        client.copy_buffer_to_parameters(server.get_contiguous_parameters())


@pytest.mark.parametrize("trained", [[], TRAINED])
def test_the_gradient_of_an_input(trained):
    net = nets.perceptron()
    artifacts.generate_artifacts(net, ["x", *trained], sorted({*TRAINED} - {*trained}), Loss.MSELoss)
    (state, module), w, x = start(), weights_of(net), torch.tensor(X, requires_grad=True)
    (
        loss := F.mse_loss(torch.tanh(x @ w["w1"] + w["b1"]) @ w["w2"] + w["b2"], torch.tensor(TARGET))
    ).backward()
    close(module(X, TARGET), loss)
    close(module.input_grads["x"], x.grad)
    assert [name for name in TRAINED if state.parameters[name].requires_grad] == trained
    for name in trained:
        close(state.parameters[name].grad, w[name].grad)


def test_a_loss_from_the_helpers_that_scripts_import():
    from onnx_poolgrad.ort_training.api.lr_scheduler import LinearLRScheduler
    from onnx_poolgrad.ort_training.onnxblock import _graph_utils, blocks, checkpoint_utils, model_accessor

    class Distance(blocks.Block):
        def build(self, y):
            model = model_accessor._GLOBAL_ACCESSOR.model
            assert not _graph_utils.node_arg_exists(model, "wanted")
            with pytest.raises(LookupError):
                _graph_utils.get_input_from_input_name(model, "wanted")
            model.graph.input.append(_graph_utils.get_output_from_output_name(model, y))
            model.graph.input[-1].name = "wanted"
            most = blocks._BinaryOp("Max")(blocks._UnaryOp("Softmax", axis=0)(y), "wanted")
            return blocks.ReduceSum(keepdims=False)(most)

    assert (LinearLRScheduler, checkpoint_utils.save_checkpoint) == (
        api.LinearLRScheduler,
        onnxblock.save_checkpoint,
    )
    artifacts.generate_artifacts(net := nets.perceptron(), TRAINED, loss=Distance())
    expected = perceptron(weights_of(net), X).softmax(0).maximum(torch.tensor(TARGET)).sum()
    close(start()[1](X, TARGET), expected)


@pytest.mark.parametrize("as_inputs", [False, True])
def test_large_weights_reach_the_artifacts_in_their_order_and_are_not_copied(as_inputs):
    count, random = 24, np.random.default_rng(0)
    layers = " ".join(f"p{i} = MatMul(h{i}, w{i}) h{i + 1} = Add(p{i}, b{i})" for i in range(count))
    net = parse(f"g (float[n, 512] h0) => (float[n, 512] h{count}) {{ {layers} }}", domains=())
    shapes = {f"{kind}{i}": dims for i in range(count) for kind, dims in (("w", [512, 512]), ("b", [1]))}
    arrays = {name: random.standard_normal(dims, np.float32) for name, dims in shapes.items()}
    net.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    net.graph.input.extend(
        onnx.helper.make_tensor_value_info(n, 1, d) for n, d in shapes.items() if as_inputs
    )
    onnx.save(net, "net.onnx")
    tracemalloc.start()
    artifacts.generate_artifacts("net.onnx", list(arrays), loss=Loss.MSELoss, optimizer=Optim.AdamW)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < net.ByteSize() / 2
    flat = np.concatenate([x.ravel() for x in arrays.values()])
    np.testing.assert_array_equal(start()[1].get_contiguous_parameters().numpy(), flat)


def test_a_training_block_of_a_scripts_own():
    class Objective(onnxblock.TrainingBlock):
        def build(self, y):
            blocks = onnxblock.blocks
            clipped = blocks.Pow(2)(blocks.Clip(-0.5, 0.5)(blocks.Sub()(y, blocks.InputLike(y)("wanted"))))
            penalty = blocks.Mul()(blocks.Constant(0.1)(), blocks.ReduceAllL2()("w1", "w2"))
            return blocks.Add()(blocks.ReduceMean()(clipped), penalty)

    block, net = Objective(), nets.perceptron()
    block.requires_grad("w1")
    with onnxblock.base(net):
        block("y")
    assert net == nets.perceptron()
    for model, name in zip(block.to_model_proto(), ("training", "eval"), strict=True):
        onnx.save(model, f"{name}_model.onnx")
    onnxblock.save_checkpoint(block.parameters(), "checkpoint")
    (state, module), w = start(), weights_of(net)
    loss = (perceptron(w, X) - torch.tensor(TARGET)).clip(-0.5, 0.5).square().mean()
    (loss := loss + 0.1 * (w["w1"].square().sum() + w["w2"].square().sum()).sqrt()).backward()
    close(module(X, TARGET).item(), loss)
    close(state.parameters["w1"].grad, w["w1"].grad)


def test_dropout_acts_in_training_only_and_a_constant_cannot_change():
    net = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        net (float[N,2,50] x) => (float loss)
        <float[1] w = {2}, int64[2] flat = {-1, 100}, float ratio = {0.5}, bool on = {1}> {
            rows = Reshape(x, flat)
            scaled = Mul(rows, w)
            dropped = Dropout(scaled, ratio, on)
            loss = ReduceMax<keepdims=0>(dropped)
        }""")
    artifacts.generate_artifacts(net, ["w"], ["flat", "ratio"])
    (state, module), x = start(), np.ones((1, 2, 50), np.float32)
    assert (module(x), module.eval()(x)) == (4, 2)
    state.parameters["flat"] = np.int64([-1, 50])
    with pytest.raises(RuntimeError, match="'flat' was changed"):
        module(x)


def saved(state):
    api.CheckpointState.save_checkpoint(state, "now", include_optimizer_state=True)
    return Path("now").read_bytes()


@pytest.mark.parametrize("clip", [None, onnxblock.optim.ClipGradNorm(0.5)], ids=["plain", "clipped"])
@pytest.mark.parametrize("kind", [onnxblock.optim.SGD, onnxblock.optim.AdamW])
def test_a_batch_with_nan_leaves_no_trace(kind, clip):
    names, ends = ["filters", "scale", "shift", "w", "b"], []
    artifacts.generate_artifacts(nets.convolutional(), names, [], Loss.MSELoss, kind(clip_grad=clip))
    for meets_nan in (False, True):
        state, module = start()
        optimizer = api.Optimizer("optimizer_model.onnx", module)
        for x, _, target in nets.batches(2, 2, 6, 6):
            if meets_nan:
                before = saved(state)
                with pytest.warns(pg.PoolGradWarning, match="no running statistic has moved"):
                    assert np.isnan(module(np.where(x == x.max(), np.nan, x), target))
                with pytest.raises(pg.PoolGradError, match="gradient of 'filters' is not finite") as caught:
                    optimizer.step()
                assert isinstance(caught.value, RuntimeError)
                assert saved(state) == before
                module.lazy_reset_grad()
            module(x, target)
            optimizer.step()
            module.lazy_reset_grad()
        ends.append(saved(state))
    assert ends[0] == ends[1]


@pytest.mark.parametrize(
    ("kind", "rate", "cause"), [(Optim.SGD, 1e10, "params"), (Optim.AdamW, 1e-3, "second_order_moments")]
)
def test_a_step_that_would_overflow_moves_nothing(kind, rate, cause):
    artifacts.generate_artifacts(nets.perceptron(), TRAINED, [], Loss.MSELoss, kind)
    state, module = start()
    optimizer = api.Optimizer("optimizer_model.onnx", module)
    optimizer.set_learning_rate(rate)
    module(X, TARGET)
    state.parameters["w2"].grad[0, 0], before = 1e30, saved(state)
    with pytest.raises(RuntimeError, match=f"{cause} would no longer be finite for 'w2'"):
        optimizer.step()
    assert saved(state) == before


@pytest.mark.parametrize("form", ["as written", "rewritten", "without the library"])
def test_each_form_of_the_optimizer_moves_the_scripts_own_arrays(form, monkeypatch):
    net = nets.perceptron()
    artifacts.generate_artifacts(net, TRAINED, [], Loss.MSELoss, onnxblock.optim.AdamW(eps=1e-12))
    if form == "rewritten":
        onnx.save(pg.rewrite("optimizer_model.onnx"), "optimizer_model.onnx")
    elif form == "without the library":
        monkeypatch.setattr("onnx_poolgrad.runtime.opening.find_library", lambda: None)
    (state, module), w = start(), weights_of(net)
    arrays = {name: parameter.data for name, parameter in state.parameters}
    optimizer, judge = api.Optimizer("optimizer_model.onnx", module), torch.optim.Adam(w.values(), eps=1e-12)
    for x, _, target in nets.batches(3, 5):
        module(np.asfortranarray(x), target)
        F.mse_loss(perceptron(w, x), torch.tensor(target)).backward()
        optimizer.step()
        judge.step()
    for name, array in arrays.items():
        close(array, w[name])


def test_a_gradient_whose_square_overflows_is_clipped():
    sgd = onnxblock.optim.SGD(onnxblock.optim.ClipGradNorm(5))
    artifacts.generate_artifacts(nets.perceptron(), ["b2"], [], Loss.MSELoss, sgd)
    state, module = start()
    state.parameters["b2"].grad = np.float32([3e30, 0, -4e30])
    api.Optimizer("optimizer_model.onnx", module).step()
    close(state.parameters["b2"].grad, [3, 0, -4])


def test_an_optimizer_follows_a_gradient_that_is_set_and_a_later_module():
    artifacts.generate_artifacts(nets.perceptron(), ["b2"], [], Loss.MSELoss, Optim.SGD)
    state, module = start()
    optimizer, bias = api.Optimizer("optimizer_model.onnx", module), state.parameters["b2"]
    optimizer.set_learning_rate(1)
    optimizer.step()
    bias.grad = bias.data - np.float32([1, 2, 3])
    optimizer.step()
    close(bias.data, [1, 2, 3])
    api.Module("training_model.onnx", state)(X, TARGET)
    optimizer.step()
    assert bias.grad.all()
    close(bias.data, [1, 2, 3] - bias.grad)


def test_a_module_takes_strings_gives_sequences_and_uses_the_scripts_options():
    net = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 2]>
        net (float[N,2] x, string[N] kind) => (float loss, seq(float[N,2]) listed) <float[2] w = {2, 3}> {
            labels = ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_int64s=[0, 1]>(kind)
            y = Mul(x, w)
            listed = SequenceConstruct(y)
            loss = SoftmaxCrossEntropyLoss(y, labels)
        }""")
    artifacts.generate_artifacts(net, ["w"], loss_input_names=["loss"], additional_output_names=["listed"])
    state, options = api.CheckpointState.load_checkpoint("checkpoint"), onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    module = api.Module("training_model.onnx", state, session_options=options)
    loss, (y,) = module(np.ones((1, 2), np.float32), np.array(["b"]))
    close(loss, np.log1p(np.exp(-1)))
    close(y, [[2, 3]])
    close(state.parameters["w"].grad, np.array([1, -1]) / (1 + np.e))
    assert Path("optimized.onnx").exists()


def test_the_artifacts_also_serve_a_trainer():
    artifacts.generate_artifacts(nets.perceptron(), TRAINED, loss=Loss.CrossEntropyLoss)
    trainer = pg.Trainer(pg.rewrite("training_model.onnx", checkpoint="checkpoint"), threads=1)
    close(trainer.step({"x": X, "labels": LABELS}), start()[1](X, LABELS))


def test_running_statistics_move_though_no_list_names_them():
    net, (x, _, target), losses = nets.convolutional(), next(nets.batches(1, 2, 6, 6)), []
    for frozen in ([], ["mean", "variance"]):
        artifacts.generate_artifacts(net, ["w"], frozen, Loss.MSELoss)
        module = start()[1]
        before, _ = module.eval()(x, target), module.train()(x, target)
        losses.append(module.eval()(x, target))
    assert losses[0] == losses[1] != before
    del net.graph.node[1].attribute[:], net.graph.node[1].output[1:]
    with pytest.warns(pg.PoolGradWarning, match="not in training mode"):
        artifacts.generate_artifacts(net, ["w"], loss=Loss.MSELoss)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"ort_format": True}, "ort_format is not supported"),
        ({"custom_op_library": "ops.so"}, "custom_op_library is not supported"),
        ({"requires_grad": None}, "nothing to train"),
        ({"requires_grad": ["w3"]}, "'w3', which is no initializer"),
        ({"requires_grad": ["hidden"]}, "with wrt"),
        ({"frozen_params": ["w1"]}, "in both"),
        ({"loss": "mse"}, "expected a LossType"),
        ({"optimizer": "sgd"}, "expected a OptimType"),
        ({"additional_output_names": ["hiden"]}, "no tensor 'hiden'.*hidden"),
        ({"loss_input_names": ["hidden"]}, "requires_grad '.2' names a tensor that no gradient reaches"),
    ],
)
def test_what_cannot_be_generated_leaves_no_file(arguments, cause, tmp_path):
    with pytest.raises(RuntimeError, match=cause):
        artifacts.generate_artifacts(
            nets.perceptron(), **{"requires_grad": TRAINED, "loss": Loss.MSELoss} | arguments
        )
    assert not list(tmp_path.iterdir())


def test_misuse_is_named():
    artifacts.generate_artifacts(nets.perceptron(), TRAINED, loss=Loss.MSELoss)
    state, module = start()
    other = api.CheckpointState.load_checkpoint(Case("lenet_avg").folder / "checkpoint")
    for call, cause in [
        (lambda: module(X), "takes 'x', 'target', and got 1"),
        (lambda: module(X.astype(np.float64), TARGET), "failed on these inputs.*double"),
        (lambda: api.Module("training_model.onnx", other), "belongs to another model"),
        (lambda: api.Module("training_model.onnx", state, device="cuda"), "'cuda' is not supported"),
        (lambda: api.Module("training_model.onnx", state).eval()(X, TARGET), "needs the eval model"),
        (lambda: api.Optimizer("eval_model.onnx", module), "is no optimizer model"),
        (lambda: state.parameters.__setitem__("b2", np.zeros(3)), r"float32 \[3\], and cannot take float64"),
        (lambda: onnxblock.blocks.Neg()("y"), "inside `with onnxblock.base"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            call()
