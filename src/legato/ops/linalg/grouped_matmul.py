"""Matmuls in which each row chooses its matrix, as in a mixture of experts."""

from typing import Any


def grouped_matmul(*operands: Any) -> Any:
    raise NotImplementedError
