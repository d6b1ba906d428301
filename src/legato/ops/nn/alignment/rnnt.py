"""The loss of an RNN transducer (Graves, 2012).

At node (t, u) of a row's lattice, a blank goes to the next frame and a label to the next u. The
nodes of an anti-diagonal t + u depend only on the one before, so each is one step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from legato.ir import dtypes
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_choice, as_float, require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, astype, beside, device_of, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.indexing.gather import along, gather, gather_along
from legato.ops.nn.alignment import lattice, transcripts
from legato.ops.nn.alignment.lattice import at_state, certain, is_before, log_sum, shifted
from legato.ops.nn.losses import REDUCTIONS, reduced
from legato.ops.nn.softmax import row_max
from legato.ops.pointwise.approximate import exp_for
from legato.ops.pointwise.arithmetic import clip
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import exp, log
from legato.ops.shape import views
from legato.ops.shape.creation import arange, zeros, zeros_like
from legato.ops.shape.padding import pad_axis


def rnnt_loss(
    logits: ArrayLike,
    targets: ArrayLike,
    logit_lengths: ArrayLike,
    target_lengths: ArrayLike,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> Array:
    """torchaudio's transducer loss of `logits` [batch, frames, labels + 1, classes].

    `targets` are [batch, labels], and what lies beyond a row's lengths is ignored. The log-softmax
    is part of the loss, which stores nothing as large as `logits` but their gradient. Without
    `fused_log_softmax` they are log-probabilities already. A positive `clamp` bounds the gradient
    of each row's loss, in reverse mode. fp16 and bf16 give float32.

    A target that no path spells has an infinite loss, and NaN in its gradient. A length beyond its
    array, or a label that is the blank or no class, is an `IndexError`.
    """
    name = "rnnt_loss"
    as_choice(name, "reduction", reduction, REDUCTIONS)
    x = as_real(name, beside(logits, device_of([targets, logit_lengths, target_lengths])))
    require_rank(name, "logits", x.shape, 4)
    batch, _, nodes, classes = x.shape
    labels = transcripts.as_integers(name, "targets", targets, x)
    require_shape(name, "targets", labels.shape, (batch, nodes - 1))
    bound = as_float(name, "clamp", clamp)
    losses = rnnt_loss_p(
        x,
        labels,
        transcripts.as_lengths(name, "logit_lengths", logit_lengths, x, (batch,)),
        transcripts.as_lengths(name, "target_lengths", target_lengths, x, (batch,)),
        blank=transcripts.as_blank(name, blank, classes),
        clamp=bound if bound > 0 else None,
        softmax=bool(fused_log_softmax),
    )
    return reduced(name, losses, reduction, losses)


@dataclass(frozen=True)
class Lattice:
    frame_counts: Array
    label_counts: Array
    blank: Array
    #: [batch, 1, nodes, 1]: the label that leaves each node.
    labels: Array
    #: [batch, frames, nodes].
    is_live: Array

    @classmethod
    def of(cls, x: Array, targets: Array, frames: Array, labels: Array, blank: int) -> Lattice:
        name, index = "rnnt_loss", transcripts.blank_index(blank, x.shape[3])
        frames = transcripts.checked_lengths(name, "logit_lengths", frames, x.shape[1])
        labels = transcripts.checked_lengths(name, "target_lengths", labels, targets.shape[1])
        targets = transcripts.checked_labels(name, targets, labels, index, x.shape[3])
        is_live = (
            is_before(x.shape[1], frames)[..., None] & is_before(x.shape[2], labels + 1)[:, None]
        )
        return cls(frames, labels, index, pad_axis(targets, 1, 0, 1)[:, None, :, None], is_live)

    @property
    def nodes(self) -> Array:
        batch, _, nodes = self.is_live.shape
        return views.broadcast_to(arange(nodes), (batch, nodes))

    def normalisers(self, x: Array, softmax: bool) -> list[Array]:
        """Each node's largest logit, and the log-sum of the rest less that."""
        if not softmax:
            return [zeros(x.shape[:3], dtypes.widened(x.dtype))] * 2
        live = where(self.is_live[..., None], widen(x), 0)
        peak = row_max(live, 3)
        # With every class masked out, no path leaves the node.
        peak, is_dead = where(peak == -math.inf, 0, peak), peak[..., 0] == -math.inf
        return [peak[..., 0], log(where(is_dead, 1, exp_for(x.dtype, live - peak).sum(3)))]

    def leaving(self, x: Array, peak: Array, log_total: Array) -> list[Array]:
        """The log-probabilities of each node's blank, and of its label."""
        return [
            (widen(gather_along(x, index, axis=3, unique=True)[..., 0]) - peak) - log_total
            for index in (views.broadcast_to(self.blank, self.labels.shape), self.labels)
        ]

    def arcs(self, x: Array, *normalisers: Array) -> list[Array]:
        """The same as [anti-diagonals, batch, nodes]."""
        batch, frames, nodes = self.is_live.shape
        t, u = along(0, frames + nodes - 1, 3) - along(2, nodes, 3), along(2, nodes, 3)
        blanks, labels = (
            gather(y, [along(1, batch, 3), t, u], raw=True, unique=True)
            for y in self.leaving(x, *normalisers)
        )
        last, is_after = self.label_counts[:, None], t >= self.frame_counts[:, None]
        is_within = (t >= 0) & ~is_after
        # A path that has ended stays at its last node, so that all rows end at the last step.
        staying = astype(certain(is_after & (u == last)), blanks.dtype)
        return [
            where(is_within & (u <= last), blanks, staying),
            where(is_within & (u < last), labels, -math.inf),
        ]


