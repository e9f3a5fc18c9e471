import onnx_ir as ir
import pytest

from onnx_poolgrad.export.losses.averaging import Averaging, Kind
from onnx_poolgrad.graph.shape_inference import infer_model

NET = """
<ir_version: 10, opset_import: ["": 18]>
net (float[4, 1] x) => (float loss) {{
    row = Squeeze(x)
    combined = {op_type}(x, {other})
    numbers = Cast<to = 1>(combined)
    loss = ReduceMean<keepdims = 0>(numbers)
}}
"""


@pytest.mark.parametrize("op_type", ["Sub", "Max", "Pow", "GreaterOrEqual"])
@pytest.mark.parametrize(("other", "kind"), [("x", Kind.MEAN), ("row", Kind.UNKNOWN)])
def test_a_loss_over_all_pairs_of_a_fixed_batch_is_no_mean_over_its_samples(op_type, other, kind):
    model = ir.from_onnx_text(NET.format(op_type=op_type, other=other))
    infer_model(model)
    assert Averaging(model, model.graph.outputs[0], 0, 4).kind is kind
