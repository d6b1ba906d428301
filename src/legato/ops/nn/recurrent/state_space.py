"""The diagonal state-space recurrence that `selective_scan` and `ssd` are forms of.

    h = exp(dt * A) * h + dt * x * B        y = h . C + D * x

Each of G groups has one B and C for its R heads, and each head one dt for its P channels:

    x [B, T, G, R, P]     dt [B, T, G, R]     B, C [B, T, G, N]     h [S, G, R, P, N]
    A [G, R, N or 1]      D [G, R]

Only x, B and C may be narrower than the state.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from legato._util.errors import DTypeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least, require_equal
from legato.ir.dim import Shape, Size
from legato.ir.graph import TensorType
from legato.ops.control.scan import scan
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, astype, promote, together
from legato.ops.core.definition import Given, Sample
from legato.ops.core.dtype_info import finfo
from legato.ops.indexing.dynamic_slice import dynamic_update_slice
from legato.ops.nn.recurrent import varlen
from legato.ops.pointwise import arithmetic
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import exp
from legato.ops.shape import views
from legato.ops.shape.creation import arange, zeros
from legato.ops.shape.padding import pad_axis

#: The backward keeps a state for every so many tokens, and for each token of one such chunk.
_CHUNK = 64
#: Where each operand of `state_space_p`, and its cotangent, has the axis G.
_GROUP_AXES = (2, 2, 0, 2, 2, 0, 1)


def as_operands(name: str, *given: ArrayLike | None) -> list[Array | None]:
    """x, dt, A, B, C, D, the state and the bounds as arrays. The last three may be None."""
    if any(x is None for x in given[:5]):
        raise DTypeError(f"{name}: x, dt, A, B and C must be arrays")
    x, *rest, bounds = together(*given)
    floats = (*promote(x, inexact=True), *rest)
    return [*(y if y is None else as_real(name, y) for y in floats), bounds]


def sequence_count(name: str, batch: Size, cu_seqlens: Array | None) -> Size:
    if cu_seqlens is None:
        return batch
    if dtypes.kind(cu_seqlens.dtype) != "int":
        raise DTypeError(f"{name}: cu_seqlens must be integers, not {cu_seqlens.dtype}")
    require_rank(name, "cu_seqlens", cu_seqlens.shape, 1)
    require_at_least(cu_seqlens.shape[0], 1, f"{name}: cu_seqlens is empty")
    require_equal(batch, 1, f"{name}: packed sequences have a batch of 1, not {batch}")
    bounds: Size = cu_seqlens.shape[0]
    return bounds - 1


def or_zeros(name: str, operand: str, x: Array | None, shape: Shape, like: Array) -> Array:
    """An optional operand of `shape`."""
    if x is None:
        return zeros(shape, dtypes.widened(like.dtype))
    require_shape(name, operand, x.shape, shape)
    return x


def in_groups(
    name: str, operands: Sequence[Array], cu_seqlens: Array | None, sizes: Shape
) -> list[Array]:
    """y and the last state, from checked operands that reshape to `sizes`: G, R and P."""
    x, dt, a, b, c, d, state = operands
    tokens, wide = x.shape[:2], dtypes.widened(x.dtype)
    if cu_seqlens is not None:
        cu_seqlens = varlen.checked_bounds(name, cu_seqlens, tokens[1])
    b, c = (y.reshape(*tokens, sizes[0], y.shape[-1]) for y in (b, c))
    b, c = (y if dtypes.is_half(y.dtype) else astype(y, wide) for y in (b, c))
    # A dt of 0 must keep the state even if A is minus infinity.
    a = arithmetic.maximum(astype(a, wide), float(finfo(wide).min))
    y, final = state_space_p.many(
        x.reshape(*tokens, *sizes),
        astype(dt, wide).reshape(*tokens, *sizes[:2]),
        a.reshape(*sizes[:2], a.shape[-1]),
        b,
        c,
        astype(d, wide).reshape(sizes[:2]),
        astype(state, wide).reshape(state.shape[0], *sizes, state.shape[-1]),
        cu_seqlens,
    )
    return [y.reshape(x.shape), final.reshape(state.shape)]


def fixed_sizes(*operands: TensorType, **params: object) -> Shape:
    """Groups, heads, channels and N."""
    return tuple(size for x in operands for size in x.shape[2:])


class _Token(NamedTuple):
    """A token of each row, in the state's dtype and with its axes. Or a stack of such."""

    x: Array
    dt: Array
    b: Array
    c: Array

    def decay(self, a: Array) -> Array:
        return exp(self.dt * a[:, :, None])

    def advance(self, state: Array, a: Array) -> Array:
        return self.decay(a) * state + self.dt * self.x * self.b

    def read(self, state: Array, d: Array) -> Array:
        return (state * self.c).sum(-1) + d[..., None] * self.x[..., 0]


