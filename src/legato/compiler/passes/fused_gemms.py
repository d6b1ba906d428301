"""Taking matmuls from the library for the backend's own GEMM, and aligning that one's operands."""

import functools
from collections.abc import Container, Mapping, Sequence

from legato.compiler.backend import VECTOR_BYTES, Backend, Library, Template
from legato.compiler.fusion.elements import role
from legato.compiler.fusion.followers import followers, new_states, users_of
from legato.compiler.fusion.strided import (
    as_matrix,
    broadcast_batch_axes,
    has_aligned_rows,
    is_transposed,
)
from legato.compiler.passes.rewrite import build, rewrite
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import constant_p, with_absent
from legato.ops.core.array import Array
from legato.ops.core.conversion import cast_p
from legato.ops.core.markers import prepack, stored
from legato.ops.linalg.fp8_matmul import scaled_gemm_p
from legato.ops.linalg.fused_gemm import fused_gemm_p
from legato.ops.linalg.matmul import matmul_p
from legato.ops.linalg.quantized import quantized_matmul_p
from legato.ops.shape.padding import pad_axis
from legato.ops.shape.views import broadcast_to, narrow, transpose_p


def has_epilogue(value: Value, users: Mapping[Value, list[Node]]) -> bool:
    """Whether more follows than the sums that a library can add."""
    return any(role(node) == "map" and node.op.name != "add" for node in followers(value, users))


def round_in_matmuls(graph: Graph) -> Graph:
    """Let a matmul round its own result, as a library can, unless a transpose must follow."""
    wide = {
        n
        for n in graph.all_nodes()
        if n.op is matmul_p and n.params["dtype"] != n.inputs[0].type.dtype
    }
    if not wide:
        return graph
    users, uses = users_of(graph), graph.use_counts()

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if node.op is not cast_p or original.inputs[0].node not in wide:
            return None
        matmul, type = node.inputs[0].node, node.output.type
        assert matmul
        is_moved = any(x.op is transpose_p for x in followers(original.output, users, ("view",)))
        is_own = uses[original.inputs[0]] == 1 and type.dtype == matmul.inputs[0].type.dtype
        # A batch can be transposed by swapping the operands, if its columns are then whole vectors.
        swaps = type.ndim > 2 and dim.same(type.shape[-2] * type.dtype.itemsize % VECTOR_BYTES, 0)
        if not is_own or (is_moved and not swaps):
            return None
        return builder.emit(matmul_p, matmul.inputs, {**matmul.params, "dtype": type.dtype}, [type])

    return rewrite(graph, rule, round_in_matmuls)


def joining_gemms(graph: Graph, backend: Backend) -> set[Node]:
    """Matmuls that would be GEMVs alone, but can be more columns of a GEMM of the same input."""
    matmuls = {
        n: backend.select(n) for n in graph.nodes if n.op is matmul_p and n.output.type.ndim == 2
    }
    gemms = {
        n.inputs[0]: n
        for n, x in matmuls.items()
        if isinstance(x, Library) and x.yields == "always"
    }

    def joins(node: Node) -> bool:
        (x, weight), source = node.inputs, as_matrix(node.inputs[1])[0].node
        if x not in gemms or not (source and source.op is constant_p):
            return False
        params = {"mn_major": (False, True), "absent": (1,)}
        operands = [x, weight, gemms[x].inputs[1]]
        return bool(backend.select(Node(fused_gemm_p, operands, params, [], None)))

    return {node for node, x in matmuls.items() if isinstance(x, Template) and joins(node)}


def choose_gemms(graph: Graph, backend: Backend, donated: Container[int] = ()) -> Graph:
    if not any(node.op is matmul_p for node in graph.all_nodes()):
        return graph
    users, states = users_of(graph), new_states(graph, donated)
    joining = joining_gemms(graph, backend)

    def fuses(value: Value) -> bool:
        is_update = states and any(x.output in states for x in followers(value, users))
        return not is_update and has_epilogue(value, users)

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        library = backend.select(node) if node.op is matmul_p else None
        yields = library.yields if isinstance(library, Library) else "never"
        is_taken = yields == "always" or (yields == "to an epilogue" and fuses(original.output))
        if not (is_taken or original in joining):
            return None
        params = {"mn_major": (False, True), "dtype": node.params["dtype"], "absent": (1,)}
        return builder.emit(fused_gemm_p, node.inputs, params, [node.output.type])

    return rewrite(graph, rule, functools.partial(choose_gemms, backend=backend))


def align_gemm_operands(graph: Graph) -> Graph:
    """Give each operand as it lies in memory, or as a copy whose rows are aligned.

    No pass may simplify views after this one.
    """
    if not any(
        node.op in (fused_gemm_p, scaled_gemm_p, quantized_matmul_p) for node in graph.all_nodes()
    ):
        return graph
    # Both gradients of a matmul read one copy of its cotangent.
    copies: dict[Value, Value] = {}

    def aligned(value: Value, swap: bool, builder: Builder) -> Value:
        if swap:
            value = _swapped(value, builder)
        if has_aligned_rows(value):
            return value
        if value not in copies:
            repeated = broadcast_batch_axes(value)
            (copies[value],) = build(builder, lambda x: _padded(x, repeated), value)
        return copies[value]

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if node.op in (scaled_gemm_p, quantized_matmul_p):
            # Only their matrices are copied.
            given = [aligned(x, False, builder) if x.type.ndim == 2 else x for x in node.inputs]
            return builder.emit(node.op, given, node.params, [node.output.type])
        if node.op is not fused_gemm_p:
            return None
        a, bias, *weights = with_absent(node.inputs, node.params.get("absent", ()))
        swaps = is_transposed(a), is_transposed(weights[0])
        operands = [aligned(a, swaps[0], builder), bias]
        operands += [aligned(weight, swaps[1], builder) for weight in weights]
        mn_major = tuple(x != y for x, y in zip(node.params["mn_major"], swaps, strict=True))
        params = {**node.params, "mn_major": mn_major}
        return builder.emit(fused_gemm_p, [*filter(None, operands)], params, [node.output.type])

    return rewrite(graph, rule, align_gemm_operands)


def _swapped(value: Value, builder: Builder) -> Value:
    rank, node = value.type.ndim, value.node
    axes = (*range(rank - 2), rank - 1, rank - 2)
    is_swapped = node and node.op is transpose_p and node.params["axes"] == axes
    return node.inputs[0] if node and is_swapped else build(builder, lambda x: x.mT, value)[0]


def _padded(x: Array, repeated: Sequence[int]) -> Array:
    """`x` as a view of an array whose rows are whole vectors, and that has no `repeated` axis."""
    distinct = functools.reduce(lambda y, axis: narrow(y, axis, 0, 1), repeated, x)
    missing = -x.shape[-1] % (VECTOR_BYTES // x.dtype.itemsize)
    copy = prepack(stored(pad_axis(distinct, -1, 0, missing)))
    return broadcast_to(narrow(copy, x.ndim - 1, 0, x.shape[-1]), x.shape)
