"""Prefix scans: cumulative sums, products, maxima and minima."""

from __future__ import annotations

from typing import Any

import numpy as np

from legato._util.errors import AxisError
from legato.ir import dim, dtypes
from legato.ir.dtypes import DType, HostArray
from legato.loops.expr import identity
from legato.ops.core import rules
from legato.ops.core.apply import apply, composite
from legato.ops.core.arguments import as_axis
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import astype, widen
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.indexing import gather
from legato.ops.pointwise import arithmetic, logic
from legato.ops.reduce import reductions
from legato.ops.shape import creation, padding, views

#: With fewer lines side by side than this, a warp shares each line. With more, a thread has one.
MIN_COLUMNS = 8
# (elements in a piece at least, pieces of all lines to aim for), with a warp and with a thread.
_SHARED = (2048, 8192)
_ALONE = (32, 262144)
# The pieces of one line are joined one after another, so there may not be very many.
_MAX_PIECES = 2048


def in_order(kind: str, dtype: DType) -> bool:
    """Whether a line must be taken from its start: a part may overflow where no prefix does."""
    return kind == "prod" and dtypes.is_inexact(dtype)


def combine(kind: str, a: Array, b: Array) -> Array:
    names = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
    return getattr(arithmetic, names[kind])(a, b)  # type: ignore[no-any-return]


def _reference(x: HostArray, *keys: HostArray, kind: str) -> HostArray:
    wide = x.astype(dtypes.EXACT[dtypes.kind(x.dtype)]) if dtypes.is_inexact(x.dtype) else x.copy()
    for n, line in enumerate(wide):
        starts: Any = np.flatnonzero(keys[0][n, 1:] != keys[0][n, :-1]) + 1 if keys else []
        for segment in np.split(line, starts):
            reductions.UFUNCS[kind].accumulate(segment, 0, segment.dtype, segment)
    return wide


def _shifted(x: Array, by: dim.Size, fill: Any) -> Array:
    """`x` moved along axis 1, with `fill` coming in."""
    return views.narrow(padding.pad_axis(x, 1, by, 0, fill=fill), 1, 0, x.shape[1])


def _jvp(at: rules.Tangents, x: Array, *keys: Array, kind: str) -> Array:
    tangent, length = at.filled[0], x.shape[1]
    if kind == "sum":
        return at.again(tangent, *keys)
    if kind == "prod":
        # The product rule over spans that double. No division, so zeros do no harm at any order.
        for level in range(int(min(dim.bounds(length)[1], 2**32) - 1).bit_length()):
            span = dim.minimum(2**level, length)
            earlier = _shifted(x, span, 1)
            x, tangent = x * earlier, tangent * earlier + x * _shifted(tangent, span, 0)
        return tangent
    leads = logic.where(reductions.is_extreme(x, at.result), gather.along(1, length, 3), 0)
    return gather.gather_along(tangent, at.again(leads, kind="max"), axis=1, unique=False)


def _transpose(cotangent: Array, x: Any, *keys: Array, kind: str) -> list[Array | None]:
    if kind != "sum":
        raise rules.not_linear()
    backwards = apply(prefix_p, *(y[:, ::-1] for y in (cotangent, *keys)), kind=kind)
    return [backwards[:, ::-1], *[None] * len(keys)]


