"""Finding and running the system's C compiler."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from legato.compiler.cache import compile_all
from legato.compiler.modules import Module, Modules
from legato.compiler.threads import core_count
from legato.ir.errors import CompileError
from legato.loops.printer import with_scalar_header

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
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "kernel.so")
            command = [*self.command, *_OPTIONS, "-x", "c", "-", "-o", str(output), "-lm"]
            done = subprocess.run(command, input=_PRELUDE + source, text=True, capture_output=True)
            if done.returncode:
                raise CompileError(f"{self.version} could not compile a kernel", detail=done.stderr)
            return output.read_bytes()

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


def _open(binary: bytes) -> int:
    # A private copy, since changing a mapped file under a process can crash it. The loader knows
    # libraries by path, so the name says which one it is.
    with tempfile.NamedTemporaryFile(suffix=hashlib.sha256(binary).hexdigest()) as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name)._handle


def function_address(module: Module, name: str) -> int:
    return int(_LOADER.dlsym(module.handle, name.encode()))


_LOADER = ctypes.CDLL(None)
_LOADER.dlclose.argtypes = [ctypes.c_void_p]
_LOADER.dlsym.argtypes, _LOADER.dlsym.restype = [ctypes.c_void_p, ctypes.c_char_p], ctypes.c_void_p
LIBRARIES = Modules(_open, _LOADER.dlclose)


@functools.cache
def find_compiler() -> CCompiler | None:
    """The compiler that `CC` names, or else the first of cc, gcc and clang that works."""
    named = shlex.split(os.environ.get("CC", ""))
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            probe = [*command, *_OPTIONS, "-x", "c", "-", "-E", "-dM"]
            done = subprocess.run(
                probe, input="#include <math.h>\n", text=True, capture_output=True
            )
            if done.returncode == 0:
                macros = sorted(done.stdout.splitlines())
                version = next((m.split('"')[1] for m in macros if " __VERSION__ " in m), "")
                return CCompiler(tuple(command), f"{command[0]} {version}", "\n".join(macros))
    return None
