"""The page on the public operators says what the code does."""

import re
from pathlib import Path

from onnx_poolgrad.graph.window import WINDOW_ATTRIBUTES
from onnx_poolgrad.operators.registry import SCHEMAS

PAGE = (Path(__file__).parents[2] / "docs/operators.md").read_text(encoding="utf-8")


def test_the_signatures_are_the_schemas():
    rows = re.findall(r"^\| `([A-Z]\w+)` \| (.*?) \| (.*?) \|(.*)\|$", PAGE, re.M)
    assert {row[0] for row in rows} == {name for name in SCHEMAS if "Pool" in name or "Roi" in name}
    for op, inputs, outputs, listed in rows:
        attributes = {*re.findall(r"`(\w+)`", listed), *([] if "Roi" in op else ["channels_last"])}
        attributes |= set(WINDOW_ATTRIBUTES if "window" in listed else ())
        schema = SCHEMAS[op]
        assert (inputs, outputs) == (", ".join(schema.inputs), ", ".join(schema.outputs))
        assert attributes == set(schema.attributes)
