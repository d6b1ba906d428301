"""A router's softmax and top-k in one launch."""

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.graph import Node

NAME = "softmax_top_k"
# A warp holds the row, and each of its threads one result.
_MAX_LENGTH, _MAX_COUNT = 1024, 32
_WARPS = 4


def accept(node: Node, target: Target) -> Template | str:
    x = node.inputs[0].type
    if not (x.dtype == dtypes.float32 or dtypes.is_half(x.dtype)):
        return "takes float32, fp16 and bf16"
    if not (isinstance(x.shape[-1], int) and x.shape[-1] <= _MAX_LENGTH):
        return f"needs rows of a fixed length up to {_MAX_LENGTH}"
    if not 0 < node.params["count"] <= _MAX_COUNT:
        return f"keeps from 1 to {_MAX_COUNT} of a row"
    return Template(NAME, reuse=(1,))


def specs(job: Job, target: Target) -> list[KernelSpec]:
    io = Io(job)
    (x,), count = io.call.operands, dict(io.call.params)["count"]
    rows, length = dim.product(x.shape[:-1]), x.shape[-1]
    io.line(f"typedef {dtype_tag(x.dtype)} Dtype;")
    io.constants(LENGTH=length, COUNT=count, WARPS=_WARPS)
    io.sizes(rows=rows)
    io.load("load", 0, (rows, length))
    io.store((rows, count), name="store_value")
    io.store((rows, count), name="store_position", number=1)
    io.store((rows,), name="store_total", number=2)
    blocks = dim.ceildiv(rows, _WARPS)
    return [io.spec(NAME, blocks, 32 * _WARPS, header="scan_sort/softmax_top_k.cuh")]
