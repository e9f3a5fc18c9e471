import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.support.images import TINTS, image_classifier, write_images


def trainer_for(labels):
    model, table = image_classifier(), np.array(labels, object if isinstance(labels[0], str) else np.int64)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    model.graph.node.append(onnx.helper.make_node("ArgMax", ["scores"], ["best"], axis=1, keepdims=0))
    model.graph.node.append(onnx.helper.make_node("Gather", ["table", "best"], ["label"]))
    kind = model.graph.initializer[-1].data_type
    model.graph.output.append(onnx.helper.make_tensor_value_info("label", kind, ["n"]))
    return pg.Trainer(pg.export_training_graph(model), threads=1)


@pytest.mark.parametrize("labels", [["plum", "apple", "lime"], [2, 0, 1], [30, 4, 200]])
def test_folders_are_matched_to_the_models_own_labels(tmp_path, labels):
    plain, named = write_images(tmp_path / "plain", 2), write_images(tmp_path / "named", 2)
    for tint in TINTS:
        (named / tint).rename(named / f"old {tint}")
    for tint, label in zip(TINTS, labels, strict=True):
        (named / f"old {tint}").rename(named / str(label))
    expected = trainer_for([0, 1, 2]).evaluate(plain).loss
    assert trainer_for(labels).evaluate(named).loss == pytest.approx(expected, rel=1e-6)


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(pg.PoolGradError, match="the graph's classes are '1', '2', '3'"):
        trainer_for([1, 2, 3]).fit(write_images(tmp_path, 1))
