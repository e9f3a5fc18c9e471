"""Seeded random cases for our eight operators: geometry, a one-node model, valid feeds, the right answer.

for case in random_cases("AveragePoolGrad", 100):
    feeds = case.feeds()
    assert_close(run(case.model(symbolic=True), feeds), case.expected(feeds), case)
"""

import dataclasses
import math

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnx_poolgrad import reference
from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.domains import DOMAIN, DOMAIN_VERSION
from onnx_poolgrad.graph.window import NO_POSITION, Window
from onnx_poolgrad.operators.pooling.records import OPERATORS as POOLS
from onnx_poolgrad.operators.registry import SCHEMAS

OPS = tuple(operator.name for operator in POOLS)
BFLOAT16 = ml_dtypes.bfloat16
DTYPES = (np.float32, np.float64, np.float16, BFLOAT16)

# Relative to the largest expected value. The half types allow one step of their last bit.
TOLERANCES = {"float64": 1e-13, "float32": 4e-6, "float16": 2.0**-10, "bfloat16": 2.0**-7}

_INTEGER_TYPES = {"x_shape": TensorProto.INT64, "Indices": TensorProto.INT64, "Positions": TensorProto.UINT8}


@dataclasses.dataclass(frozen=True)
class Case:
    """One node and the shape of its X, as stored. Its repr is enough to build it again."""

    op_type: str
    x_shape: tuple
    attributes: dict
    dtype: type = np.float32
    pooled: tuple = ()  # Y's spatial sizes, for the two ops whose attributes do not tell them
    seed: int = 0

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def channels_last(self):
        return bool(self.attributes.get("channels_last"))

    @property
    def sizes(self):
        return tuple(self.x_shape[1:-1] if self.channels_last else self.x_shape[2:])

    @property
    def axes(self):
        """The window laid over X; empty for the ops that have no window."""
        has_window = "kernel_shape" in self.attributes
        return Window.from_attributes(self.attributes).axes(self.sizes) if has_window else ()

    @property
    def has_empty_window(self):
        return has_empty_window(self.axes)

    @property
    def y_shape(self):
        sizes = [axis.output for axis in self.axes] or self.attributes.get("output_size") or self.pooled
        batch = self.x_shape[0]
        return (batch, *sizes, self.x_shape[-1]) if self.channels_last else (batch, self.x_shape[1], *sizes)

    def model(self, symbolic=False, opset=21):
        """Static: every size is declared and x_shape is an initializer. Symbolic: only ranks are known."""
        schema = SCHEMAS[self.op_type]

        def declare(name):
            shape = self.x_shape if name in ("X", "dX") else self.y_shape
            if name == "x_shape":
                shape = [len(self.x_shape)]
            elif symbolic:
                shape = self._symbols("x" if name in ("X", "dX") else "y")
            element = _INTEGER_TYPES.get(name) or helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
            return helper.make_tensor_value_info(name, element, shape)

        constants = [] if symbolic else [name for name in schema.inputs if name == "x_shape"]
        node = helper.make_node(
            self.op_type, schema.inputs, schema.outputs, "pool", domain=DOMAIN, **self.attributes
        )
        graph = helper.make_graph(
            [node],
            self.op_type,
            [declare(name) for name in schema.inputs if name not in constants],
            [declare(name) for name in schema.outputs],
            [numpy_helper.from_array(np.array(self.x_shape, np.int64), name) for name in constants],
        )
        imports = [helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, DOMAIN_VERSION)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def _symbols(self, prefix):
        spatial = [f"{prefix}{axis}" for axis in range(len(self.sizes))]
        return ["N", *spatial, "C"] if self.channels_last else ["N", "C", *spatial]

    def feeds(self, symbolic=False, ties=True, dy_specials=(), x_specials=()):
        """Valid feeds for `model(symbolic)`. The specials, such as (np.inf, np.nan), are sprinkled in."""
        rng = np.random.default_rng(self.seed)
        has_ties = ties and "Max" in self.op_type
        x = rng.integers(-3, 3, self.x_shape) / 2 if has_ties else rng.standard_normal(self.x_shape)
        x = _sprinkle(rng, x, x_specials, share=0.3).astype(self.dtype)
        dy = _sprinkle(rng, rng.standard_normal(self.y_shape), dy_specials, share=0.1).astype(self.dtype)
        values = {"X": x, "dY": dy, "x_shape": np.array(self.x_shape, np.int64)}
        names = [name for name in SCHEMAS[self.op_type].inputs if symbolic or name != "x_shape"]
        if "Positions" in names:
            values["Positions"] = reference.max_pool_with_positions(x, **self.attributes)[1]
        if "Indices" in names:
            values["Indices"] = self._indices(rng)
        return {name: values[name] for name in names}

    def _indices(self, rng):
        """Any cell of each element's own plane, so that some cells are named twice."""
        cells = math.prod(self.sizes)
        cell, where = rng.integers(0, cells, self.y_shape), np.indices(self.y_shape, sparse=True)
        if self.channels_last:
            return (where[0] * cells + cell) * self.x_shape[-1] + where[-1]
        return (where[0] * self.x_shape[1] + where[1]) * cells + cell

    def expected(self, feeds):
        """The reference's outputs, as a list."""
        values = {"x_shape": np.array(self.x_shape, np.int64), **feeds}
        inputs = [values[name] for name in SCHEMAS[self.op_type].inputs]
        outputs = reference.FUNCTIONS[self.op_type](*inputs, **self.attributes)
        return list(outputs) if isinstance(outputs, tuple) else [outputs]


