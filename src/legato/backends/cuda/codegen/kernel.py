"""A kernel as a plan holds it, and the text around a schedule's statements."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from legato.compiler.fusion.tasks import Job
from legato.ir import dim
from legato.ir.dim import Size
from legato.loops.expr import Slot
from legato.loops.printer import Writer, memory_type

# With every array below this many elements, sums of a few offsets still fit in 32 bits.
_NARROW_INDEX_LIMIT = 2**30
#: Of the shared memory that a template is given. wgmma's swizzle goes by the address.
SMEM_ALIGNMENT = 1024
# No load moves above a store, so one to the flag at each check would leave a single load in flight.
# Checks write to a register instead, which the thread reports as it ends.
_DEFERRED_CHECKS = """\
  struct Report { i32* flag; i32 id; LG_FN ~Report() { if (id) *flag = id; } };
  Report report{error_flag, 0};
  error_flag = &report.id;"""


@dataclass(frozen=True)
class Instance:
    """A template with the `Io` that was generated for one job. A kernel may hold any number."""

    name: str
    #: The file in `kernels/` that defines `lg::name::run`.
    header: str
    #: The body of the struct. Its fields are the arguments of a `Variant`.
    members: str

    def definition(self, struct: str) -> str:
        return f'#include "{self.header}"\nstruct {struct} {{\n{self.members}\n}};\n'

    def call(self, struct: str, arguments: Iterable[str], tile: str, smem: str) -> str:
        return f"lg::{self.name}::run({struct}{{{', '.join(arguments)}}}, {tile}, {smem});"


@dataclass(frozen=True)
class TensorMap:
    """What a TMA descriptor is encoded from. Axes go from the innermost, and count elements."""

    #: Its number among the job's buffers.
    buffer: int
    itemsize: int
    offset: Size
    extents: tuple[Size, ...]
    #: Of each axis but the innermost.
    strides: tuple[Size, ...]
    #: What one copy spans, of which it takes every so many `steps`.
    box: tuple[Size, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Variant:
    """One compiled form of a kernel.

    Its arguments are the job's buffers, `sizes`, the error flag and check id if it checks, and
    `tensor_maps`. A persistent one has a workspace after its buffers, and before `tensor_maps` the
    error flag again, as `stop_flag`.
    """

    name: str
    source: str
    sizes: tuple[Size, ...]
    blocks: Size
    threads: int
    #: It applies where none of these is negative.
    conditions: tuple[Size, ...] = ()
    #: False for a user's kernel, which does not call `lg_grid_dep_wait` and so gets no PDL.
    ours: bool = True
    #: The bytes of its `extern __shared__` array.
    shared_bytes: int = 0
    #: The blocks in a cluster.
    cluster: int = 1
    #: What it wraps, if it is a template. Then `blocks` counts that one's tiles.
    instance: Instance | None = None
    tensor_maps: tuple[TensorMap, ...] = ()
    #: Whether its blocks wait for each other, so that all must be resident.
    cooperative: bool = False
    workspace_bytes: Size = 0


@dataclass(frozen=True)
class Kernel:
    """Variants in order of preference. The last accepts every size."""

    variants: tuple[Variant, ...]
    #: Its floating-point operations, if arithmetic may be what sets its time. For profiles.
    flops: Size = 0

    @property
    def workspace_bytes(self) -> Size:
        return functools.reduce(dim.maximum, (x.workspace_bytes for x in self.variants))

    def name_at(self, sizes: Mapping[str, int]) -> str:
        return self.choose(sizes).name

    def choose(self, sizes: Mapping[str, int]) -> Variant:
        return self.variant_for(dim.evaluator(sizes))

    def variant_for(self, evaluate: Callable[[Size], int]) -> Variant:
        return next(
            variant
            for variant in self.variants
            if all(evaluate(condition) >= 0 for condition in variant.conditions)
        )


@dataclass
class KernelSpec:
    """What a schedule or a template produces."""

    name: str
    writer: Writer
    blocks: Size
    threads: int
    conditions: list[Size] = field(default_factory=list)
    #: Text that comes before the kernel.
    preamble: str = ""
    #: The blocks in a cluster.
    cluster: int = 1
    #: The blocks that an SM should have registers for, or 0 to leave that open.
    min_blocks_per_sm: int = 0
    shared_bytes: int = 0
    flops: Size = 0
    #: How far its own index arithmetic reaches, if that may be beyond the job's spans.
    span: Size = 0
    instance: Instance | None = None
    tensor_maps: tuple[TensorMap, ...] = ()
    cooperative: bool = False
    workspace_bytes: Size = 0


def multiple_of(size: Size, factor: int) -> Size:
    """The condition that `factor` divides `size`."""
    return dim.floordiv(size, factor) * factor - size


def parameters(job: Job, writer: Writer) -> list[tuple[str, str]]:
    """The C type and name of each argument."""
    return [
        *((f"const {memory_type(slot.dtype)}*", slot.name) for slot in job.input_slots),
        *((_output_type(job, slot), slot.name) for slot in job.output_slots),
        *([("char*", "workspace")] if job.is_persistent else []),
        *(("i64", name) for name in writer.sizes.values()),
        *([("i32*", "error_flag"), ("i32", "check_id")] if job.checks else []),
        *([("const volatile i32*", "stop_flag")] if job.is_persistent else []),
    ]


def _output_type(job: Job, slot: Slot) -> str:
    element = memory_type(slot.dtype)
    return f"lg::persistent::Mailbox<{element}>" if slot in job.posted else f"{element}*"


def finish(job: Job, specs: Iterable[KernelSpec]) -> Kernel:
    """The kernel of the specs that can apply, up to the first that always does."""
    variants: list[Variant] = []
    for spec in specs:
        if _refuted(spec.conditions):
            continue
        widths = index_widths((*job.spans, spec.span), spec.conditions)
        variants += (_variant(job, spec, bits, conditions) for bits, conditions in widths)
        if not _open(spec.conditions):
            return Kernel(tuple(variants), spec.flops)
    raise AssertionError("the last spec of a kernel must accept every size")


def index_widths(
    spans: Iterable[Size], conditions: Sequence[Size] = ()
) -> Iterator[tuple[int, tuple[Size, ...]]]:
    """The bits of an index in each variant, and its conditions with those that are given."""
    narrow = [_NARROW_INDEX_LIMIT - span for span in spans]
    if not _refuted(narrow):
        yield 32, _open([*conditions, *narrow])
    if _refuted(narrow) or (_open(narrow) and not _open(conditions)):
        yield 64, _open(conditions)


def _refuted(conditions: Sequence[Size]) -> bool:
    return any(dim.at_least(-1, condition) for condition in conditions)


def _open(conditions: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(dict.fromkeys(c for c in conditions if not dim.at_least(c, 0)))


def prelude(index_bits: int) -> str:
    """The start of a kernel's source. All the templates in one kernel index alike."""
    index = "int" if index_bits == 32 else "long long"
    return f'typedef {index} idx;\ntypedef unsigned {index} uidx;\n#include "prelude.cuh"'


