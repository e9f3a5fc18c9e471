"""The pages on our operators say what the code does."""

import re
from pathlib import Path

from onnx_poolgrad.graph.window import WINDOW_ATTRIBUTES
from onnx_poolgrad.operators.registry import SCHEMAS

DOCS = Path(__file__).parents[2] / "docs"
PAGES = (DOCS / "operators.md").read_text() + (DOCS / "layer-operators.md").read_text()


def test_the_signatures_are_the_schemas():
    rows = re.findall(r"^\| `([A-Z]\w+)` \| (.*?) \| (.*?) \|(.*)\|$", PAGES, re.M)
    assert {row[0] for row in rows} == {name for name in SCHEMAS if "Recurrence" not in name}
    for op, inputs, outputs, listed in rows:
        is_pool = "Pool" in op and "Roi" not in op
        attributes = {*re.findall(r"`(\w+)`", listed), *(["channels_last"] if is_pool else [])}
        attributes |= set(WINDOW_ATTRIBUTES if "window" in listed else ()) - {"" if is_pool else "ceil_mode"}
        schema = SCHEMAS[op]
        assert (inputs, outputs) == (", ".join(schema.inputs), ", ".join(schema.outputs))
        assert attributes == set(schema.attributes)