#: The scan by "sum", "prod", "max" or "min" along axis 1 of [outer, length, inner], in one launch.
#: With keys [outer, length], in which equal ones are adjacent, it starts again at each new key.
prefix_p: Primitive = Primitive(
    name="prefix",
    infer=lambda x, *keys, kind: x,
    reference=_reference,
    jvp=_jvp,
    transpose=_transpose,
    batch=rules.folded(),
    samples=[
        *(
            Sample(lambda x: [apply(prefix_p, x, kind=k) for k in ("sum", "max")], Given(shape))
            for shape in ((FREE, 300, 1), (2, FREE, 3), (2, 45, FREE), (1, FREE, 40))
        ),
        Sample(lambda x: apply(prefix_p, x, kind="prod"), Given((2, 6, FREE), dtypes.complex64)),
        *(
            Sample(
                lambda x: [
                    apply(prefix_p, x, creation.arange(150)[None] ** 2 // 999, kind=k)
                    for k in ("sum", "min")
                ],
                Given((1, 150, inner)),
            )
            for inner in (2, 9)
        ),
    ],
)


def prefix_scan(kind: str, x: Array, keys: Array | None = None) -> Array:
    """`prefix_p`, with a few long lines cut into pieces so that they fill the device."""
    if x.dtype == dtypes.bool_:
        either = kind in ("sum", "max")
        return astype(prefix_scan("max" if either else "min", astype(x, dtypes.uint8), keys), bool)
    outer, length, inner = x.shape
    operands = [x] if keys is None else [x, keys]
    least, wanted = _SHARED if dim.at_least(MIN_COLUMNS - 1, inner) else _ALONE
    room = dim.minimum(dim.floordiv(wanted, outer * inner), _MAX_PIECES)
    pieces = dim.maximum(dim.minimum(length // least, room), 1)
    if dim.same(pieces, 1) or in_order(kind, x.dtype):
        return apply(prefix_p, *operands, kind=kind)

    size = dim.maximum(dim.ceildiv(length, pieces), 1)
    # Adding -0 changes nothing, not even the sign of a zero.
    start = -0.0 if kind == "sum" and dtypes.is_inexact(x.dtype) else identity(kind, x.dtype)

    def cut(y: Array, fill: Any) -> Array:
        padded = padding.pad_axis(y, 1, 0, pieces * size - length, fill=fill)
        return padded.reshape(outer * pieces, size, *y.shape[2:])

    def ends(y: Array) -> Array:
        return views.narrow(y, 1, size - 1, 1).reshape(outer, pieces, *y.shape[2:])

    def arriving(y: Array, fill: Any) -> Array:
        return _shifted(y, 1, fill).reshape(outer * pieces, 1, *y.shape[2:])

    parts = [] if keys is None else [cut(keys, -1)]
    local = apply(prefix_p, cut(x, start), *parts, kind=kind)
    carried = apply(prefix_p, *map(ends, (local, *parts)), kind=kind)
    result = combine(kind, arriving(carried, start), local)
    for part in parts:
        result = logic.where((part == arriving(ends(part), -1))[..., None], result, local)
    return views.narrow(result.reshape(outer, pieces * size, inner), 1, 0, length)


def _cumulative(kind: str, x: ArrayLike, axis: int | None, dtype: Any, initial: bool) -> Array:
    name, array = f"cumulative_{kind}", reductions.as_summands(x, dtype)
    if axis is None and array.ndim > 1:
        raise AxisError(f"{name}: an array of shape {list(array.shape)} needs an axis")
    array = array if array.ndim else array[None]
    return cumulative_p(
        array, kind=kind, axis=as_axis(name, axis or 0, array.ndim), initial=bool(initial)
    )


def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The cumulative sum along `axis`, with the dtypes of `sum`. `include_initial` prepends a 0."""
    return _cumulative("sum", x, axis, dtype, include_initial)


def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The cumulative product along `axis`. `include_initial` puts a 1 first."""
    return _cumulative("prod", x, axis, dtype, include_initial)


@composite(
    samples=[
        Sample(cumulative_sum, Given((10001,))),
        Sample(
            lambda x: cumulative_sum(x, axis=0, include_initial=True),
            Given((333, FREE), dtypes.float16),
        ),
        Sample(lambda x: cumulative_sum(x, axis=1), Given((FREE, 9), dtypes.bool_)),
        Sample(lambda x: cumulative_prod(x, axis=1), Given((FREE, 9))),
    ],
    batch=rules.leading("axis"),
)
def cumulative_p(x: Array, *, kind: str, axis: int, initial: bool) -> Array:
    lines = widen(x).reshape(
        dim.product(x.shape[:axis]), x.shape[axis], dim.product(x.shape[axis + 1 :])
    )
    result = astype(prefix_scan(kind, lines), x.dtype).reshape(x.shape)
    return padding.pad_axis(result, axis, int(initial), 0, fill=identity(kind, x.dtype))
