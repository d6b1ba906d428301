"""Random numbers as pure functions of a key, from the Philox4x32-10 generator.

A key is two uint32, the high half first. Its streams for drawing, splitting and folding are apart.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dim, dtypes
from legato.ir.dim import Shape
from legato.ir.dtypes import DType, HostArray
from legato.loops.expr import call
from legato.ops.core.apply import composite, unchanged
from legato.ops.core.arguments import as_axis, as_shape, broadcast_shapes, require_shape
from legato.ops.core.array import Array, ArrayLike, ShapeLike
from legato.ops.core.conversion import (
    as_real,
    asarray,
    astype,
    beside,
    device_of,
    number_kind,
    require_within,
    widen,
)
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.dtype_info import finfo
from legato.ops.indexing import gather
from legato.ops.pointwise import logic, transcendental
from legato.ops.pointwise.declare import elementwise
from legato.ops.reduce import reductions, sorting
from legato.ops.shape import creation, views

#: From the last on, streams are for ops that draw with `word`.
_DRAW, _SPLIT, _FOLD, FIRST_FREE_STREAM = range(4)
_LOW = 2**32 - 1


def _host_philox(key: HostArray, block: HostArray, choice: HostArray) -> Any:
    key, block, choice = np.broadcast_arrays(key, block, choice)
    k0, k1 = key & _LOW, key >> 32
    a, b, c, d = block & _LOW, block >> 32, choice >> 2 & _LOW, key * 0
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ k0, second & _LOW, first >> 32 ^ d ^ k1, first & _LOW
        k0, k1 = k0 + 0x9E3779B9 & _LOW, k1 + 0xBB67AE85 & _LOW
    return np.choose((choice & 3).astype(np.intp), (a, b, c, d))


_philox = elementwise(
    "philox",
    "Word `choice % 4` for the counter of `block` and `choice // 4`. All are uint64.",
    reference=_host_philox,
    scalar=lambda key, block, choice: call("lg_philox", key, block, choice),
    kinds=("int",),
    only=dtypes.uint64,
    domain=(0, 2**63),
    cost=30,
)


def _join(high: Array, low: Array) -> Array:
    return astype(high, dtypes.uint64) << 32 | astype(low, dtypes.uint64)


def word(key: Array, block: Array, stream: Array, number: Array) -> Array:
    """One of the four words of a block, in uint64 as the counters are."""
    return _philox(_join(key[0], key[1]), block, stream * 4 + number)


def _words(key: Array, blocks: Array, stream: int, count: int = 4) -> Array:
    """[*blocks.shape, count] random words."""
    choices = creation.arange(4 * stream, 4 * stream + count, dtype=dtypes.uint64)
    return astype(
        _philox(_join(key[0], key[1]), astype(blocks, dtypes.uint64)[..., None], choices),
        dtypes.uint32,
    )


def _bits(key: Array, shape: Shape) -> Array:
    count = dim.product(shape)
    blocks = dim.ceildiv(count, 4)
    words = _words(key, creation.arange(blocks), _DRAW).reshape(blocks * 4)
    return views.narrow(words, 0, 0, count).reshape(shape)


def _long_bits(key: Array, shape: Shape) -> Array:
    halves = _bits(key, (*shape, 2))
    return _join(halves[..., 0], halves[..., 1])


def _fractions(key: Array, shape: Shape, dtype: DType) -> Array:
    """Evenly spaced values in [0, 1) that `dtype` holds exactly, in float32 or wider."""
    digits = 1 - round(math.log2(finfo(dtype).eps))
    bits = _long_bits(key, shape) if digits > 32 else _bits(key, shape)
    return astype(bits >> (8 * bits.dtype.itemsize - digits), dtypes.widened(dtype)) * 2.0**-digits


def as_key(name: str, key: ArrayLike, *others: Any) -> Array:
    array = None if number_kind(key) else beside(key, device_of(others))
    if array is None or array.dtype != dtypes.uint32 or not dim.same_shape(array.shape, (2,)):
        found = "a number" if array is None else array._type
        raise DTypeError(
            f"{name} takes one key from lg.random.key or split, not {found}; for many, use lg.vmap"
        )
    return array


def _as_integer(name: str, what: str, value: Any, device: str | None) -> Array:
    """A scalar in uint64, in which a negative number wraps."""
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return asarray(value % 2**64, dtypes.uint64, device)
    array = beside(value, device)
    if dtypes.kind(array.dtype) != "int" or array.ndim:
        raise DTypeError(f"{name}: {what} must be one integer, not {array._type}")
    return astype(array, dtypes.uint64)


def _as_float(name: str, dtype: Any) -> DType:
    found = dtypes.as_dtype(float if dtype is None else dtype)
    if dtypes.kind(found) != "float":
        raise DTypeError(f"{name} gives floats, not {found}")
    return found


def _fitting(name: str, what: str, x: Array, shape: Shape) -> Array:
    require_shape(name, f"the result, with {what},", broadcast_shapes(name, x.shape, shape), shape)
    return x


def key(seed: ArrayLike) -> Array:
    """The key for an integer `seed`."""
    number = _as_integer("key", "the seed", seed, None)
    return astype(views.stack([number >> 32, number]), dtypes.uint32)


def split(key: ArrayLike, num: ShapeLike = 2) -> Array:
    """`num` new keys, [num, 2]."""
    return split_p(as_key("split", key), shape=as_shape("split", num))


def fold_in(key: ArrayLike, data: ArrayLike) -> Array:
    """A new key for each integer `data`, such as the number of a step."""
    array = as_key("fold_in", key, data)
    return fold_in_p(array, _as_integer("fold_in", "data", data, array.device))


_KEY = Given((2,), dtypes.uint32, 0, _LOW)


@composite(
    samples=[Sample(lambda k, x: split(k, x.shape), _KEY, Given((FREE,)))],
    size_params=("shape",),
    fixed_sizes=lambda key, **params: key.shape,
)
def split_p(key: Array, *, shape: Shape) -> Array:
    return _words(key, creation.arange(dim.product(shape)), _SPLIT, 2).reshape(*shape, 2)


@composite(
    samples=[Sample(fold_in, _KEY, Given((), dtypes.int32, -99, 99))],
    fixed_sizes=lambda key, data: key.shape,
)
def fold_in_p(key: Array, data: Array) -> Array:
    return _words(key, data, _FOLD, 2)


def _draws(k: Array, x: Array) -> list[Array]:
    return [
        uniform(k, x.shape, x.dtype, x, 3),
        normal(k, x.shape, x.dtype),
        randint(k, x.shape, -5, 1000),
        bernoulli(k, 0.3, x.shape),
        permutation(k, x),
    ]


@composite(
    samples=[
        Sample(_draws, _KEY, Given((FREE, 5), dtype))
        for dtype in (dtypes.float32, dtypes.float64, dtypes.bfloat16)
    ],
    size_params=("shape",),
    fixed_sizes=lambda key, **params: key.shape,
)
def draw_p(key: Array, *, kind: str, shape: Shape, dtype: DType) -> Array:
    if kind == "bits":
        return _long_bits(key, shape)
    if kind == "fractions":
        return _fractions(key, shape, dtype)
    # Box and Muller: two fractions give a radius and an angle.
    pairs = _fractions(key, (*shape, 2), dtypes.widened(dtype))
    radius = transcendental.sqrt(-2 * transcendental.log1p(-pairs[..., 0]))
    return astype(radius * transcendental.cos(2 * math.pi * pairs[..., 1]), dtype)


def uniform(
    key: ArrayLike,
    shape: ShapeLike = (),
    dtype: Any = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Array:
    """Floats spread evenly from `minval` up to, but not including, `maxval`."""
    sizes, type = as_shape("uniform", shape), _as_float("uniform", dtype)
    array = as_key("uniform", key, minval, maxval)
    fractions = draw_p(array, kind="fractions", shape=sizes, dtype=type)
    if (
        isinstance(minval, int | float)
        and isinstance(maxval, int | float)
        and (minval, maxval) == (0, 1)
    ):
        return astype(fractions, type, copy=False)
    for x in (minval, maxval):
        if isinstance(x, int | float) and not abs(x) <= finfo(type).max:
            raise ArgumentError(f"uniform: the bound {x} does not fit in {type}")
    low, high = (
        _fitting("uniform", "its bounds", beside(x, array.device, type), sizes)
        for x in (minval, maxval)
    )
    span = widen(high) - low
    # One rounding keeps the values even. The other form is for a span that overflows.
    exact = logic.where(
        logic.isinf(span), low * (1 - fractions) + high * fractions, low + span * fractions
    )
    values = astype(exact, type)
    # What rounds to the upper bound makes up the half step that the lower one lacks.
    return logic.where((values >= high) | (values < low), low, values)


def normal(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Floats from the standard normal distribution."""
    return draw_p(
        as_key("normal", key),
        kind="normal",
        shape=as_shape("normal", shape),
        dtype=_as_float("normal", dtype),
    )


