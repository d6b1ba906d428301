"""`IOBinding`: where a run finds its inputs and leaves its outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import legato as lg
from legato.onnx.importer.graphs import Host
from legato.onnx.session.values import OrtValue, at_pointer, device_named, placed

if TYPE_CHECKING:
    from legato.onnx.session.inference import InferenceSession


def _known(kind: str, name: str, names: Collection[str]) -> str:
    if name not in names:
        raise lg.ArgumentError(f"the model has no {kind} {name!r}; it has {list(names)}")
    return name


def _value(value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise lg.DTypeError(f"it takes a legato.onnx.OrtValue, not {type(value).__name__}")
    return value


class IOBinding:
    """Inputs are read as each run starts, so an output may be bound to an input's memory."""

    def __init__(self, session: InferenceSession) -> None:
        inputs = (*session.get_inputs(), *session.get_overridable_initializers())
        self._input_names = [x.name for x in inputs]
        self._output_names = [x.name for x in session.get_outputs()]
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        #: For each output, what it overwrites, or the device on which each run makes it anew.
        self._targets: dict[str, OrtValue | str] = {}
        self._outputs: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Host) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = device_named(device_type, device_id)
        self.bind_ortvalue_input(name, at_pointer(device, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[_known("input", name, self._input_names)] = _value(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        device = device_named(device_type, device_id)
        if buffer_ptr is None:
            self._targets[_known("output", name, self._output_names)] = device
            self._outputs.pop(name, None)
        else:
            self.bind_ortvalue_output(name, at_pointer(device, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        _known("output", name, self._output_names)
        self._targets[name] = self._outputs[name] = _value(ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        if missing := [name for name in self._targets if name not in self._outputs]:
            raise lg.ArgumentError(f"no run has given the outputs {missing} yet")
        return [self._outputs[name] for name in self._targets]

    def copy_outputs_to_cpu(self) -> list[Host]:
        values = self.get_outputs()
        return [x.numpy().copy() if x.device_name() == "cpu" else x.numpy() for x in values]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Wait for all of a GPU's streams, as any of them may still be writing an input."""
        # This also makes the device's context the current one.
        lg.synchronize(self._session._device)
        if self._session._device.startswith("cuda"):
            from cuda.bindings import driver

            (status,) = driver.cuCtxSynchronize()
            if status != driver.CUresult.CUDA_SUCCESS:
                raise lg.DeviceError(f"the work on {self._session._device} failed: {status.name}")

    def synchronize_outputs(self) -> None:
        lg.synchronize(self._session._device)

    def _deliver(self, results: Mapping[str, lg.Array], stream: int | None) -> None:
        if not self._targets:
            raise lg.ArgumentError("no output is bound")
        for name, target in self._targets.items():
            if isinstance(target, OrtValue):
                target.check_fits(results[name], f"the output {name!r}")
        for name, target in self._targets.items():
            if isinstance(target, OrtValue):
                target.write(results[name], stream)
            else:
                self._outputs[name] = placed(results[name], target)
