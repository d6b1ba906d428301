"""Compiling kernel sources on a thread pool, through a cache on disk.

An entry is the binary followed by its SHA-256, under a name that hashes the source and everything
else that shapes the binary. One that is missing, damaged or unwritable only costs a compile.
"""

import contextlib
import hashlib
import os
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import platformdirs

from legato.ir.source import attributed_to, user_source

_DIGEST_BYTES = hashlib.sha256().digest_size
_compiled = 0
_count_lock = threading.Lock()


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


def compile_all(toolchain: Toolchain, sources: Iterable[str]) -> dict[str, bytes]:
    """The binary of each source."""
    folder = cache_folder() / "kernels"
    identity = toolchain.identity
    paths = {s: folder / hashlib.sha256(f"{identity}\0{s}".encode()).hexdigest() for s in sources}
    binaries = {source: found for source, path in paths.items() if (found := _read(path))}

    def build(source: str) -> None:
        global _compiled
        with attributed_to(caller):
            binaries[source] = toolchain.compile(source)
        with _count_lock:
            _compiled += 1
        _write(paths[source], binaries[source])

    missing = [source for source in paths if source not in binaries]
    caller = user_source()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(build, missing) if len(missing) > 1 else map(build, missing))
    return binaries


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    binary, digest = entry[:-_DIGEST_BYTES], entry[-_DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def _write(path: Path, binary: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(binary + hashlib.sha256(binary).digest())
            draft.replace(path)
