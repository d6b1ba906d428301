"""Fewer launches for a mixture of experts: one for the router's choice, and two for the experts.

Each fusion is made only where the backend has a kernel for its result.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from legato.compiler.backend import Backend
from legato.compiler.fusion.followers import followers, users_of
from legato.compiler.fusion.strided import unreshaped
from legato.compiler.passes.horizontal_fusion import NORMS
from legato.compiler.passes.pattern import ANY, Pattern, Rules, op, var
from legato.compiler.passes.rewrite import apply_rules, build, rewrite
from legato.ir import dim, dtypes
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import absent_params, to_value, traced, with_absent
from legato.ops.core.array import Array
from legato.ops.core.conversion import cast_p
from legato.ops.linalg.grouped_matmul import grouped_gemm_p
from legato.ops.nn.fused_grouped_gemm import fused_grouped_gemm_p
from legato.ops.nn.softmax import softmax_p
from legato.ops.nn.softmax_top_k import softmax_top_k_p
from legato.ops.reduce.reductions import reduce_p
from legato.ops.reduce.sorting import argsort_p, sorted_p
from legato.ops.shape.views import broadcast_to, reshape_p, transpose_p


def fuse_routers(graph: Graph, backend: Backend) -> Graph:
    """A softmax, its top-k and their sum. This comes before any of them is expanded."""
    ops = {node.op for node in graph.all_nodes()}
    if softmax_p not in ops or ops.isdisjoint((sorted_p, argsort_p)):
        return graph
    return apply_rules(graph, _ROUTER_RULES, backend=backend)


def _chosen(node: Node, softmax: Node, builder: Builder, backend: Backend) -> list[Value] | None:
    """The values and the positions each get a node, and `simplify` shares it."""
    params, last = {"count": node.params["count"]}, node.output.type.ndim - 1
    is_top_k = node.params["descending"] and params["count"] is not None
    if not (is_top_k and node.params["axis"] == softmax.params["axis"] == last):
        return None
    if not backend.select(Node(softmax_top_k_p, softmax.inputs, params, [], None)):
        return None
    return [builder.emit(softmax_top_k_p, softmax.inputs, params)[node.op is argsort_p]]


def _total(node: Node, router: Node) -> list[Value] | None:
    return [router.outputs[2]] if _sums_axis(node, -1) else None


def _sums_axis(node: Node, axis: int) -> bool:
    return node.params == {"kind": "sum", "axes": (node.inputs[0].type.ndim + axis,)}


_TOP_VALUES = ANY.when(lambda x: x.node and x.node.op is softmax_top_k_p and x is x.node.outputs[0])
_ROUTER_RULES = Rules(
    [
        (op((sorted_p, argsort_p), op(softmax_p).node("softmax")), _chosen),
        (op(reduce_p, _TOP_VALUES.node("router")), _total),
    ]
)


def fuse_experts(graph: Graph, backend: Backend) -> Graph:
    """For a graph whose norms and grouped GEMMs are still whole."""
    graph = apply_rules(graph, _TRANSPOSE_RULES)
    return apply_rules(_join_gates(graph, backend), _EXPERT_RULES, backend=backend)


@dataclass(frozen=True)
class _Fused:
    """The operands and parameters of a `fused_grouped_gemm_p`."""

    x: Value
    groups: Value
    stored: tuple[Value, ...]
    count: int = 1
    norm: Node | None = None
    shares: Value | None = None

    @classmethod
    def of(cls, *gemms: Node) -> "_Fused":
        x, groups, *_ = gemms[0].inputs
        return cls(x, groups, tuple(part for node in gemms for part in node.inputs[2:]), len(gemms))

    def _operands(self) -> list[Value | None]:
        given = (
            with_absent(self.norm.inputs, self.norm.params.get("absent", ())) if self.norm else []
        )
        return [self.x, self.groups, *[*given[1:], None, None][:2], self.shares, *self.stored]

    def _params(self) -> dict[str, Any]:
        norm, eps = (NORMS[self.norm.op], self.norm.params["eps"]) if self.norm else (None, 0.0)
        return {"count": self.count, "norm": norm, "eps": eps, **absent_params(self._operands())}

    def has_kernel(self, backend: Backend) -> bool:
        inputs = filter(None, self._operands())
        return bool(backend.select(Node(fused_grouped_gemm_p, inputs, self._params(), [], None)))

    def with_norm(self, backend: Backend, builder: Builder) -> "_Fused":
        """The router reads the norm too, but its GEMV can also compute it."""
        norm = unreshaped(self.x).node
        if not (norm and norm.op in NORMS and norm.params["rank"] == 1):
            return self
        shape = self.x.type.shape
        if not dim.same(norm.output.type.shape[-1], shape[1]):
            return self
        (x,) = build(builder, lambda x: x.reshape(shape), norm.inputs[0])
        fused = replace(self, x=x, norm=norm)
        is_narrow = all(dtypes.widened(v.type.dtype) == dtypes.float32 for v in norm.inputs)
        return fused if is_narrow and fused.has_kernel(backend) else self

    def emit(self, builder: Builder) -> Array:
        inputs = list(filter(None, self._operands()))
        return traced(builder.emit(fused_grouped_gemm_p, inputs, self._params())[0], builder)


def _gates(graph: Graph, backend: Backend) -> Iterator[tuple[Node, Node]]:
    """Pairs of GEMMs of the same rows that meet in an elementwise op, as a GLU's do."""
    families, users = defaultdict[object, list[Node]](list), users_of(graph)
    for node in graph.nodes:
        if node.op is grouped_gemm_p and not node.params["transposed"]:
            families[*node.inputs[:2], *(part.type for part in node.inputs[2:])].append(node)
    for family in families.values():
        for gate, up in zip(family[::2], family[1::2], strict=False):
            reached = set(followers(gate.output, users))
            meet = not reached.isdisjoint(followers(up.output, users))
            is_ready = all(x.op is not grouped_gemm_p for x in graph.nodes_for(up.inputs[2:]))
            if meet and is_ready and _Fused.of(gate, up).has_kernel(backend):
                yield gate, up


