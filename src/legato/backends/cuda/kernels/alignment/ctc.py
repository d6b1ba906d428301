"""The CTC loss and its gradient, as a sweep and the maps around it."""

import math
from collections.abc import Callable

from legato.backends.cuda.kernels.alignment import wavefront
from legato.backends.cuda.kernels.alignment.class_sums import class_chances
from legato.ir import dtypes
from legato.ir.graph import TensorType
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, astype, widen
from legato.ops.core.definition import KernelOp
from legato.ops.core.markers import stored
from legato.ops.indexing.gather import along, gather
from legato.ops.nn.alignment.ctc import Trellis, as_losses
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import exp
from legato.ops.shape.creation import arange, zeros_like
from legato.ops.shape.padding import pad_axis


def sweep(
    op: KernelOp,
    trellis: Trellis,
    x: Array,
    table: TensorType | None = None,
    adjust: Callable[[Array], Array] = lambda x: x,
) -> list[Array]:
    """Its arcs are each frame's log-probabilities of each label, and then of the blank.

    Outside a row's frames the blank is certain, which changes neither the start nor the total.
    """
    (batch, length, _), width = x.shape, trellis.targets.shape[1]
    n, t = along(0, batch, 3), along(1, length + 2 * wavefront.MARGIN, 3) - wavefront.MARGIN
    is_live = (t >= 0) & (t < trellis.frame_counts[:, None, None])
    classes = pad_axis(trellis.targets, 1, 0, 1, fill=trellis.blank)[:, None]
    found = adjust(widen(gather(x, [n, where(is_live, t, -1), classes], raw=True)))
    outside = where(arange(width + 1) == asarray(width), asarray(0, found.dtype), -math.inf)
    operands = {
        "arcs": stored(where(is_live, found, outside)),
        "targets": trellis.targets,
        "frames": trellis.frame_counts,
        "labels": trellis.label_counts,
    }
    return wavefront.sweep(op, operands, length + 1, table)


def loss(x: Array, *integers: Array, blank: int, zero_infinity: bool) -> Array:
    targets, frames, labels = integers
    trellis = Trellis.of("ctc_loss", x, targets, frames, labels, blank)
    (likelihoods,) = sweep(wavefront.ctc_p, trellis, x)
    return as_losses(likelihoods, x, zero_infinity)


def forward(x: Array, *integers: Array, blank: int, zero_infinity: bool) -> list[Array]:
    """The posteriors are a map of the sweep's table, so they fuse into the sums that read them."""
    targets, frames, labels = integers
    trellis = Trellis.of("ctc_loss", x, targets, frames, labels, blank)
    (batch, length, _), width, first = x.shape, targets.shape[1], wavefront.CHUNK
    shape = first + length + 1, 2, wavefront.table_columns(width)
    type = TensorType((2 * batch, *shape), dtypes.float64)
    likelihoods, table = sweep(wavefront.ctc_p, trellis, x, type)

    # Over [batch, frames, columns, 2], which are a blank and a label.
    n, t, u, kind = (along(axis, x, 4) for axis, x in enumerate((batch, length, width + 1, 2)))
    frames, labels, totals = (
        y[:, None, None, None] for y in (trellis.frame_counts, trellis.label_counts, likelihoods)
    )
    table, mirrored = table.reshape(batch, 2, *shape), labels - u - kind
    alphas = table[:, 0, first : first + length, :, : width + 1].mT
    betas = gather(table[:, 1], [n, first + frames - 1 - t, kind, mirrored], raw=True)
    is_live = (t < frames) & (totals != -math.inf) if zero_infinity else t < frames
    logs = where(is_live, where(mirrored >= 0, alphas + betas, -math.inf) - totals, -math.inf)
    posteriors = exp(astype(logs, dtypes.widened(x.dtype))).reshape(batch, length, 2 * width + 2)
    return [as_losses(likelihoods, x, zero_infinity), posteriors[..., :-1]]


def backward(
    cotangent: Array, posteriors: Array, x: Array, *integers: Array, blank: int, zero_infinity: bool
) -> list[Array]:
    targets, frames, labels = integers
    trellis = Trellis.of("ctc_loss", x, targets, frames, labels, blank)
    chances = class_chances(trellis, posteriors, x.shape[2])
    return [astype(chances * -cotangent[:, None, None], x.dtype), *map(zeros_like, integers)]
