"""The state-space recurrence by Mamba-2's chunked algorithm, on tensor cores."""

from collections.abc import Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.kernels.recurrent import state_space_launches as launches
from legato.backends.cuda.kernels.recurrent.named_operands import launch
from legato.backends.cuda.kernels.recurrent.state_space_launches import Operands, float32
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.ir import dim, dtypes
from legato.ir.graph import Node, TensorType
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp

factors_p = KernelOp(name="ssd_factors")
sweep_p = KernelOp(name="ssd_sweep")
gradients_p = KernelOp(name="ssd_gradients")

# The tokens of a chunk, and the channels in a part of a head.
_SIDE = 64
# The elements of a channel's state that a warpgroup has registers for.
_MAX_STATE_DIM = 128
_COPIED = ("x", "dy", "b", "c", "factors", "before", "after")
_TILE_BYTES = _SIDE * tiles.ATOM_BYTES
# Those of `Factors`, and of two `Sums`.
_FACTOR_BYTES = 4 * _SIDE * 4
_SUMS_BYTES = 2 * (9 * _SIDE + 8) * 4
_FACTOR_WARPS = 8
# More stages hide no more latency.
_MAX_SWEEP_STAGES = 4
_MAX_GRADIENT_STAGES = 3
# A piece must repay a launch, and its block's reading of all the totals before it.
_MIN_PIECE_TOKENS = 512
_MAX_PIECES = 16
# More blocks for the gradients even out the work, and store more sums for B and C.
_GRADIENT_WAVES = 2


def serves(x: TensorType, a: TensorType, b: TensorType, c: TensorType, target: Target) -> bool:
    head_dim, state_dim = int(x.shape[4]), int(b.shape[3])
    fits = head_dim % 8 == 0 and state_dim % 8 == 0 and state_dim <= _MAX_STATE_DIM
    # The state is rounded to this dtype for its MMAs, and can outgrow fp16 while the outputs fit.
    is_bf16 = x.dtype == b.dtype == c.dtype == dtypes.bfloat16
    return fits and is_bf16 and dim.same(a.shape[2], 1) and target.has_cp_async


