"""Reductions and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import legato as lg
from legato import Array, nn
from legato.torch.lowering.interpreter import Site, cast, widen
from legato.torch.lowering.registry import lowers
from legato.torch.tensors import InputError

Dims = int | Sequence[int] | None


def _axes(x: Array, dims: Dims) -> tuple[int, ...] | None:
    """No axes mean all of them."""
    listed = (dims,) if isinstance(dims, int) else tuple(dims or ())
    return listed if listed and x.ndim else None


def _accumulating(name: str, function: Callable[..., Array]) -> None:
    def lower(x: Array, dims: Dims = None, keepdim: bool = False, *, site: Site) -> Array:
        # Widening a half first would only hide the op from the kernels that take fp16 or bf16.
        return function(cast(x, site.dtype), _axes(x, dims), keepdims=keepdim)

    lowers(name)(lower)


def _plain(name: str, function: Callable[..., Array]) -> None:
    lowers(name)(lambda x, dims=None, keepdim=False: function(x, _axes(x, dims), keepdims=keepdim))


for _name in ("sum", "prod", "mean"):
    _accumulating(_name, getattr(lg, _name))
for _name, _function in (("amax", lg.max), ("amin", lg.min)):
    _plain(_name, _function)
_plain("max.default", lg.max)
_plain("min.default", lg.min)


def _logical(name: str, function: Callable[..., Array]) -> None:
    def lower(x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        axes = () if isinstance(dims, Sequence) and not dims else _axes(x, dims)
        return function(cast(x, lg.bool), axes, keepdims=keepdim)

    lowers(name)(lower)


for _name in ("any", "all"):
    _logical(_name, getattr(lg, _name))
    _logical(f"_is_{_name}_true", getattr(lg, _name))


def _extreme(name: str, value: Callable[..., Array], place: Callable[..., Array]) -> None:
    def position(x: Array, dim: int | None, keepdim: bool) -> Array:
        return place(x, dim if x.ndim else None, keepdims=keepdim)

    lowers(f"arg{name}")(position)
    lowers(f"{name}.dim")(
        lambda x, dim, keepdim: [
            value(x, _axes(x, dim), keepdims=keepdim),
            position(x, dim, keepdim),
        ]
    )


_extreme("max", lg.max, lg.argmax)
_extreme("min", lg.min, lg.argmin)


@lowers("var_mean.correction")
def var_mean(x: Array, dims: Dims, *, correction: float | None, keepdim: bool) -> list[Array]:
    x, axes = widen(x), _axes(x, dims)
    mean = x.mean(axes, keepdims=True)
    count = math.prod(x.shape if axes is None else [x.shape[axis] for axis in axes])
    squares = lg.square(abs(x - mean)).sum(axes, keepdims=keepdim)
    freedom = cast(count, squares.dtype) - (1 if correction is None else correction)
    return [squares / lg.maximum(freedom, 0), mean.reshape(squares.shape)]


@lowers("var.correction")
def var(x: Array, dims: Dims, *, correction: float | None, keepdim: bool) -> Array:
    return var_mean(x, dims, correction=correction, keepdim=keepdim)[0]


@lowers("linalg_vector_norm")
def vector_norm(x: Array, order: float, dims: Dims, keepdim: bool, *, site: Site) -> Array:
    wider = site.dtype == lg.float64 and x.dtype.kind == "c"
    sizes = widen(cast(abs(cast(x, lg.complex128) if wider else x), site.dtype))
    over: dict[str, Any] = {"axis": _axes(x, dims), "keepdims": keepdim}
    if math.isinf(order):
        return sizes.max(**over) if order > 0 else sizes.min(**over)
    if order in (0, 1):
        return (sizes if order else sizes != 0).sum(**over)
    if order == 2:
        return lg.sqrt((sizes * sizes).sum(**over))
    return (sizes**order).sum(**over) ** (1 / order)


def _along(name: str, function: Callable[[Array, int], Array]) -> None:
    def lower(x: Array, dim: int, *_: Any, site: Site) -> Array:
        return function(cast(x if x.ndim else x[None], site.dtype), dim).reshape(x.shape)

    lowers(name)(lower)


def _floats(x: Array) -> Array:
    if not lg.isdtype(x.dtype, "real floating"):
        raise InputError(f"softmax is not implemented for {x.dtype}")
    return x


def _safe_softmax(x: Array, dim: int) -> Array:
    return lg.where((x == -lg.inf).all(dim, keepdims=True), 0, nn.softmax(x, dim))


_along("cumsum.default", lambda x, dim: lg.cumulative_sum(x, axis=dim))
_along("cumprod.default", lambda x, dim: lg.cumulative_prod(x, axis=dim))
_along("_softmax", lambda x, dim: nn.softmax(_floats(x), dim))
_along("_log_softmax", lambda x, dim: nn.log_softmax(_floats(x), dim))
_along("_safe_softmax", _safe_softmax)
