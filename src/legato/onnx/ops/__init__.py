"""ONNX's ops, one family a file. Importing this registers them."""

from legato.onnx.ops import (  # noqa: F401
    attention,
    contrib,
    control,
    convolution,
    creation,
    detection,
    elementwise,
    gathering,
    linalg,
    norms,
    quantization,
    random,
    recurrent,
    reductions,
    sampling,
    sequences,
    shapes,
    signal,
)
