"""Connectionist temporal classification (Graves and others, 2006).

L labels have 2L + 1 states: a blank before, between and after them. In each frame a path stays,
moves one state on, or skips the blank between two labels that differ.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_choice, require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, asarray, astype, beside, device_of, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.indexing.gather import along, gather, gather_along
from legato.ops.indexing.scatter import scatter
from legato.ops.nn.alignment import lattice, transcripts
from legato.ops.nn.alignment.lattice import at_state, certain, is_before, log_sum, shifted
from legato.ops.nn.losses import REDUCTIONS, reduced
from legato.ops.pointwise.arithmetic import maximum, minimum
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import exp
from legato.ops.reduce.cumulative import cumulative_sum
from legato.ops.shape import views
from legato.ops.shape.creation import arange, zeros, zeros_like
from legato.ops.shape.padding import pad_axis


def ctc_loss(
    log_probs: ArrayLike,
    targets: ArrayLike,
    input_lengths: ArrayLike,
    target_lengths: ArrayLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    """PyTorch's CTC loss of `log_probs` [frames, batch, classes], or [frames, classes] for one row.

    `targets` are padded, as [batch, labels], or joined end to end, which costs as much as if each
    row had all of them, or one for each frame. What lies beyond a row's lengths is ignored. A mean
    first divides each loss by its target's length. fp16 and bf16 give float32.

    A target that no path spells has an infinite loss and NaN in its gradient, or zeros for both
    with `zero_infinity`. A length beyond its array, or a label that is the blank or no class, is
    an `IndexError`.

    The gradient is that of the loss. PyTorch's has `exp(log_probs)` added, which a `log_softmax`
    before the loss takes out again, so the two give the same gradient to logits.
    """
    name = "ctc_loss"
    as_choice(name, "reduction", reduction, REDUCTIONS)
    x = as_real(name, beside(log_probs, device_of([targets, input_lengths, target_lengths])))
    require_rank(name, "log_probs", x.shape, 2, 3)
    rows = views.moveaxis(x, 0, 1) if x.ndim == 3 else x[None]
    batch, frames, classes = rows.shape

    def as_lengths(what: str, values: ArrayLike) -> Array:
        array = beside(values, x.device)
        array = array[None] if x.ndim == 2 and not array.ndim else array
        return transcripts.as_lengths(name, what, array, x, (batch,))

    frame_counts = as_lengths("input_lengths", input_lengths)
    label_counts = as_lengths("target_lengths", target_lengths)
    labels = transcripts.as_integers(name, "targets", targets, x)
    require_rank(name, "targets", labels.shape, 1, 2)
    labels, kept = _padded(labels, label_counts, frames)
    require_shape(name, "targets", labels.shape, (batch, labels.shape[1]))
    options = {"blank": transcripts.as_blank(name, blank, classes)}
    losses = ctc_loss_p(
        rows, labels, frame_counts, kept, **options, zero_infinity=bool(zero_infinity)
    )
    if reduction == "mean":
        losses = losses / maximum(label_counts, 1)
    return reduced(name, losses.reshape(x.shape[1:-1]), reduction, losses)


def _padded(targets: Array, lengths: Array, frames: Size) -> tuple[Array, Array]:
    """Joined targets as rows. Those are cut off where they are too long for any path anyway."""
    if targets.ndim == 2:
        return targets, lengths
    (total,), device = targets.shape, targets.device
    is_valid = lengths.sum() == asarray(total, dtypes.int64, device)
    message = "ctc_loss: target_lengths must add up to the length of targets that are joined"
    counts, width = transcripts.checked(lengths, is_valid, message), dim.minimum(total, frames + 1)
    places = (cumulative_sum(counts) - counts)[:, None] + arange(width, device=device)
    return gather(targets, [places], raw=True), minimum(counts, asarray(width, None, device))


@dataclass(frozen=True)
class Trellis:
    """The states of each row's target."""

    frame_counts: Array
    label_counts: Array
    blank: Array
    #: With the blank in place of whatever pads them.
    targets: Array
    #: [batch, states]: the class that each emits, and whether a path may skip to it.
    classes: Array
    is_skipped_to: Array

    @classmethod
    def of(
        cls, name: str, x: Array, targets: Array, frames: Array, labels: Array, blank: int
    ) -> Trellis:
        (batch, width), index = targets.shape, transcripts.blank_index(blank, x.shape[2])
        frames = transcripts.checked_lengths(name, "input_lengths", frames, x.shape[1])
        labels = transcripts.checked_lengths(name, "target_lengths", labels, width)
        targets = transcripts.checked_labels(name, targets, labels, index, x.shape[2])
        pairs = views.stack([views.broadcast_to(index, targets.shape), targets], axis=2)
        classes = pad_axis(pairs.reshape(batch, 2 * width), 1, 0, 1, fill=index)
        is_skipped_to = classes != pad_axis(classes, 1, 2, 0)[:, :-2]
        return cls(frames, labels, index, targets, classes, is_skipped_to)

    @property
    def states(self) -> Array:
        return views.broadcast_to(arange(self.classes.shape[1]), self.classes.shape)

    @property
    def start(self) -> Array:
        """A path is at the first blank before any frame, so that it may begin there or beyond."""
        return certain(self.states == 0)

    @property
    def end(self) -> Array:
        last = 2 * self.label_counts[:, None]
        return certain((self.states == last) | (self.states == last - 1))

    def is_live(self, frames: Size) -> Array:
        """[frames, batch, 1]."""
        return is_before(frames, self.frame_counts).T[..., None]

    def arriving(self, alpha: Array) -> list[Array]:
        """What reaches each state by staying, by moving and by skipping."""
        return [alpha, shifted(alpha, 1), where(self.is_skipped_to, shifted(alpha, 2), -math.inf)]

    def ending(self, alpha: Array) -> list[Array]:
        """The paths that end at the last blank, and at the last label."""
        return [at_state(x, 2 * self.label_counts) for x in (alpha, shifted(alpha, 1))]

    def rows(self, x: Array) -> list[Array]:
        """Each state's log-probability in each frame, and whether a row has that frame."""
        found = gather_along(x, self.classes[:, None], axis=2, unique=False)
        is_live = self.is_live(x.shape[1])
        return [where(is_live, widen(views.moveaxis(found, 1, 0)), 0), is_live]

    def forward(self, alpha: Array, row: Sequence[Array]) -> Array:
        emitted, is_live = row
        return where(is_live, log_sum(self.arriving(alpha), emitted.dtype) + emitted, alpha)

    def backward(self, beta: Array, row: Sequence[Array]) -> Array:
        emitted, is_live = row
        onward = beta + emitted
        skips = shifted(where(self.is_skipped_to, onward, -math.inf), -2)
        return where(is_live, log_sum([onward, shifted(onward, -1), skips], emitted.dtype), beta)


