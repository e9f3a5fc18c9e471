"""Files that earlier releases wrote must keep opening, whole. The samples are never written again.

Each folder of tests/stored is one format version. Its files all come from the corpus case `resnet_bn`:

    rewritten-<target>.onnx  rewrite --checkpoint, for each target
    exported.onnx            export --optimizer adamw
    trained.onnx             exported.onnx after two epochs on the case's batch, in batches of 2, at --lr 0.01
    inference.onnx           the inference model of trained.onnx

Its folder between-updates has a float16 net with class weights, and a recipe that accumulates three steps:

    step.onnx                export --optimizer adamw --target standard
    stopped.onnx             after 11 steps of four epochs on data.npz; stopped.safetensors is its state
    finished.npz             the last three epochs' losses, and the weights, as that release went on to them

format-2/bundle/app is a bundle of format 1, from between two updates with LoRA, dropout and averages.
finished.npz beside it has a batch, the losses of five more steps on it, and then the prediction.

format-1/constant-gradient.onnx is export --optimizer adamw --target extensions of the loss mean(x w) + s.

format-1/native-layers has the kinds of file that came with the operators for layers:

    exported.onnx            export --optimizer adamw
    recipe.onnx              exported.onnx after five steps, with accumulation, clipping and a schedule
    lora.onnx                export --optimizer adamw --lora '*'
    adapters.safetensors     the state of lora.onnx after three steps
    tokens.onnx              export --loss next-token of tokens-forward.onnx, which has attention and a GRU
"""

import shutil

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.support.c_trainer import CTrainer
from tests.support.corpus import ROOT, Case
from tests.support.gradients import assert_gradients_match
from tests.support.recipe import BareLoop
from tests.support.sessions import run_model

CASE = Case("resnet_bn")
DATA = {name: CASE.inputs[name] for name in ("input", "labels")}
LAYERS = ROOT / "tests" / "stored" / "format-1" / "native-layers"


