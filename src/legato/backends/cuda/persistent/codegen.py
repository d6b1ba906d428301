"""The source of a persistent kernel.

A trip walks a table, which has for each phase its kind and then its arguments. Identical layers so
share their code. The kernel's only parameter is an array: the buffers, the workspace, the sizes
and the stop flag.
"""

from collections.abc import Iterator, Mapping, Sequence

from legato.backends.cuda.codegen.kernel import Kernel, Variant, index_widths, prelude
from legato.backends.cuda.persistent import layout
from legato.backends.cuda.persistent.layout import THREADS, rounded_up
from legato.backends.cuda.persistent.phases import PhaseWriter
from legato.backends.cuda.persistent.schedule import Schedule
from legato.backends.cuda.target import Target
from legato.compiler.plan import Buffer

# The bytes of weights that a block has in flight: while it waits for its input, which more would
# delay, and while it waits for them.
_FEWEST_IN_FLIGHT, _MOST_IN_FLIGHT = 32 << 10, 52 << 10
# The rest of an SM's memory is its L1 cache, which holds attention's loads in flight.
_MAX_SHARED_BYTES = 195 << 10
# A warp's last read may pass the end of the ring.
_MIN_STAGES, _RING_SLACK = 3, 512
# CUDA's limits on a kernel's parameters and on its constant memory, and that of the table's type.
_MAX_ARGUMENTS, _MAX_MATRICES, _MAX_ENTRY = 32764 // 8, 65536 // 48, 0xFFFF
# They are one function, whose time to compile grows faster than their number: about 10 s for these.
_MAX_DISTINCT_STEPS = 56
# Mailboxes start at multiples of the first of these with which an entry can reach them all.
_WORKSPACE_UNITS = 256, 8192
_BLOCK = THREADS + layout.HELPER_THREADS


def global_buffers(plan: Schedule) -> list[Buffer]:
    used = [buffer for step in plan.steps for buffer in step.buffers]
    used += [plan.predicate] if plan.predicate else []
    return list(dict.fromkeys([*(x for x in used if x not in plan.offsets), *plan.kept]))


def generate(plan: Schedule, buffers: Sequence[Buffer], target: Target) -> Kernel | None:
    """None if it has too many steps or arrays."""
    for unit in _WORKSPACE_UNITS:
        code = PhaseWriter(plan, buffers, target, unit)
        if code.workspace_bytes <= _MAX_ENTRY * unit:
            break
    computing = list(_computing(plan, code))
    config, stage_bytes = _config(plan, code, target), code.stage.nbytes
    fits = (
        config["STOP_FLAG"] < _MAX_ARGUMENTS,
        config["STAGES"] >= _MIN_STAGES,
        len(code.stream) <= _MAX_MATRICES,
        max(code.table) <= _MAX_ENTRY,
        code.distinct_steps <= _MAX_DISTINCT_STEPS,
    )
    if not all(fits):
        return None
    ring_bytes = config["STAGES"] * stage_bytes + _RING_SLACK if plan.matrices else 0
    text = "\n".join(_text(plan, code, config, computing))
    spans = dict.fromkeys(span for step in plan.steps for span in step.job.spans)
    variants = (
        Variant(
            "persistent",
            f"#define LG_COMPUTE_THREADS {THREADS}\n{prelude(bits)}\n{text}\n",
            tuple(code.sizes),
            plan.blocks,
            _BLOCK,
            conditions,
            shared_bytes=config["RING_AT"] + ring_bytes,
            cooperative=True,
            workspace_bytes=code.workspace_bytes,
        )
        for bits, conditions in index_widths(spans)
    )
    return Kernel(tuple(variants))


