"""Runs the C++ example twice, and expects this machine's weights: compare COMMAND..., less the bundle."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from models.apps.make_bundle import batch, make_trainer

trainer = make_trainer()
with tempfile.TemporaryDirectory() as folder:
    trainer.save_bundle(folder)
    for _ in range(2):
        print(subprocess.check_output([*sys.argv[1:], folder], text=True), end="")
    for step in range(200):
        trainer.step(batch(step))
    expected = trainer.state()
    trainer.load_state(Path(folder, "state.safetensors"))
for name, value in trainer.state().items():
    np.testing.assert_allclose(value, expected[name], atol=1e-4, err_msg=name)
print("the state is Python's")
