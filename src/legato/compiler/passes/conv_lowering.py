"""The form in which a convolution reaches its kernel: padded channels, im2col, a GEMM, split-K."""

import functools
from collections.abc import Callable
from typing import Any

from legato.compiler.backend import VECTOR_BYTES, Template
from legato.compiler.fusion.elements import role
from legato.compiler.fusion.strided import as_runs, is_transposed, unreshaped
from legato.compiler.passes import conv_as_gemm
from legato.ir import dim, dtypes
from legato.ir.dim import Shape, Size
from legato.ir.graph import Node, Value
from legato.ops.core.apply import Composite
from legato.ops.core.array import Array
from legato.ops.core.conversion import cast_p
from legato.ops.core.markers import prepack, stored
from legato.ops.linalg.matmul import bmm
from legato.ops.nn.conv.conv_nhwc import (
    channels_first,
    conv_dgrad_p,
    conv_fprop_p,
    conv_wgrad_p,
    swap_channels,
)
from legato.ops.nn.conv.conv_transpose import by_phases
from legato.ops.nn.conv.im2col import patches
from legato.ops.shape.padding import pad_axis
from legato.ops.shape.views import broadcast_to, moveaxis, transpose_p

# The partial sums of a wgrad that fill any of the GPUs. More would only take time to store.
_PARTIAL_SUMS = 1 << 22
# A piece with fewer rows costs more to store and add than to compute. With a dynamic number, some
# pieces may be empty, so there are fewer.
_MIN_ROWS = 512
_MAX_DYNAMIC = 64
# But until its pieces have so many tiles in all, they go down to so many rows: in fp16 or bf16, and
# in float32.
_SHORT_PIECES = ((256, 256), (512, 64))
_TILE = 64
# A block of a direct wgrad takes about so many channels and inputs, and so many blocks fill a GPU.
_DIRECT_CHANNELS = 32
_DIRECT_INPUTS = 8192
_DIRECT_BLOCKS = 768
# Up to so many channels, padding each tap to a vector wastes more than storing the im2col buffer,
# if that is at most so many times the result, or as large as a small one.
_IM2COL_CHANNELS = 2
_IM2COL_GROWTH = 4
_IM2COL_COLUMNS = 64
# A narrower pointwise convolution is bound by memory, and gains from resident filters.
_MIN_GEMM_CHANNELS = 128
# As a batch of GEMMs, a wgrad has a piece for each image. Longer images would leave SMs idle.
_MAX_GEMM_POSITIONS = 4096
# A GEMM for each image can store channels first by vectors. Shorter images would waste its tiles.
_MIN_GEMM_POSITIONS = 256
# Up to so many channels, storing odd rows sets the time, and the window kernel does that best.
_MAX_ODD_CHANNELS = 512
# Shorter rows would leave too much of its tile unused.
_MIN_ODD_POSITIONS = 96
# Transposing fewer weights takes less time than a launch.
_MIN_LARGE_FILTERS = 1 << 15
#: Up to so many taps, the kernel of a wgrad can store them last. That leaves part of a tile unused.
MAX_TAPS_LAST = 16

POINTWISE: dict[str, Any] = {"stride": (1,), "padding": ((0, 0),), "dilation": (1,), "groups": 1}


def lowering(node: Node, template: Template, *, is_prepacked: bool) -> Callable[..., Array]:
    """What replaces a convolution that `template` serves, as a function of its inputs.

    `is_prepacked` says whether the filters are fixed, and so are rearranged only once.
    """
    params, is_wgrad = node.params, node.op is conv_wgrad_p
    if not template.copied:
        assert isinstance(node.op, Composite)
        return functools.partial(_direct_wgrad if is_wgrad else node.op, **params)
    if _is_pointwise(node):
        across = tuple(_lies_across(value) for value in node.inputs)
        if is_wgrad:
            return functools.partial(_pointwise_wgrad, across=across, **params)
        return functools.partial(_pointwise, across=across[0], tf32=params["tf32"])
    is_copied = is_wgrad or not is_prepacked
    if is_copied and (explicit := conv_as_gemm.lowering(node, _lies_across(node.inputs[0]))):
        return explicit
    if is_wgrad:
        return functools.partial(_wgrad, **params)
    form = functools.partial(_dgrad if node.op is conv_dgrad_p else _fprop, **params)
    # One kernel that stored the filters for both an fprop and a dgrad would scatter its stores.
    return (lambda x, w: form(x, stored(w))) if _is_large_copy(node.inputs[1]) else form


def _is_large_copy(filters: Value) -> bool:
    """Whether they are many, and need a copy that only transposes them."""
    type = filters.type
    is_whole = int(type.shape[-1]) * type.dtype.itemsize % VECTOR_BYTES == 0
    if not is_whole or int(type.size) < _MIN_LARGE_FILTERS:
        return False
    node = unreshaped(as_runs(filters)[0]).node
    return node is not None and node.op is transpose_p


