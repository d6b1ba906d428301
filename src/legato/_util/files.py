"""Checking paths, replacing files whole, and saying what is wrong with one."""

import functools
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from legato._util.errors import DTypeError, Error, FileError, MissingFileError
from legato._util.scratch import locked_folder, remove_if_abandoned

_SCRATCH = re.compile(r"\.legato-[0-9a-f]{16}\.tmp")
# Listing this many names takes less time than one synced write.
_NAMES_PER_WRITE = 1000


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
        reported = FileError(f"{failure}: {(error.strerror or str(error)).lower()}")
        reported.errno = error.errno
        raise reported from None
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
def replacing(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """A place to write, which then takes that of `path`, or of the file that it links to.

    Without `sync`, a power cut may leave the file damaged.
    """
    target = Path(os.path.realpath(path))
    if replaces := target.exists():
        require_file(target)
        if not os.access(target, os.W_OK):
            raise PermissionError("it is read-only")
    _sweeper(target.parent).before_write()
    with locked_folder(target.parent, ".legato-", ".tmp") as scratch:
        draft = scratch / "draft"
        draft.touch()
        # safetensors may put a file in its place that only the owner can read.
        mode = stat.S_IMODE((target if replaces else draft).stat().st_mode)
        yield draft
        if sync:
            with draft.open("rb") as written:
                os.fsync(written.fileno())
        draft.chmod(mode)
        draft.replace(target)


def remove_abandoned_drafts(folder: Path) -> int:
    """Remove what `replacing` left in processes that were killed. Gives the names it looked at."""
    try:
        names = os.listdir(folder)
    except OSError:
        return 0
    for name in filter(_SCRATCH.fullmatch, names):
        remove_if_abandoned(folder / name)
    return len(names)


class _Sweeper:
    """It lists a large folder less often, so that filling one takes linear time."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._writes_left = folder, 0

    def before_write(self) -> None:
        self._writes_left -= 1
        if self._writes_left < 0:
            self._writes_left = remove_abandoned_drafts(self._folder) // _NAMES_PER_WRITE


_sweeper = functools.lru_cache(64)(_Sweeper)
