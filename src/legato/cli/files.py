"""Writing a command's results so that a file is either whole or as it was."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import legato as lg


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except lg.Error:
        raise
    except OSError as error:
        raise lg.FileError(f"{what}: {(error.strerror or str(error)).lower()}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which then takes the place of `path`, or of the file that it links to."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".legato-{os.getpid()}.tmp")
    with failing_as(f"cannot write {path}"):
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise OSError("it is read-only, or not a regular file")
        try:
            with open(draft, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
