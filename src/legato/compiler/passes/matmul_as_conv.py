"""Giving a matmul to the convolution kernels, where the backend says that they beat its library."""

import functools
from collections.abc import Sequence

from legato.compiler.backend import Backend, Library
from legato.compiler.fusion.strided import is_transposed
from legato.compiler.passes.conv_lowering import POINTWISE
from legato.compiler.passes.rewrite import build, rewrite
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.array import Array
from legato.ops.linalg.matmul import matmul_p
from legato.ops.nn.conv.conv_nhwc import conv_fprop_p, conv_wgrad_p


def convolve_matmuls(graph: Graph, backend: Backend) -> Graph:
    if not any(node.op is matmul_p for node in graph.all_nodes()):
        return graph

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        library = backend.select(node) if node.op is matmul_p else None
        if not (isinstance(library, Library) and library.yields_to_conv):
            return None
        form = _as_wgrad if lies_as_wgrad(node) else _as_fprop
        return build(builder, lambda a, b: form(a, b).reshape(node.output.type.shape), *node.inputs)

    return rewrite(graph, rule, functools.partial(convolve_matmuls, backend=backend))


def lies_as_wgrad(matmul: Node) -> bool:
    """Whether K is the outer axis of both operands in memory."""
    a, b = matmul.inputs
    return is_transposed(a) and not is_transposed(b)


def _as_fprop(a: Array, b: Array) -> Array:
    """It reads both operands along K, and copies one that lies the other way."""
    filters = b.mT.reshape(b.shape[-1], 1, b.shape[-2])
    return conv_fprop_p(_image(a), filters, tf32=False, **POINTWISE)


def _as_wgrad(a: Array, b: Array) -> Array:
    return conv_wgrad_p(_image(b), _image(a.mT), kernel=(1,), pieces=1, tf32=False, **POINTWISE)


def _image(matrix: Array) -> Array:
    return matrix.reshape(1, *matrix.shape[-2:])