def _join_gates(graph: Graph, backend: Backend) -> Graph:
    partners = dict(_gates(graph, backend))
    # The second's weights may be made after the first, where the two now run.
    order: dict[Node, None] = {}
    for node in graph.nodes:
        early = graph.nodes_for(partners[node].inputs[2:]) if node in partners else ()
        order.update(dict.fromkeys([*early, node]))
    values: dict[Value, Value] = {}

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if not values:
            values.update(zip(graph.inputs, builder.inputs, strict=True))
        if up := partners.get(original):
            stored = (*node.inputs[2:], *(values[part] for part in up.inputs[2:]))
            joined = _Fused(node.inputs[0], node.inputs[1], stored, count=2)
            both, half = joined.with_norm(backend, builder).emit(builder), up.output.type.shape[2]
            values[original.output] = to_value(both[..., :half], builder)
            values[up.output] = to_value(both[..., half:], builder)
        if original.outputs and original.outputs[0] in values:
            return [values[original.output]]
        values.update(zip(original.outputs, node.outputs, strict=True))
        return None

    return rewrite(replace(graph, nodes=tuple(order)), rule, lambda x: _join_gates(x, backend))


def _flipped(node: Node, x: Value, groups: Value, weights: Value, builder: Builder) -> list[Value]:
    params = {"transposed": not node.params["transposed"]}
    return list(builder.emit(grouped_gemm_p, [x, groups, weights], params))


def _after_norm(node: Node, builder: Builder, backend: Backend) -> list[Value] | None:
    fused = _Fused.of(node).with_norm(backend, builder)
    return [to_value(fused.emit(builder), builder)] if fused.norm else None


def _weighted_sum(
    node: Node, gemm: Node, rows: Value, shares: Value, builder: Builder, backend: Backend
) -> list[Value] | None:
    shape = node.inputs[0].type.shape
    is_by_row = _sums_axis(node, -2) and dim.same_shape(shares.type.shape[-1:], (1,))
    same_rows = dim.same_shape(rows.type.shape, shape)
    if not (is_by_row and same_rows and dim.same(shape[-1], gemm.output.type.shape[2])):
        return None
    *outer, slots, _ = shape
    spread = broadcast_to(traced(shares, builder), (*outer, slots, 1))
    table = to_value(spread.reshape(dim.product(outer), slots), builder)
    fused = replace(_Fused.of(gemm), shares=table)
    if not fused.has_kernel(backend):
        return None
    return [to_value(fused.emit(builder).reshape(node.output.type.shape), builder)]


def _perhaps(kind: Any, inner: Pattern) -> Pattern:
    return op(kind, inner).used_once() | inner


_SWAPPED = op(transpose_p, var("weights")).when(lambda x: x.node.params["axes"] == (0, 2, 1))
_TRANSPOSE_RULES = Rules([(op(grouped_gemm_p, var("x"), var("groups"), _SWAPPED), _flipped)])

_GEMM = op(grouped_gemm_p).when(lambda x: not x.node.params["transposed"])
_ROWS = _perhaps(cast_p, _perhaps(reshape_p, _GEMM.used_once().node("gemm"))).named("rows")
_EXPERT_RULES = Rules(
    [(_GEMM, _after_norm), (op(reduce_p, (_ROWS * var("shares")).used_once()), _weighted_sum)]
)
