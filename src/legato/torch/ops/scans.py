"""Running extremes and the running log-sum-exp."""

from __future__ import annotations

from collections.abc import Callable

import legato as lg
from legato import Array
from legato.torch.lowering.interpreter import cast
from legato.torch.lowering.registry import lowers
from legato.torch.ops.indexing import at_least_1d


def _running(extreme: Callable[..., Array], x: Array, dim: int) -> list[Array]:
    """The values, and their places. Of equal elements, and of NaNs, the latest counts."""
    rows = lg.moveaxis(at_least_1d(x), dim, -1)
    rows = cast(rows, lg.uint8) if x.dtype == lg.bool else rows
    values = extreme(rows, axis=-1)
    is_record = (rows == values) | (rows != rows)
    places = lg.cumulative_max(lg.where(is_record, lg.arange(rows.shape[-1]), 0), axis=-1)
    return [lg.moveaxis(y, -1, dim).reshape(x.shape) for y in (values, places)]


lowers("cummax")(lambda x, dim: _running(lg.cumulative_max, x, dim))
lowers("cummin")(lambda x, dim: _running(lg.cumulative_min, x, dim))


@lowers("logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Array, dim: int) -> Array:
    if not lg.isdtype(x.dtype, "real floating"):
        raise lg.CompileError(f"logcumsumexp of {x.dtype} is not supported")
    return lg.cumulative_logsumexp(x, axis=dim) if x.ndim else x
