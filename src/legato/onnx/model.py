"""An imported model: a program for each kind of call that it has met."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

import legato as lg
from legato import extend
from legato.onnx import files, graphs, support
from legato.onnx.graphs import DType, Graph
from legato.onnx.inputs import Inputs, checked
from legato.onnx.sizes import Specialize
from legato.onnx.tracing import NeedsExample, Source, Trace
from legato.onnx.values import Weights

_CALLS_KEPT = 1024
_TRACES_KEPT = 64


class Model:
    """What `load` gives. Call it with the inputs by position or by name.

    It gives the only output, or a tuple of them. Its other methods are those of an `lg.Program`.
    """

    def __init__(
        self,
        graph: Graph,
        name: str,
        device: str | None = None,
        half: DType | None = None,
        static_inputs: Mapping[str, Any] | Collection[str] = (),
        seed: int = 0,
    ) -> None:
        support.require(graph, name)
        with lg.default_device(device) as place:
            self._source = Source(
                graph, name, Weights(place, support.constants_in(graph)), half, seed
            )
        ports = {port.name: port for port in graph.inputs}
        listed = [static_inputs] if isinstance(static_inputs, str) else list(static_inputs)
        for unknown in (x for x in listed if x not in ports):
            raise lg.ArgumentError(f"static_inputs names {unknown!r}; the inputs are {list(ports)}")
        given = static_inputs if isinstance(static_inputs, Mapping) else {}
        self._defaults = {x: np.array(checked(ports[x], value)) for x, value in given.items()}
        self._inputs = Inputs(graph.inputs, self._defaults)
        #: The inputs and the dynamic sizes whose values are traced for. These only grow.
        self._valued, self._fixed = frozenset(listed), frozenset[str]()
        #: By the kind of inputs and then the assumptions. The one made or met last is last.
        self._traces: dict[tuple[Hashable, tuple[str, ...]], Trace] = {}
        #: The trace that served each set of shapes.
        self._chosen: dict[Hashable, Trace] = {}
        self._lock = threading.RLock()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(extend.Named(self, self._source.name, list(self.inputs), ()))

    @property
    def inputs(self) -> dict[str, lg.Spec]:
        """The inputs that a call must give. One whose rank is not declared shows as a scalar."""
        specs, _ = self._inputs.specs({}, frozenset())
        ports = (port for port in self._source.graph.inputs if port.name not in self._defaults)
        return {port.name: specs.get(port.name) or lg.Spec((), port.dtype) for port in ports}

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(port.name for port in self._source.graph.outputs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._use(self._inputs.bind(args, kwargs), lg.Program.__call__)

    def profile(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._use(self._inputs.bind(args, kwargs), lg.Program.profile)

    def compile(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> lg.Program:
        """The program for calls like this one. Inputs may be left out, unless their values matter.

        It does not take the inputs whose values it is specialised on.
        """
        return self._trace(self._inputs.bind(args, kwargs, partial=True)).compile(target)

    def warmup(self) -> None:
        self._latest().warmup()

    def explain(self, /, **sizes: int) -> Any:
        return self._latest().explain(**sizes)

    def save(self, path: str | os.PathLike[str], *, kernels: bool = True) -> None:
        self._latest().save(path, kernels=kernels)

    def map(self, batches: Iterable[Any]) -> Iterator[Any]:
        return self._latest().map(batches)

    def _latest(self) -> lg.Program:
        with self._lock:
            return next(reversed(self._traces.values())).program if self._traces else self.compile()

    def _use(self, given: Mapping[str, Any], use: Callable[..., Any]) -> Any:
        """Guards decide which program serves: one that does not raises before it runs anything."""

        def key() -> Hashable:
            return tuple([x.shape for x in given.values()]), self._values_key(given)

        def attempt(trace: Trace) -> Any:
            return use(trace.program, *[given[name] for name in trace.specs])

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

    def _candidates(self, given: Mapping[str, Any]) -> Iterator[Trace]:
        """The traces that may serve, and last the one that is right for this very call."""
        with self._lock:
            wanted = self._kind(given)
            traces = [trace for (kind, _), trace in self._traces.items() if kind == wanted]
        yield from reversed(traces)
        yield self._trace(given)

    def _values_key(self, given: Mapping[str, Any]) -> Hashable:
        values = ((name, np.asarray(x)) for name, x in given.items() if name in self._valued)
        return tuple([(name, x.shape, x.tobytes()) for name, x in values])

    def _kind(self, given: Mapping[str, Any]) -> Hashable:
        return repr(self._inputs.specs(given, self._fixed)[0]), self._values_key(given)

    def _trace(self, given: Mapping[str, Any]) -> Trace:
        with self._lock:
            while True:
                try:
                    new = self._trace_as_known(given)
                    break
                except Specialize as wanted:
                    self._specialize(wanted)
            key = self._kind(given), new.assumptions
            self._traces[key] = self._traces.pop(key, new)
            if len(self._traces) > _TRACES_KEPT:
                del self._traces[next(iter(self._traces))]
                self._chosen.clear()
            return self._traces[key]

    def _trace_as_known(self, given: Mapping[str, Any]) -> Trace:
        specs, hints = self._inputs.specs(given, self._fixed)
        absent = [port.name for port in self._source.graph.inputs if port.name not in given]
        missing = [name for name in absent if name in self._valued or name not in specs]
        if missing := missing + sorted(self._fixed & hints.keys()):
            raise NeedsExample(
                f"the program for {self._source.name} depends on {', '.join(missing)}: "
                "give that as an input or in static_inputs"
            )
        values = {name: np.array(x) for name, x in given.items() if name in self._valued}
        return Trace(self._source, specs, values, hints)

    def _specialize(self, wanted: Specialize) -> None:
        assert not (wanted.inputs <= self._valued and wanted.sizes <= self._fixed)
        self._valued |= wanted.inputs
        self._fixed |= wanted.sizes
        if wanted.sizes:
            names, model = ", ".join(sorted(wanted.sizes)), self._source.name
            message = f"{model} is compiled anew for each {names}, which an op needs to be fixed"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def load(
    path: files.Source,
    device: str | None = None,
    dtype: Any = None,
    static_inputs: Mapping[str, Any] | Collection[str] | None = None,
    seed: int = 0,
) -> Model:
    """The ONNX model in a file, in bytes or in a `ModelProto`, on `device` or the default one.

    With a `dtype` of float16 or bfloat16, a float32 model computes in that; its inputs and outputs
    stay as they are. `static_inputs` maps inputs to values that the program is specialised on, and
    that calls may leave out, or just names such inputs. `seed` seeds the random ops.
    """
    model = Model(
        read_graph(path), files.name_of(path), device, _half(dtype), static_inputs or (), seed
    )
    with contextlib.suppress(NeedsExample):
        model.compile()
    return model


def read_graph(source: files.Source) -> Graph:
    proto = files.read(source)
    try:
        return graphs.convert(proto)
    except (ValueError, KeyError, IndexError, RecursionError) as error:
        raise lg.FileError(f"cannot load {files.name_of(source)}: {error}") from None


def _half(dtype: Any) -> DType | None:
    wanted = lg.float32 if dtype is None else lg.result_type(dtype)
    if wanted not in (lg.float32, lg.float16, lg.bfloat16):
        raise lg.DTypeError(f"dtype must be float32, float16 or bfloat16, not {wanted}")
    return None if wanted == lg.float32 else wanted
