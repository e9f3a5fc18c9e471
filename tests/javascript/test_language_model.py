"""LoRA on a pretrained model of 4 bits, in a page. Run by `.ci/slow javascript-language-model`."""

import contextlib
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import tokenizers

import onnx_poolgrad as pg
from benchmarks.language.__main__ import SMALL, write_models
from tests.javascript.hosts import opened_page
from tests.support.corpus import ROOT

pytestmark = pytest.mark.slow

FOLDER = ROOT / ".cache/language" / SMALL
TOKENS, STEPS = 256, 3


def megabytes(process, file, field):
    return int(Path(f"/proc/{process.pid}/{file}").read_text().partition(f"{field}:")[2].split()[0]) * 1024e-6


class PeakMemory(threading.Thread):
    """Of the page's process, and of all of Chromium's together, with and without its mapped program files."""

    def __init__(self):
        super().__init__(daemon=True)
        self.page, self.whole, self.allocated, self.is_done = 0, 0, 0, threading.Event()

    def run(self):
        while not self.is_done.wait(0.05):
            with contextlib.suppress(psutil.NoSuchProcess, OSError, IndexError):  # A process has ended.
                browser = [x for x in psutil.Process().children(recursive=True) if "chrom" in x.name()]
                whole, files = (
                    sum(megabytes(x, "smaps_rollup", field) for x in browser) for field in ("Pss", "Pss_File")
                )
                self.whole, self.allocated = max(self.whole, whole), max(self.allocated, whole - files)
                self.page = max([self.page, *(megabytes(x, "status", "VmHWM") for x in browser)])


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_lora_steps_follow_python_in_under_a_gigabyte(site, precision):
    write_models(FOLDER)
    path = site / f"lora-{precision}.onnx"
    flags = ["--loss=next-token", "--lora=*_proj*", "--optimizer=adamw", f"--precision={precision}"]
    export = [sys.executable, "-m", "onnx_poolgrad", "export", FOLDER / "int4/model.onnx", "-o", path]
    subprocess.run([*export, *flags], check=True, stdout=subprocess.DEVNULL)
    tokenizer = tokenizers.Tokenizer.from_file(str(FOLDER / "int4/tokenizer.json"))
    tokens = np.array([tokenizer.encode((ROOT / "docs/training.md").read_text()).ids[:TOKENS]])
    batch, python = {"input_ids": tokens, "labels": tokens}, pg.Trainer(path)
    expected = [python.step(batch) for _ in range(STEPS)]

    with opened_page(site) as page:
        (peak := PeakMemory()).start()
        page.run("window.trainer = await Trainer.create(path)", path=path.name)
        losses, seconds = [], []
        for _ in range(STEPS):
            began = time.perf_counter()
            losses.append(page.run("return trainer.step(batch)", batch=batch))
            seconds.append(time.perf_counter() - began)
            assert not page.warnings
        peak.is_done.set()
    print(f"\n{precision}: {losses}, Python {expected}; {min(seconds):.1f} s a step")
    print(f"MB: page {peak.page:.0f}, Chromium {peak.allocated:.0f}, with its program files {peak.whole:.0f}")
    assert losses == pytest.approx(expected, 1e-4 if precision == "float32" else 2e-3)
    assert losses[-1] < losses[0] and 100 < peak.page < 1000 and 100 < peak.allocated < 1000
