"""ONNX Runtime's contrib ops, which its optimisers and quantisers leave in a file."""

from legato.onnx.ops.contrib import (  # noqa: F401
    attention,
    block_quantized,
    fused,
    group_query_attention,
    linear_attention,
    matmul_nbits,
    norms,
    qlinear,
    quantized_lstm,
    rotary,
)
