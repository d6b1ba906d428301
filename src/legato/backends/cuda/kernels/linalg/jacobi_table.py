"""This family's entries in the registry."""

from typing import Any

from legato.backends.cuda.kernels.linalg import eigh, svd
from legato.ops.linalg.eigh import eigh_p
from legato.ops.linalg.svd import svd_p, svdvals_p

#: (op, accept, variants) for each op that has one template, which has its name.
NAMED: list[Any] = [
    (eigh_p, eigh.accept, eigh.specs),
    (svd_p, svd.accept, svd.specs),
    (eigh.kernel_p, eigh.accept, eigh.specs),
    (svd.kernel_p, svd.accept, svd.specs),
]
DECOMPOSITIONS: dict[Any, Any] = {
    eigh_p: eigh.decompose,
    svd_p: svd.decompose,
    svdvals_p: svd.decompose,
}
