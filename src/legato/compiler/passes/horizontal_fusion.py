"""Horizontal fusion: merging matmuls that share their left operand, as those of Q, K and V do."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from legato.compiler.backend import VECTOR_BYTES, Backend, Library, Template
from legato.compiler.fusion.elements import role
from legato.compiler.fusion.followers import followers, users_of
from legato.compiler.fusion.strided import as_matrix, unreshaped
from legato.compiler.passes.fused_gemms import has_epilogue, joining_gemms
from legato.compiler.passes.merging import (
    MAX_MERGED,
    Merge,
    apply_merges,
    split_columns,
    values_at_hand,
)
from legato.compiler.passes.weight_prepack import fixed_values
from legato.ir import dim, dtypes
from legato.ir.graph import Graph, Node, Op, Value
from legato.ops.core.apply import (
    Composite,
    constant_p,
    operands_by_name,
    with_absent,
)
from legato.ops.core.array import Array
from legato.ops.core.markers import prepack
from legato.ops.core.tracing import types_of
from legato.ops.linalg.fused_gemm import fused_gemm_p
from legato.ops.linalg.matmul import bmm, gemm_p, matmul_p
from legato.ops.linalg.quantized import quantized_matmul_p
from legato.ops.nn.norm_linear import projections_p, quantized_projections_p
from legato.ops.nn.norms import layer_norm_p, rms_norm_p
from legato.ops.shape.creation import zeros
from legato.ops.shape.views import concat, reshape_p, slice_p

#: The norms that projections can include.
NORMS: dict[Op, str] = {layer_norm_p: "layer", rms_norm_p: "rms"}
# The bytes of weights that may be copied to join them. Larger GEMMs fill the device alone.
_MAX_JOINED = 16 << 20


def merge_projections(graph: Graph, backend: Backend) -> Graph:
    """Give small-M matmuls, with the norm that only they read, to one template."""

    def merges(graph: Graph) -> Iterator[Merge]:
        users, joining = _users(graph), joining_gemms(graph, backend)

        def is_gemv(node: Node) -> bool:
            return node not in joining and isinstance(backend.select(node), Template)

        quantized = _families(graph, is_gemv, (quantized_matmul_p,))
        for family in (*_families(graph, is_gemv), *quantized):
            norm = unreshaped(family[0].inputs[0]).node
            norms = [norm] if norm and _only_feeds(norm, family, users) else []
            for first in range(0, len(family), MAX_MERGED):
                matmuls = family[first : first + MAX_MERGED]
                choices = (
                    _projections(matmuls, n, backend)
                    for n in [*norms, *[None] * (len(matmuls) > 1)]
                )
                yield from itertools.islice(filter(None, choices), 1)

    return apply_merges(graph, merges)


def _projections(matmuls: Sequence[Node], norm: Node | None, backend: Backend) -> Merge | None:
    """Their merge, if the backend has an implementation for it."""
    x, weights = matmuls[0].inputs[0], [value for node in matmuls for value in node.inputs[1:]]
    op = quantized_projections_p if matmuls[0].op is quantized_matmul_p else projections_p
    given = with_absent(norm.inputs, norm.params.get("absent", ())) if norm else [x]
    source, *vectors = [*given, None, None][:3]
    params: dict[str, Any] = {
        "norm": norm and NORMS[norm.op],
        "eps": norm.params["eps"] if norm else 0.0,
    }
    absent = tuple(n for n, vector in enumerate(vectors, 1) if vector is None)
    inputs, types = filter(None, [x, *vectors, *weights]), types_of(n.output for n in matmuls)
    if not backend.select(Node(op, inputs, {**params, "absent": absent}, types, None)):
        return None
    function = functools.partial(_project, op, shape=x.type.shape, **params)
    return Merge(matmuls, [source, *vectors, *weights], function)


def _project(
    op: Composite, x: Array, *rest: Array | None, shape: dim.Shape, **params: Any
) -> Sequence[Array]:
    return op.many(x.reshape(shape), *rest, **params)


def _only_feeds(norm: Node, matmuls: Sequence[Node], users: dict[Value, set[Node | None]]) -> bool:
    if norm.op not in NORMS or norm.params["rank"] != 1 or users[norm.output] != set(matmuls):
        return False
    same_rows = dim.same(norm.output.type.shape[-1], matmuls[0].inputs[0].type.shape[-1])
    return same_rows and all(dtypes.widened(v.type.dtype) == dtypes.float32 for v in norm.inputs)


def join_gemms(graph: Graph, backend: Backend) -> Graph:
    """Make one cuBLASLt GEMM of those with fixed weights whose results are read through views."""

    def merges(graph: Graph) -> Iterator[Merge]:
        users, fixed = _users(graph), fixed_values(graph)

        def joins(node: Node) -> bool:
            implementation = backend.select(node)
            if not (isinstance(implementation, Library) and implementation.joins):
                return False
            no_residual = operands_by_name(gemm_p, node.inputs, node.params).get("residual") is None
            fusing = all(n and role(n) not in ("opaque", "update") for n in users[node.output])
            # Any other width would leave the joined rows unaligned.
            type = node.output.type
            aligned = dim.same(type.shape[-1] * type.dtype.itemsize % VECTOR_BYTES, 0)
            held = fixed.issuperset(node.inputs[1:]) and _is_stored(node.inputs[1])
            return no_residual and fusing and aligned and held

        for matmuls in _families(graph, joins):
            x, weights = matmuls[0].inputs[0], [node.inputs[1] for node in matmuls]
            if len(matmuls) > 1 and sum(w.type.nbytes for w in weights) <= _MAX_JOINED:
                biases = [(*node.inputs, None)[2] for node in matmuls]
                function = functools.partial(_joined, tf32=matmuls[0].params["tf32"])
                yield Merge(matmuls, [x, *weights, *biases], function)

    return apply_merges(graph, merges)


def join_fused_gemms(graph: Graph, backend: Backend) -> Graph:
    """Give the backend's own GEMM several weights, which it reads where they lie."""

    def merges(graph: Graph) -> Iterator[Merge]:
        users, results = users_of(graph), set(graph.outputs)

        def joins(node: Node) -> bool:
            # A part of the joined result would have to be copied out.
            whole = [node.output, *(x.output for x in followers(node.output, users, ("view",)))]
            direct = [user for value in whole for user in users[value] if role(user) == "opaque"]
            takes_views = all(isinstance(backend.select(user), Template) for user in direct)
            is_plain = node.op is quantized_matmul_p or (
                node.params["mn_major"] == (False, True)
                and len(node.inputs) + len(node.params.get("absent", ())) == 3
            )
            return is_plain and takes_views and results.isdisjoint(whole)

        def loses_epilogue(node: Node) -> bool:
            """RoPE and norms read an element more than once, so they are kernels either way."""
            readers = (x for y in followers(node.output, users) for x in (y, *users[y.output]))
            apart = any(x.op is slice_p or role(x) == "reduce" for x in readers)
            return has_epilogue(node.output, users) and not apart

        quantized = _families(graph, joins, (quantized_matmul_p,))
        for family in (*_families(graph, joins, (fused_gemm_p,)), *_joinable(quantized, backend)):
            reached = [set(followers(node.output, users)) for node in family]
            is_gate = len(family) == 2 and not reached[0].isdisjoint(reached[1])
            gemms = [x for x in family if is_gate or not loses_epilogue(x)]
            join = _quantized_side_by_side if family[0].op is quantized_matmul_p else _side_by_side
            if len(gemms) > 1 and (merge := join(gemms[:MAX_MERGED], backend)):
                yield merge

    return apply_merges(graph, merges)


