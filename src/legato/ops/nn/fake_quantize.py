"""Rounding to a grid, with a straight-through gradient."""

from typing import Any


def fake_quantize(*operands: Any) -> Any:
    raise NotImplementedError
