"""Convolution (fprop) and its gradients to the input (dgrad) and the weight (wgrad), channels last.

That is the layout of the implicit-GEMM kernels. The definitions are im2col and a matmul. They work
with channels first, so that where they are used, their transposes cancel with those of `conv`.
"""

from __future__ import annotations

import functools
from typing import Any

from legato.ir import dim, dtypes
from legato.ir.dim import Shape, Size
from legato.ir.graph import TensorType
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg import matmul
from legato.ops.nn.conv.conv_transpose import by_phases
from legato.ops.nn.conv.im2col import Ints, Padding, patches
from legato.ops.pointwise import arithmetic
from legato.ops.reduce import reductions
from legato.ops.shape import views

#: Each split-K slice of a weight's gradient sums a multiple of this many rows.
SPLIT_K_MULTIPLE = 64
#: With fewer output channels in a group, a GEMM would not reuse the im2col buffer enough.
MIN_OUT_CHANNELS = 8
# Rows of positions this many times longer than a depthwise kernel are summed first. That takes no
# division to locate a term, and the sums to store are few.
_LONG_ROW = 4


def channels_last(x: Array) -> Array:
    return views.moveaxis(x, 1, -1)


def channels_first(x: Array) -> Array:
    return views.moveaxis(x, -1, 1)


