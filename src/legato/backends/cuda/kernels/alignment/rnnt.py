"""The transducer's loss, as a sweep and the maps around it. Its backward is only a map."""

import math
from typing import Any

from legato.backends.cuda.kernels.alignment import wavefront
from legato.backends.cuda.kernels.alignment.wavefront import SKEW
from legato.ir import dtypes
from legato.ir.graph import TensorType
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype
from legato.ops.core.markers import stored
from legato.ops.indexing.gather import along, gather
from legato.ops.nn.alignment.rnnt import Lattice
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import exp
from legato.ops.shape import views


def _skewed_arcs(grid: Lattice, x: Array, normalisers: list[Array]) -> Array:
    """[batch, 2, rows, nodes]. Beyond a row's frames a blank is certain, and no label follows."""
    batch, frames, nodes, _ = x.shape
    n, row, u = (along(axis, x, 3) for axis, x in enumerate((batch, frames + SKEW, nodes)))
    t = row - (u & (SKEW - 1))
    blanks, labels = (gather(y, [n, t, u], raw=True) for y in grid.leaving(x, *normalisers))
    is_live = t < grid.frame_counts[:, None, None]
    labels = where(is_live & (u < grid.label_counts[:, None, None]), labels, -math.inf)
    return stored(views.stack([where(is_live, blanks, 0), labels], axis=1))


def _sweep(grid: Lattice, arcs: Array, table: TensorType | None) -> list[Array]:
    operands = {"arcs": arcs, "frames": grid.frame_counts, "labels": grid.label_counts}
    return wavefront.sweep(wavefront.rnnt_p, operands, sum(grid.is_live.shape[1:]), table)


def loss(
    x: Array, targets: Array, frames: Array, labels: Array, *, blank: int, softmax: bool, **_: Any
) -> Array:
    grid = Lattice.of(x, targets, frames, labels, blank)
    arcs = _skewed_arcs(grid, x, grid.normalisers(x, softmax))
    return astype(0 - _sweep(grid, arcs, None)[0], arcs.dtype)


def forward(
    x: Array, targets: Array, frames: Array, labels: Array, *, blank: int, softmax: bool, **_: Any
) -> list[Array]:
    grid, (batch, length, nodes, _classes) = Lattice.of(x, targets, frames, labels, blank), x.shape
    normalisers = grid.normalisers(x, softmax)
    arcs = _skewed_arcs(grid, x, normalisers)
    shape = length + 1 + SKEW, wavefront.table_columns(nodes - 1)
    likelihoods, table = _sweep(grid, arcs, TensorType((2 * batch, *shape), dtypes.float64))
    table = table.reshape(batch, 2, *shape)
    n, t, u = (along(axis, size, 3) for axis, size in enumerate(x.shape[:3]))

    def at(skewed: Array, t: Array, u: Array) -> Array:
        return gather(skewed, [n, t + (u & (SKEW - 1)), u], raw=True)

    # From the far corner, as the backward variables lie.
    back_t, back_u = grid.frame_counts[:, None, None] - t, grid.label_counts[:, None, None] - u
    alphas, betas = at(table[:, 0], t, u), table[:, 1]
    blanks = alphas + at(arcs[:, 0], t, u) + at(betas, back_t - 1, back_u)
    emissions = alphas + at(arcs[:, 1], t, u) + at(betas, back_t, back_u - 1)
    logs = (y - likelihoods[:, None, None] for y in (blanks, emissions))
    posteriors = (exp(astype(where(grid.is_live, y, -math.inf), arcs.dtype)) for y in logs)
    return [astype(0 - likelihoods, arcs.dtype), *normalisers, *posteriors]
