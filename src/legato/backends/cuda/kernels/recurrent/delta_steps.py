"""When the gated delta rule runs token by token, and how a state lies over a warp."""

import math

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.kernels.recurrent.delta_chunks import has_tiles
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.graph import Node
from legato.ops.core.tracing import types_of
from legato.ops.nn.recurrent.gated_delta import FEW_TOKENS, NORM_EPS

NAME = "delta_steps"
#: Those without packing. The last is the state.
STEP_OPERANDS = 6
# The rows of the state that a thread has registers for: what it aims for, and the most.
_ROWS = 16
_MAX_ROWS = 32
# Small blocks spread one sequence's heads over the device.
_STEP_THREADS = 64


def accept(node: Node, target: Target) -> Template | str:
    q, _, v, _, _, state, *bounds = types_of(node.inputs)
    if state.dtype != dtypes.float32 or not all(
        isinstance(n, int) and n > 0 for n in (q.shape[2], *state.shape[1:])
    ):
        return "needs a float32 state of a fixed size"
    few = dim.at_least(FEW_TOKENS * (state.shape[0] if bounds else 1), q.shape[1])
    if q.shape[3] > 32 * _MAX_ROWS:
        return f"takes up to {32 * _MAX_ROWS} key channels"
    if not few and has_tiles(q, [v.shape[3]], target):
        return "leaves a long sequence to the chunked kernels"
    shared = estimate(v.size) / max(estimate(q.size), 1) * estimate(q.shape[3]) / 4
    return Template(
        NAME, (shared, shared, 8, *[32] * 2, *[1] * (1 + len(bounds))), in_place=((5, 1),)
    )


def steps_spec(io: Io, threads: int = _STEP_THREADS, prefetches: bool = False) -> KernelSpec:
    """With `prefetches`, it loads the state before it waits."""
    (q, _, v, _, _, state, *bounds), params = io.call.operands, dict(io.call.params)
    sequences, heads, key_dim, value_dim = state.shape[0], *map(int, state.shape[1:])
    width = math.gcd(value_dim, 4)
    lanes = next(n for n in (4, 2, 1) if n == 1 or key_dim <= 32 // n * _ROWS)
    lanes = min(lanes, next_power_of_two(value_dim // width))
    each = next_power_of_two(-(-key_dim * lanes // 32))
    vec = math.gcd(key_dim, each, tiles.vector_length(q.dtype))
    io.constants(LANES=lanes, WIDTH=width, EACH=each, VEC=vec, KEY_DIM=key_dim, VALUE_DIM=value_dim)
    io.constants(THREADS=threads, VALUE_HEADS=heads, HEADS_PER_KEY=heads // q.shape[2])
    io.constants(PACKED=bool(bounds), L2NORM=params["l2norm"], SINGLE=dim.same(q.shape[1], 1))
    io.constants(INVARIANT=prefetches)
    io.sizes(sequences=sequences, tokens=q.shape[1])
    io.scalar("scale", params["scale"])
    io.scalar("eps", NORM_EPS)
    widths = {"q": vec, "k": vec, "v": width, "g": 1, "beta": 1, "state": width, "bounds": 1}
    for number, (x, name) in enumerate(zip(io.call.operands, widths, strict=False)):
        io.load(f"load_{name}", number, x.shape, widths[name])
    io.output(0, v.shape, width)
    io.output(1, state.shape, width)
    warps = sequences * heads * -(-value_dim // (width * lanes))
    blocks = dim.ceildiv(warps, threads // 32)
    return io.spec(NAME, blocks, threads, header="recurrent/delta_recurrent.cuh")


def specs(job: Job, target: Target) -> list[KernelSpec]:
    return [steps_spec(Io(job))]
