"""Sums of products over named axes, as matmuls."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from legato._util.errors import ArgumentError, AxisError, DTypeError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ir.dim import Shape, Size
from legato.ops.core.apply import unchanged
from legato.ops.core.arguments import as_axes, as_axis, as_int, broadcast_shapes
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import astype, promote
from legato.ops.indexing.gather import take
from legato.ops.linalg import matmul
from legato.ops.pointwise import arithmetic
from legato.ops.reduce import reductions
from legato.ops.shape import views
from legato.ops.shape.creation import arange

#: A letter of the subscripts, or a number for an axis that has none.
Label: TypeAlias = str | int

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
# What a dynamic size counts as when the order of matmuls is chosen.
_TYPICAL_SIZE = 256


@dataclass(frozen=True, eq=False)
class _Term:
    """An array with a label for each axis."""

    array: Array
    labels: Sequence[Label]

    def shape(self, labels: Iterable[Label]) -> Shape:
        return tuple(self.array.shape[self.labels.index(label)] for label in labels)

    def ordered(self, labels: Sequence[Label]) -> Array:
        axes = [self.labels.index(label) for label in labels]
        return views.moveaxis(self.array, axes, range(len(axes)))

    def grouped(self, *groups: Sequence[Label]) -> Array:
        """The array with one axis for each group of labels."""
        array = self.ordered([label for group in groups for label in group])
        return views.reshape(array, [dim.product(self.shape(group)) for group in groups])


def _matmul(a: Array, b: Array) -> Array:
    if a.dtype != dtypes.bool_:
        return matmul.matmul(a, b)
    return matmul.matmul(astype(a, dtypes.float32), astype(b, dtypes.float32)) != 0


def _contract(a: _Term, b: _Term, kept: Sequence[Label]) -> _Term:
    """The product of two terms, summed over the labels that they share and that are not `kept`."""
    # Labels stay in the order that they have in memory, so that merging them moves nothing.
    larger = max(a, b, key=lambda term: _estimate(term.array.shape))
    shared = [label for label in larger.labels if label in a.labels and label in b.labels]
    batch = [label for label in shared if label in kept]
    summed = [label for label in shared if label not in kept]
    rows, columns = ([label for label in x.labels if label not in shared] for x in (a, b))
    if rows and columns and kept.index(columns[-1]) < kept.index(rows[-1]):
        a, b, rows, columns = b, a, columns, rows
    leading = [[label] for label in batch]
    left, right = a.grouped(*leading, rows, summed), b.grouped(*leading, summed, columns)
    product = _matmul(left, right) if summed else left * right
    shape = a.shape(batch + rows) + b.shape(columns)
    return _Term(views.reshape(product, shape), batch + rows + columns)


def _estimate(shape: Iterable[Size]) -> float:
    return math.prod(min(max(low, _TYPICAL_SIZE), high) for low, high in map(dim.bounds, shape))


def _cost(pair: tuple[_Term, _Term]) -> tuple[bool, float]:
    """Orders pairs by their multiplications, with outer products last."""
    a, b = pair
    own = [label for label in b.labels if label not in a.labels]
    return len(own) == len(b.labels), _estimate(a.array.shape + b.shape(own))


def _needed(output: Sequence[Label], others: Iterable[_Term]) -> list[Label]:
    return [*output, *(label for term in others for label in term.labels)]


def _sum_unless(term: _Term, kept: Sequence[Label]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    if not axes:
        return term
    total = reductions.sum(term.array, axes, dtype=term.array.dtype)
    return _Term(total, [label for label in term.labels if label in kept])


def _take_diagonals(term: _Term) -> _Term:
    """`term` with each label once."""
    for label, count in Counter(term.labels).items():
        if count > 1:
            axes = [axis for axis, other in enumerate(term.labels) if other == label]
            size, *others = (term.array.shape[axis] for axis in axes)
            for other in others:
                message = f"einsum: {label!r} is repeated over sizes {size} and {other}"
                size = require_equal(size, other, message)
            moved = views.moveaxis(term.array, axes, range(count))
            flat = views.reshape(moved, (dim.product(moved.shape[:count]), *moved.shape[count:]))
            step = sum(size**power for power in range(count))
            diagonal = take(flat, arange(size, device=flat.device) * step, axis=0)
            term = _Term(diagonal, [label, *(other for other in term.labels if other != label)])
    return term


def _drop_stretched(terms: Sequence[_Term]) -> list[_Term]:
    """The terms without their axes of size 1 that broadcast, once all others are seen to agree."""
    sizes: dict[Label, Size] = {}
    for term in terms:
        for label, size in zip(term.labels, term.array.shape, strict=True):
            if not dim.same(size, 1):
                known = sizes.get(label, size)
                what = repr(label) if isinstance(label, str) else "an axis of '...'"
                message = f"einsum: {what} has size {known} in one operand and {size} in another"
                sizes[label] = require_equal(known, size, message)

    def squeezed(term: _Term) -> _Term:
        pairs = zip(term.labels, term.array.shape, strict=True)
        labels = [label for label, size in pairs if not (dim.same(size, 1) and label in sizes)]
        return _Term(views.reshape(term.array, term.shape(labels)), labels)

    return [squeezed(term) for term in terms]


def _evaluate(terms: Sequence[_Term], output: Sequence[Label]) -> Array:
    terms = _drop_stretched([_take_diagonals(term) for term in terms])
    terms = [_sum_unless(x, _needed(output, (y for y in terms if y is not x))) for x in terms]
    while len(terms) > 1:
        pair = min(itertools.combinations(terms, 2), key=_cost)
        others = [term for term in terms if term not in pair]
        terms = [*others, _contract(*pair, _needed(output, others))]
    return unchanged(terms[0].ordered(output))


def _split(text: str) -> tuple[str, str | None, str]:
    """The letters before an ellipsis, the ellipsis if there is one, and the letters after it."""
    match = _TERM.fullmatch(text)
    if not match:
        raise ArgumentError(f"einsum: {text!r} is not made of letters and at most one '...'")
    return match[1], match[2], match[3]


def _label(text: str, x: Array) -> _Term:
    before, ellipsis, after = _split(text)
    spare = x.ndim - len(before + after)
    if spare < 0 or (spare and not ellipsis):
        raise ShapeError(f"einsum: the subscripts {text!r} do not fit shape {list(x.shape)}")
    return _Term(x, [*before, *range(-spare, 0), *after])


def _output_labels(text: str | None, terms: Sequence[_Term]) -> list[Label]:
    counts = Counter(label for term in terms for label in term.labels)
    unnamed = sorted(label for label in counts if isinstance(label, int))
    if text is None:
        once = (label for label, count in counts.items() if isinstance(label, str) and count == 1)
        return [*unnamed, *sorted(once)]
    before, ellipsis, after = _split(text)
    if unnamed and not ellipsis:
        raise ArgumentError("einsum: the operands have axes in '...', so the output needs it too")
    for label, count in Counter(before + after).items():
        if count > 1 or label not in counts:
            problem = "more than once" if count > 1 else "but in no operand"
            raise ArgumentError(f"einsum: {label!r} is in the output {problem}")
    return [*before, *unnamed, *after]


def einsum(subscripts: str, /, *operands: ArrayLike) -> Array:
    """The sum of products that `subscripts` describes, as in NumPy: "ij,jk->ik" is `a @ b`.

    Operands are multiplied two at a time, the cheapest pair first, and fp16 and bf16 are rounded
    after each pair. Only the string form is taken.
    """
    if not isinstance(subscripts, str):
        raise DTypeError(f"einsum: the subscripts must be a string, not {subscripts!r:.60}")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(operands):
        raise ArgumentError(
            f"einsum: {subscripts!r} takes {len(texts)} operands, not {len(operands)}"
        )
    terms = [_label(text, x) for text, x in zip(texts, promote(*operands), strict=True)]
    return _evaluate(terms, _output_labels(output if arrow else None, terms))


def tensordot(
    x1: ArrayLike, x2: ArrayLike, /, *, axes: int | Sequence[int | Sequence[int]] = 2
) -> Array:
    """The products summed over pairs of axes. The other axes of `x1` come first, then of `x2`.

    `axes` lists the axes of each, or is a count of the last of `x1` and the first of `x2`.
    """
    a, b = promote(x1, x2)
    if not isinstance(axes, Sequence):
        count = as_int("tensordot", "axes", axes, least=0)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ArgumentError(f"tensordot: axes is a count or two lists of axes, not {axes!r}")
    left, right = as_axes("tensordot", axes[0], a.ndim), as_axes("tensordot", axes[1], b.ndim)
    if len(left) != len(right):
        raise AxisError(f"tensordot: {list(left)} and {list(right)} must list as many axes")
    for i, j in zip(left, right, strict=True):
        message = f"tensordot: axis {i} of {list(a.shape)} differs from {j} of {list(b.shape)}"
        require_equal(a.shape[i], b.shape[j], message)
    labels = [left[right.index(j)] if j in right else a.ndim + j for j in range(b.ndim)]
    output = [label for label in (*range(a.ndim), *labels) if label not in left]
    return _contract(_Term(a, range(a.ndim)), _Term(b, labels), output).array


def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The sum of `conj(x1) * x2` along `axis`. The other axes broadcast."""
    a, b = (views.moveaxis(x, as_axis("vecdot", axis, x.ndim), -1) for x in promote(x1, x2))
    message = f"vecdot: vectors of lengths {a.shape[-1]} and {b.shape[-1]} do not match"
    require_equal(a.shape[-1], b.shape[-1], message)
    broadcast_shapes("vecdot", a.shape[:-1], b.shape[:-1])
    return einsum("...i,...i", arithmetic.conj(a) if dtypes.kind(a.dtype) == "complex" else a, b)
