"""Checking a call's inputs against what the model declares, and choosing their dynamic sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import legato as lg
from legato.onnx.importer.graphs import Graph, Host, Port
from legato.onnx.importer.values import is_float


def checked(port: Port, value: Any) -> Host | lg.Array:
    """`value` as an array. Python numbers and lists take the declared dtype."""
    if isinstance(value, np.ndarray | lg.Array):
        array = value
    elif hasattr(value, "__dlpack__"):
        array = lg.asarray(value)
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise lg.ShapeError(f"the input {port.name!r} is no array: {error}") from None
        kinds = "biuf" if port.dtype is not None and is_float(port.dtype) else "biu"
        if not isinstance(value, np.generic) and array.dtype.kind in kinds:
            with lg.extend.untraced():
                array = np.asarray(lg.asarray(value, port.dtype, "reference"))
    if array.dtype != port.dtype:
        raise lg.DTypeError(f"the input {port.name!r} must be {port.dtype}, not {array.dtype}")
    wanted = array.shape if port.shape is None else port.shape
    if len(wanted) != array.ndim or any(
        isinstance(size, int) and size != n for size, n in zip(wanted, array.shape, strict=True)
    ):
        shape = ", ".join("?" if size is None else str(size) for size in wanted)
        raise lg.ShapeError(
            f"the input {port.name!r} must have the shape [{shape}], not {list(array.shape)}"
        )
    return array


class Inputs:
    def __init__(self, graph: Graph, defaults: Mapping[str, Host]) -> None:
        self._ports = {port.name: port for port in (*graph.inputs, *graph.overridable)}
        self._own, self._defaults = [port.name for port in graph.inputs], defaults
        self._required = [name for name in self._own if name not in defaults]

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], partial: bool = False
    ) -> dict[str, Any]:
        """Each input's value, in the model's order, and then those that override initializers."""
        if len(args) == 1 and isinstance(feed := args[0], Mapping) and not kwargs:
            return self.bind((), feed, partial)
        names = self._own if len(args) == len(self._own) else self._required
        if len(args) > len(names):
            raise lg.ArgumentError(f"the model takes the inputs {names}, not {len(args)} of them")
        given = dict(zip(names, args, strict=False))
        for name in kwargs:
            if name not in self._ports:
                raise lg.ArgumentError(f"the model has no input {name!r}; it takes {self._own}")
            if name in given:
                raise lg.ArgumentError(f"the input {name!r} is given twice")
        given = {**self._defaults, **given, **kwargs}
        if not partial and (missing := [name for name in self._own if name not in given]):
            raise lg.ArgumentError(f"the inputs {missing} are missing")
        return {
            name: checked(port, given[name]) for name, port in self._ports.items() if name in given
        }

    def conflict(self, given: Mapping[str, Any]) -> str | None:
        """Two axes that differ though the model gives them one name, in words."""
        first: dict[str, tuple[str, int]] = {}
        for name, x in given.items():
            for size, length in zip(self._ports[name].shape or (), x.shape, strict=False):
                if isinstance(size, str):
                    other, wanted = first.setdefault(size, (name, length))
                    if wanted != length:
                        return (
                            f"{size} is {wanted} in the input {other!r}, but {length} in {name!r}"
                        )
        return None

    def specs(
        self, given: Mapping[str, Any], fixed: frozenset[str]
    ) -> tuple[dict[str, lg.Spec], dict[str, int | None]]:
        """A spec for each input of known rank, and the value of each dynamic size if it is given.

        A dynamic size is at least 1. An empty axis is fixed, as are those named in `fixed`.
        """
        specs: dict[str, lg.Spec] = {}
        hints: dict[str, int | None] = {}
        for name in [*given, *(name for name in self._own if name not in given)]:
            port = self._ports[name]
            actual = given[port.name].shape if port.name in given else None
            declared = (
                port.shape if port.shape is not None or actual is None else [None] * len(actual)
            )
            if declared is None:
                continue
            shape: list[int | lg.Dim] = []
            for axis, size in enumerate(declared):
                length, own = None if actual is None else actual[axis], f"{port.name}_{axis}"
                # Exporters may give one name to axes that differ.
                name = size if isinstance(size, str) else own
                name = name if length is None or hints.get(name, length) == length else own
                if isinstance(size, int):
                    shape.append(size)
                elif length is not None and (not length or name in fixed):
                    shape.append(length)
                else:
                    hints.setdefault(name, length)
                    shape.append(lg.Dim(name, min=1))
            specs[port.name] = lg.Spec(shape, port.dtype)
        return {name: specs[name] for name in self._ports if name in specs}, hints
