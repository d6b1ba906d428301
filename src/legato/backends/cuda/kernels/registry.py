"""The table from each op to its kernel templates, in order of preference."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.alignment import class_sums, ctc, rnnt, viterbi, wavefront
from legato.backends.cuda.kernels.attention import (
    decode_large_head,
    flash,
    flash_bwd,
    flash_decode,
    persistent,
    split_kv,
)
from legato.backends.cuda.kernels.conv import direct, few_inputs, implicit_gemm
from legato.backends.cuda.kernels.fft import fft, four_step, mel
from legato.backends.cuda.kernels.gemm import (
    fp8,
    gemm,
    gemv,
    grouped_gemm,
    grouped_gemv,
    quantized_gemm,
    quantized_gemv,
)
from legato.backends.cuda.kernels.iir import iir
from legato.backends.cuda.kernels.linalg import eigh, qr, square, svd
from legato.backends.cuda.kernels.recurrent import (
    delta_chunks,
    delta_fused,
    delta_launches,
    delta_steps,
    persistent_scan,
    selective_scan,
    ssd,
    state_space,
)
from legato.backends.cuda.kernels.scan_sort import (
    merge_sort,
    scan,
    scatter,
    scatter_rows,
    scatter_tiles,
    softmax_top_k,
    sort,
    top_k,
)
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.tasks import Job, TemplateCall
from legato.compiler.recurrence.persistent_scan import persistent_scan_p
from legato.ir.graph import Node, Op
from legato.ops.control.scan import scan_p
from legato.ops.indexing.scatter import scatter_p
from legato.ops.linalg.cholesky import cholesky_p
from legato.ops.linalg.eigh import eigh_p
from legato.ops.linalg.fp8_matmul import scaled_gemm_p
from legato.ops.linalg.fused_gemm import fused_gemm_p
from legato.ops.linalg.grouped_matmul import grouped_gemm_p, grouped_wgrad_p
from legato.ops.linalg.lu import lu_p
from legato.ops.linalg.matmul import matmul_p
from legato.ops.linalg.qr import qr_p
from legato.ops.linalg.quantized import quantized_matmul_p
from legato.ops.linalg.solve import inv_p, solve_p
from legato.ops.linalg.svd import svd_p, svdvals_p
from legato.ops.nn.alignment.ctc import ctc_backward_p, ctc_forward_p, ctc_loss_p
from legato.ops.nn.alignment.forced_align import forced_align_p
from legato.ops.nn.alignment.rnnt import rnnt_forward_p, rnnt_loss_p
from legato.ops.nn.attention.flash import attention_forward_p, attention_gradient_p, attention_p
from legato.ops.nn.conv.conv_nhwc import conv_wgrad_p
from legato.ops.nn.fused_grouped_gemm import fused_grouped_gemm_p
from legato.ops.nn.norm_linear import projections_p, quantized_projections_p
from legato.ops.nn.recurrent.gated_delta import delta_backward_p, delta_rule_p
from legato.ops.nn.recurrent.state_space import state_space_backward_p, state_space_p
from legato.ops.nn.softmax_top_k import softmax_top_k_p
from legato.ops.reduce.cumulative import linear_scan_p, prefix_p
from legato.ops.reduce.sort_keys import merge_runs_p, sort_tiles_p
from legato.ops.reduce.sorting import sort_rows_p
from legato.ops.signal.dft import dft_p, real_idft_p
from legato.ops.signal.iir import iir_p
from legato.ops.signal.lfilter import sosfilt_p


@dataclass(frozen=True)
class KernelTemplate:
    #: That of the `Template` which `accept` gives, and of the kernel in `explain()`.
    name: str
    #: How it serves a node, or why it cannot.
    accept: Callable[[Node, Target], Template | Decomposition | str]
    #: Its variants for different sizes. Bind takes the first whose conditions hold.
    variants: Callable[[Job, Target], Iterable[KernelSpec]]


def _one(spec: Callable[[Io, Target], KernelSpec]) -> Callable[[Job, Target], list[KernelSpec]]:
    return lambda job, target: [spec(Io(job), target)]


def _always(launches: Callable[..., Any]) -> Callable[[Node, Target], Decomposition]:
    return lambda node, target: Decomposition(functools.partial(launches, **node.params))


_FEW_INPUTS = KernelTemplate(few_inputs.NAME, few_inputs.accept, _one(few_inputs.spec))
_GEMV = KernelTemplate("gemv", gemv.accept, _one(gemv.spec))
_QUANTIZED_GEMV = KernelTemplate(
    quantized_gemv.NAME, quantized_gemv.accept, _one(quantized_gemv.spec)
)
_FLASH = KernelTemplate("attention", flash.accept, persistent.forward_specs)
_DECODE = KernelTemplate("decode_attention", flash_decode.accept, flash_decode.specs)
_PERSISTENT_SCAN = KernelTemplate(
    persistent_scan.NAME, persistent_scan.accept, persistent_scan.specs
)
_GROUPED_GEMV = KernelTemplate(grouped_gemv.NAME, grouped_gemv.accept, grouped_gemv.specs)
_GROUPED_GEMM = KernelTemplate(
    grouped_gemm.sorted_gemm_p.name, grouped_gemm.accept, grouped_gemm.specs
)
_GROUPED_WGRAD = KernelTemplate(
    grouped_gemm.sorted_wgrad_p.name, grouped_gemm.accept_wgrad, grouped_gemm.wgrad_specs
)
#: The ops that have one template, which has their name.
_NAMED = (
    (grouped_gemm.group_offsets_p, grouped_gemm.accept_offsets, grouped_gemm.offsets_specs),
    (softmax_top_k_p, softmax_top_k.accept, softmax_top_k.specs),
    (delta_fused.wy_p, delta_fused.accept, delta_fused.wy_specs),
    (delta_fused.forward_p, delta_fused.accept, delta_fused.sweep_specs),
    (delta_fused.sweeps_p, delta_fused.accept, delta_fused.sweep_specs),
    (delta_fused.gradients_p, delta_fused.accept, delta_fused.gradients_specs),
    *((op, delta_chunks.accept, delta_chunks.specs) for op in delta_chunks.OPS),
    (ssd.factors_p, ssd.accept, _one(ssd.factors_spec)),
    (ssd.sweep_p, ssd.accept, _one(ssd.sweep_spec)),
    (ssd.gradients_p, ssd.accept, _one(ssd.gradients_spec)),
    (selective_scan.sweep_p, selective_scan.accept, selective_scan.sweep_specs),
    (selective_scan.gradients_p, selective_scan.accept, _one(selective_scan.gradients_spec)),
    *((op, wavefront.accept, wavefront.specs) for op in wavefront.OPS),
    (viterbi.backtrace_p, wavefront.accept, viterbi.backtrace_specs),
    (class_sums.class_sums_p, wavefront.accept, class_sums.specs),
    (iir.ends_p, iir.accept_launch, iir.ends_specs),
    (iir.outputs_p, iir.accept_launch, iir.outputs_specs),
    *((op, square.accept, square.specs) for op in (solve_p, inv_p, lu_p, cholesky_p)),
    (qr.householder_p, qr.accept, qr.specs),
    *((op, eigh.accept, eigh.specs) for op in (eigh_p, eigh.kernel_p)),
    *((op, svd.accept, svd.specs) for op in (svd_p, svd.kernel_p)),
)
#: The ops that only decompose, or say why they cannot.
_WITHOUT_KERNELS = (
    (state_space_p, state_space.accept),
    (state_space_backward_p, state_space.accept),
    (iir_p, iir.accept_iir),
    (sosfilt_p, iir.accept_sosfilt),
    (qr_p, qr.decline),
)

TEMPLATES: Mapping[Op, list[KernelTemplate]] = {
    matmul_p: [_GEMV],
    projections_p: [_GEMV],
    quantized_matmul_p: [
        _QUANTIZED_GEMV,
        KernelTemplate(quantized_gemm.NAME, quantized_gemm.accept, quantized_gemm.specs),
    ],
    quantized_projections_p: [_QUANTIZED_GEMV],
    fused_gemm_p: [KernelTemplate("gemm", gemm.accept, gemm.specs)],
    scaled_gemm_p: [KernelTemplate(fp8.NAME, fp8.accept, fp8.specs)],
    grouped_gemm_p: [_GROUPED_GEMV, _GROUPED_GEMM],
    fused_grouped_gemm_p: [_GROUPED_GEMV, _GROUPED_GEMM],
    grouped_gemm.sorted_gemm_p: [_GROUPED_GEMM],
    grouped_wgrad_p: [_GROUPED_WGRAD],
    grouped_gemm.sorted_wgrad_p: [_GROUPED_WGRAD],
    attention_p: [
        KernelTemplate("wide_attention", decode_large_head.accept, decode_large_head.specs),
        _DECODE,
        _FLASH,
    ],
    attention_forward_p: [_FLASH],
    attention_gradient_p: [
        KernelTemplate("attention_gradient", flash_bwd.accept, persistent.backward_specs)
    ],
    split_kv.partial_attention_p: [_DECODE, _FLASH],
    split_kv.merge_attention_p: [
        KernelTemplate("merge_attention", split_kv.accept_merge, _one(split_kv.merge_spec))
    ],
    delta_rule_p: [KernelTemplate(delta_steps.NAME, delta_steps.accept, delta_steps.specs)],
    scan_p: [_PERSISTENT_SCAN],
    persistent_scan_p: [_PERSISTENT_SCAN],
    scan.scan_p: [KernelTemplate("prefix", scan.accept, scan.specs)],
    sort.radix_count_p: [KernelTemplate("radix_count", sort.accept, sort.count_specs)],
    sort.sort_pass_p: [KernelTemplate("sort", sort.accept, sort.sort_specs)],
    top_k.radix_select_p: [KernelTemplate("radix_select", top_k.accept, top_k.specs)],
    scatter_rows.scatter_rows_p: [
        KernelTemplate("scatter", scatter_rows.accept, scatter_rows.specs)
    ],
    scatter_tiles.scatter_tiles_p: [
        KernelTemplate("scatter_tiles", scatter_tiles.accept, _one(scatter_tiles.tiles_spec))
    ],
    scatter_tiles.scatter_set_p: [
        KernelTemplate("scatter_set", scatter_tiles.accept, scatter_tiles.set_specs)
    ],
    scatter_tiles.scatter_atomic_p: [
        KernelTemplate("scatter_atomic", scatter_tiles.accept, _one(scatter_tiles.atomic_spec))
    ],
    scatter_rows.scatter_totals_p: [
        KernelTemplate("scatter_totals", scatter_rows.accept, scatter_rows.totals_specs)
    ],
    **{
        op: [
            KernelTemplate(direct.NAMES[op], direct.accept, _one(direct.spec)),
            *([_FEW_INPUTS] if op is not conv_wgrad_p else []),
            KernelTemplate(name, implicit_gemm.accept, implicit_gemm.specs),
        ]
        for op, name in implicit_gemm.NAMES.items()
    },
    **{
        op: [KernelTemplate(name, accept, variants)]
        for names, accept, variants in (
            (fft.NAMES, fft.accept, fft.specs),
            (mel.NAMES, mel.accept, _one(mel.spec)),
        )
        for op, name in names.items()
    },
    **{op: [KernelTemplate(op.name, accept, variants)] for op, accept, variants in _NAMED},
    **{op: [KernelTemplate(op.name, accept, lambda *_: ())] for op, accept in _WITHOUT_KERNELS},
}
#: The ops that take several launches. None leaves one to its templates, or its expansion.
DECOMPOSITIONS: Mapping[Op, Callable[[Node, Target], Decomposition | None]] = {
    quantized_matmul_p: quantized_gemm.decompose,
    prefix_p: scan.decompose,
    linear_scan_p: scan.decompose,
    sort_rows_p: top_k.decompose,
    sort_tiles_p: merge_sort.decompose,
    merge_runs_p: merge_sort.decompose,
    scatter_p: scatter.decompose,
    dft_p: four_step.decompose,
    real_idft_p: four_step.decompose,
    delta_rule_p: delta_launches.forward,
    delta_backward_p: delta_launches.backward,
    ctc_loss_p: _always(ctc.loss),
    ctc_forward_p: _always(ctc.forward),
    ctc_backward_p: _always(ctc.backward),
    rnnt_loss_p: _always(rnnt.loss),
    rnnt_forward_p: _always(rnnt.forward),
    forced_align_p: _always(viterbi.align),
    qr_p: qr.decompose,
    eigh_p: eigh.decompose,
    svd_p: svd.decompose,
    svdvals_p: svd.decompose,
}
_BY_NAME = {template.name: template for each in TEMPLATES.values() for template in each}


def select(node: Node, target: Target) -> Template | Decomposition | None:
    if node.op in DECOMPOSITIONS and (found := DECOMPOSITIONS[node.op](node, target)):
        return found
    answers = (template.accept(node, target) for template in TEMPLATES.get(node.op, ()))
    return next((answer for answer in answers if not isinstance(answer, str)), None)


def reasons(node: Node, target: Target) -> list[str]:
    """Why each template that does not serve `node` declines."""
    answers = ((x.name, x.accept(node, target)) for x in TEMPLATES.get(node.op, ()))
    return [f"{name} {answer}" for name, answer in answers if answer and isinstance(answer, str)]


def variants(job: Job, target: Target) -> Iterable[KernelSpec]:
    assert isinstance(job.work, TemplateCall)
    return _BY_NAME[job.work.template.name].variants(job, target)
