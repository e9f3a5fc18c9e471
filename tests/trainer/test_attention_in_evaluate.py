"""`evaluate` and `predict` compute attention as the step does."""

import copy
import functools

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import onnx_poolgrad as pg
from tests.autodiff.test_left_padding import DECODERS, LEFT, RIGHT, TOKENS, batch, decoder
from tests.autodiff.test_onnx_attention import FLAGS, HEADS, attention, truth
from tests.support.sessions import run_model


@pytest.mark.parametrize("has_other_input", [False, True])
@pytest.mark.parametrize("kind", DECODERS)
def test_left_padding_gives_the_loss_of_right_padding(kind, has_other_input):
    net = decoder(**DECODERS[kind])
    logits = torch.tensor(run_model(net, batch(net, RIGHT))["logits"])
    expected = functional.cross_entropy(logits[:, :-1].mT, torch.tensor(TOKENS[:, 1:]), ignore_index=0).item()
    # Export cannot move the padding of a net that has inputs whose meaning it does not know.
    other = {"other": np.zeros(3, np.float32)} if has_other_input else {}
    data_for = functools.partial(batch, copy.deepcopy(net))
    net.graph.input.extend(onnx.helper.make_tensor_value_info(name, 1, ["B"]) for name in other)
    trainer, losses = pg.Trainer(pg.export_training_graph(net, "next-token"), threads=1), []
    for order in (RIGHT, LEFT):
        data = data_for(order) | other
        data["labels"] = np.where(data["attention_mask"], data["input_ids"], -100)
        losses += [trainer.step(data, 0), trainer.evaluate(data).loss]
    assert losses == pytest.approx([expected] * 4, rel=1e-5)


def test_a_mask_that_the_kernel_refuses():
    example = attention("softcap = 1.5", **HEADS, m=FLAGS[:, :, :1])
    model, feeds = example.model(), example.feeds(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop("k"), "k"))
    trainer = pg.Trainer(pg.export_training_graph(model, "mse", train="k"), threads=1)
    np.testing.assert_allclose(trainer.predict(feeds)["y"], truth(example)[0]["y"], atol=1e-5)
