"""RoPE's frequencies, as a `config.json` scales them: linearly, as Llama 3 does, or by YaRN."""

import math
from typing import NamedTuple

from legato.models.settings import MAX_HEAD_DIM, MAX_POSITIONS, Settings, list_of

_KINDS = ("default", "linear", "llama3", "yarn", "factors")
_MIN_FACTOR = 1e-20
# Its square multiplies the scores. Published ones are under 2.
_MAX_ATTENTION_FACTOR = 100


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    attention_factor: float
    #: The positions that it serves.
    context: int


def read_rope(settings: Settings, head_dim: int, max_positions: int, is_partial: bool) -> Rope:
    """Only if it `is_partial` does the family honour `partial_rotary_factor`."""
    # Before version 5, transformers kept the base and the share beside the other settings.
    rope = settings.section(
        "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    )
    rope.require(dict.fromkeys(("full_attention", "linear_attention", "sliding_attention")))
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", "default", _KINDS)
    theta = rope.number("rope_theta", settings.number("rope_theta", 10000, above=1), above=1)
    share = rope.number("partial_rotary_factor", settings.number("partial_rotary_factor", 1))
    if not is_partial and kind != "default" and share != 1:
        raise settings.invalid(f"partial_rotary_factor is not supported with {kind!r}")
    dims = int(head_dim * share) if is_partial else head_dim
    if dims % 2 or not 0 < dims <= min(head_dim, MAX_HEAD_DIM):
        problem = f"head_dim and partial_rotary_factor rotate {dims} of {head_dim} elements"
        raise settings.invalid(f"{problem}; it must be an even number, up to {MAX_HEAD_DIM}")
    plain = [theta ** (-n / dims) for n in range(0, dims, 2)]

    def trained() -> int:
        name = "original_max_position_embeddings"
        return settings.size(name, rope.size(name, max_positions, MAX_POSITIONS), MAX_POSITIONS)

    if kind == "yarn":
        return _yarn(rope, plain, theta, trained(), max_positions)
    if kind == "llama3":
        return Rope(_llama3(rope, plain, trained()), 1, max_positions)
    if kind == "factors":
        factors = _factors(rope, len(plain))
    else:
        factors = [rope.number("factor", above=_MIN_FACTOR) if kind == "linear" else 1] * len(plain)
    return Rope(tuple(f / x for f, x in zip(plain, factors, strict=True)), 1, max_positions)


def _factors(rope: Settings, count: int) -> list[float]:
    """A divisor for each frequency, which is how a GGUF file has Llama 3's scaling."""
    is_valid = list_of(lambda x: type(x) in (int, float) and _MIN_FACTOR < x < 1e38)
    factors: list[float] = rope.get("factors", [], is_valid, "a list of positive numbers")
    if len(factors) != count:
        raise rope.invalid(f"factors has {len(factors)} numbers, for {count} frequencies")
    return factors


def _blended(plain: list[float], factor: float, shares: list[float]) -> tuple[float, ...]:
    """Each frequency, with its share slowed by `factor`."""
    clipped = (min(max(x, 0), 1) for x in shares)
    return tuple(f * (1 - x + x / factor) for f, x in zip(plain, clipped, strict=True))


def _llama3(rope: Settings, plain: list[float], trained: int) -> tuple[float, ...]:
    """It slows the waves that turn only a few times over the context that it was trained on."""
    factor = rope.number("factor", above=_MIN_FACTOR)
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor", above=low)
    turns = [f * trained / (2 * math.pi) for f in plain]
    return _blended(plain, factor, [(high - count) / (high - low) for count in turns])


def _yarn(rope: Settings, plain: list[float], theta: float, trained: int, context: int) -> Rope:
    """As Llama 3, with a ramp that is linear in the channel, and a sharper softmax."""
    factor, dims = rope.number("factor", context / trained, above=_MIN_FACTOR), 2 * len(plain)
    fast, slow = _unless_zero(rope, "beta_fast") or 32, _unless_zero(rope, "beta_slow") or 1
    if fast < slow:
        raise rope.invalid(f"beta_fast, {fast}, must be at least beta_slow, {slow}")

    def pair_that_turns(times: float) -> float:
        return dims * math.log(trained / (2 * math.pi * times)) / (2 * math.log(theta))

    low, high = pair_that_turns(fast), pair_that_turns(slow)
    # transformers takes null for false here.
    if rope.flag("truncate", "truncate" not in rope.values):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dims - 1)
    ramp = [(n - low) / (high - low or 0.001) for n in range(len(plain))]

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = _unless_zero(rope, "mscale"), _unless_zero(rope, "mscale_all_dim")
    usual = magnitude(above) / magnitude(below) if above and below else magnitude(1)
    attention_factor = rope.number("attention_factor", usual)
    if attention_factor > _MAX_ATTENTION_FACTOR:
        problem = f"attention_factor comes to {attention_factor:g}"
        raise rope.invalid(f"{problem}, and must be at most {_MAX_ATTENTION_FACTOR}")
    # Qwen's instructions add YaRN to a config.json, and leave max_position_embeddings as it was.
    context = min(max(context, int(factor * trained)), MAX_POSITIONS)
    return Rope(_blended(plain, factor, ramp), attention_factor, context)


def _unless_zero(rope: Settings, name: str) -> float | None:
    return rope.number(name, above=_MIN_FACTOR) if rope.values.get(name) not in (None, 0) else None
