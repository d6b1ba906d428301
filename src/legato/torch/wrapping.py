"""A function of legato's arrays as a function of tensors, with autograd."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

import legato as lg
from legato import Array, extend
from legato.torch.lowering.sizes import require_equal, same
from legato.torch.tensors import (
    Precision,
    TensorProgram,
    device_name,
    main_device,
    precision,
    spec_of,
    using,
)

T = TypeVar("T")
DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str | lg.Dim]]

_KEPT = 256
# Stands for a tensor among the leaves of the arguments.
_TENSOR = object()


class _Differentiable:
    """A function from arrays to a list of arrays, compiled when it is first called."""

    def __init__(
        self, function: Callable[..., list[Array]], specs: dict[str, lg.Spec], device: torch.device
    ) -> None:
        self._function, self._specs, self._device = function, specs, device
        self._program = functools.cache(self._compile)
        self._results: list[lg.Spec] = []
        self.backward = functools.cache(self._backward)
        self.with_gradient = functools.cache(self._with_gradient)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self._program(precision())(tensors)

    def _compile(self, setting: Precision) -> TensorProgram:
        def noting(*arrays: Array) -> list[Array]:
            results = self._function(*arrays)
            self._results = [lg.Spec(x.shape, x.dtype) for x in results]
            return results

        named = extend.Named(noting, "the wrapped function", list(self._specs), ())
        with setting.applied(), using(self._device):
            program = lg.jit(named, device=device_name(self._device)).compile(*self._specs.values())
            return TensorProgram(program, self._device)

    def _vjp(self, arrays: Sequence[Array], needed: Sequence[bool], given: Sequence[bool]) -> Any:
        def of_needed(*varied: Array) -> list[Array]:
            rest = iter(varied)
            inputs = (next(rest) if need else x for x, need in zip(arrays, needed, strict=True))
            return _chosen(self._function(*inputs), given)

        return lg.vjp(of_needed, *_chosen(arrays, needed))

    def _backward(self, needed: tuple[bool, ...], given: tuple[bool, ...]) -> _Differentiable:
        """From the inputs and the `given` results' gradients, to those of the `needed` inputs."""
        specs, count = dict(self._specs), len(self._specs)
        for result in _chosen(self._results, given):
            name = f"gradient {len(specs)}"
            shape = [n if isinstance(n, int) else f"{name}.{a}" for a, n in enumerate(result.shape)]
            specs[name] = lg.Spec(shape, result.dtype)

        def function(*arrays: Array) -> list[Array]:
            results, pull = self._vjp(arrays[:count], needed, given)
            return list(pull(list(map(_shaped_as, arrays[count:], results))))

        return _Differentiable(function, specs, self._device)

    def _with_gradient(self, needed: tuple[bool, ...]) -> _Differentiable:
        """The function, which gives one number, and then its gradients."""

        def function(*arrays: Array) -> list[Array]:
            (loss,), pull = self._vjp(arrays, needed, [True])
            self._results = [lg.Spec((), loss.dtype)]
            return [loss, *pull([lg.ones_like(loss)])]

        return _Differentiable(function, self._specs, self._device)


def _chosen(items: Sequence[T], mask: Sequence[bool]) -> list[T]:
    return [item for item, chosen in zip(items, mask, strict=True) if chosen]


def _shaped_as(x: Array, like: Array) -> Array:
    for axis, size in enumerate(like.shape):
        if not same(x.shape[axis], size):
            require_equal(x.shape[axis], size, "a gradient must have the shape of its result")
            x = extend.narrow(x, axis, 0, size)
    return x


def _call(function: _Differentiable, tensors: Sequence[Tensor], is_loss: bool = False) -> Any:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return _Call.apply(function, is_loss, *tensors)
    return function.run(tensors)


class _Call(torch.autograd.Function):  # type: ignore[misc]
    """Only the inputs are kept. The backward computes again what else it needs."""

    @staticmethod
    def forward(ctx: Any, function: _Differentiable, is_loss: bool, *tensors: Tensor) -> Any:
        ctx.function, ctx.count, gradients = function, len(tensors), []
        if is_loss:
            loss, *gradients = function.with_gradient(ctx.needs_input_grad[2:]).run(tensors)
            results = [loss]
        else:
            results = function.run(tensors)
        ctx.save_for_backward(*tensors, *gradients)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        given = tuple(grad is not None for grad in grads)
        if not any(given):
            return None, None, *(None for _ in needed)
        if len(saved) > ctx.count and not torch.is_grad_enabled():
            found = iter([gradient * grads[0] for gradient in saved[ctx.count :]])
        else:
            operands = [*saved[: ctx.count], *_chosen(grads, given)]
            found = iter(_call(ctx.function.backward(needed, given), operands))
        return None, None, *(next(found) if need else None for need in needed)