def as_losses(likelihoods: Array, x: Array, zero_infinity: bool) -> Array:
    losses = astype(0 - likelihoods, dtypes.widened(x.dtype))
    return where(likelihoods == -math.inf, 0, losses) if zero_infinity else losses


#: Log-probabilities, targets and their lengths, for the samples of these ops.
GIVEN = [
    Given((3, FREE, 5), low=-3, high=0),
    Given((3, 2), dtypes.int64, 1, 4),
    Given((3,), dtypes.int64, 3, 6),
    Given((3,), dtypes.int64, 0, 2),
]


def _forward_sample(*operands: Array) -> Any:
    return ctc_forward_p.many(*operands, blank=0, zero_infinity=False)


def _backward_sample(*operands: Array) -> Array:
    losses, posteriors = _forward_sample(*operands)
    return ctc_backward_p(losses, posteriors, *operands, blank=0, zero_infinity=False)


@composite(samples=[Sample(_forward_sample, *GIVEN)], batch=rules.folded())
def ctc_forward_p(
    x: Array, targets: Array, frames: Array, labels: Array, *, blank: int, zero_infinity: bool
) -> list[Array]:
    """The losses, and the chance of each state in each frame, as [batch, frames, states]."""
    trellis = Trellis.of("ctc_loss", x, targets, frames, labels, blank)
    rows = emitted, is_live = trellis.rows(x)
    alphas, betas = lattice.forward_backward(
        trellis.forward, trellis.backward, trellis.start, trellis.end, rows
    )
    likelihoods = log_sum(trellis.ending(alphas[-1]), emitted.dtype)
    if zero_infinity:
        is_live = is_live & (likelihoods != -math.inf)[:, None]
    logs = where(is_live, alphas[1:] + betas[1:] - likelihoods[:, None], -math.inf)
    posteriors = views.moveaxis(exp(astype(logs, emitted.dtype)), 0, 1)
    return [as_losses(likelihoods, x, zero_infinity), posteriors]


@composite(samples=[Sample(_backward_sample, *GIVEN)], batch=rules.folded())
def ctc_backward_p(
    cotangent: Array, posteriors: Array, x: Array, *integers: Array, blank: int, zero_infinity: bool
) -> list[Array]:
    targets, frames, labels = integers
    trellis = Trellis.of("ctc_loss", x, targets, frames, labels, blank)
    places = [along(0, x.shape[0], 2), trellis.targets]
    of_labels = scatter(
        "sum", zeros(x.shape, posteriors.dtype), posteriors[..., 1::2].mT, places, (0, 2)
    )
    is_blank = arange(x.shape[2]) == trellis.blank
    chances = where(is_blank, posteriors[..., ::2].sum(2, keepdims=True), of_labels)
    return [astype(chances * -cotangent[:, None, None], x.dtype), *map(zeros_like, integers)]


def _sample(x: Array, targets: Array, frames: Array, labels: Array) -> Array:
    return ctc_loss(views.moveaxis(x, 0, 1), targets, frames, labels)


@composite(
    samples=[
        Sample(_sample, *GIVEN),
        Sample(
            lambda x, targets: ctc_loss(x, targets, [6, 2], [1, 3], -1, "none", True),
            Given((FREE, 2, 4), dtypes.float16),
            Given((4,), dtypes.int32, 0, 2),
        ),
    ],
    forward=ctc_forward_p,
    backward=ctc_backward_p,
    batch=rules.folded(),
)
def ctc_loss_p(
    x: Array, targets: Array, frames: Array, labels: Array, *, blank: int, zero_infinity: bool
) -> Array:
    """Each row's loss, for `x` [batch, frames, classes] and padded `targets`."""
    trellis = Trellis.of("ctc_loss", x, targets, frames, labels, blank)
    alpha = lattice.forward_only(trellis.forward, trellis.start, trellis.rows(x))
    return as_losses(log_sum(trellis.ending(alpha), dtypes.widened(x.dtype)), x, zero_infinity)
