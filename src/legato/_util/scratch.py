"""Temporary folders, which the next process removes if their owner was killed.

The owner of a folder holds a lock on a file in it, and the system frees that when the owner ends.
"""

import contextlib
import fcntl
import functools
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "legato-scratch-"


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`, for the length of the `with` statement."""
    remove_abandoned(parent)
    with locked_folder(parent, _PREFIX) as folder:
        yield folder


@functools.cache
def remove_abandoned(parent: Path) -> None:
    """Once in a process, for each `parent`."""
    with contextlib.suppress(OSError):
        for folder in parent.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):
                if folder.lstat().st_uid == os.geteuid():
                    remove_if_abandoned(folder)


@contextlib.contextmanager
def locked_folder(parent: Path, prefix: str, suffix: str = "") -> Iterator[Path]:
    """A new folder, with 16 hex digits in its name, which is this process's while it lives."""
    # Not a `TemporaryDirectory`, which a forked child would remove when it exits.
    while True:
        folder = parent.absolute() / f"{prefix}{os.urandom(8).hex()}{suffix}"
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir(0o700)
            # Until it is locked, another process may take it for abandoned and remove it.
            try:
                lock = cleanup.enter_context(_lock_file(folder))
            except FileNotFoundError:
                continue
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if os.fstat(lock).st_nlink and Path(folder, "lock").exists():
                yield folder
                return


def remove_if_abandoned(folder: Path) -> None:
    """It stays if it is locked, closed to this user, or on a file system that has no locks."""
    with contextlib.suppress(OSError), _lock_file(folder) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)


@contextlib.contextmanager
def _lock_file(folder: Path) -> Iterator[int]:
    if not stat.S_ISDIR(folder.lstat().st_mode):
        raise NotADirectoryError
    lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        yield lock
    finally:
        os.close(lock)
