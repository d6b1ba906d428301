"""What an op's rules for differentiation and batching are given, and the rules that many share.

A rule takes operands by position and parameters by name, after one argument of its own:

- `jvp(at: Tangents, ...)` gives the result's tangent, or None for zero. It must be linear in the
  tangents, and touch them only with ops that have a transpose. It is broadcast and cast to fit.
- `transpose(cotangent, ...)` gives a cotangent, or None, for each operand. Those that the op is
  linear in arrive as `TensorType`s. It is the adjoint for the real inner product, so it conjugates.
  What it gives is summed over broadcast axes, and cast, to fit.
- `batch(at: Batch, ...)` gives the result with a leading batch axis.

An op with an expansion needs no rule, and a rule may return `NotImplemented` to use the expansion.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from legato._util.errors import TraceError
from legato.ir.dim import Size
from legato.ir.graph import TensorType
from legato.ops.core.apply import listed
from legato.ops.core.array import Array


class Tangents(Protocol):
    """A use of an op that is being differentiated."""

    @property
    def of(self) -> Sequence[Array | None]:
        """Each operand's tangent, or None if that is zero. At least one is not."""

    @property
    def filled(self) -> Sequence[Array]:
        """The same with zeros for None. An operand that has no derivative stands for itself."""

    @property
    def result(self) -> Array: ...

    def again(self, *operands: Array, **changes: Any) -> Array:
        """The same op on other operands, with some parameters changed."""


class Batch(Protocol):
    """A use of an op in which some operands have gained a leading batch axis."""

    @property
    def size(self) -> Size: ...

    @property
    def mapped(self) -> Sequence[bool]:
        """Which operands have the axis. At least one does."""

    @property
    def spread(self) -> Sequence[Array]:
        """The operands, all with the axis."""

    def aligned(self, first: int = 0) -> Sequence[Array]:
        """The operands from number `first` on, made to broadcast together with the axis leading."""

    def again(self, *operands: Array, **changes: Any) -> Any:
        """The same op on other operands, with some parameters changed."""


# The rules of ops are linear by construction, so only a user's can be at fault.
NOT_LINEAR = (
    "forward mode through a custom_vjp needs its backward function to be linear in the "
    "cotangent; use reverse mode"
)


def not_linear() -> TraceError:
    return TraceError(NOT_LINEAR)


def known(operand: Array | TensorType) -> Array:
    """For a transpose: an operand that the op cannot also be linear in."""
    if isinstance(operand, TensorType):
        raise not_linear()
    return operand


def linear(at: Tangents, *operands: Array, **params: Any) -> Array:
    """The jvp of an op that is linear in all its floating operands together."""
    return at.again(*at.filled)


def bilinear(at: Tangents, a: Array, b: Array, **params: Any) -> Array:
    """The jvp of an op that is linear in each of its two operands."""
    of_a, of_b = at.of
    if of_a is None or of_b is None:
        return at.again(a if of_a is None else of_a, b if of_b is None else of_b)
    return at.again(of_a, b) + at.again(a, of_b)


def flat(at: Tangents, *operands: Array, **params: Any) -> None:
    """The jvp of an op whose derivative is zero."""


def identical(cotangent: Array, *operands: Any, **params: Any) -> list[Array]:
    """The transpose of an op that only adds, broadcasts or converts its operands."""
    return [cotangent] * len(operands)


def pointwise(at: Batch, *operands: Array, **params: Any) -> Any:
    """The batching of an op whose operands broadcast together."""
    return at.again(*at.aligned())


def leading(*axis_params: str, shared: int | None = None) -> Callable[..., Any]:
    """The batching of an op that takes any leading axes, and counts `axis_params` from the first.

    The operands from number `shared` on serve the whole batch, as weights do.
    """

    def batch(at: Batch, *operands: Array, **params: Any) -> Any:
        own = len(operands) if shared is None else shared
        if any(at.mapped[own:]):
            return NotImplemented
        moved = {name: _shifted(params[name]) for name in axis_params}
        return at.again(*at.spread[:own], *operands[own:], **moved)

    return batch


def folded(shared: int | None = None) -> Callable[..., Any]:
    """The batching of an op whose operands and results have one batch axis already."""

    def batch(at: Batch, *operands: Array, **params: Any) -> Any:
        own = len(operands) if shared is None else shared
        if any(at.mapped[own:]):
            return NotImplemented
        spread = at.spread[:own]
        merged = (x.reshape(at.size * x.shape[1], *x.shape[2:]) for x in spread)
        results = listed(at.again(*merged, *operands[own:]))
        return [result.reshape(*spread[0].shape[:2], *result.shape[1:]) for result in results]

    return batch


def _shifted(axes: int | tuple[int, ...]) -> int | tuple[int, ...]:
    return axes + 1 if isinstance(axes, int) else tuple(axis + 1 for axis in axes)
