import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.torch import export_module
from tests.support import heads
from tests.support.encoders import Encoder, exported, masked_mean, tokens
from tests.support.sessions import run_model
from tests.support.training import assert_gradients_match, classifier, forward_of, labelled, names


def pairs(count):
    return tokens(count, 3) | tokens(count, 7, seed=1, prefix="paired_")


def similarities(net, batch):
    """As in sentence-transformers' MultipleNegativesRankingLoss."""
    arrays = list(map(torch.tensor, batch.values()))
    sides = [arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]]
    first, second = (y if (y := net(*side)).ndim == 2 else masked_mean(y, side[1]) for side in sides)
    return 20 * nn.functional.cosine_similarity(first[:, None], second[None], dim=2)


def torch_loss(net, batch):
    logits = similarities(net, batch)
    return nn.functional.cross_entropy(logits, torch.arange(len(logits)))


@pytest.fixture(scope="module")
def step():
    return pg.export_training_graph(exported(Encoder(), tokens(2), ["last_hidden_state"]), "contrastive")


def test_tokens_are_pooled_by_the_mask(step):
    net = Encoder()
    assert_gradients_match(run_model(step, pairs(5)), net, torch_loss(net, pairs(5)))


def test_the_models_own_embedding_is_taken():
    forward = exported(Encoder(lambda _, h, mask: (h, h[:, 0])), tokens(2), ["tokens", "sentence_embedding"])
    step, net = pg.export_training_graph(forward, "contrastive"), Encoder(lambda _, h, mask: h[:, 0])
    assert_gradients_match(run_model(step, pairs(5)), net, torch_loss(net, pairs(5)))


def test_images_with_batch_norm_train_as_in_pytorch():
    net = classifier(nn.BatchNorm2d(4)).train()
    batch = {"input": labelled(4)["input"], "paired_input": labelled(4, seed=1)["input"]}
    trainer = pg.Trainer(pg.export_training_graph(forward_of(net), "contrastive", "sgd", learning_rate=0.1))
    (loss := torch_loss(net, batch)).backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    assert trainer.step(batch) == pytest.approx(loss.item(), rel=1e-5)
    for name, array in trainer.state().items():
        np.testing.assert_allclose(array, net.state_dict()[name], atol=1e-5, err_msg=name)


@pytest.mark.filterwarnings("error")
def test_it_scores_all_pairs_as_one_batch_and_ships_the_plain_net():
    forward = exported(Encoder(dropout=0.1), tokens(2), ["last_hidden_state"])
    trainer, data = pg.Trainer(pg.export_training_graph(forward, "contrastive"), learning_rate=0.05), pairs(9)
    before, logits = trainer.evaluate(data, batch_size=2), similarities(Encoder(), data)
    assert before.loss == pytest.approx(torch_loss(Encoder(), data).item(), rel=1e-5)
    assert before.accuracy == (logits.argmax(1) == torch.arange(9)).sum().item() / 9
    trainer.fit(data, 20, 4)
    assert trainer.evaluate(data).loss < before.loss / 2
    shipped = trainer.inference_model()
    onnx.checker.check_model(shipped, full_check=True)
    assert names(shipped.graph.input) == names(forward.graph.input)
    expected = run_model(shipped, tokens(9, 3), library=False)["last_hidden_state"]
    np.testing.assert_allclose(trainer.predict(data)["last_hidden_state"], expected, atol=1e-5)


class Quirky(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return nn.functional.dropout(y, 0.5) if self.training else y + x.flip(1).exp()


def test_both_sides_are_scored_as_the_module_computes_in_eval():
    torch.manual_seed(0)
    net, data = Quirky(3, 3), {"x": heads.normal(5, 3), "paired_x": heads.normal(6, 3)[1:]}
    trainer = pg.Trainer(pg.export_training_graph(export_module(net, torch.zeros(2, 3)), "contrastive"))
    assert trainer.evaluate(data).loss == pytest.approx(torch_loss(net.eval(), data).item(), rel=1e-5)
    np.testing.assert_allclose(*trainer.predict(data).values(), net(torch.tensor(data["x"])).detach(), 1e-5)
    assert np.isfinite(trainer.step(data))


def test_what_would_lose_the_negatives_is_refused(step):
    with pytest.raises(pg.PoolGradError, match="cannot be split"):
        pg.Trainer(step, accumulate=2).step(pairs(4))
    with pytest.raises(pg.PoolGradError, match="several pairs"):
        pg.Trainer(step).fit(pairs(4), batch_size=1)
    with pytest.raises(pg.PoolGradError, match="numbers of samples differ"):
        pg.Trainer(step).step(tokens(3) | tokens(4, prefix="paired_"))
    with pytest.raises(pg.PoolGradError, match="fixed at 1"), pytest.warns(match="a sample at a time"):
        pg.export_training_graph(heads.net("y = Softmax<axis = 0>(z)", x="1, 3"), "contrastive")
    with pytest.raises(pg.PoolGradError, match="list of losses"):
        pg.export_training_graph(forward_of(classifier()), ["contrastive"])