def _token(x: Array, dt: Array, b: Array, c: Array) -> _Token:
    x, b, c = (astype(y, dt.dtype) for y in (x, b, c))
    return _Token(x[..., None], dt[..., None, None], b[:, :, None, None], c[:, :, None, None])


def _with_spare_row(states: Array) -> Array:
    """The row of tokens that belong to no sequence: padding, or all if the bounds are bad."""
    return pad_axis(states, 0, 0, 1)


def _set_row(states: Array, number: Array, row: Array) -> Array:
    return dynamic_update_slice(states, row, [number, *[0] * (row.ndim - 1)])


def _group_batch(axes: Sequence[int], result_axes: Sequence[int]) -> Any:
    """A mapped axis joins the groups, which share nothing but the bounds."""

    def batch(at: rules.Batch, *operands: Array, **params: Any) -> Any:
        if any(at.mapped[len(axes) :]):
            return NotImplemented
        groups = at.spread[0].shape[3]
        moved = [views.moveaxis(x, 0, n) for x, n in zip(at.spread, axes, strict=False)]
        merged = [
            x.reshape(*x.shape[:n], at.size * groups, *x.shape[n + 2 :])
            for x, n in zip(moved, axes, strict=True)
        ]
        results = at.again(*merged, *operands[len(axes) :])
        split = [
            views.moveaxis(y.reshape(*y.shape[:n], at.size, groups, *y.shape[n + 1 :]), n, 0)
            for y, n in zip(results, result_axes, strict=False)
        ]
        return [
            *split,
            *(views.broadcast_to(y, (at.size, *y.shape)) for y in results[len(split) :]),
        ]

    return batch


def _backward_batch(at: rules.Batch, *operands: Array, **params: Any) -> Any:
    absent = params.get("absent", ())
    if 0 in absent:
        return NotImplemented
    return _group_batch((2, *[1] * (1 not in absent), *_GROUP_AXES), _GROUP_AXES)(at, *operands)


_GIVEN = [
    Given((2, 3, 1, 2, 3)),
    Given((2, 3, 1, 2), low=0.1, high=0.9),
    Given((1, 2, 4), low=-0.9, high=-0.1),
    Given((2, 3, 1, 4)),
    Given((2, 1, 2, 3, 4)),
]


def _sample(x: Array, dt: Array, a: Array, b: Array, state: Array) -> Any:
    return state_space_p.many(x, dt, a, b, b[..., ::-1], a[..., 0], state, None)


def _backward_sample(x: Array, dt: Array, a: Array, b: Array, state: Array) -> Any:
    return state_space_backward_p.many(x, None, x, dt, a, b, b, a[..., 0], state, None)


