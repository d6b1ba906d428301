"""Series and Gaussian quadratures, from which the special functions are built in float64.

Every branch of such a function is computed for every element, and `where` picks one. The nodes of
a quadrature lie along a new last axis, which keeps the graph small.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import legato as lg
from legato import Array
from legato.torch.lowering.interpreter import Site, cast
from legato.torch.lowering.registry import lowers


def lowers_in_float64(*names: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """For an elementwise function. Its operands are first rounded as PyTorch promotes them."""

    def register(function: Callable[..., Array]) -> Callable[..., Array]:
        def lower(*values: Any, site: Site) -> Array:
            wide = [cast(cast(x, site.dtype), lg.float64) for x in values]
            return function(*lg.broadcast_arrays(*wide))

        lowers(*names)(lower)
        return function

    return register


def power_series(coefficients: Sequence[float], x: Array) -> Array:
    """By Horner's rule. The constant term comes first."""
    *rest, last = coefficients
    return functools.reduce(lambda total, c: total * x + c, reversed(rest), lg.full_like(x, last))


def gamma_mean(function: Callable[[Array], Array], shape: float, count: int) -> Array:
    """The mean of `function` under the gamma distribution, by Gauss-Laguerre quadrature.

    With a singularity at -z, the error is about `exp(-4 * sqrt(count * z).real)`. The nodes and
    weights come from the Jacobi matrix, as Golub and Welsch showed.
    """
    k = np.arange(count)
    below = np.diag(np.sqrt(k[1:] * (k[1:] + shape - 1)), -1)
    nodes, vectors = np.linalg.eigh(np.diag(2.0 * k + shape) + below)
    return (function(lg.asarray(nodes)) * lg.asarray(vectors[0] ** 2)).sum(-1)


def integral(function: Callable[[Array], Array], end: Array, count: int) -> Array:
    """From 0 to `end`, by Gauss-Legendre quadrature."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    values = function(end[..., None] * lg.asarray((nodes + 1) / 2))
    return (values * lg.asarray(weights / 2)).sum(-1) * end
