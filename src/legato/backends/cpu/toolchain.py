"""Finding and running the system's C compiler."""

import contextlib
import ctypes
import errno
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import TypeVar

from legato._util.errors import ArgumentError, CompileError
from legato._util.locks import no_fork
from legato._util.scratch import remove_abandoned, scratch_folder
from legato._util.threads import core_count
from legato.backends.common.kernel_cache import cache_folder, compile_all
from legato.backends.common.module_cache import Module, Modules
from legato.loops.printer import with_scalar_header

T = TypeVar("T")

_PRELUDE = with_scalar_header(resources.files(__package__).joinpath("prelude.h").read_text())
# Contraction is off so that fusing two ops never changes a bit of their result.
_OPTIONS = (
    *("-O3", "-std=gnu11", "-shared", "-fPIC", "-pipe", "-pthread", "-march=native"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
    *(["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []),
)
_RENAMED = "#define kernel {symbol}\n{source}\n#undef kernel\n"
# Starting the compiler and the linker takes longer than compiling a generated kernel, so several
# share a run. More than this gain little, and each one's entry in the cache holds them all.
_KERNELS_PER_RUN = 8
# The compiler's failures that are the folder's fault.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class CCompiler:
    command: tuple[str, ...]
    version: str
    #: The macros that it defines under our options, which name the processor's features.
    macros: str

    @property
    def identity(self) -> str:
        return "\0".join([self.macros, *_OPTIONS, _PRELUDE, _RENAMED])

    def compile(self, source: str) -> bytes:
        def compile_in(folder: Path) -> bytes:
            text, output = folder / "kernel.c", folder / "kernel.so"
            text.write_text(_PRELUDE + source, "utf-8")
            command = [*self.command, *_OPTIONS, str(text), "-o", str(output), "-lm"]
            status, messages = _run(command, TMPDIR=str(folder))
            if not status:
                return output.read_bytes()
            for code in (code for code in _NO_ROOM if os.strerror(code) in messages):
                raise OSError(code, os.strerror(code))
            raise CompileError(f"{self.version} could not compile a kernel", detail=messages)

        return _in_scratch_folder("compile", compile_in)

    def load(self, sources: Iterable[str]) -> dict[str, Module]:
        """A module for each source. Its function `kernel` goes by the name `symbol(source)`."""
        return LIBRARIES.get(sources, functools.partial(compile_all, self, join=_join))


def symbol(source: str) -> str:
    return f"kernel_{hashlib.sha256(source.encode()).hexdigest()}"


def _join(sources: Sequence[str]) -> dict[str, list[str]]:
    """Texts of like length, for every core. A source that has definitions of its own before its
    kernel stays alone, since their names may clash."""
    bare = sorted((source for source in sources if source.startswith("void kernel(")), key=len)
    count = min(len(bare), max(core_count(), -(-len(bare) // _KERNELS_PER_RUN)))
    groups = [bare[n::count] for n in range(count)] + [[s] for s in set(sources).difference(bare)]
    return {"".join(_RENAMED.format(symbol=symbol(s), source=s) for s in g): g for g in groups}


def _run(command: Sequence[str], **variables: str) -> tuple[int, str]:
    """The command's status and output."""
    # A child forked while the pipe's writing end is open here would keep its reader waiting.
    with no_fork:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | variables | {"LC_ALL": "C"},
                errors="replace",
            )
        except OSError as error:
            raise CompileError(f"cannot start {command[0]}: {error.strerror}") from None
    with process:
        output, _ = process.communicate()
    return process.returncode, output


def _temporary_folder() -> Path:
    with no_fork:  # Its first call holds a lock of its own.
        return Path(tempfile.gettempdir())


def _in_scratch_folder(verb: str, work: Callable[[Path], T]) -> T:
    """Do `work` in a new folder under `TMPDIR` or, if the system refuses that, under the cache."""
    remove_abandoned(cache_folder())
    problems = []
    for find_parent in (_temporary_folder, cache_folder):
        parent: Path | str = "TMPDIR"
        try:
            parent = find_parent()
            parent.mkdir(parents=True, exist_ok=True)
            with scratch_folder(parent) as folder:
                return work(folder)
        except OSError as error:
            # The loader's errors have no number, and start with the file's path.
            problems.append(f"{parent} ({error.strerror or str(error).rpartition(': ')[2]})")
    raise CompileError(
        f"cannot {verb} a CPU kernel in {' or in '.join(problems)}; set TMPDIR or LEGATO_CACHE_DIR "
        "to a writable folder that has room and is not mounted noexec"
    )


def _open(binary: bytes) -> int:
    def open_in(folder: Path) -> int:
        # A private copy, since changing a mapped file under a process can crash it. The loader
        # knows libraries by path, so the name says which one it is.
        path = folder / hashlib.sha256(binary).hexdigest()
        path.write_bytes(binary)
        return ctypes.CDLL(str(path))._handle

    return _in_scratch_folder("load", open_in)


def function_address(module: Module, name: str) -> int:
    return int(_LOADER.dlsym(module.handle, name.encode()))


# Its calls keep the GIL, so that no thread forks while the loader's tables are half changed.
_LOADER = ctypes.PyDLL(None)
_LOADER.dlclose.argtypes = [ctypes.c_void_p]
_LOADER.dlsym.argtypes, _LOADER.dlsym.restype = [ctypes.c_void_p, ctypes.c_char_p], ctypes.c_void_p
LIBRARIES = Modules(_open, _LOADER.dlclose)


@functools.cache
def find_compiler() -> CCompiler | None:
    """The compiler that `CC` names, or else the first of cc, gcc and clang that works."""
    try:
        named = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise ArgumentError(f"CC is not a command: {error}") from None
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        with contextlib.suppress(CompileError):
            probe = [*command, *_OPTIONS, "-include", "math.h", "-x", "c", "-", "-E", "-dM"]
            status, output = _run(probe)
            if status == 0:
                macros = sorted(x for x in output.splitlines() if x.startswith("#define"))
                version = next((m.split('"')[1] for m in macros if " __VERSION__ " in m), "")
                return CCompiler(tuple(command), f"{command[0]} {version}", "\n".join(macros))
    return None
