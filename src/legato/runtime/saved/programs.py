"""Putting a program's graph, weights and kernels in a file, and getting them back."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from legato._util.errors import FileError
from legato._util.files import reporting
from legato.backends.common.device import Device
from legato.backends.common.host_storage import HostStorage
from legato.ir.dtypes import HostArray
from legato.runtime.saved import container, limits
from legato.runtime.saved.container import PROGRAM, Tensor
from legato.runtime.saved.decoding import Stored, UnknownOpError, decode
from legato.runtime.saved.encoding import WEIGHTS, encode
from legato.runtime.traced import Traced

_KERNELS = "kernels."


def write(path: Path, traced: Traced, compile: Callable[[Traced], Mapping[str, bytes]]) -> None:
    """`compile` gives the cubins of a program, by fingerprint."""
    with reporting(f"cannot save {path}"):
        document, constants = encode(traced)
        text = json.dumps(document, separators=(",", ":")).encode()
        limits.TEXT.check(len(text))
        # Reading the text back shows that a load will accept it, and gives the very graph that a
        # load will compile. Nothing looks into weights, so empty ones stand in.
        stand_ins: dict[str, Stored] = {
            name: data.to_host() if data.on_host else (HostStorage("", 0), int(data.type.nbytes))
            for name, data in constants.items()
        }
        cubins = compile(decode(text, stand_ins, kernels=True))
        tensors = {
            **{
                n: Tensor(x.type.static_shape, x.type.dtype, x.to_host)
                for n, x in constants.items()
            },
            **{_KERNELS + key: Tensor.of_bytes(cubins[key]) for key in sorted(cubins)},
            PROGRAM: Tensor.of_bytes(text),
        }
        container.write(path, tensors)


def read(path: Path, device: Device, kernels: bool) -> tuple[Traced, dict[str, bytes]]:
    """The program, with its weights on `device`, and its cubins by fingerprint if `kernels`."""

    def take(name: str, data: HostArray) -> Stored:
        if not name.startswith(WEIGHTS):
            return data
        storage = device.upload(data)
        storage.shared = True
        return storage, data.nbytes

    with reporting(f"cannot load {path}"):
        tensors = container.read(path, take)
    with blaming(path, MemoryError):
        traced = decode(np.asarray(tensors[PROGRAM]).tobytes(), tensors, kernels)
    return traced, {
        name.removeprefix(_KERNELS): np.asarray(data).tobytes()
        for name, data in tensors.items()
        if kernels and name.startswith(_KERNELS)
    }


@contextmanager
def blaming(path: Path, *innocent: type[Exception]) -> Iterator[None]:
    """Count what goes wrong with a graph as its file's fault. Ops trust their callers, so one that
    was given nonsense may raise anything.
    """
    try:
        yield
    except innocent:
        raise
    except (limits.LimitError, UnknownOpError) as error:
        raise FileError(f"cannot load {path}: {error}") from None
    except Exception as error:
        problem = getattr(error, "message", None) or f"{type(error).__name__}: {error}"
        line = " ".join(problem.split())
        raise FileError(f"cannot load {path}: its graph is not valid: {line:.200}") from error
