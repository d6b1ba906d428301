"""Block Jacobi iteration: two-sided for Hermitian matrices, and one-sided for the SVD.

The rows are cut into blocks, which meet in pairs as in a round-robin tournament. Each pair has a
small Hermitian matrix. One sweep of plane rotations over those gives a unitary matrix for each
pair, which a GEMM applies. A small matrix is a single pair.

A sweep's unitary matrix Z is kept as `Z - I`. A diagonal near 1 would lose what each small rotation
takes from it, and norms would drift upwards.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.ops.control.while_cond import counted_loop, while_loop
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray
from legato.ops.core.markers import stored
from legato.ops.indexing.gather import along, gather
from legato.ops.linalg import matrices, scaling
from legato.ops.linalg.matmul import bmm
from legato.ops.linalg.matrices import adjoint, pick, pick_rows
from legato.ops.linalg.scaling import times_real
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.reduce import reductions
from legato.ops.shape import creation, views

#: The matrices as rotated so far, and the product of the rotations.
State: TypeAlias = tuple[Array, Array]

# The most rows in a pair of blocks. More make fewer and better GEMMs, and more plane rotations.
_PAIR_ROWS = 32
#: Most matrices need under 10. Large ones with tight clusters of values can need 50.
MAX_SWEEPS = 200
#: In units of the dtype's epsilon, the coupling that may remain. It is more than a rotation leaves.
TOLERANCE = 4


def _is_coupled(entry: Array, first: Array, second: Array, tolerance: Array | float) -> Array:
    """Whether an entry matters beside the diagonal entries of its row and column.

    Matrices are scaled so that only what is far below the rounding of their largest entry is near
    1. Without that floor, rounding errors of rounding errors would be diagonalised in turn.
    """
    scale = transcendental.sqrt(abs(first)) * transcendental.sqrt(abs(second))
    return scaling.larger_part(entry) > tolerance * scaling.epsilon(entry) * scale + 1


def working_exponent(dtype: DType) -> int:
    """That of the largest entry of a Hermitian matrix, for `_is_coupled`."""
    return 96 if dtypes.real_of(dtype) == dtypes.float32 else 208


def _rotate(number: Array, state: State) -> State:
    """One round of the modulus ordering, on [n, n, batch]: row i meets row `(number - i) % n`."""
    a, change = state
    own = creation.arange(a.shape[0])
    other = logic.where(own > number, number - own + a.shape[0], number - own)
    diagonal, opposite = (arithmetic.real(gather(a, [i, i], raw=True)) for i in (own, other))
    # Both rows of a pair read the same entry, so that their halves of the rotation fit exactly.
    entry = gather(a, [arithmetic.maximum(own, other), arithmetic.minimum(own, other)], raw=True)
    is_later = (own > other)[:, None]
    entry = logic.where(is_later, entry, arithmetic.conjugate(entry))

    gap = (diagonal - opposite) * 0.5
    reach = abs(gap) + transcendental.hypot(gap, abs(entry))
    reach = logic.where((gap > 0) | ((gap == 0) & is_later), reach, -reach)
    turns = (own != other)[:, None] & _is_coupled(entry, diagonal, opposite, 0.5)
    tangent = logic.where(turns, times_real(entry, 1 / reach), 0)
    secant = transcendental.sqrt(1 + arithmetic.squared_magnitude(tangent))
    sine = stored(times_real(tangent, 1 / secant))
    versine = stored(arithmetic.squared_magnitude(tangent) / (secant * (1 + secant)))
    diagonal = stored(diagonal + arithmetic.real(tangent * arithmetic.conjugate(entry)))

    def change_of_rows(x: Array) -> Array:
        return sine[:, None] * pick(x, other, 0) - times_real(x, versine[:, None])

    on_diagonal, is_pair = ((own == i[:, None])[..., None] for i in (own, other))
    a = a + change_of_rows(a)
    a = a + (arithmetic.conjugate(sine) * pick(a, other, 1) - times_real(a, versine))
    a = logic.where(on_diagonal, diagonal, logic.where(is_pair, 0, a))
    of_identity = logic.where(on_diagonal, -versine, logic.where(is_pair, sine[:, None], 0))
    return a, change + (change_of_rows(change) + of_identity)


def _sweep(a: Array) -> State:
    """`Z @ a @ Zᴴ` and `Z - I`, where Z rotates each pair of rows once."""
    # With the batch last, neighbouring elements share their indices and masks.
    a = views.moveaxis(a, 0, 2)
    a, change = counted_loop(0, a.shape[0], _rotate, (a, creation.zeros_like(a)))
    return views.moveaxis(a, 2, 0), views.moveaxis(change, 2, 0)


def _rotated(change: Array, x: Array) -> Array:
    """`x` with each pair's rows multiplied by its Z."""
    return x + bmm(change, x.reshape(*change.shape[:2], x.shape[2])).reshape(x.shape)


