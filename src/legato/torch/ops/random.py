"""Random ops. Each draws from a stream of its own, under the seed of the call."""

from __future__ import annotations

from typing import Any

import legato as lg
from legato import Array, nn
from legato.extend import as_complex
from legato.torch.lowering.interpreter import Site, cast, provided, require_fit, widen
from legato.torch.lowering.registry import lowers
from legato.torch.tensors import InputError


def _uniform(site: Site, low: Any = 0.0, high: Any = 1.0) -> Array:
    if site.dtype.kind == "c":
        parts = lg.random.uniform(
            site.key(), (2, *site.shape), lg.finfo(site.dtype).dtype, low, high
        )
        return as_complex(parts[0], parts[1])
    return lg.random.uniform(site.key(), site.shape, site.dtype, low, high)


def _normal(site: Site, mean: Any = 0.0, deviation: Any = 1.0) -> Array:
    if site.dtype.kind == "c":
        parts = lg.random.normal(site.key(), (2, *site.shape), lg.finfo(site.dtype).dtype)
        draws = as_complex(parts[0], parts[1]) * 0.5**0.5
    else:
        draws = lg.random.normal(site.key(), site.shape, _wide(site))
    result = lg.add(draws * cast(deviation, draws.dtype), cast(mean, draws.dtype))
    return provided(result, deviation >= 0, "normal expects all elements of std >= 0.0")


def _wide(site: Site) -> Any:
    return lg.float64 if site.dtype == lg.float64 else lg.float32


def _randint(site: Site, *limits: Any) -> Array:
    low, high = (0, *limits)[-2:]
    for limit in (low, high - 1):
        require_fit(limit, site.example.dtype)
    fixed = isinstance(low, int) and isinstance(high, int)
    ordered = low < high if fixed else cast(low, lg.int64) < cast(high, lg.int64)
    draws = lg.random.randint(site.key(), site.shape, low, high, lg.int64)
    return provided(draws, ordered, "randint expects low to be less than high")


lowers("rand.default", "rand_like.default")(lambda like, *, site: _uniform(site))
lowers("randn.default", "randn_like.default")(lambda like, *, site: _normal(site))
lowers("normal_functional")(lambda like, *moments, site: _normal(site, *moments))
lowers("normal")(lambda mean, deviation, *shape, site: _normal(site, mean, deviation))
lowers("randint.default", "randint.low")(lambda *args, site: _randint(site, *args[:-1]))
lowers("randint_like")(lambda like, *limits, site: _randint(site, *limits))
lowers("randperm.default")(lambda count, *, site: lg.random.permutation(site.key(), count))


@lowers("uniform")
def uniform(like: Array, low: Any, high: Any, *, site: Site) -> Array:
    return provided(_uniform(site, low, high), low <= high, "uniform expects from <= to")


@lowers("bernoulli")
def bernoulli(x: Array, chance: Any = None, *, site: Site) -> Array:
    draws = lg.random.uniform(site.key(), x.shape, _wide(site))
    p = x if chance is None else chance
    message = "bernoulli expects p to be in [0, 1]"
    return provided(draws < cast(p, draws.dtype), (p >= 0) & (p <= 1), message)


@lowers("rrelu_with_noise_functional")
def rrelu(x: Array, noise: Array, low: Any, high: Any, *rest: Any, site: Site) -> list[Array]:
    """The result, and the slopes that were drawn."""
    training, _ = rest
    if not training:
        return [nn.leaky_relu(x, (low + high) / 2), noise]
    slopes = lg.where(x <= 0, _uniform(site, low, high), 1)
    return [x * slopes, slopes]


def _exponential(site: Site, shape: Any) -> Array:
    draws = lg.random.uniform(site.key(), shape, _wide(site))
    return -lg.log(lg.maximum(draws, lg.finfo(draws.dtype).eps / 4))


@lowers("exponential")
def exponential(like: Array, rate: Any, *, site: Site) -> Array:
    draws = _exponential(site, like.shape) / rate
    return provided(draws, rate > 0, "exponential expects lambda > 0.0")


@lowers("multinomial")
def multinomial(weights: Array, count: Any, replacement: bool, *, site: Site) -> Array:
    """Each outcome waits for a time drawn at its own rate, and the first to come is chosen."""
    if not lg.isdtype(weights.dtype, "real floating") or (isinstance(count, int) and count < 1):
        raise InputError("multinomial draws at least 1 sample, from floating-point weights")
    *outer, outcomes = weights.shape
    # Scaling keeps the quotients from overflowing to a tie, or underflowing to one with zeros.
    largest = weights.max(-1, keepdims=True)
    rates = widen(weights) / widen(largest)
    if replacement:
        chosen = (rates[..., None, :] / _exponential(site, (*outer, count, outcomes))).argmax(-1)
    else:
        chosen = lg.top_k(rates / _exponential(site, weights.shape), count)[1]
    valid = (weights >= 0) & (largest > 0) & (largest < lg.inf)
    message = "the probability tensor contains inf, nan or an element < 0, or a row of only zeros"
    return provided(chosen, valid, message)


def dropout(x: Array, chance: float, site: Site) -> Array:
    return nn.dropout(x, chance, key=site.key()) if chance else x
