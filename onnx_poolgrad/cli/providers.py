"""Reads --provider and --devices."""

from __future__ import annotations

import argparse

from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.runtime.placement import Provider
from onnx_poolgrad.runtime.providers import XLA


def providers_of(options: argparse.Namespace) -> list[Provider] | None:
    if options.devices is None:
        return options.provider and list(options.provider)
    if [name.lower() for name in options.provider or ()] != [XLA]:
        raise UsageError(f"--devices needs --provider {XLA}, and no other provider")
    return [(XLA, {"devices": options.devices})]
