"""Rotary position embedding."""

from __future__ import annotations

import numpy as np

from legato._util.errors import ArgumentError, DTypeError, ShapeError
from legato.ir import dtypes
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_float, as_int, require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, asarray, astype, beside, together, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import cos, sin
from legato.ops.shape import views
from legato.ops.shape.creation import arange


def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    theta: float = 10000.0,
    dims: int | None = None,
    interleaved: bool = False,
    frequencies: ArrayLike | None = None,
) -> Array:
    """`x` [B, H, T, D] with pairs of its first `dims` channels rotated by their position.

    `positions` are integers, [T] or [B, T]. Pair i is channels i and i + dims / 2, or 2i and 2i + 1
    if `interleaved`. Its angle is the position times `theta ** (-2i / dims)`, or times
    `frequencies[i]` if those are given.

    The default pairs are those of Llama in transformers, and `frequencies` [dims / 2] serve scaled
    variants. It fuses into what reads it.
    """
    array, places = together(x, positions)
    array = as_real("rope", array)
    require_rank("rope", "x", array.shape, 4)
    head_dim = array.shape[3]
    if not isinstance(head_dim, int):
        raise ShapeError(f"rope: the head size must be fixed, not {head_dim}")
    dims = head_dim if dims is None else as_int("rope", "dims", dims, 0)
    if dims % 2 or dims > head_dim:
        raise ArgumentError(
            f"rope: dims must be even and at most the head size {head_dim}, not {dims}"
        )
    if dtypes.kind(places.dtype) != "int":
        raise DTypeError(f"rope: positions must be integers, not {places.dtype}")
    theta = as_float("rope", "theta", theta)
    if not theta > 0:
        raise ArgumentError(f"rope: theta must be positive, not {theta}")
    rates = None
    if frequencies is not None:
        rates = beside(frequencies, array.device, dtypes.widened(array.dtype))
    return rope_p(array, places, rates, theta=theta, dims=dims, interleaved=bool(interleaved))


@composite(
    samples=[
        Sample(
            lambda x, positions: rope(x, positions, dims=4),
            Given((2, 2, FREE, 6)),
            Given((2, FREE), dtypes.int32, 0, 20),
        )
    ],
    fixed_sizes=lambda x, *rest, dims, **params: (x.shape[3], dims // 2),
)
def rope_p(
    x: Array, positions: Array, rates: Array | None, *, theta: float, dims: int, interleaved: bool
) -> Array:
    batch, heads, steps, head_dim = x.shape
    require_rank("rope", "positions", positions.shape, 1, 2)
    require_shape("rope", "positions", positions.shape, (batch, steps)[-positions.ndim :])
    wide, half = dtypes.widened(x.dtype), dims // 2
    if rates is None:
        rates = asarray(theta ** -np.linspace(0, 1, half, endpoint=False), wide)
    require_shape("rope", "frequencies", rates.shape, (half,))
    # A channel's partner is then a view, so one expression serves both members of a pair.
    pairs, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    own = widen(x[..., :dims]).reshape(batch, heads, steps, *pairs)
    angles = views.expand_dims(astype(positions, wide)[..., None, :, None] * rates, axis)
    first = arange(2).reshape(2, *[1] * (-1 - axis)) == 0
    across = views.flip(own, axis=axis) * sin(angles)
    turned = astype(own * cos(angles) + where(first, -across, across), x.dtype)
    rotated = turned.reshape(batch, heads, steps, dims)
    return rotated if dims == head_dim else views.concat([rotated, x[..., dims:]], axis=-1)
