"""Bad attributes and tensors raise in the caller, name their cause, and leave the session usable."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx_poolgrad.operators.registry import SCHEMAS, never
from tests.support import native
from tests.support.pooling import OPS, Case, assert_close

WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}
LARGEST = 2**31 - 1


def sound_case(op, x_shape=(2, 3, 8, 8), **changes):
    known = SCHEMAS[op].attributes
    attributes = (
        WINDOW if "kernel_shape" in known else {"output_size": [4, 4]} if "output_size" in known else {}
    )
    attributes = {name: value for name, value in {**attributes, **changes}.items() if value is not None}
    return Case(op, x_shape, attributes, pooled=(4, 4))


def open_model(case):
    """Declares no shapes, not even ranks, so that onnxruntime lets every tensor through to the kernel."""
    model = sound_case(case.op_type).model(symbolic=True)
    node = model.graph.node[0]
    node.ClearField("attribute")
    node.attribute.extend(helper.make_attribute(name, value) for name, value in case.attributes.items())
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    return model


BAD_ATTRIBUTES = [
    ("kernel_shape", None, "kernel_shape is required"),
    ("kernel_shape", [2, 2, 2, 2], r"kernel_shape is \[2, 2, 2, 2\], expected 1 to 3 values"),
    ("kernel_shape", [0, 2], r"kernel_shape is \[0, 2\], expected values of at least 1"),
    ("kernel_shape", [-1, 2], r"kernel_shape is \[-1, 2\], expected values of at least 1"),
    ("kernel_shape", [2**31, 2], r"kernel_shape is \[2147483648, 2\], expected values of at most 2147483647"),
    ("kernel_shape", [2.0, 2.0], "kernel_shape .*wrong type, expected a list of integers"),
    ("strides", [2], r"strides is \[2\], expected 2 values"),
    ("strides", [1] * 1000, r"strides is \[1, .*\.\.\.\], expected 2 values"),
    ("strides", [0, 1], r"strides is \[0, 1\], expected values of at least 1"),
    ("strides", [2**63 - 1, 1], "strides .* expected values of at most"),
    ("strides", 2, "strides .*wrong type"),
    ("strides", ["2", "2"], "strides .*wrong type"),
    ("strides", numpy_helper.from_array(np.array([2, 2])), "strides .*wrong type"),
    ("pads", [1, 1], r"pads is \[1, 1\], expected 4 values"),
    ("pads", [0, 0, -1, 0], "pads .* expected values of at least 0"),
    ("pads", [2**31] * 4, "pads .* expected values of at most"),
    ("pads", "same", "pads .*wrong type"),
    ("dilations", [1, -(2**63)], "dilations .* expected values of at least 1"),
    ("dilations", [1, 2**62], "dilations .* expected values of at most"),
    ("auto_pad", "SAME", "auto_pad is 'SAME', expected one of NOTSET, VALID, SAME_UPPER, SAME_LOWER"),
    ("auto_pad", b"\x1b[31m\xff", r"auto_pad is '\\x1b\[31m\\xff'"),
    ("auto_pad", "VALID", r"pads is \[1, 1, 1, 1\], expected none with auto_pad=VALID"),
    ("auto_pad", 1, "auto_pad has the wrong type, expected a string"),
    ("ceil_mode", 2, "ceil_mode is 2, expected 0 or 1"),
    ("ceil_mode", 1.0, "ceil_mode has the wrong type, expected an integer"),
    ("channels_last", -1, "channels_last is -1, expected 0 or 1"),
    ("channels_last", "1", "channels_last has the wrong type"),
    ("count_include_pad", 2, "count_include_pad is 2, expected 0 or 1"),
    ("count_include_pad", [1], "count_include_pad has the wrong type"),
    ("divisor_override", -4, "divisor_override is -4, expected an integer of at least 0"),
    ("divisor_override", 4.0, "divisor_override has the wrong type"),
    ("storage_order", 2, "storage_order is 2, expected 0 or 1"),
    ("output_size", None, "output_size is required"),
    ("output_size", [0, 1], "output_size .* expected values of at least 1"),
    ("output_size", [2**40, 1], "output_size .* expected values of at most"),
    ("output_size", [1, 1, 1, 1], "output_size .* expected 1 to 3 values"),
    ("output_size", 7, "output_size .*wrong type"),
]


@pytest.mark.parametrize(("name", "value", "message"), BAD_ATTRIBUTES, ids=lambda item: str(item)[:20])
def test_bad_attribute(name, value, message):
    ops = [op for op in OPS if name in SCHEMAS[op].attributes]
    assert ops
    for op in ops:
        with pytest.raises(Exception, match=f"{op} 'pool': {message}"):
            native.session(open_model(sound_case(op, **{name: value})))


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("AveragePoolGrad", "count_include_pads", 1),
        ("AveragePoolGrad", "count_includ_pad", 1),
        ("AveragePoolGrad", "ceilmode", 1),
        ("AveragePoolGrad", "dilation", [2, 2]),
        ("AveragePoolGrad", "dilatoins", [2, 2]),
        ("AveragePoolGrad", "padding", "same"),
        ("MaxPoolGrad", "stride", [2, 2]),
        ("MaxPoolGrad", "Strides", [2, 2]),
        ("MaxPoolGrad", "kernel_size", [2, 2]),
        ("AdaptiveMaxPool", "channel_last", 1),
    ],
)
def test_misspelt_attribute(op, name, value):
    case = sound_case(op, strides=None, **{name: value})
    with pytest.raises(Exception, match=f"{op} 'pool': unknown attribute '{name}', expected one of"):
        native.session(open_model(case))


@pytest.mark.parametrize("op", OPS)
def test_attribute_of_another_op(op):
    # The library cannot list a node's attributes, and so finds only the names that its own operators have.
    native_ops = [schema for schema in SCHEMAS.values() if schema.has_kernel is not never]
    others = {name for schema in native_ops for name in schema.attributes} - {*SCHEMAS[op].attributes}
    for name in others:
        with pytest.raises(Exception, match=f"unknown attribute '{name}'"):
            native.session(open_model(sound_case(op, **{name: 1})))


@pytest.mark.parametrize("op", ["MaxPoolWithPositions", "MaxPoolGradFromPositions"])
@pytest.mark.parametrize(("kernel", "taps"), [([16, 16], 256), ([2**30, 2**30, 16], "too many")])
def test_too_many_taps_for_positions(op, kernel, taps):
    case = sound_case(op, kernel_shape=kernel, strides=None, pads=None)
    with pytest.raises(Exception, match=f"the window has {taps} taps, expected at most 255"):
        native.session(open_model(case))


def test_wrong_element_types():
    model = sound_case("MaxPoolGrad").model()
    model.graph.input[1].type.tensor_type.elem_type = TensorProto.DOUBLE
    with pytest.raises(Exception, match="MaxPoolGrad"):
        native.session(model)
    model = sound_case("AdaptiveAveragePool").model()
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.INT32
    with pytest.raises(Exception, match=r"int32.*AdaptiveAveragePool"):
        native.session(model)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def sizes(*values):
    return np.array(values, np.int64)


BAD_TENSORS = [
    ("dY", zeros(3, 3, 4, 4), r"(dY|Indices|Positions) has shape .*, expected .*\[[23], 3, 4, 4\]"),
    ("dY", zeros(2, 1, 4, 4), r"\[2, 1, 4, 4\]"),
    ("dY", zeros(2, 3, 4, 0), r"\[2, 3, 4, 0\]"),
    ("dY", zeros(2, 3, 16), r"\[2, 3, 16\]"),
    ("dY", zeros(), "dY has rank 0, expected 3 to 5"),
    ("dY", zeros(2, 3, 1, 1, 4, 4), "dY has rank 6, expected 3 to 5"),
    ("X", zeros(2, 3), "X has rank 2, expected 3 to 5"),
    ("X", zeros(2, 3, 8), r"X's shape is \[2, 3, 8\] with 1 spatial axes, expected 2"),
    ("X", zeros(2, 3, 0, 8), r"X's shape is \[2, 3, 0, 8\], expected spatial sizes of at least 1"),
    ("x_shape", sizes(), "x_shape has 0 values, expected 3 to 5"),
    ("x_shape", sizes(8, 8), "x_shape has 2 values, expected 3 to 5"),
    ("x_shape", sizes(2, 3, 1, 1, 8, 8), "x_shape has 6 values, expected 3 to 5"),
    ("x_shape", np.array(8, np.int64), "x_shape has rank 0, expected a 1-D tensor"),
    ("x_shape", sizes([2, 3, 8, 8]), "x_shape has rank 2, expected a 1-D tensor"),
    ("x_shape", sizes(2, 3, 64), r"x_shape .*\[2, 3, 64\]"),
    ("x_shape", sizes(-1, 3, 8, 8), r"x_shape is \[-1, 3, 8, 8\], expected no negative size"),
    ("x_shape", sizes(2, 3, 8, 0), "x_shape .* expected spatial sizes of at least 1"),
    ("x_shape", sizes(0, 3, 8, 8), r"dY has shape \[2, 3, 4, 4\], expected \[0, 3, 4, 4\]"),
    ("x_shape", sizes(2, 3, 2**32, 2**32), r"x_shape .* expected at most 2\^56 elements"),
    ("x_shape", sizes(0, 3, 2**63 - 1, 8), r"x_shape .* expected at most 2\^56 elements"),
    ("x_shape", sizes(2, 3, 2**22, 2**22), r"(dY has shape|the result of shape).*\[2, 3, 4194304, 4194304\]"),
    ("Positions", zeros(2, 3, 4, 3, dtype=np.uint8), r"Positions has shape \[2, 3, 4, 3\], expected dY's"),
    ("Indices", zeros(2, 3, 16, dtype=np.int64), r"Indices has shape \[2, 3, 16\], expected dY's"),
]


class SoundSession:
    """A session with feeds that work, to spoil one at a time."""

    def __init__(self, case, threads=1, isa=None):
        self.case = case
        self.session = native.session(open_model(case), threads, isa)
        self.feeds = case.feeds(symbolic=True)
        self.expected = case.expected(self.feeds)

    def assert_refuses(self, changes, message):
        with pytest.raises(Exception, match=f"{self.case.op_type} 'pool': .*{message}"):
            native.run(self.session, {**self.feeds, **changes})
        assert_close(native.run(self.session, self.feeds), self.expected, self.case)


@pytest.mark.parametrize("op", OPS)
def test_bad_tensor(op):
    session = SoundSession(sound_case(op))
    for name, tensor, message in BAD_TENSORS:
        if name in SCHEMAS[op].inputs:
            session.assert_refuses({name: tensor}, message)


@pytest.mark.parametrize("op", ["AveragePoolGrad", "MaxPoolGrad", "MaxPoolGradFromPositions"])
def test_dy_that_does_not_fit_the_window(op):
    case = sound_case(op)
    changes = {"dY": zeros(2, 3, 4, 5)}
    if "Positions" in op:
        changes["Positions"] = np.full((2, 3, 4, 5), 4, np.uint8)
    message = r"dY has shape \[2, 3, 4, 5\], expected \[2, 3, 4, 4\] for X of shape \[2, 3, 8, 8\]"
    SoundSession(case).assert_refuses(changes, message)


def test_window_larger_than_the_padded_input():
    case = sound_case("MaxPoolWithPositions", pads=None)
    message = "the window spans 3 cells on spatial axis 1, expected at most the padded input's 2"
    SoundSession(case).assert_refuses({"X": zeros(1, 1, 8, 2)}, message)


def with_element(array, where, value):
    changed = array.copy()
    changed[where] = value
    return changed


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("isa", native.ISAS)
class TestOutOfRange:
    """On tensors wide enough for the vector loops, and large enough for several threads."""

    x_shape = (3, 35, 36, 37)

    def test_index(self, isa, channels_last):
        case = sound_case("MaxPoolGradFromIndices", self.x_shape, channels_last=channels_last)
        session = SoundSession(case, 2, isa)
        indices = session.feeds["Indices"]
        count = int(np.prod(self.x_shape))
        for where, index in [((0, 0, 0, 0), -1), ((-1,) * 4, count), ((1,) * 4, 2**32), ((2,) * 4, -(2**63))]:
            message = f"index {index} at element .* out of range: expected 0 to {count - 1}"
            session.assert_refuses({"Indices": with_element(indices, where, index)}, message)

    @pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (3, 2), (3, 1), (5, 1)])
    def test_position(self, isa, channels_last, kernel, stride):
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
        case = sound_case("MaxPoolGradFromPositions", self.x_shape, channels_last=channels_last, **window)
        session = SoundSession(case, 2, isa)
        positions = session.feeds["Positions"]
        taps, middle = kernel**2, kernel // 2
        for row, column, position, message in [
            (5, 5, taps, f"expected 0 to {taps - 1}, or 255"),
            (-1, -1, 254, f"expected 0 to {taps - 1}, or 255"),
            (0, 5, middle, "it lies in the padding"),
            (5, 0, middle * kernel, "it lies in the padding"),
            *([(5, -1, taps - 1, "it lies in the padding")] if stride == 1 else []),
            *([(-1, 5, taps - 1, "it lies in the padding")] if stride == 1 else []),
        ]:
            where = (-1, row, column, -1) if channels_last else (-1, -1, row, column)
            changes = {"Positions": with_element(positions, where, position)}
            session.assert_refuses(changes, f"position {position} at .* out of range: {message}")


class TestHugeAttributesOnTinyInputs:
    """A kernel that walked these windows' padding would never finish."""

    x = np.array([1, 5, 2], np.float32).reshape(1, 1, 1, 1, 3)
    x_shape = sizes(*x.shape)

    def run(self, op, attributes, **feeds):
        return native.run(native.session(open_model(Case(op, self.x.shape, attributes))), feeds)

    def test_kernel(self):
        window = {"kernel_shape": [LARGEST] * 3, "auto_pad": "SAME_UPPER"}
        (dx,) = self.run("MaxPoolGrad", window, dY=self.x, X=self.x)
        assert dx.ravel().tolist() == [0, 8, 0]
        (dx,) = self.run("AveragePoolGrad", window, dY=self.x, x_shape=self.x_shape)
        np.testing.assert_allclose(dx.ravel(), [8 / 3] * 3, rtol=1e-6)
        (dx,) = self.run(
            "AveragePoolGrad", {**window, "count_include_pad": 1}, dY=self.x, x_shape=self.x_shape
        )
        np.testing.assert_allclose(dx.ravel(), [8 / float(LARGEST) ** 3] * 3, rtol=1e-6)

    def test_dilation_and_stride(self):
        window = {"kernel_shape": [3] * 3, "dilations": [LARGEST] * 3, "pads": [LARGEST] * 6}
        y, positions = self.run("MaxPoolWithPositions", window, X=self.x)
        assert (y.ravel().tolist(), positions.ravel().tolist()) == ([1, 5, 2], [13] * 3)
        y, _ = self.run("MaxPoolWithPositions", {"kernel_shape": [1] * 3, "strides": [LARGEST] * 3}, X=self.x)
        assert y.ravel().tolist() == [1]

    @pytest.mark.parametrize(
        ("op", "attributes", "message"),
        [
            ("MaxPoolWithPositions", {"kernel_shape": [1] * 3, "pads": [LARGEST] * 6}, r"at most 2\^56"),
            ("MaxPoolWithPositions", {"kernel_shape": [1] * 3, "pads": [2**30] + [0] * 5}, "pads is .* 1024"),
            ("AdaptiveAveragePool", {"output_size": [LARGEST] * 3}, r"at most 2\^56"),
            (
                "AdaptiveMaxPool",
                {"output_size": [2**15] * 3},
                "needs .* bytes, expected at most the machine's",
            ),
        ],
    )
    def test_output(self, op, attributes, message):
        with pytest.raises(Exception, match=message):
            self.run(op, attributes, X=self.x)

    def test_x_shape_of_terabytes_that_fits_dy(self):
        window = {"kernel_shape": [1] * 3, "strides": [2**15] * 3}
        with pytest.raises(Exception, match=r"needs .* bytes, expected at most the machine's memory"):
            self.run("AveragePoolGrad", window, dY=zeros(1, 1, 1, 1, 1), x_shape=sizes(1, 1, *[2**15] * 3))
