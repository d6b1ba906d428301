"""Adding ops to legato, and importing models into it."""

from legato._util.locks import Lock
from legato.compiler.recognition.recognize import recognize
from legato.ir.dim import Dim
from legato.ops.core.custom import Kernel, custom_op
from legato.ops.core.markers import stored, unless_failed
from legato.ops.importer_api import (
    Named,
    checked,
    is_tracing,
    label,
    max_size,
    measure,
    min_size,
    named_results,
    narrow,
    require_at_least,
    size_at,
    size_names,
    untraced,
)
from legato.ops.nn.attention.sdpa import attention_backward, attention_forward
from legato.ops.nn.resize import ResizeFilter, resize_axis
from legato.ops.pointwise.arithmetic import as_complex
from legato.runtime.devices import fast_dtypes, free_memory, send
from legato.runtime.interop.external_call import Foreign, borrow
from legato.runtime.interop.node_check import NodeCheck, difference
from legato.runtime.kernel_queries import batch_buckets, has_kernel

__all__ = [
    "Dim",
    "Foreign",
    "Kernel",
    "Lock",
    "Named",
    "NodeCheck",
    "ResizeFilter",
    "as_complex",
    "attention_backward",
    "attention_forward",
    "batch_buckets",
    "borrow",
    "checked",
    "custom_op",
    "difference",
    "fast_dtypes",
    "free_memory",
    "has_kernel",
    "is_tracing",
    "label",
    "max_size",
    "measure",
    "min_size",
    "named_results",
    "narrow",
    "recognize",
    "require_at_least",
    "resize_axis",
    "send",
    "size_at",
    "size_names",
    "stored",
    "unless_failed",
    "untraced",
]
