"""Replaying an eager call: the launches that it made last time, with none of its checks.

What a public function launches follows from the types and devices of its arrays, its other
arguments and the precision. Working that out takes several times as long as a launch. So the second
call of a kind is recorded, and later ones repeat its launches, which gives the same bits.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import EllipsisType, FunctionType, NoneType
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from legato._util.lru import Lru
from legato.ir.builder import current_builder
from legato.ir.graph import TensorType
from legato.ops.core import autocast
from legato.ops.core.apply import evaluator
from legato.ops.core.array import Array
from legato.ops.core.storage import Storage, read_watcher

F = TypeVar("F", bound=Callable[..., Any])
#: From the storages of an op's operands to those of its results.
Launch: TypeAlias = Callable[[Sequence[Storage]], Sequence[Storage]]

_REPLAYS_KEPT = 1024
# Kinds of call that were seen once. Most of those with a number that changes never come again.
_SEEN_KEPT = 4096
# A longer list is data, which takes as long to compare as to convert.
_MAX_ITEMS = 64
# A replay frees its intermediates only at its end. With more, the device hides the host's time.
_MAX_INTERMEDIATE_BYTES = 32 << 20
_EXACT_TYPES = frozenset([int, bool, str, NoneType, EllipsisType, type])
# Unlike floats, their bits tell 0.0 from -0.0, and match for a NaN.
_bits = struct.Struct("d").pack


@dataclass(frozen=True, slots=True)
class _Replay:
    """Storages are numbered: the arguments, the constants, and then each launch's results."""

    constants: tuple[Storage, ...]
    launches: tuple[tuple[Launch, tuple[int, ...]], ...]
    #: The number and type of each result, and whether another array has its storage too.
    results: tuple[tuple[int, TensorType, bool], ...]
    #: Makes the function's tuple or list of its results. None if it gives an array.
    container: Callable[[list[Array]], Any] | None
    #: Arguments that had one storage, so that the recording could not tell them apart.
    aliases: tuple[tuple[int, int], ...]
    #: What it keeps alive.
    nbytes: int

    def run(self, storages: list[Storage]) -> Any:
        storages += self.constants
        for launch, operands in self.launches:
            storages += launch([storages[n] for n in operands])
        arrays = []
        for number, type, shared in self.results:
            if shared:
                storages[number].shared = True
            arrays.append(Array(type, storages[number]))
        return self.container(arrays) if self.container else arrays[0]


class Recording:
    """What the evaluator has done for one call."""

    def __init__(self, arguments: list[Storage]) -> None:
        self._arguments, self._valid = arguments, True
        self._constants: list[Storage] = []
        self._launches: list[tuple[Launch, Sequence[Storage], Sequence[Storage]]] = []
        self._kept_bytes = self._made_bytes = 0

    def abandon(self) -> None:
        """The call did something that cannot be repeated blindly, such as reading a value."""
        self._valid = False
        self._launches.clear()

    def used_default_device(self) -> None:
        """That is part of a call's kind only if the call has no arrays."""
        if self._arguments:
            self.abandon()

    def placed(self, constant: Array) -> None:
        if self._valid:
            self._constants.append(constant._held())
            self._kept_bytes += int(constant._type.nbytes)

    def launched(
        self, launch: Launch, operands: Sequence[Array], results: Sequence[Array], kept_bytes: int
    ) -> None:
        if self._made_bytes > _MAX_INTERMEDIATE_BYTES:
            self.abandon()
        if self._valid:
            taken, made = ([x._held() for x in arrays] for arrays in (operands, results))
            self._launches.append((launch, taken, made))
            self._made_bytes += sum(int(x._type.nbytes) for x in results)
            self._kept_bytes += kept_bytes

    def finish(self, result: Any, given: Iterable[Any]) -> _Replay | None:
        arrays = result if isinstance(result, list | tuple) else [result]
        if not (self._valid and all(type(x) is Array for x in arrays)):
            return None
        made = (storage for _, _, results in self._launches for storage in results)
        numbers = {x: n for n, x in enumerate([*self._arguments, *self._constants, *made])}
        results = [x._held() for x in arrays]
        taken = {storage for _, operands, _ in self._launches for storage in operands}
        if (
            not numbers.keys() >= {*taken, *results}
            # Another library may write to a result, so each call needs one of its own.
            or not set(results).isdisjoint(self._constants)
            or not {*map(id, arrays)}.isdisjoint(map(id, given))
        ):
            return None
        sharers = [*self._arguments, *results]
        return _Replay(
            tuple(self._constants),
            tuple((launch, tuple(map(numbers.__getitem__, x))) for launch, x, _ in self._launches),
            tuple(
                (numbers[storage], x._type, sharers.count(storage) > 1)
                for x, storage in zip(arrays, results, strict=True)
            ),
            getattr(result, "_make", type(result)) if arrays is result else None,
            tuple((n, numbers[x]) for n, x in enumerate(self._arguments) if numbers[x] != n),
            self._kept_bytes,
        )


