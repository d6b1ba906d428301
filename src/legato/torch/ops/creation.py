"""Ops that make a tensor from numbers. PyTorch's decompositions turn the others into these."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import legato as lg
from legato import Array, extend
from legato.torch.lowering.interpreter import Site, cast, fitted, is_one
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import Size


@lowers("full.default")
def full(shape: Sequence[Size], value: Any, *, site: Site) -> Array:
    # Eager PyTorch lets a float overflow in a tensor of one element.
    unchecked = isinstance(value, float) and all(map(is_one, shape))
    return lg.broadcast_to((cast if unchecked else fitted)(value, site.dtype), shape)


@lowers("empty.memory_format", "empty_strided", "empty_permuted", "_efficientzerotensor")
def empty(shape: Sequence[Size], *layout: Any, site: Site) -> Array:
    return full(shape, 0, site=site)


lowers("full_like")(lambda x, value, *, site: full(x.shape, value, site=site))
lowers("empty_like")(lambda x, *, site: full(x.shape, 0, site=site))
lowers("new_empty_strided")(lambda x, shape, strides, *, site: full(shape, 0, site=site))


@lowers("scalar_tensor")
def scalar_tensor(value: Any, *, site: Site) -> Array:
    return (fitted if lg.isdtype(site.dtype, "integral") else cast)(value, site.dtype)


@lowers("arange")
def arange(*limits: Any, site: Site) -> Array:
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    (count,) = site.shape
    if count is None:
        span = (cast(end, lg.float64) - cast(start, lg.float64)) / cast(step, lg.float64)
        count = extend.measure(cast(lg.ceil(span), lg.int64))
    dtype = lg.int64 if lg.isdtype(site.dtype, "integral") else lg.float64
    return cast(lg.arange(count), dtype) * cast(step, dtype) + cast(start, dtype)


@lowers("prims::iota")
def iota(count: Size, *, start: Size, step: Size) -> Array:
    return lg.arange(count) * step + start
