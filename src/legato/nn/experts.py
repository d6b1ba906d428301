"""`grouped_matmul`, for plain and quantised weights."""

from __future__ import annotations

from legato._util.errors import DTypeError, ShapeError
from legato.ir import dtypes
from legato.ir.builder import require_equal
from legato.nn.quantized import QuantizedWeight
from legato.ops.core import autocast
from legato.ops.core.arguments import require_rank
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_indices, astype, beside, device_of, promote
from legato.ops.indexing.gather import require_integers
from legato.ops.linalg.grouped_matmul import grouped_matmul_p


def grouped_matmul(x: ArrayLike, weights: ArrayLike | QuantizedWeight, groups: ArrayLike) -> Array:
    """Each row of `x` [..., in] through the matrix of `weights` [experts, out, in] that it chooses.

    The integers `groups` [...] broadcast against the rows, and the result is [..., out]. So with
    each token's experts in `chosen` [tokens, k], `grouped_matmul(x[:, None], weights, chosen)` is
    [tokens, k, out]. The rows need no order, and only the experts that they choose are read.

    A negative index counts from the end. One out of range is an `IndexError`.
    """
    if isinstance(weights, QuantizedWeight):
        shape, matrices, scales = weights.shape, weights.qweight, weights.scales
        rows = beside(x, device_of([matrices]))
        rows = astype(rows, dtypes.promote(rows.dtype, weights.dtype))
    else:
        rows, matrices = promote(x, weights, device=device_of([groups]))
        shape, scales = matrices.shape, None
    chosen = as_indices(groups, device_of([rows, matrices]))
    require_integers("grouped_matmul", chosen._type)
    require_rank("grouped_matmul", "the weights", shape, 3)
    if dtypes.kind(rows.dtype) != "float" or rows.dtype in dtypes.FLOAT8:
        raise DTypeError(f"grouped_matmul takes real floats of 16 bits or more, not {rows.dtype}")
    if not rows.ndim:
        raise ShapeError("grouped_matmul: x must have an axis of features, but is a scalar")
    features, inputs = rows.shape[-1], shape[2]
    message = f"grouped_matmul: x has {features} features but the weights expect {inputs}"
    require_equal(features, inputs, message)

    dtype, _ = autocast.compute_type(rows.dtype, "matmul")
    matrices = astype(matrices, dtype) if scales is None else matrices
    return astype(grouped_matmul_p(astype(rows, dtype), chosen, matrices, scales), rows.dtype)
