"""Writing a command's results: to a file that is either whole or as it was, or to the screen."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import legato as lg
from legato._util import files
from legato._util.files import reporting


def is_hopeless(error: lg.Error) -> bool:
    """Whether a write failed in a way that every later one would."""
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which then takes the place of `path`, or of the file that it links to."""
    with (
        reporting(f"cannot write {path}"),
        files.replacing(path) as draft,
        draft.open("wb") as file,
    ):
        yield file


def print_in_utf8() -> None:
    """A model's text may hold any character, whatever the locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def print_result(text: str) -> None:
    if sys.stdout is None:
        raise lg.FileError("cannot write to standard output: it is closed")
    try:
        print_in_utf8()
        print(text, end="", flush=True)
    except OSError as error:
        # Python would try again as it exits, and print a second error.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        problem = (error.strerror or str(error)).lower()
        raise lg.FileError(f"cannot write to standard output: {problem}") from None
