"""Checking paths, replacing files whole, and saying what is wrong with one."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from legato.ir.errors import DTypeError, Error, FileError, MissingFileError


def as_path(name: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"{name} takes a path first, not {type(path).__name__}")
    return Path(path)


@contextmanager
def reporting(failure: str) -> Iterator[None]:
    """Turn whatever is wrong with a file into one line that starts with `failure`."""
    try:
        yield
    except Error:
        raise
    except FileNotFoundError:
        raise MissingFileError(f"{failure}: no such file or folder") from None
    except OSError as error:
        raise FileError(f"{failure}: {(error.strerror or str(error)).lower()}") from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"{failure}: {error}") from None


def too_new(version: int, latest: int) -> ValueError:
    return ValueError(
        f"it has format version {version}, and this legato reads up to {latest}; upgrade legato"
    )


def require_file(path: Path) -> None:
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode):
        raise OSError("it is a folder" if stat.S_ISDIR(mode) else "it is not a regular file")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write, which then takes that of `path`, or of the file that it links to."""
    target = Path(os.path.realpath(path))
    if replaces := target.exists():
        require_file(target)
        if not os.access(target, os.W_OK):
            raise PermissionError("it is read-only")
    with tempfile.TemporaryDirectory(prefix=".legato-", dir=target.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.touch()
        # safetensors may put a file in its place that only the owner can read.
        mode = stat.S_IMODE((target if replaces else draft).stat().st_mode)
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        draft.replace(target)
