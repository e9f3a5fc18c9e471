"""docs/operators.md says what the code does."""

import re
from pathlib import Path

from onnx_poolgrad.schemas import SCHEMAS
from onnx_poolgrad.window import WINDOW_ATTRIBUTES

PAGE = (Path(__file__).parents[2] / "docs/operators.md").read_text()


def test_the_signatures_are_the_schemas():
    rows = re.findall(r"^\| `([A-Z]\w+Pool\w*|MaxPool\w+|Roi\w+)` \| (.*?) \| (.*?) \|(.*)\|$", PAGE, re.M)
    assert {row[0] for row in rows} == {name for name in SCHEMAS if "Pool" in name or "Roi" in name}
    for op, inputs, outputs, listed in rows:
        attributes = {*re.findall(r"`(\w+)`", listed), *(() if "Roi" in op else ["channels_last"])}
        attributes |= set(WINDOW_ATTRIBUTES if "window" in listed else ())
        schema = SCHEMAS[op]
        assert (inputs, outputs) == (", ".join(schema.inputs), ", ".join(schema.outputs))
        assert attributes == set(schema.attributes)
