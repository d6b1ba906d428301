"""Prefix scans: cumulative sums, products, maxima and minima."""

from __future__ import annotations

from typing import Any

import numpy as np

from legato._util.errors import AxisError, DTypeError
from legato.ir import dim, dtypes
from legato.ir.dtypes import DType, HostArray
from legato.loops.expr import identity
from legato.ops.core import rules
from legato.ops.core.apply import apply, composite
from legato.ops.core.arguments import as_axis
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, astype, widen
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.indexing import gather
from legato.ops.pointwise import arithmetic, logic
from legato.ops.reduce import reductions
from legato.ops.shape import creation, padding, views


def combine(kind: str, a: Array, b: Array) -> Array:
    names = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
    return getattr(arithmetic, names[kind])(a, b)  # type: ignore[no-any-return]


def neutral_value(kind: str, dtype: DType) -> Any:
    """What changes nothing that it is combined with, not even the sign of a zero."""
    zero = {"float": -0.0, "complex": complex(-0.0, -0.0)}.get(dtypes.kind(dtype), 0)
    return zero if kind == "sum" else identity(kind, dtype)


def _reference(x: HostArray, *keys: HostArray, kind: str) -> HostArray:
    wide = x.astype(dtypes.EXACT[dtypes.kind(x.dtype)]) if dtypes.is_inexact(x.dtype) else x.copy()
    for n, line in enumerate(wide):
        starts: Any = np.flatnonzero(keys[0][n, 1:] != keys[0][n, :-1]) + 1 if keys else []
        for segment in np.split(line, starts):
            reductions.UFUNCS[kind].accumulate(segment, 0, segment.dtype, segment)
    return wide


def shifted(x: Array, fill: Any) -> Array:
    """`x` moved one place along axis 1, with `fill` coming in."""
    return views.narrow(padding.pad_axis(x, 1, 1, 0, fill=fill), 1, 0, x.shape[1])


def _jvp(at: rules.Tangents, x: Array, *keys: Array, kind: str) -> Array:
    tangent, length = at.filled[0], x.shape[1]
    if kind == "sum":
        return at.again(tangent, *keys)
    if kind == "prod":
        # The product rule, step by step. No division, so zeros do no harm at any order.
        return apply(linear_scan_p, tangent * shifted(at.result, 1), x)
    leads = logic.where(reductions.is_extreme(x, at.result), gather.along(1, length, 3), 0)
    return gather.gather_along(tangent, at.again(leads, kind="max"), axis=1, unique=False)


def _transpose(cotangent: Array, x: Any, *keys: Array, kind: str) -> list[Array | None]:
    if kind != "sum":
        raise rules.not_linear()
    backwards = apply(prefix_p, *(y[:, ::-1] for y in (cotangent, *keys)), kind=kind)
    return [backwards[:, ::-1], *[None] * len(keys)]


#: The scan by "sum", "prod", "max" or "min" along axis 1 of [outer, length, inner].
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


def _host_linear_scan(terms: HostArray, factors: HostArray) -> HostArray:
    sums = terms.astype(dtypes.EXACT[dtypes.kind(terms.dtype)])
    for n in range(1, sums.shape[1]):
        sums[:, n] += factors[:, n] * sums[:, n - 1]
    return sums


def _linear_scan_jvp(at: rules.Tangents, terms: Array, factors: Array) -> Array:
    of_terms, of_factors = at.of
    if of_factors is None:
        return at.again(at.filled[0], factors)
    carried = of_factors * shifted(at.result, 0)
    return at.again(carried if of_terms is None else of_terms + carried, factors)


def _linear_scan_transpose(cotangent: Array, terms: Any, factors: Any) -> list[Array | None]:
    following = shifted(arithmetic.conjugate(rules.known(factors))[:, ::-1], 0)
    return [apply(linear_scan_p, cotangent[:, ::-1], following)[:, ::-1], None]


