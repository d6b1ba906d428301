"""The state-space recurrence as Mamba's selective scan: token by token, by FMA."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.recurrent import state_space_launches as launches
from legato.backends.cuda.kernels.recurrent.named_operands import launch
from legato.backends.cuda.kernels.recurrent.state_space_launches import Operands, float32
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.graph import Node
from legato.ops.core.array import Array
from legato.ops.core.conversion import widen
from legato.ops.core.definition import KernelOp

sweep_p = KernelOp(name="selective_sweep")
gradients_p = KernelOp(name="selective_gradients")

#: The elements of a channel's state that a sweep's warps have registers for.
MAX_STATE_DIM = 256
_CHUNK = 32
_GRADIENT_WARPS = 4
# With this much shared memory three blocks of a sweep share an SM, and any card has room for one.
_SWEEP_BYTES = 64 << 10
# Pieces compute each decay twice. So they pay only if no more than one SM in so many has a block.
_IDLE_FACTOR = 2
_PIECES_PER_SM = 4
_MIN_PIECE_TOKENS = 128
_MAX_PIECES = 32
# More blocks for the gradients even out the work, and store more sums for B and C.
_GRADIENT_BLOCKS_PER_SM = 12


class _Layout(NamedTuple):
    """The warps of a sweep's block."""

    warps: int
    movers: int
    blocks_per_sm: int


# A block with an SM to itself needs many warps to hide latency. Otherwise fewer share the state of
# a channel, and have fewer terms to add up.
_FEW_BLOCKS = _Layout(4, 8, 1)
_SMALL_STATE = _Layout(2, 4, 4)
_LARGE_STATE = _Layout(4, 4, 1)
_MAX_SMALL_STATE_DIM = 16


