"""Forced alignment, as a sweep that keeps three bits for each frame and label, and a backtrace."""

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.alignment import ctc, wavefront
from legato.backends.cuda.target import Target
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.graph import TensorType
from legato.ops.core.apply import apply
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.nn.alignment.ctc import Trellis
from legato.ops.nn.alignment.forced_align import bounded, checked_end, path_through

backtrace_p = KernelOp(name="viterbi_backtrace")


def align(x: Array, targets: Array, frames: Array, labels: Array, *, blank: int) -> list[Array]:
    trellis = Trellis.of("forced_align", x, targets, frames, labels, blank)
    batch, length, _ = x.shape
    shape = batch, wavefront.CHUNK + length + 1, dim.ceildiv(targets.shape[1] + 1, 32), 4
    type = TensorType(shape, dtypes.uint32)
    last, table = ctc.sweep(wavefront.viterbi_p, trellis, x, type, bounded)
    given = table, trellis.frame_counts, checked_end(last, last >= 0)
    states = apply(backtrace_p, *given, results=(TensorType((batch, length), dtypes.int32),))
    return path_through(trellis, x, states)


def backtrace_specs(job: Job, target: Target) -> list[KernelSpec]:
    io = Io(job)
    batch, frames = io.call.result.shape
    io.load("load_table", 0, io.call.operands[0].shape, 4)
    io.load("load_frames", 1, (batch,))
    io.load("load_last", 2, (batch,))
    io.store((batch, frames))
    io.constants(CHUNK=wavefront.CHUNK)
    io.sizes(frames=frames)
    return [io.spec(backtrace_p.name, batch, 32, header="alignment/viterbi.cuh")]
