"""Checking `cu_seqlens` and page tables, which the kernels then trust.

The layers of a model share these arrays, and so their checks.
"""

from legato.ir import dtypes
from legato.ir.dim import Size
from legato.ops.core.apply import composite
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, astype, require_within
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stored
from legato.ops.nn.attention.definition import Operands, check
from legato.ops.nn.recurrent import varlen
from legato.ops.pointwise.logic import where
from legato.ops.shape.creation import arange


def checked(x: Operands) -> Operands:
    if x.cu_queries is None and x.page_table is None:
        return x
    check(x)
    cu_queries, cu_keys = (
        None if bounds is None else checked_bounds_p(bounds, total=tokens.shape[2])
        for bounds, tokens in ((x.cu_queries, x.q), (x.cu_keys, x.k))
    )
    table = x.page_table
    if table is not None:
        table = checked_pages_p(table, x.kv_length, pages=x.k.shape[0], page_size=x.k.shape[2])
    return x._replace(cu_queries=cu_queries, cu_keys=cu_keys, page_table=table)


def _bounds_sample(x: Array) -> Array:
    return checked_bounds_p(arange(x.shape[0] + 1) * 2, total=2 * x.shape[0])


def _pages_sample(table: Array, kv_length: Array) -> Array:
    return checked_pages_p(table, kv_length, pages=9, page_size=4)


@composite(
    samples=[
        Sample(
            _bounds_sample,
            Given((FREE,)),
        )
    ],
    size_params=("total",),
)
def checked_bounds_p(bounds: Array, *, total: Size) -> Array:
    return stored(varlen.checked_bounds("attention", bounds, total))


@composite(
    samples=[
        Sample(
            _pages_sample,
            Given((FREE, 3), dtypes.int32, 0, 8),
            Given((FREE,), dtypes.int32, 0, 12),
        )
    ],
    size_params=("pages", "page_size"),
)
def checked_pages_p(table: Array, kv_length: Array, *, pages: Size, page_size: Size) -> Array:
    """The table in int32, with page 0 where no key is live. A bad page fails the call."""
    live = arange(table.shape[1]) * page_size < astype(kv_length, dtypes.int64)[..., None]
    page = where(live, astype(table, dtypes.int64), 0)
    message = "attention: page_table names a page that the KV cache does not have"
    page = require_within(where(page < asarray(pages), page, -1), 0, 2**31 - 1, message)
    return stored(astype(page, dtypes.int32))
