"""The discrete cosine transforms of `scipy.fft`, by a Fourier transform of twice the length."""

from __future__ import annotations

import math

from legato._util.errors import ArgumentError
from legato.ir import dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Size
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_axis, as_choice, as_int, as_size
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_inexact, asarray, astype, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stored
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.shape import creation, views
from legato.ops.signal import dft, fft

_INVERSE_TYPES = {1: 1, 2: 3, 3: 2, 4: 4}


def dct(
    x: ArrayLike,
    type: int = 2,
    n: Size | None = None,
    axis: int = -1,
    norm: str | None = None,
    *,
    orthogonalize: bool | None = None,
) -> Array:
    """The discrete cosine transform of `type` 1 to 4 along `axis`, as `scipy.fft.dct`.

    `n` crops or pads with zeros, and `norm` is "backward", "ortho" or "forward". `orthogonalize`
    weights the ends so that the basis is orthogonal, and is the default with "ortho".
    """
    return _call("dct", x, type, n, axis, norm, orthogonalize)


def idct(
    x: ArrayLike,
    type: int = 2,
    n: Size | None = None,
    axis: int = -1,
    norm: str | None = None,
    *,
    orthogonalize: bool | None = None,
) -> Array:
    """The inverse of `dct` with the same arguments."""
    return _call("idct", x, type, n, axis, norm, orthogonalize)


def _call(
    name: str,
    x: ArrayLike,
    type: int,
    n: Size | None,
    axis: int,
    norm: str | None,
    orthogonalize: bool | None,
) -> Array:
    array, type = as_inexact(x), as_int(name, "type", type)
    if type not in _INVERSE_TYPES:
        raise ArgumentError(f"{name}: type is 1, 2, 3 or 4, not {type}")
    axis, least = as_axis(name, axis, array.ndim), 1 + (type == 1)
    n = as_size(name, "the length", array.shape[axis] if n is None else n)
    message = f"{name}: type {type} needs a length of at least {least}, not {n}"
    require_at_least(n, least, message, ArgumentError)
    norm = as_choice(name, "norm", norm or "backward", ("backward", "ortho", "forward"))
    scaled = "backward" if name == "idct" else "forward"
    return dct_p(
        array,
        type=_INVERSE_TYPES[type] if name == "idct" else type,
        n=n,
        axis=axis,
        root=2 if norm == "ortho" else int(norm == scaled),
        orthogonal=norm == "ortho" if orthogonalize is None else bool(orthogonalize),
    )


def _transform(x: Array, type: int, root: int, orthogonal: bool) -> Array:
    """The real part of `after * fft(before * x)`, along the last axis of a real array."""
    n = x.shape[-1]
    period = 2 * (n - 1 if type == 1 else n)
    k, size = creation.arange(n, dtype=dtypes.float64), asarray(period, dtypes.float64)
    is_end = (k == 0) | (2 * k == size)
    before, after = creation.full_like(k, 2), creation.ones_like(k)
    if type in (1, 3):
        before = logic.where(is_end, math.sqrt(2) if orthogonal else 1, before)
    if type in (1, 2) and orthogonal:
        after = logic.where(is_end, math.sqrt(0.5), after)
    if root:
        after = after * size ** (-1 / root)
    # Fused into the transform, the weights would be computed for each row, and compile slowly.
    wide = dtypes.complex_of(x.dtype)
    if type in (2, 4):
        after = after * transcendental.exp(-1j * math.pi * (k + 0.5 * (type == 4)) / size)
    if type in (3, 4):
        before = before * transcendental.exp(-1j * math.pi * k / size)
        spectrum = fft.fft(x * stored(astype(before, wide)), period)
    else:
        spectrum = fft.rfft(x * stored(astype(before, x.dtype)), period)
    return arithmetic.real(views.narrow(spectrum, x.ndim - 1, 0, n) * stored(astype(after, wide)))


@composite(
    samples=[
        Sample(lambda x: [dct(x, type, 6, 0, "ortho") for type in (1, 2, 3)], Given((FREE, 2))),
        Sample(lambda x: idct(x, 4), Given((FREE, 4), dtypes.complex64)),
    ],
    size_params=("n",),
    fixed_sizes=fft.fft_p.fixed_sizes,
    batch=rules.leading("axis"),
)
def dct_p(x: Array, *, type: int, n: Size, axis: int, root: int, orthogonal: bool) -> Array:
    """The result is divided by that `root` of the period, unless it is 0."""
    rows = dft.resized(widen(views.moveaxis(x, axis, -1)), n)
    if dtypes.kind(rows.dtype) == "complex":
        parts = views.stack([arithmetic.real(rows), arithmetic.imag(rows)])
        both = _transform(parts, type, root, orthogonal)
        result = arithmetic.as_complex(both[0], both[1])
    else:
        result = _transform(rows, type, root, orthogonal)
    return views.moveaxis(result, -1, axis)
