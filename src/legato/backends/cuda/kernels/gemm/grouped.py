"""The kernels of a mixture of experts."""

from typing import Any

from legato.backends.cuda.kernels.gemm import grouped_gemm, grouped_gemv
from legato.backends.cuda.kernels.scan_sort import softmax_top_k
from legato.ops.linalg.grouped_matmul import grouped_gemm_p, grouped_wgrad_p
from legato.ops.nn.fused_grouped_gemm import fused_grouped_gemm_p
from legato.ops.nn.softmax_top_k import softmax_top_k_p

_GEMM = (grouped_gemm.sorted_gemm_p.name, grouped_gemm.accept, grouped_gemm.specs)
_WGRAD = (grouped_gemm.sorted_wgrad_p.name, grouped_gemm.accept_wgrad, grouped_gemm.wgrad_specs)
_FORWARD = [(grouped_gemv.NAME, grouped_gemv.accept, grouped_gemv.specs), _GEMM]

#: By op: each template's name, `accept` and `variants`, in order of preference.
TEMPLATES: dict[Any, list[tuple[str, Any, Any]]] = {
    grouped_gemm_p: _FORWARD,
    fused_grouped_gemm_p: _FORWARD,
    grouped_gemm.sorted_gemm_p: [_GEMM],
    grouped_wgrad_p: [_WGRAD],
    grouped_gemm.sorted_wgrad_p: [_WGRAD],
    grouped_gemm.group_offsets_p: [
        (grouped_gemm.group_offsets_p.name, grouped_gemm.accept_offsets, grouped_gemm.offsets_specs)
    ],
    softmax_top_k_p: [(softmax_top_k.NAME, softmax_top_k.accept, softmax_top_k.specs)],
}
DECOMPOSITIONS: dict[Any, Any] = {}
