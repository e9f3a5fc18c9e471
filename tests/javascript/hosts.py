"""Runs JavaScript snippets, under Node or in a page, with arrays going in and coming out."""

import contextlib
import functools
import http.server
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np

from tests.support.corpus import ROOT

HERE = Path(__file__).parent
WORKSPACE = ROOT / "models" / "browser"


class JavaScriptError(Exception):
    pass


class Host:
    def __init__(self, *command, folder):
        self.folder, self.warnings = folder, []
        self._process = subprocess.Popen(
            ["node", *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=with_chromium()
        )

    def run(self, code, **arguments):
        print(
            json.dumps([code, json.dumps(arguments, default=_encode)]), file=self._process.stdin, flush=True
        )
        reply = json.loads(self._process.stdout.readline(), object_hook=_decode)
        self.warnings = reply["warnings"]
        if "error" in reply:
            fault = JavaScriptError(reply["error"])
            fault.stack = reply["stack"]
            raise fault
        return reply.get("result")

    def close(self):
        self._process.communicate(timeout=60)


def with_chromium():
    return {"CHROMIUM": shutil.which("chromium") or ""} | dict(os.environ)


class _QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


class _IsolatingHandler(_QuietHandler):
    def end_headers(self):
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()


@contextlib.contextmanager
def served(folder, is_isolated=False):
    handler = functools.partial(_IsolatingHandler if is_isolated else _QuietHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@contextlib.contextmanager
def opened_page(site, is_isolated=False):
    with (
        served(site, is_isolated) as url,
        contextlib.closing(Host(HERE / "in_chromium.mjs", url, folder=site)) as host,
    ):
        yield host


def _encode(value):
    if isinstance(value, Path):
        return str(value)
    data = [str(item).replace("inf", "Infinity") for item in value.astype(float).ravel().tolist()]
    return {"tensor": value.dtype.name, "dims": value.shape, "data": data}


def _decode(fields):
    if "tensor" not in fields:
        return fields
    dtype = {"bfloat16": "float32", "string": object}.get(fields["tensor"], fields["tensor"])
    items = [item == "1" for item in fields["data"]] if dtype == "bool" else fields["data"]
    return np.array(items, dtype).reshape(fields["dims"])
