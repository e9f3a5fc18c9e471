"""What a stored tensor's numbers say of their origin: computed by a formula, typed in, or trained."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import tensor_of
from onnx_poolgrad.io.models.external import StreamedTensor

_LARGEST_READ = 2**18
_ROWS_READ = 64
_ROWS_TESTED = 12
_MASKING = -1e4


def sample(value: ir.Value) -> Array:
    """The tensor, or the first rows of a large one."""
    tensor = tensor_of(value)
    dims = list(tensor.shape.numpy())
    if tensor.size <= _LARGEST_READ:
        return np.asarray(tensor.numpy())
    axis = next(index for index, size in enumerate(dims) if size > 1)
    dims[axis] = min(dims[axis], _ROWS_READ if dims[axis] < tensor.size else _LARGEST_READ)
    if not isinstance(tensor, StreamedTensor) or tensor.dtype.bitwidth < 8:
        return np.asarray(tensor.numpy()).reshape(-1)[: math.prod(dims)].reshape(dims)
    length = math.prod(dims) * tensor.dtype.bitwidth // 8
    data = b"".join(tensor.file.chunks(tensor.offset, length, length))
    return np.frombuffer(data, tensor.dtype.numpy()).reshape(dims)


def is_uniform(array: Array) -> bool:
    return bool(array.size == 0 or (array == array.flat[0]).all())


def is_fixed_filter(array: Array, is_convolution: bool) -> bool:
    """A Fourier, cosine, mel, blur or edge filter. No training leaves such numbers."""
    if array.ndim < 2 or array.size < 3:
        return False
    if not is_convolution:
        matrix = array.reshape(-1, array.shape[-1])
        return any(_are_waves(rows) or _are_bands(rows) for rows in (matrix, matrix.T))
    taps = math.prod(array.shape[2:])
    if taps == 1:
        return is_fixed_filter(array.reshape(array.shape[:2]), is_convolution=False)
    if is_uniform(array):
        return math.isclose(float(array.flat[0]) * taps, 1, rel_tol=1e-3)
    kernels = array.reshape(-1, taps)
    return _are_mirrored(kernels) or _are_waves(kernels)


def is_wave_table(array: Array) -> bool:
    """Sinusoidal positions, or the cosines or sines of a rotary embedding."""
    if array.ndim < 2 or array.size < 16:
        return False
    table = np.squeeze(array)
    if table.ndim < 2:
        return False
    rows = table.reshape(-1, table.shape[-1])
    # The first rows may be those of padding.
    if _are_waves(rows[2 * (len(rows) >= 12) :][:_ROWS_READ].T) or _are_waves(rows):
        return True
    # Each sine has its cosine, however the positions are laid out.
    return any(_holds_unit_pairs(_some(side)) for side in (rows, table.reshape(len(table), -1).T))


def is_mask(array: Array) -> bool:
    """Holds minus infinity or its stand-in, or is a triangle or a slope that depends on distance alone."""
    if array.size and float(array.min()) <= _MASKING and len(np.unique(array)) <= 2:
        return True
    if array.ndim < 2 or array.shape[-1] != array.shape[-2] or array.shape[-1] < 3 or is_uniform(array):
        return False
    square = array[(0,) * (array.ndim - 2)].astype(np.float64)
    if not (square[1:, 1:] == square[:-1, :-1]).all():
        return False
    is_triangle = len(np.unique(square)) == 2 and square[0, -1] != square[-1, 0]
    return bool(is_triangle) or (_is_ramp(square[:, 0]) and square[0, 0] == 0)


def is_ramp(array: Array) -> bool:
    """Such as 0, 1, 2, 3."""
    line = np.squeeze(array)
    return line.ndim == 1 and len(line) >= 4 and _is_ramp(line.astype(np.float64))


def is_orderly(array: Array) -> bool:
    """A curve, a window or a grid. A weight may start like that too, so a name can overrule it."""
    table = np.atleast_2d(np.squeeze(array))
    rows = table.reshape(-1, table.shape[-1])
    return _are_mirrored(rows) or any(_are_monotonic(_some(side)) for side in (rows, rows.T))


def is_typed(array: Array) -> bool:
    """Whether all numbers are as short as people write them, or small multiples of one step."""
    numbers = array.reshape(-1)[:: max(array.size // 509, 1)]
    wide = numbers.astype(np.float64)
    if not np.isfinite(wide).all():
        return True
    # A half type has so few numbers that many lie next to a short one.
    decimals = 4 if array.dtype.itemsize >= 4 else 1
    if (np.round(wide, decimals).astype(array.dtype) == numbers).all():
        return True
    sizes = np.abs(wide[wide != 0])
    steps = sizes / sizes.min()
    return len(sizes) >= 4 and steps.max() <= 256 and bool(np.abs(steps - np.round(steps)).max() < 1e-4)


def is_well_known(number: float) -> bool:
    """Whether it is a short number, or its root, logarithm or share of pi, or the inverse of one."""
    size = abs(number)
    if not 1e-30 < size < 1e30:
        return True
    forms = [size, size**2, size / math.pi, size**2 * math.pi, size**4, math.exp(min(size, 50))]
    forms += [1 / form for form in forms]
    is_short = (math.isclose(form, float(f"{form:.3g}"), rel_tol=5e-7) for form in forms)
    is_whole = (1 < form < 1e4 and math.isclose(form, round(form), rel_tol=5e-7) for form in forms)
    return any(is_short) or any(is_whole) or math.isclose(size, float(f"{size:.5g}"), rel_tol=1e-7)


def _some(rows: Array) -> Array:
    """A few rows that are not all zero, from all over the matrix."""
    picked: Array = rows[:: max(len(rows) // (4 * _ROWS_TESTED), 1) | 1]
    picked = picked[(picked != 0).any(axis=1)]
    picked = picked[:: max(len(picked) // _ROWS_TESTED, 1) | 1].astype(np.float64)
    return np.asarray(picked if np.isfinite(picked).all() else picked[:0])


def _tolerance(array: Array) -> float:
    """Tables are often computed in float32, from large angles."""
    return 1e-3 if array.dtype.itemsize >= 4 else 1e-2


def _is_ramp(line: Array) -> bool:
    steps = np.diff(line)
    return bool(steps[0] != 0 and np.abs(steps - steps[0]).max() <= 1e-4 * abs(steps[0]))


def _are_waves(matrix: Array) -> bool:
    """Sinusoids of several frequencies. In each, an item's two neighbours sum to a fixed multiple of it."""
    rows = _some(matrix)
    if len(rows) < 2 or rows.shape[1] < 5:
        return False
    middle, around = rows[:, 1:-1], rows[:, 2:] + rows[:, :-2]
    factors = (middle * around).sum(axis=1) / np.maximum((middle**2).sum(axis=1), 1e-300)
    misses = np.abs(around - factors[:, None] * middle).max(axis=1)
    is_wave = (misses <= _tolerance(matrix) * np.abs(rows).max()).all() and (np.abs(factors) < 2.01).all()
    # A row with one item that is not zero would pass for a wave.
    return bool(is_wave and np.ptp(factors) > 0.05 and (rows != 0).mean() > 0.5)