def _tiles(channels: dim.Size) -> int:
    return -(-int(channels) // 32)


def _gradient_bytes(state_dim: int, warps: int) -> int:
    """Those of `Shared`."""
    padded = -(-state_dim // (4 * warps)) * 4 * warps
    return 4 * _CHUNK * (8 * warps + 32 * (3 + 2 * warps) + 2 * padded)


def gradient_warps(state_dim: int, target: Target) -> int:
    """Or 0, if the sums for B and C do not fit."""
    choices = (_GRADIENT_WARPS, _GRADIENT_WARPS // 2)
    return next((n for n in choices if _gradient_bytes(state_dim, n) <= target.smem_per_block), 0)


def _prepared(given: Operands, target: Target) -> tuple[Array, Array, launches.Sweep]:
    """x and the state with one axis for the channels of a group, and their sweep."""
    count, groups, heads, head_dim, state_dim = given.state.shape
    channels = heads * head_dim
    blocks = dim.maximum(count * groups * _tiles(channels), 1)
    is_idle = dim.minimum(dim.floordiv(target.sm_count, _IDLE_FACTOR * blocks), 1)
    wanted = dim.minimum(dim.floordiv(_PIECES_PER_SM * target.sm_count, blocks), _MAX_PIECES)
    sweep = launches.Sweep(
        sweep_p,
        {"dt": given.dt, "a": given.a, "bounds": given.bounds},
        given.pieces(is_idle * wanted, _MIN_PIECE_TOKENS),
        (groups, channels),
        float32(given.slots(_CHUNK), groups, state_dim, channels),
    )
    x = given.x.reshape(*given.x.shape[:3], channels)
    return x, given.state.reshape(count, groups, channels, state_dim), sweep


def forward(given: Operands, target: Target) -> Sequence[Array]:
    x, state, sweep = _prepared(given, target)
    return sweep.outputs(x, given.b, given.c, given.d, state)


def backward(of_y: Array, of_final: Array, given: Operands, target: Target) -> Sequence[Array]:
    x, state, sweep = _prepared(given, target)
    cotangent = of_y.reshape(x.shape)
    before, _ = sweep.chunk_states(x, given.b, state, False)
    after, of_state = sweep.chunk_states(cotangent, given.c, of_final.reshape(state.shape), True)

    slots, groups, state_dim, channels = before.shape
    wanted = _GRADIENT_BLOCKS_PER_SM * target.sm_count
    splits = launches.splits(slots * groups, wanted, _tiles(channels))
    is_shared = dim.same(given.a.shape[2], 1)
    terms = gradient_warps(int(state_dim), target) if is_shared else state_dim
    operands = {"x": x, "dy": cotangent, "b": given.b, "c": given.c, "d": given.d}
    by_split = float32(*x.shape[:3], splits, state_dim)
    of_x, of_dt, of_b, of_c, of_a = launch(
        gradients_p,
        {**operands, "before": before, "after": after, **sweep.common},
        [x._type, float32(*x.shape), by_split, by_split, float32(slots, groups, terms, channels)],
    )
    of_a = of_a.sum(0).reshape(groups, terms, *given.x.shape[3:]).sum(3).mT
    of_a = of_a.sum(2) if is_shared else of_a
    of_d = (widen(of_y) * widen(given.x)).sum((0, 1)).sum(2)
    of_dt = of_dt.reshape(given.x.shape).sum(4)
    return [of_x, of_dt, of_a, of_b.sum(3), of_c.sum(3), of_d, of_state]


def accept(node: Node, target: Target) -> Template:
    types = dict(zip(node.params["names"], (x.type for x in node.inputs), strict=True))
    channels, heads = int(types["x"].shape[3]), int(types["dt"].shape[3])
    readers = _tiles(channels) if node.op is sweep_p else 1
    return launches.template(node, {"dt": channels // heads, "b": readers, "c": readers})


def _declare_channels(io: Io, unwidened: Sequence[str] = ()) -> int:
    """Gives the elements in a vector of the state."""
    shapes = launches.shapes_of(io)
    (groups, channels), state_dim = shapes["x"][2:], shapes["b"][3]
    vec = math.gcd(int(state_dim), 4)
    launches.declare_operands(
        io, _CHUNK, dict.fromkeys(("b", "c", "state", "totals"), vec), unwidened
    )
    io.constants(GROUPS=groups, CHANNELS=channels, HEAD_DIM=channels // shapes["dt"][3])
    io.constants(STATE_DIM=state_dim, VEC=vec, SHARED_DECAY=dim.same(shapes["a"][2], 1))
    io.constants(PRECISE=not dtypes.is_half(io.call.operands[0].dtype))
    return vec


def _sweep_spec(io: Io, target: Target, layout: _Layout) -> KernelSpec:
    shapes = launches.shapes_of(io)
    pieces = launches.declare_sweep(io, 1, _declare_channels(io, ("x", "b", "c")))
    types = dict(zip(shapes, io.call.operands, strict=True))
    for name in ("x", "b", "c"):
        io.widening(name, types.get(name, types["b"]).dtype)
    warps, each = layout.warps, -(-int(shapes["b"][3]) // (4 * layout.warps)) * 4
    # A token's floats in `Buffer`.
    floats = 64 + warps * each + ("c" in shapes) * (warps * each + 32 * (warps + 1))
    step = next(n for n in (_CHUNK, _CHUNK // 2, _CHUNK // 4) if 8 * n * floats <= _SWEEP_BYTES)
    io.constants(WARPS=warps, MOVERS=layout.movers, EACH=each, STEP=step)
    blocks = pieces * shapes["x"][2] * _tiles(shapes["x"][3])
    # Blocks that PDL starts early crowd onto the first SMs that are free, as far as there is room.
    # So each asks for so much shared memory that no SM has room for more than its share.
    waves = 1 if layout is _FEW_BLOCKS else dim.bounds(dim.ceildiv(blocks, target.sm_count))[1]
    room = (target.smem_per_block // (int(waves) + 1) // 1024 + 1) * 1024 if 0 < waves < 4 else 0
    return io.spec(
        sweep_p.name,
        blocks,
        32 * (warps + layout.movers),
        header="recurrent/selective_sweep.cuh",
        shared_bytes=max(8 * step * floats, room),
        min_blocks_per_sm=layout.blocks_per_sm,
    )


def sweep_specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    if "state" in launches.shapes_of(Io(job)):  # Totals are there to fill the SMs.
        spec = _sweep_spec(Io(job), target, _FEW_BLOCKS)
        spec.conditions.append(target.sm_count - spec.blocks)
        yield spec
    is_small = dim.at_least(_MAX_SMALL_STATE_DIM, launches.shapes_of(Io(job))["b"][3])
    yield _sweep_spec(Io(job), target, _SMALL_STATE if is_small else _LARGE_STATE)


def gradients_spec(io: Io, target: Target) -> KernelSpec:
    _declare_channels(io)
    for number, result in enumerate(io.call.results):
        io.output(number, result.shape)
    groups, splits, state_dim = io.call.results[2].shape[2:]
    warps = gradient_warps(int(state_dim), target)
    io.constants(WARPS=warps)
    io.sizes(splits=splits)
    return io.spec(
        gradients_p.name,
        io.call.results[4].shape[0] * groups * splits,
        32 * warps,
        header="recurrent/selective_gradients.cuh",
        shared_bytes=_gradient_bytes(int(state_dim), warps),
        min_blocks_per_sm=3,
    )
