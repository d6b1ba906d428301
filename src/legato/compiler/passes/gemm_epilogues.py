"""Finding the bias and residual that a library product can add to its own result.

Activations are left to our kernels: some of cuBLASLt's ReLUs turn NaN into 0, and its GELU is the
tanh form.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from legato.compiler.backend import Backend, Library
from legato.compiler.passes.rewrite import rewrite
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.linalg.matmul import gemm_p, matmul_p
from legato.ops.shape.views import reshape_p


@dataclass(frozen=True)
class _Product:
    """A product and what has been added to it so far."""

    node: Node
    bias: Value | None = None
    residual: Value | None = None


def absorb_epilogues(graph: Graph, backend: Backend) -> Graph:
    uses = graph.use_counts()
    # The values that are such a product, perhaps reshaped, and that have no second use.
    open_products: dict[Value, _Product] = {}

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        product, results = None, None
        if node.op is matmul_p and isinstance(backend.select(node), Library):
            if node.output.type.dtype == node.inputs[0].type.dtype:
                product = _Product(node)
        elif node.op is reshape_p:
            product = open_products.get(node.inputs[0])
        elif node.op.name == "add" and (extended := _extend(node, open_products)):
            results = _emit(extended, node, builder, backend)
            product = extended if results else None
        if product and uses[original.output] == 1:
            open_products[(results or node.outputs)[0]] = product
        return results

    return rewrite(graph, rule, lambda subgraph: absorb_epilogues(subgraph, backend))


def _extend(node: Node, open_products: dict[Value, _Product]) -> _Product | None:
    for value, other in (node.inputs, node.inputs[::-1]):
        product = open_products.get(value)
        if product is None or value.type is not node.output.type:
            continue
        columns = product.node.output.type.shape[-1:]
        if dim.same_shape(other.type.shape, columns) and product.bias is None:
            if dim.same_shape(value.type.shape[-1:], columns):
                return replace(product, bias=other)
        elif other.type is value.type and product.residual is None:
            return replace(product, residual=other)
    return None


def _emit(
    product: _Product, node: Node, builder: Builder, backend: Backend
) -> Sequence[Value] | None:
    type = product.node.output.type
    residual = product.residual
    if residual is not None:
        (residual,) = builder.emit(reshape_p, [residual], {"shape": type.shape}, [type])
    operands = [*product.node.inputs, product.bias, residual]
    absent = tuple(i for i, x in enumerate(operands) if x is None)
    params = {"absent": absent, "tf32": product.node.params["tf32"]}
    gemm = Node(gemm_p, filter(None, operands), params, [type], product.node.source)
    if not isinstance(backend.select(gemm), Library):
        return None
    builder.nodes.append(gemm)
    return builder.emit(
        reshape_p, gemm.outputs, {"shape": node.output.type.shape}, [node.output.type]
    )
