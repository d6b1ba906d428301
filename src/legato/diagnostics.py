"""What works on this machine, and the cure for what does not: `legato doctor` as a function."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from legato._util.errors import DependencyError, DeviceError, Error, FileError
from legato.backends.common.kernel_cache import cache_folder
from legato.backends.cpu.toolchain import find_compiler
from legato.backends.cuda import nvrtc
from legato.backends.cuda.probe import device_info
from legato.runtime.devices import NO_COMPILER, get_device
from legato.runtime.jit import jit

__all__ = ["Finding", "check"]

_MODEL_PACKAGES = (
    *("av", "gguf", "huggingface_hub", "jinja2", "llguidance", "onnx"),
    *("safetensors", "soundfile", "soxr", "tokenizers"),
)
# A full disk still takes an empty file, so the cache is tried with one as large as a kernel.
_KERNEL_BYTES = 64 << 10


@dataclass(frozen=True, kw_only=True)
class Finding:
    subject: str
    ok: bool
    #: What was found or, if it is not ok, what is wrong and its cure.
    detail: str


def check(device: str | None = None) -> Iterator[Finding]:
    """Look at the driver, libraries, compiler and cache, and last run a program on `device`."""
    checks: dict[str, Callable[[], str]] = {
        "GPU": _gpu,
        "NVRTC": nvrtc.version,
        "cuBLASLt": _cublas,
        "C compiler": _compiler,
        "models": _models,
        "cache": _cache,
        "device": lambda: _trial(device),
    }
    for subject, look in checks.items():
        try:
            ok, detail = True, look()
        except Error as error:
            ok, detail = False, error.message
        except Exception as error:  # A broken installation may raise anything.
            ok, detail = False, " ".join(f"{type(error).__name__}: {error}".split())
        yield Finding(subject=subject, ok=ok, detail=detail)


def _gpu() -> str:
    found = device_info()
    if unsupported_reason := found.unsupported_reason(0):
        raise DeviceError(unsupported_reason)
    gpus = ", ".join(f"{gpu.name} (sm_{gpu.arch})" for gpu in found.gpus)
    return f"{gpus}; the driver supports CUDA {found.driver // 1000}.{found.driver % 1000 // 10}"


def _cublas() -> str:
    try:
        from legato.backends.cuda.driver.cublas import library
    except ImportError as error:
        raise DependencyError(
            f"the bindings for cuBLASLt are not installed; {nvrtc.INSTALL_HINT}"
        ) from error

    version = library().get_version()
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _compiler() -> str:
    compiler = find_compiler()
    if compiler is None:
        raise DependencyError(NO_COMPILER)
    return compiler.version


def _models() -> str:
    missing = [name for name in _MODEL_PACKAGES if find_spec(name) is None]
    if missing:
        raise DependencyError(
            f'{", ".join(missing)} missing; install legato with its extra "models"'
        )
    return "the packages for audio files and pretrained models are installed"


def _cache() -> str:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_KERNEL_BYTES))
    except OSError as error:
        problem = f"{folder}: {error.strerror}, so every start compiles again; set LEGATO_CACHE_DIR"
        raise FileError(problem) from None
    return str(folder)


def _trial(device: str | None) -> str:
    with warnings.catch_warnings(action="ignore"):  # The other findings say the same.
        name = get_device(device).name
    x = np.arange(256, dtype=np.float32).reshape(16, 16)
    result = jit(lambda a: (a @ a).max(0) + 1, device=name)(x)
    if not np.array_equal(result, (x @ x).max(0) + 1):
        raise DeviceError(f"{name} gave a wrong result for a test program; please report this")
    return f"{name} compiled and ran a test program"
