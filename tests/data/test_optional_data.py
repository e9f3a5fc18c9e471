"""Data inputs that have a default."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg

_STEP = """<ir_version: 8, opset_import: ["" : 18]>
step (float[N] x, float w, int64[?] x_lengths) => (float loss, float w_grad)
<float w = {2}, int64[1] x_lengths = {1}> {
    lengths = Cast<to = 1>(x_lengths)
    scaled = Mul(x, lengths)
    w_grad = ReduceMean<keepdims = 0>(scaled)
    items = Mul(scaled, w)
    loss = ReduceMean<keepdims = 0>(items)
}"""


def test_optional_data_is_batched_when_given_and_else_has_its_default():
    trainer = pg.Trainer(onnx.parser.parse_model(_STEP), "sgd", learning_rate=0.0, threads=1)
    x, lengths = np.float32([1, 2, 3, 4]), np.int64([5, 0, 2, 1])
    for _ in range(2):
        assert trainer.step({"x": x, "x_lengths": lengths}) == pytest.approx(2 * (x * lengths).mean())
        assert trainer.step({"x": x}) == pytest.approx(2 * x.mean())
    for data in ({"x": x, "x_lengths": lengths}, [(x[:2], lengths[:2]), (x[2:], lengths[2:])]):
        size = 2 if isinstance(data, dict) else None
        assert trainer.fit(data, batch_size=size) == pytest.approx([2 * (x * lengths).mean()])


@pytest.mark.parametrize(
    ("name", "message"), [("input_lengths", "its lengths are 'x_lengths'"), ("w", "is stored")]
)
def test_data_that_a_default_would_replace_is_refused(name, message):
    trainer, data = pg.Trainer(onnx.parser.parse_model(_STEP), "sgd", threads=1), {"x": [1, 2], name: [3, 4]}
    for source in (data, [data]):
        with pytest.raises(pg.PoolGradError, match=message):
            trainer.fit(source)