def _holds_unit_pairs(rows: Array) -> bool:
    if len(rows) < 4 or rows.shape[1] < 4 or np.abs(rows).max() > 1:
        return False
    return bool(np.abs((rows**2).mean(axis=1) - 0.5).max() < 1e-3 and len(np.unique(rows)) > 4)


def _are_mirrored(matrix: Array) -> bool:
    """Each row is even or odd about some point. Only then does its self-convolution reach its energy."""
    rows = _some(matrix)
    length = rows.shape[1]
    # One tap is how a layer starts as the identity, and a nearly flat row mirrors itself by chance.
    if length < 3 or not len(rows) or (rows != 0).sum(axis=1).max() < 2:
        return False
    if rows.std(axis=1).max() < 0.1 * np.sqrt((rows**2).mean()):
        return False
    peaks = np.abs(np.fft.irfft(np.fft.rfft(rows, 2 * length) ** 2)).max(axis=1)
    energies = (rows**2).sum(axis=1)
    # A periodic window has one item without a partner.
    slack = 2e-3 if (rows != 0).sum(axis=1).max() >= 15 else 1e-10
    return bool((energies - peaks <= slack * energies.max()).all())


def _are_bands(matrix: Array) -> bool:
    """Each row is one hump among zeros, as in a bank of mel filters."""
    rows = _some(matrix)
    if len(rows) < 3 or rows.shape[1] < 6 or rows.min() < 0 or (rows > 0).mean() > 0.5:
        return False
    starts = np.diff((rows > 0).astype(int), axis=1, prepend=0) == 1
    return bool((starts.sum(axis=1) == 1).all() and (rows > 0).sum(axis=1).max() > 2)


def _are_monotonic(rows: Array) -> bool:
    if rows.size < 8 or rows.shape[1] < 5 or (len(rows) == 1 and rows.shape[1] < 8):
        return False
    steps = np.diff(rows, axis=1)
    return bool(((steps >= 0).all(axis=1) | (steps <= 0).all(axis=1)).all() and steps.any())
