"""Finding the bias, and for cuBLASLt the residual, that a GEMM can add before it rounds.

Activations are left to our kernels: some of cuBLASLt's ReLUs turn NaN into 0, and its GELU is the
tanh form.
"""

from collections.abc import Sequence

from legato.compiler.backend import Backend, Library
from legato.compiler.passes.pattern import Pattern, Rules, op, repeated, var
from legato.compiler.passes.rewrite import apply_rules, build
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Op, Value
from legato.ops.core.apply import absent_params, operands_by_name
from legato.ops.core.array import Array
from legato.ops.linalg.fused_gemm import fused_gemm_p
from legato.ops.linalg.matmul import gemm_p, matmul_p
from legato.ops.shape.views import reshape_p


def fuse_gemm_epilogues(graph: Graph, backend: Backend) -> Graph:
    """A GLU can be the epilogue of FP8 GEMMs only once they are joined."""
    return apply_rules(graph, _RULES, backend=backend)


def _add_in_epilogue(
    node: Node, gemm: Node, result: Value, term: Value, builder: Builder, backend: Backend
) -> Sequence[Value] | None:
    type = gemm.output.type
    if result.type is not node.output.type or type.dtype != gemm.inputs[0].type.dtype:
        return None
    if not isinstance(backend.select(gemm), Library):
        return None
    given = operands_by_name(gemm_p, gemm.inputs, gemm.params)
    bias, residual = given.get("bias"), given.get("residual")
    if dim.same_shape(term.type.shape, type.shape[-1:]) and bias is None:
        if not dim.same_shape(result.type.shape[-1:], type.shape[-1:]):
            return None
        bias = term
    elif term.type is result.type and residual is None:
        (residual,) = builder.emit(reshape_p, [term], {"shape": type.shape}, [type])
    else:
        return None
    operands = [*gemm.inputs[:2], bias, residual]
    params = {**absent_params(operands), "tf32": gemm.params["tf32"]}
    fused = Node(gemm_p, filter(None, operands), params, [type], gemm.source)
    if not isinstance(backend.select(fused), Library):
        return None
    builder.nodes.append(fused)
    return builder.emit(reshape_p, fused.outputs, {"shape": result.type.shape}, [result.type])


def _add_to_accumulators(
    gemm: Node, result: Value, term: Value, node: Node, builder: Builder
) -> Sequence[Value] | None:
    """For the backend's own GEMM, into which all else fuses."""
    columns = gemm.output.type.shape[-1:]
    is_bias = dim.same(term.type.size, columns[0]) and all(
        dim.same_shape(x.type.shape[-1:], columns) for x in (term, result)
    )
    if not (is_bias and gemm.params.get("absent") and result.type is node.output.type):
        return None

    def added(a: Array, bias: Array, *weights: Array) -> Array:
        params = {name: gemm.params[name] for name in ("mn_major", "dtype")}
        return fused_gemm_p(a, bias.reshape(columns), *weights, **params).reshape(result.type.shape)

    return build(builder, added, gemm.inputs[0], term, *gemm.inputs[1:])


def _reshaped(gemms: tuple[Op, ...]) -> Pattern:
    gemm = op(gemms).used_once().node("gemm")
    return repeated(lambda inner: op(reshape_p, inner).used_once(), gemm, 4).named("result")


_RULES = Rules(
    [
        (_reshaped((matmul_p, gemm_p)) + var("term"), _add_in_epilogue),
        (_reshaped((fused_gemm_p,)) + var("term"), _add_to_accumulators),
    ]
)