@pytest.fixture(params=sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["kernels", "fallbacks"])
def with_or_without_library(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr("onnx_poolgrad.runtime.opening.find_library", lambda: None)
        monkeypatch.setattr("onnx_poolgrad.export.self_check.find_library", lambda: None)


def outputs_of(model, feeds=DATA):
    session = pg.create_session(model)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


@pytest.mark.parametrize(
    "name", ["rewritten-custom", "rewritten-standard", "rewritten-extensions", "exported"]
)
def test_a_step_graph_gives_the_truth_and_can_be_rewritten(folder, name):
    CASE.assert_matches(outputs_of(folder / f"{name}.onnx"))
    CASE.assert_matches(run_model(pg.rewrite(folder / f"{name}.onnx", "standard"), DATA, library=False))


def test_a_rewritten_graph_still_holds_its_inference_model(folder):
    scores = pg.Trainer(folder / "rewritten-custom.onnx").evaluate(DATA)
    assert scores.loss == pytest.approx(Case("resnet_frozen_bn").loss, rel=1e-5)


def test_training_resumes_where_it_stopped(folder):
    unbroken = pg.Trainer(folder / "exported.onnx", learning_rate=0.01).fit(DATA, epochs=4, batch_size=2)
    assert pg.Trainer(folder / "trained.onnx").fit(DATA, epochs=2) == pytest.approx(unbroken[2:], rel=1e-3)


def test_the_inference_model_is_the_trained_one(folder):
    feeds = {"input": DATA["input"]}
    stored = run_model(onnx.load(folder / "inference.onnx"), feeds, library=False)
    derived = run_model(pg.Trainer(folder / "trained.onnx").inference_model(), feeds, library=False)
    np.testing.assert_allclose(derived["output"], stored["output"], atol=1e-5)


@pytest.mark.parametrize("as_state", [False, True], ids=["checkpoint", "state file"])
def test_a_run_goes_on_from_between_two_updates_as_its_release_did(folder, as_state):
    folder /= "between-updates"
    trainer = pg.Trainer(folder / ("step.onnx" if as_state else "stopped.onnx"))
    if as_state:
        trainer.load_state(folder / "stopped.safetensors")
    expected = dict(np.load(folder / "finished.npz"))
    # Format 1 rounded each gradient to float16.
    np.testing.assert_allclose(trainer.fit(folder / "data.npz", 3), expected.pop("losses"), rtol=1e-3)
    for name, weight in expected.items():
        np.testing.assert_allclose(trainer.state()[f"optimizer/{name}/float32"], weight, atol=2e-4)


@pytest.mark.parametrize(
    "path", [LAYERS / "recipe.onnx", LAYERS.parent / "trained.onnx"], ids=lambda x: x.stem
)
def test_a_checkpoint_that_is_saved_again_has_its_recipe_for_a_bare_session(path):
    trainer = pg.Trainer(path)
    bare = BareLoop(trainer.step_graph())
    for _ in range(4):
        assert bare.step(DATA)["loss"] == pytest.approx(trainer.step(DATA), rel=1e-4)


def test_an_optimizer_that_has_a_constant_gradient_built_in_still_trains():
    with pytest.warns(pg.PoolGradWarning, match="'s'.*constant gradient"):
        trainer = pg.Trainer(LAYERS.parent / "constant-gradient.onnx", learning_rate=0.5)
    before = trainer.state()
    trainer.step({"x": np.ones((2, 4), "f")})
    for name in ("w", "s"):  # AdamW's first step is as long as the rate.
        np.testing.assert_allclose(trainer.state()[name], before[name] * (1 - 0.5 * 0.01) - 0.5, atol=1e-6)


def test_a_step_of_native_layers_gives_the_truth(with_or_without_library):
    CASE.assert_matches(outputs_of(LAYERS / "exported.onnx"))
    CASE.assert_matches(run_model(pg.rewrite(LAYERS / "exported.onnx"), DATA, library=False))


def assert_goes_on_alike(resumed, unbroken, steps_taken):
    losses = [unbroken.step(DATA) for _ in range(steps_taken + 4)]
    assert [resumed.step(DATA) for _ in range(4)] == pytest.approx(losses[steps_taken:], rel=1e-3)


def test_a_recipe_resumes_between_two_updates():
    recipe = {"accumulate": 2, "max_grad_norm": 1, "schedule": "cosine", "warmup": 2, "total_updates": 8}
    unbroken = pg.Trainer(LAYERS / "exported.onnx", learning_rate=0.01, **recipe)
    assert_goes_on_alike(pg.Trainer(LAYERS / "recipe.onnx"), unbroken, steps_taken=5)


def test_adapters_resume_from_their_state_file():
    resumed, unbroken = (pg.Trainer(LAYERS / "lora.onnx", learning_rate=0.01) for _ in range(2))
    resumed.load_state(LAYERS / "adapters.safetensors")
    assert_goes_on_alike(resumed, unbroken, steps_taken=3)


def test_a_bundle_goes_on_as_its_release_did(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-2/bundle", tmp_path / "bundle")
    batch = dict(np.load(folder / "finished.npz"))
    losses, prediction = batch.pop("losses"), batch.pop("y")
    with CTrainer(folder / "app") as trainer:
        np.testing.assert_allclose([trainer.step(batch) for _ in losses], losses, rtol=1e-4)
        trainer.call("save")
    shipped = run_model(onnx.load(folder / "app/model.onnx"), {"x": batch["x"]}, library=False)
    np.testing.assert_allclose(shipped["y"], prediction, atol=1e-4)


def test_a_step_over_tokens_agrees_with_a_new_export(with_or_without_library):
    tokens = np.random.default_rng(0).integers(300, size=(2, 5))
    feeds = {"input": tokens, "labels": tokens, "random_seed": np.array(1)}
    new = pg.export_training_graph(LAYERS / "tokens-forward.onnx", "next-token", seed_input=True)
    expected, stored = run_model(new, feeds), outputs_of(LAYERS / "tokens.onnx", feeds)
    assert_gradients_match({name: stored[name] for name in expected}, expected)
