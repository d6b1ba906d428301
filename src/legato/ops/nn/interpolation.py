"""Resizing, one axis after another. Each result is a weighted sum of a few neighbouring inputs.

The results that read one input are neighbours too, so the transpose is a gather as well.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

from legato._util.errors import ArgumentError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import DType
from legato.ir.graph import TensorType
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_choice, as_sizes, require_rank
from legato.ops.core.array import Array, ArrayLike, ShapeLike
from legato.ops.core.conversion import as_real, asarray, astype
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.indexing.nonzero_unique import repeat
from legato.ops.nn.pooling import bin_means
from legato.ops.nn.resize import ResizeFilter, resize_axis
from legato.ops.pointwise import arithmetic, logic
from legato.ops.reduce.reductions import add_terms
from legato.ops.shape.creation import arange

# For each mode: how many inputs a result reads along one axis, and the ranks that it takes.
_MODES = {
    "nearest": (1, (3, 4, 5)),
    "nearest-exact": (1, (3, 4, 5)),
    "linear": (2, (3,)),
    "bilinear": (2, (4,)),
    "trilinear": (2, (5,)),
    "bicubic": (4, (4,)),
    "area": (0, (3, 4, 5)),
}
# Rounding positions to float32 moves a result by under half a place in this many.
_PLACES_PER_SLIP = 2**19
# A bound on that shows the compiler that the transpose's sums are short, so it does not split them.
_MAX_SLIP = 2**10
# A scale factor is read as a fraction with at most this denominator, to scale a dynamic length.
_MAX_DENOMINATOR = 2**20


@dataclass(frozen=True)
class _Axis:
    """One axis going from `length` inputs to `size` results."""

    length: Size
    size: Size
    scale: float | None
    mode: str
    corners: bool
    antialias: bool
    #: Positions are rounded as PyTorch rounds them, so that the same elements are picked.
    dtype: DType

    @property
    def taps(self) -> int:
        return _MODES[self.mode][0]

    @property
    def spans(self) -> tuple[Size, Size]:
        """A number of inputs, and of results, that cover the same distance."""
        if self.corners:
            return self.length - 1, dim.maximum(self.size - 1, 1)
        return self.length, self.size

    @property
    def centre(self) -> float:
        """Where in its cell a result lies."""
        return 0.0 if self.mode == "nearest" or (self.corners and not self.antialias) else 0.5

    @property
    def keeps_equal_sizes(self) -> bool:
        """Whether an axis whose size does not change is copied, whatever its scale factor."""
        return self.taps == 2 or self.antialias

    @property
    def filter(self) -> ResizeFilter:
        """Antialiasing has Pillow's cubic."""
        cubic = -0.5 if self.antialias else -0.75
        return ResizeFilter(None if self.taps == 2 else cubic, factored=True)

    def step(self) -> Array:
        """The distance between results, in inputs."""
        inputs, results = (asarray(span, self.dtype) for span in self.spans)
        if self.corners:
            return logic.where(asarray(self.size) > 1, inputs / results, 0)
        if self.scale is None:
            return inputs / results
        step = asarray(1 / self.scale, self.dtype)
        if self.keeps_equal_sizes and not dim.differ(self.length, self.size):
            return logic.where(inputs == results, 1, step)
        return step

    def stretch(self) -> Array:
        """How much wider the filter is made, so that it leaves no input out."""
        return arithmetic.maximum(self.step(), 1) if self.antialias else asarray(1, self.dtype)

    def sources(self, results: Array) -> tuple[Array, Array | None]:
        """Along a new last axis, the inputs that `results` read and, if several, their weights."""
        position = self.step() * (astype(results[..., None], self.dtype) + self.centre)
        if self.taps == 1:
            return arithmetic.minimum(astype(position, dtypes.int64), self.length - 1), None
        if self.antialias:
            return self._filtered(position)
        position = position - self.centre
        if self.taps == 2:
            position = arithmetic.maximum(position, 0)
        below, offsets = arithmetic.floor(position), arange(self.taps) + (1 - self.taps // 2)
        places = arithmetic.clip(astype(below, dtypes.int64) + offsets, 0, self.length - 1)
        distance = abs(position - below - astype(offsets, self.dtype))
        return places, 1 - distance if self.taps == 2 else self.filter.weights(distance)

    def _filtered(self, position: Array) -> tuple[Array, Array]:
        """As in Pillow, the filter is cut off at the ends, and what is left of it sums to 1."""
        inputs, results = self.spans
        width = dim.maximum(dim.ceildiv(self.taps * inputs, results), self.taps) + 1
        first = astype(position - self.stretch() * (self.taps // 2) + 0.5, dtypes.int64)
        places = arithmetic.maximum(first, 0) + arange(width)
        distance = abs(astype(places, self.dtype) - position + 0.5) / self.stretch()
        weights = logic.where(places < self.length, self.filter.weights(distance), 0)
        return logic.where(weights == 0, -1, places), weights / weights.sum(-1, keepdims=True)

    def readers(self) -> tuple[Array, Array]:
        """[length, width]: the results that read each input, or -1, and with what weights."""
        inputs, results = self.spans
        if self.corners:
            width = dim.ceildiv(self.taps * results, dim.maximum(inputs, 1))
        elif self.scale is None:
            width = -(-self.taps * results // inputs)
        else:
            width = math.ceil(self.taps * self.scale)
        margin = 1 + dim.minimum(self.size // _PLACES_PER_SLIP, _MAX_SLIP)
        width = dim.minimum(dim.maximum(width, self.taps * self.antialias) + margin, self.size)

        own = arange(self.length)[:, None]
        middle = astype(own, self.dtype) + (0.5 if self.taps == 1 else self.centre)
        reach = middle - self.stretch() * (self.taps / 2)
        start = logic.where(self.step() > 0, reach / self.step(), 0) - self.centre
        first = astype(arithmetic.ceil(start - asarray(margin, self.dtype) / 2), dtypes.int64)
        candidates = arithmetic.clip(first, 0, self.size - width) + arange(width)

        places, weights = self.sources(candidates)
        shares = logic.where(places == own[..., None], 1.0 if weights is None else weights, 0.0)
        total = add_terms(shares, 2)
        return logic.where(total == 0, -1, candidates), total


def _transpose(
    cotangent: Array, x: TensorType, *, sizes: Shape, transposed: bool, **params: Any
) -> list[Array]:
    return [resize_p(cotangent, sizes=x.shape[-len(sizes) :], transposed=not transposed, **params)]


@composite(
    samples=[
        Sample(lambda x: interpolate(x, scale_factor=1.5), Given((1, 2, FREE))),
        Sample(lambda x: interpolate(x, (9, 3), mode="bilinear"), Given((1, 2, FREE, 4))),
    ],
    size_params=("sizes",),
    jvp=rules.linear,
    transpose=_transpose,
    batch=rules.leading(),
)
def resize_p(
    x: Array,
    *,
    sizes: Shape,
    scales: tuple[float | None, ...],
    mode: str,
    corners: bool,
    antialias: bool,
    transposed: bool,
) -> Array:
    """`x` with `sizes` as its last axes or, if `transposed`, the transpose of the way back."""
    dtype = dtypes.float32 if mode.startswith("nearest") else dtypes.widened(x.dtype)
    result = x
    for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), x.ndim - len(sizes)):
        old, new = (size, x.shape[axis]) if transposed else (x.shape[axis], size)
        line = _Axis(old, new, scale, mode, corners, antialias, dtype)
        if dim.same(old, new) and (scale in (None, 1) or line.keeps_equal_sizes):
            continue
        taps = line.readers() if transposed else line.sources(arange(size))
        result = resize_axis(result, axis, *taps)
    return astype(result, x.dtype)


def _scaled(length: Size, scale: float) -> Size:
    """`int(length * scale)`, for a length that may be dynamic."""
    if isinstance(length, int):
        return int(length * scale)
    ratio = Fraction(scale).limit_denominator(_MAX_DENOMINATOR)
    top, bottom = length * ratio.numerator, ratio.denominator
    # 100 * 0.29 is just under 29. A product falls short of a whole number when the error of
    # `scale` comes to over half the spacing of the doubles there.
    error = min((1 - Fraction(scale) / ratio) * 2**54, Fraction(3))  # Over 2, it always does.
    if error > 1:
        whole = top // bottom
        excess = whole * error.numerator - dim.power_of_two(whole) * error.denominator
        top = dim.maximum(top - dim.minimum(dim.maximum(excess, 0), 1), 0)
    return top // bottom


def _as_scales(scale_factor: Any, rank: int) -> tuple[float, ...]:
    scales = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * rank
    positive = all(isinstance(s, Real) and 0 < float(s) < 2**63 for s in scales)
    if len(scales) != rank or not positive:
        raise ArgumentError(
            f"interpolate: scale_factor takes one positive number or {rank}, not {scale_factor!r}; "
            "under jit it must be static"
        )
    return tuple(map(float, scales))


def _as_target(
    space: Shape, size: Any, scale_factor: Any, recompute: bool
) -> tuple[Shape, tuple[float | None, ...]]:
    """The sizes of the result, and the scale factors if positions follow those."""
    rank = len(space)
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate: give either size or scale_factor")
    if size is None:
        scales = _as_scales(scale_factor, rank)
        return tuple(map(_scaled, space, scales)), (None,) * rank if recompute else scales
    if recompute:
        raise ArgumentError("interpolate: recompute_scale_factor has no meaning with size")
    sizes = as_sizes("interpolate", [size] * rank if dim.is_size(size) else size)
    if len(sizes) != rank:
        raise ArgumentError(f"interpolate: size takes one size or {rank}, not {size!r}")
    return sizes, (None,) * rank


def interpolate(
    input: ArrayLike,
    size: ShapeLike | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:
    """[N, C, *space] with its one to three last axes resized to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic" or "area".
    The first two keep any dtype, and with the others integers give float32.

    `size` may be made of dynamic sizes, and `scale_factor` must be static. A dynamic length scales
    as in Python if the factor is a fraction with a denominator up to 2**20, or is within rounding
    of one, and else by the nearest such fraction.
    """
    taps, ranks = _MODES[as_choice("interpolate", "mode", mode, list(_MODES))]
    x = asarray(input) if taps == 1 else as_real("interpolate", input)
    require_rank("interpolate", f"the input of mode {mode!r}", x.shape, *ranks)
    if align_corners is not None and taps < 2:
        raise ArgumentError(f"interpolate: align_corners has no meaning with mode {mode!r}")
    if antialias and mode not in ("bilinear", "bicubic"):
        raise ArgumentError(f"interpolate: antialias needs 'bilinear' or 'bicubic', not {mode!r}")
    space = x.shape[2:]
    sizes, scales = _as_target(space, size, scale_factor, bool(recompute_scale_factor))
    for length in (*space, *sizes):
        message = f"interpolate: sizes must be at least 1, but {list(space)} goes to {list(sizes)}"
        require_at_least(length, 1, message)
    if mode == "area":
        return bin_means(x, sizes)
    if taps == 1 and all(
        dim.same(new % old, 0) and (scale is None or scale.is_integer())
        for old, new, scale in zip(space, sizes, scales, strict=True)
    ):
        for axis, (old, new) in enumerate(zip(space, sizes, strict=True), 2):
            x = repeat(x, new // old, axis=axis)
        return x
    return resize_p(
        x,
        sizes=sizes,
        scales=scales,
        mode=mode,
        corners=bool(align_corners),
        antialias=bool(antialias),
        transposed=False,
    )
