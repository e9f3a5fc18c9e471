"""Starts real MPI ranks."""

import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap

PRELUDE = """import warnings
import numpy as np
from mpi4py import MPI
import onnx_poolgrad as pg
world = MPI.COMM_WORLD
"""


def mpiexec(folder, *arguments):
    launcher = shutil.which(
        "mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    )
    return subprocess.run([launcher, *arguments], cwd=folder, capture_output=True, text=True, timeout=120)


def run_on_two_ranks(folder, script):
    done = mpiexec(folder, "-n", "2", sys.executable, "-m", "mpi4py", "-c", PRELUDE + textwrap.dedent(script))
    assert done.returncode == 0, done.stderr
