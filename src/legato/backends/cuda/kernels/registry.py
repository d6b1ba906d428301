"""The table from each op to its kernel templates, in order of preference."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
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
    grouped,
    quantized_gemm,
    quantized_gemv,
)
from legato.backends.cuda.kernels.recurrent import gated_delta, persistent_scan, state_space
from legato.backends.cuda.kernels.scan_sort import (
    merge_sort,
    scan,
    scatter,
    scatter_rows,
    scatter_tiles,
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
from legato.ops.linalg.fused_gemm import fused_gemm_p
from legato.ops.linalg.matmul import matmul_p
from legato.ops.linalg.quantized import quantized_matmul_p
from legato.ops.nn.attention.flash import attention_forward_p, attention_gradient_p, attention_p
from legato.ops.nn.conv.conv_nhwc import conv_wgrad_p
from legato.ops.nn.norm_linear import projections_p, quantized_projections_p
from legato.ops.reduce.cumulative import linear_scan_p, prefix_p
from legato.ops.reduce.sort_keys import merge_runs_p, sort_tiles_p
from legato.ops.reduce.sorting import sort_rows_p
from legato.ops.signal.dft import dft_p, real_idft_p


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
#: These list the templates and decompositions of their own ops.
_FAMILIES = (fp8, gated_delta, grouped, state_space)

TEMPLATES: Mapping[Op, list[KernelTemplate]] = {
    matmul_p: [_GEMV],
    projections_p: [_GEMV],
    quantized_matmul_p: [
        _QUANTIZED_GEMV,
        KernelTemplate(quantized_gemm.NAME, quantized_gemm.accept, quantized_gemm.specs),
    ],
    quantized_projections_p: [_QUANTIZED_GEMV],
    fused_gemm_p: [KernelTemplate("gemm", gemm.accept, gemm.specs)],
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
    **{
        op: [KernelTemplate(*template) for template in templates]
        for family in _FAMILIES
        for op, templates in family.TEMPLATES.items()
    },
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
    **{op: each for family in _FAMILIES for op, each in family.DECOMPOSITIONS.items()},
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