recording: ContextVar[Recording | None] = ContextVar("legato_recording", default=None)
_replays: Lru[_Replay] = Lru(_REPLAYS_KEPT, lambda replay: replay.nbytes)
#: For kinds of call with no replay, whether the next one is worth recording.
_seen: dict[Hashable, bool] = {}


def _describe(values: Iterable[Any], key: list[Any], storages: list[Storage]) -> bool:
    """Add `values` to `key`, and their arrays to `storages`. False if that cannot be done."""
    for x in values:
        kind = type(x)
        if kind is Array:
            storage = x._storage
            if storage is None:
                return False
            storages.append(storage)
            key += x._type, storage.device_name
        elif kind in _EXACT_TYPES:
            key += kind, x
        elif kind is float:
            key += kind, _bits(x)
        elif kind is tuple or kind is list or kind is slice:
            items = (x.start, x.stop, x.step) if kind is slice else x
            key += kind, len(items)
            if len(items) > _MAX_ITEMS or not _describe(items, key, storages):
                return False
        elif isinstance(x, np.dtype | np.number):
            key += kind, x if isinstance(x, np.dtype) else x.tobytes()
        else:
            return False
    return True


@functools.cache
def _replaying(function: Callable[..., Any]) -> Callable[..., Any]:
    builder, recorder, precision = current_builder.get, recording.get, autocast.current.get

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        parts: list[Any] = [function, precision(), *kwargs]
        storages: list[Storage] = []
        given = (*args, *kwargs.values()) if kwargs else args
        if builder() or recorder() or not _describe(given, parts, storages):
            return function(*args, **kwargs)
        key = tuple(parts) if storages else (*parts, evaluator().default_device_key())
        replay = _replays.find(key)
        if replay and (not replay.aliases or _has_aliases(storages, replay)):
            return replay.run(storages)
        if replay or _seen.get(key):
            return _record(key, storages, given, functools.partial(function, *args, **kwargs))
        if len(_seen) >= _SEEN_KEPT:
            _seen.clear()
        _seen.setdefault(key, True)
        return function(*args, **kwargs)

    return call


def _has_aliases(storages: Sequence[Storage], replay: _Replay) -> bool:
    return all(storages[a] is storages[b] for a, b in replay.aliases)


def _record(
    key: Hashable, storages: list[Storage], given: Iterable[Any], call: Callable[[], Any]
) -> Any:
    made = Recording(storages)
    tokens = recording.set(made), read_watcher.set(made.abandon)
    try:
        result = call()
    finally:
        recording.reset(tokens[0])
        read_watcher.reset(tokens[1])
    _replays.forget(key)
    if replay := made.finish(result, given):
        _replays.keep(key, replay)
    else:
        _seen[key] = False
    return result


def replayed(function: F) -> F:
    """`function`, which must do nothing but apply ops, with its eager calls replayed."""
    return cast(F, _replaying(function))


def replay_ops(namespace: dict[str, Any]) -> None:
    """Make the ops in a public module's namespace `replayed`."""
    for name in namespace["__all__"]:
        function = namespace[name]
        if isinstance(function, FunctionType) and _is_op(function):
            namespace[name] = public = replayed(function)
            public.__module__ = namespace["__name__"]  # Where pickle looks for it.


def _is_op(function: FunctionType) -> bool:
    """Those of `core/` and `control/` take host data, dtypes or functions."""
    home: str = function.__globals__["__name__"]
    return home.startswith("legato.ops.") and home.split(".")[2] not in ("core", "control")