def _is_pointwise(node: Node) -> bool:
    params = node.params
    kernel = params.get("kernel") or node.inputs[1].type.shape[1:-1]
    plain = {*kernel, *params["stride"], params["groups"]} == {1}
    return plain and set(params["padding"]) == {(0, 0)}


def _lies_across(value: Value) -> bool:
    """Whether it is in memory with channels first. A map would store it as it is wanted."""
    source = value
    while (node := source.node) and node.inputs and (role(node) == "view" or node.op is cast_p):
        source = node.inputs[0]
    return is_transposed(value, through=(cast_p,)) and not (node and role(node) == "map")


def _flat(x: Array) -> Array:
    return x.reshape(x.shape[0], dim.product(x.shape[1:-1]), x.shape[-1])


def _suits_gemm(x: Array) -> bool:
    """Our GEMMs are only for 16-bit floats."""
    return dtypes.is_half(x.dtype) and int(x.shape[-1]) >= _MIN_GEMM_CHANNELS


def _has_whole_vectors(x: Array) -> bool:
    """Whether a GEMM can read [N, positions, C] where it lies, if that is with channels first."""
    return dim.same(x.shape[1] % (VECTOR_BYTES // x.dtype.itemsize), 0)


def _pointwise(x: Array, w: Array, *, across: bool, tf32: bool) -> Array:
    flat, outputs = _flat(x), w.shape[0]
    is_odd = across and not _has_whole_vectors(flat)
    is_long = not dim.at_least(_MIN_GEMM_POSITIONS - 1, flat.shape[1])
    flat = stored(flat) if is_odd and _suits_gemm(flat) else flat
    fills_window = not dim.at_least(_MIN_ODD_POSITIONS - 1, flat.shape[1])
    if not _suits_gemm(flat) or (is_odd and fills_window and int(x.shape[-1]) <= _MAX_ODD_CHANNELS):
        y = _padded(conv_fprop_p, flat, _flat(w), tf32=tf32, **POINTWISE)
    else:
        matrix = w.reshape(outputs, x.shape[-1]).mT
        if across and (is_long or not is_odd):
            matrix = broadcast_to(matrix, (x.shape[0], *matrix.shape))
        y = bmm(flat, matrix, dtypes.float32)
    return y.reshape(*x.shape[:-1], outputs)


def _pointwise_wgrad(
    x: Array, cotangent: Array, *, across: tuple[bool, ...], **params: Any
) -> Array:
    if params["pieces"] > 1 or not _suits_gemm(x):
        return _wgrad(x, cotangent, **params)
    operands, outputs = (_flat(x), _flat(cotangent)), cotangent.shape[-1]
    batch, positions, channels = operands[0].shape
    # The partial sums of a piece for each image, against transposed copies of both operands.
    few = dim.at_least(positions * (outputs + channels), 2 * outputs * channels)
    cheap = few or dim.at_least(_PARTIAL_SUMS, batch * outputs * channels)
    short = dim.at_least(_MAX_GEMM_POSITIONS, positions)
    if all(across) and cheap and short and _has_whole_vectors(operands[0]):
        total = bmm(operands[1].mT, operands[0], dtypes.float32).sum(0)
    else:
        right, left = (
            (stored(y) if is_across else y).reshape(batch * positions, y.shape[-1])
            for y, is_across in zip(operands, across, strict=True)
        )
        total = bmm(left.mT, right, dtypes.float32)
    return total.reshape(1, outputs, *params["kernel"], channels)


def _in_vectors(x: Array, groups: int) -> Array:
    """`x` with zeros after each group of its last axis, up to a whole vector."""
    *outer, channels = x.shape
    missing = -(channels // groups) % (VECTOR_BYTES // x.dtype.itemsize)
    if not missing:
        return x
    x = pad_axis(x.reshape(*outer, groups, channels // groups), x.ndim, 0, missing)
    return x.reshape(*outer, groups * x.shape[-1])


def _wants_im2col(x: Array, kernel: Shape, outputs: Size, groups: int) -> bool:
    columns = int(x.shape[-1] * dim.product(kernel))
    fits = columns <= max(_IM2COL_GROWTH * int(outputs), _IM2COL_COLUMNS)
    return groups == 1 and int(x.shape[-1]) <= _IM2COL_CHANNELS and fits and columns > x.shape[-1]


def _im2col(
    x: Array, kernel: Shape, stride: Any, padding: Any, dilation: Any
) -> tuple[Array, Shape]:
    """[N, all positions, taps * C], and the positions on each axis."""
    rank = len(kernel)
    cols = patches("conv", channels_first(x), kernel, stride, padding, dilation)
    cols = moveaxis(cols, range(1, 2 + rank), (-1, *range(-1 - rank, -1)))
    positions = cols.shape[1 : 1 + rank]
    flat = x.shape[0], dim.product(positions), dim.product(cols.shape[1 + rank :])
    return cols.reshape(flat), positions


def _fprop(x: Array, w: Array, *, groups: int, tf32: bool, **window: Any) -> Array:
    outputs, kernel = w.shape[0], w.shape[1:-1]
    if _wants_im2col(x, kernel, outputs, groups):
        cols, positions = _im2col(x, kernel, **window)
        y = _fprop(cols, w.reshape(outputs, 1, cols.shape[-1]), tf32=tf32, **POINTWISE)
        return y.reshape(x.shape[0], *positions, outputs)
    return _padded(conv_fprop_p, x, w, groups=groups, tf32=tf32, **window)


def _dgrad(x: Array, w: Array, *, space: Shape, **params: Any) -> Array:
    is_strided = max(params["stride"]) > 1
    if is_strided or not _wants_im2col(x, w.shape[1:-1], w.shape[0], params["groups"]):
        return _padded(conv_dgrad_p, x, w, space=space, **params)
    fprop = functools.partial(_fprop, tf32=params.pop("tf32"))
    return by_phases(fprop, x, swap_channels(w, 1), space, **params)


def _padded(op: Composite, x: Array, w: Array, *, groups: int, **params: Any) -> Array:
    return op(_in_vectors(x, groups), prepack(_in_vectors(w, 1)), groups=groups, **params)


def _wgrad(
    x: Array,
    cotangent: Array,
    *,
    kernel: Shape,
    groups: int,
    pieces: int,
    tf32: bool,
    **window: Any,
) -> Array:
    outputs, channels = cotangent.shape[-1], x.shape[-1] // groups
    if _wants_im2col(x, kernel, outputs, groups):
        cols = _im2col(x, kernel, **window)[0]
        flat = cotangent.reshape(*cols.shape[:2], outputs)
        found = _wgrad(cols, flat, kernel=(1,), pieces=pieces, tf32=tf32, **POINTWISE)
        return found.reshape(pieces, outputs, *kernel, channels)
    columns = channels * dim.product(kernel)
    most = _PARTIAL_SUMS // int(outputs * columns)
    tiles = groups * -(-int(outputs // groups) // _TILE) * -(-int(columns) // _TILE)
    enough, fewest = _SHORT_PIECES[not dtypes.is_half(x.dtype)]
    split = max(
        _split_k(cotangent, _MIN_ROWS, most, _MAX_DYNAMIC),
        _split_k(cotangent, fewest, enough // tiles, 1),
    )
    operands = _in_vectors(x, groups), _in_vectors(cotangent, groups)
    result = _in_pieces(*operands, split, pieces, kernel=kernel, groups=groups, tf32=tf32, **window)
    result = result.reshape(pieces, groups, result.shape[1] // groups, *result.shape[2:])
    result = result[:, :, : outputs // groups, ..., :channels]
    return result.reshape(pieces, outputs, *kernel, channels)


def _direct_wgrad(x: Array, cotangent: Array, *, pieces: int, **params: Any) -> Array:
    channels = int(x.shape[-1])
    most = _DIRECT_BLOCKS // -(-channels // _DIRECT_CHANNELS)
    split = _split_k(cotangent, _DIRECT_INPUTS // min(channels, _DIRECT_CHANNELS), most, most)
    return _in_pieces(x, cotangent, split, pieces, is_direct=True, **params)


def _split_k(cotangent: Array, min_rows: int, most: int, if_dynamic: int) -> int:
    """Into how many pieces to cut the rows, so that a wgrad of few elements fills the device."""
    rows = dim.product(cotangent.shape[:-1])
    return max(min(most, rows // min_rows if isinstance(rows, int) else if_dynamic), 1)


def _in_pieces(
    x: Array, cotangent: Array, split: int, pieces: int, *, is_direct: bool = False, **params: Any
) -> Array:
    """A wgrad of `pieces`. If that is one, it is the sum of `split`."""
    if pieces > 1:
        return conv_wgrad_p(x, cotangent, pieces=pieces, **params)
    total = conv_wgrad_p(x, cotangent, pieces=split, **params).sum(0, keepdims=True)
    taps, channels = int(dim.product(params["kernel"])), total.shape[-1]
    has_few_rows = dim.at_least(2 * _MIN_ROWS - 1, dim.product(cotangent.shape[:-1]))
    transposes = split == 1 and (is_direct or (has_few_rows and taps <= MAX_TAPS_LAST))
    # Fused with the transpose to the weight's own layout, other kernels would go across its rows.
    return total if transposes or 1 in (taps, channels) else stored(total)
