"""The likeliest CTC path that spells a transcript, by the Viterbi algorithm."""

from __future__ import annotations

from legato.ir import dtypes
from legato.ops.control.scan import scan
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, astype, beside, device_of
from legato.ops.core.definition import Sample
from legato.ops.indexing.gather import gather_along
from legato.ops.nn.alignment import transcripts
from legato.ops.nn.alignment.ctc import GIVEN, Trellis
from legato.ops.nn.alignment.lattice import at_state, is_before
from legato.ops.pointwise.arithmetic import maximum, minimum
from legato.ops.pointwise.logic import where
from legato.ops.shape import views
from legato.ops.shape.creation import full

# Log-probabilities are kept within this, so that a path is found even if all are -inf or NaN.
# A float64 total with many of these in it must still tell the other frames' choices apart.
_LIMIT = 1e8


def forced_align(
    log_probs: ArrayLike,
    targets: ArrayLike,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    blank: int = 0,
) -> tuple[Array, Array]:
    """Each frame's class on the likeliest CTC path that spells `targets`, and its log-probability.

    It is torchaudio's, for any batch: `log_probs` is [batch, frames, classes], and `targets`
    [batch, labels]. Frames beyond a row's length get the blank and 0. A row needs a frame for each
    label, and one more for each that repeats the one before. Fewer are an `IndexError`.
    """
    name = "forced_align"
    x = as_real(name, beside(log_probs, device_of([targets, input_lengths, target_lengths])))
    require_rank(name, "log_probs", x.shape, 3)
    given = beside(targets, x.device)
    labels = transcripts.as_integers(name, "targets", given, x)
    require_rank(name, "targets", labels.shape, 2)
    batch, frames, classes = x.shape
    require_shape(name, "targets", labels.shape, (batch, labels.shape[1]))
    frame_counts, label_counts = (
        full(batch, whole, dtype=dtypes.int64, device=x.device)
        if values is None
        else transcripts.as_lengths(name, what, values, x, (batch,))
        for what, values, whole in (
            ("input_lengths", input_lengths, frames),
            ("target_lengths", target_lengths, labels.shape[1]),
        )
    )
    index = transcripts.as_blank(name, blank, classes)
    path, scores = forced_align_p.many(x, labels, frame_counts, label_counts, blank=index)
    # A narrower dtype may hold the labels and not the blank.
    return astype(path, dtypes.int32 if given.dtype == dtypes.int32 else dtypes.int64), scores


@composite(samples=[Sample(forced_align, *GIVEN)], batch=rules.folded())
def forced_align_p(
    x: Array, targets: Array, frames: Array, labels: Array, *, blank: int
) -> list[Array]:
    """It stores one byte for each frame and state: how many states back the best path came from."""
    trellis = Trellis.of("forced_align", x, targets, frames, labels, blank)
    is_live = trellis.is_live(x.shape[1])

    def advance(alpha: Array, row: list[Array]) -> tuple[Array, Array]:
        emitted = astype(gather_along(row[0], trellis.classes, axis=1, unique=False), alpha.dtype)
        stay, move, skip = trellis.arriving(alpha)
        nearer = maximum(stay, move)
        steps = where(skip > nearer, 2, astype(move > stay, dtypes.int8))
        best = maximum(nearer, skip) + bounded(emitted)
        return where(row[1], best, alpha), where(row[1], steps, 0)

    def retreat(state: Array, steps: Array) -> tuple[Array, Array]:
        return state - at_state(steps, state), state

    alpha, steps = scan(advance, trellis.start, [views.moveaxis(x, 1, 0), is_live])
    at_blank, at_label = trellis.ending(alpha)
    last = checked_end(
        2 * trellis.label_counts - astype(at_blank <= at_label, dtypes.int32),
        maximum(at_blank, at_label) > -float("inf"),
    )
    return path_through(trellis, x, scan(retreat, last, steps, reverse=True)[1].T)


def bounded(log_probs: Array) -> Array:
    return where(log_probs > -_LIMIT, minimum(log_probs, _LIMIT), -_LIMIT)


def checked_end(states: Array, is_reached: Array) -> Array:
    message = "a row has too few frames for its labels, and the blanks between equal ones"
    return transcripts.checked(states, is_reached, f"forced_align: {message}")


def path_through(trellis: Trellis, x: Array, states: Array) -> list[Array]:
    """The classes of `states` [batch, frames], and their log-probabilities."""
    is_kept = is_before(x.shape[1], trellis.frame_counts)
    path = gather_along(trellis.classes, where(is_kept, states, 0), axis=1, unique=False)
    scores = gather_along(x, path[..., None], axis=2, unique=True)[..., 0]
    return [path, where(is_kept, scores, 0)]
