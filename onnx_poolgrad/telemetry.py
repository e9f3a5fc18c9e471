"""Keeps onnxruntime from uploading usage events and storing a device id, as its official builds do."""

from __future__ import annotations

import os
import sys

_SWITCH = "ORT_DISABLE_TELEMETRY"


def disable_telemetry() -> None:
    """onnxruntime reads the switch as it is imported. A user who has set it keeps their choice."""
    if os.environ.get(_SWITCH):
        return
    os.environ[_SWITCH] = "1"
    # Too late for the device id, but not for the events that describe models and sessions.
    if (started := sys.modules.get("onnxruntime")) is not None:
        started.disable_telemetry_events()