def randint(
    key: ArrayLike, shape: ShapeLike, minval: ArrayLike, maxval: ArrayLike, dtype: Any = None
) -> Array:
    """Integers, int64 by default, from `minval` up to but not including `maxval`.

    Where that range is empty the result is `minval`.
    """
    sizes, type = as_shape("randint", shape), dtypes.as_dtype(int if dtype is None else dtype)
    if dtypes.kind(type) != "int":
        raise DTypeError(f"randint gives integers, not {type}")
    array = as_key("randint", key, minval, maxval)
    low = _limit(minval, 0, type, array.device, sizes)
    # The last value, unlike the end, fits the dtype.
    last = _limit(maxval, 1, type, array.device, sizes)
    span = astype(last, dtypes.uint64) - astype(low, dtypes.uint64) + 1
    bits = draw_p(array, kind="bits", shape=sizes, dtype=dtypes.uint64)
    # A span of 2**64 has wrapped to 0.
    offsets = logic.where(last < low, 0, logic.where(span == 0, bits, bits % span))
    return astype(astype(low, dtypes.uint64) + offsets, type)


def _limit(bound: Any, less: int, dtype: DType, device: str | None, shape: Shape) -> Array:
    """`bound - less`, or the least value of `dtype` if `bound` is that, which it must fit in."""
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max) + less
    problem = f"randint: a bound does not fit in {dtype}"
    if isinstance(bound, int | np.integer):
        if not least <= int(bound) <= most:
            raise ArgumentError(f"{problem}: {bound}")
        return asarray(max(int(bound) - less, least), dtype, device)
    x = _fitting("randint", "its bounds", beside(bound, device), shape)
    if dtypes.kind(x.dtype) != "int":
        raise DTypeError(f"randint: the bounds must be integers, not {x.dtype}")
    x = require_within(x, least, most, problem)
    wide = astype(x, dtypes.uint64 if dtype.kind == "u" else dtypes.int64)
    return astype(logic.where((wide == least) & (x <= 0), wide, wide - less), dtype)


