"""The code of a persistent kernel's phases, and the table of their arguments."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

from legato.backends.cuda.codegen.kernel import parameters
from legato.backends.cuda.persistent import layout, nests, streaming, templates
from legato.backends.cuda.persistent.layout import SMEM_UNIT, THREADS, rounded_up
from legato.backends.cuda.persistent.nests import NestCode, most
from legato.backends.cuda.persistent.rewrites import buffers_of, call_of
from legato.backends.cuda.persistent.schedule import Part, Phase, Schedule
from legato.backends.cuda.target import Target
from legato.compiler.fusion.tasks import Job
from legato.compiler.plan import Buffer, LaunchStep
from legato.ir import dim
from legato.ir.dim import Size
from legato.loops.nest import Nest
from legato.loops.printer import Writer, memory_type

# The vectors of mailboxes that a thread polls at once.
_MAX_POLLED = 14
# The largest arrays that are prefetched whole: into each SM's L1 cache as their phase starts, and
# into the L2 cache in their turn among the weights.
_MAX_L1_PREFETCH, _MAX_L2_PREFETCH = 16 << 10, 4 << 20
_INLINE = "__attribute__((always_inline))"

T = TypeVar("T")


def _mailbox_words(buffer: Buffer, itemsize: int) -> Size:
    return dim.floordiv(buffer.nbytes, min(itemsize, 2))


class PhaseWriter:
    """Writes every phase of `plan`. `buffers` are the kernel's first arguments.

    The table counts the workspace in `unit`s of so many bytes.
    """

    def __init__(
        self, plan: Schedule, buffers: Sequence[Buffer], target: Target, unit: int
    ) -> None:
        self.unit = unit
        self.plan, self.target, self.stage = plan, target, streaming.best_stage(plan.matrices)
        #: The place of each among the arguments. The workspace lies between.
        self.numbers = {buffer: n for n, buffer in enumerate(buffers)}
        self.sizes: dict[Size, int] = {}
        #: The name of each definition, by its text with a `@` for that.
        self.definitions: dict[str, str] = {}
        self.headers = dict.fromkeys(["reductions.cuh", "persistent/runtime.cuh"])
        #: The fields of each `Matrix` of `weight_ring.cuh`, in the order of their use.
        self.stream: list[tuple[int, ...]] = []
        self.scratch_bytes = 0
        self.workspace_bytes = rounded_up(layout.CLOCKS_AT + 8 * len(plan.phases), self.unit)
        #: For each distinct function, its number and how many entries it takes; and their steps.
        self.kinds: dict[str, tuple[int, int]] = {}
        self.distinct_steps = 0
        self.table: list[int] = []
        self._made: dict[Hashable, Any] = {}
        #: What has been posted and not yet received: its mailbox, and the size of its elements.
        self._mailboxes: dict[Buffer, tuple[int, int]] = {}
        for phase in plan.phases:
            self._entries: list[int] = []
            body = "\n".join(f"  {line}" for line in self._phase(phase))
            text = f"LG_FN void @(Block& block, const u16* at) {{\n{body}\n}}"
            if (name := self._define("phase", text)) not in self.kinds:
                self.kinds[name] = len(self.kinds), len(self._entries)
                self.distinct_steps += sum(len(part.steps) for part in phase.parts)
            self.table += self.kinds[name][0], *self._entries

    def _phase(self, phase: Phase) -> Iterator[str]:
        part = phase.distributed
        for buffer in self._worth_caching(phase):
            self.stream.append((self.numbers[buffer], int(buffer.nbytes) // 16, 0, 0, 0, 0, 8))
        for buffer in self._prefetched(phase):
            array = self.pointer(buffer, "char", self._entry)
            yield f"block.prefetch({array}, {buffer.nbytes});"
        yield f"const auto prologue = [&](bool has_work) {_INLINE} {{"
        yield from (f"  {line}" for line in self._prologue(phase))
        yield "};"
        if part is None or isinstance(part.steps[0].job.work, Nest):
            yield "prologue(true);"
            if part:
                yield self._nest(part.steps[0], phase, nests.nest_code, self.plan.blocks)
            elif self.plan.ends_with_barrier:
                yield "block.sync_grid();"
        elif part.is_streamed:
            yield from self._streamed(part, phase)
        else:
            step = self._as_run_in(part.steps[0], phase)
            code = self._once(templates.tiled_code, step.job, self.target)
            yield from self._template(step, phase, code)

    def _prefetched(self, phase: Phase) -> list[Buffer]:
        steps = (s for part in phase.parts for s in part.steps if isinstance(s.job.work, Nest))
        read = dict.fromkeys(x for step in steps for x in step.reads if x not in self.plan.written)
        return [x for x in read if isinstance(x.nbytes, int) and x.nbytes <= _MAX_L1_PREFETCH]

    def _worth_caching(self, phase: Phase) -> list[Buffer]:
        """What its templates, and the maps that follow a GEMV, read in global memory.

        Much of that is as cold as the weights: a cross-attention KV cache, or a recurrent state.
        """
        part = phase.distributed
        if part is None or isinstance(part.steps[0].job.work, Nest):
            return []
        steps = part.steps[part.is_streamed :]
        read = dict.fromkeys(x for step in steps for x in step.reads if x not in self.plan.offsets)
        fixed = (x for x in read if isinstance(x.nbytes, int))
        return [x for x in fixed if _MAX_L1_PREFETCH < x.nbytes <= _MAX_L2_PREFETCH]

    def _prologue(self, phase: Phase) -> Iterator[str]:
        yield from self._receiving()
        for group in self._independent(phase.replicated):
            yield from ["block.sync_grid();"] * group[0].after_barrier
            for place, part in enumerate(group):
                first_warp = place * layout.WARPS // len(group)
                call = self._nest(part.steps[0], None, nests.nest_code, 1, first_warp)
                yield f"{'if (has_work) ' * (part in phase.private)}{call}"
            yield f"{'if (has_work) ' * phase.private.issuperset(group)}lg_sync_block();"
        if phase.distributed and phase.distributed.after_barrier:
            yield "block.sync_grid();"

    def _independent(self, parts: Sequence[Part]) -> list[list[Part]]:
        """In runs that need no barrier of the block between them. Reductions share its scratch."""

        def overlap(a: Buffer, b: Buffer) -> bool:
            starts = [self.plan.offsets.get(x) for x in (a, b)]
            if starts[0] is None or starts[1] is None:
                return a is b
            return starts[0] < starts[1] + most(b.nbytes) and starts[1] < starts[0] + most(a.nbytes)

        def conflict(a: Part, b: Part) -> bool:
            pairs = [*product(a.writes, b.reads | b.writes), *product(a.reads, b.writes)]
            are_reductions = all(getattr(x.steps[0].job.work, "columns", ()) for x in (a, b))
            return are_reductions or any(overlap(*pair) for pair in pairs)

        groups: list[list[Part]] = []
        for part in parts:
            is_apart = not groups or part.after_barrier or len(groups[-1]) == layout.WARPS
            if is_apart or any(conflict(earlier, part) for earlier in groups[-1]):
                groups.append([])
            groups[-1].append(part)
        return groups

    def _receiving(self) -> Iterator[str]:
        rounds: list[list[str]] = [[]]
        polled, words_each = 0, 4 * THREADS
        for buffer, (mailbox, itemsize) in self._mailboxes.items():
            words, to = self._entry(mailbox), self.pointer(buffer, "char", self._entry)
            count = _mailbox_words(buffer, itemsize)
            for first in range(0, most(count), _MAX_POLLED * words_each):
                vectors = min(-(-(most(count) - first) // words_each), _MAX_POLLED)
                if polled + vectors > _MAX_POLLED:
                    rounds, polled = [*rounds, []], 0
                polled += vectors
                type = f"lg::persistent::Receiver<{THREADS}, {vectors}, {int(itemsize == 1)}>"
                places = f"block.words({words}) + {first}, {to} + {first * min(itemsize, 2)}"
                rounds[-1].append(f"{type}{{{places}, {self.size(count - first)}}}")
        self._mailboxes = {}
        if rounds[0]:
            yield from (f"lg::persistent::receive(block.tag(), {', '.join(x)});" for x in rounds)
            yield "lg_sync_block();"

    def _as_run_in(self, step: LaunchStep, phase: Phase) -> LaunchStep:
        """With a job that says what it posts, and what it may read before the prologue."""
        changing = {*phase.received, *(x for part in phase.replicated for x in part.writes)}
        if any(part.after_barrier for part in phase.parts):
            changing |= self.plan.written.difference(self.plan.offsets)
        job, buffers = step.job, buffers_of(step)
        invariant = frozenset(slot for slot in job.input_slots if buffers[slot] not in changing)
        posted = frozenset(slot for slot in job.output_slots if buffers[slot] in phase.posted)
        return replace(step, job=replace(job, invariant=invariant, posted=posted))

    def _streamed(self, part: Part, phase: Phase) -> Iterator[str]:
        blocks, gemv = self.plan.blocks, self._as_run_in(part.steps[0], phase)
        matrices = streaming.matrices_of(call_of(gemv))
        shifts = streaming.shifts_of(matrices, blocks, part.columns)
        for x, shift in zip(matrices, shifts, strict=True):
            number = self.numbers[buffers_of(gemv)[x.slot]]
            fields = number, x.columns, x.k, self.stage.chunk_k(x.k), shift
            scales = (
                (self.numbers[buffers_of(gemv)[x.scales]], x.scale_pitch, self.stage.scale_chunk(x))
                if x.scales
                else ()
            )
            self.stream.append((*fields, x.offset, x.pitch, *scales))
        code = self._once(templates.streamed_code, gemv.job, blocks, shifts, self.stage)
        yield from self._template(gemv, phase, code)
        for step in part.steps[1:]:
            shift = shifts[[x.columns for x in matrices].index(part.columns)]
            yield "lg_sync_block();"
            yield self._nest(step, phase, nests.follower_code, blocks, part.columns, shift)

    def _template(
        self, step: LaunchStep, phase: Phase, code: templates.TemplateCode
    ) -> Iterator[str]:
        spec = code.spec
        assert spec.instance
        self.headers[spec.instance.header] = None
        self.scratch_bytes = max(self.scratch_bytes, spec.shared_bytes)
        struct = self._define("Io", f"struct @ {{\n{spec.instance.members}\n}};")
        fields = f"{{{', '.join(self._arguments(step, phase, spec.writer))}}}"
        yield f"u32* const words = {self._words(code.mailbox_bytes)};"
        if not code.waits:
            tiles = f"tile < {self.size(spec.blocks)}; tile += Config::BLOCKS"
            yield f"const {struct} io{fields};"
            yield "prologue(true);"
            yield f"for (u32 tile = block.number; {tiles}) {code.call}, lg_sync_block();"
            return
        yield f"const auto wait = [&]() {_INLINE} {{ prologue(true); }};"
        yield f"const lg::persistent::Waiting<{struct}, decltype(wait)> io{{{fields}, wait}};"
        yield "const u32 tile = block.number;"
        if dim.same(spec.blocks, self.plan.blocks) and not code.reports_work:
            yield f"{code.call};"
        else:
            call = code.call if code.reports_work else f"({code.call}, true)"
            yield f"if (!(tile < {self.size(spec.blocks)} && {call})) prologue(false);"

    def _nest(
        self, step: LaunchStep, phase: Phase | None, make: Callable[..., NestCode], *options: int
    ) -> str:
        """Its call. With no `phase` it is replicated."""
        step = self._as_run_in(step, phase) if phase else step
        job = replace(step.job, invariant=frozenset())
        code = self._once(make, job, *options)
        self.scratch_bytes = max(self.scratch_bytes, code.scratch_bytes)
        own = ["const Block& block", "u32 number", "u32* words"]
        declared = ", ".join([*own, *map(" ".join, parameters(job, code.writer))])
        name = self._define("step", f"LG_FN void @({declared}) {{\n{code.writer.text()}\n}}")
        given = ["block", "block.number" if phase else "0", self._words(code.mailbox_bytes)]
        return f"{name}({', '.join([*given, *self._arguments(step, phase, code.writer)])});"

    def _arguments(self, step: LaunchStep, phase: Phase | None, writer: Writer) -> Iterator[str]:
        """In the order of `parameters`."""
        job: Job = step.job
        for slot, buffer in buffers_of(step).items():
            type = memory_type(slot.dtype)
            if slot not in job.posted:
                yield self.pointer(buffer, type, self._entry)
                continue
            assert phase and phase.distributed
            words = most(_mailbox_words(buffer, slot.dtype.itemsize))
            self._mailboxes[buffer] = self._reserve(4 * words), slot.dtype.itemsize
            given = [self._entry(self._mailboxes[buffer][0])]
            steps = phase.distributed.steps
            if any(buffer in x.reads for x in steps[1:] if x.writes != step.writes):
                given.append(self.pointer(buffer, type, self._entry))
            yield f"block.mailbox<{type}>({', '.join(given)})"
        yield from map(self.size, writer.sizes, ["i64"] * len(writer.sizes))
        if job.checks:
            yield from ("&block.control().failed", self._entry(step.check_id))

    def pointer(self, buffer: Buffer, type: str, entry: Callable[[int], str]) -> str:
        if buffer in self.plan.offsets:
            return f"block.shared<{type}>({entry(self.plan.offsets[buffer] // SMEM_UNIT)})"
        return f"block.global<{type}>({entry(self.numbers[buffer])})"

    def _entry(self, value: int) -> str:
        self._entries.append(value)
        return f"at[{len(self._entries) - 1}]"

    def size(self, size: Size, type: str = "int") -> str:
        if isinstance(size, int):
            return str(size)
        number = self.sizes.setdefault(size, len(self.numbers) + 1 + len(self.sizes))
        return f"({type})block.arguments()[{number}]"

    def _reserve(self, nbytes: int) -> int:
        """A part of the workspace, as an entry has it."""
        start = self.workspace_bytes
        self.workspace_bytes += rounded_up(nbytes, self.unit)
        return start // self.unit

    def _words(self, nbytes: int) -> str:
        return f"block.words({self._entry(self._reserve(nbytes))})" if nbytes else "nullptr"

    def _define(self, prefix: str, text: str) -> str:
        return self.definitions.setdefault(text, f"{prefix}{len(self.definitions)}")

    def _once(self, make: Callable[..., T], *arguments: Hashable) -> T:
        if (key := (make, *arguments)) not in self._made:
            self._made[key] = make(*arguments)
        made: T = self._made[key]
        return made
