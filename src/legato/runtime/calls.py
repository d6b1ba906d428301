"""Calls whose arguments have been checked, and finding them again."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from legato._util.lru import Lru
from legato.backends.common.device import Device
from legato.ir import dtypes
from legato.ir.builder import current_builder
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.ops.core import autocast, pytrees
from legato.ops.core.array import Array
from legato.ops.core.conversion import to_host
from legato.ops.core.storage import Storage
from legato.runtime.devices import default_device_key
from legato.runtime.runner import Binding
from legato.runtime.segments import DeferredBinding
from legato.runtime.signature import Arguments

_SHORTCUTS_KEPT = 256


@dataclass(frozen=True)
class Call:
    """All that is left to do once the types of the arguments are known."""

    binding: Binding | DeferredBinding
    donated: frozenset[int]
    results: pytrees.Structure
    device: Device
    #: The type of each input.
    types: Sequence[TensorType]

    def run(self, arrays: Sequence[Array]) -> Any:
        return self.results.unflatten(self.binding.run(arrays, self.donated))

    def upload(
        self, arguments: Arguments, send: Callable[[HostArray], Storage] | None = None
    ) -> list[Array]:
        """The arguments as arrays. A Python number takes the dtype of its input."""
        send = send or self.device.upload
        return [
            x
            if isinstance(x, Array)
            else Array(wanted, send(as_wanted(x, wanted) if number else x))
            for x, wanted, number in zip(
                arguments.leaves, self.types, arguments.numbers, strict=True
            )
        ]


class Shortcuts(Lru[Call]):
    """The calls made lately, by what their arguments were like, so that they are checked once."""

    def __init__(self) -> None:
        super().__init__(_SHORTCUTS_KEPT)

    @staticmethod
    def key(args: Sequence[Any]) -> Hashable:
        """A key that needs no binding of names, if all `args` are arrays and nothing is traced."""
        try:
            key = tuple([(x._type, x._storage.device_name) for x in args])
        except AttributeError:
            return None
        return (key, autocast.current.get()) if key and current_builder.get() is None else None

    def resolve(self, quick: Hashable, arguments: Arguments, prepare: Callable[[], Call]) -> Call:
        key = quick or (
            arguments.key(),
            arguments.kinds(),
            autocast.current.get(),
            default_device_key(),
        )
        return self.find(key) or self.keep(key, prepare())


def as_wanted(number: HostArray, type: TensorType) -> HostArray:
    """A Python number in the dtype of the input that it is given for, if that is of its kind."""
    fits = dtypes.promote_scalar(type.dtype, dtypes.kind(number.dtype)) == type.dtype
    return to_host(number.item(), type.dtype) if fits else number
