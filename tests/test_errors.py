"""Our warnings can be dropped for a while, in one thread."""

import threading

import pytest

from onnx_poolgrad.errors import PoolGradWarning, quietly, warn


def test_quiet_ends_with_its_block_and_leaves_other_threads_alone():
    with pytest.warns(PoolGradWarning) as caught:
        with pytest.raises(KeyError), quietly():
            warn("dropped")
            (other := threading.Thread(target=warn, args=["from another thread"])).start()
            other.join()
            raise KeyError
        warn("afterwards")
    assert [str(item.message) for item in caught] == ["from another thread", "afterwards"]
