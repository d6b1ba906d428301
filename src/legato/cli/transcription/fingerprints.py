"""Telling whether the model or a recording is still what a transcript was made from."""

import functools
import hashlib
import os
import stat
from pathlib import Path

from legato._util.files import reporting
from legato.models.checkpoint import Checkpoint

# The endings of weights, configs and tokenizers. A model card or a log decides nothing.
_MODEL_FILES = (".safetensors", ".json", ".jinja")
_MERGES = "merges.txt"
# A recording is sampled, since reading hours of video again would take longer than its sound.
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 14


class Model:
    """It is looked at only once something depends on it."""

    def __init__(self, name: str) -> None:
        self.name = name

    @functools.cached_property
    def _folder(self) -> Path:
        return Checkpoint(self.name).folder

    @functools.cached_property
    def _files(self) -> list[Path]:
        paths = (x for x in self._folder.iterdir() if x.suffix in _MODEL_FILES or x.name == _MERGES)
        return sorted(path for path in paths if path.is_file() and not path.name.startswith("."))

    @property
    def _is_local(self) -> bool:
        return os.path.isdir(os.path.expanduser(self.name))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of a folder's files, or the commit that a snapshot of the hub is named for."""
        if not self._is_local:
            return self._folder.name
        whole = hashlib.sha256()
        with reporting(f"cannot read the model {self.name!r}"):
            for path in self._files:
                with path.open("rb") as file:
                    whole.update(os.fsencode(path.name))
                    whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.hexdigest()

    @functools.cached_property
    def changed_ns(self) -> int:
        """When its files were last written, moved or linked."""
        # A snapshot gains files as they are asked for, and has had its config from the start.
        paths = self._files if self._is_local else [self._folder / "config.json"]
        with reporting(f"cannot read the model {self.name!r}"):
            return max((s.st_ctime_ns for x in paths for s in (x.stat(), x.lstat())), default=0)


def status_of(recording: Path) -> os.stat_result | None:
    """None for what cannot be known again, such as a pipe."""
    try:
        status = recording.stat()
    except OSError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def sample_hash(recording: Path) -> str | None:
    """A hash of pieces from all over the file."""
    try:
        with recording.open("rb", buffering=0) as file:
            size, whole = file.seek(0, os.SEEK_END), hashlib.sha256()
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                whole.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    except OSError:
        return None
    return whole.hexdigest()
