"""Limits that a deployment may set."""

import os

from legato._util.errors import ArgumentError


def limit_in_bytes(variable: str, default: int) -> int:
    """The limit that an environment variable gives in MiB."""
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise ArgumentError(f"{variable} must be a whole number of MiB, not {text!r}")
    return int(text) << 20 if text else default