#: `h[n] = factors[n] * h[n - 1] + terms[n]` along axis 1 of [outer, length, inner], from zero.
linear_scan_p: Primitive = Primitive(
    name="linear_scan",
    infer=lambda terms, factors: terms,
    reference=_host_linear_scan,
    jvp=_linear_scan_jvp,
    transpose=_linear_scan_transpose,
    batch=rules.folded(),
    samples=[
        Sample(lambda x, y: apply(linear_scan_p, x, y), *[Given(shape, dtype, -1, 1)] * 2)
        for shape, dtype in (((FREE, 70, 1), dtypes.float32), ((2, FREE, 3), dtypes.complex64))
    ],
)


def prefix_scan(kind: str, x: Array, keys: Array | None = None) -> Array:
    """`prefix_p`, for booleans too."""
    if x.dtype == dtypes.bool_:
        either = kind in ("sum", "max")
        return astype(prefix_scan("max" if either else "min", astype(x, dtypes.uint8), keys), bool)
    return apply(prefix_p, *([x] if keys is None else [x, keys]), kind=kind)


def with_axis(name: str, x: Array, axis: int | None) -> tuple[Array, int]:
    """A scalar counts as a vector, and only a vector can do without `axis`."""
    if axis is None and x.ndim > 1:
        raise AxisError(f"{name}: an array of shape {list(x.shape)} needs an axis")
    x = x if x.ndim else x[None]
    return x, as_axis(name, axis or 0, x.ndim)


def as_lines(x: Array, axis: int) -> Array:
    """`x` as [outer, length, inner]."""
    return x.reshape(dim.product(x.shape[:axis]), x.shape[axis], dim.product(x.shape[axis + 1 :]))


def _cumulative(kind: str, x: Array, axis: int | None, initial: bool) -> Array:
    name = f"cumulative_{kind}"
    if kind in ("max", "min") and dtypes.kind(x.dtype) == "complex":
        raise DTypeError(f"{name}: complex numbers have no order")
    x, axis = with_axis(name, x, axis)
    return cumulative_p(x, kind=kind, axis=axis, initial=bool(initial))


def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The cumulative sum along `axis`, with the dtypes of `sum`. `include_initial` prepends a 0."""
    return _cumulative("sum", reductions.as_summands(x, dtype), axis, include_initial)


def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The cumulative product along `axis`. `include_initial` puts a 1 first."""
    return _cumulative("prod", reductions.as_summands(x, dtype), axis, include_initial)


def cumulative_max(
    x: ArrayLike, /, *, axis: int | None = None, include_initial: bool = False
) -> Array:
    """The largest element so far along `axis`, and NaN from the first NaN on.

    Of equal elements the latest gets the gradient. `include_initial` puts the least value of the
    dtype first.
    """
    return _cumulative("max", asarray(x), axis, include_initial)


def cumulative_min(
    x: ArrayLike, /, *, axis: int | None = None, include_initial: bool = False
) -> Array:
    """The smallest element so far along `axis`, with the rules of `cumulative_max`."""
    return _cumulative("min", asarray(x), axis, include_initial)


@composite(
    samples=[
        Sample(cumulative_sum, Given((10001,))),
        Sample(
            lambda x: cumulative_sum(x, axis=0, include_initial=True),
            Given((333, FREE), dtypes.float16),
        ),
        Sample(lambda x: cumulative_sum(x, axis=1), Given((FREE, 9), dtypes.bool_)),
        Sample(lambda x: cumulative_prod(x, axis=1), Given((FREE, 9))),
        Sample(lambda x: [cumulative_max(x, axis=1), cumulative_min(x, axis=0)], Given((FREE, 9))),
    ],
    batch=rules.leading("axis"),
)
def cumulative_p(x: Array, *, kind: str, axis: int, initial: bool) -> Array:
    result = astype(prefix_scan(kind, as_lines(widen(x), axis)), x.dtype).reshape(x.shape)
    return padding.pad_axis(result, axis, int(initial), 0, fill=identity(kind, x.dtype))
