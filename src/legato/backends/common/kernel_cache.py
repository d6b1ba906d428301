"""Compiling kernel sources on several threads, through a cache on disk.

An entry is the binary followed by its SHA-256, under a name that hashes the source and everything
else that shapes the binary. One that is missing, damaged or unwritable only costs a compile. Its
modification time says when it was last used.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import platformdirs

from legato._util.files import replacing
from legato._util.locks import Lock
from legato._util.source import attributed_to, user_source
from legato._util.threads import ThreadPool, core_count
from legato.backends.common.settings import limit_in_bytes

_DIGEST_BYTES = hashlib.sha256().digest_size
_MAX_BYTES = 1 << 30
# The folder is measured at a process's first write, and again whenever it has written this
# fraction of the limit. That much room is left each time.
_SLACK = 1 / 16
# An entry, or a leftover named for one. Nothing else is ever deleted.
_OURS = re.compile(r"[0-9a-f]{64}(\.\w+\.draft)?")

_lock = Lock()
_compiled = 0
_room: dict[Path, float] = {}


class Toolchain(Protocol):
    @property
    def identity(self) -> str:
        """The compiler's version, its options, the target, and any text that it prepends."""

    def compile(self, source: str) -> bytes: ...


def compile_count() -> int:
    """How many kernels this process has compiled. Those found in the cache do not count."""
    return _compiled


def cache_folder() -> Path:
    return Path(os.environ.get("LEGATO_CACHE_DIR") or platformdirs.user_cache_dir("legato"))


def _each_alone(sources: Sequence[str]) -> dict[str, list[str]]:
    return {source: [source] for source in sources}


def compile_all(
    toolchain: Toolchain,
    sources: Iterable[str],
    join: Callable[[Sequence[str]], Mapping[str, Sequence[str]]] = _each_alone,
) -> dict[str, bytes]:
    """The binary of each source.

    `join` is given those that are not in the cache. It returns the texts to compile, each with the
    sources that its binary serves.
    """
    folder, limit = cache_folder() / "kernels", limit_in_bytes("LEGATO_CACHE_MIB", _MAX_BYTES)
    identity = toolchain.identity
    paths = {s: folder / hashlib.sha256(f"{identity}\0{s}".encode()).hexdigest() for s in sources}
    binaries = {source: found for source, path in paths.items() if (found := _read(path))}

    def build(text: str) -> None:
        with attributed_to(caller):
            binary = toolchain.compile(text)
        for source in texts[text]:
            keep(source, binary)

    def keep(source: str, binary: bytes) -> None:
        global _compiled
        binaries[source] = binary
        _write(paths[source], binary)
        with _lock:
            _compiled += 1
            _room[folder] = room = _room.get(folder, 0) - len(binary) - _DIGEST_BYTES
            if room < 0:
                _room[folder] = limit * _SLACK
        if room < 0:
            _trim(folder, limit * (1 - _SLACK))

    caller, texts = user_source(), join([source for source in paths if source not in binaries])
    # The longest first, so that the threads finish together.
    ThreadPool(core_count()).each(build, sorted(texts, key=len, reverse=True))
    return binaries


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    binary, digest = entry[:-_DIGEST_BYTES], entry[-_DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def _write(path: Path, binary: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, sync=False) as draft:
            draft.write_bytes(binary + hashlib.sha256(binary).digest())


def _trim(folder: Path, nbytes: float) -> None:
    """Delete all but the entries used last that fit in `nbytes`. Other processes may do so too."""
    entries = []
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            with contextlib.suppress(OSError):
                if _OURS.fullmatch(entry.name):
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        nbytes -= size
        if nbytes < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
