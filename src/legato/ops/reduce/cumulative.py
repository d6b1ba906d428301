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
