"""This family's entries in the registry."""

from typing import Any

from legato.backends.cuda.kernels.linalg import qr, square
from legato.ops.linalg.cholesky import cholesky_p
from legato.ops.linalg.lu import lu_p
from legato.ops.linalg.qr import qr_p
from legato.ops.linalg.solve import inv_p, solve_p

#: (op, accept, variants) for each op that has one template, which has its name.
NAMED: list[Any] = [
    *((op, square.accept, square.specs) for op in (solve_p, inv_p, lu_p, cholesky_p)),
    (qr.householder_p, qr.accept, qr.specs),
    # It only decomposes, or says why it cannot.
    (qr_p, qr.decline, lambda *_: ()),
]
DECOMPOSITIONS: dict[Any, Any] = {qr_p: qr.decompose}