class _Entry:
    """The function for one kind of arguments."""

    def __init__(
        self, function: Callable[..., Any], tree: Any, specs: dict[str, lg.Spec], device: Any
    ) -> None:
        leaves, structure = lg.tree.flatten(tree)
        # The tensors must not be kept alive, and a NumPy array may be changed later.
        others = [
            _TENSOR if isinstance(x, Tensor) else x.copy() if isinstance(x, np.ndarray) else x
            for x in leaves
        ]

        def flat(*arrays: Array) -> list[Array]:
            rest = iter(arrays)
            filled = [next(rest) if x is _TENSOR else x for x in others]
            args, kwargs = lg.tree.unflatten(structure, filled)
            results, self.structure = lg.tree.flatten(function(*args, **kwargs))
            return [lg.asarray(result) for result in results]

        self.function = _Differentiable(flat, specs, device)


class Wrapped:
    """With `is_loss`, the function gives one number, whose gradient is computed along with it."""

    def __init__(
        self, function: Callable[..., Any], dynamic: DynamicAxes, is_loss: bool = False
    ) -> None:
        lg.jit(function, dynamic=dynamic)  # It checks both.
        functools.update_wrapper(self, function, updated=())
        self._function, self._dynamic, self._is_loss = function, dynamic, is_loss
        self._entries: dict[Hashable, _Entry] = {}
        self._changing = extend.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = lg.tree.flatten((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        constants = tuple([_TENSOR if isinstance(x, Tensor) else _key(x) for x in leaves])
        fixed = structure, constants, tuple([x.device for x in tensors])
        exact = fixed, tuple([(x.shape, x.dtype) for x in tensors])
        entry = self._entries.get(exact)
        if entry is None:
            specs, device = self._specs(args, kwargs), _device_of(tensors)
            general = fixed, tuple((repr(x.shape), x.dtype) for x in specs.values()), None
            entry = self._entries.get(general) or _Entry(
                self._function, (args, kwargs), specs, device
            )
            self._keep({exact: entry, general: entry})
        results = _call(entry.function, tensors, self._is_loss)
        return lg.tree.unflatten(entry.structure, results)

    def _keep(self, entries: Mapping[Hashable, _Entry]) -> None:
        with self._changing:
            for key, entry in entries.items():
                self._entries.pop(key, None)
                self._entries[key] = entry
            for key in list(self._entries)[:-_KEPT]:
                del self._entries[key]

    def _specs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, lg.Spec]:
        """One for each tensor, in the order of the leaves."""
        leaves, structure = lg.tree.flatten((args, kwargs))
        places, named = lg.tree.unflatten(structure, range(len(leaves)))
        try:
            bound = inspect.signature(self._function).bind(*places, **named).arguments
        except TypeError as error:
            raise lg.DTypeError(f"{getattr(self, '__name__', 'wrap')}: {error}") from None
        owners = {n: name for name, tree in bound.items() for n in lg.tree.leaves(tree)}
        specs: dict[str, lg.Spec] = {}
        for n, x in enumerate(leaves):
            if isinstance(x, Tensor):
                name, shape = owners[n], list(x.shape)
                for axis, size in self._dynamic.get(name, {}).items():
                    if not -x.ndim <= axis < x.ndim:
                        raise lg.AxisError(
                            f"{name} has no axis {axis}: its shape is {list(x.shape)}"
                        )
                    shape[axis] = size
                specs[f"{name}.{n}" if name in specs else name] = spec_of(x, shape)
        return specs


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    if not tensors:
        raise lg.DTypeError("a wrapped function needs at least one tensor among its arguments")
    return main_device(x.device for x in tensors)


def _key(x: Any) -> Hashable:
    """Equal only for constants that give the same program. Python has 1 == 1.0 and 0.0 == -0.0."""
    if isinstance(x, np.ndarray | np.generic):
        return x.shape, x.dtype, x.tobytes()
    if isinstance(x, Array):
        return id(x), Array
    if not isinstance(x, Hashable):
        raise lg.DTypeError(f"an argument must be a tensor or be hashable, not {type(x).__name__}")
    return type(x), repr(x) if isinstance(x, float | complex) else x


def wrap(fn: Callable[..., Any], *, dynamic: DynamicAxes | None = None) -> Callable[..., Any]:
    """`fn`, a function of legato's arrays, as one that takes and gives tensors, with autograd.

    Arguments and results are pytrees. Whatever is not a tensor is a constant, and each new value of
    it compiles a program. So does each new shape, but for the axes in `dynamic`, which is as for
    `lg.jit`. Only the inputs are kept for the backward, which computes again what else it needs.
    Autocast has no effect inside, and under `torch.compile` a call is a graph break.
    """
    return Wrapped(fn, dynamic or {})