def _parts(head_dim: int) -> int:
    return -(-head_dim // _SIDE)


class _Prepared(NamedTuple):
    """Operands with one axis for the heads of all groups, and their sweep."""

    x: Array
    a: Array
    d: Array
    state: Array
    sweep: launches.Sweep


def _prepared(given: Operands, target: Target) -> _Prepared:
    (*tokens, groups, per_group, head_dim), count = given.x.shape, given.state.shape[0]
    heads, state_dim, slots = groups * per_group, given.b.shape[3], given.slots(_SIDE)
    a, d = given.a.reshape(heads), given.d.reshape(heads)
    operands = {"dt": given.dt.reshape(*tokens, heads), "a": a, "bounds": given.bounds}
    (factors,) = launch(factors_p, operands, [float32(slots, heads, 2, _SIDE)])
    blocks = dim.maximum(count * heads * _parts(int(head_dim)), 1)
    wanted = dim.minimum(dim.floordiv(target.sm_count, blocks), _MAX_PIECES)
    sweep = launches.Sweep(
        sweep_p,
        {"factors": factors, "bounds": given.bounds},
        given.pieces(wanted, _MIN_PIECE_TOKENS),
        (heads,),
        TensorType((slots, heads, head_dim, state_dim), given.x.dtype),
    )
    state = given.state.reshape(count, heads, head_dim, state_dim)
    return _Prepared(given.x.reshape(*tokens, heads, head_dim), a, d, state, sweep)


def forward(given: Operands, target: Target) -> Sequence[Array]:
    own = _prepared(given, target)
    return own.sweep.outputs(own.x, given.b, given.c, own.d, own.state)


def backward(of_y: Array, of_final: Array, given: Operands, target: Target) -> Sequence[Array]:
    x, a, d, state, sweep = _prepared(given, target)
    of_y, (batch, length, groups, state_dim) = of_y.reshape(x.shape), given.b.shape
    before, _ = sweep.chunk_states(x, given.b, state, False)
    after, of_state = sweep.chunk_states(of_y, given.c, of_final.reshape(state.shape), True)

    (slots, heads), parts = before.shape[:2], _parts(int(x.shape[3]))
    wanted = _GRADIENT_WAVES * target.sm_count
    splits = launches.splits(slots * groups, wanted, int(heads // groups) * parts)
    operands = {"x": x, "dy": of_y, "b": given.b, "c": given.c, "a": a, "d": d}
    by_split = float32(batch, length, groups, splits, state_dim)
    by_token, by_slot = float32(batch, length, heads, parts), float32(slots, heads, parts, 2)
    of_x, of_dt, of_b, of_c, of_a_and_d = launch(
        gradients_p,
        {**operands, "before": before, "after": after, **sweep.common},
        [x._type, by_token, by_split, by_split, by_slot],
    )
    of_a, of_d = of_a_and_d.sum((0, 2)).mT
    return [of_x, of_dt.sum(3), of_a, of_b.sum(3), of_c.sum(3), of_d, of_state]


def accept(node: Node, target: Target) -> Template:
    return launches.template(node, {}, _COPIED)


def factors_spec(io: Io, target: Target) -> KernelSpec:
    shape = io.call.result.shape
    launches.declare_operands(io, _SIDE, {})
    io.constants(HEADS=shape[1], WARPS=_FACTOR_WARPS)
    io.output(0, shape, 2)
    blocks = shape[0] * dim.ceildiv(shape[1], _FACTOR_WARPS)
    return io.spec(factors_p.name, blocks, 32 * _FACTOR_WARPS, header="recurrent/ssd_factors.cuh")


def _declare_heads(io: Io) -> int:
    """Gives the bytes of a tile of B."""
    shapes = launches.shapes_of(io)
    (heads, head_dim), (groups, state_dim) = shapes["x"][2:], shapes["b"][2:]
    atoms = _parts(int(state_dim))
    launches.declare_operands(io, _SIDE, {"state": 2, "totals": 2})
    io.constants(HEADS=heads, HEADS_PER_GROUP=heads // groups, HEAD_DIM=head_dim)
    io.constants(STATE_DIM=state_dim, WIDE=atoms * _SIDE)
    return atoms * _TILE_BYTES


class _Ring(NamedTuple):
    stage_bytes: int
    max_stages: int
    #: The shared memory beside it.
    other_bytes: int


def _spec(io: Io, target: Target, blocks: dim.Size, warpgroups: int, ring: _Ring) -> KernelSpec:
    stages = min((target.smem_per_block - ring.other_bytes) // ring.stage_bytes, ring.max_stages)
    io.constants(STAGES=stages)
    header = f"recurrent/{io.call.template.name}.cuh"
    mma = tiles.choose_mma(io.call.operands[0].dtype, target)
    shared_bytes = ring.other_bytes + stages * ring.stage_bytes
    return tiles.spec(
        io, header, mma, blocks, warpgroups, shared_bytes=shared_bytes, min_blocks_per_sm=1
    )


def sweep_spec(io: Io, target: Target) -> KernelSpec:
    stage_bytes = _TILE_BYTES + 2 * _declare_heads(io) + _FACTOR_BYTES
    heads, head_dim = io.call.operands[0].shape[2:]
    blocks = launches.declare_sweep(io, 8, 2) * heads * _parts(int(head_dim))
    return _spec(io, target, blocks, 3, _Ring(stage_bytes, _MAX_SWEEP_STAGES, 2 * _TILE_BYTES))


def gradients_spec(io: Io, target: Target) -> KernelSpec:
    wide_bytes, results = _declare_heads(io), io.call.results
    for number, width in enumerate((8, 1, 2, 2, 2)):
        io.output(number, results[number].shape, width)
    slots, (groups, splits) = results[4].shape[0], results[2].shape[2:4]
    io.sizes(splits=splits)
    stage_bytes = 2 * (_TILE_BYTES + wide_bytes) + _FACTOR_BYTES
    other_bytes = 2 * wide_bytes + _TILE_BYTES + _SUMS_BYTES
    blocks = slots * groups * splits
    return _spec(io, target, blocks, 2, _Ring(stage_bytes, _MAX_GRADIENT_STAGES, other_bytes))
