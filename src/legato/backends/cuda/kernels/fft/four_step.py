"""The four-step FFT: a long row as a matrix, whose columns and then rows are transformed.

The columns of a real row are real, so each step has only half of the spectrum.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from legato.backends.cuda.kernels.fft import fft, stockham
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition
from legato.ir import dim, dtypes
from legato.ir.dtypes import DType
from legato.ir.graph import Node, TensorType
from legato.ops.core import markers
from legato.ops.core.apply import apply
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray
from legato.ops.pointwise import arithmetic, logic
from legato.ops.shape import creation, views
from legato.ops.signal import dft

# A block takes several neighbours of each side, which must fit it.
_MAX_SIDE = 2048
# From this many complex values, a row takes one SM longer than two launches take on many.
_LONG_ROW = 6000
# Such rows are split only if there are this many SMs for each.
_SMS_PER_ROW = 4
# The longest convolution that one block does as well as three launches, and the longest for a side.
_LONGEST_CONVOLUTION = 12288
_MAX_SIDE_CONVOLUTION = 2048


def _cost(n: int, dtype: DType) -> float:
    """Of one side: its passes, and the registers and idle threads that its radices mean."""
    passes = stockham.radices(n, dtype, 2) if 1 < n <= _MAX_SIDE else None
    if passes is None:
        return math.inf
    return len(passes) + max(passes) / 32 + stockham.idle_fraction(n, 32, passes) + n / _MAX_SIDE


def _side_cost(n: int, dtype: DType) -> float:
    """For each complex value that it gives. Bluestein's method takes two longer transforms."""
    real, complex = dtypes.kind(dtype) == "float", dtypes.complex_of(dtype)
    if not dft.has_large_prime(n):
        return _cost(n // (1 + (real and n % 2 == 0)), complex)
    bins = n // 2 + 1 if real else n
    length = int(dft.fast_length(n + bins - 1))
    return (
        2 * length / bins * _cost(length, complex) if length <= _MAX_SIDE_CONVOLUTION else math.inf
    )


@functools.lru_cache(maxsize=1024)
def _sides(n: int, dtype: DType) -> tuple[int, int] | None:
    """The matrix for `n` values of `dtype`, if there is one whose sides transform quickly."""
    real = dtypes.kind(dtype) == "float"
    costs = {
        (rows, n // rows): _side_cost(rows, dtype) + _side_cost(n // rows, dtypes.complex_of(dtype))
        for rows in range(2, 2 * _MAX_SIDE + 1)
        if n % rows == 0 and not (real and rows % 2 > n % 2)
    }
    return min((x for x in costs if costs[x] < math.inf), key=costs.__getitem__, default=None)


@functools.lru_cache(maxsize=1024)
def _padded_sides(least: int, dtype: DType) -> tuple[int, int] | None:
    """The quickest matrix of at least `least` complex values."""
    sides = [n for n in range(2, _MAX_SIDE + 1) if dft.has_factors_up_to(n, 5)]
    costs = {
        (rows, columns): rows * columns * (_cost(rows, dtype) + _cost(columns, dtype))
        for rows in sides
        for columns in [n for n in sides if rows * n >= least][:3]
    }
    return min((x for x in costs if costs[x] < math.inf), key=costs.__getitem__, default=None)


def decompose(node: Node, target: Target) -> Decomposition | None:
    """For `dft_p` and `real_idft_p`."""
    inverse = node.op is dft.real_idft_p
    signal = (node.output if inverse else node.inputs[0]).type
    n, bins, real = signal.shape[-1], node.params.get("bins"), dtypes.kind(signal.dtype) == "float"
    if not isinstance(n, int) or n < _LONG_ROW or not isinstance(bins, int | None):
        return None
    few = dim.at_least(target.sm_count // _SMS_PER_ROW, dim.product(signal.shape[:-1]))
    if not isinstance(fft.accept(node, target), str) and not (few and n // (1 + real) >= _LONG_ROW):
        return None
    needed = n + (n // 2 + 1 if bins is None else bins) - 1
    if dft.has_large_prime(n) and dft.fast_length(needed) <= _LONGEST_CONVOLUTION:
        return None
    halved, complex = real and bins in (None, n // 2 + 1), dtypes.complex_of(signal.dtype)
    function: Callable[..., Array] = functools.partial(_transform, bins=bins or n)
    sides = _sides(n, signal.dtype if halved else complex)
    if halved:
        function = _real_inverse if inverse else _real_transform
    if not sides and dft.has_large_prime(n):
        function = functools.partial(_bluestein, n=n, bins=bins or n)
        function = functools.partial(_bluestein_inverse, n=n) if inverse else function
        sides = _padded_sides(needed, complex)
    return Decomposition(lambda x: function(x, *sides)) if sides else None


def _twiddles(first: int, second: int, n: int, like: Array) -> Array:
    return asarray(dft.roots_of_unity(np.outer(np.arange(first), np.arange(second)), n), like.dtype)


def _interleaved(rows: Array, stride: int, count: int) -> Array:
    if dft.has_large_prime(int(rows.shape[-1])):
        matrix, kept = markers.stored(dft.transform(rows).mT), rows.shape[-2]
        if kept < stride:
            mirrored = arithmetic.conj(matrix[..., ::-1, stride - kept : 0 : -1])
            matrix = views.concat([matrix, mirrored], axis=-1)
        return dft.resized(matrix.reshape(*rows.shape[:-2], stride * rows.shape[-1]), count)
    result = TensorType((*rows.shape[:-2], count), dtypes.complex_of(rows.dtype))
    return apply(fft.interleaved_dft_p, rows, stride=stride, results=(result,))


def _columns(x: Array, rows: int, columns: int) -> Array:
    return x.reshape(*x.shape[:-1], rows, columns).mT


def _transform(x: Array, rows: int, columns: int, *, bins: int) -> Array:
    partial = dft.transform(_columns(x, rows, columns))
    return _interleaved(
        (partial * _twiddles(columns, rows, rows * columns, partial)).mT, rows, bins
    )


def _real_transform(x: Array, rows: int, columns: int) -> Array:
    n, kept = rows * columns, rows // 2 + 1
    partial = dft.transform(_columns(x, rows, columns), kept)
    return _interleaved((partial * _twiddles(columns, kept, n, partial)).mT, rows, n // 2 + 1)


def _real_inverse(bins: Array, rows: int, columns: int) -> Array:
    n, kept = rows * columns, rows // 2 + 1
    # The imaginary part of a bin that stands for itself alone must not count, even if it is NaN.
    k = creation.arange(n // 2 + 1)
    own = logic.where((k == 0) | (2 * k == n), arithmetic.real(bins), arithmetic.conj(bins))
    conjugates = views.concat([own, bins[..., (n - 1) // 2 : 0 : -1]], axis=-1)
    partial = dft.transform(_columns(conjugates, columns, rows)[..., :kept, :])
    spectra = arithmetic.conj(partial * _twiddles(kept, columns, n, partial)).mT
    if dft.has_large_prime(rows):
        return markers.stored(dft.real_inverse(spectra, rows).mT).reshape(*bins.shape[:-1], n)
    if rows % 2:
        return arithmetic.real(
            _interleaved(
                arithmetic.conj(dft.resized(dft.one_sided(spectra, rows), rows)), columns, n
            )
        )
    result = TensorType((*bins.shape[:-1], n), dtypes.real_of(bins.dtype))
    return apply(fft.interleaved_real_idft_p, spectra, n=rows, stride=columns, results=(result,))


def _bluestein(x: Array, rows: int, columns: int, *, n: int, bins: int) -> Array:
    """A convolution needs no order among its bins, so its two middle steps are one launch."""
    (*batch, given), length, dtype = x.shape, rows * columns, dtypes.complex_of(x.dtype)
    chirp, spectrum = dft.chirp_tables(n, bins, length)
    padded = dft.resized(x * asarray(chirp[: int(given)], dtype), length)
    partial = _interleaved(_columns(padded, rows, columns), columns, length).reshape(
        *batch, rows, columns
    )
    twiddles = _twiddles(rows, columns, length, partial)
    filtered = dft.circular(
        partial * twiddles, asarray(spectrum.reshape(columns, rows).T, dtype), 0, columns
    )
    result = _interleaved((arithmetic.conj(filtered) * twiddles).mT, columns, bins)
    return arithmetic.conj(result) * asarray(chirp[:bins], dtype)


def _bluestein_inverse(bins: Array, rows: int, columns: int, *, n: int) -> Array:
    conjugates = arithmetic.conj(dft.one_sided(bins, n))
    return arithmetic.real(_bluestein(conjugates, rows, columns, n=n, bins=n))
