"""An imported model: a program for each kind of call that it has met."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx

import legato as lg
from legato import extend
from legato.onnx import files
from legato.onnx.importer import graphs, packing, support
from legato.onnx.importer.graphs import DType, Graph
from legato.onnx.importer.specialization import Traces
from legato.onnx.importer.tracing import NeedsExample, Source, Trace
from legato.onnx.importer.values import Weights
from legato.onnx.inputs import Inputs, checked


class Model:
    """What `load` gives. Call it with the inputs by position, by name, or in one dict.

    It gives the only output, or a tuple of them. Its other methods are those of an `lg.Program`,
    and `explain`, `map`, `save` and `warmup` use the program of the latest call. It keeps 64.

    Inside `lg.jit` it becomes part of that program, and is specialised only on inputs from the
    host. Where its ops would differ for a very short dynamic axis, such a call is a `ShapeError`.

    An input whose value is an axis or a shape, or decides an `If`, is specialised on if it has at
    most 64 elements. After four values, one program reads it from the device instead; if none can,
    there is a warning. A call with an empty axis is traced again. If only one branch of an `If` on
    data suits a call's sizes, the model is traced for those sizes.

    A size that comes from data is read back from the device, as is a size times a float that rounds
    unlike any simple fraction, such as 1.3. It cannot be negative, broadcast, or be 1 at a
    `Squeeze` with no axes: each is an error. A `Loop` that stacks results and ends on a condition
    runs twice, first to count its trips.
    """

    def __init__(
        self,
        graph: Graph,
        name: str,
        device: str | None = None,
        half: DType | None = None,
        static_inputs: Mapping[str, Any] | Collection[str] = (),
        seed: int | None = None,
    ) -> None:
        support.require(graph, name)
        if not (seed is None or isinstance(seed, int | np.integer)):
            raise lg.DTypeError(f"seed must be an integer or None, not {type(seed).__name__}")
        seed = None if seed is None else int(seed) % 2**64
        with lg.default_device(device) as place:
            self._source = Source(
                packing.mark_packed(graph),
                name,
                Weights(place, support.constants_in(graph)),
                half,
                seed,
            )
        ports = {port.name: port for port in (*graph.inputs, *graph.overridable)}
        listed = [static_inputs] if isinstance(static_inputs, str) else list(static_inputs)
        for unknown in (x for x in listed if x not in ports):
            raise lg.ArgumentError(f"static_inputs names {unknown!r}; the inputs are {list(ports)}")
        given = static_inputs if isinstance(static_inputs, Mapping) else {}
        self._defaults = {x: np.array(checked(ports[x], value)) for x, value in given.items()}
        self._inputs = Inputs(graph, self._defaults)
        self._traces = Traces(self._source, self._inputs, listed)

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
    def overridable_initializers(self) -> dict[str, lg.Spec]:
        """The inputs that have a value in the file. A call may give another, by name.

        One that is left out is a constant of the program. A model of IR version 3 has none.
        """
        graph = self._source.graph
        stored = {port.name: graph.constants[port.name] for port in graph.overridable}
        specs, _ = self._inputs.specs(stored, frozenset())
        return {name: specs[name] for name in stored}

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(port.name for port in self._source.graph.outputs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._inputs.bind(args, kwargs)
        if extend.is_tracing():
            return Trace.inline(self._source, given)
        return self._use(given, lg.Program.__call__)

    def profile(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._use(self._inputs.bind(args, kwargs), lg.Program.profile)

    def compile(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> lg.Program:
        """The program for calls like this one. Inputs may be left out, unless their values matter.

        It does not take the inputs whose values it is specialised on, and refuses sizes that it was
        not traced for.
        """
        return self._traces.make(self._inputs.bind(args, kwargs, partial=True)).compile(target)

    def warmup(self) -> None:
        self._latest().warmup()

    def explain(self, /, **sizes: int) -> Any:
        return self._latest().explain(**sizes)

    def save(self, path: str | os.PathLike[str], *, kernels: bool = True) -> None:
        self._latest().save(path, kernels=kernels)

    def map(self, batches: Iterable[Any]) -> Iterator[Any]:
        if self._source.graph.overridable and isinstance(batches, Iterable):
            return self._map_with_overrides(batches)
        return self._latest().map(batches)

    def _map_with_overrides(self, batches: Iterable[Any]) -> Iterator[Any]:
        """A batch that overrides an initializer may need any program, so it is called alone."""
        names = {port.name for port in self._source.graph.overridable}

        def overrides(batch: Any) -> bool:
            return isinstance(batch, Mapping) and not names.isdisjoint(batch)

        for overriding, group in itertools.groupby(batches, overrides):
            if overriding:
                yield from (lg.tree.map(np.asarray, self(batch)) for batch in group)
            else:
                yield from (self._traces.latest_plain or self._default_trace()).program.map(group)

    def _latest(self) -> lg.Program:
        return (self._traces.latest or self._default_trace()).program

    def _default_trace(self) -> Trace:
        return self._traces.make(self._inputs.bind((), {}, partial=True))

    def _use(self, given: Mapping[str, Any], action: Callable[..., Any]) -> Any:
        try:
            return self._traces.use(given, action)
        except lg.ShapeError as error:
            if conflict := self._inputs.conflict(given):
                raise lg.ShapeError(conflict, detail=error.message, source=error.source) from None
            raise


def load(
    path: files.Source,
    device: str | None = None,
    dtype: Any = None,
    static_inputs: Mapping[str, Any] | Collection[str] | None = None,
    seed: int | None = None,
) -> Model:
    """The ONNX model in a file, in bytes or in a `ModelProto`, on `device` or the default one.

    With a `dtype` of float16 or bfloat16, a float32 model computes in that; its inputs and outputs
    stay as they are. Matmuls, convolutions and lookups with weights are narrowed, and so are ops on
    their results. Reductions, `Exp`, `Pow` and transforms stay float32, as does what is computed
    without weights, such as positions and masks. So does any op but a matmul that meets such a
    value, or a number that `dtype` cannot hold.

    `static_inputs` maps inputs to values that the program is specialised on, and that calls may
    leave out, or just names such inputs.

    Random ops draw afresh at each call and each trip of a loop. `seed` fixes the sequence, which
    calls, `map` and the programs from `compile` all advance. A node's own `seed` attribute
    overrides it. A saved program keeps the seed, and starts again each time that it is loaded.

    External data must be named inside the model's folder. It may be a link only to a file there,
    beside the file that the model links to, or among the blobs of huggingface_hub's cache.
    Constants are computed at import until they take 64 MiB and 8 times the file's own.
    """
    return load_named(files.read(path), files.name_of(path), device, dtype, static_inputs, seed)


def load_named(
    proto: onnx.ModelProto,
    name: str,
    device: str | None = None,
    dtype: Any = None,
    static_inputs: Mapping[str, Any] | Collection[str] | None = None,
    seed: int | None = None,
) -> Model:
    """`load`, of what `files.read` gave."""
    model = Model(_converted(proto, name), name, device, _half(dtype), static_inputs or (), seed)
    with contextlib.suppress(NeedsExample):
        model.compile()
    return model


def read_graph(source: files.Source) -> Graph:
    return _converted(files.read(source), files.name_of(source))


def _converted(proto: onnx.ModelProto, name: str) -> Graph:
    try:
        return graphs.convert(proto)
    except (ValueError, KeyError, IndexError, RecursionError) as error:
        raise lg.FileError(f"cannot load {name}: {error}") from None
    except MemoryError:
        problem = "the host has too little memory for its tensors"
        raise lg.OutOfMemoryError(f"cannot load {name}: {problem}") from None


def _half(dtype: Any) -> DType | None:
    wanted = lg.float32 if dtype is None else lg.result_type(dtype)
    if wanted not in (lg.float32, lg.float16, lg.bfloat16):
        raise lg.DTypeError(f"dtype must be float32, float16 or bfloat16, not {wanted}")
    return None if wanted == lg.float32 else wanted
