"""When the tensor-core templates serve an attention or its gradient, and with what tiles."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import Draft, shared_limit
from legato.backends.cuda.kernels import sight, tiles
from legato.compiler.backend import Template
from legato.compiler.costs import estimate
from legato.ir import dim, dtypes
from legato.ir.graph import Node, Params, TensorType
from legato.ops.graphs import types_of

_LARGEST_HEAD = 256
# The channels of the keys' and the values' gradients that a block has registers for.
_KEY_CHANNELS = 128
_SUMMARY_BYTES = 16
TUNE: dict[str, tuple[int, ...]] = {}


class _Tiling(NamedTuple):
    groups: int
    #: The rows of the other side that a block meets at a time, and how many such tiles it holds.
    tile: int
    stages: int
    resident: int
    shared_bytes: int


def _padded(x: TensorType) -> int:
    return -(-int(x.shape[3]) // 64) * 64


def _part(wide: int, of_keys: bool) -> int:
    return math.gcd(wide, _KEY_CHANNELS) if of_keys else wide


def _first_to_fit(tilings: Iterable[_Tiling], arch: int) -> _Tiling | None:
    return next((t for t in tilings if t.shared_bytes <= shared_limit(arch)), None)


def _forward_tiling(operands: Sequence[TensorType], params: Params, arch: int) -> _Tiling | None:
    q, _, v = operands[:3]
    depth, values = _padded(q), _padded(v)

    def tiling(groups: int, tile: int, stages: int = 2, resident: int = 1) -> _Tiling:
        held = 2 * (groups * tiles.GROUP_ROWS * depth + stages * tile * (depth + values))
        return _Tiling(
            groups, tile, stages, resident, max(held, tiles.staging_bytes(groups, values))
        )

    if "f" in TUNE:
        return tiling(*TUNE["f"])
    masked = 3 not in params.get("absent", ())
    tile = 64 if masked or values > 128 else 128
    few = estimate(q.size // q.shape[3]) < 128 * tiles.PROCESSORS or dim.at_least(64, q.shape[2])
    wanted = [] if few else [tiling(2, tile)]
    return _first_to_fit([*wanted, tiling(1, tile), tiling(1, 64), tiling(1, 32)], arch)


def _gradient_tiling(operands: Sequence[TensorType], params: Params, arch: int) -> _Tiling | None:
    wide = max(_padded(operands[0]), _padded(operands[2]))
    part = _part(wide, params["of"] == "keys")

    def tiling(groups: int, tile: int, resident: int = 1) -> _Tiling:
        held = 4 * wide * (groups * tiles.GROUP_ROWS + 2 * tile) + 2 * tile * _SUMMARY_BYTES
        return _Tiling(groups, tile, 2, resident, max(held, tiles.staging_bytes(groups, part)))

    if params["of"] in TUNE:
        return tiling(*TUNE[params["of"]])
    return _first_to_fit([tiling(1, 64), tiling(1, 32)], arch)


def accept(node: Node, arch: int) -> Template | None:
    q, _, v, *rest = operands = types_of(node.inputs)
    sizes = (q.shape[3], v.shape[3])
    if arch < tiles.OLDEST_ARCH or not dtypes.is_half(q.dtype) or node.params.get("of") == "scores":
        return None
    if not all(isinstance(n, int) and 0 < n <= _LARGEST_HEAD and n % 8 == 0 for n in sizes):
        return None
    reuse = (1, 1, 1, *(max(estimate(q.size) / max(estimate(x.size), 1), 1) for x in rest))
    if "of" not in node.params:
        fits = _forward_tiling(operands, node.params, arch)
        return fits and Template("attention", reuse, copied=(0, 1, 2))
    fits = _gradient_tiling(operands, node.params, arch)
    return fits and Template("attention_gradient", reuse, copied=(0, 1, 2, len(operands) - 4))


def _draft(io: Io, arch: int, tiling: _Tiling, parts: int, **copied: int) -> Draft:
    """A block for each tile of the first result's rows, and each of `parts`."""
    name, (q, _, v, *_) = io.call.template.name, io.call.operands
    sight.declare(io)
    io.constants(TILE=tiling.tile, STAGES=tiling.stages, DEPTH=q.shape[3], VALUES=v.shape[3])
    for functor, operand in {"q": 0, "k": 1, "v": 2, **copied}.items():
        io.address(functor, operand)
        pitch = f"{functor}(0, 0, 1, 0) - {functor}(0, 0, 0, 0)"
        io.line(f"LG_FN idx {functor}_pitch() const {{ return {pitch}; }}")
    for number, result in enumerate(io.call.results):
        shape = (result.shape[0] * result.shape[1], *result.shape[2:])
        if result.ndim == 4:
            tiles.output(io, number, shape, 8)
        else:
            io.output(number, shape)
    batch, heads, rows, _ = io.call.results[0].shape
    blocks = batch * heads * dim.ceildiv(rows, tiling.groups * tiles.GROUP_ROWS) * parts
    # Two products forward, three for the queries and four for the keys, of the pairs that are seen.
    products = {None: 2, "queries": 3, "keys": 4}[dict(io.call.params).get("of")]
    pairs = dim.product(q.shape[:3]) * v.shape[2] // (1 + dict(io.call.params)["causal"])
    return tiles.draft(
        io,
        name,
        ["sight", name],
        tiles.unit(q.dtype, arch),
        blocks,
        tiling.groups,
        shared_bytes=tiling.shared_bytes,
        resident=tiling.resident,
        flops=products * pairs * (q.shape[3] + v.shape[3]),
    )


def draft_forward(io: Io, arch: int) -> Draft:
    tiling = _forward_tiling(io.call.operands, dict(io.call.params), arch)
    assert tiling is not None
    io.constants(KEEPS_SUMS=len(io.call.results) > 1)
    return _draft(io, arch, tiling, 1)


def draft_gradient(io: Io, arch: int) -> Draft:
    operands, params = io.call.operands, dict(io.call.params)
    tiling = _gradient_tiling(operands, params, arch)
    assert tiling is not None
    wide, of_keys = max(_padded(operands[0]), _padded(operands[2])), params["of"] == "keys"
    io.constants(OF_KEYS=of_keys, WIDE=wide, PART=_part(wide, of_keys))
    cotangent = len(operands) - 4
    for number, name in enumerate(("peak", "log_total", "mean"), cotangent + 1):
        io.load(f"load_{name}", number, operands[number].shape)
    return _draft(io, arch, tiling, wide // _part(wide, of_keys), cotangent=cotangent)
