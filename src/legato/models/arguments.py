"""Checks of the arguments that every model takes."""

import numbers
from collections.abc import Iterable
from typing import Any

import legato as lg

_DTYPES = ("float32", "float16", "bfloat16")


def model_dtype(model: str, dtype: Any, device: str, preferred: Any) -> Any:
    """`dtype`. The default is the 16-bit float `preferred` if the device has tensor-core kernels
    for it, or else another that it has them for, or else float32.
    """
    fast = lg.extend.fast_dtypes(device)
    default = preferred if preferred in fast else fast[0] if fast else lg.float32
    try:
        precision = default if dtype is None else lg.result_type(dtype)
    except lg.DTypeError:
        precision = dtype
    if str(precision) not in _DTYPES:
        raise lg.DTypeError(f"{model} runs in {', '.join(_DTYPES)}, not {precision}")
    return precision


def as_hotwords(value: Any) -> list[str]:
    """One string is one word or phrase."""
    is_many = isinstance(value, Iterable) and not isinstance(value, str)
    words = list(value) if is_many else [] if value is None else [value]
    if not all(isinstance(word, str) for word in words):
        raise lg.DTypeError(f"hotwords must be a list of strings, not {value!r:.80}")
    return list(dict.fromkeys(" ".join(word.split()) for word in words if word.strip()))


def require_count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise lg.ArgumentError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)