def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: ShapeLike | None = None) -> Array:
    """Booleans that are true with probability `p`, in the shape of `p` unless `shape` is given."""
    array = as_key("bernoulli", key, p)
    chance = widen(as_real("bernoulli", beside(p, array.device)))
    sizes = chance.shape if shape is None else as_shape("bernoulli", shape)
    return uniform(array, sizes, chance.dtype) < _fitting("bernoulli", "p", chance, sizes)


def categorical(
    key: ArrayLike, logits: ArrayLike, axis: int = -1, shape: ShapeLike | None = None
) -> Array:
    """Positions along `axis`, drawn with the probabilities `softmax(logits)`.

    The other axes of `logits` broadcast to `shape`.
    """
    array = as_key("categorical", key, logits)
    scores = widen(as_real("categorical", beside(logits, array.device)))
    scores = views.moveaxis(scores, as_axis("categorical", axis, scores.ndim), -1)
    sizes = (
        *(scores.shape[:-1] if shape is None else as_shape("categorical", shape)),
        scores.shape[-1],
    )
    fractions = uniform(array, sizes, scores.dtype)
    # Gumbel noise. Half a step keeps it finite, so a logit of minus infinity is never drawn.
    waits = -transcendental.log1p(-fractions) + finfo(scores.dtype).eps / 4
    return reductions.argmax(
        _fitting("categorical", "logits", scores, sizes) - transcendental.log(waits), -1
    )


def permutation(key: ArrayLike, x: ArrayLike, axis: int = 0) -> Array:
    """`x` shuffled along `axis` or, for an integer, `arange(x)` shuffled."""
    array = as_key("permutation", key, x)
    if dim.is_size(x):
        x = creation.arange(as_shape("permutation", x)[0], device=array.device)
    values = beside(x, array.device)
    if not values.ndim:
        raise DTypeError(
            "permutation takes an array, or a Python integer; under jit, name it in static_argnames"
        )
    axis = as_axis("permutation", axis, values.ndim)
    order = sorting.argsort(
        draw_p(array, kind="bits", shape=(values.shape[axis],), dtype=dtypes.uint64)
    )
    return gather.gather(values, [order], axis, raw=True, unique=True)


def dropout(x: ArrayLike, p: ArrayLike, *, key: ArrayLike) -> Array:
    """`x` with each element zeroed with probability `p`, and the others divided by `1 - p`."""
    array = as_key("dropout", key, x)
    values = as_real("dropout", beside(x, array.device))
    if isinstance(p, int | float):
        if not 0 <= p <= 1:
            raise ArgumentError(f"dropout: p must be from 0 to 1, not {p}")
        if p == 0:
            return unchanged(values)
    rate = beside(p, array.device, dtypes.widened(values.dtype))
    return dropout_p(values, _fitting("dropout", "p", rate, values.shape), array)


@composite(
    samples=[
        Sample(
            lambda x, k: [dropout(x, p, key=k) for p in (0.25, 1)],
            Given((FREE, 8), dtypes.float16),
            _KEY,
        )
    ],
    fixed_sizes=lambda x, rate, key: key.shape,
)
def dropout_p(x: Array, rate: Array, key: Array) -> Array:
    kept = _fractions(key, x.shape, dtypes.float32) >= rate
    scale = 1 / logic.where(rate < 1, 1 - rate, 1)
    return astype(logic.where(kept, widen(x) * scale, 0), x.dtype)