def random_cases(op_type, count, seed=0, dtypes=DTYPES, ranks=(1, 2, 3), layouts=(0, 1), **options):
    """`count` cases that go round every rank, layout and type. `options` are `random_case`'s."""
    rng = np.random.default_rng([seed, OPS.index(op_type)])
    kinds = [(rank, layout, dtype) for dtype in dtypes for layout in layouts for rank in ranks]
    return [random_case(rng, op_type, *kinds[index % len(kinds)], **options) for index in range(count)]


def random_case(rng, op_type, rank, channels_last=0, dtype=np.float32, wide=False, corners=True):
    """`wide` makes rows and channels long enough for vector loops. `corners` is `random_window`'s."""
    known = SCHEMAS[op_type].attributes
    attributes, pooled = {}, ()
    if "kernel_shape" in known:
        sizes, attributes = random_window(rng, rank, wide, corners)
    else:
        sizes = _random_sizes(rng, rank, wide)
        pooled = tuple(_random_output_size(rng, size) for size in sizes)
    if "output_size" in known:
        attributes["output_size"], pooled = list(pooled), ()
    for name in ("count_include_pad", "storage_order"):
        if name in known and rng.random() < 0.5:
            attributes[name] = 1
    if "divisor_override" in known and rng.random() < 0.15:
        attributes["divisor_override"] = int(rng.integers(1, 8))
    if channels_last:
        attributes["channels_last"] = 1
    batch, channels = int(rng.integers(1, 4)), int(rng.integers(1, 41 if wide else 5))
    x_shape = (batch, *sizes, channels) if channels_last else (batch, channels, *sizes)
    return Case(op_type, x_shape, attributes, dtype, pooled, int(rng.integers(2**31)))


def random_window(rng, rank, wide=False, corners=True):
    """Spatial sizes and window attributes that fit them.

    `corners` also allows what onnxruntime's own pools refuse or compute differently: pads as large as the
    kernel, windows wholly in padding, SAME with dilation or a stride beyond the kernel, VALID with ceil_mode.
    """
    while True:
        sizes = _random_sizes(rng, rank, wide)
        attributes = _common_window(rng, rank) if rng.random() < 0.3 else _any_window(rng, rank)
        window = Window.from_attributes(attributes)
        try:
            axes = window.axes(sizes)
        except GeometryError:
            continue
        if window.taps <= NO_POSITION and (corners or not _is_corner(attributes, axes)):
            return sizes, attributes


def has_empty_window(axes):
    return any(axis.count(window, False) == 0 for axis in axes for window in range(axis.output))


def _is_corner(attributes, axes):
    auto_pad = attributes.get("auto_pad", "NOTSET")
    if auto_pad.startswith("SAME") and any(axis.dilation > 1 or axis.stride > axis.kernel for axis in axes):
        return True
    if auto_pad != "NOTSET" and attributes.get("ceil_mode"):
        return True
    return has_empty_window(axes) or any(max(axis.pad_begin, axis.pad_end) >= axis.kernel for axis in axes)


def _random_sizes(rng, rank, wide):
    sizes = rng.integers(1, {1: 14, 2: 11, 3: 7}[rank], rank).tolist()
    return (*sizes[:-1], int(rng.integers(8, 80))) if wide else tuple(sizes)


def _random_output_size(rng, size):
    divisors = [output for output in range(1, size + 1) if size % output == 0]
    return int(rng.choice(divisors) if rng.random() < 0.3 else rng.integers(1, size + 4))


def _common_window(rng, rank):
    """The windows of real nets, which fast paths single out."""
    kernel, stride, pad = [(2, 2, 0), (3, 2, 1), (3, 1, 1), (3, 2, 0), (3, 3, 0), (5, 1, 2)][rng.integers(6)]
    attributes = {"kernel_shape": [kernel] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
    return {**attributes, "ceil_mode": 1} if rng.random() < 0.25 else attributes


def _any_window(rng, rank):
    kernel = rng.integers(1, 5, rank)
    attributes = {"kernel_shape": kernel.tolist()}
    if rng.random() < 0.8:
        attributes["strides"] = rng.integers(1, 5, rank).tolist()
    if rng.random() < 0.35:
        attributes["dilations"] = rng.integers(1, 4, rank).tolist()
    if rng.random() < 0.4:
        attributes["ceil_mode"] = 1
    padding = rng.random()
    if padding < 0.3:
        attributes["auto_pad"] = str(rng.choice(["VALID", "SAME_UPPER", "SAME_LOWER"]))
    elif padding < 0.85:
        beyond_kernel = 2 if rng.random() < 0.2 else 0
        attributes["pads"] = rng.integers(0, np.tile(kernel, 2) + beyond_kernel).tolist()
    return attributes


def _sprinkle(rng, values, specials, share):
    if not len(specials):
        return values
    return np.where(rng.random(values.shape) < share, rng.choice(specials, values.shape), values)


def assert_close(actual, expected, context="", tolerance=None):
    """Arrays, or lists of them, agree in shape and type; integers, inf and NaN exactly."""
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{len(actual)} outputs, expected {len(expected)}: {context}"
        for one, other in zip(actual, expected, strict=True):
            assert_close(one, other, context, tolerance)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"got {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}: {context}"
    )
    if expected.dtype.name not in TOLERANCES:
        np.testing.assert_array_equal(actual, expected, err_msg=str(context))
        return
    tolerance = TOLERANCES[expected.dtype.name] if tolerance is None else tolerance
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    # The floor keeps a sum that happens to cancel from demanding more than its terms can give.
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=str(context))
