"""`evaluate` and `predict` compute attention as the step does."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.autodiff.test_left_padding import DECODERS, LEFT, RIGHT, batch, decoder
from tests.autodiff.test_onnx_attention import FLAGS, HEADS, attention, truth


@pytest.mark.parametrize("kind", ["plain", "rotary"])
def test_left_padding_gives_the_loss_of_right_padding(kind):
    net = decoder(**DECODERS[kind])
    trainer, losses = pg.Trainer(pg.export_training_graph(net, "next-token"), threads=1), []
    for order in (RIGHT, LEFT):
        data = batch(net, order)
        data["labels"] = np.where(data["attention_mask"], data["input_ids"], -100)
        losses += [trainer.step(data, 0), trainer.evaluate(data).loss]
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-5)


def test_a_mask_that_the_kernel_refuses():
    example = attention("softcap = 1.5", **HEADS, m=FLAGS[:, :, :1])
    model, feeds = example.model(), example.feeds(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop("k"), "k"))
    trainer = pg.Trainer(pg.export_training_graph(model, "mse", train="k"), threads=1)
    np.testing.assert_allclose(trainer.predict(feeds)["y"], truth(example)[0]["y"], atol=1e-5)
