"""The array API standard's linear algebra extension, with `lstsq` and `solve_triangular`."""

from legato.ops.core.replay import replay_ops as _replay_ops
from legato.ops.linalg.cholesky import cholesky
from legato.ops.linalg.determinant import det, slogdet
from legato.ops.linalg.eigh import eigh, eigvalsh
from legato.ops.linalg.einsum import tensordot, vecdot
from legato.ops.linalg.matmul import matmul
from legato.ops.linalg.norms import matrix_norm, vector_norm
from legato.ops.linalg.pinv import lstsq, matrix_rank, pinv
from legato.ops.linalg.products import cross, diagonal, outer, trace
from legato.ops.linalg.qr import qr
from legato.ops.linalg.solve import inv, matrix_power, solve
from legato.ops.linalg.svd import svd, svdvals
from legato.ops.linalg.triangular import solve_triangular
from legato.ops.shape.views import matrix_transpose
from legato.transforms import factorization_rules as _factorization_rules  # noqa: F401

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

_replay_ops(globals())
