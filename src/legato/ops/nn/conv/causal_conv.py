"""A depthwise convolution over a stream, which carries its last inputs as state."""

from __future__ import annotations

from legato.ir import dim
from legato.ir.builder import require_at_least
from legato.ops.core.apply import composite
from legato.ops.core.arguments import require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, astype, together, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.reduce import reductions
from legato.ops.shape import views
from legato.ops.shape.creation import zeros
from legato.ops.shape.sliding_window import windows

# Up to this many taps are written out, which makes a map. More would make long kernels.
_UNROLLED_TAPS = 16


def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    state: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Each channel of `x` [B, C, T] filtered by its row of `weight` [C, K], and the next state.

    The last tap meets the present input. `state` [B, C, K - 1] is the inputs before `x`, and zeros
    if not given. Both results have the dtype of `x`.

    T may be 0. With a fixed T of 1, both results come from one kernel.
    """
    operands = together(x, weight, bias, state)
    y, following = causal_conv1d_p.many(
        *(a if a is None else as_real("causal_conv1d", a) for a in operands)
    )
    return y, following


@composite(
    samples=[
        Sample(
            lambda x, w, state: causal_conv1d(x, w, state=state),
            *(Given(shape) for shape in ((2, 5, FREE), (5, 3), (2, 5, 2))),
        )
    ],
    fixed_sizes=lambda x, weight, *rest, **params: [
        n for taps in weight.shape[1:] for n in (taps, taps - 1)
    ],
)
def causal_conv1d_p(
    x: Array, weight: Array, bias: Array | None, state: Array | None
) -> list[Array]:
    name = "causal_conv1d"
    require_rank(name, "x", x.shape, 3)
    require_rank(name, "the weight", weight.shape, 2)
    (batch, channels, steps), taps = x.shape, weight.shape[1]
    require_shape(name, "the weight", weight.shape, (channels, taps))
    require_at_least(taps, 1, f"{name}: the weight has no taps")
    if state is None:
        state = zeros((batch, channels, taps - 1), x.dtype)
    require_shape(name, "the state", state.shape, (batch, channels, taps - 1))
    joined = views.concat([astype(state, x.dtype), x], axis=2)
    wide, following = widen(joined), views.narrow(joined, 2, steps, taps - 1)
    if dim.same(steps, 1):
        # The kernel that sums over the next state also stores it.
        newer = reductions.sum(widen(following) * weight[:, 1:], -1, keepdims=True)
        y = wide[..., :1] * weight[:, :1] + newer
    elif isinstance(taps, int) and taps <= _UNROLLED_TAPS:
        first, *rest = (views.narrow(wide, 2, k, steps) * weight[:, k, None] for k in range(taps))
        y = sum(rest, first)
    else:
        y = reductions.sum(windows(wide, 2, taps, 1) * weight[:, None], -1)
    if bias is not None:
        require_shape(name, "the bias", bias.shape, (channels,))
        y = y + bias[:, None]
    return [astype(y, x.dtype), following]
