import sys

import numpy as np
import pytest

from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.io.arrays import ArrayFile
from onnx_poolgrad.io.safe_writing import atomic_write


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_come_back_in_this_machines_byte_order(save, tmp_path):
    save(tmp_path / "data.npz", **{"in/x": np.array([1.5, 2], ">f4"), "scalar": np.int64(3)})
    arrays = ArrayFile(tmp_path / "data.npz")
    assert (arrays["in/x"].dtype, arrays["in/x"].tolist(), arrays["scalar"]) == (np.float32, [1.5, 2], 3)


def test_a_write_shows_only_once_it_is_whole(tmp_path):
    path = (
        tmp_path / ("long name " * (10 if sys.platform == "win32" else 25)).strip()
    )  # Paths there end at 260.
    path.write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), atomic_write(path) as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert list(tmp_path.iterdir()) == [path]
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"


def test_a_number_is_not_taken_for_a_file_descriptor():
    with pytest.raises(UsageError, match="expected a path, got int"):
        ArrayFile(0)
