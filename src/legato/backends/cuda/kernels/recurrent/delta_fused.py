"""Hopper's templates for the gated delta rule: their warpgroups, shared memory and launch sizes.

Each op's parameter `names` says what its operands are. `delta_launches.py` applies them.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.kernels.recurrent.delta_chunks import FACTOR_BYTES, FACTORS, TILE_BYTES
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.loops.index import iterate, stride
from legato.ops.core.definition import KernelOp
from legato.ops.nn.recurrent.gated_delta import NORM_EPS
from legato.ops.nn.recurrent.gated_delta_chunked import CHUNK, PART

#: Each chunk's inverse and scores, its factors, and with `l2norm` the unit queries and keys.
wy_p = KernelOp(name="delta_wy")
#: The outputs and the last state. It reads the results of `wy_p` at the sizes where they have any.
forward_p = KernelOp(name="delta_fused")
#: U, the states, their two cotangents, that of the first state, and the factors.
sweeps_p = KernelOp(name="delta_fused_sweeps")
#: Those of q and k for each group of value heads, and those of v, g and beta.
gradients_p = KernelOp(name="delta_fused_gradients")

_TOKENS = ("q", "k", "v", "unit_q", "unit_k", "cotangent", "u", "y")
_LOADED = ("state", "of_final", "bounds")
# As in `delta_factors.cuh` and `delta_inverse.cuh`.
_ALL_FACTOR_BYTES = (FACTORS + 3) * CHUNK * 4
_DIAGONAL_BYTES = CHUNK * 16 * 4


class _Roles(NamedTuple):
    """The warpgroups of a block, and the lengths of the rings between them."""

    consumers: int
    producers: int
    stages: int
    lead: int
    value_stages: int
    prepared: bool = False

    def shared_bytes(self, atoms: int) -> int:
        key_stages = self.stages + self.lead
        matrix_stages = key_stages if self.prepared else self.stages
        count = 2 * atoms * key_stages + 2 * matrix_stages + self.consumers * self.value_stages
        scratch = self.producers * (_DIAGONAL_BYTES + 2 * CHUNK * 4)
        factors = (self.stages + self.producers) * _ALL_FACTOR_BYTES
        return count * TILE_BYTES + scratch + factors + 8 * (key_stages + 2 * self.stages)


_TWO_CONSUMERS = _Roles(2, 1, 3, 1, 2)
# Each part of the value channels prepares the chunks again, but a head gets more SMs.
_ONE_CONSUMER = _Roles(1, 2, 3, 1, 3)
_PREPARED = _Roles(1, 1, 2, 1, 3, prepared=True)
# A chunk's time with one consumer, in hundredths of that with two.
_ONE_CONSUMER_COST = 60


def atoms_of(q: TensorType) -> int:
    """The swizzle atoms in a row of queries or keys."""
    return -(-int(q.shape[3]) // CHUNK)


def accept(node: Node, target: Target) -> Template:
    names = node.params["names"]
    loaded = (*_LOADED, "g", "beta") if node.op is wy_p else _LOADED
    copied = tuple(n for n, name in enumerate(names) if name not in loaded)
    # A block reads its part of the first state before it writes that of the last.
    in_place = ((names.index("state"), 1),) if node.op is forward_p else ()
    return Template(node.op.name, (1,) * len(names), copied, in_place)


def _numbers(io: Io) -> dict[str, int]:
    return {name: n for n, name in enumerate(dict(io.call.params)["names"])}


def _type(io: Io, name: str) -> TensorType:
    return io.call.operands[_numbers(io)[name]]


def _declare(io: Io, numbers: Mapping[str, int], widths: Sequence[int]) -> None:
    """What the kernels share. `widths` are those of the results."""
    params = dict(io.call.params)
    for name, number in numbers.items():
        if number in io.call.template.copied:
            io.address(name, number, row_axis=1 if name in _TOKENS else None)
        else:
            io.load(f"load_{name}", number, io.call.operands[number].shape)
    for number, (result, width) in enumerate(zip(io.call.results, widths, strict=False)):
        io.output(number, result.shape, width)
    q, heads = _type(io, "q"), _type(io, "v" if "v" in numbers else "g").shape[2]
    io.constants(KEY_DIM=q.shape[3], WIDE=CHUNK * atoms_of(q), PACKED="bounds" in numbers)
    io.constants(VALUE_HEADS=heads, HEADS_PER_KEY=heads // q.shape[2], L2NORM=params["l2norm"])
    if "v" in numbers:
        io.constants(VALUE_DIM=_type(io, "v").shape[3])
    io.sizes(tokens=q.shape[1])
    io.scalar("scale", params["scale"])
    io.scalar("eps", NORM_EPS)


def wy_specs(job: Job, target: Target) -> list[KernelSpec]:
    io = Io(job)
    numbers, (batch, heads, slots, _) = _numbers(io), io.call.results[0].shape
    _declare(io, numbers, (8, 2, 8, 8))
    io.sizes(slots=slots)
    if "bounds" in numbers:
        io.sizes(sequences=_type(io, "bounds").shape[0] - 1)
    count = 2 * atoms_of(_type(io, "q")) + 2
    shared_bytes = count * TILE_BYTES + _DIAGONAL_BYTES + _ALL_FACTOR_BYTES
    options = {"shared_bytes": shared_bytes, "min_blocks_per_sm": 4}
    return [tiles.spec(io, "recurrent/delta_wy.cuh", "Wgmma", batch * heads * slots, 1, **options)]


def _has_strides(io: Io, number: int) -> bool:
    position, shape = io.call.loads[number].position, io.call.operands[number].shape
    steps = [stride(position, variable) for variable in iterate(shape, "i")[0]]
    return all(step is not None and dim.at_least(step, 0) for step in steps)


def _blocks(io: Io, roles: _Roles) -> Size:
    sequences, heads, _, value_dim = _type(io, "state").shape
    ways = 2 if "cotangent" in _numbers(io) else 1
    return ways * sequences * heads * dim.ceildiv(value_dim, roles.consumers * PART)


def _sweep_spec(io: Io, roles: _Roles, *conditions: Size) -> KernelSpec:
    numbers, q = _numbers(io), _type(io, "q")
    both_ways = "cotangent" in numbers
    if roles.prepared and "unit_q" in numbers:
        numbers |= {"q": numbers["unit_q"], "k": numbers["unit_k"]}
    _declare(io, numbers, (8, 2, 8, 2, 1, 2) if both_ways else (8, 1))
    # TMA would copy the next sequence's first keys, and a NaN among those would spoil this state.
    whole_chunks = both_ways or "bounds" not in numbers
    tma = whole_chunks and all(_has_strides(io, numbers[name]) for name in "qk")
    for name in "qk" if tma else "":
        io.tensor_map(f"copy_{name}", numbers[name], (CHUNK, 1, CHUNK))
    io.constants(BOTH_WAYS=both_ways, TMA=tma)
    io.constants(**{name.upper(): value for name, value in roles._asdict().items()})
    io.line(f"typedef Wgmma<{dtype_tag(q.dtype)}> Mma;")
    spec = io.spec(
        forward_p.name,
        _blocks(io, roles),
        (roles.consumers + roles.producers) * tiles.WARPGROUP_THREADS,
        header="recurrent/delta_fused.cuh",
        shared_bytes=roles.shared_bytes(atoms_of(q)),
        min_blocks_per_sm=1,
    )
    spec.name = io.call.template.name
    spec.conditions += conditions
    return spec


def sweep_specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    io = Io(job)
    numbers = _numbers(io)
    if "g" not in numbers:
        yield _sweep_spec(Io(job), _PREPARED)
        return
    if "matrices" in numbers:
        yield _sweep_spec(Io(job), _PREPARED, _type(io, "matrices").shape[0] - 1)
    # Packed sequences may differ in length, and the longest then sets the time.
    if "bounds" not in numbers and not dim.at_least(PART, _type(io, "v").shape[3]):
        one, two = (
            dim.ceildiv(_blocks(io, roles), target.sm_count)
            for roles in (_ONE_CONSUMER, _TWO_CONSUMERS)
        )
        yield _sweep_spec(Io(job), _TWO_CONSUMERS, _ONE_CONSUMER_COST * one - 100 * two)
    yield _sweep_spec(io, _ONE_CONSUMER)


def gradients_specs(job: Job, target: Target) -> list[KernelSpec]:
    io = Io(job)
    _declare(io, _numbers(io), (4, 4, 8, 1, 1))
    (batch, heads, chunks, *_), groups = _type(io, "factors").shape, io.call.results[0].shape[2]
    items, atoms = batch * chunks * groups, atoms_of(_type(io, "q"))
    # With one stage, two blocks of small heads fit an SM, and overlap each other.
    stages, blocks = atoms, dim.minimum(items, 2 // atoms * target.sm_count)
    io.constants(SHARERS=heads // groups, STAGES=stages)
    io.sizes(chunks=chunks, items=items, blocks=blocks)
    # The stages, the queries and keys, and three matrices.
    count = stages * (4 + 2 * atoms) + 2 * atoms + 3
    gate_sums = 4 * ((2 * atoms + 1) * CHUNK + 4 * atoms)
    shared_bytes = count * TILE_BYTES + (stages + 1) * FACTOR_BYTES + gate_sums
    header = "recurrent/delta_fused_bwd.cuh"
    return [tiles.spec(io, header, "Wgmma", blocks, atoms, shared_bytes=shared_bytes)]
