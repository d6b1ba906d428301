"""When FlashAttention serves an attention or its gradient, and with what tiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.attention import mask
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.cost_model import estimate
from legato.ir import dim, dtypes
from legato.ir.graph import Node, Params, TensorType
from legato.ops.core.apply import operands_by_name
from legato.ops.core.tracing import types_of
from legato.ops.nn.attention import attention_p

MAX_HEAD = 256
# The channels of the keys' and the values' gradients that a block has registers for.
_KEY_CHANNELS = 128
# With the largest tile an SM has memory for this many blocks, and just registers for them.
_MAX_BLOCKS_PER_SM = 3
# From this many queries, in a head and for each SM, blocks of two warpgroups still fill the device.
_MANY_IN_HEAD, _MANY_PER_SM = 512, 248
_SUMMARY_BYTES = 16
# After q, k, v, the mask and the length, a gradient takes the cotangent and then these.
_SUMMARIES = ("row_max", "log_sum", "mean")
# The GEMMs of each pair of a query and a key: forward, and for each gradient.
_GEMMS = {None: 2, "queries": 3, "keys": 4}


class _Tiling(NamedTuple):
    #: The rows of the other side that a block meets at a time.
    tile: int
    shared_bytes: int
    #: For a gradient, the channels of the tiles, and those of the result that one block computes.
    wide: int = 1
    part: int = 1
    #: Forward, the warpgroups in a block, and the tiles that it holds at once.
    warpgroups: int = 1
    stages: int = 2


def _tiling(operands: Sequence[TensorType], params: Params, target: Target) -> _Tiling | None:
    """The largest that fits."""
    head_dim, value_dim = (-(-int(operands[n].shape[3]) // 64) * 64 for n in (0, 2))
    wide, rows = max(head_dim, value_dim), tiles.WARPGROUP_ROWS

    def forward(tile: int, warpgroups: int = 1, stages: int = 2) -> _Tiling:
        held = 2 * (warpgroups * rows * head_dim + stages * tile * (head_dim + value_dim))
        return _Tiling(
            tile,
            max(held, tiles.staging_bytes(warpgroups, value_dim)),
            warpgroups=warpgroups,
            stages=stages,
        )

    def gradient(tile: int) -> _Tiling:
        held = 4 * wide * (rows + 2 * tile) + 2 * tile * _SUMMARY_BYTES
        part = math.gcd(wide, _KEY_CHANNELS) if params["of"] == "keys" else wide
        return _Tiling(tile, held, wide, part)

    choices = list(map(gradient if "of" in params else forward, (64, 32)))
    # A mask's values take the registers that a larger tile would.
    has_mask = operands_by_name(attention_p, operands, params).get("mask") is not None
    if target.has_wgmma and "of" not in params and not has_mask:
        batch, heads, queries, _ = operands[0].shape
        fills = estimate(batch * heads * queries) >= _MANY_PER_SM * target.sm_count
        if wide == 64:
            choices.insert(0, forward(128))
        elif wide == 128 and estimate(queries) >= _MANY_IN_HEAD and fills:
            choices.insert(0, forward(128, warpgroups=2, stages=3))
    return next((t for t in choices if t.shared_bytes <= target.smem_per_block), None)


def accept(node: Node, target: Target) -> Template | str:
    q, _, v, *rest = operands = types_of(node.inputs)
    sizes = (q.shape[3], v.shape[3])
    if not (target.has_cp_async and dtypes.is_half(q.dtype)):
        return "needs fp16 or bf16, and sm_80"
    if node.params.get("of") == "scores":
        return "gives no gradient for a mask"
    if not all(isinstance(n, int) and 0 < n <= MAX_HEAD and n % 8 == 0 for n in sizes):
        return f"needs fixed head sizes that are multiples of 8, up to {MAX_HEAD}"
    if not _tiling(operands, node.params, target):
        return "has no tile that fits the shared memory"
    reuse = (1, 1, 1, *(max(estimate(q.size) / max(estimate(x.size), 1), 1) for x in rest))
    if "of" not in node.params:
        return Template("attention", reuse, copied=(0, 1, 2))
    cotangent = len(operands) - len(_SUMMARIES) - 1
    return Template("attention_gradient", reuse, copied=(0, 1, 2, cotangent))


def spec(io: Io, target: Target) -> KernelSpec:
    call, params = io.call, dict(io.call.params)
    (q, _, v, *_), of = call.operands, params.get("of")
    tiling = _tiling(call.operands, params, target)
    assert tiling is not None
    mask.declare(io)
    io.constants(TILE=tiling.tile, HEAD_DIM=q.shape[3], VALUE_DIM=v.shape[3])
    if of:
        io.constants(OF_KEYS=of == "keys", WIDE=tiling.wide, PART=tiling.part)
        for number, name in enumerate(_SUMMARIES, len(call.operands) - len(_SUMMARIES)):
            io.load(f"load_{name}", number, q.shape[:3])
    else:
        io.constants(STAGES=tiling.stages, STORES_LSE=len(call.results) > 1)
    for name, operand in zip(("q", "k", "v", "cotangent"), call.template.copied, strict=False):
        io.address(name, operand, row_axis=2)
    for number, result in enumerate(call.results):
        shape = (result.shape[0] * result.shape[1], *result.shape[2:])
        if result.ndim == 4:
            tiles.output(io, number, shape, 8)
        else:
            io.output(number, shape)

    batch, heads, rows, _ = call.results[0].shape
    pairs = dim.product(q.shape[:3]) * v.shape[2] // (1 + params["causal"])
    return tiles.spec(
        io,
        "attention/flash_bwd.cuh" if of else "attention/flash_fwd.cuh",
        tiles.choose_mma(q.dtype, target),
        blocks=batch
        * heads
        * dim.ceildiv(rows, tiling.warpgroups * tiles.WARPGROUP_ROWS)
        * (tiling.wide // tiling.part),
        warpgroups=tiling.warpgroups,
        shared_bytes=tiling.shared_bytes,
        min_blocks_per_sm=_MAX_BLOCKS_PER_SM if (tiling.tile, tiling.warpgroups) == (128, 1) else 1,
        flops=_GEMMS[of] * pairs * (q.shape[3] + v.shape[3]),
    )
