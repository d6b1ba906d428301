"""What Dynamo traces in place of the parts of `torch.nn`'s recurrent modules that it cannot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn


def _flatten_parameters(self: nn.RNNBase) -> None:
    """Only cuDNN needs the weights in one buffer."""


SUBSTITUTES: dict[Any, Callable[..., Any]] = {nn.RNNBase.flatten_parameters: _flatten_parameters}