@dataclass(frozen=True)
class _Tournament:
    """`pairs` pairs of blocks of `rows` rows. Rows of zeros fill them up, and are never rotated."""

    pairs: Size
    rows: Size

    @staticmethod
    def of(n: Size) -> _Tournament:
        pairs = dim.maximum(dim.ceildiv(n, _PAIR_ROWS), 1)
        return _Tournament(pairs, dim.maximum(dim.ceildiv(n, 2 * pairs), 1))

    @property
    def size(self) -> Size:
        return 2 * self.pairs * self.rows

    def padded(self, x: Array, axis: int) -> Array:
        return views.spread(x, axis, 0, 1, self.size)

    def split(self, x: Array) -> Array:
        return x.reshape(x.shape[0] * self.pairs, 2 * self.rows, x.shape[2])

    def next_order(self) -> Array:
        """The first block stays, and the others move on by one place around a ring."""
        block, last = along(0, 2 * self.pairs, 2), 2 * self.pairs - 1
        even = logic.where(block <= 2, block // 2, block - 2)
        odd = logic.where(block == last, logic.where(block == 1, 1, block - 1), block + 2)
        source = logic.where(block % 2 == 0, even, odd)
        return stored((source * self.rows + creation.arange(self.rows)).reshape(self.size))

    def play(self, meet: Callable[[State], State], state: State) -> State:
        """Each block meets each other one, and is then back in its place."""
        return counted_loop(0, 2 * self.pairs - 1, lambda _, state: meet(state), state)


def _largest_first(sizes: Array) -> Array:
    """The order for a sweep. Clusters and wide spectra then take fewer. Padding stays last."""
    return matrices.ascending(-sizes)


def _converge(
    sweep: Callable[[State], State],
    hermitian: Callable[[Array], Array],
    tolerance: Array | float,
    state: State,
) -> tuple[Array, Array, Array]:
    """The state in which `hermitian` of its first part is diagonal, and whether it was reached."""

    def is_unfinished(x: Array) -> Array:
        a = hermitian(x)
        (rows, columns), diagonal = (
            matrices.positions(a),
            arithmetic.real(matrices.main_diagonal(a)),
        )
        coupled = _is_coupled(a, diagonal[:, :, None], diagonal[:, None], tolerance)
        return reductions.any(coupled & (rows > columns), (1, 2))

    def step(carry: tuple[Array, Array, State]) -> tuple[Array, Array, State]:
        count, unfinished, state = carry
        # A matrix that is finished stays as it is, so its bits do not depend on its neighbours.
        x, product = (
            logic.where(unfinished[:, None, None], new, old)
            for new, old in zip(sweep(state), state, strict=True)
        )
        return count + 1, is_unfinished(x), (x, product)

    _, unfinished, state = while_loop(
        lambda carry: (carry[0] < MAX_SWEEPS) & reductions.any(carry[1]),
        step,
        (asarray(0), is_unfinished(state[0]), state),
    )
    return *state, ~unfinished


def _normalized(a: Array, target: int) -> tuple[Array, Array]:
    """`a / 2 ** power`, whose largest entry has the exponent `target`, and that power."""
    power = scaling.peak_exponent(a, (1, 2)) - target
    return scaling.ldexp(a, -power), power[:, 0]


def diagonalize(a: Array) -> tuple[Array, Array, Array]:
    """For Hermitian `a` [batch, n, n]: the diagonal of `Z @ a @ Zᴴ`, Z, and if it converged."""
    batch, n, _ = a.shape
    a, power = _normalized(a, working_exponent(a.dtype))
    blocks = _Tournament.of(n)

    def meet(state: State) -> State:
        a, product = state
        width, order = 2 * blocks.rows, blocks.next_order()
        index = creation.arange(blocks.size).reshape(blocks.pairs, width)
        small = gather(a, [index[:, :, None], index[:, None]], 1, raw=True)
        small = small.reshape(batch * blocks.pairs, width, width)
        small, change = _sweep(small)
        a = _rotated(change, adjoint(_rotated(change, a)))
        # The sweep's own result has exact zeros where the GEMMs leave rounding errors.
        pair = stored(order // width)
        small = pick(small.reshape(batch, blocks.size, width), order, 1)
        a = logic.where(
            pair[:, None] == pair,
            pick(small, stored(order - pair * width), 2),
            pick(pick(a, order, 1), order, 2),
        )
        return a, pick(_rotated(change, product), order, 1)

    def sweep(state: State) -> State:
        if not is_small:
            diagonal = arithmetic.real(matrices.main_diagonal(state[0]))
            is_padding = creation.arange(blocks.size) >= n
            order = _largest_first(logic.where(is_padding, -math.inf, diagonal))
            a, product = (pick_rows(x, order) for x in state)
            return blocks.play(meet, (pick_rows(a.mT, order).mT, product))
        a, change = _sweep(state[0])
        return a, _rotated(change, state[1])

    is_small = dim.at_least(_PAIR_ROWS, n)
    padded = a if is_small else blocks.padded(blocks.padded(a, 1), 2)
    start = padded, matrices.identities(a, padded.shape[1], n)
    _, rows, converged = _converge(sweep, lambda a: a, TOLERANCE, start)
    rows = views.narrow(rows, 1, 0, n)
    # Rayleigh quotients have none of the rounding that the diagonal gathered over the sweeps.
    values = reductions.sum(arithmetic.real(bmm(rows, a) * arithmetic.conjugate(rows)), 2)
    values = values / reductions.sum(arithmetic.squared_magnitude(rows), 2)
    return scaling.ldexp(values, power), rows, converged


def orthogonalize(a: Array) -> tuple[Array, Array, Array, Array]:
    """For `a` [batch, k, n], a Z that makes the rows of `Z @ a` orthogonal.

    Gives their norms, the rows on some scale, Z, and whether it converged.
    """
    _, k, n = a.shape
    a, power = _normalized(a, working_exponent(a.dtype) // 2)
    blocks = _Tournament.of(k)

    def gram(x: Array) -> Array:
        return bmm(x, adjoint(x))

    def meet(state: State) -> State:
        change, order = _sweep(gram(blocks.split(state[0])))[1], blocks.next_order()
        x, product = (pick(_rotated(change, y), order, 1) for y in state)
        return x, product

    def sweep(state: State) -> State:
        if not is_small:
            order = _largest_first(reductions.sum(arithmetic.squared_magnitude(state[0]), 2))
            return blocks.play(meet, (pick_rows(state[0], order), pick_rows(state[1], order)))
        _, change = _sweep(gram(state[0]))
        return _rotated(change, state[0]), _rotated(change, state[1])

    if not (is_small := dim.at_least(_PAIR_ROWS, k)):
        a = blocks.padded(a, 1)
    # The rounding of a dot product grows with its length.
    tolerance = TOLERANCE + transcendental.sqrt(asarray(n, dtypes.real_of(a.dtype)))
    start = a, matrices.identities(a, a.shape[1], k)
    a, product, converged = _converge(sweep, gram, tolerance, start)
    a, product = views.narrow(a, 1, 0, k), views.narrow(product, 1, 0, k)
    return scaling.ldexp(scaling.euclidean_norm(a, 2)[..., 0], power), a, product, converged
