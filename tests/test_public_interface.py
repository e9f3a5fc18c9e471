"""Pins what programs may rely on. A change or a removal needs its upgrade step in CHANGELOG.md."""

import argparse
import inspect
import json
from pathlib import Path

import onnx_poolgrad as pg
from onnx_poolgrad.cli.parser import build_parser
from onnx_poolgrad.graph.domains import DOMAIN, DOMAIN_VERSION
from onnx_poolgrad.operators.registry import SCHEMAS

PINNED = Path(__file__).with_name("public_interface.json")


def signature_of(function):
    parameters = [
        item.replace(annotation=item.empty) for item in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def python_names(module, prefix):
    for name in module.__all__:
        item, path = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(item):
            yield from python_names(item, path)
        elif inspect.isfunction(item):
            yield path + signature_of(item)
        elif inspect.isclass(item) and not issubclass(item, Exception):
            yield path + signature_of(item)
            for method, function in inspect.getmembers(item, inspect.isfunction):
                if not method.startswith("_"):
                    yield f"{path}.{method}{signature_of(function)}"
        else:
            yield path


def command_lines():
    (commands,) = (
        action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)
    )
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar]:
                yield from (f"{command} {flag} {choice}".strip() for choice in action.choices or [""])


def current_interface():
    return {
        "python": [
            *python_names(pg, "pg"),
            *python_names(pg.torch, "pg.torch"),
            *python_names(pg.ort_training, "pg.ort_training"),
        ],
        "commands": list(command_lines()),
        "operators": [
            f"{DOMAIN} {DOMAIN_VERSION} {name}({', '.join(schema.inputs)}) -> {', '.join(schema.outputs)}"
            f" [{', '.join(schema.attributes)}]"
            for name, schema in sorted(SCHEMAS.items())
            if "Pool" in name or "Roi" in name  # The others are internal.
        ],
    }


def test_the_interface_is_the_pinned_one():
    assert current_interface() == json.loads(PINNED.read_text())