def _variant(job: Job, spec: KernelSpec, bits: int, conditions: tuple[Size, ...]) -> Variant:
    def lines() -> Iterator[str]:
        yield prelude(bits)
        yield spec.preamble
        bounds = (
            f"{spec.threads}, {spec.min_blocks_per_sm}" if spec.min_blocks_per_sm else spec.threads
        )
        cluster = f"__cluster_dims__({spec.cluster}, 1, 1)" * (spec.cluster > 1)
        yield f'extern "C" __global__ void __launch_bounds__({bounds}) {cluster}'
        maps = (f"const __grid_constant__ TensorMap map{n}" for n in range(len(spec.tensor_maps)))
        yield f"{spec.name}({', '.join([*map(' '.join, parameters(job, spec.writer)), *maps])}) {{"
        if not job.is_persistent:  # The next kernel would hold its SMs for the whole loop.
            yield "  lg_grid_dep_launch();"
        if job.checks:
            yield _DEFERRED_CHECKS
        yield spec.writer.text()
        yield "}\n"

    sizes = tuple(spec.writer.sizes)
    return Variant(
        spec.name,
        "\n".join(lines()),
        sizes,
        spec.blocks,
        spec.threads,
        conditions,
        shared_bytes=spec.shared_bytes,
        cluster=spec.cluster,
        instance=spec.instance,
        tensor_maps=spec.tensor_maps,
        cooperative=spec.cooperative,
        workspace_bytes=spec.workspace_bytes,
    )


def next_power_of_two(n: int) -> int:
    return int(dim.power_of_two(n))


def floor_power_of_two(n: int) -> int:
    """It is at least 1."""
    return 1 << max(n, 1).bit_length() - 1
