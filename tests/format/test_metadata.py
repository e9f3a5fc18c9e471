import onnx
import onnx_ir as ir
import pytest

from onnx_poolgrad.errors import FileError, ModelError
from onnx_poolgrad.format.metadata import decode_model, encode_model, json_entry


def test_an_entry_is_parsed_and_a_missing_one_has_the_default():
    with json_entry({"k": '{"a": [1]}'}, "k") as given, json_entry({}, "k", "[2]") as missing:
        assert (given, missing) == ({"a": [1]}, [2])


@pytest.mark.parametrize("text", ["{", "[]", "{}", '{"a": 1}', '{"a": {"b": "x"}}'])
@pytest.mark.parametrize("error", [ModelError, FileError])
def test_an_entry_of_the_wrong_form_is_named(text, error):
    with (
        pytest.raises(error, match="entry k is damaged"),
        json_entry({"k": text}, "k", error=error) as fields,
    ):
        int(fields["a"].get("b"))


def test_a_model_survives_as_text_unless_that_is_cut():
    model = ir.from_proto(
        onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 17]> g(float x) => (float y) {y = Neg(x)}'
        )
    )
    text = encode_model(model)
    assert [node.op_type for node in decode_model(text).graph] == ["Neg"]
    with pytest.raises(ValueError, match="holds no model"):
        decode_model(text[:-8])