def _side_by_side(gemms: Sequence[Node], backend: Backend) -> Merge | None:
    parts = [with_absent(node.inputs, node.params.get("absent", ())) for node in gemms]
    (x, *_), biases, weights = zip(*parts, strict=True)
    if not backend.select(
        Node(fused_gemm_p, [x, *weights], {**gemms[0].params, "absent": (1,)}, [], None)
    ):
        return None

    def joined(x: Array, *rest: Any) -> list[Array]:
        weights, biases = rest[: len(gemms)], rest[len(gemms) :]
        bias = _joined_bias(x, weights, biases)
        whole = fused_gemm_p(x, bias, *weights, mn_major=(False, True), dtype=x.dtype)
        return split_columns(whole, (w.shape[1] for w in weights))

    return Merge(gemms, [x, *weights, *biases], joined)


def _joinable(families: Iterable[list[Node]], backend: Backend) -> Iterator[list[Node]]:
    """Each family of quantised matmuls or, if it cannot be one, its parts that have one format."""
    for family in families:
        is_whole, parts = (
            _quantized_side_by_side(family, backend),
            defaultdict[object, list[Node]](list),
        )
        for node in family:
            formats = tuple((x.type.dtype, x.type.shape[1:]) for x in node.inputs[1:])
            parts[None if is_whole else formats].append(node)
        yield from parts.values()


