"""Compiling kernels to cubins with NVRTC, which needs no GPU."""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from types import ModuleType
from typing import Any

from legato._util.errors import ArgumentError, CompileError, DependencyError
from legato.backends.common.kernel_cache import compile_all
from legato.backends.cuda.codegen.kernel import Kernel, Variant
from legato.backends.cuda.target import OLDEST_ARCH, Target
from legato.compiler.plan import LaunchStep, Plan, runs
from legato.loops.printer import with_scalar_header

INSTALL_HINT = 'install legato with its extra "cuda"'
_PACKAGE = resources.files("legato.backends.cuda")
SET_CONDITION = _PACKAGE.joinpath("codegen", "set_condition.cuh").read_text()
# Contraction is off so that fusing two ops never changes a bit of their result. Templates call fma.
_OPTIONS = ("--std=c++17", "--fmad=false")


@functools.cache
def _library() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise DependencyError(f"NVRTC is not installed; {INSTALL_HINT}") from error
    return nvrtc  # type: ignore[no-any-return]


@functools.cache
def headers() -> Mapping[str, str]:
    """The text of each file that a kernel may include, by the name under which it does."""
    found = {
        f"{family.name}/{file.name}": file.read_text()
        for family in (*_PACKAGE.joinpath("kernels").iterdir(), _PACKAGE.joinpath("persistent"))
        if family.is_dir()
        for file in family.iterdir()
        if file.name.endswith(".cuh")
    }
    for name in ("prelude.cuh", "reductions.cuh"):
        found[name] = with_scalar_header(_PACKAGE.joinpath("codegen", name).read_text())
    return dict(sorted(found.items()))


@functools.cache
def _headers_digest() -> str:
    return _digest(*itertools.chain(*headers().items()))


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _ok(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def version() -> str:
    return ".".join(map(str, _ok(_library().nvrtcVersion())))


def parse_target(target: str) -> int:
    """The compute capability that a name such as "sm_90" stands for."""
    known = [arch for arch in _ok(_library().nvrtcGetSupportedArchs()) if arch >= OLDEST_ARCH]
    match = re.fullmatch(r"sm_(\d+)", str(target))
    if not match or int(match[1]) not in known:
        names = ", ".join(f"sm_{arch}" for arch in known)
        raise ArgumentError(f"unknown target {target!r}; NVRTC {version()} compiles for {names}")
    return int(match[1])


def variants(plan: Plan) -> Iterator[Variant]:
    for run in runs(plan.steps):
        if isinstance(run.call, Kernel):
            yield from run.call.variants


def largest_cluster(plan: Plan) -> int:
    return max((variant.cluster for variant in variants(plan)), default=1)


def all_sources(plan: Plan) -> list[str]:
    """The source of every kernel that loading or running `plan` can need."""
    sources = list(dict.fromkeys(variant.source for variant in variants(plan)))
    has_control = not all(isinstance(step, LaunchStep) for step in plan.steps)
    # That kernel is also the one with which a device is asked what clusters it has room for.
    return [*sources, SET_CONDITION] if has_control or largest_cluster(plan) > 1 else sources


@dataclass(frozen=True)
class Nvrtc:
    arch: int

    @property
    def _options(self) -> tuple[str, ...]:
        # wgmma is only in the architecture-specific target, sm_90a.
        return (f"-arch=sm_{self.arch}{'a' * Target.of(self.arch).has_wgmma}", *_OPTIONS)

    @property
    def identity(self) -> str:
        return "\0".join([version(), *self._options, _headers_digest()])

    def fingerprint(self, source: str) -> str:
        """What a saved cubin is known by. It serves whichever version of NVRTC is installed."""
        return _digest(*self._options, _headers_digest(), source)

    def cubins(self, sources: Sequence[str], saved: Mapping[str, bytes]) -> dict[str, bytes]:
        """The cubin of each source: from `saved` if that has its fingerprint, or else compiled."""
        found = {s: cubin for s in sources if saved and (cubin := saved.get(self.fingerprint(s)))}
        return found | compile_all(self, (source for source in sources if source not in found))

    def compile(self, source: str) -> bytes:
        nvrtc = _library()
        names, texts = ([x.encode() for x in each] for each in (headers(), headers().values()))
        program = _ok(
            nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
        )
        try:
            options = [option.encode() for option in self._options]
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
                log = bytearray(_ok(nvrtc.nvrtcGetProgramLogSize(program)))
                nvrtc.nvrtcGetProgramLog(program, log)
                detail = log.decode(errors="replace").rstrip("\0")
                raise CompileError(
                    f"NVRTC could not compile a kernel for sm_{self.arch}", detail=detail
                )
            cubin = bytearray(_ok(nvrtc.nvrtcGetCUBINSize(program)))
            _ok(nvrtc.nvrtcGetCUBIN(program, cubin))
            return bytes(cubin)
        finally:
            nvrtc.nvrtcDestroyProgram(program)
