"""A state-space recurrence."""

from typing import Any


def selective_scan(*operands: Any) -> Any:
    raise NotImplementedError
