import itertools

import pytest

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.window import AUTO_PADS, Window, adaptive_bounds, adaptive_output_size


def window(kernel, stride=1, dilation=1, **others):
    return Window.from_attributes(
        {"kernel_shape": [kernel], "strides": [stride], "dilations": [dilation], **others}
    )


def small_windows():
    paddings = [{"pads": pads} for pads in itertools.product(range(4), repeat=2)]
    paddings += [{"auto_pad": mode} for mode in AUTO_PADS]
    for *sizes, ceil_mode, padding in itertools.product((1, 2, 3), (1, 2, 3, 5), (1, 2), (0, 1), paddings):
        yield window(*sizes, ceil_mode=ceil_mode, **padding)


def outputs(window, size):
    try:
        return window.axis(0, size).output
    except GeometryError:
        return 0


def test_defaults():
    assert Window.from_attributes({"kernel_shape": [2, 3], "other": 1}) == Window(
        kernel_shape=(2, 3), strides=(1, 1), pads=(0, 0, 0, 0), dilations=(1, 1)
    )


def test_pads_list_all_beginnings_before_all_ends():
    axes = Window.from_attributes({"kernel_shape": [5, 5], "pads": [1, 2, 3, 4]}).axes([9, 9])
    assert [(axis.pad_begin, axis.pad_end) for axis in axes] == [(1, 3), (2, 4)]


@pytest.mark.parametrize(
    ("given", "size", "expected"),
    [
        (window(2, 2), 5, (0, 0, 2)),
        (window(2, 2, ceil_mode=1), 5, (0, 0, 3)),
        (window(2, 2, pads=[1, 1], ceil_mode=1), 5, (1, 1, 3)),
        (window(3, 2, ceil_mode=1), 2, (0, 0, 1)),
        (window(2, 2, auto_pad="VALID", ceil_mode=1), 3, (0, 0, 1)),
        (window(2, auto_pad="SAME_UPPER"), 4, (0, 1, 4)),
        (window(2, auto_pad=b"SAME_LOWER"), 4, (1, 0, 4)),
        (window(2, 1, 2, auto_pad="SAME_UPPER"), 4, (1, 1, 4)),
        (window(1, 3, auto_pad="SAME_UPPER"), 3, (0, 0, 1)),
    ],
)
def test_padding_and_output_size(given, size, expected):
    axis = given.axis(0, size)
    assert (axis.pad_begin, axis.pad_end, axis.output) == expected


def test_output_size_counts_the_windows_that_fit():
    for given, size in itertools.product(small_windows(), range(1, 9)):
        if given.is_same:
            starts = range(0, size, given.strides[0])
        else:
            overhang = given.strides[0] - 1 if given.ceil_mode else 0
            starts = range(0, size + sum(given.pads) + overhang - given.extents[0] + 1, given.strides[0])
            if given.ceil_mode and starts and starts[-1] >= size + given.pads[0]:
                starts = starts[:-1]
        assert outputs(given, size) == len(starts), (given, size)


def test_divisors_count_the_taps_inside():
    for given, size in itertools.product(small_windows(), (1, 4, 7)):
        for index in range(outputs(given, size)):
            axis = given.axis(0, size)
            cells = [index * axis.stride - axis.pad_begin + tap * axis.dilation for tap in range(axis.kernel)]
            assert axis.count(index, False) == sum(0 <= cell < size for cell in cells)
            assert axis.count(index, True) == sum(cell < size + axis.pad_end for cell in cells)


def test_input_sizes_are_all_that_give_an_output_size():
    for given in small_windows():
        by_size = {size: outputs(given, size) for size in range(1, 32)}
        for output in range(1, 5):
            expected = [size for size, count in by_size.items() if count == output]
            assert list(given.input_sizes(0, output)) == expected, (given, output)


def test_written_attributes_describe_the_same_windows():
    for given in small_windows():
        assert Window.from_attributes(given.attributes()).axis(0, 9) == given.axis(0, 9)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"kernel_shape": None}, "kernel_shape is required"),
        ({"kernel_shape": []}, "expected 1 to 3 values"),
        ({"kernel_shape": [1, 1, 1, 1]}, "expected 1 to 3 values"),
        ({"kernel_shape": [0]}, r"kernel_shape is \[0\], expected values of at least 1"),
        ({"kernel_shape": 2}, "expected a list of integers"),
        ({"kernel_shape": [2.0]}, "expected a list of integers"),
        ({"strides": [1, 1]}, r"strides is \[1, 1\], expected 1 values"),
        ({"dilations": [0]}, "dilations is"),
        ({"pads": [1]}, "expected 2 values"),
        ({"pads": [-1, 0]}, "at least 0"),
        ({"pads": [1, 0], "auto_pad": "VALID"}, "expected none with auto_pad=VALID"),
        ({"auto_pad": "SAME"}, "auto_pad is 'SAME', expected one of"),
        ({"ceil_mode": 2}, "ceil_mode is 2, expected 0 or 1"),
    ],
)
def test_bad_attributes_are_named(attributes, message):
    with pytest.raises(GeometryError, match=f"^SomePool: .*{message}"):
        Window.from_attributes({"kernel_shape": [2], **attributes}, "SomePool")


@pytest.mark.parametrize(
    ("sizes", "message"), [([2], "spans 3 cells"), ([0], "has size 0"), ([4, 4], "has 2 spatial axes")]
)
def test_an_input_that_does_not_fit_is_refused(sizes, message):
    with pytest.raises(GeometryError, match=message):
        window(3, 2).axes(sizes)


def test_adaptive_bounds():
    assert adaptive_bounds(6, 3) == [(0, 2), (2, 4), (4, 6)]
    assert adaptive_bounds(5, 3) == [(0, 2), (1, 4), (3, 5)]
    assert adaptive_bounds(2, 3) == [(0, 1), (0, 2), (1, 2)]


@pytest.mark.parametrize("sizes", [None, [], [0], [1, 1, 1, 1]])
def test_bad_output_size_is_refused(sizes):
    with pytest.raises(GeometryError, match="output_size"):
        adaptive_output_size({"output_size": sizes}, "AdaptiveMaxPool")
