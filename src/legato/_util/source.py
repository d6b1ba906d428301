"""Finding the line of user code that an op or an error belongs to."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Models are written in the public API, so their lines are as useful as a user's.
_MODELS = _PACKAGE + "models" + os.sep
_WRAPPERS = ("concurrent.futures.thread", "contextlib", "dataclasses", "functools", "threading")


@dataclass(frozen=True, slots=True)
class Source:
    """A line of Python or, if `line` is 0, a label that an importer gave, in `file`."""

    file: str
    line: int
    function: str

    @property
    def name(self) -> str:
        return os.path.basename(self.file) if self.line else self.file

    def __str__(self) -> str:
        return f"{self.name}:{self.line}, in {self.function}" if self.line else self.name


_replayed: ContextVar[Source | None] = ContextVar("legato_source", default=None)


@contextmanager
def attributed_to(source: Source | None) -> Iterator[None]:
    """Count what happens here as done by `source`, the line of a node that is being replayed."""
    token = _replayed.set(source or _replayed.get())
    try:
        yield
    finally:
        _replayed.reset(token)


def replayed_source() -> Source | None:
    return _replayed.get()


def called_by_user(depth: int) -> bool:
    """Whether the code `depth` calls above the caller is not legato's own."""
    return not sys._getframe(depth + 1).f_code.co_filename.startswith(_PACKAGE)


def user_source() -> Source | None:
    """The innermost frame on the stack that is not legato's own."""
    if replayed := _replayed.get():
        return replayed
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        ours = file.startswith(_PACKAGE) and not file.startswith(_MODELS)
        if not ours and frame.f_globals.get("__name__") not in _WRAPPERS:
            return Source(file, frame.f_lineno, frame.f_code.co_name)
        frame = frame.f_back
    return None
