import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import onnx_poolgrad as pg
from onnx_poolgrad.io.checkpoints import writing
from onnx_poolgrad.io.checkpoints.reading import read_checkpoint
from onnx_poolgrad.io.checkpoints.schema import Checkpoint, OptimizerState
from onnx_poolgrad.io.checkpoints.writing import write_checkpoint
from tests.support.corpus import Case
from tests.support.sessions import run_model


@pytest.mark.parametrize("name", ["lenet_avg", "resnet_bn"])
def test_stored_weights_give_the_truth_and_can_be_overridden(name):
    case = Case(name)
    model = pg.rewrite(case.training, checkpoint=case.folder / "checkpoint")
    data = {name: case.inputs[name] for name in ("input", "labels")}
    case.assert_matches(run_model(model, data))

    zeros = {name: np.zeros_like(case.inputs[name]) for name in case.gradients}
    loss = next(iter(run_model(model, data | zeros).values()))
    assert loss == pytest.approx(np.log(4))


def test_trained_and_frozen_weights_are_told_apart():
    case = Case("resnet_bn")
    checkpoint = read_checkpoint(case.folder / "checkpoint")
    assert (checkpoint.trained.keys(), checkpoint.frozen.keys()) == (
        case.gradients.keys(),
        case.updated.keys(),
    )


def test_a_checkpoint_of_another_model_is_refused():
    with pytest.raises(pg.PoolGradError, match="belongs to another model: the model has no input 'm"):
        pg.rewrite(Case("lenet_avg").training, checkpoint=Case("resnet_bn").folder / "checkpoint")


def test_every_truncation_is_refused_or_read_whole(tmp_path):
    case = Case("lenet_avg")
    data, path = (case.folder / "checkpoint").read_bytes(), tmp_path / "checkpoint"
    refused = 0
    for length in range(0, len(data), 7):
        path.write_bytes(data[:length])
        try:
            weights = read_checkpoint(path).trained
        except pg.PoolGradError:
            refused += 1
        else:
            assert all(np.array_equal(weights[name].numpy(), case.inputs[name]) for name in case.gradients)
    assert refused > len(data) // 7 - 5


def tensors(**arrays):
    return {name: ir.tensor(np.asarray(array)) for name, array in arrays.items()}


def contents(checkpoint):
    def listed(part):
        return {name: (tensor.dtype, tensor.numpy().tolist()) for name, tensor in part.items()}

    state = checkpoint.optimizer
    moments = {name: listed(each) for name, each in state.moments.items()}
    parts = listed(checkpoint.trained), listed(checkpoint.frozen), moments
    return *parts, state.step, state.initial_learning_rate, checkpoint.properties


WHOLE = Checkpoint(
    tensors(w=np.float32([[1, 2, 3]]), scalar=np.float16(2)),
    tensors(count=np.int64([7]), empty=np.zeros((0, 2))),
    OptimizerState(
        5,
        0.25,
        {
            "w": tensors(momentum0=np.float32([[4, 5, 6]]), momentum1=np.float32([[7, 8, 9]])),
            "scalar": tensors(momentum0=np.float16(1), momentum1=np.float16(3)),
        },
    ),
    {"epoch": 0, "best": 0.5, "note": "naïve"},
)


@pytest.mark.parametrize("is_large", [False, True])
def test_what_is_written_is_read_back(is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(writing, "MOST_INLINE_BYTES", 8)
    write_checkpoint(WHOLE, tmp_path / "checkpoint")
    assert contents(read_checkpoint(tmp_path / "checkpoint")) == contents(WHOLE)
    assert (tmp_path / "checkpoint.data").exists() == is_large


def write_list(path, part):
    def varint(number):
        return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)

    items = [onnx.numpy_helper.from_array(t.numpy(), name).SerializeToString() for name, t in part.items()]
    path.write_bytes(varint(len(items)) + b"".join(varint(len(item)) + item for item in items))


@pytest.fixture
def folder(tmp_path):
    write_list(tmp_path / "paramtrain_tensors.pbseq", WHOLE.trained)
    write_list(tmp_path / "paramfrozen_tensors.pbseq", WHOLE.frozen)
    for moment in ("momentum0", "momentum1"):
        part = {name: each[moment] for name, each in WHOLE.optimizer.moments.items()}
        write_list(tmp_path / f"optim_group0_{moment}_tensors.pbseq", part)
    settings = {"builtin.step": np.int64(5), "builtin.initial_learning_rate": np.float32(0.25)}
    write_list(tmp_path / "optim_group0_properties.pbseq", tensors(**settings))
    note = {"note": ir.Tensor(np.array(["naïve"], object), ir.DataType.STRING)}
    write_list(tmp_path / "custom_properties.pbseq", tensors(epoch=np.int64(0), best=np.float32(0.5)) | note)
    return tmp_path


@pytest.mark.parametrize("inside", ["", "paramtrain_tensors.pbseq"])
def test_an_older_checkpoint_is_read_by_its_folder_or_a_file(inside, folder):
    assert contents(read_checkpoint(folder / inside)) == contents(WHOLE)


def test_a_folder_gives_a_step_its_weights(tmp_path):
    case = Case("lenet_avg")
    write_list(tmp_path / "paramtrain_tensors.pbseq", tensors(**{n: case.inputs[n] for n in case.gradients}))
    model = pg.rewrite(case.training, checkpoint=tmp_path)
    case.assert_matches(run_model(model, {name: case.inputs[name] for name in ("input", "labels")}))


def test_every_truncation_of_a_list_is_refused(folder):
    path = folder / "paramtrain_tensors.pbseq"
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(pg.PoolGradError, match=r"paramtrain_tensors\.pbseq is truncated"):
            read_checkpoint(folder)


def test_adamw_goes_on_from_the_checkpoints_moments(tmp_path):
    case, rng = Case("lenet_avg"), np.random.default_rng(0)
    weights = {name: torch.tensor(case.inputs[name], requires_grad=True) for name in case.gradients}
    judge = torch.optim.AdamW(weights.values())
    for _ in range(3):
        for weight in weights.values():
            weight.grad = torch.tensor(rng.normal(0, 0.1, weight.shape), dtype=torch.float32)
        judge.step()
    moments = {
        name: tensors(momentum0=judge.state[weight]["exp_avg"], momentum1=judge.state[weight]["exp_avg_sq"])
        for name, weight in weights.items()
    }
    stored = tensors(**{name: weight.detach() for name, weight in weights.items()})
    write_checkpoint(Checkpoint(stored, {}, OptimizerState(3, 1e-3, moments)), tmp_path / "checkpoint")
    step = pg.rewrite(case.training, checkpoint=tmp_path / "checkpoint")
    batch = {name: case.inputs[name] for name in ("input", "labels")}

    gradients, trainer = run_model(step, batch), pg.Trainer(step, threads=1)
    trainer.step(batch)
    for name, weight in weights.items():
        weight.grad = torch.tensor(gradients[f"{name}_grad"])
    judge.step()
    for name, weight in weights.items():
        np.testing.assert_allclose(trainer.state()[name], weight.detach(), atol=1e-6)
    assert not any(value.name.startswith("checkpoint/") for value in trainer.step_graph().graph.input)
    with pytest.warns(pg.PoolGradWarning, match="sgd starts without it"):
        pg.Trainer(step, "sgd")
