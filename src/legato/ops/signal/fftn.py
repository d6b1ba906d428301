"""Transforms over several axes, Hermitian transforms, and the order and frequencies of bins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Size
from legato.ops.core.arguments import as_axes, as_choice, as_size, as_sizes
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_inexact, as_real, asarray
from legato.ops.pointwise import arithmetic, logic
from legato.ops.shape import creation, manipulation
from legato.ops.signal.fft import fft, ifft, irfft, rfft

Lengths: TypeAlias = Sequence[Size] | None
Axes: TypeAlias = Sequence[int] | None
#: The length, or None for the default, and the axis of one transform.
Pass: TypeAlias = tuple[Any, int]

_OPPOSITE_NORMS = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _as_norm(name: str, norm: str | None) -> str:
    return str(as_choice(name, "norm", norm or "backward", tuple(_OPPOSITE_NORMS)))


def _passes(name: str, x: Array, s: Lengths, axes: Axes) -> list[Pass]:
    lengths = None if s is None else as_sizes(name, s)
    if axes is None and lengths is not None:
        axes = range(-len(lengths), 0)
    chosen = as_axes(name, axes, x.ndim)
    if not chosen:
        raise ArgumentError(f"{name} needs at least one axis to transform")
    if lengths is None:
        return [(None, axis) for axis in chosen]
    if len(lengths) != len(chosen):
        raise ArgumentError(f"{name}: s has {len(lengths)} lengths for {len(chosen)} axes")
    return [
        (x.shape[axis] if dim.same(n, -1) else n, axis)
        for n, axis in zip(lengths, chosen, strict=True)
    ]


def _along_each(transform: Callable[..., Array], x: Array, passes: list[Pass], norm: str) -> Array:
    for n, axis in reversed(passes):
        x = transform(x, n, axis, norm)
    return x


def fftn(
    x: ArrayLike, /, s: Lengths = None, axes: Axes = None, norm: str | None = "backward"
) -> Array:
    """`fft` along each of `axes`, which are by default the last `len(s)`, or all.

    `s` has the length to crop or pad each axis to, or -1 to leave it. Unlike in NumPy, `axes` must
    name at least one axis, and none twice.
    """
    array = as_inexact(x)
    return _along_each(fft, array, _passes("fftn", array, s, axes), _as_norm("fftn", norm))


def ifftn(
    x: ArrayLike, /, s: Lengths = None, axes: Axes = None, norm: str | None = "backward"
) -> Array:
    """The inverse of `fftn`."""
    array = as_inexact(x)
    return _along_each(ifft, array, _passes("ifftn", array, s, axes), _as_norm("ifftn", norm))


def rfftn(
    x: ArrayLike, /, s: Lengths = None, axes: Axes = None, norm: str | None = "backward"
) -> Array:
    """`fftn` of a real array, with only the first `n // 2 + 1` bins along the last of `axes`."""
    array, norm = as_real("rfftn", x), _as_norm("rfftn", norm)
    *others, last = _passes("rfftn", array, s, axes)
    return _along_each(fft, rfft(array, *last, norm), others, norm)


def irfftn(
    x: ArrayLike, /, s: Lengths = None, axes: Axes = None, norm: str | None = "backward"
) -> Array:
    """The inverse of `rfftn`. `s` has the lengths of the result."""
    array, norm = as_inexact(x), _as_norm("irfftn", norm)
    *others, last = _passes("irfftn", array, s, axes)
    return irfft(_along_each(ifft, array, others, norm), *last, norm)


def fft2(
    x: ArrayLike, /, s: Lengths = None, axes: Axes = (-2, -1), norm: str | None = "backward"
) -> Array:
    """`fftn` of the last two axes."""
    return fftn(x, s, axes, norm)


def ifft2(
    x: ArrayLike, /, s: Lengths = None, axes: Axes = (-2, -1), norm: str | None = "backward"
) -> Array:
    """`ifftn` of the last two axes."""
    return ifftn(x, s, axes, norm)


def rfft2(
    x: ArrayLike, /, s: Lengths = None, axes: Axes = (-2, -1), norm: str | None = "backward"
) -> Array:
    """`rfftn` of the last two axes."""
    return rfftn(x, s, axes, norm)


def irfft2(
    x: ArrayLike, /, s: Lengths = None, axes: Axes = (-2, -1), norm: str | None = "backward"
) -> Array:
    """`irfftn` of the last two axes."""
    return irfftn(x, s, axes, norm)


def hfft(x: ArrayLike, /, n: Any = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """The real spectrum, of `n` bins, of the Hermitian signal whose first half is `x`."""
    return irfft(arithmetic.conj(as_inexact(x)), n, axis, _OPPOSITE_NORMS[_as_norm("hfft", norm)])


def ihfft(x: ArrayLike, /, n: Any = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """The inverse of `hfft`."""
    opposite = _OPPOSITE_NORMS[_as_norm("ihfft", norm)]
    return arithmetic.conj(rfft(as_real("ihfft", x), n, axis, opposite))


def _as_length(name: str, n: Size) -> Size:
    length = as_size(name, "n", n)
    require_at_least(length, 1, f"{name}: n must be at least 1, not {length}", ArgumentError)
    return length


def _frequencies(name: str, bins: Array, n: Size, d: float, dtype: Any) -> Array:
    wanted = dtypes.float32 if dtype is None else dtypes.as_dtype(dtype)
    if dtypes.kind(wanted) != "float":
        raise DTypeError(f"{name} gives real floating-point numbers, not {wanted}")
    if not isinstance(d, Array) and d == 0:
        raise ArgumentError(f"{name}: the spacing d must not be 0")
    return (bins.astype(dtypes.float64) / n / d).astype(wanted)


def fftfreq(n: Size, /, d: float = 1.0, *, dtype: Any = None, device: str | None = None) -> Array:
    """The frequency of each bin of `fft`, for `n` samples that are `d` apart.

    It is float32 unless `dtype` says otherwise, as is `rfftfreq`.
    """
    n = _as_length("fftfreq", n)
    bins = creation.arange(n, device=device)
    return _frequencies("fftfreq", logic.where(bins < (n + 1) // 2, bins, bins - n), n, d, dtype)


def rfftfreq(n: Size, /, d: float = 1.0, *, dtype: Any = None, device: str | None = None) -> Array:
    """The frequency of each bin of `rfft`, for `n` samples that are `d` apart."""
    n = _as_length("rfftfreq", n)
    return _frequencies("rfftfreq", creation.arange(n // 2 + 1, device=device), n, d, dtype)


def _roll_by_half(name: str, x: ArrayLike, axes: int | Axes, sign: int) -> Array:
    array = asarray(x)
    chosen = as_axes(name, axes, array.ndim)
    return manipulation.roll(array, [sign * (array.shape[a] // 2) for a in chosen], axis=chosen)


def fftshift(x: ArrayLike, /, axes: int | Axes = None) -> Array:
    """`x` with bin 0 moved to the middle of each of `axes`, or of all."""
    return _roll_by_half("fftshift", x, axes, 1)


def ifftshift(x: ArrayLike, /, axes: int | Axes = None) -> Array:
    """The inverse of `fftshift`."""
    return _roll_by_half("ifftshift", x, axes, -1)
