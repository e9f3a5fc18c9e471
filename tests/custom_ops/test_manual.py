"""docs/operators.md says what the code does."""

import re
from pathlib import Path

from onnx_poolgrad.schemas import SCHEMAS
from onnx_poolgrad.window import WINDOW_ATTRIBUTES

PAGE = (Path(__file__).parents[2] / "docs/operators.md").read_text()


def test_the_signatures_are_the_schemas():
    rows = re.findall(r"^\| `([A-Z]\w+Pool\w*|MaxPool\w+)` \| (.*?) \| (.*?) \|(.*)\|$", PAGE, re.M)
    assert {row[0] for row in rows} == set(SCHEMAS)
    for op, inputs, outputs, listed in rows:
        attributes = {"channels_last", *re.findall(r"`(\w+)`", listed)}
        attributes |= set(WINDOW_ATTRIBUTES if "window" in listed else ())
        schema = SCHEMAS[op]
        assert (inputs, outputs) == (", ".join(schema.inputs), ", ".join(schema.outputs))
        assert attributes == set(schema.attributes)
