"""Hopper's fused kernels for the gated delta rule: one launch forward, and two backward."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.kernels.recurrent.delta_chunks import (
    FACTOR_BYTES,
    FACTORS,
    NEEDS,
    TILE_BYTES,
    has_tiles,
)
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.loops.index import iterate, stride
from legato.ops.core.apply import apply_many, with_absent
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.core.tracing import types_of
from legato.ops.nn.recurrent.gated_delta import NORM_EPS, Aligned, chunk_length, pull_back
from legato.ops.nn.recurrent.gated_delta_chunked import CHUNK, PART

NAME = "delta_fused"
#: From `_SWEEPS_OPERANDS`: U, the states, their cotangents, that of the first state, the factors.
sweeps_p = KernelOp(name="delta_fused_sweeps")
#: From `_GRADIENTS_OPERANDS`: the gradients of q and k for each group of value heads, then those of
#: v, g and beta.
gradients_p = KernelOp(name="delta_fused_gradients")

_RULE_OPERANDS = ("q", "k", "v", "g", "beta", "state", "bounds")
_SWEEPS_OPERANDS = (*_RULE_OPERANDS[:-1], "cotangent", "of_final", "bounds")
_GRADIENTS_OPERANDS = ("q", "k", "v", "cotangent", "u", "y", "states", "later", "factors")
_TOKENS = ("q", "k", "v", "cotangent", "u", "y")
# As in `delta_factors.cuh` and `delta_inverse.cuh`.
_ALL_FACTORS = FACTORS + 3
_DIAGONAL_BYTES = CHUNK * 16 * 4
# The value heads whose gradients a block sums. More would save little, and leave SMs idle.
_MAX_SHARERS = 4
TMA = True


class _Roles(NamedTuple):
    """The warpgroups of a block, and the lengths of the rings between them."""

    consumers: int
    producers: int
    stages: int
    lead: int
    value_stages: int
    #: A chunk's time, in hundredths of that with two consumers.
    cost: int

    def shared_bytes(self, atoms: int) -> int:
        key_stages = self.stages + self.lead
        count = 2 * atoms * key_stages + 2 * self.stages + self.consumers * self.value_stages
        factors = ((self.stages + self.producers) * _ALL_FACTORS + 2 * self.producers) * CHUNK * 4
        barriers = 8 * (key_stages + 2 * self.stages)
        return count * TILE_BYTES + self.producers * _DIAGONAL_BYTES + factors + barriers


_TWO_CONSUMERS = _Roles(2, 1, 3, 1, 2, 100)
# Each part of the value channels prepares the chunks again, but a head gets more SMs.
_ONE_CONSUMER = _Roles(1, 2, 3, 1, 3, 60)


def _serves(q: TensorType, v: TensorType, target: Target) -> bool:
    fixed = all(isinstance(x.shape[2], int) for x in (q, v))
    return target.has_wgmma and fixed and has_tiles(q, [v.shape[3]], target)


def _atoms(q: TensorType) -> int:
    return -(-int(q.shape[3]) // CHUNK)


def accept(node: Node, target: Target) -> Template | str:
    q, _, v, *_ = types_of(node.inputs)
    if not _serves(q, v, target):
        return f"needs sm_90, {NEEDS}"
    # A block reads its part of the first state before it writes that of the last.
    return Template(NAME, (1,) * len(node.inputs), (0, 1, 2, 3, 4), in_place=((5, 1),))


def accept_sweeps(node: Node, target: Target) -> Template:
    copied = tuple(n for n, name in enumerate(_SWEEPS_OPERANDS) if name in (*_TOKENS, "g", "beta"))
    return Template(sweeps_p.name, (1,) * len(node.inputs), copied)


def accept_gradients(node: Node, target: Target) -> Template:
    return Template(gradients_p.name, (1,) * len(node.inputs), tuple(range(len(node.inputs))))


def decompose_backward(node: Node, target: Target) -> Decomposition | None:
    absent, scale = node.params.get("absent", ()), node.params["scale"]
    q, _, v = with_absent(types_of(node.inputs), absent)[2:5]
    if not _serves(q, v, target) or chunk_length(q.shape[1]) != CHUNK:
        return None
    launches = functools.partial(_backward_launches, scale=scale)
    l2norm = node.params["l2norm"]
    return Decomposition(lambda *xs: pull_back(launches, *with_absent(xs, absent), l2norm=l2norm))


def _backward_launches(
    own: Aligned, state: Array, cotangent: Array, of_final: Array, *, scale: float
) -> list[Array]:
    q, k, v, g, beta = own.tokens
    batch, length, heads, value_dim = v.shape
    chunks = batch, heads, dim.ceildiv(length, CHUNK)
    parts = dim.ceildiv(value_dim, PART), PART * CHUNK * _atoms(q._type)
    swept = v._type, TensorType((*chunks, *parts), q.dtype)
    results = *swept, *swept, state._type, TensorType((*chunks, FACTORS, CHUNK), dtypes.float32)
    bounds = [] if own.bounds is None else [own.bounds * CHUNK]
    u, states, y, later, of_state, factors = apply_many(
        sweeps_p,
        [*own.tokens, state, cotangent, of_final, *bounds],
        {"scale": scale, "l2norm": False, "results": results},
    )

    sharers = max(n for n in range(1, _MAX_SHARERS + 1) if int(heads // q.shape[2]) % n == 0)
    of_qk = batch, length, heads // sharers, q.shape[3]
    shapes = of_qk, of_qk, v.shape, g.shape, beta.shape
    gradients = apply_many(
        gradients_p,
        [q, k, v, cotangent, u, y, states, later, factors],
        {"scale": scale, "results": tuple(TensorType(x, dtypes.float32) for x in shapes)},
    )
    return [*gradients, of_state]


def _declare(io: Io, names: Sequence[str], widths: Sequence[int]) -> None:
    """What the kernels share. `widths` are those of the results."""
    q, _, v, *_ = io.call.operands
    for number, (x, name) in enumerate(zip(io.call.operands, names, strict=False)):
        if number in io.call.template.copied:
            io.address(name, number, row_axis=1 if name in _TOKENS else None)
        else:
            io.load(f"load_{name}", number, x.shape)
    for number, (result, width) in enumerate(zip(io.call.results, widths, strict=True)):
        io.output(number, result.shape, width)
    io.constants(KEY_DIM=q.shape[3], WIDE=CHUNK * _atoms(q), VALUE_DIM=v.shape[3])
    io.constants(VALUE_HEADS=v.shape[2], HEADS_PER_KEY=v.shape[2] // q.shape[2])
    io.sizes(tokens=q.shape[1])
    io.scalar("scale", dict(io.call.params)["scale"])


def _has_strides(io: Io, number: int) -> bool:
    position, shape = io.call.loads[number].position, io.call.operands[number].shape
    steps = [stride(position, variable) for variable in iterate(shape, "i")[0]]
    return all(step is not None and dim.at_least(step, 0) for step in steps)


def _is_packed(io: Io) -> bool:
    return dtypes.kind(io.call.operands[-1].dtype) == "int"


def _blocks(io: Io, roles: _Roles) -> Size:
    sequences, heads, _, value_dim = io.call.operands[5].shape
    ways = 1 if io.call.template.name == NAME else 2
    return ways * sequences * heads * dim.ceildiv(value_dim, roles.consumers * PART)


def _spec(io: Io, roles: _Roles) -> KernelSpec:
    call, q = io.call, io.call.operands[0]
    both_ways = call.template.name != NAME
    names = _SWEEPS_OPERANDS if both_ways else _RULE_OPERANDS
    _declare(io, names, (8, 2, 8, 2, 1, 2) if both_ways else (8, 1))
    is_packed = _is_packed(io)
    # TMA would copy the next sequence's first keys, and a NaN among those would spoil this state.
    tma = TMA and (both_ways or not is_packed) and _has_strides(io, 0) and _has_strides(io, 1)
    for number, name in enumerate("qk" * tma):
        io.tensor_map(f"copy_{name}", number, (CHUNK, 1, CHUNK))
    io.constants(BOTH_WAYS=both_ways, PACKED=is_packed, TMA=tma, L2NORM=dict(call.params)["l2norm"])
    io.constants(CONSUMERS=roles.consumers, PRODUCERS=roles.producers)
    io.constants(STAGES=roles.stages, LEAD=roles.lead, VALUE_STAGES=roles.value_stages)
    io.scalar("eps", NORM_EPS)
    io.line(f"typedef Wgmma<{dtype_tag(q.dtype)}> Mma;")
    spec = io.spec(
        NAME,
        _blocks(io, roles),
        (roles.consumers + roles.producers) * tiles.WARPGROUP_THREADS,
        header="recurrent/delta_fused.cuh",
        shared_bytes=roles.shared_bytes(_atoms(q)),
        min_blocks_per_sm=1,
    )
    spec.name = call.template.name
    return spec


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    io = Io(job)
    # Packed sequences may differ in length, and the longest then sets the time.
    if not (_is_packed(io) or dim.at_least(PART, io.call.operands[2].shape[3])):
        two, one = (
            dim.ceildiv(_blocks(io, roles), target.sm_count) * roles.cost
            for roles in (_TWO_CONSUMERS, _ONE_CONSUMER)
        )
        spec = _spec(io, _TWO_CONSUMERS)
        spec.conditions.append(one - two)
        yield spec
    yield _spec(Io(job), _ONE_CONSUMER)


def gradients_specs(job: Job, target: Target) -> list[KernelSpec]:
    io = Io(job)
    _declare(io, _GRADIENTS_OPERANDS, (4, 4, 8, 1, 1))
    (batch, heads, chunks, *_), groups = io.call.operands[-1].shape, io.call.results[0].shape[2]
    items, atoms = batch * chunks * groups, _atoms(io.call.operands[0])
    # Small heads need few enough registers and tiles for two blocks on an SM, which then overlap.
    stages, blocks = atoms, dim.minimum(items, 2 // atoms * target.sm_count)
    io.constants(SHARERS=heads // groups, STAGES=stages)
    io.sizes(chunks=chunks, items=items, blocks=blocks)
    # The stages, the queries and keys, and three matrices.
    count = stages * (4 + 2 * atoms) + 2 * atoms + 3
    gate_sums = 4 * ((2 * atoms + 1) * CHUNK + 4 * atoms)
    shared_bytes = count * TILE_BYTES + (stages + 1) * FACTOR_BYTES + gate_sums
    header = "recurrent/delta_fused_bwd.cuh"
    return [tiles.spec(io, header, "Wgmma", blocks, atoms, shared_bytes=shared_bytes)]
