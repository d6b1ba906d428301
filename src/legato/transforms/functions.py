"""A user's function as a graph of those arguments that a transformation acts on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dtypes
from legato.ops.core import conversion, pytrees
from legato.ops.core.arguments import as_int
from legato.ops.core.array import Array
from legato.ops.core.markers import precise_p
from legato.ops.core.tracing import stage, types_of

Argnums = int | Sequence[int]


class Staged:
    """`function(*args)` as `graph`, from the arrays in `args` to its results and then its aux.

    Any further inputs are what it closes over.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        has_aux: bool,
        *,
        allow_int: bool = False,
        device: str | None = None,
    ) -> None:
        leaves, self.arguments = pytrees.flatten(tuple(args))
        self.name, self.has_aux = name, has_aux
        self.device = conversion.device_of(leaves) or device
        self.inputs = [conversion.beside(x, self.device) for x in leaves]
        for x in self.inputs:
            if not (allow_int or dtypes.is_inexact(x.dtype)):
                raise DTypeError(
                    f"{name}: there is no derivative with respect to {x._type}; make it a float, "
                    "as 3.0 or with .astype(lg.float32), or have the function close over it"
                )
        self.aux = pytrees.Holes()

        def flat(*inputs: Array) -> list[Array]:
            result, aux = function(*self.arguments.unflatten(map(_like, leaves, inputs))), None
            if has_aux:
                if not (isinstance(result, tuple | list) and len(result) == 2):
                    raise DTypeError(
                        f"{name}: with has_aux, the function must return (result, aux)"
                    )
                result, aux = result
            results, self.results = pytrees.flatten(result)
            return [*map(conversion.asarray, results), *self.aux.take(aux)]

        self.graph, closure = stage(flat, types_of(self.inputs))
        self.operands = [*self.inputs, *closure]
        self.moving = [dtypes.is_inexact(x.dtype) for x in self.inputs] + [False] * len(closure)
        self.result_types = types_of(self.graph.outputs[: self.results.num_leaves])

    def with_aux(self, result: Any, aux: Sequence[Array]) -> Any:
        return (result, self.aux.fill(aux)) if self.has_aux else result


def _like(leaf: Any, input: Array) -> Array:
    """`input`, which promotes as a Python number if `leaf` is one."""
    kind = conversion.number_kind(leaf)
    if kind is None:
        return input
    return conversion.as_number(precise_p(input, conversion.asarray(leaf, dtypes.EXACT[kind])))


def stage_call(
    name: str,
    function: Callable[..., Any],
    argnums: Argnums,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    has_aux: bool,
    allow_int: bool = False,
) -> Staged:
    """`function` in the arguments `argnums`. The others reach it as they are."""
    numbers = [
        as_int(name, "argnums", n)
        for n in (argnums if isinstance(argnums, Sequence) else [argnums])
    ]
    if not all(-len(args) <= n < len(args) for n in numbers):
        raise ArgumentError(
            f"{name}: argnums is {argnums}, but {len(args)} arguments were passed by position"
        )
    numbers = [n % len(args) for n in numbers]
    if len(set(numbers)) < len(numbers):
        raise ArgumentError(f"{name}: argnums {argnums} names an argument twice")

    def partial(*chosen: Any) -> Any:
        values = dict(enumerate(args)) | dict(zip(numbers, chosen, strict=True))
        return function(*values.values(), **kwargs)

    device = conversion.device_of(pytrees.flatten((args, kwargs))[0])
    return Staged(
        name, partial, [args[n] for n in numbers], has_aux, allow_int=allow_int, device=device
    )


def by_argnums(staged: Staged, argnums: Argnums, leaves: Sequence[Any]) -> Any:
    """One item for each of the staged inputs, nested as the arguments `argnums` are."""
    pytree: Any = staged.arguments.unflatten(leaves)
    return pytree if isinstance(argnums, Sequence) else pytree[0]
