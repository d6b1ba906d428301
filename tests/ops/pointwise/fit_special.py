"""Writes `ops/pointwise/special_polynomials.py`: python -m tests.ops.pointwise.fit_special

Each polynomial is the Chebyshev series of a smooth remainder of its function, found to 60 digits,
and cut where the rest is below a quarter of the dtype's rounding.
"""

import mpmath as mp

from tests.support import ROOT

NODES = 64
HEADER = '''"""Polynomials for `special.py`, as `tests/ops/pointwise/fit_special.py` writes them."""

from typing import NamedTuple


class Polynomial(NamedTuple):
    """In powers of `x - centre`, from the highest."""

    centre: float
    coefficients: tuple[float, ...]
'''


def digamma_root():
    return mp.findroot(mp.digamma, 1.46)


def of_inverse_square(function):
    return lambda u: function(1 / mp.sqrt(u))


def erfinv_over_x(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def scaled_bessel(order):
    return lambda u: mp.besseli(order, 1 / u) * mp.exp(8 - 1 / u) / mp.sqrt(u)


#: Each one's description, function, interval, and the bits that it is wanted to.
FITS = {
    "LGAMMA": (
        "lgamma(2 + t) / (t * (t + 1))",
        lambda t: mp.loggamma(2 + t) / (t * (t + 1)),
        (-1, 1),
        [53],
    ),
    "LGAMMA_TAIL": (
        "(lgamma(x) - (x - 1/2) * log(x) + x - log(2 * pi) / 2) * x, by 1 / x**2",
        of_inverse_square(
            lambda x: (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x
        ),
        (0, 1 / 64),
        [46],
    ),
    "DIGAMMA": (
        "digamma(1 + t) / (1 + t - the root)",
        lambda t: mp.digamma(1 + t) / (1 + t - digamma_root()),
        (0, 1),
        [53],
    ),
    "DIGAMMA_TAIL": (
        "(log(x) - 1 / (2 * x) - digamma(x)) * x**2, by 1 / x**2",
        of_inverse_square(lambda x: (mp.log(x) - 1 / (2 * x) - mp.digamma(x)) * x * x),
        (0, 1 / 64),
        [46],
    ),
    "TRIGAMMA_TAIL": (
        "(trigamma(x) - 1 / x - 1 / (2 * x**2)) * x**3, by 1 / x**2",
        of_inverse_square(lambda x: (mp.psi(1, x) - 1 / x - 1 / (2 * x * x)) * x**3),
        (0, 1 / 64),
        [48],
    ),
    "I0_TAIL": ("i0(x) * sqrt(x) / exp(x - 8), by 1 / x", scaled_bessel(0), (0, 1 / 8), [24, 53]),
    "I1_TAIL": ("i1(x) * sqrt(x) / exp(x - 8), by 1 / x", scaled_bessel(1), (0, 1 / 8), [24, 53]),
    "ERFINV": ("erfinv(x) / x, by w = -log(1 - x**2)", erfinv_over_x, (0, 4), [24, 53]),
    "ERFINV_MIDDLE": ("The same by sqrt(w)", lambda s: erfinv_over_x(s * s), (2, 4), [24, 53]),
    "ERFINV_TAIL": ("The same", lambda s: erfinv_over_x(s * s), (4, 6.125), [53]),
}


def fit(function, low, high, bits):
    centre, radius = mp.mpf(low + high) / 2, mp.mpf(high - low) / 2
    angles = [mp.pi * (n + 0.5) / NODES for n in range(NODES)]
    values = [function(centre + radius * mp.cos(angle)) for angle in angles]
    series = [
        mp.fdot(values, [mp.cos(k * angle) for angle in angles]) * (2 if k else 1) / NODES
        for k in range(NODES)
    ]
    budget = min(map(abs, values)) / 2 ** (bits + 2)
    while abs(series[-1]) < budget:
        budget -= abs(series.pop())
    powers = mp.taylor(
        lambda t: sum(c * mp.chebyt(k, t / radius) for k, c in enumerate(series)),
        0,
        len(series) - 1,
        chop=False,
    )
    return float(centre), [float(c) for c in reversed(powers)]


def source(centre, coefficients, bits, indent):
    digits = [f"{c:.9g}" if bits == 24 else repr(c) for c in coefficients]
    width = 5 if bits == 24 else 3
    rows = (", ".join(digits[n : n + width]) for n in range(0, len(digits), width))
    return (
        f"Polynomial({centre}, (\n" + "".join(f"{indent}    {x},\n" for x in rows) + f"{indent}))"
    )


def module():
    with mp.workdps(60):
        offset = digamma_root() - 1
        parts = [
            f"{HEADER}\n\n#: The positive root of digamma is 1 plus these two.",
            f"DIGAMMA_ROOT = ({float(offset)!r}, {float(offset - float(offset))!r})\n\n# fmt: off",
        ]
        for name, (meaning, function, (low, high), precisions) in FITS.items():
            parts.append(f"#: {meaning}, from {low:g} to {high:g}.")
            if len(precisions) == 1:
                parts.append(f"{name} = {source(*fit(function, low, high, *precisions), 53, '')}")
                continue
            parts.append(f"{name} = {{")
            for dtype, bits in zip(("float32", "float64"), precisions, strict=True):
                polynomial = source(*fit(function, low, high, bits), bits, "    ")
                parts.append(f'    "{dtype}": {polynomial},')
            parts.append("}")
    return "\n".join([*parts, "# fmt: on\n"])


if __name__ == "__main__":
    (ROOT / "src/legato/ops/pointwise/special_polynomials.py").write_text(module())
