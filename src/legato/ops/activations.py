"""Pointwise activations. Half types are computed in float32 and rounded once."""

from __future__ import annotations

import math

from legato.ir import dtypes
from legato.ops import arithmetic
from legato.ops.arguments import as_choice
from legato.ops.array import Array, ArrayLike
from legato.ops.conversion import as_real, astype, widen
from legato.ops.core import composite
from legato.ops.definition import FREE, Given, Sample
from legato.ops.transcendental import erf, tanh


def relu(input: ArrayLike) -> Array:
    """`max(input, 0)`."""
    return arithmetic.maximum(input, 0)


def gelu(input: ArrayLike, approximate: str = "none") -> Array:
    """The Gaussian error linear unit: exact, or with `approximate="tanh"`."""
    as_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return gelu_p(as_real("gelu", input), approximate=approximate)


@composite(
    samples=[
        Sample(lambda x: [gelu(x), gelu(x, "tanh")], Given((FREE, 8), dtype, -6, 6))
        for dtype in (dtypes.float32, dtypes.float16)
    ]
)
def gelu_p(x: Array, *, approximate: str) -> Array:
    wide = widen(x)
    if approximate == "tanh":
        gate = tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    else:
        gate = erf(wide * math.sqrt(0.5))
    return astype(0.5 * wide * (1 + gate), x.dtype)
