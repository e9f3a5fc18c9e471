"""Chooses between onnxruntime's providers and XLA."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_poolgrad.errors import UsageError, needing_extra
from onnx_poolgrad.runtime.placement import Placement, Provider

XLA = "xla"


def place(threads: int | None, providers: Sequence[Provider] | None) -> Placement:
    given = (
        [providers] if isinstance(providers, str) else providers if isinstance(providers, Sequence) else ()
    )
    for provider in given:
        match (provider, {}) if isinstance(provider, str) else provider:
            case (str(name), dict(settings)) if name.lower() == XLA:
                if len(given) > 1:
                    raise UsageError(f"{XLA} runs the whole graph, so it goes with no other provider")
                with needing_extra(XLA, f"the provider {XLA}"):
                    from onnx_poolgrad.runtime.xla.placement import XlaPlacement
                    from onnx_poolgrad.runtime.xla.runner import XlaRunner
                return XlaPlacement(threads, settings, XlaRunner)
    return Placement(threads, providers)
