"""Language models with caches, against Python. Run by `.ci/slow javascript-package`."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.javascript.support import OPEN
from tests.support.decoders import LEFT, UNMASKED, load

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["llama-builder-int4", "gpt2-optimum-merged"])
def test_the_mask_is_optional_and_the_inference_model_has_its_caches(node, exported, tmp_path, name):
    path = exported(model := load(name), loss="next-token", lora=["*q_proj*", "*v_proj*"])
    code = """await trainer.save(shipped, { inference: true });
        const losses = [await trainer.step(left), await trainer.step(unmasked)];
        losses.push((await trainer.evaluate(left)).loss);
        return [losses, await trainer.predict(left)]"""
    shipped = tmp_path / "shipped.onnx"
    losses, outputs = node.run(OPEN + code, path=path, shipped=shipped, left=LEFT, unmasked=UNMASKED)
    python, is_real = pg.Trainer(path), LEFT["attention_mask"] > 0
    assert losses == pytest.approx(
        [python.step(LEFT), python.step(UNMASKED), python.evaluate(LEFT).loss], 1e-4
    )
    np.testing.assert_allclose(outputs["logits"][is_real], python.predict(LEFT)["logits"][is_real], atol=1e-3)
    assert onnx.load(shipped).graph.input == model.graph.input