def swap_channels(w: Array, groups: int) -> Array:
    """Filters [O, *kernel, C / groups] as [C, *kernel, O / groups]."""
    outputs, *kernel, inputs = w.shape
    w = views.moveaxis(w.reshape(groups, outputs // groups, *kernel, inputs), (1, -1), (-1, 1))
    return w.reshape(groups * inputs, *kernel, outputs // groups)


def is_depthwise(inputs: Size, outputs: Size, groups: int) -> bool:
    """Whether a plain reduction serves better than a GEMM. `inputs` are those of a group."""
    if groups == 1:
        return dim.at_least(MIN_OUT_CHANNELS - 1, inputs * outputs)
    return dim.at_least(MIN_OUT_CHANNELS * groups - 1, outputs)


def _patches(x: Array, kernel: Shape, stride: Ints, padding: Padding, dilation: Ints) -> Array:
    return patches(f"conv{len(kernel)}d", channels_first(x), kernel, stride, padding, dilation)


def _transpose(cotangent: Array, x: Any, w: Any, **params: Any) -> list[Array | None]:
    narrow = astype(cotangent, x.dtype)
    if isinstance(x, TensorType):
        weight = swap_channels(arithmetic.conjugate(w), params["groups"])
        return [conv_dgrad_p(narrow, weight, space=x.shape[1:-1], **params), None]
    whole = conv_wgrad_p(arithmetic.conjugate(x), narrow, kernel=w.shape[1:-1], pieces=1, **params)
    return [None, whole.reshape(w.shape)]


_PLANE = {"stride": (2, 1), "padding": ((1, 1), (0, 2)), "dilation": (1, 2), "tf32": False}
_LINE = {"stride": (1,), "padding": ((1, 1),), "dilation": (1,), "tf32": False}


def _fprop_sample(x: Array, w: Array) -> Array:
    window = _PLANE if x.ndim == 4 else _LINE
    return conv_fprop_p(x, w, groups=x.shape[-1] // w.shape[-1], **window)


@composite(
    name="correlate",
    samples=[
        Sample(
            _fprop_sample,
            Given((FREE, 5, 6, 24), dtypes.float16),
            Given((20, 3, 2, 24), dtypes.float16),
        ),
        Sample(_fprop_sample, Given((2, FREE, 6)), Given((18, 3, 3))),
    ],
    fixed_sizes=lambda x, w, **params: (x.shape[-1], *w.shape),
    jvp=rules.bilinear,
    transpose=_transpose,
    batch=rules.folded(shared=1),
)
def conv_fprop_p(
    x: Array, w: Array, *, stride: Ints, padding: Padding, dilation: Ints, groups: int, tf32: bool
) -> Array:
    """[N, *space, C] with weight [O, *kernel, C / groups] gives [N, *positions, O], widened."""
    batch, (outputs, *kernel, inputs) = x.shape[0], w.shape
    cols = _patches(x, tuple(kernel), stride, padding, dilation)
    positions = cols.shape[2 + len(kernel) :]
    if is_depthwise(inputs, outputs, groups):
        cols = cols.reshape(batch, groups, 1, inputs, *kernel, *positions)
        weight = channels_first(w).reshape(
            groups, outputs // groups, inputs, *kernel, *[1] * len(kernel)
        )
        terms = widen(cols) * widen(weight)
        result = reductions.sum(terms, range(3, 4 + len(kernel)), dtype=terms.dtype)
    else:
        k = inputs * dim.product(kernel)
        cols = cols.reshape(batch, groups, k, dim.product(positions))
        weight = channels_first(w).reshape(groups, outputs // groups, k)
        result = matmul.bmm(weight, cols, dtypes.widened(x.dtype), tf32=tf32)
    return channels_last(result.reshape(batch, outputs, *positions))


def _wgrad_sample(x: Array, cotangent: Array) -> Array:
    if x.ndim == 4:
        return conv_wgrad_p(x, cotangent, kernel=(3, 2), groups=1, pieces=3, **_PLANE)
    return conv_wgrad_p(x, cotangent, kernel=(3,), groups=2, pieces=1, **_LINE)


@composite(
    name="correlate_filters",
    samples=[
        Sample(
            _wgrad_sample,
            Given((FREE, 5, 6, 24), dtypes.float16),
            Given((FREE, 3, 6, 20), dtypes.float16),
        ),
        Sample(_wgrad_sample, Given((2, FREE, 6)), Given((2, FREE, 18))),
    ],
    size_params=("kernel",),
    fixed_sizes=lambda x, cotangent, *, kernel, **params: (
        x.shape[-1],
        cotangent.shape[-1],
        *kernel,
    ),
)
def conv_wgrad_p(
    x: Array,
    cotangent: Array,
    *,
    kernel: Shape,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
    pieces: int,
    tf32: bool,
) -> Array:
    """The gradient of the weight, in split-K pieces: [pieces, O, *kernel, C / groups].

    `cotangent` is [N, *positions, O]. Its rows are dealt out in order: each piece sums the least
    multiple of `SPLIT_K_MULTIPLE` that leaves none over, so the last may be empty.
    """
    batch, *positions, outputs = cotangent.shape
    rank, inputs, per_group = len(kernel), x.shape[-1] // groups, outputs // groups
    rows, k = batch * dim.product(positions), inputs * dim.product(kernel)
    cols, wide = _patches(x, kernel, stride, padding, dilation), dtypes.widened(x.dtype)
    if pieces > 1:
        # With rows outermost, locating one takes no division in the innermost loop.
        cols = cols.reshape(batch, groups, inputs, *kernel, *positions)
        cols = views.permute_dims(cols, (0, *range(-rank, 0), 1, *range(3, 3 + rank), 2))
        left = _cut(cotangent.reshape(rows, groups, per_group), pieces)
        right = _cut(cols.reshape(rows, groups, *kernel, inputs), pieces)
        return matmul.bmm(left.mT, right, wide, tf32=tf32).reshape(pieces, outputs, *kernel, inputs)
    cotangent = channels_first(cotangent)
    if is_depthwise(inputs, outputs, groups):
        cols = cols.reshape(batch, groups, 1, inputs, *kernel, *positions)
        cotangent = cotangent.reshape(batch, groups, per_group, 1, *[1] * rank, *positions)
        terms = widen(cols) * widen(cotangent)
        if not dim.at_least(_LONG_ROW * dim.product(kernel), positions[-1]):
            terms = reductions.sum(terms, -1, dtype=wide, keepdims=True)
        result = reductions.sum(terms, (0, *range(-rank, 0)), dtype=wide)
    else:
        left = views.moveaxis(cotangent, 0, 1).reshape(groups, per_group, rows)
        right = views.moveaxis(cols, 0, 1 + rank).reshape(groups, k, rows)
        result = matmul.bmm(left, right.mT, wide, tf32=tf32)
    return channels_last(result.reshape(outputs, inputs, *kernel))[None]


def _cut(x: Array, pieces: int) -> Array:
    """[rows, groups, ...] as the matrices [pieces, groups, rows of a piece, the rest]."""
    rows, groups, *rest = x.shape
    chunk = dim.ceildiv(rows, SPLIT_K_MULTIPLE * pieces) * SPLIT_K_MULTIPLE
    whole = views.spread(x, 0, 0, 1, pieces * chunk)
    return views.moveaxis(whole.reshape(pieces, chunk, groups, dim.product(rest)), 1, 2)


def _transpose_dgrad(
    cotangent: Array, x: Any, w: Any, *, space: Shape, **params: Any
) -> list[Array | None] | Any:
    if any(after < 0 for _, after in params["padding"]):
        return NotImplemented
    narrow, groups = astype(cotangent, x.dtype), params["groups"]
    if isinstance(x, TensorType):
        return [
            conv_fprop_p(narrow, swap_channels(arithmetic.conjugate(w), groups), **params),
            None,
        ]
    whole = conv_wgrad_p(narrow, arithmetic.conjugate(x), kernel=w.shape[1:-1], pieces=1, **params)
    return [None, swap_channels(whole.reshape(whole.shape[1:]), groups)]


def _dgrad_sample(x: Array, w: Array) -> Array:
    space, window = ((5, 6), _PLANE) if x.ndim == 4 else (x.shape[1:2], _LINE)
    return conv_dgrad_p(x, w, space=space, groups=x.shape[-1] // w.shape[-1], **window)


@composite(
    samples=[
        Sample(
            _dgrad_sample,
            Given((FREE, 3, 6, 8), dtypes.float16),
            Given((20, 3, 2, 8), dtypes.float16),
        ),
        Sample(_dgrad_sample, Given((2, FREE, 6)), Given((4, 3, 3))),
    ],
    size_params=("space",),
    fixed_sizes=lambda x, w, **params: (x.shape[-1], *w.shape),
    jvp=rules.bilinear,
    transpose=_transpose_dgrad,
    batch=rules.folded(shared=1),
)
def conv_dgrad_p(
    x: Array,
    w: Array,
    *,
    space: Shape,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
    tf32: bool,
) -> Array:
    """[N, *positions, O] with weight [C, *kernel, O / groups] gives [N, *space, C], widened.

    It is the transpose of `conv_fprop_p` with that weight's channels swapped.
    """
    fprop = functools.partial(conv_fprop_p, tf32=tf32)
    window: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    return by_phases(fprop, x, swap_channels(w, groups), space, groups=groups, **window)
