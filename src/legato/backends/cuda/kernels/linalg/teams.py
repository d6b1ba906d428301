"""How many threads share a small matrix, and how many such teams a block has."""

from dataclasses import dataclass

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.target import Target
from legato.compiler.backend import VECTOR_BYTES
from legato.ir import dim
from legato.ir.dim import Size
from legato.loops.printer import c_type

WARP = 32
# Of a block of teams that each fit a warp. Small blocks spread a small batch over more SMs.
_THREADS = 64
# What the banks of shared memory span, and what a reduction needs there for each warp.
_BANKS_BYTES, _PARTIAL_BYTES = 128, 16


@dataclass(frozen=True)
class Team:
    """That of `team.cuh`."""

    row_threads: int
    column_threads: int
    #: The shared memory that it needs, and the size of a matrix's element.
    needed_bytes: int
    itemsize: int

    @property
    def size(self) -> int:
        return self.row_threads * self.column_threads

    @property
    def threads(self) -> int:
        return _THREADS if self.size <= WARP else self.size

    @property
    def pitch(self) -> int:
        """The bytes from one team's memory to the next's. Their lines fall in different banks."""
        offset = max(self.size * self.itemsize, VECTOR_BYTES) % _BANKS_BYTES
        return self.needed_bytes + (offset - self.needed_bytes) % _BANKS_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.threads // self.size * self.pitch + self.threads // WARP * _PARTIAL_BYTES

    def fits(self, target: Target) -> bool:
        return self.shared_bytes <= target.smem_per_block

    def spec(self, io: Io, name: str, header: str, tasks: Size) -> KernelSpec:
        """The launch with a team for each task. Its matrices are the first operand and result."""
        a = io.call.operands[0]
        io.line(f"typedef {c_type(a.dtype)} T;")
        io.constants(ROW_THREADS=self.row_threads, TEAM_THREADS=self.size)
        io.constants(THREADS=self.threads, TEAM_BYTES=self.pitch)
        io.sizes(tasks=tasks)
        io.load("load", 0, a.shape)
        io.store(io.call.results[0].shape)
        blocks = dim.ceildiv(tasks, self.threads // self.size)
        return io.spec(name, blocks, self.threads, header=header, shared_bytes=self.shared_bytes)
