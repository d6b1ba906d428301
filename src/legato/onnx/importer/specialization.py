"""Which of a model's programs serves a call, and tracing another when none does."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

import legato as lg
from legato.onnx.importer.tracing import NeedsExample, Source, Trace
from legato.onnx.inputs import Inputs
from legato.onnx.shapes.sizes import Specialize

_CALLS_KEPT = 1024
_TRACES_KEPT = 64
# An input that has been specialised on for this many values is read from the device, if it can be.
_MAX_VALUES = 4
_NONE = frozenset[str]()


class Traces:
    """`free` are inputs that would be specialised on, and are treated as data."""

    def __init__(self, source: Source, inputs: Inputs, static: Iterable[str]) -> None:
        self._source, self._inputs, self._static = source, inputs, frozenset(static)
        #: The inputs and the dynamic sizes whose values are traced for. These only grow.
        self._valued, self._fixed = self._static, _NONE
        #: Whether a trace has met a random op.
        self._random = False
        self._values_met: defaultdict[str, set[bytes]] = defaultdict(set)
        #: By the kind of inputs and then the assumptions, oldest first.
        self._kept: dict[tuple[Hashable, tuple[str, ...]], Trace] = {}
        #: The trace that served each set of shapes.
        self._chosen: dict[Hashable, Trace] = {}
        self._lock = lg.extend.Lock()
        #: The one that was last made or used.
        self.latest: Trace | None = None
        #: Likewise, among those that override no initializer.
        self.latest_plain: Trace | None = None

    def __len__(self) -> int:
        return len(self._kept)

    def use(self, given: Mapping[str, Any], action: Callable[..., Any]) -> Any:
        """Guards decide which program serves: one that does not fit raises, and changes nothing."""

        def key() -> Hashable:
            return tuple([(name, x.shape) for name, x in given.items()]), self._values_key(given)

        def attempt(trace: Trace) -> Any:
            result = action(trace.program, *[given[name] for name in trace.specs])
            self._note(trace)
            return result

        if known := self._chosen.get(key()):
            return attempt(known)
        failures: dict[Trace, lg.Error] = {}
        for trace in self._candidates(given):
            try:
                if trace not in failures:
                    result = attempt(trace)
                    break
            except (lg.ShapeError, lg.OutOfRangeError, lg.ArgumentError) as error:
                failures[trace] = error
        else:
            raise failures[trace]
        with self._lock:
            if len(self._chosen) >= _CALLS_KEPT:
                self._chosen.clear()
            self._chosen[key()] = trace
        return result

    def make(
        self, given: Mapping[str, Any], free: frozenset[str] = _NONE, fixed: frozenset[str] = _NONE
    ) -> Trace:
        """The trace that is right for this very call, and in which the sizes `fixed` are so."""
        with self._lock:
            while True:
                try:
                    new = self._trace_as_known(given, free, self._fixed | fixed)
                    break
                except Specialize as wanted:
                    self._specialize(wanted)
            for name in given.keys() & self._valued - self._static - free - self._varying():
                self._values_met[name].add(np.asarray(given[name]).tobytes())
            key = self._kind(given, free, fixed), new.assumptions
            self._kept[key] = self._kept.pop(key, new)
            self._note(self._kept[key])
            if len(self._kept) > _TRACES_KEPT:
                del self._kept[next(iter(self._kept))]
                self._chosen.clear()
            return self._kept[key]

    def _note(self, trace: Trace) -> None:
        self.latest = trace
        self.latest_plain = self.latest_plain if trace.overrides else trace

    def _candidates(self, given: Mapping[str, Any]) -> Iterator[Trace]:
        yield from self._matching(given, _NONE)
        if varying := self._varying():
            yield from self._matching(given, varying)
            try:
                general = [self.make(given, varying)]
            except lg.Error:
                general = []
            yield from general
        own = self.make(given)
        if varying:
            self._warn(f"value of {', '.join(sorted(varying))}")
        yield own
        # Guards hold for a whole program. With fixed sizes, a branch that they do not suit is found
        # while tracing, and fails only if it is taken.
        if own.has_branches and (dynamic := frozenset(self._inputs.specs(given, self._fixed)[1])):
            yield self.make(given, fixed=dynamic)

    def _varying(self) -> frozenset[str]:
        with self._lock:
            return frozenset(x for x, met in self._values_met.items() if len(met) >= _MAX_VALUES)

    def _matching(self, given: Mapping[str, Any], free: frozenset[str]) -> list[Trace]:
        with self._lock:
            wanted = self._kind(given, free)
            return [trace for (kind, _), trace in reversed(self._kept.items()) if kind == wanted]

    def _values_key(self, given: Mapping[str, Any], free: frozenset[str] = _NONE) -> Hashable:
        names = [name for name in given if name in self._valued and name not in free]
        return tuple([(x, given[x].shape, np.asarray(given[x]).tobytes()) for x in names])

    def _kind(
        self, given: Mapping[str, Any], free: frozenset[str], fixed: frozenset[str] = _NONE
    ) -> Hashable:
        specs, _ = self._inputs.specs(given, self._fixed | fixed)
        return repr(specs), self._values_key(given, free), free

    def _trace_as_known(
        self, given: Mapping[str, Any], free: frozenset[str], fixed: frozenset[str]
    ) -> Trace:
        specs, hints = self._inputs.specs(given, fixed)
        model = self._source.name
        absent = [port.name for port in self._source.graph.inputs if port.name not in given]
        if missing := [name for name in absent if name in self._valued or name not in specs]:
            raise NeedsExample(
                f"the program for {model} depends on {', '.join(missing)}: give that as an input"
            )
        if missing := sorted(self._fixed & hints.keys()):
            raise NeedsExample(
                f"the program for {model} depends on the size {', '.join(missing)}: "
                "give an input that has it"
            )
        values = {name: np.array(x) for name, x in given.items() if name in self._valued - free}
        return Trace(self._source, specs, values, hints, free, self._random).compiled()

    def _specialize(self, wanted: Specialize) -> None:
        is_known = wanted.inputs <= self._valued and wanted.sizes <= self._fixed
        assert not is_known or wanted.random > self._random
        self._random |= wanted.random
        self._valued |= wanted.inputs
        self._fixed |= wanted.sizes
        if wanted.sizes:
            self._warn(", ".join(sorted(wanted.sizes)))

    def _warn(self, what: str) -> None:
        message = f"{self._source.name} is compiled anew for each {what}, which an op needs fixed"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
