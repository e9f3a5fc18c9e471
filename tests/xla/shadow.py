"""A plug-in for pytest, `-p tests.xla.shadow`. What a test runs on onnxruntime must give the same on XLA.

Each session is compared once for each set of shapes, since finite differences run it thousands of times.
"""

import numpy as np
import onnx

from tests.support import sessions
from tests.support.xla import assert_same, run_with_stored_sizes

_open_session = sessions.open_session


class Shadowed:
    def __init__(self, model, *arguments, **options):
        self._session, self._seen = _open_session(model, *arguments, **options), set()
        self._model = onnx.ModelProto.FromString(model.SerializeToString())

    def __getattr__(self, name):
        return getattr(self._session, name)

    def run(self, names, feeds):
        results, shapes = self._session.run(names, feeds), tuple(map(np.shape, feeds.values()))
        if shapes not in self._seen:
            self._seen.add(shapes)
            names = names or [y.name for y in self._session.get_outputs()]
            got = run_with_stored_sizes(self._model, {name: np.asarray(x) for name, x in feeds.items()})
            assert_same(got, dict(zip(names, results, strict=True)))
        return results


sessions.open_session = Shadowed
