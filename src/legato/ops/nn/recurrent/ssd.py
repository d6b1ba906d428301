"""A state-space recurrence."""

from typing import Any


def ssd(*operands: Any) -> Any:
    raise NotImplementedError