@composite(
    samples=[Sample(_backward_sample, *_GIVEN)], batch=_backward_batch, fixed_sizes=fixed_sizes
)
def state_space_backward_p(
    of_y: Array | None,
    of_final: Array | None,
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    d: Array,
    state: Array,
    cu_seqlens: Array | None,
) -> list[Array]:
    """It computes the states again: those between chunks, and then one chunk's at a time."""
    of_y = zeros(x.shape, x.dtype) if of_y is None else of_y
    of_final = zeros(state.shape, state.dtype) if of_final is None else of_final
    length = x.shape[1]
    chunk = min(max(length, 1), _CHUNK) if isinstance(length, int) else _CHUNK
    count = dim.ceildiv(length, chunk)
    stacks = [
        pad_axis(views.moveaxis(y, 1, 0), 0, 0, count * chunk - length) for y in (x, dt, b, c, of_y)
    ]
    if cu_seqlens is not None:
        owners = varlen.owners(cu_seqlens, count * chunk)
        stacks += [owners, varlen.at(cu_seqlens, owners) == arange(count * chunk)]
    chunks = [y.reshape(count, chunk, *y.shape[1:]) for y in stacks]

    def forward(before: Array, row: list[Array]) -> tuple[Array, Array]:
        if cu_seqlens is not None:
            before = where(row[6], varlen.at(state, row[5][None]), before)
        return _token(*row[:4]).advance(before, a), before

    def backward(carry: tuple[Array, Array], given: tuple[Array, list[Array]]) -> Any:
        (cotangents, of_a), (before, row) = carry, given
        token, of_read = _token(*row[:4]), astype(row[4], dt.dtype)[..., None]
        later = cotangents if cu_seqlens is None else varlen.at(cotangents, row[5][None])
        of_after = later + of_read * token.c
        of_before = token.decay(a) * of_after
        of_input, of_log = (of_after * token.b).sum(-1, keepdims=True), of_before * before
        found = (
            (token.dt * of_input + d[..., None, None] * of_read)[..., 0],
            (token.x * of_input).sum((3, 4)) + (of_log * a[:, :, None]).sum((3, 4)),
            (of_after * (token.dt * token.x)).sum((2, 3)),
            (token.advance(before, a) * of_read).sum((2, 3)),
        )
        cotangents = of_before if cu_seqlens is None else _set_row(cotangents, row[5], of_before)
        return (cotangents, of_a + (of_log * token.dt).sum((0, 3))), found

    def over_chunk(before: Array, rows: list[Array]) -> tuple[Array, Array]:
        return scan(lambda h, row: (forward(h, row)[0], None), before, rows)[0], before

    def back_over_chunk(cotangents: Array, given: tuple[Array, list[Array]]) -> Any:
        states, of_a = scan(forward, *given)[1], zeros((*a.shape[:2], b.shape[3]), a.dtype)
        (cotangents, of_a), found = scan(
            backward, (cotangents, of_a), (states, given[1]), reverse=True
        )
        return cotangents, (of_a, found)

    start = state if cu_seqlens is None else zeros((1, *state.shape[1:]), state.dtype)
    last = of_final if cu_seqlens is None else _with_spare_row(of_final)
    between = scan(over_chunk, start, chunks)[1]
    of_state, (of_a, found) = scan(back_over_chunk, last, (between, chunks), reverse=True)
    of_x, of_dt, of_b, of_c = (
        astype(views.moveaxis(y.reshape(count * chunk, *y.shape[2:])[:length], 0, 1), like.dtype)
        for y, like in zip(found, (x, dt, b, c), strict=True)
    )
    of_a = of_a.sum((0, 3))[..., None] if dim.same(a.shape[2], 1) else of_a.sum(0)
    of_d = (astype(of_y, d.dtype) * astype(x, d.dtype)).sum((0, 1, 4))
    of_bounds = [] if cu_seqlens is None else [zeros(cu_seqlens.shape, cu_seqlens.dtype)]
    return [of_x, of_dt, of_a, of_b, of_c, of_d, of_state[: state.shape[0]], *of_bounds]


@composite(
    samples=[Sample(_sample, *_GIVEN)],
    backward=state_space_backward_p,
    batch=_group_batch(_GROUP_AXES, (2, 1)),
    fixed_sizes=fixed_sizes,
)
def state_space_p(
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    d: Array,
    state: Array,
    cu_seqlens: Array | None,
) -> list[Array]:
    def step(before: Array, row: Sequence[Array]) -> tuple[Array, Array]:
        token = _token(*row)
        after = token.advance(before, a)
        return after, astype(token.read(after, d), x.dtype)

    def packed_step(states: Array, row: list[Array]) -> tuple[Array, Array]:
        after, y = step(varlen.at(states, row[4][None]), row[:4])
        return _set_row(states, row[4], after), y

    stacks = [views.moveaxis(y, 1, 0) for y in (x, dt, b, c)]
    if cu_seqlens is not None:
        owners = varlen.owners(cu_seqlens, x.shape[1])
        states, ys = scan(packed_step, _with_spare_row(state), [*stacks, owners])
        return [views.moveaxis(ys, 0, 1), states[: state.shape[0]]]
    if dim.same(x.shape[1], 1):
        final, y = step(state, [y[0] for y in stacks])
        return [y[:, None], final]
    final, ys = scan(step, state, stacks)
    return [views.moveaxis(ys, 0, 1), final]
