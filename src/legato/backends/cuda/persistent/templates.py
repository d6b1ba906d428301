"""The templates that can be a phase of a persistent kernel, and how each is laid out there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.attention import flash_decode
from legato.backends.cuda.kernels.attention.operands import Call
from legato.backends.cuda.kernels.gemm import gemv, quantized_gemv
from legato.backends.cuda.kernels.recurrent import delta_steps
from legato.backends.cuda.persistent import streaming
from legato.backends.cuda.persistent.layout import THREADS, WARPS
from legato.backends.cuda.persistent.nests import most
from legato.backends.cuda.target import Target
from legato.compiler.fusion.tasks import Job, TemplateCall
from legato.ir import dim

_MAX_SCRATCH_BYTES = 48 << 10
# With one block on each SM, a template gets slower than its own launch beyond so many tiles each.
_MAX_TILES_PER_SM = 2
# One block reads so many bytes of keys and values sooner than several can and then merge.
# Once they merge anyway, each may as well read little.
_UNSPLIT_BYTES, _SPLIT_BYTES = 64 << 10, 32 << 10
_MAX_GRID_SPLITS = 32
# The channels of results that a block merges, over all its rows, if there are SMs for the others.
_MAX_MERGED = 512
_PARTIAL_BYTES = 16


@dataclass(frozen=True)
class TemplateCode:
    spec: KernelSpec
    #: A statement over `io`, `block`, `tile` and `words`. Where `reports_work`, an expression that
    #: says whether the block had any.
    call: str
    #: Whether a block has one tile at most, so that `io.wait` can run the rest of the phase.
    waits: bool
    reports_work: bool = False
    mailbox_bytes: int = 0


def streamed_code(
    job: Job, blocks: int, shifts: Sequence[int], stage: streaming.Stage
) -> TemplateCode:
    spec = streaming.gemv_spec(job, blocks, shifts, stage)
    call = f"lg::{spec.name}::run(io, tile, block.ring, block.scratch(), decltype(io)::All{{}})"
    return TemplateCode(spec, call, waits=True)


def _attention_layout(call: Call, target: Target) -> flash_decode.Layout:
    """With SMs to spare, a block takes fewer rows, and a warp fewer keys of a cache that grows."""
    layout = flash_decode.layout_of(call, target)
    fewer = layout._replace(rows=min(layout.rows, max(_MAX_MERGED // call.head_dims[1], 1)))
    if most(flash_decode.block_count(call, fewer)) * _MAX_GRID_SPLITS <= target.sm_count:
        layout = fewer
    if layout.on_tensor_cores and layout.rows == 1 and call.x.kv_length is not None:
        return layout._replace(keys=16, constants={"SIXTEENS": 1})
    return layout


def _attention(job: Job, target: Target) -> TemplateCode:
    io = Io(job)
    call = Call.of(io)
    layout = _attention_layout(call, target)
    groups = flash_decode.block_count(call, layout)
    key_bytes = sum(call.head_dims) * call.x.q.dtype.itemsize
    unsplit, keys_per_split = _UNSPLIT_BYTES // key_bytes, _SPLIT_BYTES // key_bytes
    longest = min(dim.bounds(call.x.keys)[1], call.params["window"] or math.inf)
    splits = min(target.sm_count // max(most(groups), 1), _MAX_GRID_SPLITS)
    splits = 1 if longest <= unsplit else max(math.ceil(min(longest / keys_per_split, splits)), 1)
    flash_decode.declare(io, layout, WARPS)
    knows_length = call.x.kv_length is not None and io.is_invariant(call.numbers.kv_length)
    # Keys that cannot be fetched early are better fetched once it is known which are live.
    is_eager = flash_decode.has_invariant_kv(io) and not call.params["window"]
    io.constants(GRID_SPLITS=splits, EAGER=is_eager, KNOWS_LENGTH=knows_length)
    io.constants(KEEPS_Q=call.head_dims[0] <= 128)
    io.constants(UNSPLIT_KEYS=unsplit, KEYS_PER_SPLIT=keys_per_split)
    io.sizes(tiles=groups * splits)
    spec = io.spec(
        "grid_attention",
        groups * splits,
        THREADS,
        header="persistent/grid_attention.cuh",
        shared_bytes=WARPS * layout.rows * (2 + call.head_dims[1]) * 4,
    )
    partials = most(groups) * splits * layout.rows * call.head_dims[1] * (splits > 1)
    return TemplateCode(
        spec,
        "lg::grid_attention::run(io, tile, block.scratch(), words, block.tag())",
        dim.at_least(target.sm_count, spec.blocks),
        reports_work=True,
        mailbox_bytes=partials * _PARTIAL_BYTES,
    )


def _delta_steps(job: Job, target: Target) -> TemplateCode:
    """A block has as few warps as give every SM one tile at most."""
    for warps in range(1, WARPS + 1):
        io = Io(job)
        spec = delta_steps.steps_spec(
            io, 32 * warps, io.is_invariant(delta_steps.STEP_OPERANDS - 1)
        )
        if waits := dim.at_least(target.sm_count, spec.blocks):
            break
    return TemplateCode(spec, "lg::delta_steps::run(io, tile, block.scratch())", waits)


def _gemv(job: Job, target: Target) -> TemplateCode:
    io = Io(job)
    make = quantized_gemv.spec if io.call.template.name == quantized_gemv.NAME else gemv.spec
    spec, weights = make(io, target), gemv.weight_operands(io.call)
    # It fetches its weights before it calls `io.wait`.
    waits = dim.at_least(target.sm_count, spec.blocks) and all(map(io.is_invariant, weights))
    return TemplateCode(spec, "lg::gemv::run(io, tile, block.scratch())", waits)


_TILED = {
    "decode_attention": _attention,
    "delta_steps": _delta_steps,
    **dict.fromkeys(streaming.GEMVS, _gemv),
}


def tiled_code(job: Job, target: Target) -> TemplateCode:
    """For a template whose tiles are dealt out to the blocks."""
    assert isinstance(job.work, TemplateCall)
    return _TILED[job.work.template.name](job, target)


def unsupported(job: Job, streams: bool, target: Target) -> str:
    """Why the template cannot be a phase, or "". `streams` says if its weights are invariant."""
    call = job.work
    assert isinstance(call, TemplateCall)
    name = call.template.name
    if name not in _TILED or "parts" in dict(call.params):
        return f"{name} cannot be a phase"
    if name == "delta_steps" and len(call.operands) > delta_steps.STEP_OPERANDS:
        # With bad bounds it would leave tokens out, whose results other blocks wait for.
        return "delta_steps cannot be a phase with packed sequences"
    if streams and (matrices := streaming.matrices_of(call)):
        shifts = streaming.shifts_of(matrices, target.sm_count, 0)
        code = streamed_code(job, target.sm_count, shifts, streaming.Stage())
        fewest = dim.bounds(call.operands[0].shape[-2])[0]
    else:
        code = tiled_code(job, target)
        fewest = dim.bounds(code.spec.blocks)[0]
    if fewest < 1:
        return f"{name} may have nothing to do"
    if not dim.at_least(_MAX_TILES_PER_SM * target.sm_count, code.spec.blocks):
        return f"{name} has too many rows, or weights that cannot be streamed"
    is_roomy = code.spec.shared_bytes <= _MAX_SCRATCH_BYTES
    return "" if is_roomy else f"{name} needs too much shared memory"
