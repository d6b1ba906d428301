"""Reductions that need another's result, in forms whose pieces need only their own.

A piece of a row then gives all its parts of a variance, a softmax or an argmax from one reading, as
in Chan's parallel variance and in online softmax.
"""

from collections.abc import Callable
from typing import Protocol

from legato.ir import dtypes
from legato.loops import expr as ex
from legato.loops.expr import Expr, Substitution
from legato.loops.index import Variable


class Pieces(Protocol):
    """A row that is cut into pieces. `column` runs along the whole of it."""

    @property
    def column(self) -> Variable: ...

    def count(self, dtype: dtypes.DType) -> Expr:
        """The number of elements in a piece."""

    def partial(self, value: Expr) -> Expr:
        """Has each piece store `value`, whose reductions run over it alone, and loads that."""


Form = Callable[[Pieces], Expr]


def online_form(reduction: Expr, column: Variable) -> Form | None:
    """A function that gives the body of a reduction over the pieces that equals `reduction`."""
    kind, (body,) = reduction.detail.kind, reduction.args
    if kind == "min" and body.op == "select":
        return _first_extreme(reduction, column)
    if kind != "sum" or dtypes.kind(body.dtype) != "float":
        return None
    is_square = body.op == "infix" and body.detail == "*" and body.args[0] is body.args[1]
    is_exp = body.op == "call" and body.detail in ("exp", "lg_approx_exp")
    if not (is_square or is_exp) or (body.args[0].op, body.args[0].detail) != ("infix", "-"):
        return None
    x, centre = body.args[0].args
    if column in centre.variables or has_reduction(x):
        return None
    if is_square:
        # About any other centre than a mean, an infinite element must give infinity, and not NaN.
        is_mean = ex.reduce("sum", x, [column]) in ex.walk([centre])
        return (lambda pieces: _squares(pieces, x, centre)) if is_mean else None
    return lambda pieces: _exponentials(pieces, body.detail, x, centre)


def has_reduction(x: Expr) -> bool:
    return any(y.op == "reduce" for y in ex.walk([x]))


def _squares(pieces: Pieces, x: Expr, centre: Expr) -> Expr:
    over, count = [pieces.column], pieces.count(x.dtype)
    total = ex.reduce("sum", x, over)
    deviation = x - total / count
    own = pieces.partial(ex.reduce("sum", deviation * deviation, over))
    shift = pieces.partial(total) / count - centre
    return own + shift * shift * count


def _exponentials(pieces: Pieces, function: str, x: Expr, centre: Expr) -> Expr:
    over = [pieces.column]
    largest = ex.reduce("max", x, over)
    # A piece of minus infinities must add 0, not NaN.
    finite = ex.select(ex.call("fabs", largest) < float("inf"), largest, ex.literal(0, x.dtype))
    own = pieces.partial(ex.reduce("sum", ex.call(function, x - finite), over))
    return own * ex.call(function, pieces.partial(largest) - centre)


def _first_extreme(reduction: Expr, column: Variable) -> Form | None:
    """The least `position` at which an element is the extreme of its row, or is NaN."""
    chosen, position, otherwise = reduction.args[0].args
    equal = next((y for y in (chosen, *chosen.args) if (y.op, y.detail) == ("compare", "==")), None)
    if equal is None or column in otherwise.variables or has_reduction(position):
        return None
    x, whole = equal.args
    extreme = next((y for y in ex.walk([whole]) if y.op == "reduce"), None)
    if extreme is None or extreme.detail.kind not in ("max", "min") or extreme.args[0] is not x:
        return None
    # The extreme of fp16 or bf16 values is found in float32, and rounds to itself.
    narrow = x.args[0].dtype if x.op == "cast" and dtypes.is_half(x.args[0].dtype) else x.dtype
    is_exact = whole is extreme or whole is ex.cast(ex.cast(extreme, narrow), x.dtype)
    is_last = otherwise is ex.literal(ex.identity("min", position.dtype), position.dtype)
    if not (is_exact and is_last) or chosen not in (equal, equal | ~x.equals(x)):
        return None

    def form(pieces: Pieces) -> Expr:
        is_best = Substitution({}, {x: pieces.partial(extreme), whole: whole}).expr(chosen)
        return ex.select(is_best, pieces.partial(reduction), otherwise)

    return form