def _forward(alpha: Array, arcs: Sequence[Array]) -> Array:
    return log_sum([alpha + arcs[0], shifted(alpha + arcs[1], 1)], arcs[0].dtype)


def _backward(beta: Array, arcs: Sequence[Array]) -> Array:
    return log_sum([beta + arcs[0], shifted(beta, -1) + arcs[1]], arcs[0].dtype)


_GIVEN = [
    Given((2, FREE, 4, 5)),
    Given((2, 3), dtypes.int64, 0, 3),
    Given((2,), dtypes.int64, 1, 6),
    Given((2,), dtypes.int64, 0, 3),
]
_OPTIONS = {"blank": -1, "clamp": None, "softmax": True}


def _forward_sample(*operands: Array) -> Any:
    losses, peak, log_total, *posteriors = rnnt_forward_p.many(*operands, **_OPTIONS)
    return losses, peak + log_total, posteriors


def _backward_sample(*operands: Array) -> Array:
    return rnnt_backward_p(*rnnt_forward_p.many(*operands, **_OPTIONS), *operands, **_OPTIONS)


@composite(samples=[Sample(_forward_sample, *_GIVEN)], batch=rules.folded())
def rnnt_forward_p(
    x: Array, targets: Array, frames: Array, labels: Array, *, blank: int, softmax: bool, **_: Any
) -> list[Array]:
    """The losses, and for each node its normalisers and the chances of its blank and its label."""
    grid = Lattice.of(x, targets, frames, labels, blank)
    normalisers = grid.normalisers(x, softmax)
    arcs, dtype = grid.arcs(x, *normalisers), normalisers[0].dtype
    start, end = certain(grid.nodes == 0), certain(grid.nodes == grid.label_counts[:, None])
    alphas, betas = lattice.forward_backward(_forward, _backward, start, end, arcs)
    likelihoods = at_state(alphas[-1], grid.label_counts)
    n, t, u = (along(axis, size, 3) for axis, size in enumerate(x.shape[:3]))
    posteriors = []
    for arc, beta in zip(arcs, (betas[1:], shifted(betas[1:], -1)), strict=True):
        logs = gather(alphas[:-1] + arc + beta - likelihoods[:, None], [t + u, n, u], unique=True)
        posteriors.append(exp(astype(where(grid.is_live, logs, -math.inf), dtype)))
    return [astype(0 - likelihoods, dtype), *normalisers, *posteriors]


@composite(samples=[Sample(_backward_sample, *_GIVEN)], batch=rules.folded())
def rnnt_backward_p(
    cotangent: Array,
    peak: Array,
    log_total: Array,
    blanks: Array,
    emissions: Array,
    x: Array,
    *integers: Array,
    blank: int,
    clamp: float | None,
    softmax: bool,
) -> list[Array]:
    targets, frames, labels = integers
    grid, classes = Lattice.of(x, targets, frames, labels, blank), arange(x.shape[3])
    blanks, emissions = blanks[..., None], emissions[..., None]
    slope = -where(classes == grid.blank, blanks, where(classes == grid.labels, emissions, 0))
    if softmax:
        shifted_logits = where(grid.is_live[..., None], widen(x), 0) - peak[..., None]
        chances = exp_for(x.dtype, shifted_logits - log_total[..., None])
        slope = slope + chances * (blanks + emissions)
    slope = slope if clamp is None else clip(slope, -clamp, clamp)
    return [astype(slope * cotangent[:, None, None, None], x.dtype), *map(zeros_like, integers)]


@composite(
    samples=[
        Sample(rnnt_loss, *_GIVEN),
        Sample(
            lambda x, targets: rnnt_loss(x, targets, [3], [5], 0, -1, "none", False),
            Given((1, 3, 6, FREE), dtypes.bfloat16),
            Given((1, 5), dtypes.int32, 1, 6),
        ),
    ],
    forward=rnnt_forward_p,
    backward=rnnt_backward_p,
    batch=rules.folded(),
)
def rnnt_loss_p(
    x: Array, targets: Array, frames: Array, labels: Array, *, blank: int, softmax: bool, **_: Any
) -> Array:
    """Each row's loss."""
    grid = Lattice.of(x, targets, frames, labels, blank)
    arcs = grid.arcs(x, *grid.normalisers(x, softmax))
    alpha = lattice.forward_only(_forward, certain(grid.nodes == 0), arcs)
    return astype(0 - at_state(alpha, grid.label_counts), arcs[0].dtype)
