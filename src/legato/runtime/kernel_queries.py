"""What a model may ask the backend, to choose between programs that give the same result."""

from collections.abc import Callable
from typing import Any

from legato.backends.cuda.backend import CudaBackend
from legato.backends.cuda.kernels.gemm import gemv
from legato.backends.cuda.nvrtc import parse_target
from legato.backends.cuda.target import Target
from legato.ir.builder import Builder
from legato.ir.graph import TensorType
from legato.ops.core.apply import trace
from legato.ops.core.arguments import as_shape
from legato.runtime.devices import get_device
from legato.runtime.signature import Spec


def has_kernel(
    op: Callable[..., Any], *specs: Spec, device: str | None = None, target: str | None = None
) -> bool:
    """Whether `op` of such arrays has a tuned kernel on `device`, or on the GPU `target`.

    `op` is a function such as `lg.nn.attention`, and the kernel is that of its last op. Without
    one, it runs as simpler ops. The sizes must be fixed. No program is compiled.
    """
    if target is None:
        backend = get_device(device).backend()
    else:
        backend = CudaBackend(Target.of(parse_target(target)))
    types = [TensorType(as_shape("has_kernel", x.shape), x.dtype) for x in specs]
    node = trace(lambda *arrays: [op(*arrays)], types, Builder()).outputs[0].node
    return bool(backend and node and backend.select(node))


def batch_buckets() -> tuple[int, ...]:
    """The numbers of rows, in rising order, up to which a matmul may get a faster kernel.

    Kernels are chosen by the bound of a dynamic size. So it can pay to keep a program for each
    `lg.Dim("batch", max=bucket)`, beside one with no bound.
    """
    return gemv.ROW_LIMITS
