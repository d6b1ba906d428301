"""Reading an array's bits as another dtype."""

from __future__ import annotations

import functools
import operator
from typing import Any

from legato._util.errors import DTypeError, ShapeError
from legato.ir import dtypes
from legato.ir.builder import require_equal
from legato.ir.dtypes import DType
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.ops.core import rules
from legato.ops.core.apply import apply, unchanged
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, astype
from legato.ops.core.definition import FREE, Given, Primitive, Sample

_UNSIGNED = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32, 8: dtypes.uint64}


def bitcast(x: ArrayLike, dtype: Any, /) -> Array:
    """The bits of `x` as `dtype`. Both are integers or real floats, and no gradient passes.

    As in `jax.lax.bitcast_convert_type`, a narrower `dtype` adds a last axis for the pieces of each
    element, and a wider one takes that axis away. The least significant piece comes first.
    """
    array, wanted = asarray(x), dtypes.as_dtype(dtype)
    _require_real(array.dtype, wanted)
    old, new = array.dtype.itemsize, wanted.itemsize
    if old == new:
        return _same_width(array, wanted)
    bits = _same_width(array, _UNSIGNED[old])
    if old > new:
        shifts = asarray(list(range(0, 8 * old, 8 * new)), bits.dtype, array.device)
        return _same_width(astype(bits[..., None] >> shifts, _UNSIGNED[new]), wanted)
    count = new // old
    needs = f"bitcast from {array.dtype} to {wanted} needs a last axis of {count}"
    if not array.ndim:
        raise ShapeError(f"{needs}, not a scalar")
    require_equal(array.shape[-1], count, f"{needs}, not {array.shape[-1]}")
    pieces = (astype(bits[..., n], _UNSIGNED[new]) << 8 * old * n for n in range(count))
    return _same_width(functools.reduce(operator.or_, pieces), wanted)


def _require_real(source: DType, target: DType) -> None:
    if any(dtypes.kind(dtype) not in ("int", "float") for dtype in (source, target)):
        raise DTypeError(f"bitcast is between integers and real floats, not {source} and {target}")


def _same_width(x: Array, dtype: DType) -> Array:
    return unchanged(x) if x.dtype == dtype else apply(bitcast_p, x, dtype=dtype)


def _infer(x: TensorType, *, dtype: DType) -> TensorType:
    _require_real(x.dtype, dtype)
    if x.dtype.itemsize != dtype.itemsize:
        raise DTypeError(f"{x.dtype} and {dtype} differ in width")
    return TensorType(x.shape, dtype)


bitcast_p = Primitive(
    name="bitcast",
    infer=_infer,
    reference=lambda x, *, dtype: x.view(dtype),
    role="map",
    loop=lambda at, x, *, dtype: ex.bitcast(x(at.index), dtype),
    cost=0,
    jvp=rules.flat,
    batch=rules.pointwise,
    samples=[
        Sample(lambda x: bitcast(x, dtypes.float8_e4m3fn), Given((FREE, 4), dtypes.int8, 0, 99)),
        Sample(lambda x: bitcast(x, dtypes.float32), Given((FREE, 4), dtypes.uint8, 60, 66)),
        Sample(lambda x: bitcast(x, dtypes.bfloat16), Given((FREE,), dtypes.int64, 0, 2**14)),
    ],
)
