"""Calling a graph on a device: solving for its sizes, binding, and donation."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from legato._util.errors import ArgumentError, DTypeError, ShapeError
from legato._util.lru import Lru
from legato.backends.common.device import NO_KERNELS, Device, Executable, Launcher
from legato.compiler.passes.weight_prepack import may_be_outdated
from legato.compiler.plan import runs
from legato.ir import dim
from legato.ir.graph import Graph, TensorType
from legato.ops.core.array import Array
from legato.ops.core.storage import Storage

# A program keeps launch lists and graphs for as many sets of sizes as have this many launches,
# within these bounds.
_LAUNCHES_KEPT = 1 << 16
_BINDINGS_KEPT = (64, 2048)


@dataclass(frozen=True)
class Binding:
    """A graph made ready for particular sizes."""

    device: Device
    launcher: Launcher
    output_types: tuple[TensorType, ...]
    #: The size of the constants that it keeps alive.
    constant_bytes: int

    def run(self, arrays: Sequence[Array], donated: frozenset[int] = frozenset()) -> list[Array]:
        storages = [array._storage or array._held() for array in arrays]
        if not donated:
            return list(map(Array, self.output_types, self.launcher.call(storages)))
        repeated = (
            ()
            if len(set(storages)) == len(storages)
            else Counter(storages) - Counter(set(storages))
        )
        for n in donated:
            if storages[n].shared or storages[n] in repeated:
                storages[n] = self.device.copy(storages[n], arrays[n]._type)
        # They are gone from the start, or a child forked meanwhile would find them half written.
        taken = [(arrays[n], arrays[n]._storage) for n in donated]
        for array, _ in taken:
            array._storage = None
        try:
            return list(map(Array, self.output_types, self.launcher.call(storages)))
        except MemoryError:  # The call has not started.
            for array, storage in taken:
                array._storage = storage
            raise


class Runner:
    """A graph loaded on a device, with its bindings."""

    def __init__(
        self,
        graph: Graph,
        device: Device,
        donated: frozenset[int] = frozenset(),
        saved: Mapping[str, bytes] = NO_KERNELS,
    ) -> None:
        self.graph = graph
        self.device = device
        self._load = functools.partial(device.load, graph, donated, saved)
        self._checked = Storage.last_export
        self._executable = self._load()
        plan = self._executable.plan
        self.constant_bytes = sum(int(buffer.nbytes) for buffer in plan.constants) if plan else 0
        launches, (least, most) = len(list(runs(plan.steps))) if plan else 0, _BINDINGS_KEPT
        self._bindings: Lru[Binding] = Lru(min(max(_LAUNCHES_KEPT // (launches + 1), least), most))

    @property
    def executable(self) -> Executable:
        """Compiled again if weights that it derived others from have since been exported."""
        export, plan = Storage.last_export, self._executable.plan
        if export is not self._checked:
            if plan and plan.prepacking and may_be_outdated(plan.prepacking):
                self._executable = self._load()
            self._checked = export
        return self._executable

    def _launcher(self, sizes: Mapping[str, int]) -> Launcher:
        first = self.executable
        return _Renewed(self, sizes) if first.plan and first.plan.prepacking else first.bind(sizes)

    def bind(self, sizes: Mapping[str, int]) -> Binding:
        def make() -> Binding:
            for guard in self.graph.guards:
                guard.check(sizes)
            types = tuple(value.type.bound(sizes) for value in self.graph.outputs)
            return Binding(self.device, self._launcher(sizes), types, self.constant_bytes)

        return self._bindings.get(tuple(sizes.items()), make)


class _Renewed:
    """A launcher that is bound again whenever its runner has compiled again."""

    def __init__(self, runner: Runner, sizes: Mapping[str, int]) -> None:
        self._runner, self._sizes = runner, sizes
        executable = runner.executable
        self._bound = executable, executable.bind(sizes)

    def call(self, inputs: Sequence[Storage]) -> Sequence[Storage]:
        return self._current().call(inputs)

    def call_at(self, addresses: list[int], stream: int | None) -> None:
        self._current().call_at(addresses, stream)

    def _current(self) -> Launcher:
        executable, bound = self._runner.executable, self._bound
        if executable is not bound[0]:
            self._bound = bound = executable, executable.bind(self._sizes)
        return bound[1]


def solve_sizes(
    names: Sequence[str], wanted: Sequence[TensorType], given: Sequence[TensorType]
) -> dict[str, int]:
    """The values of the named sizes that make inputs of the `wanted` types be of those `given`."""
    sizes: dict[str, int] = {}
    for name, type, actual in zip(names, wanted, given, strict=True):
        if actual is type:
            continue
        mismatch = f"{name} is {actual}, but the program takes {type}"
        if actual.dtype != type.dtype:
            raise DTypeError(mismatch)
        if actual.ndim != type.ndim:
            raise ShapeError(mismatch)
        for size, length in zip(type.shape, actual.static_shape, strict=True):
            if isinstance(size, dim.Dim):
                symbol = symbol_of(size)
                require_allowed(symbol, length, mismatch)
                if sizes.setdefault(symbol.name, length) != length:
                    raise ShapeError(
                        f"{mismatch}, and {symbol.name} is already {sizes[symbol.name]}"
                    )
            elif size != length:
                raise ShapeError(mismatch)
    return sizes


def require_allowed(symbol: dim.Symbol, length: int, problem: str) -> None:
    most = length if symbol.most is None else symbol.most
    if not symbol.least <= length <= most or length % symbol.multiple_of:
        raise ShapeError(f"{problem}, where {_describe(symbol)}")


def symbol_of(size: dim.Dim) -> dim.Symbol:
    match list(size.terms.items()):
        case [((dim.Symbol() as symbol,), factor)] if factor == symbol.multiple_of:
            return symbol
    raise ArgumentError(f"an input's size must be a name or an lg.Dim, not the expression {size}")


def _describe(symbol: dim.Symbol) -> str:
    limits = [f"at least {symbol.least}"] * bool(symbol.least)
    limits += [f"at most {symbol.most}"] * (symbol.most is not None)
    limits += [f"a multiple of {symbol.multiple_of}"] * (symbol.multiple_of > 1)
    return f"{symbol.name} is {' and '.join(limits)}"


def common_device(arrays: Sequence[Array], required: str | None = None) -> str | None:
    """The one device that `arrays` are on, which must be `required` if that is given."""
    for array in arrays:
        name = array._held().device_name
        if required is None:
            required = name
        elif name != required:
            raise ArgumentError(
                f"an array on {name} was used with {required}; use .to_device({required!r})"
            )
    return required
