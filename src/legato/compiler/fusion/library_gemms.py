"""Giving a GEMM back to the library, if it was taken for an epilogue that then did not fuse."""

from legato.compiler.backend import VECTOR_BYTES, Backend, Library
from legato.ir import dim
from legato.ir.graph import Node, TensorType, Value
from legato.ops.linalg.fused_gemm import fused_gemm_p
from legato.ops.linalg.matmul import matmul_p
from legato.ops.shape.views import transpose_p


def library_for(node: Node, backend: Backend) -> Library | None:
    if node.op is not fused_gemm_p or len(node.inputs) != 2:
        return None
    # The library's kernels for rows that are not whole vectors are slow, even if those are padded.
    lengths = (x.type.shape[-1] * x.type.dtype.itemsize for x in node.inputs)
    if not all(dim.same(length % VECTOR_BYTES, 0) for length in lengths):
        return None
    type = node.output.type
    matmul = Node(matmul_p, factors(node), {"dtype": type.dtype, "tf32": False}, [type], None)
    found = backend.select(matmul)
    return found if isinstance(found, Library) and found.yields != "always" else None


def factors(gemm: Node) -> tuple[Value, Value]:
    """Its matrices, as [..., M, K] and [..., K, N]."""
    a, b = gemm.inputs[:2]
    if gemm.op is not fused_gemm_p:
        return a, b
    a_mn_major, b_mn_major = gemm.params["mn_major"]
    return _swapped(a) if a_mn_major else a, b if b_mn_major else _swapped(b)


def _swapped(value: Value) -> Value:
    """A view that is in no graph, and only tells where the elements lie."""
    rank, shape = value.type.ndim, value.type.shape
    axes = (*range(rank - 2), rank - 1, rank - 2)
    type = TensorType((shape[axis] for axis in axes), value.type.dtype)
    return Node(transpose_p, [value], {"axes": axes}, [type], None).output
