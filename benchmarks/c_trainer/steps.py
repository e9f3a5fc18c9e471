"""What steps.cc does, in Python: steps STEP THREADS BATCH"""

import sys

import numpy as np

import onnx_poolgrad as pg

if __name__ == "__main__":
    trainer, batch = pg.Trainer(sys.argv[1], threads=int(sys.argv[2])), dict(np.load(sys.argv[3]))
    for _ in sys.stdin:
        print(f"{trainer.step(batch):.9g}", flush=True)
