import numpy as np
import onnx

import onnx_poolgrad as pg
from tests.support.heads import net, normal
from tests.support.sessions import run_model


def test_predict_gives_outputs_of_strings():
    forward = net(
        "y = Softmax(z) i = ArgMax<axis = 1, keepdims = 0>(y) label = Gather(table, i)",
        outputs="float[n, 4] y, string[n] label",
        table=np.array(list("abcd"), object),
    )
    batch = {"x": normal(6, 3)}
    got = pg.Trainer(pg.export_training_graph(forward)).predict(batch)
    assert got["label"].tolist() == run_model(forward, batch)["label"].tolist()


def test_predict_fuses_the_layers_that_the_step_does(tmp_path, monkeypatch):
    forward = net(
        "s = Sigmoid(z) silu = Mul(z, s) shift = CastLike(whole, silu) y = Add(silu, shift)",
        outputs="float[n, 4] y",
        whole=np.arange(4),
    )
    trainer, batch = pg.Trainer(pg.export_training_graph(forward, "mse")), {"x": normal(6, 3)}
    monkeypatch.setenv("ONNX_POOLGRAD_DUMP", str(tmp_path))
    np.testing.assert_allclose(trainer.predict(batch)["y"], run_model(forward, batch)["y"], atol=1e-6)
    (recognised,) = tmp_path.glob("*recognise_layers.onnx")
    ops = {node.op_type for node in onnx.load(recognised).graph.node}
    assert "Activation" in ops
    assert not ops & {"Sigmoid", "CastLike"}
