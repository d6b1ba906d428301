"""How exactly matmuls and convolutions of float32 arrays are computed.

The setting is read where a public function is called, and becomes part of the graph there. A
composite's definition never sees it, so the matmuls inside signal ops stay float32.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

from legato._util.errors import DTypeError
from legato.ir import dtypes
from legato.ir.dtypes import DType
from legato.ops.core.arguments import as_choice, require_function

if TYPE_CHECKING:
    from legato.ops.core.array import Array

P = ParamSpec("P")
T = TypeVar("T")


class Precision(NamedTuple):
    #: What float32 operands are rounded to.
    dtype: DType
    #: Which of "matmul", "conv" and "rnn" may use TF32. Attention counts as the first.
    tf32: frozenset[str]


FULL = Precision(dtypes.float32, tf32=frozenset())
current: ContextVar[Precision] = ContextVar("legato_precision", default=FULL)


@contextmanager
def using(precision: Precision) -> Iterator[None]:
    token = current.set(precision)
    try:
        yield
    finally:
        current.reset(token)


@contextmanager
def matmul_precision(
    precision: str, *, conv: str | None = None, rnn: str | None = None
) -> Iterator[None]:
    """With "tf32", float32 matmuls in this thread may keep only 10 bits of each operand.

    "float32" is the default. `jit` compiles a program for each setting that it is called under.
    Convolutions and recurrent layers follow `precision`, unless `conv` or `rnn` gives theirs.
    Attention counts as a matmul. A `Program` keeps the setting that it was compiled under.
    """
    chosen = {"matmul": precision, "conv": conv or precision, "rnn": rnn or precision}
    for choice in chosen.values():
        as_choice("matmul_precision", "the precision", choice, ("float32", "tf32"))
    tf32 = frozenset(kind for kind, choice in chosen.items() if choice == "tf32")
    with using(current.get()._replace(tf32=tf32)):
        yield


def autocast(fn: Callable[P, T], dtype: Any) -> Callable[P, T]:
    """`fn` with its float32 matmuls, convolutions and attention computed in a 16-bit `dtype`.

    Their results are float32 again, so no dtype changes, and everything else stays float32.
    Gradients follow. With `lg.float32` it exempts a part of a function that is under `autocast`.

    Reductions, norms and signal ops stay float32. The conversions fuse into their neighbours, so
    what goes between two matmuls is stored in `dtype`. Like `matmul_precision` it holds for the
    thread, `jit` compiles a program for each setting, and a `Program` keeps the one it had.
    """
    require_function("autocast", fn)
    narrow = dtypes.as_dtype(dtype)
    if not (dtypes.is_half(narrow) or narrow == dtypes.float32):
        raise DTypeError(f"autocast takes float16, bfloat16 or float32, not {narrow}")

    @functools.wraps(fn, updated=())
    def narrowed(*args: P.args, **kwargs: P.kwargs) -> T:
        with using(current.get()._replace(dtype=narrow)):
            return fn(*args, **kwargs)

    return narrowed


def compute_type(dtype: DType, kind: str) -> tuple[DType, bool]:
    """What operands of `dtype` are rounded to in an op of `kind`, and whether it may use TF32."""
    setting = current.get()
    narrow = setting.dtype if dtype == dtypes.float32 else dtype
    return narrow, narrow == dtypes.float32 and kind in setting.tf32


def multiply(
    op: Callable[..., Array], first: Array, *rest: Array | None, kind: str = "matmul", **params: Any
) -> Array:
    """`op`, which takes a parameter `tf32`, on operands of one dtype, as the setting asks."""
    dtype, tf32 = compute_type(first.dtype, kind)
    if dtype == first.dtype:
        return op(first, *rest, **params, tf32=tf32)
    operands = (x if x is None else x.astype(dtype) for x in (first, *rest))
    return op(*operands, **params, tf32=False).astype(dtypes.float32)