def _config(plan: Schedule, code: PhaseWriter, target: Target) -> dict[str, int]:
    """The `Config` of `runtime.cuh`."""
    arguments, stage_bytes = len(code.numbers) + len(code.sizes) + 2, code.stage.nbytes
    table_at = layout.CONTROL_BYTES + 8 * arguments
    scratch_at = rounded_up(table_at + 2 * len(code.table), 128)
    arrays_at = rounded_up(scratch_at + code.scratch_bytes, 128)
    ring_at = rounded_up(arrays_at + plan.shared_bytes, 128)
    room = min(target.smem_per_block, _MAX_SHARED_BYTES) - ring_at - _RING_SLACK
    stages = min(room // stage_bytes, layout.MAX_STAGES)
    barriers = sum(part.after_barrier for phase in plan.phases for part in phase.parts)
    return {
        "BLOCKS": plan.blocks,
        "LOOPS": int(plan.predicate is not None),
        "BARRIERS": barriers + plan.ends_with_barrier,
        "SCALES": int(any(x.scales for x in plan.matrices)),
        "STAGES": stages,
        "STAGE_BYTES": stage_bytes,
        "FEWEST_IN_FLIGHT": min(round(_FEWEST_IN_FLIGHT / stage_bytes), stages - 1),
        "MOST_IN_FLIGHT": min(round(_MOST_IN_FLIGHT / stage_bytes), stages - 1),
        "WORKSPACE": len(code.numbers),
        "WORKSPACE_UNIT": code.unit,
        "STOP_FLAG": arguments - 1,
        "ARGUMENTS_AT": layout.CONTROL_BYTES,
        "TABLE_AT": table_at,
        "SCRATCH_AT": scratch_at,
        "ARRAYS_AT": arrays_at,
        "RING_AT": ring_at,
        "CLOCKS_AT": layout.CLOCKS_AT,
    }


def _braced(values: Sequence[object]) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _text(
    plan: Schedule, code: PhaseWriter, config: Mapping[str, int], computing: Sequence[str]
) -> Iterator[str]:
    yield from (f'#include "{header}"' for header in code.headers)
    constants = ", ".join(f"{name} = {value}" for name, value in config.items())
    yield f"struct Config {{ static constexpr int {constants}; }};"
    yield "typedef lg::persistent::Block<Config> Block;"
    yield "typedef lg::persistent::Arguments<Config::STOP_FLAG + 1> Arguments;"
    yield f"__device__ const u16 ENTRIES[] = {_braced(code.table)};"
    if plan.matrices:
        matrices = _braced(list(map(_braced, code.stream)))
        yield f"__constant__ lg::persistent::Matrix MATRICES[] = {matrices};"
    yield from (text.replace("@", name) for text, name in code.definitions.items())
    yield f'extern "C" __global__ void __launch_bounds__({_BLOCK}, 1)'
    yield "persistent(const __grid_constant__ Arguments given) {"
    yield "  extern __shared__ __align__(128) char smem[];"
    yield "  Block block(smem, Config::BLOCKS > 1 ? blockIdx.x : 0, given, ENTRIES);"
    yield f"  if (lg::persistent::uniform(threadIdx.x / 32) >= {layout.WARPS}) {{"
    yield "    lg_setmaxnreg_dec<lg::persistent::HELPER_REGISTERS>();"
    if plan.matrices:
        yield "    block.stream(MATRICES);"
    yield "    block.watch_host();"
    yield "  } else {"
    yield "    lg_setmaxnreg_inc<lg::persistent::REGISTERS>();"
    yield from (f"    {line}" for line in computing)
    yield "  }"
    yield "}"


def _computing(plan: Schedule, code: PhaseWriter) -> Iterator[str]:
    """What the threads that compute do, from the launch to the end."""
    predicate = plan.predicate
    kept = [
        (code.pointer(x, "u8", str), f"block.global<u8>({code.numbers[x]})", x.nbytes)
        for x in plan.kept
    ]
    yield from (f"Block::copy({own}, {home}, {code.size(n)});" for own, home, n in kept)
    yield "lg_sync_block();"
    test = f"block.goes_on({code.pointer(predicate, 'u8', str)})" if predicate else ""
    yield f"while ({test}) {{" if predicate else "{"
    yield "  int next = 0;"
    yield "#pragma unroll 1"
    yield f"  for (int phase = 0; phase < {len(plan.phases)}; ++phase) {{"
    yield "    const u16* const at = block.table() + next + 1;"
    yield "    switch (lg::persistent::uniform(block.table()[next])) {"
    for name, (kind, entries) in code.kinds.items():
        yield f"      case {kind}: {name}(block, at), next += {entries + 1}; break;"
    yield "    }"
    yield "    block.end_phase(phase);"
    yield "  }"
    yield "  ++block.trip;"
    yield "}"
    yield "if (block.number == 0) {"
    yield from (f"  Block::copy({home}, {own}, {code.size(n)});" for own, home, n in kept)
    yield "}"
    yield "block.finish();"
