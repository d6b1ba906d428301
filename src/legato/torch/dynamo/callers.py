"""Having errors and warnings name the user's line, which lies many frames above the backend."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import legato as lg
from legato.torch.lowering.interpreter import is_users_file


def caller() -> tuple[int, FrameType | None]:
    """The user's innermost frame, after its `stacklevel`. A GPU's backward thread has none."""
    frames = enumerate((frame for frame, _ in traceback.walk_stack(sys._getframe(1))), start=1)
    return next(((n, x) for n, x in frames if is_users_file(x.f_code.co_filename)), (1, None))


def naming_caller(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose errors name the line that called PyTorch unless they have a better one."""

    @functools.wraps(function)
    def named(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except lg.Error as error:
            _name_caller(error)
            raise

    return named


def _name_caller(error: lg.Error) -> None:
    source, (_, frame) = error.source, caller()
    if source is None:
        return
    if source.line and not is_users_file(source.file):
        error.source = frame and dataclasses.replace(
            source,
            file=frame.f_code.co_filename,
            line=frame.f_lineno,
            function=frame.f_code.co_name,
        )
    elif frame and not source.line and not source.file.endswith(")"):
        # It is the name of a node from one of PyTorch's own modules, compiled by itself.
        place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        error.source = dataclasses.replace(source, file=f"{source.file} ({place})")