def _quantized_side_by_side(gemms: Sequence[Node], backend: Backend) -> Merge | None:
    operands = [gemms[0].inputs[0], *(value for node in gemms for value in node.inputs[1:])]
    if not isinstance(
        backend.select(Node(quantized_matmul_p, operands, gemms[0].params, [], None)), Template
    ):
        return None
    widths = [node.output.type.shape[1] for node in gemms]
    return Merge(
        gemms,
        operands,
        lambda *xs: split_columns(quantized_matmul_p(*xs, **gemms[0].params), widths),
    )


def _is_stored(weight: Value) -> bool:
    """Whether it is a view of a constant. Weights that are packed must stay so."""
    node = as_matrix(weight)[0].node
    return node is not None and node.op is constant_p


def _joined(x: Array, *rest: Any, tf32: bool) -> list[Array]:
    weights, biases = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    weight, widths = prepack(concat([w.T for w in weights])).T, [w.shape[1] for w in weights]
    if (bias := _joined_bias(x, weights, biases)) is None:
        return split_columns(bmm(x, weight, tf32=tf32), widths)
    return split_columns(gemm_p(x, weight, prepack(bias), None, tf32=tf32), widths)


def _joined_bias(
    x: Array, weights: Sequence[Array], biases: Sequence[Array | None]
) -> Array | None:
    if all(bias is None for bias in biases):
        return None
    pairs = zip(weights, biases, strict=True)
    return concat([zeros(w.shape[1], x.dtype) if b is None else b for w, b in pairs])


def _users(graph: Graph) -> dict[Value, set[Node | None]]:
    """For each value the nodes that use it, looking through reshapes, and None for a result."""
    users = defaultdict[Value, set[Node | None]](set, {value: {None} for value in graph.outputs})
    for node in reversed(graph.nodes):
        for value in node.inputs:
            users[value] |= users[node.output] if node.op is reshape_p else {node}
    return users


def _families(
    graph: Graph, wanted: Callable[[Node], bool], ops: tuple[Op, ...] = (matmul_p, gemm_p)
) -> list[list[Node]]:
    """The matmuls that could all be computed where the first of them is."""
    families = defaultdict[object, list[Node]](list)
    at_hand = values_at_hand(graph)
    for node in graph.nodes:
        if node.op not in ops:
            continue
        x, *rest = node.inputs
        if x.type.ndim == 2 and x.type.dtype == node.output.type.dtype and wanted(node):
            families[(x, node.params.get("tf32")) if at_hand.issuperset(rest) else node].append(
                node
            )
    return list(families.values())
