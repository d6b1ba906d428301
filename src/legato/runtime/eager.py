"""Running ops at once. Sizes are kernel arguments, so a new shape does not compile again."""

from collections.abc import Hashable, Sequence
from typing import Any

from legato._util.errors import TraceError
from legato._util.lru import Lru
from legato.backends.common.device import Device
from legato.compiler.passes.split_at_host_sync import split_into_segments
from legato.ir.builder import Builder
from legato.ir.dim import Dim, Size
from legato.ir.dtypes import HostArray
from legato.ir.graph import Graph, Params, TensorType
from legato.ops.core.apply import apply_many, trace, without_lines
from legato.ops.core.array import Array
from legato.ops.core.definition import Definition
from legato.ops.core.replay import recording
from legato.ops.shape.views import reshape_p
from legato.runtime.devices import default_device_key, get_device
from legato.runtime.interop.from_dlpack import from_dlpack
from legato.runtime.runner import Binding, Runner, common_device
from legato.runtime.segments import Segments

_ENTRIES_KEPT = 1024


class EagerEvaluator:
    def __init__(self) -> None:
        self._bindings: Lru[Binding] = Lru(_ENTRIES_KEPT, lambda x: x.constant_bytes)
        self._runners: Lru[Runner] = Lru(_ENTRIES_KEPT, lambda x: x.constant_bytes)

    def place(self, host: HostArray, device: str | None) -> Array:
        array = Array(TensorType(host.shape, host.dtype), _device(device).upload(host))
        if recorded := recording.get():
            recorded.placed(array)
        return array

    def default_device_key(self) -> object:
        return default_device_key()

    def move(self, array: Array, device: str) -> Array:
        return array if array.device == get_device(device).name else self.copy(array, device)

    def copy(self, array: Array, device: str) -> Array:
        return Array(array._type, get_device(device).copy(array._held(), array._type))

    def fetch(self, foreign: Any, device: str | None) -> Array:
        return from_dlpack(foreign, device=get_device(device).name, copy=True)

    def run(self, graph: Graph, operands: Sequence[Array]) -> Sequence[Array]:
        device = get_device(common_device(operands))
        return Segments(split_into_segments(graph), device).bind({}).run(operands)

    def evaluate(
        self, op: Definition, operands: Sequence[Array], params: Params, device: str | None
    ) -> Sequence[Array]:
        types = tuple([x._type for x in operands])
        if op is reshape_p:
            storage = operands[0]._held()
            storage.shared = True
            return [Array(result, storage) for result in op.result_types(types, params)]
        target = _device(common_device(operands) or device)
        if Graph in map(type, params.values()):
            # Its subgraphs were traced for this call alone, so there is nothing to keep.
            return Runner(_graph(op, types, params), target).bind({}).run(operands)
        key = _key(op, types, params, target)
        binding = self._bindings.get(key, lambda: self._bind(op, types, params, target))
        results = binding.run(operands)
        if recorded := recording.get():
            recorded.launched(binding.launcher.call, operands, results, binding.constant_bytes)
        return results

    def _bind(
        self, op: Definition, types: Sequence[TensorType], params: Params, device: Device
    ) -> Binding:
        op.result_types(types, params)  # So that an error shows the real sizes.
        fixed = {0, 1, *(op.fixed_sizes(*types, **params) if op.fixed_sizes else ())}
        symbols: dict[Size, Dim] = {}

        def generalize(size: Size) -> Size:
            if size in fixed or size < 0:
                return size
            return symbols.setdefault(size, Dim(f"n{len(symbols)}", min=2))

        def runner(types: Sequence[TensorType], params: Params) -> Runner:
            return self._runners.get(
                _key(op, types, params, device),
                lambda: Runner(without_lines(_graph(op, types, params)), device),
            )

        general = [TensorType(map(generalize, type.shape), type.dtype) for type in types]
        try:
            general_runner = runner(general, op.map_sizes(params, generalize))
        except TraceError:
            # The op's definition branches on a size, so it is compiled for each.
            return runner(types, params).bind({})
        return general_runner.bind({str(symbol): int(size) for size, symbol in symbols.items()})


def _device(name: str | None) -> Device:
    if name is None and (recorded := recording.get()):
        recorded.used_default_device()
    return get_device(name)


def _key(op: Definition, types: Sequence[TensorType], params: Params, device: Device) -> Hashable:
    return op, tuple(types), tuple(params.items()), device


def _graph(op: Definition, types: Sequence[TensorType], params: Params) -> Graph:
    return trace(lambda *inputs: apply_many(op, inputs, params), types, Builder())
