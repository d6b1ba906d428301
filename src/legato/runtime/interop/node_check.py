"""How far an imported node's results are from those of the model's own runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from legato.ir.dtypes import HostArray


@dataclass(frozen=True, kw_only=True)
class NodeCheck:
    name: str
    op: str
    #: The greatest relative L2 error of its results. It is infinite if the node failed, and 0 if it
    #: was skipped.
    error: float
    #: Why it failed or was skipped, if it was.
    note: str = ""


def difference(ours: Sequence[Any], theirs: Sequence[Any]) -> tuple[float, str]:
    """The `error` and the `note` of a `NodeCheck`, for two lists of arrays."""
    pairs = [(np.asarray(a), np.asarray(b)) for a, b in zip(ours, theirs, strict=True)]
    for a, b in pairs:
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return np.inf, f"it gives {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
    return max((_relative_error(a, b) for a, b in pairs), default=0.0), ""


def _relative_error(ours: HostArray, theirs: HostArray) -> float:
    wide = np.complex128 if ours.dtype.kind == "c" else np.float64
    a, b = ours.astype(wide), theirs.astype(wide)
    finite = np.isfinite(b) & np.isfinite(a)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    distance, scale = np.linalg.norm(a[finite] - b[finite]), np.linalg.norm(b[finite])
    return float(distance / scale if scale else distance)
