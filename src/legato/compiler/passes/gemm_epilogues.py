"""Finding the bias and residual that cuBLASLt can add in a GEMM's epilogue.

Activations are left to our kernels: some of cuBLASLt's ReLUs turn NaN into 0, and its GELU is the
tanh form.
"""

from collections.abc import Sequence

from legato.compiler.backend import Backend, Library
from legato.compiler.passes.pattern import Rules, op, repeated, var
from legato.compiler.passes.rewrite import apply_rules
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import absent_params, operands_by_name
from legato.ops.linalg.matmul import gemm_p, matmul_p
from legato.ops.shape.views import reshape_p


def fuse_gemm_epilogues(graph: Graph, backend: Backend) -> Graph:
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


_GEMM = op((matmul_p, gemm_p)).used_once().node("gemm")
_RESULT = repeated(lambda inner: op(reshape_p, inner).used_once(), _GEMM, 4).named("result")
_RULES = Rules([(_RESULT + var("term"), _add_in_epilogue)])
