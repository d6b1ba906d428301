"""Orthogonal polynomials. A degree is cut to a whole number, and a negative one gives 0."""

from __future__ import annotations

import functools
from collections.abc import Callable

import legato as lg
from legato import Array
from legato.torch.lowering.interpreter import cast
from legato.torch.ops.special_series import lowers_in_float64

#: The polynomial of degree k + 1 at x, from those of degrees k and k - 1.
Recurrence = Callable[[Array, Array, Array, Array], Array]

_RECURRENCES: dict[str, Recurrence] = {
    "hermite_polynomial_h": lambda k, x, last, before: 2 * (x * last - k * before),
    "hermite_polynomial_he": lambda k, x, last, before: x * last - k * before,
    "laguerre_polynomial_l": lambda k, x, last, before: (
        ((2 * k + 1 - x) * last - k * before) / (k + 1)
    ),
    "legendre_polynomial_p": lambda k, x, last, before: (
        ((2 * k + 1) * x * last - k * before) / (k + 1)
    ),
}
#: At cos(t), each kind is `f((n + offset) * t) / f(offset * t)`: whether f is the sine, the offset,
#: and the kind that it mirrors about 0.
_CHEBYSHEV = {
    "t": (False, 0, "t"),
    "u": (True, 1, "u"),
    "v": (False, 0.5, "w"),
    "w": (True, 0.5, "v"),
}


def _degree(n: Array) -> Array:
    return lg.where(lg.isfinite(n), lg.trunc(n), -1)


def _by_recurrence(recurrence: Recurrence, x: Array, n: Array) -> Array:
    n = _degree(n)

    def step(index: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        k = cast(index, lg.float64)
        return lg.where(k < n, recurrence(k, x, *pair), pair[0]), pair[0]

    highest = cast(lg.pad(n.reshape(-1), [(0, 1)]).max(), lg.int64)
    return lg.fori_loop(0, highest, step, (cast(n >= 0, lg.float64), lg.zeros_like(x)))[0]


def _chebyshev_from_zero(kind: str, x: Array, n: Array) -> Array:
    is_sine, offset, _ = _CHEBYSHEV[kind]
    inner, outer = (lg.sin, lg.sinh) if is_sine else (lg.cos, lg.cosh)
    within, beyond = (
        f((n + offset) * t) / f(offset * t) for f, t in ((inner, lg.acos(x)), (outer, lg.acosh(x)))
    )
    found = lg.where(x < 1, within, lg.where(x == lg.inf, x, beyond))
    return lg.where(x == 1, n / offset + 1 if is_sine else 1, found)


def _chebyshev(kind: str, is_shifted: bool, x: Array, n: Array) -> Array:
    x, n = 2 * x - 1 if is_shifted else x, _degree(n)
    right, left = (_chebyshev_from_zero(k, abs(x), n) for k in (kind, _CHEBYSHEV[kind][2]))
    found = lg.where(x < 0, left * (1 - 2 * (n % 2)), right)
    return lg.where(n > 0, found, cast(n == 0, lg.float64))


for _name, _recurrence in _RECURRENCES.items():
    lowers_in_float64(f"special_{_name}")(functools.partial(_by_recurrence, _recurrence))
for _kind in _CHEBYSHEV:
    for _prefix in ("", "shifted_"):
        _function = functools.partial(_chebyshev, _kind, bool(_prefix))
        lowers_in_float64(f"special_{_prefix}chebyshev_polynomial_{_kind}")(_function)
