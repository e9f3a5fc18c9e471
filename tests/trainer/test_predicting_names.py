import numpy as np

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
