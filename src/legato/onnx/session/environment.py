"""ONNX Runtime's settings for a whole process. legato has no log or telemetry for them to set."""

from typing import Any


def set_default_logger_severity(level: int) -> None:
    """Accepted, and without effect."""


def set_default_logger_verbosity(level: int) -> None:
    """Accepted, and without effect."""


def disable_telemetry_events() -> None:
    """Accepted, and without effect."""


def preload_dlls(*args: Any, **kwargs: Any) -> None:
    """Accepted, and without effect: legato finds CUDA's libraries when it needs them."""
